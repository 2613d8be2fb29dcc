"""Detects mains hum: a signal that repeats with the period of the mains, whatever its harmonics."""

import math

import numpy as np

from tasks.array_api import Array

MAINS_HZ = (50, 60)
MAINS_HARMONICS = 7  # the number of harmonics that hum commonly has
QUARTER_PERIOD_SECONDS = 0.005
# A whole number of periods of both. Over this lag, a two-pole motor that slips by 0.5 Hz falls out of phase.
COMMON_PERIOD_SECONDS = 0.1
# The maximum fraction of the power that is aperiodic: with any spectrum, and if it is white noise.
MAX_RESIDUAL, MAX_WHITE_RESIDUAL = 0.02, 0.2
WHITENESS_TOLERANCE = 0.15


def _sum_squared_differences(signals: Array, lag: int, margin: int) -> Array:
    """Compares each sample but the last `margin` with the one `lag` later. Returns (rows, 1)."""
    differences = signals[:, lag : lag - margin or None] - signals[:, :-margin]
    return np.sum(np.square(differences), 1, keepdims=True)


def detect_hum(signals: Array, sample_count: Array, rate: float, max_residual: float = MAX_RESIDUAL) -> Array:
    """Returns whether each row of (rows, samples) is hum, alone or over white noise, as (rows, 1).

    It compares the mean squared differences between samples at several lags. `sample_count` is the length of
    a row, which varies in an exported graph. A row shorter than two periods is never hum, and a flat one is.
    """
    quarter_lag, common_lag, *period_lags = (
        max(round(seconds * rate), 1)
        for seconds in (QUARTER_PERIOD_SECONDS, COMMON_PERIOD_SECONDS, *(1 / hertz for hertz in MAINS_HZ))
    )
    margin = max(*period_lags, 2)
    # Samples a quarter period apart are uncorrelated in hum as in noise, so this estimates the total power.
    total, first, second, *by_period = (
        _sum_squared_differences(signals, lag, margin) for lag in (quarter_lag, 1, 2, *period_lags)
    )
    total = total + 1e-36
    residual = np.minimum(*by_period)
    # Less the fundamental's slope, neighbouring samples differ as much as periods do if the rest is white.
    step = 2 * math.pi * MAINS_HZ[0] / rate
    deviations = (
        np.abs(sums - total * (1 - math.cos(lag * step)) - residual)
        for lag, sums in ((1, first), (2, second))
    )
    is_white = np.maximum(*deviations) < WHITENESS_TOLERANCE * residual
    fraction = residual / total
    is_periodic = (fraction < max_residual) | (is_white & (fraction < MAX_WHITE_RESIDUAL))
    slip_fraction = _sum_squared_differences(signals, common_lag, common_lag) / total
    slip_fraction = slip_fraction * ((sample_count - margin) / np.maximum(sample_count - common_lag, 1))
    return is_periodic & (slip_fraction < fraction + max_residual) & (sample_count > 2 * margin)
