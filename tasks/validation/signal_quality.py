"""Describes the defects of one recording: clipping, flat segments, and why it holds no window."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tasks.readers import Signal
from tasks.readers.table import iterate_block_spans

_MIN_CLIPPED_FRACTION, _MIN_CLIPPED_COUNT = 0.001, 10
_MIN_CLIPPED_RATIO = 4  # of the samples at an extreme value to those at the next value; a sine reaches 2.4


def describe_clipping(signal: Signal, channels: list[int]) -> Iterator[str]:
    """Yield a message for each of `channels` whose samples accumulate at its minimum or maximum."""
    min_count = max(_MIN_CLIPPED_FRACTION * signal.length, _MIN_CLIPPED_COUNT)
    for index, counts in enumerate(_count_extreme_values(signal)):
        if index not in channels or len(values := sorted(counts)) < 4:
            continue
        limits = [
            limit
            for limit, neighbour in ((values[0], values[1]), (values[-1], values[-2]))
            if counts[limit] >= max(min_count, _MIN_CLIPPED_RATIO * counts[neighbour])
        ]
        if limits:
            fraction = sum(counts[limit] for limit in limits) / signal.length
            limit_text = " or ".join(f"{limit:g}" for limit in limits)
            yield f"{signal.channels[index]} is clipped: {fraction:.1%} of its samples are at {limit_text}."


def describe_flat_segments(signal: Signal, channels: list[int]) -> Iterator[str]:
    """Yield a note for each of `channels` that is constant for a part of the recording."""
    for index in channels:
        if len(segments := signal.flat[index]):
            name, count, first = signal.channels[index], int(np.diff(segments).sum()), segments[0, 0] + 1
            yield f"{name} is flat for {count:,} samples, first at sample {first:,}. Those are left out."


def explain_missing_window(signal: Signal, window: int) -> str:
    """Return why the live span of `signal` holds no window of `window` samples."""
    if signal.length < window:
        return f"it is too short: {signal.length:,} samples, and one window takes {window:,}."
    value_counts = _count_extreme_values(signal)
    if all(len(counts) == 1 for counts in value_counts):
        return f"{signal.channels[0]} is flat: every sample is {min(value_counts[0]):g}."
    if all(stop - start < window for start, stop in signal.find_segments()):
        return f"its stretches between gaps and blank samples are too short for a window of {window:,}."
    return "it is flat, or holds only mains hum or a sensor's own noise, so no window can be used."


def _count_extreme_values(signal: Signal) -> list[Counter[float]]:
    """Count each channel's values. The counts are exact for the two lowest and the two highest."""
    value_counts = [Counter[float]() for _ in signal.channels]
    for start, stop in iterate_block_spans(signal.length, len(signal.channels)):
        for counts, samples in zip(value_counts, signal.read(start, stop), strict=True):
            samples = samples[np.isfinite(samples)]
            for find_extreme in (np.min, np.max, np.min, np.max):
                if len(samples):
                    value = find_extreme(samples)
                    is_other = samples != value
                    counts[float(value)] += len(samples) - int(np.count_nonzero(is_other))
                    samples = samples[is_other]
    return value_counts
