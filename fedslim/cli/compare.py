"""`fedslim compare`."""

from typing import Annotated

from typer import Option

from fedslim.cli import options

Strategies = Annotated[
    str | None, Option(metavar="A,B,...", help="The method under study, then its baselines.")
]
Seeds = Annotated[
    int | None, Option(metavar="N", min=1, max=1000, help="Seeds, counted from --seed.  [default: 5]")
]
Sweeps = Annotated[
    list[str] | None,
    Option("--sweep", metavar="KEY=V1,V2", help="Repeatable. Separate values that hold commas with `;`."),
]
StudyFile = Annotated[
    str | None, Option(metavar="NAME|FILE.toml", help="See `fedslim list`. Flags override it.")
]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")]
Controls = Annotated[
    bool | None,
    Option("--controls/--no-controls", help="Add calibration-only, local and centralized.  [default: on]"),
]
Engine = Annotated[options.EngineName, Option(help="`ray`: a run on each core; `inprocess`: one at a time.")]


@options.add_shared_options
def compare_methods(
    overrides: options.Overrides,
    strategies: Strategies = None,
    seeds: Seeds = None,
    sweeps: Sweeps = None,
    study: StudyFile = None,
    controls: Controls = None,
    engine: Engine = options.EngineName.ray,
    ray_address: RayAddress = None,
) -> None:
    """Run several methods over several seeds, and test which is better. Finished runs in --out are kept."""
    from fedslim.comparison import run_comparison
    from simulations.studies.study import parse_sweeps
    from tasks.name_lists import split_names

    run_comparison(
        overrides,
        options.print_line,
        strategies=split_names(strategies),
        seeds=seeds,
        sweep=parse_sweeps(sweeps or []),
        study=study,
        controls=controls,
        engine=engine,
        ray_address=ray_address,
    )
