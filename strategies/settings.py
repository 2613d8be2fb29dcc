"""The settings that every method has. A method's further ones are in its package's `settings.py`.

These modules import neither Flower nor torch, so that settings can be checked before anything starts.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from tasks import DEFAULT_WINDOW
from tasks.errors import FedslimError, build_unknown_name_error
from tasks.name_lists import join_names
from tasks.plugins import is_class_path
from tasks.scenarios import load_scenario
from tasks.settings import LT_KEYS, LT_MODELS, MODELS, SiteSettings, is_toml_path

EXCHANGE_KEYS = ("min-sites", "deadline", "retries")
UNSET = ""  # Flower's run config has no null
KEY_ALIASES = {"num-server-rounds": "rounds"}  # Flower's usual keys
type RunConfig = dict[str, bool | int | float | str]
PRESETS: Mapping[str, Mapping[str, object]] = {
    "relation-kd-paper": {  # its Table 3
        "model": "cnn",
        "student-model": "cnn",
        "rounds": 100,
        "patience": 10,
        "local-epochs": 5,
        "learning-rate": 1e-3,
        "student-learning-rate": 5e-4,
        "gate-learning-rate": 1e-3,
        "student-steps": 800,
        "augment": False,
    },
    "dfed-lt-paper": {
        "optimizer": "sgd",
        "momentum": 1e-4,
        "learning-rate": 1e-3,
        "schedule": "constant",
        "batch-size": 32,
        "local-epochs": 3,
        "rounds": 500,
        "augment": False,
    },
}


def _is_set(value: object) -> bool:
    return value is not None and value != UNSET


def normalize_keys[Value](values: Mapping[str, Value]) -> dict[str, Value]:
    """Spells the keys with dashes and resolves KEY_ALIASES. Raises if an alias contradicts its key."""
    normalized = {key.replace("_", "-"): value for key, value in values.items()}
    for alias, key in KEY_ALIASES.items():
        if alias not in normalized:
            continue
        alias_value = normalized.pop(alias)
        if not _is_set(normalized.get(key)):
            normalized[key] = alias_value
        elif _is_set(alias_value) and str(alias_value) != str(normalized[key]):
            raise FedslimError(
                f"{alias}={alias_value} conflicts with {key}={normalized[key]}. Both keys name one setting."
            )
    return normalized


def normalize_settings(values: Mapping[str, object]) -> dict[str, object]:
    """Normalizes the keys, converts paths and lists to strings, and drops values that are unset."""

    def convert_value(value: object) -> object:
        if isinstance(value, list | tuple):
            return join_names(value)
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    normalized = normalize_keys({key: convert_value(value) for key, value in values.items()})
    return {key: value for key, value in normalized.items() if _is_set(value)}


class MethodSettings(SiteSettings):
    """Everything that decides what a method learns. Subclass it to give a method options of its own."""

    defaults: ClassVar[Mapping[str, object]] = {}  # where the method differs from the general defaults

    rounds: int = Field(
        default=10, ge=1, le=100_000, description="Most rounds of training; also `num-server-rounds`"
    )
    patience: int = Field(
        default=0, ge=0, description="Stop after this many rounds with no better validation F1"
    )
    int8: bool = Field(default=False, description="Round the final weights to eight bits, for a smaller file")
    min_sites: int | None = Field(default=None, ge=1, description="Fewest sites that must answer; unset: all")
    deadline: float = Field(default=3600, gt=0, description="Seconds that sites get to answer")
    retries: int = Field(default=0, ge=0, description="Deadlines to wait again for a site that is needed")
    preset: Literal["relation-kd-paper", "dfed-lt-paper"] | None = Field(
        default=None, description="A paper's training settings, in place of the method's defaults"
    )

    def get_effective_keys(self) -> set[str]:
        """Returns the keys that have an effect under this method and model."""
        return set(self.list_keys()) - (set() if self.model in LT_MODELS else LT_KEYS)

    @classmethod
    def select_scenario_defaults(cls, values: Mapping[str, object]) -> dict[str, object]:
        """Returns the defaults that this method takes from a scenario's `settings`."""
        return dict(values)

    @classmethod
    def record_explicit_keys(cls, keys: Iterable[str]) -> dict[str, object]:
        """Returns the values in which this method records that the user has set `keys`.

        A run config holds every setting, so only such a record tells an explicit value from a default.
        """
        return {}

    @classmethod
    def select(cls, values: Mapping[str, object]) -> Self:
        """Builds settings from those of `values` that the method has a key for.

        In rising precedence: the fields' defaults, `defaults`, a preset's, the scenario's, `values`.
        """
        keys = set(cls.list_keys())
        overrides = {key: value for key, value in normalize_settings(values).items() if key in keys}
        overrides = cls.record_explicit_keys(overrides) | overrides
        requested = cls.from_mapping(overrides)
        defaults = {**cls.defaults, **PRESETS.get(requested.preset or "", {})}
        if requested.data is None:
            scenario = load_scenario(requested.scenario)
            if not scenario.augment:
                defaults["augment"] = False
            defaults["window"] = scenario.window or DEFAULT_WINDOW
            defaults |= cls.select_scenario_defaults(normalize_keys(scenario.settings))
        settings = cls.from_mapping({key: defaults[key] for key in defaults if key in keys} | overrides)
        if settings.model not in MODELS and not is_class_path(settings.model):
            raise build_unknown_name_error("model", settings.model, MODELS)
        return settings._make_paths_absolute()

    @classmethod
    def resolve(cls, values: Mapping[str, object], method_name: str) -> Self:
        """Builds settings as `select` does, but raises FedslimError for a key that has no effect."""
        settings = cls.select(values)
        for key in sorted(normalize_settings(values).keys() - settings.get_effective_keys()):
            reader = f"The model {settings.model}" if key in LT_KEYS else method_name
            raise FedslimError(
                f"{reader} does not read `{key}`. `fedslim list` shows who reads each setting."
            )
        return settings

    def _make_paths_absolute(self) -> Self:
        # Flower's processes run in other working directories.
        paths = {"data": self.data, "data_dir": self.data_dir}
        if is_toml_path(self.scenario):
            paths["scenario"] = self.scenario
        return self.replace(
            **{key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path}
        )

    def to_run_config(self) -> RunConfig:
        """Returns the effective settings, in the form of Flower's run config."""
        keys = self.get_effective_keys()
        values: dict[str, Any] = self.model_dump(by_alias=True, mode="json")
        return {key: UNSET if value is None else value for key, value in values.items() if key in keys}


class CalibrationSettings(MethodSettings):
    """For methods that train on the server's calibration set."""

    server_steps: int = Field(default=60, ge=1, description="Steps on the calibration set each round")


class CompressionSettings(MethodSettings):
    """For methods that prune or slim the model."""

    size_ratio: float = Field(
        default=0.45, gt=0, le=1, description="The share of a model that slimming keeps"
    )

    @property
    def compression_rounds(self) -> int:
        """The rounds in which the model shrinks: the first half, which leaves the second for fine-tuning."""
        return max(self.rounds // 2, 1)


class SlimmingSettings(CompressionSettings):
    """For methods that remove channels."""

    max_parameters: int | None = Field(default=None, ge=1, description="Size budget of the final model")
