"""The text that compares a run with its parent."""

import re

from fedslim_app.results.change_summary import LABELS_BY_KEY, format_changes

NO_CHANGES = {key: [] for key in (*LABELS_BY_KEY, "retained", "recalls", "scored_by_prototypes")} | {
    "from": "runs/a",
    "fresh_run_would_take": None,
    "earlier_had_student": False,
}


def format_text(**changes):
    result = {"window": 512, "sample_rate": 8000, "slow_rates": [], "changes": NO_CHANGES | changes}
    return "\n".join(format_changes(result))


def test_format_changes_names_every_listed_value():
    keys = (*LABELS_BY_KEY, "retained", "scored_by_prototypes")
    fresh_windowing = {"window": 2048, "sample_rate": 16000, "slow_rates": [[900, 600]]}
    text = format_text(**{key: [f"<{key}>"] for key in keys}, fresh_run_would_take=fresh_windowing)
    assert all(f"<{key}>" in text for key in keys)
    assert re.search(r"512.*8000.*2048.*16000.*600", text)
    assert format_changes({}) == []


def test_format_changes_lists_recall_decrease_before_truncating():
    increases = [{"site": f"site-{index}", "class": "worn", "before": 0, "after": 0.5} for index in range(20)]
    decrease = {"site": "west", "class": "loose", "before": 1, "after": 0.25}
    assert re.search(r"loose.*west.*100.0%.*25.0%.*site-0", format_text(recalls=[*increases, decrease]))


def test_format_changes_warns_that_student_retains_dropped_site():
    assert "student" not in format_text(dropped=["east"])
    assert re.search(r"east.*student", format_text(dropped=["east"], earlier_had_student=True))
