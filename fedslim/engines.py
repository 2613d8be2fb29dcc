"""Chooses where a run is executed: in this process, on Ray, or in a lab."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from fedslim_app.results.progress import ProgressCallback, ProgressMonitor
from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.run.launch import Engine, build_flower_app, launch_run
from fedslim_app.run.parent_run import ParentRun, list_simulated_sites
from fedslim_app.settings import RunSettings
from tasks.errors import FedslimError, resolve_choice
from tasks.process import disable_flower_logging, process_settings
from tasks.sources.selection import open_server_source, open_source


def run_in_process(settings: RunSettings, threads: int | None = None) -> None:
    """Runs in this process and shows nothing. Raises if the run fails."""
    with process_settings():
        from fedslim_app.client_app import SiteApp
        from fedslim_app.run.job import run_job
        from simulations.engines.inprocess import open_in_process_grid

        disable_flower_logging()
        parent_path = settings.launch.from_run
        source = (
            ParentRun(parent_path).open_source(settings)
            if parent_path
            else open_server_source(settings.method)
        )
        node_count = len(list_simulated_sites(source, settings))
        with open_in_process_grid(SiteApp(source), settings.run_config(), node_count, threads) as grid:
            run_job(grid, settings, source)


def run_cell(config: Mapping[str, object]) -> None:
    """Executes one run of a comparison, which runs several side by side."""
    run_in_process(RunSettings.resolve(config), threads=1)


def _execute_in_process(settings: RunSettings, monitor: ProgressMonitor) -> None:
    with monitor.poll_in_background():
        run_in_process(settings)


def _count_gpus(device: str) -> int:
    # Importing torch takes a second, so it is asked only where a GPU's driver is installed.
    if device == "cpu" or not shutil.which("nvidia-smi"):
        return 0
    import torch

    return torch.cuda.device_count()


def _execute_on_ray(settings: RunSettings, monitor: ProgressMonitor) -> None:
    from simulations.engines.on_ray import run_on_ray
    from simulations.engines.private_ray import require_ray

    require_ray()  # before anything is fetched or written
    parent_path, app = settings.launch.from_run, build_flower_app(settings)
    source = (
        ParentRun(parent_path).open_source(settings, check_leaks=False)
        if parent_path
        else open_source(settings.method)
    )
    if not (node_count := len(list_simulated_sites(source, settings))):  # stored statistics need no Ray
        _execute_in_process(settings, monitor)
        return
    source.fetch()  # here, because Flower's processes are cut off from any proxy
    monitor.directory.create()
    run_on_ray(app, node_count, _count_gpus(settings.method.device), monitor.directory.log, monitor.poll)


ENGINES: Mapping[str, Engine] = {"ray": _execute_on_ray, "inprocess": _execute_in_process}


def execute_run(
    overrides: Mapping[str, object], engine: str, lab: Path | None, print_line: ProgressCallback
) -> RunDirectory:
    """Runs on the named engine, or in a lab. Returns the finished folder, or raises the cause."""
    engine = resolve_choice("engine", engine, ENGINES)
    if lab is None:
        return launch_run(overrides, ENGINES[engine], print_line)
    if engine != "ray":
        raise FedslimError(
            f"The lab is {lab} and the engine is '{engine}'. Give either a lab or an engine, not both."
        )
    with process_settings():
        from fedslim_app.lab.runs import run_in_lab

        return run_in_lab(overrides, lab, print_line)
