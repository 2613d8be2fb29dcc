"""Training and comparing from Python."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedslim.engines import execute_run
from fedslim_app.results.progress import ProgressCallback
from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.results.summary import format_verdict
from strategies.registry import get_method_name
from strategies.settings import normalize_settings
from tasks.errors import FedslimError
from tasks.plugins import get_class_path
from tasks.process import process_settings

if TYPE_CHECKING:
    from pandas import DataFrame

    from fedslim.models import Model


class Run:
    """A finished run. `result` is its result.json, and `folder` holds its other files."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.result = RunDirectory(self.folder).read_result()

    def __fspath__(self) -> str:
        return str(self.folder)

    @cached_property
    def history(self) -> DataFrame:
        """The validation scores, with a row for each round."""
        import pandas

        return pandas.read_csv(RunDirectory(self.folder).history)

    @cached_property
    def model(self) -> Model:
        """The run's exported model."""
        from fedslim.models import load

        return load(self.folder)

    def __repr__(self) -> str:
        return f"<Run in {self.folder}. {format_verdict(self.result)}>"


def run(
    *,
    engine: str = "ray",
    lab: str | os.PathLike[str] | None = None,
    from_run: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Run:
    """Trains one model across sites, as `fedslim run` does. Raises FedslimError if that fails.

    Args:
        engine: `ray` goes through Flower's runtime, and `inprocess` starts sooner.
        lab: The folder of a lab, to train on its machines instead.
        from_run: An earlier `Run`, or its folder. Only new or changed sites are asked, and their earlier
            recordings still count. `drop_sites` removes sites, and `replace_sites` discards the stored
            statistics of some.
        verbose: Whether to print the progress.
        **settings: Those of `fedslim list`, with `_` for `-`. `strategy` and `model` may be classes, and
            `strategy` an instance of a fedslim method. `data` may be `{site: {label: recordings}}`, where a
            recording is an array, or a dict of arrays by channel; `sample_rate` is then needed.
    """
    if "strategy" in settings:
        name, arguments = _resolve_strategy(settings["strategy"])
        settings = arguments | settings | {"strategy": name}
    with _prepare_settings(settings | {"from_run": from_run}) as overrides:
        return Run(execute_run(overrides, engine, Path(lab) if lab else None, _get_printer(verbose)).path)


def compare(
    *,
    strategies: str | Sequence[str | type] = (),
    seeds: int | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    study: str | os.PathLike[str] | None = None,
    controls: bool | None = None,
    engine: str = "ray",
    ray_address: str | None = None,
    verbose: bool = False,
    **settings: Any,
) -> DataFrame:
    """Runs several methods over several seeds, as `fedslim compare` does.

    Returns results.csv, which has a row for each run. Its `attrs["folder"]` is the comparison's folder, which
    also holds summary.csv and the report. Raises FedslimError if a run fails, after the others have finished.

    Args:
        strategies: The method under study, then its baselines, as names or classes.
        seeds: How many, counted from `seed`. The default is 5.
        sweep: The values to try for any settings. None stands for unset.
        study: A built-in study or a TOML file, which the other arguments override.
        controls: Whether to add `calibration-only`, `local` and `centralized`. The default is True.
        engine: `ray` runs one on each core, and `inprocess` one at a time.
        ray_address: A Ray cluster to run on.
        verbose: Whether to print the progress and the table.
        **settings: As for `run`. Each goes to the methods that read it.
    """
    resolved = [
        _resolve_strategy(strategy)
        for strategy in (strategies.split(",") if isinstance(strategies, str) else strategies)
    ]
    if instances := [name for name, arguments in resolved if arguments]:
        raise FedslimError(
            f"`strategies` has an instance of {instances[0]}. Give `compare` names or classes, "
            "and their settings as keywords or in `sweep`."
        )
    sweep_values = {
        key.replace("_", "-"): [
            _serialize_settings({key: value}).popitem()[1] if value is not None else "" for value in values
        ]
        for key, values in (sweep or {}).items()
    }
    with process_settings(), _prepare_settings(settings) as overrides:
        from fedslim.comparison import run_comparison

        directory = run_comparison(
            overrides,
            _get_printer(verbose),
            strategies=[name.strip() for name, _ in resolved],
            seeds=seeds,
            sweep=sweep_values,
            study=os.fspath(study) if study else None,
            controls=controls,
            engine=engine,
            ray_address=ray_address,
        )
    directory.table.attrs["folder"] = str(directory.path)
    return directory.table


def _get_printer(verbose: bool) -> ProgressCallback:
    return partial(print, flush=True) if verbose else lambda line: None


def _resolve_strategy(strategy: object) -> tuple[str, dict[str, Any]]:
    """Returns a strategy's name, and for an instance the settings that it was built with."""
    if isinstance(strategy, str):
        return strategy, {}
    if isinstance(strategy, type):
        return get_method_name(get_class_path(strategy)), {}
    from strategies.base import BaseMethod

    if not isinstance(strategy, BaseMethod):
        raise FedslimError(
            f"`strategy` is an instance of {type(strategy).__name__}. Pass a Flower strategy as its "
            "class, with its arguments in `strategy_options`."
        )
    arguments = {key.replace("-", "_"): value for key, value in strategy.explicit_settings.items()}
    return get_method_name(get_class_path(type(strategy))), arguments


def _serialize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that are set, with each class replaced by its `module:Class` path."""
    return normalize_settings(
        {key: get_class_path(value) if isinstance(value, type) else value for key, value in settings.items()}
    )


@contextlib.contextmanager
def _prepare_settings(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the keywords as plain settings. Recordings in arrays are files for as long as the run lasts."""
    if not isinstance(settings.get("data"), Mapping):
        yield _serialize_settings(settings)
        return
    from tasks.manifests.in_memory import write_temporary_manifest

    if settings.get("sample_rate") is None:
        raise FedslimError("Recordings in arrays need `sample_rate`, in Hz.")
    with write_temporary_manifest(
        settings["data"], owner=str(Path(settings["out"]).absolute()) if settings.get("out") else None
    ) as manifest:
        yield _serialize_settings(settings | {"data": manifest})
