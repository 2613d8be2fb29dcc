"""Constant tables for the features: windows, DFT matrices and filterbanks.

Each is a formula over `make_range`, with the array type and device of its argument `like`. An exported graph
stores the formula, which the runtime evaluates once, so the file holds little but the learned parameters.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Concatenate

import numpy as np
from numpy.typing import ArrayLike

from tasks.array_api import Array, get_namespace

type Formula = Callable[Concatenate[Array, ...], Array]
TAPER_FRACTION = 0.05  # at each end; a full taper would attenuate impacts near a window's edges
MAX_CACHE_SIZE = 200  # tables; each new recording length adds some
_caches: dict[Hashable, dict[Hashable, Array]] = defaultdict(dict)


def to_float32(values: ArrayLike) -> np.ndarray:
    """Returns a float32 copy of `values`."""
    return np.array(values, np.float32)


def _get_cache(like: Array) -> dict[Hashable, Array]:
    if (xp := get_namespace(like)) is np:
        return getattr(like, "tables", _caches["numpy"])  # A traced array has its graph's cache.
    # An exporter's fake tensors must not outlive it, and training can't use inference tensors.
    return {} if xp.compiler.is_exporting() else _caches[like.device, xp.is_inference_mode_enabled()]


def cache_table(formula: Formula) -> Formula:
    """Caches `formula(like, *sizes)` by `sizes`, and by the array type and device of `like`."""

    @wraps(formula)
    def get_table(like: Array, *sizes: Hashable) -> Array:
        cache, key = _get_cache(like), (formula, sizes)
        if (table := cache.get(key)) is None:
            if len(cache) > MAX_CACHE_SIZE:
                cache.clear()
            table = cache[key] = formula(like, *sizes)
        return table

    return get_table


def make_range(like: Array, size: int) -> Array:
    """Returns 0, 1, ..., size - 1 in float32."""
    xp = get_namespace(like)
    return xp.arange(size, dtype=xp.float32, **({"like": like} if xp is np else {"device": like.device}))


def compute_dft_phases(positions: Array, frequencies: Array, period: int) -> Array:
    """Returns 2π · positions · frequencies / period, modulo 2π."""
    products = positions * frequencies
    # The modulo is taken while the products are exact integers.
    return (products - get_namespace(products).floor(products / period) * period) * (2 * math.pi / period)


@cache_table
def make_tukey_window(like: Array, size: int) -> Array:
    """Returns a Tukey window that tapers `TAPER_FRACTION` at each end, divided by sqrt(size)."""
    xp = get_namespace(like)
    edge_distance = xp.minimum(make_range(like, size) + 0.5, size - 0.5 - make_range(like, size))
    ramp = xp.clip(edge_distance / (TAPER_FRACTION * size), None, 1)
    return xp.square(xp.sin(ramp * (math.pi / 2))) / math.sqrt(size)


@cache_table
def make_hann_window(like: Array, size: int) -> Array:
    """Returns a periodic Hann window, scaled so that unit white noise has power 1 in each bin."""
    xp = get_namespace(like)
    return xp.square(xp.sin(make_range(like, size) * (math.pi / size))) / math.sqrt(3 * size / 8)


@cache_table
def make_hann_dft_matrix(like: Array, size: int, bin_count: int) -> Array:
    """Returns a Hann-windowed DFT (size, 2 * bin_count): the cosines, then the sines, from bin 1 on."""
    xp = get_namespace(like)
    phases = compute_dft_phases(make_range(like, size)[:, None], make_range(like, bin_count) + 1, size)
    return xp.concat([xp.cos(phases), xp.sin(phases)], axis=1) * make_hann_window(like, size)[:, None]


@cache_table
def make_warped_filterbank(like: Array, bin_count: int, band_count: int) -> Array:
    """Returns triangular filters (bin_count, band_count) that each sum to 1.

    Their spacing is linear in the lowest tenth of the bins, and logarithmic above it.
    """
    xp, knee = get_namespace(like), bin_count / 10
    scale = (band_count + 1) / math.log(1 + bin_count / knee)
    position = xp.log(1 + (make_range(like, bin_count)[:, None] + 0.5) / knee) * scale
    weights = xp.clip(1 - xp.abs(position - 1 - make_range(like, band_count)), 1e-12, None)
    return weights / xp.sum(weights, axis=0)


@cache_table
def make_uniform_filterbank(like: Array, bin_count: int, band_count: int) -> Array:
    """Returns rectangular filters (bin_count, band_count) that average equally wide bands."""
    xp = get_namespace(like)
    band_index = xp.floor((make_range(like, bin_count)[:, None] * band_count + 0.5) / bin_count)
    return xp.equal(band_index, make_range(like, band_count)) * np.float32(band_count / bin_count)
