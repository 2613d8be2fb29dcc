"""`fedslim lab rehearse`: a temporary lab on loopback, for one run."""

import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from fedslim_app.hosting.host import LOOPBACK, build_isolated_environment, find_free_port, wait_for_port
from fedslim_app.hosting.supervisor import run_supervised
from fedslim_app.lab.bundles import Bundle, SiteBundle, create_lab
from fedslim_app.lab.config import SiteConfig
from fedslim_app.lab.node import require_no_raw_uploads
from fedslim_app.lab.proxy import find_nginx
from fedslim_app.lab.runs import LAB_DEFAULTS, submit_and_follow
from fedslim_app.results.progress import ProgressCallback, ProgressMonitor
from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.run.launch import launch_run
from fedslim_app.settings import RunSettings
from fedslim_app.site.log import LOG_NAME
from tasks.errors import FedslimError
from tasks.settings import DataSettings
from tasks.sources.selection import open_source

MAX_REHEARSAL_SITES = 32  # each is six processes


def _build_site_config(site: str, address: str, settings: DataSettings, state_directory: Path) -> SiteConfig:
    data = settings.data
    return SiteConfig(
        site=site,
        server=address,
        data=str(Path(data, site)) if data and Path(data).is_dir() else data,
        scenario=None if data else settings.scenario,
        data_dir=settings.data_dir,
        state=str(state_directory),
    )


def _list_sites(settings: DataSettings) -> list[str]:
    if settings.data and (settings.clients or settings.partition):
        raise FedslimError(
            "A rehearsal keeps your recordings at their sites. Drop `clients` and `partition`."
        )
    source = open_source(settings, check_leaks=True)
    if len(sites := source.list_sites()) > MAX_REHEARSAL_SITES:
        raise FedslimError(
            f"A rehearsal starts at most {MAX_REHEARSAL_SITES} sites, and {source.name} has {len(sites)}."
        )
    source.fetch()  # here, because Flower's processes have no proxy settings
    return sites


def _read_log_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8", "replace").splitlines()
    except FileNotFoundError:  # the site has logged nothing, or the run has ended
        return []


def _run_engine(settings: RunSettings, monitor: ProgressMonitor) -> None:
    find_nginx()
    require_no_raw_uploads(settings.launch.strategy)
    sites, run_directory = _list_sites(settings.method), monitor.directory
    # A site's state outlives the lab, for --resume. Its log is shown, since this user owns every site.
    log_paths = [run_directory.site_state / site / LOG_NAME for site in sites]
    shown_line_counts = {path: len(_read_log_lines(path)) for path in log_paths}
    processes: dict[str, subprocess.Popen[bytes]] = {}

    def show_site_logs() -> None:
        for path, line_count in shown_line_counts.items():
            for line in _read_log_lines(path)[line_count:]:
                monitor.show(f"{LOG_NAME}: {line}")
                shown_line_counts[path] += 1

    def check_processes() -> None:
        show_site_logs()
        for name, process in processes.items():
            if process.poll() is not None:
                raise FedslimError(f"{name} has stopped. Its log is {run_directory.log}.")

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        lab, port = scratch / "lab", find_free_port()
        while (control_port := find_free_port()) == port:
            continue
        server = create_lab(lab, address := f"{LOOPBACK}:{port}", sites, control_port)
        run_directory.create()
        log = stack.enter_context(run_directory.log.open("ab"))
        environment = build_isolated_environment(scratch) | {"TMPDIR": str(scratch)}

        def start_bundle(name: str, bundle: Bundle) -> None:
            command = ["sh", str(bundle.start_script)]
            supervisor = run_supervised(command, environment, scratch, log, remove_directory=bundle is server)
            processes[name] = stack.enter_context(supervisor)

        start_bundle("The server", server)
        wait_for_port(port, processes["The server"], "The server", run_directory.log)
        for site in sites:
            bundle = SiteBundle.from_lab(lab, site)
            config = _build_site_config(site, address, settings.method, run_directory.site_state / site)
            config.write(bundle.config_file)
            start_bundle(site, bundle)
        submit_and_follow(server, settings, monitor, check_processes)
        show_site_logs()


def run_rehearsal(overrides: Mapping[str, object], show: ProgressCallback) -> RunDirectory:
    """Trains on a real SuperLink and SuperNodes on this machine. `overrides` are the user's settings."""
    return launch_run(overrides, _run_engine, show, LAB_DEFAULTS)
