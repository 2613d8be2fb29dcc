"""Deterministic subsampling, which bounds the work on many clips, frames or sites."""

import math

import numpy as np


def subsample_evenly[T](items: list[T], max_count: int) -> list[T]:
    """Returns every nth item from the first, for the smallest n that leaves at most `max_count`."""
    return items[:: math.ceil(len(items) / max_count) or 1]


def compute_even_indices(length: int, max_count: int) -> np.ndarray:
    """Returns up to `max_count` evenly spaced indices from 0 to `length` - 1."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int)
