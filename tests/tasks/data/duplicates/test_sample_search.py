"""Duplicates among recordings whose samples are all available."""

import numpy as np

from tasks.data.duplicates.sample_search import find_duplicate_pairs
from tasks.readers.arrays import convert_to_signal


def simulate_tone(seed):
    return 0.5 * np.sin(np.arange(9000) * 0.2) + np.random.default_rng(seed).normal(0, 0.01, 9000)


def find_pairs(*recordings):
    return find_duplicate_pairs([convert_to_signal(recording) for recording in recordings])


def test_find_duplicate_pairs_finds_copy_and_rescaled_excerpt():
    excerpt = np.round(9.81 * simulate_tone(0)[3333:7000] + 1, 5)
    assert find_pairs(simulate_tone(0), simulate_tone(1), excerpt, simulate_tone(1)) == [(0, 2), (1, 3)]


def test_find_duplicate_pairs_ignores_shared_trigger_channel():
    first, second = ({"x": simulate_tone(9), "y": simulate_tone(seed)} for seed in (0, 1))
    assert find_pairs(first, second, first) == [(0, 2)]
