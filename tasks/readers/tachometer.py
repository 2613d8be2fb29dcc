"""Find a tachometer's pulses, and derive the shaft speed from them."""

from dataclasses import dataclass, field, replace

import numpy as np

from tasks.readers.table import Column, iterate_block_spans

MIN_RPM, MAX_RPM = 10.0, 30_000.0  # a faster pulse train has several pulses per revolution
_MAX_EDGE_COUNT = 5_000_000
_TRIGGER_LEVEL, _REARM_LEVEL = 0.5, 0.25  # on a scale from the idle level (0) to the active level (1)


@dataclass(frozen=True, eq=False)
class Tachometer:
    """A pulse train that was sampled together with a signal's channels."""

    name: str
    pulse_indices: np.ndarray = field(repr=False)  # fractional sample index of each leading edge, ascending
    pulses_per_revolution: int | None = 1  # None if unknown, so that the pulses give no speed
    nominal_rpm: float | None = None  # the speed that the file's header states

    def has_period(self) -> bool:
        """Returns whether the pulses give the period of the shaft's revolution."""
        return self.pulses_per_revolution is not None and is_periodic(self.pulse_indices)

    def compute_rpm(self, sample_rate: float | None) -> float | None:
        """Returns the median shaft speed, or `nominal_rpm` if the pulses give no plausible speed."""
        if not (sample_rate and self.pulses_per_revolution and is_periodic(self.pulse_indices)):
            return self.nominal_rpm
        intervals = np.diff(self.pulse_indices)
        median_interval = np.quantile(intervals, 0.5, method="lower")
        # Averaging removes the rounding to whole samples. Missed pulses and gaps are excluded.
        period = intervals[np.abs(intervals - median_interval) <= 0.05 * median_interval + 1].mean()
        rpm = float(60 * sample_rate / period / self.pulses_per_revolution)
        max_rpm = 1.5 * self.nominal_rpm if self.nominal_rpm else MAX_RPM
        return rpm if MIN_RPM <= rpm <= max_rpm else self.nominal_rpm

    def crop(self, start: int, stop: int) -> Tachometer:
        """Returns the pulses of samples [start, stop), indexed from `start`."""
        first, last = np.searchsorted(self.pulse_indices, [start, stop])
        return replace(self, pulse_indices=self.pulse_indices[first:last] - start)


def is_periodic(pulse_indices: np.ndarray) -> bool:
    """Returns whether most intervals are within 10% of the previous one, which allows for a run-up."""
    if len(intervals := np.diff(pulse_indices)) < 2 or np.median(intervals) < 4:
        return False
    return bool(np.mean(np.abs(np.diff(intervals)) <= 0.1 * intervals[1:] + 1) >= 0.8)


def find_leading_edges(column: Column, idle_level: float, active_level: float) -> np.ndarray:
    """Returns the interpolated sample indices at which a Schmitt trigger fires."""
    trigger_blocks, rearm_blocks, edge_count = [], [], 0
    for start, stop in iterate_block_spans(column.length):
        samples = (column.read(start, stop + 1) - np.float64(idle_level)) / (active_level - idle_level)
        samples[~np.isfinite(samples)] = _REARM_LEVEL
        is_active, is_idle = samples > _TRIGGER_LEVEL, samples < _REARM_LEVEL
        rows = np.flatnonzero(is_active[1:] > is_active[:-1])
        fractions = (_TRIGGER_LEVEL - samples[rows]) / (samples[rows + 1] - samples[rows])
        trigger_blocks.append(start + rows + fractions)
        rearm_blocks.append(start + np.flatnonzero(np.diff(is_idle, prepend=False) & is_idle))
        if (edge_count := edge_count + len(rows) + len(rearm_blocks[-1])) > _MAX_EDGE_COUNT:
            return np.empty(0)
    triggers = np.concatenate(trigger_blocks)
    # A block that starts idle repeats the previous rearm, with no trigger in between.
    rearm_counts = np.searchsorted(np.concatenate(rearm_blocks), triggers, side="right")
    return triggers[np.diff(rearm_counts, prepend=0) > 0]


def find_pulses(column: Column) -> np.ndarray:
    """Returns the leading edges of a pulse train of any shape, level and polarity."""
    blocks = (block.astype(np.float64) for block in column.iterate_blocks())
    finite_blocks = (finite for block in blocks if len(finite := block[np.isfinite(block)]))
    # The shaft may be at rest during some blocks.
    samples = max(finite_blocks, key=np.ptp, default=np.zeros(1))
    if (minimum := samples.min()) == (maximum := samples.max()):
        return np.empty(0)
    is_positive = np.mean(samples > (minimum + maximum) / 2) < 0.6
    idle_level = np.quantile(samples[:: len(samples) // 4096 | 1], 0.25 if is_positive else 0.75)
    active_level = maximum if is_positive else minimum
    return find_leading_edges(column, idle_level, active_level) if idle_level != active_level else np.empty(0)
