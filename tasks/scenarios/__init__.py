"""The scenario file: which data set, who holds what, and what is tested."""

import re
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from tasks.errors import build_unknown_name_error
from tasks.settings import MAX_CLIENTS, Section, is_toml_path
from tasks.signal.spans import TEST_FRACTION

BUILT_IN_DIRECTORY = Path(__file__).parent


class SitePlan(Section):
    """One `[[sites]]` table."""

    windows: int = Field(ge=1)  # training windows of each class and condition
    rare_windows: int | None = Field(default=None, ge=0)  # of a rare class in all; unset: as the others
    share: float = Field(default=1, gt=0)  # of a recording, relative to the other sites that hold it
    snr_db: float | None = None
    conditions: list[str] | None = None
    sensors: list[str] | None = Field(default=None, min_length=1)
    copies: int = Field(default=1, ge=1, le=MAX_CLIENTS)


class CalibrationPlan(Section):
    """The `[calibration]` table. `share` is its fraction of each recording."""

    windows: int = Field(default=5, ge=0)  # of each class, spread over the conditions
    rare_windows: int | None = Field(default=None, ge=0)
    share: float = Field(default=0.08, ge=0, lt=0.5)


class ScoringPlan(Section):
    """The `[test]` table. `share` is its fraction of each recording."""

    windows: int = Field(default=100, ge=1)  # of each class, spread over the conditions
    share: float = Field(default=TEST_FRACTION, gt=0, le=0.5)
    drop_a_sensor: bool = False


class Scenario(Section):
    """A scenario's TOML file. Stored digests hash its field names and defaults."""

    description: str = ""
    dataset: str = ""
    sites: list[SitePlan] = Field(default_factory=list)
    # Whether diagnosis may use each recording's speed, bearing and baseline. The papers' methods don't.
    machines: bool = False
    # In place of `dataset` and `sites`: data sets, each of which is a site with all of its machines.
    rigs: list[str] = Field(default_factory=list)
    settings: dict[str, bool | int | float | str] = Field(default_factory=dict)  # defaults for the run
    augment: bool = True  # false turns augmentation off by default for every method, as in the papers
    conditions: list[str] | None = None
    unseen: str | None = None
    rare_classes: tuple[str, ...] = ()
    relabel: re.Pattern[str] | None = None
    window: int | None = None
    calibration: CalibrationPlan = CalibrationPlan()
    test: ScoringPlan = ScoringPlan()

    @model_validator(mode="after")
    def _require_recordings(self) -> Self:
        if not self.rigs and not (self.dataset and self.sites):
            raise ValueError("a scenario needs a `dataset` and at least one of `[[sites]]`")
        return self


def list_scenario_names() -> list[str]:
    """Return the names of the built-in scenarios."""
    return sorted(path.stem for path in BUILT_IN_DIRECTORY.glob("*.toml"))


def load_scenario(name: str) -> Scenario:
    """Read a built-in scenario, or a file. A data set that a file names is relative to it."""
    if not is_toml_path(name) and name not in list_scenario_names():
        raise build_unknown_name_error("scenario", name, list_scenario_names())
    path = Path(name) if is_toml_path(name) else BUILT_IN_DIRECTORY / f"{name}.toml"
    scenario = Scenario.from_toml(path, "the scenario")
    if is_toml_path(scenario.dataset):
        return scenario.replace(dataset=str(path.parent / Path(scenario.dataset).expanduser()))
    return scenario
