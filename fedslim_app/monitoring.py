"""One run of the monitor, from the files to the page and the table, for the command and for Python."""

from dataclasses import replace
from pathlib import Path

from fedslim_app.reports import monitor_page, monitor_table
from tasks.files import find_unused_path, write_atomically
from tasks.inference.diagnoser import Diagnoser
from tasks.monitoring.history import History
from tasks.monitoring.monitor import Monitor, MonitorOptions
from tasks.monitoring.store import open_store


def run_monitor(diagnoser: Diagnoser, source: Path, out: Path, options: MonitorOptions) -> History:
    """Updates the history in `out` from `source`, and writes its page and its table."""
    monitor = Monitor(diagnoser, source, out, options)
    with open_store(out) as store:
        history = monitor.update_history(store)
        table = _write_output(
            out / "monitor.csv", monitor_table.format_csv(history), monitor_table.FILE_SIGNATURE
        )
        page = _write_output(
            out / "monitor.html",
            monitor_page.render_monitor_page(history, table.name),
            monitor_page.FILE_SIGNATURE,
        )
    return replace(history, page=page, table=table)


def _write_output(path: Path, text: str, signature: str) -> Path:
    """Replaces only a file that has `signature` near its start. Beside any other it adds a number."""

    def is_usable(candidate: Path) -> bool:
        try:
            with candidate.open("rb") as file:
                return signature.encode() in file.read(400)
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    write_atomically(path := find_unused_path(path, is_usable), text.encode(errors="replace"), durable=False)
    return path
