"""The baselines' settings."""

import json
from typing import Any

from pydantic import Field, field_validator

from strategies.settings import CalibrationSettings, CompressionSettings, MethodSettings, SlimmingSettings
from tasks.models.discriminant import HeadSettings
from tasks.settings import ModelSettings, TrainingSettings


class FedAvgSettings(CalibrationSettings):
    """For the methods that average weights."""

    use_calibration: bool = Field(
        default=False, description="The average is also trained on the calibration set"
    )


class FedAvgMomentsSettings(HeadSettings, FedAvgSettings):
    """The settings of `fedavg-moments`."""


class FedProxSettings(FedAvgSettings):
    """The settings of `fedprox`."""

    proximal_mu: float = Field(
        default=0.01, ge=0, description="Weight of the pull towards the round's weights"
    )


class FedPruningSettings(CompressionSettings, FedAvgSettings):
    """The settings of `fed-pruning`."""


class FedSlimmingSettings(SlimmingSettings, FedAvgSettings):
    """The settings of `fed-slimming`."""


class CalibrationOnlySettings(CalibrationSettings):
    """The settings of `calibration-only`."""

    def get_effective_keys(self) -> set[str]:
        return super().get_effective_keys() - {"local-epochs"}  # no site trains


class EnvelopeRuleSettings(MethodSettings):
    """The settings of `envelope-rule`, which trains nothing."""

    def get_effective_keys(self) -> set[str]:
        ignored_keys = {*TrainingSettings.list_keys(), *ModelSettings.list_keys()}
        return super().get_effective_keys() - ignored_keys - {"rounds", "patience", "preset", "int8"}


class FlowerSettings(FedAvgSettings):
    """For a Flower strategy that runs through `FlowerAdapter`."""

    strategy_options: str = Field(
        default="{}", description="The arguments of a Flower strategy, as a JSON object"
    )

    @field_validator("strategy_options", mode="before")
    @classmethod
    def _serialize_options(cls, options: object) -> str:
        parsed = parse_options(options)
        return options if isinstance(options, str) else json.dumps(parsed)


def parse_options(options: object) -> dict[str, Any]:
    """Returns `strategy-options`, given as a dict or as JSON. Raises ValueError for anything else."""
    parsed = json.loads(options) if isinstance(options, str) else options
    if not isinstance(parsed, dict):
        raise ValueError('it must be a JSON object such as {"eta": 0.01}')
    return parsed
