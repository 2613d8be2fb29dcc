"""Settings for data, models and training. This module must not import torch."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tasks import DEFAULT_WINDOW
from tasks.errors import FedslimError, format_validation_error

MODELS = {
    "spectral": "Band powers, impulsiveness and envelope spectrum, beside two learned layers",
    "symptoms": "Two learned layers on the symptoms of whole frames, for machines with a known speed",
    "cnn": "RelationKD's three-block 1-D CNN",
    "lt": "DFed-LT's lightweight transformer, on spectrograms",
    "lt-small": "The same blocks under 100,000 parameters",
    "cnn-2d": "DFed-LT's comparison CNN, on spectrograms",
    "mobilenet-v3": "MobileNetV3-Large on spectrograms (needs the `vision` extra)",
    "uniformer": "UniFormer-S on spectrograms",
}
LT_MODELS = ("lt", "lt-small")
LT_KEYS = frozenset({"lt-widths", "lt-depths", "lt-expansion", "lt-se"})
MIN_CLIENTS, MAX_CLIENTS, MIN_WINDOW = 2, 2000, 256
_FOUR_NUMBERS = r"^\s*[1-9]\d{0,3}(\s*,\s*[1-9]\d{0,3}){3}\s*$"


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys. Users spell the keys with dashes."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    @classmethod
    def list_keys(cls) -> list[str]:
        """Returns the dashed key of each field."""
        return [str(field.alias) for field in cls.model_fields.values()]

    @classmethod
    def from_mapping(cls, values: Mapping[str, object]) -> Self:
        """Validates `values`. Raises a FedslimError that names each invalid key and its value."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise FedslimError(f"Invalid setting. {format_validation_error(error)}") from None

    def replace(self, **changes: object) -> Self:
        """Returns a copy with `changes`, which are not validated."""
        return self.model_copy(update=changes)

    @classmethod
    def from_toml(cls, path: Path, description: str = "") -> Self:
        """Reads and validates a TOML file. `description` names it in errors, as in "the scenario"."""
        try:
            return cls.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except ValidationError as error:
            raise FedslimError(f"{path}: {format_validation_error(error)}") from None
        except (OSError, ValueError) as error:
            subject = f"{description} {path}" if description else path
            raise FedslimError(f"Cannot read {subject}: {error}") from None


def is_toml_path(name: str) -> bool:
    """Returns whether `name` is the path of a TOML file, as opposed to a built-in name."""
    return name.lower().endswith(".toml")


class DataSettings(Section):
    """Selects the recordings, and how they are split, windowed and assigned to sites."""

    scenario: str = Field(default="demo", description="A built-in scenario, or a scenario's TOML file")
    data: str | None = Field(default=None, description="Your recordings: a manifest, or a SITE/LABEL folder")
    data_dir: str | None = Field(default=None, description="The folder with a public data set's files")
    seed: int = Field(default=0, ge=0, lt=2**63, description="Fixes windows, noise and training")
    split: Literal["test", "development"] = Field(
        default="test", description="`development` drops the test data and splits the rest again"
    )
    window: int | None = Field(
        default=None,
        ge=MIN_WINDOW,
        le=16384,
        description=f"Samples in a window; unset: {DEFAULT_WINDOW}, or as many as fit",
    )
    healthy: str | None = Field(
        default=None, description="The healthy class; unset: healthy, normal, ok, good or the like"
    )
    bearings: bool = Field(default=True, description="Use the bearings that a data set or manifest gives")
    sample_rate: float | None = Field(default=None, gt=0, description="Hz, for files that state no rate")
    max_windows: int = Field(
        default=1000,
        ge=2,
        le=20000,
        description="Most training windows of a class at a site, from your recordings",
    )
    snr_db: float | None = Field(
        default=None, ge=-60, le=120, description="White noise added to every window"
    )
    test_snr_db: float | None = Field(
        default=None, ge=-60, le=120, description="The same, for test windows only"
    )
    rare_classes: str | None = Field(
        default=None, description="Comma-separated; unset: the scenario's, or by counts"
    )
    conditions: str | None = Field(
        default=None, description="The operating conditions to use; unset: all, or the scenario's"
    )
    unseen: str | None = Field(
        default=None, description="The condition or machine that is kept for the test set alone"
    )
    calibration: Literal["labelled", "unlabelled", "none"] = Field(
        default="labelled", description="What the server may use of its calibration set"
    )
    clients: int | None = Field(
        default=None, ge=MIN_CLIENTS, le=MAX_CLIENTS, description="Spread the data over this many sites"
    )
    partition: Literal["iid", "dirichlet", "condition"] | None = Field(
        default=None, description="How `clients` spreads it; unset: iid"
    )
    dirichlet_alpha: float = Field(default=0.5, gt=0, description="Smaller values skew the classes more")
    lab_sites: str | None = Field(default=None, description="The sites of a lab; `--lab` sets it")

    @property
    def scored_snr_db(self) -> float | None:
        """The signal-to-noise ratio of test windows in dB, or None for no added noise."""
        return self.snr_db if self.test_snr_db is None else self.test_snr_db


class ModelSettings(Section):
    """Selects the network architecture."""

    model: str = Field(
        default="spectral", description="The network, by name or as `module:Class`; the teacher, if any"
    )
    lt_widths: str | None = Field(
        default=None, pattern=_FOUR_NUMBERS, description="Channels of LT's four stages"
    )
    lt_depths: str | None = Field(
        default=None, pattern=_FOUR_NUMBERS, description="Blocks in LT's four stages"
    )
    lt_expansion: int = Field(default=2, ge=1, le=8, description="Expansion ratio of LT's channel mixer")
    lt_se: Literal["first", "second", "all", "none"] = Field(
        default="first", description="Which blocks of an LT stage have squeeze-and-excitation"
    )


class TrainingSettings(Section):
    """Configures a site's training loop."""

    local_epochs: int = Field(default=2, ge=1, description="Passes over a site's windows each round")
    batch_size: int = Field(default=64, ge=2, description="Most windows in a step")
    optimizer: Literal["adam", "sgd"] = Field(default="adam", description="The sites' optimiser")
    learning_rate: float = Field(default=3e-3, gt=0, description="For sites and teacher")
    momentum: float = Field(default=0.9, ge=0, lt=1, description="For `sgd`")
    schedule: Literal["constant", "cosine"] = Field(
        default="constant", description="Learning rate over the rounds"
    )
    augment: bool = Field(
        default=True, description="Shift, noise and sensor dropout in training; off in the papers' scenarios"
    )
    precision: Literal["float32", "bfloat16"] = Field(
        default="float32", description="`bfloat16`: mixed, for training"
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="`auto` takes a GPU if there is one"
    )


class SiteSettings(TrainingSettings, ModelSettings, DataSettings):
    """The data, model and training settings that a site needs."""
