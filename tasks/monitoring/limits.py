"""Learns a limit for each indicator from the baseline, and says how far a snapshot has gone beyond them."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tasks.features import orders
from tasks.features.symptoms import MIN_LINE_LEVELS_DB
from tasks.monitoring.snapshot import Snapshot
from tasks.monitoring.spectrum import BAND_CENTRES

SPREADS = 3  # a limit lies at least this many standard deviations above the baseline
AMPLITUDE_SPREADS = 4  # there are dozens of these indicators, so one of them is high by chance more often
PRIOR_SNAPSHOTS = 3  # a small baseline's spread is drawn towards the usual one, as if by this many snapshots
WEAKEST_BAND = -30  # in dB of the total power; in a band that is emptier, a little hum would be a large rise
DECIBELS_BY_SPEED = 60  # for ten times the speed: vibration grows with up to its third power


class Indicator(NamedTuple):
    title: str
    family: str  # indicators of one family tend to rise together, so only the highest counts
    columns: int
    margin: float  # the least rise that counts, however steady the baseline is
    slope: float  # the further rise that adds 1 to the health index


# Levels are in dB. The others are natural logarithms: of a line's power over the floor, and of the kurtosis.
INDICATORS = {
    "level": Indicator("the overall level", "amplitude", 1, 4, 4),
    "bands": Indicator("the level in one frequency band", "amplitude", len(BAND_CENTRES), 6, 6),
    "electrical": Indicator("the line at twice the supply frequency", "amplitude", 1, 8, 6),
    "shaft": Indicator("the line at the shaft's speed", "amplitude", 1, 6, 6),
    "harmonics": Indicator("the shaft's harmonics", "amplitude", orders.HARMONIC_COUNT - 1, 8, 6),
    "outer": Indicator("the outer race's line", "repetition", 1, 0.8, 2),
    "inner": Indicator("the inner race's line", "repetition", 1, 0.8, 2),
    "ball": Indicator("the balls' line", "repetition", 1, 0.8, 2),
    "modulation": Indicator("noise that swells with each turn", "repetition", 1, 1.4, 2),
    "impacts": Indicator("the kurtosis", "impacts", 1, 0.7, 1.4),
}
_NAMES = np.repeat(list(INDICATORS), [indicator.columns for indicator in INDICATORS.values()])
_FAMILIES = np.array([INDICATORS[name].family for name in _NAMES])
_MARGINS, _SLOPES = np.array([(INDICATORS[name].margin, INDICATORS[name].slope) for name in _NAMES]).T
_BANDS = _NAMES == "bands"
_TONES = np.isin(_NAMES, ("electrical", "shaft", "harmonics"))
_AMPLITUDE, _REPETITION = _FAMILIES == "amplitude", _FAMILIES == "repetition"
_IN_ORDER = [indicator.family for indicator in INDICATORS.values()]  # a family's indicators follow each other
_MEMBERS = [
    slice(at := _IN_ORDER.index(indicator), at + _IN_ORDER.count(indicator))
    for indicator in dict.fromkeys(_IN_ORDER)
]
BEARING_LINES = ("outer", "inner", "ball")
AT_ANY_SPEED = ("level", *BEARING_LINES)  # the others depend too much on which resonance a line meets


def compute_speed_gain_db(ratio: float) -> float:
    """Returns the most that a speed of `ratio` times the baseline's changes a healthy level, in dB."""
    return DECIBELS_BY_SPEED * math.log10(ratio)


def collect_indicators(snapshot: Snapshot, measured: np.ndarray | None) -> np.ndarray:
    """Returns the indicators' values as (sensors, columns), with NaN where one can't be told."""
    level = snapshot.arrays["level"][:, None]
    if measured is None:
        measured = np.full((len(level), orders.COLUMN_COUNT), np.nan)
    tones = measured[:, [orders.LEVEL]] + measured[:, orders.ELECTRICAL : orders.SHAFT_LINES.stop]
    lines = measured[:, orders.OUTER : orders.MODULATION + 1]
    return np.hstack([level, snapshot.arrays["bands"], tones, lines, snapshot.arrays["kurtosis"][:, None]])


@dataclass(frozen=True)
class Limits:
    """Each is (sensors, columns). Only a rise counts, since bearings grow quieter as they run in."""

    typical: np.ndarray
    limit: np.ndarray

    @classmethod
    def from_readings(cls, baseline: np.ndarray) -> Limits:
        """Learns from readings of (snapshots, sensors, columns). An odd snapshot among them counts little."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column may be all NaN
            centre, prior = np.nanmedian(baseline, 0), _MARGINS / (SPREADS + 1)
            offsets = np.abs(baseline - centre)
            farthest = SPREADS * np.maximum(1.4826 * np.nanmedian(offsets, 0), prior)
        squares, freedom = np.nansum(np.minimum(offsets, farthest) ** 2, 0), (offsets >= 0).sum(0) - 1
        spread = np.sqrt((squares + PRIOR_SNAPSHOTS * prior**2) / (freedom + PRIOR_SNAPSHOTS))
        # What is lost in the noise of a healthy machine must first come out of it.
        typical_values = centre.copy()
        typical_values[:, _TONES] = np.maximum(centre[:, _TONES], centre[:, :1] + MIN_LINE_LEVELS_DB)
        typical_values[:, _BANDS] = np.maximum(centre[:, _BANDS], centre[:, :1] + WEAKEST_BAND)
        typical_values[:, _REPETITION] = np.maximum(centre[:, _REPETITION], orders.NOISE_LOG_SNR)
        spreads = np.where(_AMPLITUDE, AMPLITUDE_SPREADS, SPREADS)
        return cls(typical_values, np.maximum(centre + spreads * spread, typical_values + _MARGINS))

    @property
    def level(self) -> np.ndarray:
        return self.typical[:, 0]

    def compute_evidence(self, values: np.ndarray, speed_ratio: float = 1) -> dict[str, float]:
        """Scores each indicator that can be told, on its worst sensor: 0 as usual, and 1 at its limit."""
        values = values - _AMPLITUDE * max(compute_speed_gain_db(speed_ratio), 0)
        scores = np.where(
            values < self.limit,
            np.maximum(values - self.typical, 0) / (self.limit - self.typical),
            1 + (values - self.limit) / _SLOPES,
        )
        worst = np.fmax.reduce(scores, 0)
        worst_scores = {name: float(np.fmax.reduce(worst[name == _NAMES])) for name in INDICATORS}
        return {name: score for name, score in worst_scores.items() if not math.isnan(score)}


def get_family_scores(scores: Sequence[float | None]) -> list[float]:
    """Returns each family's highest score, from one for each of `INDICATORS`."""
    return [max(filter(None, scores[members]), default=0) for members in _MEMBERS]


def combine_scores(families: Iterable[float]) -> float:
    """Adds the families' scores up to a deviation.

    Within the limits they add as cubes, so that signs support each other but their noise doesn't add up.
    Whatever lies beyond a limit adds in full.
    """
    within = beyond = 0.0
    for score in families:
        within, beyond = (within + score**3, beyond) if score < 1 else (within + 1, beyond + score - 1)
    return round(math.cbrt(within) + beyond, 3)
