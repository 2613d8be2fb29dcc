"""Lazy resampling of a signal, one slice at a time."""

from dataclasses import replace
from fractions import Fraction
from functools import cache

import numpy as np

from tasks.errors import FedslimError
from tasks.readers.signal import Signal

_MAX_RATIO = 1000
_FILTER_HALF_LENGTH = 256  # samples at the lower rate, beyond which the anti-aliasing filter is negligible


def resample_signal(signal: Signal, rate: float) -> Signal:
    """Returns `signal` at `rate` Hz. Rates within 0.05% are treated as equal. No filter crosses a gap."""
    if signal.sample_rate is None:
        raise FedslimError(f"{signal.path}: it cannot be resampled, because its sampling rate is unknown.")
    target = signal.replace_rate(rate)
    if not 1 / _MAX_RATIO <= rate / signal.sample_rate <= _MAX_RATIO:
        raise FedslimError(f"{signal.path}: {signal.sample_rate:g} Hz can't be resampled to {rate:g} Hz.")
    ratio = Fraction(rate / signal.sample_rate)
    ratio = ratio.limit_denominator(1000) if ratio > 1 else 1 / (1 / ratio).limit_denominator(1000)
    if ratio == 1:
        return signal if rate == signal.sample_rate else replace(target, rpm=signal.rpm)
    up, down = ratio.numerator, ratio.denominator

    def map_indices[Index: (int, np.ndarray)](indices: Index) -> Index:
        return -(-indices * up // down)

    @cache
    def find_channel_segments(channel: int) -> np.ndarray:
        return np.array(signal.find_segments([channel]), np.int64).reshape(-1, 2)

    def resample_slice(channel: int, span: np.ndarray, low: int, high: int) -> np.ndarray:
        """Returns output samples [low, high), computed only from the input samples in `span`."""
        import soxr  # Imports in milliseconds; scipy.signal would double the time of a short diagnosis.

        margin = _FILTER_HALF_LENGTH * -(-down // up)
        # Starting on a multiple of `down` puts every slice on the same output grid.
        first, last = (low * down // up - margin) // down * down, high * down // up + margin
        start, stop = max(first, int(span[0])), min(last, int(span[1]))
        samples = signal.read(start, stop, [channel])[0]
        offset = np.float32(samples.mean(dtype=np.float64))
        padded = np.pad(samples - offset, (start - first, last - stop), mode="reflect")
        origin = first // down * up
        return soxr.resample(padded, down, up)[low - origin : high - origin] + offset

    def fetch(start: int, stop: int, channels: list[int]) -> np.ndarray:
        result = np.full((len(channels), stop - start), np.nan, np.float32)
        for row, channel in enumerate(channels):
            spans = find_channel_segments(channel)
            first = np.searchsorted(spans[:, 1], start * down // up, side="right")
            for span in spans[first : np.searchsorted(spans[:, 0], stop * down // up, side="right")]:
                low, high = np.clip(map_indices(span), start, stop).tolist()
                if low < high:
                    result[row, low - start : high - start] = resample_slice(channel, span, low, high)
        return result

    tachometer = signal.tachometer
    return replace(
        target,
        rpm=signal.rpm,
        tachometer=tachometer and replace(tachometer, pulse_indices=tachometer.pulse_indices * up / down),
        length=map_indices(signal.length),
        fetch=fetch,
        breaks=map_indices(signal.breaks),
        missing=tuple(map(map_indices, signal.missing)),
        flat=tuple(map(map_indices, signal.flat)),
        labels=tuple((map_indices(a), map_indices(b), text) for a, b, text in signal.labels),
        speeds=tuple((map_indices(a), map_indices(b), rpm) for a, b, rpm in signal.speeds),
    )
