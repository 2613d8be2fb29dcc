"""Collects a study's finished runs by setting and by arm, and tests the arms against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fedslim_app.results.score_names import SCORES
from fedslim_app.results.stages import format_stage_qualifier
from simulations.studies import statistics
from simulations.studies.statistics import PairedTest, ValuesBySeed, compute_mean_and_std
from simulations.studies.study import Arm, Cell, Plan, format_overrides
from strategies.registry import ABLATIONS, CONTROLS, RULE_BASED_CONTROL

# The further columns of summary.csv. Times are left out, so that the same study always gives the same file.
AVERAGED_KEYS = (
    *("parameters", "nonzero_parameters", "trained_windows", "rounds"),
    *("upload_bytes", "download_bytes", "traffic_bytes"),
)
CONSTANT_KEYS = (
    *("scenario", "simulated", "split"),
    *("independent_test_windows", "independent_rare_windows", "stages"),
)
SENSOR_PREFIX, SITE_PREFIX = "accuracy_with_only_", "validation_accuracy_at_"  # in results.csv
MAX_SITE_COLUMNS = 10

type Record = dict[str, Any]


@dataclass(eq=False)
class ArmResults:
    """An arm's finished runs."""

    arm: Arm
    role: str  # lead, baseline, ablation or control
    records: list[Record] = field(default_factory=list)  # each run's row of results.csv
    notes: dict[str, str] = field(default_factory=dict)  # with the label of the first run that has the note
    tests: dict[str, PairedTest] = field(default_factory=dict)  # by score

    def get_values(self, key: str) -> ValuesBySeed:
        """Returns a column of `records` by seed, without the runs that lack it."""
        return {record["seed"]: float(record[key]) for record in self.records if record.get(key) is not None}

    def compute_mean(self, key: str) -> float | None:
        """Returns a column's mean over the seeds, or None if no run has it."""
        return compute_mean_and_std(self.get_values(key))[0]


def find_best(rows: Sequence[ArmResults], score: str) -> ArmResults | None:
    """Returns the first of `rows` with the highest mean `score`, or None if none has that score."""
    scored_rows = [row for row in rows if row.get_values(score)]
    return max(scored_rows, key=lambda row: round(row.compute_mean(score) or 0, 12), default=None)


class SettingResults:
    """The arms of one setting. For each score, `references` has the arm that the others are tested against.

    That is the strongest baseline or, in a study with no baseline, the first arm of the lead strategy.
    """

    def __init__(self, rows: list[ArmResults]) -> None:
        self.rows, self.setting = rows, format_overrides(rows[0].arm.setting)
        record = rows[0].records[0]
        self.simulated, self.scenario, self.split = record["simulated"], record["scenario"], record["split"]
        self.references: dict[str, ArmResults] = {}
        for score in SCORES:
            if reference := find_best(self.select_rows("baseline") or self.select_rows("lead")[:1], score):
                self.references[score] = reference
                self._run_tests(score, reference)

    def _run_tests(self, score: str, reference: ArmResults) -> None:
        rows = [row for row in self.rows if row is not reference and row.get_values(score)]
        tests = [
            statistics.run_paired_test(row.get_values(score), reference.get_values(score)) for row in rows
        ]
        for row, test in zip(rows, statistics.apply_holm_correction(tests), strict=True):
            row.tests[score] = test

    def select_rows(self, *roles: str) -> list[ArmResults]:
        """Returns the rows that have one of `roles`."""
        return [row for row in self.rows if row.role in roles]


def _build_arm_record(arm: Arm) -> Record:
    identity = {"strategy": arm.strategy, "variant": arm.variant, "setting": format_overrides(arm.setting)}
    return identity | arm.setting | arm.tuning


def _build_run_record(cell: Cell, arm: Arm, result: Mapping[str, Any]) -> Record:
    """Returns a row of results.csv: the run's arm and seed, and every scalar of its result."""
    window_counts, by_sensors = result["independent_test_windows"], result["accuracy_by_sensors"]
    rare_counts = [window_counts[name] for name in result["rare_classes"]] if window_counts else []
    nested_keys = ("teacher", "cost", "independent_test_windows")  # either None or a table
    values = {key: value for key, value in result.items() if key not in nested_keys}
    values |= {f"teacher_{key}": value for key, value in (result["teacher"] or {}).items()}
    values |= result["cost"] or {}
    values |= {f"accuracy_{key}": value for key, value in by_sensors.items()}
    values |= {SENSOR_PREFIX + sensor: accuracy for sensor, accuracy in by_sensors.get("alone", {}).items()}
    if len(sites := result["sites"]) <= MAX_SITE_COLUMNS:
        values |= {SITE_PREFIX + name: site["validation_accuracy"] for name, site in sites.items()}
    return {
        "strategy": arm.strategy,
        "seed": result["seed"],
        **_build_arm_record(arm),
        **{key: value for key, value in values.items() if not isinstance(value, dict | list)},
        "independent_test_windows": sum(window_counts.values()) if window_counts else None,
        "independent_rare_windows": sum(rare_counts) if rare_counts else None,
        "preservation_met": (result.get("preservation") or {}).get("met"),
        "folder": cell.run_directory.path.name,
        "method": arm.method,
        "stages": "+".join(result["stages"]),
    }


def _get_role(strategy: str, lead_strategy: str) -> str:
    if strategy == lead_strategy:
        return "lead"
    if strategy in (*CONTROLS, RULE_BASED_CONTROL):
        return "control"
    return "ablation" if strategy in ABLATIONS else "baseline"


def load_results(plan: Plan) -> list[SettingResults]:
    """Reads the plan's finished runs. Settings, and the arms in each, are in the plan's order."""
    labels = list(dict.fromkeys(cell.arm.label for cell in plan.cells))
    rows_by_setting: dict[str, dict[str, ArmResults]] = {}
    for cell in sorted(plan.cells, key=lambda cell: labels.index(cell.arm.label)):
        rows = rows_by_setting.setdefault(format_overrides(cell.arm.setting), {})
        if cell.run_directory.result.exists():
            result = cell.run_directory.read_result()
            arm = replace(cell.arm, stage_qualifier=format_stage_qualifier(result))
            row = rows.setdefault(arm.method, ArmResults(arm, _get_role(arm.strategy, plan.lead_strategy)))
            row.records.append(_build_run_record(cell, arm, result))
            for note in result["notes"]:
                row.notes.setdefault(note, cell.label)
    return [SettingResults(list(rows.values())) for rows in rows_by_setting.values() if rows]


def list_rows(groups: Sequence[SettingResults]) -> list[ArmResults]:
    """Lists the rows of all `groups`, in order."""
    return [row for group in groups for row in group.rows]


def build_summary_record(group: SettingResults, row: ArmResults) -> Record:
    """Returns a row of summary.csv."""
    record = _build_arm_record(row.arm) | {"role": row.role, "seeds": len(row.records)}
    for score in SCORES:
        record[f"{score}_mean"], record[f"{score}_std"] = compute_mean_and_std(row.get_values(score))
    record |= {key: row.compute_mean(key) for key in AVERAGED_KEYS}
    record |= {key: row.records[0][key] for key in CONSTANT_KEYS}
    for score in SCORES:
        test, reference = row.tests.get(score, PairedTest(None)), group.references.get(score)
        record |= {
            f"{score}_against": reference and reference.arm.method,
            f"{score}_difference": test.difference,
            f"{score}_p": test.p,
            f"{score}_p_holm": test.corrected_p,
            f"{score}_untested": test.skip_reason,
        }
    return record
