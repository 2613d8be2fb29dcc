"""Prototypes: the mean fingerprint and symptoms of a cluster of recordings, and distances between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tasks.array_api import Array

# Distances are the root mean square over features, in standard deviations of a single window.
SAMPLING_NOISE = 1.5  # the squared distance of one window from its recording's mean; 1/n of it for n windows
MIN_CLUSTER_DISTANCE, MAX_MERGE_DISTANCE = 0.5, 1.2
MAX_OVERFLOW_FACTOR = 12  # times `max_count`, for prototypes that are too far apart to be merged
INFINITE_DISTANCE = 1e4
# A prototype's radius covers its validation spans with a margin, and extends halfway to other classes.
RADIUS_MARGIN, MIN_RADIUS, MAX_GAP_RADIUS = 1.4, 0.7, 1.5


def compute_squared_distances(
    means: Array, present: Array, others: Array, others_present: Array, masks: Array, scale: Array
) -> Array:
    """Returns (rows, others) squared distances over shared sensors, in a form that can be traced.

    `means` is (rows, sensors, features), and is multiplied by `masks`, which has the shape of `others`.
    """
    by_sensor = np.mean(np.square((means[:, None] * masks[None] - others[None]) / scale), 3)
    shared = present[:, None] * others_present[None]
    count = np.sum(shared, 2)
    return np.where(count > 0, np.sum(by_sensor * shared, 2) / np.maximum(count, 1), INFINITE_DISTANCE)


@dataclass(frozen=True)
class Prototypes:
    """A table with a row for each prototype. Statistics store its columns under these field names."""

    label: np.ndarray  # class indices
    domain: np.ndarray  # the same for prototypes of one machine, speed and condition
    recordings: np.ndarray  # the number of recordings averaged
    windows: np.ndarray  # the raw samples averaged, over the window length
    mean: np.ndarray  # (prototypes, sensors, features)
    present: np.ndarray  # (prototypes, sensors)
    reach: np.ndarray  # the distance within which its recordings, and their validation spans, lie
    symptoms: np.ndarray  # (prototypes, 2, symptoms): without a baseline and with one; zeros if not measured

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: np.ndarray | list[int]) -> Prototypes:
        return Prototypes(*(value[rows] for value in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Prototypes]) -> Prototypes:
        """Concatenates the rows of `parts`."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def compute_distances(self, others: Prototypes, scale: np.ndarray) -> np.ndarray:
        """Returns (len(self), len(others)) distances over shared sensors, corrected for sampling noise."""
        squares = np.zeros((len(self), len(others)), np.float32)
        for sensor in range(len(scale)):  # a matrix product, as pairwise differences take too much memory
            left, right = self.mean[:, sensor] / scale[sensor], others.mean[:, sensor] / scale[sensor]
            sums = np.square(left).sum(1)[:, None] + np.square(right).sum(1) - 2 * left @ right.T
            squares += sums / scale.shape[1] * np.outer(self.present[:, sensor], others.present[:, sensor])
        shared = self.present @ others.present.T
        noise = SAMPLING_NOISE * (1 / self.windows[:, None] + 1 / others.windows)
        corrected = np.maximum(squares / shared.clip(min=1) - noise, 0)
        return np.sqrt(np.where(shared > 0, corrected, INFINITE_DISTANCE))

    def merge(self, scale: np.ndarray) -> Prototypes:
        """Returns the weighted mean of all rows, with the first's label and domain, and a reach over all."""
        if len(self) == 1:
            return self
        weights = (self.windows[:, None] * self.present)[:, :, None]
        symptoms = np.einsum("k,kmn->mn", self.recordings, self.symptoms)
        merged = replace(
            self[[0]],
            recordings=self.recordings.sum(keepdims=True),
            windows=self.windows.sum(keepdims=True),
            mean=(self.mean * weights).sum(0, keepdims=True) / weights.sum(0).clip(min=1e-9),
            present=self.present.max(0, keepdims=True),
            symptoms=(symptoms / symptoms.sum(1, keepdims=True).clip(min=1e-9))[None],
        )
        distances = self.compute_distances(merged, scale)[:, 0]
        return replace(merged, reach=np.hypot(distances, self.reach).max(keepdims=True))

    def cluster(self, max_count: int, scale: np.ndarray, min_windows: float = 0) -> Prototypes:
        """Merges the prototypes of each class by farthest-point clustering, into about `max_count` in all.

        That count is exceeded while a prototype lies beyond MAX_MERGE_DISTANCE from every centre. A cluster
        of fewer than `min_windows` windows joins the nearest of its class, or else is dropped.
        """
        if not len(self):
            return self
        centres, gaps = np.zeros(len(self), int), np.full(len(self), np.inf)  # each row's nearest centre
        for count in range(max(MAX_OVERFLOW_FACTOR * max_count, len(set(self.label.tolist())))):
            centre = int(gaps.argmax())
            if gaps[centre] <= (MIN_CLUSTER_DISTANCE if count < max_count else MAX_MERGE_DISTANCE):
                break
            rows = np.flatnonzero(self.label == self.label[centre])
            distances = self[rows].compute_distances(self[[centre]], scale)[:, 0]
            distances[rows == centre] = 0
            is_closer = distances < gaps[rows]
            centres[rows[is_closer]], gaps[rows[is_closer]] = centre, distances[is_closer]
        for centre in np.unique(centres):
            others = (self.label == self.label[centre]) & (centres != centre)
            if self.windows[centres == centre].sum() < min_windows and others.any():
                nearest = self[others].compute_distances(self[[centre]], scale)[:, 0].argmin()
                centres[centres == centre] = centres[others][nearest]
        merged = Prototypes.concatenate([self[centres == index].merge(scale) for index in np.unique(centres)])
        return merged[merged.windows >= min_windows]
