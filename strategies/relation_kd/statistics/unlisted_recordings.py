"""Estimates which recordings a record covers when it lists no ids for them."""

from collections import defaultdict

import numpy as np

from strategies.relation_kd.statistics.storage import SiteRecord
from tasks.data.labels import get_class_key
from tasks.data.task import DataSummary
from tasks.diagnosis.prototypes import MIN_CLUSTER_DISTANCE
from tasks.diagnosis.statistics import Statistics, compute_feature_scale

DURATION_TOLERANCE = 0.05  # relative; windows are drawn at random, so the samples that they cover vary


def is_likely_superset(stored: SiteRecord, summary: DataSummary, statistics: Statistics | None) -> bool:
    """Whether a site appears to have all recordings of `stored`, by each class's duration and prototypes.

    `summary` and `statistics` describe the site's current recordings.
    """
    renamed_classes = _find_renamed_classes(stored.statistics, statistics) if statistics else set()
    current_seconds, stored_seconds = map(_compute_class_seconds, (summary, stored.native_summary))
    ratios = [
        current_seconds[key] / seconds
        for key, seconds in stored_seconds.items()
        if seconds and key not in renamed_classes
    ]
    may_overlap = not statistics or renamed_classes or find_recurring_classes(stored.statistics, statistics)
    return min(ratios, default=1) > (1 - DURATION_TOLERANCE if may_overlap else 1 + DURATION_TOLERANCE)


def find_recurring_classes(stored: Statistics, current: Statistics) -> set[str]:
    """Returns the keys of the classes that have an identical prototype, and so a recording, in both."""
    stored_means = {mean.tobytes() for mean in stored.prototypes.mean[stored.prototypes.present > 0]}
    prototypes = current.prototypes
    return {
        get_class_key(current.classes[label])
        for label, means, present in zip(prototypes.label, prototypes.mean, prototypes.present, strict=True)
        if any(mean.tobytes() in stored_means for mean in means[present > 0])
    }


def _find_renamed_classes(stored: Statistics, current: Statistics) -> set[str]:
    """Returns the keys of the stored classes that are absent, and whose prototypes a new class has."""
    if stored.variance.shape != current.variance.shape:
        return set()
    stored_keys, current_keys = (
        np.array([get_class_key(name) for name in part.classes], str)[part.prototypes.label]
        for part in (stored, current)
    )
    new_prototypes = current.prototypes[~np.isin(current_keys, stored_keys)]
    distances = stored.prototypes.compute_distances(new_prototypes, compute_feature_scale([stored.variance]))
    has_match = distances.min(1, initial=np.inf) < MIN_CLUSTER_DISTANCE
    return set(stored_keys.tolist()) - {*current_keys.tolist(), *stored_keys[~has_match].tolist()}


def _compute_class_seconds(summary: DataSummary) -> dict[str, float]:
    seconds = defaultdict[str, float](float)
    for label, window_count in summary.distinct_windows.items():
        seconds[get_class_key(label)] += window_count * summary.window / summary.sample_rate
    return seconds
