"""The options that commands share."""

import math
from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tasks.errors import FedslimError

if TYPE_CHECKING:
    from fedslim_app.results.run_directory import RunDirectory

type Overrides = dict[str, object]  # the settings that the user gave, by the keys of `--set`


class EngineName(StrEnum):
    ray = "ray"
    inprocess = "inprocess"


class TableOrJson(StrEnum):
    TABLE = "table"
    JSON = "json"


TableOrJsonOption = Annotated[TableOrJson, Option("--format", case_sensitive=False, help="How to print.")]


def _build_option(name: str, value_type: Any, metavar: str, help_text: str, *flags: str) -> Parameter:
    annotation = Annotated[value_type | None, Option(*flags, metavar=metavar, help=help_text)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


SHARED_OPTIONS = (  # by `run`, `compare` and `lab rehearse`
    _build_option("scenario", str, "NAME|FILE.toml", "See `fedslim list`.  [default: demo]"),
    _build_option("data", str, "MANIFEST|FOLDER", "Your own recordings."),
    _build_option("strategy", str, "NAME", "A method, or module:Class."),
    _build_option("model", str, "NAME", "A network, or module:Class."),
    _build_option("clients", int, "N", "Spread the data over N sites."),
    _build_option("rounds", int, "N", "The maximum number of rounds."),
    _build_option("seed", int, "N", "Fixes windows, noise and training."),
    _build_option("data_dir", str, "DIR", "Holds a public data set; else it is downloaded."),
    _build_option("assignments", list[str], "KEY=VALUE", "Any setting; repeatable.", "--set"),
    _build_option("out", str, "DIR", "Where the results go."),
    _build_option("resume", bool, "", "Go on with what is unfinished in --out.", "--resume"),
)


def add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared options to a command, which gets them together as its first argument."""
    _, *command_parameters = signature(command).parameters.values()

    @wraps(command)
    def invoke_command(**options: Any) -> None:
        command(
            parse_overrides(**{option.name: options.pop(option.name) for option in SHARED_OPTIONS}), **options
        )

    parameters = [
        *SHARED_OPTIONS,
        *(option.replace(kind=Parameter.KEYWORD_ONLY) for option in command_parameters),
    ]
    invoke_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    invoke_command.__annotations__ = {option.name: option.annotation for option in parameters}
    return invoke_command


def parse_overrides(assignments: list[str] | None, **options: object) -> Overrides:
    """Joins the values of `--set` with the options that were used."""
    overrides: Overrides = {}
    for assignment in assignments or []:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise FedslimError(f"--set takes KEY=VALUE, and '{assignment}' has no '='.")
        key, value = key.strip().replace("_", "-"), text.strip()
        if overrides.setdefault(key, value) != value:
            raise FedslimError(
                f"--set {key}={overrides[key]} and --set {key}={value} disagree. "
                "Set a key once; a list is comma-separated."
            )
    return merge_options(overrides, **options)


def merge_options(overrides: Overrides, **options: object) -> Overrides:
    """Adds the options that were used, and refuses one that `--set` contradicts."""
    overrides = dict(overrides)
    for name, value in options.items():
        key = name.replace("_", "-")
        if value is None or value is False:
            continue
        if str(overrides.setdefault(key, value)).lower() != str(value).lower():
            raise FedslimError(f"--{key} {value} and --set {key}={overrides[key]} disagree.")
    return overrides


def require_positive_rate(sample_rate: float | None) -> None:
    """Raises FedslimError unless `--sample-rate` is unset, or positive and finite."""
    if sample_rate is not None and not 0 < sample_rate < math.inf:
        raise FedslimError(f"--sample-rate must be a positive number of Hz, not {sample_rate:g}.")


def print_line(line: str) -> None:
    """Prints a line of progress at once, also into a pipe."""
    print(line, flush=True)


def print_result(run_directory: RunDirectory) -> None:
    """Prints the summary of a finished run, and its path."""
    from fedslim_app.results.summary import format_full_verdict

    print(f"{format_full_verdict(run_directory.read_result())}\nThe run folder is {run_directory.path}")
