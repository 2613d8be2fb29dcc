"""The `fedslim` command."""

import gc
import io
import sys

import typer

from fedslim.cli import check, compare, export, fetch, lab, listing, monitor, predict, run
from tasks.errors import FedslimError
from tasks.process import enable_memory_retention, process_settings

typer.core.HAS_RICH = False  # or even plain help is escaped for rich, and shows "\[required]"
app = typer.Typer(
    help="Federated fault diagnosis for motors and bearings.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data = typer.Typer(help="Fetch public data sets and check recordings.", no_args_is_help=True)
app.command("run")(run.run_training)
app.command("compare")(compare.compare_methods)
app.command("predict")(predict.predict_faults)
app.command("monitor")(monitor.monitor_machine)
app.command("export")(export.export_machine)
app.command("list")(listing.print_catalogue)
data.command("fetch")(fetch.fetch_dataset)
data.command("check")(check.check_recordings)
app.add_typer(data, name="data")
app.add_typer(lab.app, name="lab")


def main() -> None:
    """Runs the command. A FedslimError becomes one line on standard error, and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal can't show is no error
    with process_settings():
        enable_memory_retention()
        try:
            app()
        except FedslimError as error:
            print(f"fedslim: {error}", file=sys.stderr)
            sys.exit(1)
        except ModuleNotFoundError as error:  # as in the smallest install, which leaves most packages out
            print(f"fedslim: {error}. For the full install, run in a clone: pip install .", file=sys.stderr)
            sys.exit(1)
        finally:
            # Freezing spares the 0.4 s in which the exit scans torch's objects. Triton's must be collected,
            # or nanobind reports each of them as leaked.
            if "triton" not in sys.modules:
                gc.freeze()
