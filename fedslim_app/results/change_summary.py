"""Formats `changes` of result.json, which compares a run with its parent."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from strategies.runtime.events import format_percent
from tasks.errors import format_truncated_list

type Changes = Mapping[str, Any]
LABELS_BY_KEY = {
    "added": "Added",
    "changed": "Changed",
    "dropped": "Dropped",
    "new_classes": "New classes",
    "lost_classes": "Classes that it no longer knows",
    "new_sensors": "New sensors",
    "lost_sensors": "Sensors that it no longer reads",
    "unchanged": "Unchanged",
    "away": "Not reached, so their stored statistics serve",
    "kept_out": "Dropped earlier, and still left out",
}
_format_list = partial(format_truncated_list, max_count=8)


def format_changes(result: Mapping[str, Any]) -> list[str]:
    """Returns lines on how a run differs from its parent, or none if it has no parent."""
    if not (changes := result.get("changes")):
        return []
    lines = []
    if sites := changes["scored_by_prototypes"]:  # first, because it qualifies the preceding scores
        lines.append(
            f"The scores of {_format_list(sites)} come from the stored means of their test recordings. Those "
            "are easier than single windows, so a fresh run can score the same model lower."
        )
    sentences = [f"This run goes on from {changes['from']}."]
    if not (changes["added"] or changes["changed"] or changes["dropped"]):
        sentences.append("No site is new, changed or dropped.")
    sentences += [
        f"{label}: {_format_list(changes[key])}." for key, label in LABELS_BY_KEY.items() if changes[key]
    ]
    lines.append(" ".join(sentences))
    if fresh_windowing := changes["fresh_run_would_take"]:
        lines.append(
            f"It keeps windows of {_format_windowing(result)}, for which the statistics were made. "
            f"A fresh run would take {_format_windowing(fresh_windowing)}, and so give another model."
        )
    return [*lines, *_format_recall_changes(changes), *_format_retention_notes(changes)]


def _format_windowing(task: Mapping[str, Any]) -> str:
    slow_rates = "".join(f" or at {rate:g} Hz" for _, rate in task["slow_rates"])
    return f"{task['window']} samples at {task['sample_rate']:g} Hz{slow_rates}"


def _format_recall_changes(changes: Changes) -> list[str]:
    changed, first_measurements = [], []
    # Decreases come first, so that truncating the list hides none behind the increases.
    for entry in sorted(changes["recalls"], key=_compute_recall_difference):
        subject = f"{entry['class']} at {entry['site']}" if entry["site"] else f"{entry['class']} elsewhere"
        if entry["before"] is None:
            first_measurements.append(f"{subject} {format_percent(entry['after'])}")
        else:
            changed.append(
                f"{subject} from {format_percent(entry['before'])} to {format_percent(entry['after'])}"
            )
    lines = [
        f"Recall moved for {_format_list(changed)}."
        if changed
        else "No recall that was measured before moved."
    ]
    if first_measurements:
        lines.append(f"Measured for the first time: {_format_list(first_measurements)}.")
    return lines


def _compute_recall_difference(entry: Mapping[str, Any]) -> float:
    return 0 if entry["before"] is None else float(entry["after"] - entry["before"])


def _format_retention_notes(changes: Changes) -> list[str]:
    """Returns lines on the data and the student that this run or its parent retains."""
    lines, student_note = [], ""
    if retained_sites := changes["retained"]:
        lines.append(
            f"Some earlier recordings of {_format_list(retained_sites)} are not at hand, and still count. "
            "To use only the current ones, name the site in `replace-sites`."
        )
    if changes["earlier_had_student"]:
        lines.append(
            "The earlier run's student is not carried over: this is the first stage's model, which has no "
            "learned layers."
        )
        student_note = (
            " The learned layers of its student keep their influence too, and only a fresh run removes that."
        )
    if dropped_sites := changes["dropped"]:
        lines.append(
            f"This run holds no statistic of {_format_list(dropped_sites)}. "
            f"The earlier run's folder and model still do.{student_note}"
        )
    return lines
