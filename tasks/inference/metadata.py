"""The metadata of an exported model."""

import json
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tasks.data.rates import SlowRate, choose_window_rate
from tasks.errors import FedslimError, format_validation_error
from tasks.files import FORMAT_VERSION

Names = Annotated[tuple[str, ...], Field(min_length=1)]


class ModelCard(BaseModel):
    """The metadata of an ONNX file. Each field is stored as JSON, under its name."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    classes: Names
    sample_rate: float = Field(gt=0)
    window: int = Field(gt=0)
    channels: Names
    healthy: str | None = None
    slow_rates: tuple[SlowRate, ...] = ()  # `channels` then has each sensor once more for each
    # The shape of each array in the output `knowledge`. With none, the model can't answer `unknown`.
    knowledge: dict[str, tuple[int, ...]] = {}
    # These are set only in a file that is exported for one machine.
    for_one_machine: bool = False
    frame_windows: int = 1  # the consecutive windows that a call should have, or a multiple
    rpm: float | None = None
    bearing: str | None = None

    def select_rate(self, recording_rate: float) -> float:
        """Returns the rate in Hz at which the model takes a recording of `recording_rate` Hz."""
        return choose_window_rate(recording_rate, self.sample_rate, self.slow_rates)

    def to_props(self) -> dict[str, str]:
        """Returns the ONNX metadata properties, without the fields that have their default."""
        values = self.model_dump(exclude_defaults=True) | {"format_version": self.format_version}
        props = {
            key: json.dumps(value, separators=(",", ":") if key == "knowledge" else None)
            for key, value in values.items()
        }
        return props | {"sample_rate": f"{self.sample_rate:.12g}"}

    @classmethod
    def from_props(cls, props: Mapping[str, str]) -> Self:
        """Parses ONNX metadata properties. Raises FedslimError if they are invalid or of a newer format."""
        version = props.get("format_version")
        if version is None:
            raise FedslimError("The model's metadata lacks 'format_version', so fedslim did not export it.")
        if version.isdecimal() and int(version) > FORMAT_VERSION:
            raise FedslimError(
                f"The model has format version {version}, and this fedslim reads up to {FORMAT_VERSION}. "
                "Upgrade fedslim."
            )
        try:
            values = {key: json.loads(props[key]) for key in cls.model_fields if key in props}
            return cls.model_validate(values)
        except json.JSONDecodeError as error:
            raise FedslimError(f"The model's metadata is damaged: '{error.doc[:40]}' is not JSON.") from None
        except ValidationError as error:
            raise FedslimError(f"The model's metadata is damaged. {format_validation_error(error)}") from None
