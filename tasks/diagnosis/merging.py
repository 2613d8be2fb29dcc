"""Merges class statistics of disjoint sets of recordings from one site."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tasks.data.windows import MIN_DISTINCT_WINDOWS
from tasks.diagnosis.prototypes import MAX_MERGE_DISTANCE, Prototypes
from tasks.diagnosis.statistics import FEATURE_COUNT, PROTOTYPE_BYTES, Statistics, compute_feature_scale
from tasks.models.discriminant import Moments


def merge_statistics(parts: Sequence[Statistics]) -> Statistics:
    """Merges `parts`, which share their sensor indices and domains. Classes of one name become one class."""
    classes = tuple(sorted({name for part in parts for name in part.classes}))
    class_indices = [np.array([classes.index(name) for name in part.classes], int) for part in parts]
    sensors = sorted({sensor for part in parts for sensor in part.moments})
    moments = {}
    weights = np.zeros((len(parts), len(parts[0].variance), 1))
    for sensor in sensors:
        part_indices = [index for index, part in enumerate(parts) if sensor in part.moments]
        sensor_moments = [parts[index].moments[sensor] for index in part_indices]
        labels = np.concatenate([class_indices[index] for index in part_indices])
        moments[sensor] = _merge_moments(sensor_moments, labels, len(classes))
        weights[part_indices, sensor, 0] = [part.counts.sum() for part in sensor_moments]
    variance = (weights * [part.variance for part in parts]).sum(0) / weights.sum(0).clip(min=1)
    scale = compute_feature_scale([variance])
    max_count = PROTOTYPE_BYTES // (2 * FEATURE_COUNT * max(len(sensors), 1))

    def merge_prototypes(tables: Sequence[Prototypes]) -> Prototypes:
        relabelled_tables = [
            replace(table, label=indices[table.label])
            for table, indices in zip(tables, class_indices, strict=True)
        ]
        return Prototypes.concatenate(relabelled_tables).cluster(max_count, scale, MIN_DISTINCT_WINDOWS)

    merged = Statistics(
        classes,
        moments,
        variance.astype(np.float32),
        merge_prototypes([part.prototypes for part in parts]),
        merge_prototypes([part.held_out for part in parts]),
    )
    # Rounded as in storage, so that a later run solves the same model from the stored file.
    return Statistics.from_arrays(classes, len(variance), merged.to_arrays())


def _merge_moments(parts: Sequence[Moments], labels: np.ndarray, class_count: int) -> Moments:
    """Applies the law of total covariance. `labels` has the merged class of each row of each part."""
    row_counts = np.concatenate([part.counts for part in parts]).astype(np.float64)
    row_means = np.concatenate([part.means for part in parts]).astype(np.float64)
    membership = (np.arange(class_count)[:, None] == labels) * row_counts
    counts = membership.sum(1)
    means = membership @ row_means / counts.clip(min=1)[:, None]
    offsets = row_means - means[labels]
    scatter = (offsets.T * row_counts) @ offsets
    for part in parts:
        scatter += part.counts.sum() * part.covariance
    return Moments.from_covariance(counts, means, scatter / max(counts.sum(), 1))


def align_domains(added: Statistics, stored: Statistics, healthy: str | None) -> Statistics:
    """Renumbers the domains of `added` to fit `stored`. No machine name is uploaded, so they are inferred.

    A domain is the stored one whose healthy prototypes are like its own. With no healthy prototype, it is the
    site's only stored domain, if there is just one. Any other domain is new.
    """
    stored_domains = np.union1d(stored.prototypes.domain, stored.held_out.domain)
    domain_count = max(added.prototypes.domain.max(initial=0), added.held_out.domain.max(initial=0)) + 1
    new_domains = np.arange(domain_count) + stored_domains.max(initial=-1) + 1
    added_healthy, stored_healthy = (_select_class(part, healthy) for part in (added, stored))
    scale = compute_feature_scale([stored.variance, added.variance])
    distances = added_healthy.compute_distances(stored_healthy, scale)
    for domain in range(domain_count):
        nearest = distances[added_healthy.domain == domain].min(0, initial=np.inf)
        if nearest.min(initial=np.inf) < MAX_MERGE_DISTANCE:
            new_domains[domain] = stored_healthy.domain[nearest.argmin()]
        elif domain_count == 1 == len(stored_domains) and not np.isfinite(nearest).any():
            new_domains[domain] = stored_domains[0]
    prototypes, held_out = (
        replace(table, domain=new_domains[table.domain]) for table in (added.prototypes, added.held_out)
    )
    return replace(added, prototypes=prototypes, held_out=held_out)


def _select_class(statistics: Statistics, name: str | None) -> Prototypes:
    is_selected = np.array([label == name for label in statistics.classes], bool)
    return statistics.prototypes[is_selected[statistics.prototypes.label]]
