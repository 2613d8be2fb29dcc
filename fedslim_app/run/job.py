"""One run at the server, from locking its directory to writing result.json."""

import contextlib
import shutil
import time
import traceback

from flwr.serverapp import Grid

from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.results.summary import list_verdict_lines
from fedslim_app.run.changes import describe_changes
from fedslim_app.run.evaluation import Result, evaluate_model
from fedslim_app.run.parent_run import ParentRun
from fedslim_app.run.results import save_model, summarise_run
from fedslim_app.settings import RunSettings
from strategies.registry import build_method
from strategies.relation_kd.statistics.handshake import ParentStatistics
from strategies.relation_kd.strategy import RelationKD
from strategies.runtime.events import Event, log_event
from strategies.runtime.migration import can_resume_child_run
from strategies.runtime.site_registry import RunOptions
from strategies.runtime.storage import read_arrays
from tasks.data.task import Source
from tasks.diagnosis.evaluation import TestSet
from tasks.errors import FedslimError
from tasks.files import write_json
from tasks.models.stored import StoredNetwork


def run_job(grid: Grid, settings: RunSettings, source: Source | None = None) -> None:
    """Runs the method and writes the run directory. The last event is always `finished` or `failed`.

    `source` is for an engine that has already opened the recordings in this process.
    """
    directory = RunDirectory.from_settings(settings)
    with directory.lock_for_server(settings.replace_output_directory(directory.path)) as token:
        try:
            verdict = " ".join(list_verdict_lines(_run_method(grid, settings, directory, token, source)))
        except Exception as error:
            with contextlib.suppress(OSError):  # a full disk must not hide the cause
                cause = str(error)
                if not isinstance(error, FedslimError):
                    directory.traceback.write_text(traceback.format_exc(), "utf-8")
                    cause = f"{type(error).__name__}: {error}. The traceback is in {directory.traceback}"
                directory.append_event({"kind": "failed", "text": cause})
            raise
        log_event({"kind": "finished", "text": f"{verdict} The run folder is {directory.path}"})
        directory.append_event({"kind": "finished", "text": verdict})


def _run_method(
    grid: Grid, settings: RunSettings, directory: RunDirectory, token: str, source: Source | None
) -> Result:
    start_time, launch, checkpoint = time.monotonic(), settings.launch, directory.checkpoint
    method = build_method(launch.strategy, settings.method)
    parent = ParentRun(launch.from_run) if launch.from_run else None
    if parent and isinstance(method, RelationKD):
        parent.require_compatible_settings(settings)  # the launcher does not check those of a resumed run
        method.parent = ParentStatistics(parent.statistics, *parent.resolve_site_settings(launch))
        source = source or parent.open_source(settings)
        if checkpoint.exists() and not can_resume_child_run(read_arrays(checkpoint)[1]):
            checkpoint.unlink()  # one exchange rebuilds it
    resumed_history = read_arrays(checkpoint)[1]["progress"]["history"] if checkpoint.exists() else []
    start_time -= resumed_history[-1]["seconds"] if resumed_history else 0

    def record_event(event: Event) -> None:
        if event["kind"] == "round":
            directory.write_history(method.progress.history)
        directory.append_event(event)
        log_event(event)

    options = RunOptions(token, checkpoint, directory.site_state, source, record_event, directory.traceback)
    model = method.start(grid, options=options).model
    directory.write_history(method.progress.history)
    if isinstance(method, RelationKD):
        method.get_stored_statistics().write(directory.statistics)
    test_set = TestSet(method.server, method.federation.source.drops_a_test_sensor)
    scores = evaluate_model(method, model, test_set)  # its exchange counts in the summary's traffic
    result = {
        **summarise_run(method, launch.strategy, len(resumed_history) if launch.resume else None),
        **scores,
        **save_model(directory, model, method.task, export=launch.export),
        **method.details,
        "notes": method.federation.notes,
        "seconds": round(time.monotonic() - start_time, 2),
    }
    if parent and isinstance(method, RelationKD) and method.handshake:
        result["changes"] = describe_changes(parent, method, method.handshake, result)
    if launch.report:
        from fedslim_app.reports.run_report import write_run_report

        network = StoredNetwork.from_network(model.network)
        write_run_report(directory, result, method.progress.history, network, test_set)
    write_json(directory.result, result)
    shutil.rmtree(directory.site_state, ignore_errors=True)
    return result
