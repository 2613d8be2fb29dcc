"""A comparison's outcome in sentences, favourable or not."""

from collections.abc import Sequence

from fedslim_app.results.score_names import SCORES
from simulations.studies.report_tables import describe_significance, format_p_value
from simulations.studies.statistics import MIN_SEED_COUNT, NO_VARIANCE, ROUNDING_TOLERANCE, TOO_FEW_SEEDS
from simulations.studies.summary import ArmResults, SettingResults, find_best, list_rows

VERDICT_SCORES = ("accuracy", "rare_recall")
MAX_TRAINING_RATIO = 1.1  # a greater ratio of trained windows between two methods is reported
SKIPPED_TEST_WARNINGS = {
    TOO_FEW_SEEDS: f"There are too few seeds for a t-test, which needs {MIN_SEED_COUNT}: gaps may be chance.",
    NO_VARIANCE: "Some differences are the same for every seed. With no variance, they have no t-test.",
}


def _compute_gap(row: ArmResults, other: ArmResults, score: str) -> float:
    gap = (row.compute_mean(score) or 0) - (other.compute_mean(score) or 0)
    return gap if abs(gap) > ROUNDING_TOLERANCE else 0


def _format_setting(group: SettingResults) -> str:
    return f" at {group.setting}" if group.setting else ""


def _describe_lead_score(group: SettingResults, score: str) -> str | None:
    # The first row, not the best: selecting the best variant afterwards would bias the comparison.
    lead = next((row for row in group.select_rows("lead") if row.get_values(score)), None)
    if lead is None:
        return None
    text = (
        f"{SCORES[score]}{_format_setting(group)}: {lead.arm.method} reaches {lead.compute_mean(score):.1%}"
    )
    reference = group.references[score]
    if reference.role != "baseline":
        return f"{text}. There is no baseline, so the other rows are tested against it."
    gap, test = _compute_gap(lead, reference, score), lead.tests[score]
    relation = f"{100 * abs(gap):.1f} points {'above' if gap > 0 else 'below'}" if gap else "level with"
    p_text = "" if test.corrected_p is None else f", corrected p = {format_p_value(test.corrected_p)}"
    return (
        f"{text}, {relation} the strongest baseline, {reference.arm.method} "
        f"({reference.compute_mean(score):.1%}; {describe_significance(test)}{p_text})."
    )


def list_verdicts(groups: Sequence[SettingResults]) -> list[str]:
    """Compares the lead strategy with the strongest baseline, for each setting and each of VERDICT_SCORES."""
    lines = (_describe_lead_score(group, score) for group in groups for score in VERDICT_SCORES)
    return [line for line in lines if line]


def _describe_winning_controls(group: SettingResults) -> str | None:
    first_leads, sentences = group.select_rows("lead")[:1], []
    for score in (*VERDICT_SCORES, "macro_f1"):
        if lead := find_best(first_leads, score):
            winners = [row for row in group.select_rows("control") if _compute_gap(row, lead, score) > 0]
            if text := ", ".join(f"{row.arm.method} {row.compute_mean(score):.1%}" for row in winners):
                sentences.append(f"{SCORES[score]}: {text}, against {lead.compute_mean(score):.1%}.")
    if not sentences:
        return None
    return f"A control wins over {first_leads[0].arm.method}{_format_setting(group)}. {' '.join(sentences)}"


def list_warnings(groups: Sequence[SettingResults]) -> list[str]:
    """Lists the controls that beat the lead strategy, skipped tests and failed preservation checks."""
    skip_reasons = {test.skip_reason for row in list_rows(groups) for test in row.tests.values()}
    warnings = [text for group in groups if (text := _describe_winning_controls(group))]
    warnings += [text for reason, text in SKIPPED_TEST_WARNINGS.items() if reason in skip_reasons]
    for row in list_rows(groups):
        if failure_count := list(row.get_values("preservation_met").values()).count(False):
            share = f"{failure_count} of {len(row.records)}"
            warnings.append(f"{row.arm.label}: the preservation check was not met in {share} runs.")
    return warnings


def describe_unequal_training(groups: Sequence[SettingResults]) -> str | None:
    """Describes the first setting whose methods differ in trained windows by over MAX_TRAINING_RATIO."""
    for group in groups:
        means = {
            row.arm.method: row.compute_mean("trained_windows")
            for row in group.select_rows("lead", "baseline")
        }
        counts = {method: count for method, count in means.items() if count}  # statistics-only runs have 0
        if counts and max(counts.values()) > MAX_TRAINING_RATIO * min(counts.values()):
            low, high = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
            return (
                f"Trained windows still differ{_format_setting(group)}, from {counts[low]:,.0f} for {low} to "
                f"{counts[high]:,.0f} for {high}: steps at the server, and on a student, count too."
            )
    return None


def describe_test_set(group: SettingResults) -> str:
    """Names the setting's scenario, and the number of windows behind its scores."""
    window_count = group.rows[0].compute_mean("independent_test_windows")
    rare_count = group.rows[0].compute_mean("independent_rare_windows")
    windows = "the windows that each site held out"
    if window_count is not None:
        split = "test" if group.split == "test" else "development"
        windows = f"{window_count:,.0f} non-overlapping {split} windows"
        windows += "" if rare_count is None else f", {rare_count:,.0f} of them of a rare class"
    return f"{group.scenario}{' (simulated data)' if group.simulated else ''}, scored on {windows}."
