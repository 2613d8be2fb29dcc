"""The options that describe a machine and its recordings, for `predict`, `export` and `monitor`."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedslim.cli.options import require_positive_rate
from tasks.errors import FedslimError

if TYPE_CHECKING:
    from tasks.inference.diagnoser import Diagnoser


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


ModelPath = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The model.onnx of a run.")]
SampleRate = Annotated[
    float | None, typer.Option(metavar="HZ", help="The recordings' rate, where the files don't state it.")
]
Channels = Annotated[
    str, typer.Option(metavar="A,B", help="The sensors to use; SENSOR=COLUMN where the file's name differs.")
]
Rpm = Annotated[float | None, typer.Option(metavar="R", help="The shaft's nominal speed, in turns a minute.")]
Bearing = Annotated[
    list[str] | None,
    typer.Option(metavar="B", help="A designation such as 6205, or the bearing's orders or geometry."),
]
Baseline = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE|FOLDER|MANIFEST", help="Healthy recordings of the machine. Repeatable."),
]
Output = Annotated[Format, typer.Option("--format", case_sensitive=False, help="How to print.")]


def build_diagnoser(
    model: Path,
    sample_rate: float | None,
    channels: str,
    rpm: float | None,
    bearings: Sequence[str] | None,
    baseline: Sequence[Path] | None,
) -> Diagnoser:
    """Opens `model`, and returns a diagnoser for the machine that the options describe."""
    from tasks.inference.diagnoser import Diagnoser
    from tasks.inference.model_file import ModelFile
    from tasks.kinematics.machine import parse_bearing

    require_positive_rate(sample_rate)
    if len(set(map(parse_bearing, bearings or ()))) > 1:
        raise FedslimError(
            f"--bearing is given as {' and '.join(map(repr, bearings or ()))}, but only one bearing can be "
            "examined at a time. Give the one nearest to the sensor."
        )
    return Diagnoser(
        ModelFile(model),
        sample_rate=sample_rate,
        channels=channels,
        rpm=rpm,
        bearing=bearings[0] if bearings else None,
        baseline=baseline or (),
    )
