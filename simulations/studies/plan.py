"""Expands a study into cells, and validates every one of them before anything starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from fedslim_app.settings import SECTIONS, RunSettings, require_known_keys
from simulations.studies.study import Arm, Cell, Overrides, Plan, SettingValue, Study, format_overrides
from strategies.registry import CONTROLS, DEFAULT_STRATEGY, RULE_BASED_CONTROL, get_settings_class
from strategies.settings import UNSET, CalibrationSettings, MethodSettings, normalize_keys, normalize_settings
from tasks.data.task import SERVER, UNLABELLED
from tasks.errors import FedslimError
from tasks.plugins import compute_code_digest
from tasks.scenarios import load_scenario
from tasks.settings import DataSettings
from tasks.sources.selection import open_source

# Compared methods share these, whatever their defaults.
SHARED_TRAINING_KEYS = (
    *("model", "rounds", "patience", "local-epochs", "batch-size"),
    *("optimizer", "learning-rate", "schedule", "augment"),
)
# What the controls read. Sweeping any other key adds arms to a setting, and doesn't repeat the controls.
CONTROL_KEYS = {*CalibrationSettings.list_keys(), "export", "report"}
# The keys that a study can't vary, each with what to use instead.
RESERVED_KEYS = {"seed": "--seeds", "out": "--out", "resume": "running the command again"}


def apply_overrides(
    study: Study,
    overrides: Mapping[str, Any],
    strategies: Sequence[str],
    sweep: Mapping[str, Sequence[SettingValue]],
) -> Study:
    """Returns the study with the user's options, which replace its settings, sweep and variants by key."""
    overrides, sweep = normalize_keys(overrides), normalize_keys(sweep)
    if conflicting_keys := sorted(overrides.keys() & sweep.keys()):
        raise FedslimError(f"{conflicting_keys[0]} is both set and swept. Give one or the other.")
    settings = {key: value for key, value in overrides.items() if key not in ("strategy", "resume")}
    replaced_keys = {*settings, *sweep}
    if replaced_keys & {"scenario", "data"}:
        replaced_keys |= {"scenario", "data"}

    def drop_replaced(table: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key not in replaced_keys}

    lead = [overrides["strategy"]] if overrides.get("strategy") else []
    return study.replace(
        strategies=list(dict.fromkeys([*lead, *(strategies or study.strategies)])),
        settings=drop_replaced(study.settings) | settings,
        sweep=drop_replaced(study.sweep) | dict(sweep),
        variants={name: drop_replaced(variant) for name, variant in study.variants.items()},
    )


class _DataProfile(NamedTuple):
    digests: dict[str, str]  # by site
    has_speeds: bool
    has_labelled_calibration: bool


def _inspect_data(settings: MethodSettings) -> _DataProfile:
    source = open_source(settings, check_leaks=True)
    source.fetch()  # here, because Ray's workers have no access to a proxy
    splits = {site: source.get_splits(site, None) for site in (*source.list_sites(), SERVER)}
    has_labels = any(clip.window_count and clip.label != UNLABELLED for clip in splits[SERVER].training)
    return _DataProfile(
        digests={site: site_splits.digest for site, site_splits in splits.items()},
        has_speeds=all(splits[site].has_speeds for site in source.list_sites()),
        has_labelled_calibration=has_labels and settings.calibration == "labelled",
    )


class _PlannedArm(NamedTuple):
    arm: Arm
    settings: RunSettings
    data: _DataProfile


class _Planner:
    def __init__(self, study: Study) -> None:
        self.study = study
        variant_strategies = [str(row["strategy"]) for row in study.variants.values() if "strategy" in row]
        if not study.strategies and not 0 < len(variant_strategies) == len(study.variants):
            raise FedslimError(
                "Name the methods to compare: --strategies A,B, or `strategies` in a study file."
            )
        self.strategies = [*study.strategies, *variant_strategies]
        self.sections = [*map(get_settings_class, self.strategies), *SECTIONS]
        self.varied_keys = [*study.sweep, *(key for variant in study.variants.values() for key in variant)]
        self.arms: dict[str, _PlannedArm] = {}  # by label
        self.profiles: dict[str, _DataProfile] = {}  # by data settings, as JSON
        self.notes: list[str] = []

    def validate_keys(self) -> None:
        study = self.study
        known_keys = [key for section in self.sections for key in section.list_keys()]
        require_known_keys([*study.settings, *self.varied_keys], known_keys)
        if "strategy" in study.sweep or "strategy" in study.settings:
            raise FedslimError("`strategy` can't be set or swept: use --strategies, or `strategies`.")
        for key in self.varied_keys:
            if key in RESERVED_KEYS:
                raise FedslimError(f"{key} can't be swept or set by a variant: use {RESERVED_KEYS[key]}.")
        for name, variant in study.variants.items():
            if keys := sorted(variant.keys() & study.sweep.keys()):
                raise FedslimError(f"The variant '{name}' sets {keys[0]}, which the study also sweeps.")

    def reject_unused_keys(self) -> None:
        used_keys = {key for planned in self.arms.values() for key in planned.settings.run_config()}
        if any(planned.settings.class_paths for planned in self.arms.values()):
            used_keys.add("strategy-options")  # a user's method takes its options from it
        if unused_keys := {*normalize_settings(self.study.settings), *self.varied_keys} - used_keys:
            raise FedslimError(f"No strategy or model in this comparison reads `{min(unused_keys)}`.")

    def _parse_value(self, key: str, value: SettingValue) -> SettingValue:
        """Validates one value, so that `2` from an option and `2.0` from a file are the same."""
        if value == UNSET:
            return value
        section = next(section for section in self.sections if key in section.list_keys())
        try:
            return section.from_mapping({key: value}).model_dump(by_alias=True)[key]
        except FedslimError as error:
            raise FedslimError(f"At {format_overrides({key: value})}: {error}") from None

    def _iter_sweep_points(self) -> Iterator[Overrides]:
        sweep = self.study.sweep
        axes = [dict.fromkeys(self._parse_value(key, value) for value in sweep[key]) for key in sweep]
        return (dict(zip(sweep, point, strict=True)) for point in product(*axes))

    def _list_varied_keys(self, strategy: str) -> list[str]:
        """Returns the keys that vary between this strategy's arms.

        They count as set in every arm, also where their value is unset, so that all run the same stages.
        """
        variants = [row for row in self.study.variants.values() if row.get("strategy", strategy) == strategy]
        return [*self.study.sweep, *(key for variant in variants for key in variant)]

    def _select_shared_values(self, overrides: Overrides) -> dict[str, Any]:
        """Returns the lead's values of SHARED_TRAINING_KEYS. `augment` is off if any strategy has it off."""
        methods = [RunSettings.select(overrides | {"strategy": name}).method for name in self.strategies]
        values = methods[0].model_dump(by_alias=True)
        values["augment"] = all(method.augment for method in methods)
        # Each method applies a scenario's `settings` through its own `from_scenario`.
        scenario_keys = {} if values["data"] else normalize_keys(load_scenario(values["scenario"]).settings)
        return {key: values[key] for key in SHARED_TRAINING_KEYS if key not in scenario_keys}

    def _add_arm(self, arm: Arm, arm_overrides: Overrides) -> None:
        overrides = {"report": False, **self.study.settings, **arm_overrides}
        try:
            if (scenario := overrides.get("scenario")) and (data := overrides.get("data")):
                raise FedslimError(f"Give either a scenario or data, not both: '{scenario}' and '{data}'.")
            explicit_keys = [*normalize_settings(overrides), *self._list_varied_keys(arm.strategy)]
            settings = RunSettings.select(
                overrides
                | self._select_shared_values(overrides)
                | get_settings_class(arm.strategy).record_explicit_keys(explicit_keys)
                | {"strategy": arm.strategy}
            )
            data_key = settings.method.model_dump_json(include=set(DataSettings.model_fields))
            if data_key not in self.profiles:
                self.profiles[data_key] = _inspect_data(settings.method)
        except FedslimError as error:
            raise FedslimError(f"{arm.label}: {error}") from None
        # A method that does not read a swept key runs once, and not for each of its values.
        config = settings.run_config()
        arm = replace(arm, tuning={key: value for key, value in arm.tuning.items() if key in config})
        self.arms[arm.label] = _PlannedArm(arm, settings, self.profiles[data_key])

    def add_methods(self) -> None:
        variants = self.study.variants or {"": {}}
        for (name, variant), point in product(variants.items(), self._iter_sweep_points()):
            data_keys = sorted(variant.keys() & DataSettings.list_keys())
            setting = {key: self._parse_value(key, variant[key]) for key in data_keys}
            setting |= {key: value for key, value in point.items() if key in CONTROL_KEYS}
            tuning = {key: value for key, value in point.items() if key not in CONTROL_KEYS}
            for strategy in [str(variant["strategy"])] if "strategy" in variant else self.study.strategies:
                self._add_arm(Arm(strategy, name, setting, tuning), variant | point)

    def add_controls(self) -> None:
        for arm, settings, data in list(self.arms.values()):
            strategies = {
                other.strategy for other, _, _ in self.arms.values() if other.setting == arm.setting
            }
            has_rigs = settings.method.data is None and load_scenario(settings.method.scenario).rigs
            controls = (*CONTROLS, RULE_BASED_CONTROL) if has_rigs else CONTROLS
            for control in (name for name in controls if name not in strategies):
                if control == "calibration-only" and not data.has_labelled_calibration:
                    suffix = f" at {format_overrides(arm.setting)}" if arm.setting else ""
                    self.notes.append(f"{control} is left out{suffix}: there is no labelled calibration set.")
                else:
                    self._add_arm(Arm(control, "", arm.setting, {}), arm.setting)

    def describe_shared_training(self) -> str:
        configs = [planned.settings.method.model_dump(by_alias=True) for planned in self.arms.values()]
        varied_keys = [key for key in SHARED_TRAINING_KEYS if len({config[key] for config in configs}) > 1]
        shared = {key: configs[0][key] for key in SHARED_TRAINING_KEYS if key not in varied_keys}
        note = "Every method that trains a network has these settings, whatever its own: "
        note += f"{format_overrides(shared)}."
        note += f" The study varies {', '.join(varied_keys)}." if varied_keys else ""
        has_speeds = any(profile.has_speeds for profile in self.profiles.values())
        has_baselines = {planned.arm.strategy for planned in self.arms.values()} > {DEFAULT_STRATEGY}
        if has_speeds and has_baselines and shared.get("model", "symptoms") != "symptoms":
            note += (
                f" Only {DEFAULT_STRATEGY} uses the machines' speeds here. To give every method the symptoms "
                "too, add --model symptoms."
            )
        return note


def plan_study(study: Study, output_directory: Path) -> Plan:
    """Lists a study's runs, seed by seed, so that an interrupted study has complete pairs.

    Each setting goes to the methods that read it. Raises FedslimError if none does, or a run is invalid.
    """
    planner = _Planner(study)
    planner.validate_keys()
    planner.add_methods()
    if study.controls:
        planner.add_controls()
    else:
        planner.notes.append("The controls are switched off, so nothing here shows what federating adds.")
    planner.reject_unused_keys()
    cells = []
    for seed_offset, (arm, settings, data) in product(range(study.seeds), planner.arms.values()):
        seed = settings.method.seed + seed_offset
        run_path = output_directory / arm.get_directory_name(seed)
        config = settings.run_config() | {"seed": seed, "out": str(run_path), "resume": False}
        cells.append(Cell(arm, config, data.digests, compute_code_digest(*settings.class_paths)))
    notes = [*study.describe_data(), planner.describe_shared_training(), *dict.fromkeys(planner.notes)]
    return Plan(study.description, output_directory, planner.strategies[0], cells, notes)
