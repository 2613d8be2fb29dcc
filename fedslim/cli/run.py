"""`fedslim run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fedslim.cli import options

Engine = Annotated[
    options.EngineName, Option(help="`ray` goes through Flower's runtime; `inprocess` starts faster.")
]
Lab = Annotated[Path | None, Option(metavar="DIR", help="Train on this lab's machines instead.")]
ParentRunOption = Annotated[
    str | None,
    Option("--from", metavar="RUN", help="Go on from this run, and ask only sites that are new or changed."),
]


@options.add_shared_options
def run_training(
    overrides: options.Overrides,
    engine: Engine = options.EngineName.ray,
    lab: Lab = None,
    parent_run: ParentRunOption = None,
) -> None:
    """Train one model across sites, and write its run folder."""
    from fedslim.engines import execute_run

    overrides = options.merge_options(overrides, from_run=parent_run)
    options.print_result(execute_run(overrides, engine, lab, options.print_line))
