"""`fedslim run --lab`: submits a run to the lab's server on this machine, and waits for its end."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fedslim_app.hosting.flower_app import FlowerApp
from fedslim_app.lab.bundles import ServerBundle
from fedslim_app.lab.control import REQUEST_ERRORS, ControlClient, connect_control_client
from fedslim_app.lab.node import require_no_raw_uploads
from fedslim_app.results.progress import ProgressCallback, ProgressMonitor
from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.run.launch import build_flower_app, launch_run
from fedslim_app.settings import RunSettings
from tasks.errors import FedslimError, resolve_choice
from tasks.name_lists import split_names
from tasks.plugins import INSTALL_DIRECTORY, PACKAGES

LAB_DEFAULTS = {"deadline": 900, "retries": 3}  # long enough for a site to reboot
STATUS_POLL_SECONDS = 5


def _build_lab_app(server: ServerBundle, settings: RunSettings) -> FlowerApp:
    """Returns the run's app, with `lab-sites` resolved and with this machine's copy of fedslim."""
    registered = list(server.read_public_keys())
    sites = [resolve_choice("site", site, registered) for site in split_names(settings.method.lab_sites)]
    method = settings.method.replace(lab_sites=",".join(dict.fromkeys(sites or registered)))
    app = build_flower_app(replace(settings, method=method))
    return replace(app, source_paths=[*(INSTALL_DIRECTORY / name for name in PACKAGES), *app.source_paths])


def _wait_for_run(
    control: ControlClient, run_id: int, monitor: ProgressMonitor, on_poll: Callable[[], None]
) -> None:
    next_query_time = 0.0
    while not monitor.poll():
        on_poll()
        if time.monotonic() > next_query_time:  # a ServerApp that is killed writes no event
            next_query_time = time.monotonic() + STATUS_POLL_SECONDS
            if (status := control.get_final_status(run_id)) is not None and not monitor.poll():
                raise FedslimError(f"The run ended before it was done: {status}")
        time.sleep(0.2)


def submit_and_follow(
    server: ServerBundle,
    settings: RunSettings,
    monitor: ProgressMonitor,
    on_poll: Callable[[], None] = lambda: None,
) -> None:
    """Submits the run, and returns at its last event. `on_poll` is called while waiting, and may raise."""
    app = _build_lab_app(server, settings)
    with connect_control_client(server) as control:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                run_id = control.submit_app(app.stage(Path(scratch, "app")))
        except REQUEST_ERRORS as error:
            raise FedslimError(
                f"The lab's server did not accept the run ({error}). Run this on the server's machine, with "
                f"{server.start_script} running."
            ) from error
        try:
            _wait_for_run(control, run_id, monitor, on_poll)
        except REQUEST_ERRORS as error:
            if not monitor.poll():
                raise FedslimError(
                    "The lab's server stopped during the run. Once it is back, add "
                    f"--resume --out {monitor.directory.path}"
                ) from error
        except KeyboardInterrupt:
            with contextlib.suppress(*REQUEST_ERRORS):
                control.stop_run(run_id)
            raise


def run_in_lab(overrides: Mapping[str, object], lab: Path, show: ProgressCallback) -> RunDirectory:
    """Trains with the running server of `lab` and its sites. `overrides` are the user's settings."""
    server = ServerBundle.from_lab(lab)

    def run_engine(settings: RunSettings, monitor: ProgressMonitor) -> None:
        require_no_raw_uploads(settings.launch.strategy)
        submit_and_follow(server, settings, monitor)

    recordings = {} if overrides.get("scenario") else {"data": str(server.recordings)}
    return launch_run(overrides, run_engine, show, LAB_DEFAULTS | recordings)
