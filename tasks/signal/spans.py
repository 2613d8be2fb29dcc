"""Sample ranges of a recording. It is split into spans before windowing, so no sample is in two splits."""

import math
from dataclasses import dataclass
from itertools import batched, chain

import numpy as np
from numpy.typing import NDArray

TEST_FRACTION = 0.30
VALIDATION_FRACTION = 0.25


@dataclass(frozen=True)
class Span:
    """Ascending, disjoint [start, stop) sample intervals of one recording. No window crosses their bounds."""

    intervals: tuple[tuple[int, int], ...] = ()

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.intervals)

    def __repr__(self) -> str:
        # Random seeds are derived from this text, so changing it changes every run's windows.
        return f"Span(pieces={self.intervals!r})"

    @property
    def max_interval_length(self) -> int:
        """The sample count of the longest interval, or 0 if there is none."""
        return max((stop - start for start, stop in self.intervals), default=0)

    def slice_samples(self, first: int, last: int) -> Span:
        """Returns samples [first, last), indexed as if the intervals were concatenated."""
        intervals, offset = [], 0
        for start, stop in self.intervals:
            low, high = max(first - offset, 0), min(last - offset, stop - start)
            if low < high:
                intervals.append((start + low, start + high))
            offset += stop - start
        return Span(tuple(intervals))

    def slice_fraction(self, begin: float, end: float) -> Span:
        """Returns the samples between the fractions `begin` and `end` of the span's length."""
        # Rounding the fractions first gives adjacent slices one boundary, however each was summed.
        return self.slice_samples(round(round(begin, 9) * len(self)), round(round(end, 9) * len(self)))

    def scale_rate(self, ratio: float) -> Span:
        """Returns the span at `ratio` times the sampling rate, with its bounds rounded inwards."""
        return Span(
            tuple((math.ceil(start * ratio), math.floor(stop * ratio)) for start, stop in self.intervals)
        )

    def exclude_intervals(self, excluded: list[tuple[int, int]]) -> Span:
        """Returns the span without the `excluded` intervals, which must be ascending and disjoint."""
        edges = [0, *chain(*excluded), self.intervals[-1][1] if self.intervals else 0]
        overlaps = (
            (max(start, low), min(stop, high))
            for start, stop in self.intervals
            for low, high in batched(edges, 2, strict=True)
        )
        return Span(tuple((start, stop) for start, stop in overlaps if start < stop))

    def has_overlapping_extent(self, other: Span) -> bool:
        """Returns whether each of two non-empty spans starts before the other ends."""
        return self.intervals[0][0] < other.intervals[-1][1] and other.intervals[0][0] < self.intervals[-1][1]

    def drop_short_intervals(self, window: int) -> Span:
        """Returns the span without the intervals of fewer than `window` samples."""
        return Span(tuple((start, stop) for start, stop in self.intervals if stop - start >= window))

    def count_windows(self, window: int) -> int:
        """Returns the number of non-overlapping windows of `window` samples that fit."""
        return sum((stop - start) // window for start, stop in self.intervals)

    def split_validation(self, window: int) -> tuple[Span, Span]:
        """Returns the training span and the validation span, which is empty unless both hold a window.

        Validation takes the last `VALIDATION_FRACTION` of the samples, and at least `window`.
        """
        span = self.drop_short_intervals(window)
        boundary = len(span) - max(round(VALIDATION_FRACTION * len(span)), window)
        training, validation = span.slice_samples(0, boundary), span.slice_samples(boundary, len(span))
        if training.count_windows(window) and validation.count_windows(window):
            return training.drop_short_intervals(window), validation.drop_short_intervals(window)
        return span, Span()

    def sample_window_starts(self, window: int, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Returns `count` ascending window starts, one drawn from each of `count` equal strata."""
        intervals = np.array(self.drop_short_intervals(window).intervals)
        start_counts = intervals[:, 1] - intervals[:, 0] - window + 1
        ends = start_counts.cumsum()
        positions = ((np.arange(count) + rng.random(count)) * (ends[-1] / count)).astype(np.int64)
        positions = np.minimum(positions, ends[-1] - 1)
        if count > 2 * self.count_windows(window):  # Densely overlapping windows also cover both ends.
            positions[[0, -1]] = 0, ends[-1] - 1
        indices = np.searchsorted(ends, positions, side="right")
        return intervals[indices, 0] + positions - (ends - start_counts)[indices]


def count_covered_samples(starts: NDArray[np.int64], window: int) -> int:
    """Returns the number of distinct samples in the windows at the ascending `starts`."""
    return int(np.minimum(np.diff(starts), window).sum()) + window if len(starts) else 0
