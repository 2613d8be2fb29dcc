"""A run's settings: which method runs, that method's settings, and its outputs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import Field

from strategies.baselines.settings import parse_options
from strategies.registry import DEFAULT_STRATEGY, METHODS, get_settings_class
from strategies.settings import KEY_ALIASES, UNSET, MethodSettings, RunConfig, normalize_settings
from tasks.errors import FedslimError, build_unknown_name_error
from tasks.plugins import is_class_path
from tasks.settings import Section


class LaunchSettings(Section):
    """The settings that belong to no method: which one runs, from which state, and what it writes."""

    strategy: str = Field(default=DEFAULT_STRATEGY, description="A built-in method, or `module:Class`")
    out: str | None = Field(default=None, description="The run folder; unset: a new one under runs/")
    resume: bool = Field(default=False, description="Go on from the run folder's checkpoint")
    from_run: str | None = Field(
        default=None, description="An earlier run, whose stored statistics serve; `--from`"
    )
    drop_sites: str | None = Field(default=None, description="Comma-separated: sites of that run to remove")
    replace_sites: str | None = Field(
        default=None,
        description="Comma-separated: sites whose recordings replace their statistics in that run",
    )
    export: bool = Field(default=True, description="Write model.onnx and measure its cost")
    report: bool = Field(default=True, description="Write report.html")

    @classmethod
    def select(cls, values: Mapping[str, object]) -> Self:
        """Builds these settings from the `values` that belong to them, with absolute paths."""
        launch = cls.from_mapping(
            {key: value for key, value in normalize_settings(values).items() if key in cls.list_keys()}
        )
        for key, sites in (("drop-sites", launch.drop_sites), ("replace-sites", launch.replace_sites)):
            if sites and not (launch.from_run or launch.resume):
                raise FedslimError(f"{key}={sites} needs --from, the run that has those sites.")
        paths = {"out": launch.out, "from_run": launch.from_run}
        return launch.replace(
            **{key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path}
        )


SECTIONS: list[type[Section]] = [
    LaunchSettings,
    *dict.fromkeys(entry.settings for entry in METHODS.values()),
]
KEYS = list(dict.fromkeys(key for section in SECTIONS for key in section.list_keys()))


@dataclass(frozen=True)
class RunSettings:
    """The launch settings of a run, and those of its method."""

    launch: LaunchSettings
    method: MethodSettings

    @classmethod
    def select(cls, values: Mapping[str, object]) -> Self:
        """Builds the settings from the `values` that the chosen strategy reads, and ignores the others."""
        launch = LaunchSettings.select(values)
        method_values = _unpack_strategy_options(values, launch.strategy)
        return cls(launch, get_settings_class(launch.strategy).select(method_values))

    @classmethod
    def resolve(cls, values: Mapping[str, object]) -> Self:
        """Builds the settings. Raises FedslimError for a key that is unknown or would have no effect."""
        launch = LaunchSettings.select(values)
        settings_class = get_settings_class(launch.strategy)
        values = _unpack_strategy_options(values, launch.strategy)
        require_known_keys(values, settings_class.list_keys())
        method_values = {key: value for key, value in values.items() if key not in launch.list_keys()}
        return cls(launch, settings_class.resolve(method_values, launch.strategy))

    @property
    def class_paths(self) -> list[str]:
        """The `module:Class` paths of the custom strategy and model, if any."""
        return list(filter(is_class_path, (self.launch.strategy, self.method.model)))

    def replace_output_directory(self, path: Path) -> Self:
        """Returns a copy with `out` set to `path`."""
        return replace(self, launch=self.launch.replace(out=str(path)))

    def run_config(self) -> RunConfig:
        """Returns every effective setting as Flower's run config, in which UNSET stands for None."""
        launch_values = self.launch.model_dump(by_alias=True)
        launch_config = {key: UNSET if value is None else value for key, value in launch_values.items()}
        return launch_config | self.method.to_run_config()


def _unpack_strategy_options(values: Mapping[str, object], strategy: str) -> dict[str, object]:
    """Unpacks `strategy-options` for a custom method, since Flower rejects keys that are not declared."""
    values = normalize_settings(values)
    if is_class_path(strategy) and "strategy-options" not in get_settings_class(strategy).list_keys():
        try:
            return normalize_settings(parse_options(values.pop("strategy-options", {}))) | values
        except ValueError as error:
            raise FedslimError(f"Invalid setting. strategy-options: {error}") from None
    return values


def require_known_keys(keys: Iterable[str], custom_keys: Iterable[str] = ()) -> None:
    """Raises FedslimError for a key that is neither a built-in method's nor among `custom_keys`."""
    known_keys = {*KEYS, *custom_keys}
    if unknown_keys := set(keys) - known_keys:
        raise build_unknown_name_error("setting", min(unknown_keys), {*known_keys, *KEY_ALIASES})
