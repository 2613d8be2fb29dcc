"""A snapshot's power spectrum in hertz, and what is read off it: levels, velocity and a change of speed."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tasks.signal.hum import MAINS_HARMONICS, MAINS_HZ
from tasks.signal.spectra import DB_PER_LOG_POWER, compute_power_spectrum
from tasks.signal.units import VELOCITY_EXPONENTS, Unit

BAND_CENTRES = 10 * 2 ** (np.arange(28) / 2)  # in Hz
MIN_BAND_BINS = 6  # in a band, for its level to be steady
# ISO 20816-3 measures velocity from 10 Hz, and from 2 Hz on machines up to 600 r/min. The speed here allows
# for a nominal one that is 5% off, which would put the shaft's line on the edge of the band.
VELOCITY_BAND, SLOW_VELOCITY_BAND, SLOW_RPM = (10, 1000), (2, 1000), 630

# A line profile has equal steps of log frequency, so that a change of speed shifts it without stretching it.
PROFILE_STEP = 0.005
PROFILE_HERTZ = 8 * np.exp(PROFILE_STEP * np.arange(1400))
LINE_WANDER = 2  # steps by which a line may move and still count as the same
LARGEST_SPEED_RATIO, HIGHEST_ORDER = 4.2, 40
# The share of the baseline's lines that must be found at another speed, and by how much more than at its own.
MIN_MATCHED_SHARE, CLEAR_LEAD = 0.5, 0.15
LEAST_LEAD = 8  # in summed height: about one strong line. A few weak ones fit some speed by chance.


def is_same_rate(first: float, second: float) -> bool:
    """Allows for rates that were read off each file's own time column."""
    return abs(first / second - 1) <= 0.01


def get_velocity_band(rpm: float | None) -> tuple[int, int]:
    """Returns the lowest and the highest frequency, in Hz, of the velocity of a machine at this speed."""
    return SLOW_VELOCITY_BAND if rpm and rpm <= SLOW_RPM else VELOCITY_BAND


@lru_cache(maxsize=4)
def _build_band_weights(bins: int, step: float) -> np.ndarray:
    """Returns overlapping triangles, so that a tone that drifts moves from one band to the next gradually."""
    half_octaves = 2 * np.log2(np.maximum(np.arange(bins), 0.1)[:, None] * step / BAND_CENTRES)
    return np.maximum(1 - np.abs(half_octaves), 0)


@dataclass(frozen=True)
class Spectrum:
    power: np.ndarray  # (sensors, bins); a row sums to the mean square
    step: float  # in Hz

    @classmethod
    def from_frames(cls, frames: np.ndarray, rate: float) -> Spectrum:
        """Averages the spectra of (frames, sensors, samples)."""
        size = frames.shape[-1]
        window, centred = np.hanning(size), frames - frames.mean(-1, keepdims=True, dtype=np.float64)
        return cls(
            compute_power_spectrum(centred * window, size).mean(0) * 2 / (size * np.square(window).sum()),
            rate / size,
        )

    @property
    def highest(self) -> float:
        return (self.power.shape[1] - 1) * self.step

    def compute_levels(self) -> np.ndarray:
        """Returns each sensor's power in dB, without the bins that a drifting offset fills."""
        return np.log(self.power[:, 2:].sum(1) + 1e-36) * DB_PER_LOG_POWER

    def compute_band_levels(self) -> np.ndarray:
        """Returns each band's power in dB, as (sensors, bands). A band that is out of reach is NaN."""
        weights = _build_band_weights(self.power.shape[1], self.step)
        usable = (weights.sum(0) >= MIN_BAND_BINS) & (self.highest > BAND_CENTRES)
        return np.where(usable, np.log(self.power @ weights + 1e-36) * DB_PER_LOG_POWER, np.nan)

    def compute_velocity(self, sensor: int, unit: Unit, rpm: float | None) -> float | None:
        """Returns the velocity's RMS in mm/s, or None if the spectrum doesn't span and resolve its band."""
        low, high = get_velocity_band(rpm)
        max_step = low / 2 if low == VELOCITY_BAND[0] else max(low / 2, (rpm or 0) / 60 / 4)
        if self.highest < 0.999 * high or self.step > max_step:
            return None
        hertz = np.arange(1, self.power.shape[1]) * self.step
        inside = np.clip(np.minimum(hertz - low, high - hertz) / self.step + 0.5, 0, 1)
        weights = inside * (2 * np.pi * hertz) ** (2 * VELOCITY_EXPONENTS[unit.quantity])
        return unit.scale * math.sqrt(self.power[sensor, 1:] @ weights)

    def compute_line_profile(self) -> np.ndarray:
        """Returns how far the spectrum's lines stand over its floor, at `PROFILE_HERTZ`, over all sensors."""
        centres, edges = PROFILE_HERTZ / self.step + 0.5, np.arange(self.power.shape[1] + 1)

        def compute_local_mean(values: np.ndarray, half_width: np.ndarray) -> np.ndarray:
            low, high = np.maximum(centres - half_width, 0), centres + half_width
            sums = np.r_[0, values.cumsum()]
            return (np.interp(high, edges, sums) - np.interp(low, edges, sums)) / (high - low)

        narrow, wide = np.maximum(centres * PROFILE_STEP / 2, 0.5), np.maximum(centres * 0.04, 10)
        heights = [
            np.log(np.maximum(compute_local_mean(power_row, narrow), 0) + 1e-30)
            - compute_local_mean(np.log(power_row + 1e-30), wide)
            for power_row in self.power / (self.power.sum(1, keepdims=True) + 1e-300)
        ]
        # Noise reaches higher where a step holds fewer bins.
        noise = np.euler_gamma + np.log(1 + 3 / np.sqrt(np.maximum(narrow, 1)))
        profile = np.mean(np.clip(heights - noise, 0, 4), 0)
        return np.where((centres > 6) & (centres + wide < edges[-1] * 0.9), profile, 0)


def dilate_profile(profile: np.ndarray) -> np.ndarray:
    return sliding_window_view(np.pad(profile, LINE_WANDER), 2 * LINE_WANDER + 1).max(1)


def compute_median_lines(profiles: list[np.ndarray]) -> np.ndarray:
    """Returns the lines that most of these profiles have."""
    return np.median([dilate_profile(profile) for profile in profiles], 0)


def sum_machine_lines(profile: np.ndarray, step: float) -> float:
    """Sums a line profile's heights away from the harmonics of the mains. `step` is a bin's width in Hz."""
    harmonics = np.outer(MAINS_HZ, np.arange(1, MAINS_HARMONICS + 1)).ravel()
    half_width = 3 * step + (LINE_WANDER + 1) * PROFILE_STEP * PROFILE_HERTZ
    return float(profile[np.abs(PROFILE_HERTZ[:, None] - harmonics).min(1) > half_width].sum())


class LineMatch(NamedTuple):
    ratio: float  # of the speed to the baseline's; 1 unless its lines have clearly moved together
    matched_share: (
        float  # the share of the baseline's lines that are there at that speed; NaN if it has too few
    )


def match_lines(profile: np.ndarray, baseline_lines: np.ndarray, rpm: float, step: float) -> LineMatch:
    """Looks for the baseline's lines at other speeds. `rpm` is its speed, and `step` the width of its bins.

    A fault adds lines but leaves the machine's own in place, so new lines don't count against a speed.
    """
    # Higher up are resonances and a drive's switching, which stay where they are at any speed.
    order = PROFILE_HERTZ * 60 / rpm
    lines = np.flatnonzero((baseline_lines > 0) & (order > 0.8) & (order < HIGHEST_ORDER))
    if not len(lines):
        return LineMatch(1.0, math.nan)
    # A bin that spans many steps is still only one line.
    weights = np.sqrt(np.minimum(PROFILE_HERTZ[lines] / step * 2 * PROFILE_STEP, 1))
    half_width = round(math.log(LARGEST_SPEED_RATIO) / PROFILE_STEP)
    shifts = np.arange(-half_width, half_width + 1)
    shifted = np.pad(dilate_profile(profile), half_width)[lines + half_width + shifts[:, None]]
    total = baseline_lines[lines] @ weights
    shares = np.minimum(shifted, baseline_lines[lines]) @ weights / total
    best, chance = int(shares.argmax()), np.quantile(shares, 0.9)
    if shares[best] < max(
        MIN_MATCHED_SHARE, max(shares[half_width], chance) + max(CLEAR_LEAD, LEAST_LEAD / total)
    ):
        best = half_width
    return LineMatch(math.exp(PROFILE_STEP * shifts[best]), shares[best] if total > LEAST_LEAD else math.nan)
