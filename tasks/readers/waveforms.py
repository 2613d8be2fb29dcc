"""Tests on a column's samples that rule out a sensor. Each returns False if it is inconclusive."""

from itertools import pairwise

import numpy as np

from tasks.power_spectrum import compute_periodogram, compute_power_spectrum
from tasks.readers.survey import interpolate_missing, is_integral
from tasks.readers.table import Column

_LEVEL_TOLERANCE = 0.2  # of the distance between the two levels of a logic signal
_MIN_FLAG_LENGTH, _MIN_TREND_LENGTH = 256, 1024
_TREND_BLOCK_COUNT = 32
MIN_SETTING_LENGTH = 1024  # rows; a value that is replaced sooner marks no operating state


def read_first_block(column: Column) -> np.ndarray:
    """Returns the finite samples of the first block, which is several seconds at common rates."""
    samples = np.ascontiguousarray(next(column.iterate_blocks()))
    return samples if (is_finite := np.isfinite(samples)).all() else samples[is_finite]


def is_logic_signal(samples: np.ndarray, *, allow_spikes: bool) -> bool:
    """Returns whether `samples` switch sharply between two levels, apart from noise.

    Impacts ring or vary in height, and a clipped sensor passes through the values between its rails.
    `allow_spikes` accepts pulses of one or two samples, and one noisy level beside one constant level.
    """
    if len(samples) < _MIN_FLAG_LENGTH or samples.min() == samples.max():
        return False
    minimum, maximum = float(samples.min()), float(samples.max())
    midpoint, subsample = (minimum + maximum) / 2, samples[:: len(samples) // 512 | 1]
    if np.count_nonzero(np.abs(subsample - midpoint) < 0.2 * (maximum - minimum)) > 0.2 * len(subsample):
        return False
    samples = samples.astype(np.float64)
    is_high = samples > midpoint
    low, high = np.median(samples[~is_high]), np.median(samples[is_high])
    deviations = np.abs(samples - np.where(is_high, high, low)) / (high - low)
    is_active = is_high if is_high.mean() < 0.5 else ~is_high
    is_settled, edge_count = deviations < _LEVEL_TOLERANCE, np.count_nonzero(np.diff(is_high))
    unsettled_count, plateau_count = np.count_nonzero(~is_settled), np.count_nonzero(is_active & is_settled)
    idle_noise, active_noise = deviations[~is_active].mean(), np.median(deviations[is_active])
    if max(high - minimum, maximum - low) > 1.3 * (high - low) or idle_noise > 0.05:
        return False
    if not allow_spikes and (
        edge_count < 4 or (np.median(deviations[~is_active]) == 0) != (active_noise == 0)
    ):
        return False
    if plateau_count < 1.25 * edge_count:
        is_clean = idle_noise < 0.005 and active_noise < 0.05 and unsettled_count <= edge_count
        return bool(allow_spikes and is_clean)
    if is_active.mean() > 0.3 and active_noise == 0:  # Constant rails and a symmetric duty cycle: clipping?
        return bool(unsettled_count <= 0.1 * edge_count)
    return bool(unsettled_count <= max(edge_count, min(0.5 * plateau_count, 8 * edge_count)))


def is_status_code(column: Column) -> bool:
    """Returns whether a column holds 0 and one other value, a bit mask, or a few states that jump."""
    head = column.head
    if len(head) < _MIN_FLAG_LENGTH or not 0 <= head.min() <= 1:
        return False
    if not is_integral(head) and ((head != 0) & (head != head.max())).any():
        return False
    codes = np.empty(0)
    for block in column.iterate_blocks():
        if len(codes := np.union1d(codes, block[np.isfinite(block)])) > 16:
            return False
    if len(codes) <= 2:
        return bool(len(codes) == 2 and codes[0] == 0 and codes[1] >= 1)
    # A quantised waveform visits neighbouring values, and moves to a neighbour if it moves rarely.
    steps = np.abs(np.diff(head))
    steps, spacings = steps[steps > 0], np.diff(codes)
    is_held = 0 < 8 * len(steps) < len(head) and np.mean(steps > 1.5 * np.median(spacings)) > 0.2
    has_gaps = spacings.max() > 2 * np.quantile(spacings, 0.5, method="lower")
    is_bit_mask = has_gaps and len(codes) <= 8 and len(head) > 16 * len(codes)
    # A sensor in unsigned counts would sit at mid-scale, and a rectified one is correlated.
    is_random = (
        codes[0] == 0 and len(codes) <= 8 and abs(_estimate_noise(head) - head.std()) < 0.05 * head.std()
    )
    return bool(codes[0] >= 0 and (is_held or is_bit_mask or is_random))


def is_event_counter(head: np.ndarray) -> bool:
    """Returns whether integers only rise, apart from wrapping, and too often to number recordings."""
    steps = np.diff(head)
    rows = np.flatnonzero(steps > 0)
    if len(rows) < 2 or np.count_nonzero(steps < 0) > 0.05 * len(rows) or not is_integral(head):
        return False
    return bool(np.median(np.diff(rows)) < MIN_SETTING_LENGTH)


def are_operating_state_changes(change_rows: list[int]) -> bool:
    """Returns whether changes at these rows can be a setting's: they are rare, and not paced by the shaft."""
    if len(run_lengths := np.diff(change_rows)) <= 4:
        return True
    # Numbered recordings have equal or unrelated lengths; revolutions differ by a few rows.
    is_paced = 0 < np.ptp(run_lengths) < 0.02 * run_lengths.mean()
    return bool(np.median(run_lengths) >= MIN_SETTING_LENGTH and not is_paced)


def is_single_stream(head: np.ndarray, period: int) -> bool:
    """Returns whether neighbouring rows are correlated, and equally so at each phase of `period` rows."""
    if len(steps := np.diff(head)) < 32 * period:
        return False
    step_sizes = np.abs(steps[: len(steps) // period * period]).reshape(-1, period).mean(axis=0)
    return bool(_estimate_noise(head) < 0.85 * head.std() and step_sizes.max() < 1.4 * step_sizes.min())


def is_oscillating(samples: np.ndarray) -> bool:
    """Returns whether values swing repeatedly, as a coarsely quantised sensor's do and a setting's do not."""
    if _count_sign_changes(samples) >= 4:
        return True
    # On an offset, a waveform differs from a setting by passing through the values between its extremes.
    samples = samples.astype(np.float64)
    deviations, amplitude = samples - (samples.max() + samples.min()) / 2, np.ptp(samples) / 2
    is_gradual = np.abs(np.diff(samples)).max() < 0.6 * amplitude
    return bool(is_gradual and _count_sign_changes(deviations[np.abs(deviations) > 0.5 * amplitude]) >= 4)


def _count_sign_changes(samples: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(samples[samples != 0] > 0)))


def is_slow_trend(column: Column, samples: np.ndarray) -> bool:
    """Returns whether `samples`, the column's first block, are an offset, a drift and featureless noise."""
    if len(samples) < _MIN_TREND_LENGTH:
        return False
    excerpt = samples[:_MIN_TREND_LENGTH].astype(np.float64)
    if abs(excerpt.mean()) <= 20 * _estimate_noise(excerpt) or samples.min() < 0 < samples.max():
        return False
    samples = samples.astype(np.float64)
    offset, noise, steps = abs(samples.mean()), _estimate_noise(samples), np.abs(np.diff(samples))
    if not len(steps := steps[steps > 0]):
        return False
    block_length = len(samples) // _TREND_BLOCK_COUNT
    means = samples[: block_length * _TREND_BLOCK_COUNT].reshape(_TREND_BLOCK_COUNT, -1).mean(axis=1)
    cycle_count = compute_power_spectrum(means - means.mean(), 8 * _TREND_BLOCK_COUNT).argmax() / 8
    is_drifting = cycle_count < 1.75 and means.std() > noise * max(0.1, 1.5 / np.sqrt(block_length))
    is_held = 32 * len(steps) < len(samples)  # updated far more slowly than it is logged
    if is_held:
        is_trend = is_drifting or (
            offset > 50 * samples.std() and not _has_spectral_peak(samples[1:][np.diff(samples) != 0])
        )
    else:
        is_quantised = noise <= 4 * steps.min() and offset > 50 * noise
        # Too short to drift: above gravity and a sensor's bias, such a level is a temperature.
        is_temperature = (
            is_quantised and offset > 300 * noise and 15 < offset < 400 and not is_integral(excerpt)
        )
        is_trend = (is_drifting and (is_quantised or offset > 500 * noise)) or is_temperature
        is_trend = is_trend and not _has_spectral_peak(samples)
    if not is_trend:
        return False
    # The machine may start after the first block.
    blocks = (interpolate_missing(block) for block in column.iterate_blocks())
    return all(_estimate_noise(block) <= max(3 * noise, steps.min()) for block in blocks if len(block) > 1)


def _estimate_noise(samples: np.ndarray) -> float:
    """Returns the standard deviation of the white noise that would explain the first differences."""
    steps = samples[1:] - samples[:-1]
    return float(np.sqrt(np.einsum("i,i", steps, steps) / (2 * len(steps))))


def _has_spectral_peak(samples: np.ndarray) -> bool:
    """Returns whether the spectrum has a line or a resonance. White noise and random walks have neither."""
    power = compute_periodogram(samples)
    power += 1e-12 * power.max()  # Rounding errors have lines too.
    octaves = [power[2**exponent : 2 ** (exponent + 1)] for exponent in range(3, len(power).bit_length())]
    octaves = [octave for octave in octaves if len(octave) >= 8]
    has_line = any(octave.max() > 50 * np.median(octave) for octave in octaves)
    return has_line or any(upper.mean() > 3 * lower.mean() for lower, upper in pairwise(octaves[2:]))
