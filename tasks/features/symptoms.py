"""Symptoms: how a machine's measurements differ from its own healthy ones, in a vibration analyst's terms.

A recording's symptoms are shares that sum to one. Specific ones explain vague ones away: a clear line at the
outer race's order accounts for the impacts and the changed spectrum that come with it. No symptom depends on
the level, because gain differs between sensors.
"""

from dataclasses import dataclass

import numpy as np

from tasks.array_api import Array
from tasks.features import orders
from tasks.features.orders import NOISE_LOG_SNR
from tasks.signal.spectra import DB_PER_LOG_POWER
from tasks.signal.tables import to_float32

SYMPTOMS = {
    "none": "no symptom",
    "outer": "impacts that repeat at the outer race's order",
    "inner": "impacts that repeat at the inner race's order",
    "ball": "impacts that repeat at the balls' order",
    "shaft": "a raised line at the shaft's speed",
    "harmonics": "raised lines at multiples of the shaft's speed",
    "electrical": "a raised line at twice the supply frequency",
    "impacts": "impacts that repeat at no bearing order",
    "modulation": "noise that swells and fades with each turn",
    "change": "a changed spectrum, but no specific symptom",
}
NONE, RACES, BALL, IMPACTS, CHANGE = 0, slice(1, 3), 3, 7, len(SYMPTOMS) - 1
# In dB of the total power, for the electrical line and each shaft line. Weaker ones come and go when healthy.
MIN_LINE_LEVELS_DB = to_float32([-25, -40, -25, -25, -25])


@dataclass(frozen=True)
class Baseline:
    """The mean and spread of a machine's healthy measurements, each as (sensors, COLUMN_COUNT)."""

    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def from_measurements(cls, measured: np.ndarray) -> Baseline:
        """Summarises measurements of (frames, sensors, COLUMN_COUNT). A sensor that a frame lacks is NaN."""
        present = ~np.isnan(measured[..., :1])
        frames, values = np.maximum(present.sum(0), 1), np.nan_to_num(measured)
        mean = values.sum(0) / frames
        spread = np.sqrt((np.square(values - mean) * present).sum(0) / np.maximum(frames - 1, 1))
        typical, known = cls.create_default(measured.shape[1]), present.any(0)
        return cls(
            np.where(known, mean, typical.mean).astype(np.float32),
            np.where(known, spread, typical.spread).astype(np.float32),
        )

    @classmethod
    def create_default(cls, sensors: int) -> Baseline:
        """Stands in where there is no baseline. Only lines and impacts can be told without one."""
        mean, spread = (
            np.zeros((sensors, orders.COLUMN_COUNT), np.float32),
            np.full((sensors, orders.COLUMN_COUNT), 1e3, np.float32),
        )
        known = {
            orders.OUTER: 2.2,
            orders.INNER: 2.2,
            orders.BALL: 2.2,
            orders.KURTOSIS: 0.4,
            orders.ENVELOPE_VARIATION: 0.15,
        }
        mean[:, list(known)], spread[:, list(known)] = list(known.values()), 0
        return cls(mean, spread)


def scale_to_unit_interval(values: Array, low: float, high: float) -> Array:
    return np.clip((values - low) / (high - low), 0, 1)


def _floored(decibels: Array) -> Array:
    return np.log(np.exp(decibels / DB_PER_LOG_POWER) + 10 ** (MIN_LINE_LEVELS_DB / 10)) * DB_PER_LOG_POWER


def compute_symptoms(measured: Array, present: Array, baseline: Baseline) -> Array:
    """Maps (rows, sensors, COLUMN_COUNT) to (rows, symptoms). `present` is 1 for a live sensor."""
    usual = baseline.mean + baseline.spread / 2  # what stays within a machine's own variation is no symptom
    rise = measured - usual

    def strongest(values: Array) -> Array:
        return np.max(values * present, 1)

    lines = measured[..., orders.OUTER : orders.BALL + 1]
    # A comb of shaft harmonics lifts all three lines, so each must also stand out from the lowest.
    floor = np.maximum(
        np.maximum(usual[:, orders.OUTER : orders.BALL + 1], NOISE_LOG_SNR), np.min(lines, 2, keepdims=True)
    )
    excess = np.max((lines - floor) * present[:, :, None], 1)
    preference = np.exp(6 * (excess - np.max(excess, 1, keepdims=True)))
    bearing = scale_to_unit_interval(np.max(excess, 1), 0.6, 1.4)

    shape = measured[..., orders.SHAPE] - baseline.mean[:, orders.SHAPE]
    gain = np.mean(shape, 2, keepdims=True)  # takes out what a strong line does to the total power
    reshaped = np.maximum(np.abs(shape - gain) - baseline.spread[:, orders.SHAPE] / 2, 0)
    reshaped = strongest(np.sqrt(np.mean(np.square(reshaped), 2)))
    # Hum and clatter have lines and impacts too. These count only on what still sounds like the machine.
    alike = 1 - scale_to_unit_interval(reshaped, 8, 10)
    turning = np.maximum(alike, strongest(scale_to_unit_interval(measured[..., orders.ROTATION], 2, 2.8)))
    impacts = np.maximum(
        scale_to_unit_interval(rise[..., orders.KURTOSIS], 0.15, 0.6),
        scale_to_unit_interval(rise[..., orders.ENVELOPE_VARIATION], 0.08, 0.25),
    )
    tones = slice(orders.ELECTRICAL, orders.SHAFT_LINES.stop)
    raised = _floored(measured[..., tones] - gain) - _floored(np.minimum(usual[:, tones], 0))
    raised = np.max(raised * present[:, :, None], 1)
    others = np.stack([np.max(raised[:, 2:], 1), raised[:, 0]], 1)

    levels = [
        (bearing, preference),
        (scale_to_unit_interval(raised[:, 1], 6, 10) * alike, None),
        (
            scale_to_unit_interval(np.max(others, 1), 6, 10) * alike,
            np.exp((others - np.max(others, 1, keepdims=True)) / 2),
        ),
        (strongest(impacts) * turning, None),
        (strongest(scale_to_unit_interval(rise[..., orders.MODULATION], 0.6, 1.4)), None),
        (scale_to_unit_interval(reshaped, 2.5, 4.5), None),
    ]
    unexplained, shares = 1.0, []
    for strength, split in levels:
        share = (strength * unexplained)[:, None]
        shares.append(share if split is None else share * split / np.sum(split, 1, keepdims=True))
        unexplained = unexplained * (1 - strength)
    return np.concatenate([unexplained[:, None], *shares], 1)  # type: ignore[index]
