"""The ServerApp of plain `flwr run`. No launcher precedes it, so it prepares the settings itself."""

import logging
from dataclasses import replace
from functools import partial

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.results.summary import format_full_verdict
from fedslim_app.run.launch import describe_start, resolve_run_settings
from fedslim_app.settings import RunSettings
from strategies.runtime.events import log_event
from strategies.runtime.node_count import fit_sites_to_nodes, query_node_count, require_node_count
from tasks.errors import FedslimError
from tasks.process import process_settings
from tasks.sources.selection import open_source

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Runs the job that the run config describes. After a failure, Flower logs only one line."""
    run_directory = None
    try:
        with process_settings():
            settings = resolve_run_settings(context.run_config)
            run_directory = RunDirectory.from_settings(settings)
            _run_unless_finished(grid, settings, run_directory)
    except Exception as error:
        logging.getLogger("flwr").addFilter(partial(_replace_traceback, _format_cause(error, run_directory)))
        raise  # so that Flower records the run as failed


def _run_unless_finished(grid: Grid, settings: RunSettings, run_directory: RunDirectory) -> None:
    from fedslim_app.run.job import run_job  # loads torch, while Ray starts its actors

    if run_directory.result.exists():  # `resume` on a finished run
        summary = format_full_verdict(run_directory.read_result())
        log_event({"kind": "finished", "text": f"{summary}\nThe run folder is {run_directory.path}"})
        return
    settings = _match_nodes(grid, settings)
    log_event({"kind": "stage", "text": describe_start(settings)})
    run_job(grid, settings)


def _match_nodes(grid: Grid, settings: RunSettings) -> RunSettings:
    """Returns settings with one site for each SuperNode. A stored run keeps its sites."""
    if settings.method.lab_sites or settings.launch.from_run:
        return settings
    node_count = query_node_count(grid, settings.method.deadline)
    if settings.launch.resume:
        require_node_count("The stored run", len(open_source(settings.method).list_sites()), node_count)
        return settings
    return replace(settings, method=fit_sites_to_nodes(settings.method, node_count))


def _format_cause(error: Exception, run_directory: RunDirectory | None) -> str:
    cause = str(error)
    if not isinstance(error, FedslimError):
        cause = f"{type(error).__name__}: {cause}"
        if run_directory and run_directory.traceback.exists():
            cause += f". The traceback is in {run_directory.traceback}"
    return " ".join(cause.split())


def _replace_traceback(cause: str, record: logging.LogRecord) -> bool:
    """Filters Flower's log after a failure: its traceback becomes `cause`, and other records are dropped."""
    if not record.exc_info:
        return False
    record.msg, record.args, record.exc_info = "fedslim: %s", (cause,), None
    return True
