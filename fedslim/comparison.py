"""Executes a study: runs the cells that aren't finished, then writes its tables and report."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from fedslim.engines import run_cell
from fedslim_app.results.progress import ProgressCallback
from fedslim_app.results.run_directory import generate_output_path
from fedslim_app.results.summary import format_verdict
from simulations.studies import engines
from simulations.studies.directory import StudyDirectory
from simulations.studies.plan import apply_overrides, plan_study
from simulations.studies.study import Plan, SettingValue, Study, load_study
from tasks.errors import FedslimError, resolve_choice
from tasks.process import process_settings


def run_comparison(
    overrides: Mapping[str, object],
    print_line: ProgressCallback,
    *,
    strategies: Sequence[str] = (),
    seeds: int | None = None,
    sweep: Mapping[str, Sequence[SettingValue]] | None = None,
    study: str | None = None,
    controls: bool | None = None,
    engine: str = "ray",
    ray_address: str | None = None,
) -> StudyDirectory:
    """Plans and runs a comparison. `overrides` and the keywords take precedence over the `study`."""
    on_ray = resolve_choice("engine", engine, ("ray", "inprocess")) == "ray"
    if ray_address and not on_ray:
        raise FedslimError(f"The Ray address '{ray_address}' and the engine `inprocess` disagree.")
    flags = Study.from_mapping(
        {key: value for key, value in (("seeds", seeds), ("controls", controls)) if value is not None}
    )
    definition = (load_study(study) if study else Study()).replace(**flags.model_dump(exclude_unset=True))
    definition = apply_overrides(definition, overrides, strategies, sweep or {})
    out = Path(str(definition.settings.get("out") or generate_output_path(study or "compare")))
    with process_settings():
        return execute_plan(
            plan_study(definition, out.expanduser().absolute()),
            print_line,
            on_ray=on_ray,
            address=ray_address,
        )


def _run_pending_cells(
    plan: Plan, print_line: ProgressCallback, on_ray: bool, address: str | None, log: Path
) -> dict[str, str]:
    """Runs the cells that have no result. Returns the cause of each failure, by the cell's label."""
    pending = [cell for cell in plan.cells if not cell.run_directory.result.exists()]
    total_count, finished_count = len(plan.cells), len(plan.cells) - len(pending)
    print_line(f"{total_count} runs, of which {finished_count} are finished, into {plan.output_directory}")
    outcomes = (
        engines.run_cells_on_ray(run_cell, pending, address, log)
        if on_ray and pending
        else engines.run_cells_sequentially(run_cell, pending)
    )
    failures = {}
    with closing(outcomes):
        for number, (cell, cause) in enumerate(outcomes, finished_count + 1):
            if cause is not None:
                failures[cell.label] = cause
            outcome = (
                format_verdict(cell.run_directory.read_result()) if cause is None else f"Failed: {cause}"
            )
            print_line(f"[{number}/{total_count}] {cell.label}. {outcome}")
    return failures


def execute_plan(
    plan: Plan, print_line: ProgressCallback, *, on_ray: bool, address: str | None = None
) -> StudyDirectory:
    """Runs a plan and writes its outputs. Raises FedslimError at the end if any cell failed."""
    directory, retry_advice = (
        StudyDirectory(plan.output_directory),
        f"repeat the command with --out {plan.output_directory}",
    )
    with directory.claim(plan) as reset_reasons:
        for reason in reset_reasons:
            print_line(reason)
        try:
            failures = _run_pending_cells(plan, print_line, on_ray, address, directory.log)
        except KeyboardInterrupt:
            print_line(f"Stopped. To go on from the finished runs, {retry_advice}.")
            raise
        if summary := directory.write_outputs(plan, failures):
            print_line(f"{summary}\nThe report is {directory.report}")
    if failures:
        lines = [f"{label}: {cause}" for label, cause in failures.items()]
        heading = f"{len(failures)} of {len(plan.cells)} runs failed. To try them again, {retry_advice}."
        raise FedslimError("\n".join([heading, *lines]))
    return directory
