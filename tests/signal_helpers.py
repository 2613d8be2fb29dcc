"""Synthetic sensor signals for the tests of the readers and of dead sensors."""

import numpy as np
from scipy.signal import lfilter

from tasks.readers.arrays import convert_to_signal

RATE, LENGTH = 8000, 16_384
ROWS = np.arange(LENGTH)
TIME = ROWS / RATE


def simulate_noise(seed=0, length=LENGTH):
    return np.random.default_rng(seed).normal(size=length)


def simulate_vibration(seed=0, length=LENGTH):
    resonance = lfilter([1], [1, -1.2, 0.8], simulate_noise(seed, length))
    return 0.1 * resonance + 0.3 * np.sin(2 * np.pi * 24.5 * np.arange(length) / RATE + seed)


def simulate_impacts(period, decay=0.9, length=LENGTH):
    return lfilter([1], [1, -2 * decay * np.cos(1.1), decay**2], np.arange(length) % period == 5)


def read_unnamed(*columns):
    return convert_to_signal(np.column_stack(columns)).replace_rate(RATE)
