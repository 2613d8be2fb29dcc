import html
import json

import pytest
from report_helpers import MARKUP_NAMES, build_result, list_figures, read_csv_rows

from simulations.studies.directory import StudyDirectory
from simulations.studies.report_findings import (
    SKIPPED_TEST_WARNINGS,
    describe_unequal_training,
    list_verdicts,
    list_warnings,
)
from simulations.studies.statistics import NO_VARIANCE, TOO_FEW_SEEDS
from simulations.studies.study import Arm, Cell, Plan
from simulations.studies.summary import load_results


def write_study(directory, arms, results):
    """Writes a run for each of `results`, which has each arm's overrides by seed. The first arm leads."""
    cells = []
    for arm, overrides_by_seed in zip(arms, results, strict=True):
        for seed, overrides in enumerate(overrides_by_seed):
            cell = Cell(arm, {"seed": seed, "out": str(directory / arm.get_directory_name(seed))}, {}, "")
            cell.run_directory.create()
            result = build_result(strategy=arm.strategy, seed=seed, **overrides)
            cell.run_directory.result.write_text(json.dumps(result))
            cells.append(cell)
    return Plan("<script>", directory, arms[0].strategy, cells, [])


def assert_contains_in_order(text, *values):
    for value in values:
        assert value in text
        text = text.partition(value)[2]


def test_study_report_tests_against_strongest_baseline_and_names_winning_control(tmp_path):
    scores = {
        "relation-kd": (0.8, 0.82, 0.87),
        "fedavg": (0.5, 0.5, 0.5),
        "fedprox": (0.7, 0.7, 0.73),
        "fedavg-moments": (0.9, 0.9, 0.9),
        "local": (0.2, 0.2, 0.23),
        "centralized": (0.99, 0.98, 1.0),
    }
    results = [[{"accuracy": value, "rare_recall": value} for value in values] for values in scores.values()]
    plan = write_study(tmp_path, [Arm(name, "", {}, {}) for name in scores], results)
    StudyDirectory(tmp_path).write_outputs(plan, {})
    rows, groups = read_csv_rows(tmp_path / "summary.csv"), load_results(plan)
    assert [row["role"] for row in rows] == ["lead", "baseline", "baseline", "ablation", "control", "control"]
    t = 0.12 / (0.02 / 3**0.5)
    p = 1 - t / (2 + t * t) ** 0.5
    assert float(rows[0]["accuracy_p"]) == pytest.approx(p)
    assert float(rows[0]["accuracy_p_holm"]) == pytest.approx(p)  # the largest of four, so its factor is 1
    assert_contains_in_order(list_verdicts(groups)[0], "83.0%", "12.0", "above", "fedprox", "71.0%", "better")
    control_warning, test_warning = list_warnings(groups)
    assert_contains_in_order(control_warning, "relation-kd", "centralized 99.0%", "83.0%")
    assert "local" not in control_warning and test_warning == SKIPPED_TEST_WARNINGS[NO_VARIANCE]
    assert control_warning in (tmp_path / "report.html").read_text()
    assert r"centralized & \textbf{99.0 $\pm$ 1.0\%}" in (tmp_path / "tables/scores.tex").read_text()
    assert list_figures(tmp_path) == {
        "seeds",
        "radar",
        "rare-recall-against-size",
        "rare-recall-against-bytes",
    }


def test_study_report_plots_sweep_and_escapes_user_text(tmp_path):
    arms = [Arm("relation-kd", name, {"snr-db": noise}, {}) for noise in (0.0, "") for name in MARKUP_NAMES]
    plan = write_study(tmp_path, arms, [[{"notes": ["a <note>"]}]] * len(arms))
    output = StudyDirectory(tmp_path).write_outputs(plan, {})
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and SKIPPED_TEST_WARNINGS[TOO_FEW_SEEDS] in page
    assert html.unescape(page).count("a <note>") == 1
    assert "accuracy-against-snr-db" in list_figures(tmp_path)
    assert ",'=1+1," in (tmp_path / "results.csv").read_text()
    assert all(f"relation-kd ({name})" in output for name in MARKUP_NAMES)
    references = {row["accuracy_against"] for row in read_csv_rows(tmp_path / "summary.csv")}
    assert references == {arms[0].method}


def test_list_warnings_counts_failed_preservation_checks(tmp_path):
    results = [[{"preservation": {"met": is_met}} for is_met in (False, True, False)]]
    [warning] = list_warnings(load_results(write_study(tmp_path, [Arm("relation-kd", "", {}, {})], results)))
    assert_contains_in_order(warning, "relation-kd", "2 of 3")


@pytest.mark.parametrize(("window_count", "is_reported"), [(0, False), (1100, False), (1200, True)])
def test_describe_unequal_training_ignores_controls_and_small_ratios(tmp_path, window_count, is_reported):
    arms = [Arm(name, "", {}, {}) for name in ("relation-kd", "fedavg", "local")]
    results = [[{"trained_windows": count}] for count in (window_count, 1000, 5)]
    text = describe_unequal_training(load_results(write_study(tmp_path, arms, results)))
    assert bool(text) == is_reported
    if is_reported:
        assert_contains_in_order(text, "1,000", "fedavg", "1,200", "relation-kd")
