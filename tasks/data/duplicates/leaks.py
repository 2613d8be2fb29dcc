"""Decides whether a pair of duplicates is a leak, which makes the scores meaningless."""

from typing import NamedTuple

from tasks.data.labels import get_class_key
from tasks.data.task import SERVER


class RecordingUse(NamedTuple):
    """Which site holds a recording, under which label, and whether for the test or for training."""

    site: str
    label: str
    is_test: bool


def describe_leak(first: RecordingUse, second: RecordingUse, has_test: bool = True) -> str:
    """Return why one recording must not have both uses, as the end of "it is ...", or "" if it may.

    Without `has_test`, each site tests on a part of its training recordings.
    """
    reasons = []
    if first.is_test != second.is_test:
        training_site = second.site if first.is_test else first.site
        reasons.append(f"in both training (site '{training_site}') and test, which inflates the scores")
    elif first.site != second.site and not first.is_test:
        other = "the calibration set" if SERVER in (first.site, second.site) else "the other"
        reasons.append(
            f"at both '{first.site}' and '{second.site}', "
            f"so what a site holds out for the test is trained on in {other}"
        )
    elif not has_test and first.site != SERVER:
        reasons.append(f"twice at '{first.site}', so what it holds out for the test may also be trained on")
    if first.label and second.label and get_class_key(first.label) != get_class_key(second.label):
        reasons.append(f"under two labels, '{first.label}' and '{second.label}'")
    return ", and ".join(reasons)
