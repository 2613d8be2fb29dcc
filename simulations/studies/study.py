"""The definition of a study, and the arms and cells that it expands to."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from fedslim_app.results.run_directory import RunDirectory
from strategies.settings import normalize_keys
from tasks.errors import FedslimError, build_unknown_name_error
from tasks.settings import Section, is_toml_path

type SettingValue = bool | int | float | str
type Overrides = dict[str, SettingValue]
BUILT_IN_DIRECTORY = Path(__file__).parent


class Study(Section):
    """The content of a study file. docs/comparing.md describes its keys."""

    description: str = ""
    paper_data: str = ""  # for a published experiment: the data set that its authors used,
    stand_in: str = ""  # and what the study uses in its place, if it has to
    strategies: list[str] = Field(default_factory=list)
    seeds: int = Field(default=5, ge=1, le=1000)
    controls: bool = True
    settings: Overrides = Field(default_factory=dict)
    sweep: dict[str, Annotated[list[SettingValue], Field(min_length=1)]] = Field(default_factory=dict)
    variants: dict[str, Overrides] = Field(default_factory=dict)

    @field_validator("settings", "sweep")
    @classmethod
    def _normalize_table(cls, table: dict[str, Any]) -> dict[str, Any]:
        return normalize_keys(table)

    @field_validator("variants")
    @classmethod
    def _normalize_variants(cls, variants: dict[str, Overrides]) -> dict[str, Overrides]:
        return {name: normalize_keys(overrides) for name, overrides in variants.items()}

    def describe_data(self) -> list[str]:
        """Returns a sentence for each of `paper_data` and `stand_in` that is set."""
        facts = {"The paper's data": self.paper_data, "The study's stand-in": self.stand_in}
        return [f"{subject}: {fact}." for subject, fact in facts.items() if fact]


def list_study_names() -> list[str]:
    """Lists the built-in studies, such as `dfed-lt/table-4`."""
    paths = (path.relative_to(BUILT_IN_DIRECTORY) for path in BUILT_IN_DIRECTORY.rglob("*.toml"))
    return sorted(path.with_suffix("").as_posix() for path in paths)


def load_study(name: str | Path) -> Study:
    """Loads a TOML file, or else a built-in study. Relative paths in it are resolved against the file."""
    path = Path(name)
    if not path.suffix and not path.is_file():
        if name not in list_study_names():
            raise build_unknown_name_error("study", str(name), list_study_names())
        path = BUILT_IN_DIRECTORY / f"{name}.toml"
    study = Study.from_toml(path, "the study")

    def resolve_path(key: str, value: SettingValue) -> SettingValue:
        is_path = key in ("data", "data-dir") or (key == "scenario" and is_toml_path(str(value)))
        return str((path.parent / Path(str(value)).expanduser()).resolve()) if is_path and value else value

    def resolve_paths(overrides: Overrides) -> Overrides:
        return {key: resolve_path(key, value) for key, value in overrides.items()}

    return study.replace(
        settings=resolve_paths(study.settings),
        sweep={key: [resolve_path(key, value) for value in values] for key, values in study.sweep.items()},
        variants={name: resolve_paths(overrides) for name, overrides in study.variants.items()},
    )


def parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[SettingValue]]:
    """Parses `KEY=V1,V2` arguments. If the values contain a semicolon, that is the separator."""
    parsed: dict[str, list[SettingValue]] = {}
    for sweep in sweeps:
        key, equals, values = sweep.partition("=")
        key = key.strip().replace("_", "-")
        if not equals or not values.strip():
            raise FedslimError(f"--sweep takes KEY=V1,V2, and '{sweep}' has no values.")
        if key in parsed:
            raise FedslimError(f"--sweep names {key} twice.")
        parts = values.removesuffix(";").split(";") if ";" in values else values.split(",")
        parsed[key] = [part.strip() for part in parts]
    return parsed


def format_overrides(overrides: Mapping[str, object]) -> str:
    """Formats settings as `key=value, key=value`."""
    return ", ".join(f"{key}={format_value(value)}" for key, value in overrides.items())


def format_value(value: object) -> str:
    """Formats a setting's value as on the command line, and the empty string as `unset`."""
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if isinstance(value, bool) else str(value) or "unset"


@dataclass(frozen=True)
class Arm:
    """A row of the table: one method in one setting. Arms of one setting share their data."""

    strategy: str
    variant: str
    setting: Overrides
    tuning: Overrides  # swept values that only some methods read
    stage_qualifier: str = ""  # from the finished runs, if they omitted a stage of the strategy

    @property
    def method(self) -> str:
        """The strategy with what distinguishes this arm, as in `relation-kd (full, temperature=2)`."""
        details = ", ".join(filter(None, [self.variant, format_overrides(self.tuning)]))
        details = ", ".join(filter(None, [self.stage_qualifier, "" if details == self.strategy else details]))
        return f"{self.strategy} ({details})" if details else self.strategy

    @property
    def label(self) -> str:
        """The method with its setting, which is unique in a study."""
        return f"{self.method} at {format_overrides(self.setting)}" if self.setting else self.method

    def get_directory_name(self, seed: int) -> str:
        """Returns the name of a run's directory. It is safe in any file system, and unique in a study."""
        name = re.sub(r"[^a-z0-9]+", "-", self.label.lower()).strip("-")[:80]
        if name != self.label:  # two labels may have the same slug
            name += "-" + hashlib.sha256(self.label.encode(errors="replace")).hexdigest()[:6]
        return f"{name}-seed-{seed}"


@dataclass(frozen=True)
class Cell:
    """One run: an arm with one seed. `config` is its resolved settings."""

    arm: Arm
    config: Mapping[str, Any]
    data_digests: Mapping[str, str]  # by site
    code_digest: str

    @property
    def run_directory(self) -> RunDirectory:
        return RunDirectory(self.config["out"])

    @property
    def label(self) -> str:
        return f"{self.arm.label}, seed {self.config['seed']}"


@dataclass(frozen=True)
class Plan:
    """A study's validated cells, and the notes that its report shows."""

    description: str
    output_directory: Path
    lead_strategy: str  # the strategy under study; the others are its baselines
    cells: Sequence[Cell]
    notes: Sequence[str]
