"""The Fourier transform as matrix products, for exported graphs.

TensorRT has no DFT operator, OpenVINO loses the rank of its result, and ONNX Runtime's is slow.
"""

import math

import numpy as np

from tasks.array_api import Array
from tasks.signal.tables import compute_dft_phases, make_range


def _compute_phasors(like: Array, row_count: int, column_count: int, period: int) -> tuple[Array, Array]:
    """Returns the cosine and the sine of 2 pi x row x column / `period`, each as (rows, columns)."""
    phases = compute_dft_phases(make_range(like, row_count)[:, None], make_range(like, column_count), period)
    return np.cos(phases), np.sin(phases)


def compute_rfft(samples: Array, size: int) -> tuple[Array, Array]:
    """Returns the real and imaginary parts of `np.fft.rfft(samples, size)`. `samples` has 2 or more axes.

    This is one Cooley-Tukey step, for size = outer_size x inner_size. Sample i x inner_size + j contributes
    to bin k + outer_size x m through a transform over i, a twiddle factor of j x k, and a transform over j.
    """
    inner_size = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
    outer_size, leading_shape = size // inner_size, (-1, *samples.shape[1:-1])
    if samples.shape[-1] > size:
        samples = samples[..., :size]
    # Whole rows of zero padding contribute nothing, so only the last row is filled up.
    row_count = -(-samples.shape[-1] // inner_size)
    if padding := row_count * inner_size - samples.shape[-1]:
        samples = np.pad(samples, [(0, 0)] * (samples.ndim - 1) + [(0, padding)])
    columns = np.swapaxes(samples.reshape(*leading_shape, row_count, inner_size), -1, -2)

    # The first two steps compute the complex conjugate, which needs no negation.
    real, imaginary = (
        columns @ part for part in _compute_phasors(samples, row_count, outer_size, outer_size)
    )
    cosine, sine = _compute_phasors(samples, inner_size, outer_size, size)
    twiddled = np.concatenate([real * cosine - imaginary * sine, real * sine + imaginary * cosine], -2)

    block_count = inner_size // 2 + 1
    cosine, sine = _compute_phasors(samples, block_count, inner_size, inner_size)
    real, imaginary = (
        (np.concatenate(halves, 1) @ twiddled).reshape(*leading_shape, block_count * outer_size)
        for halves in ([cosine, -sine], [-sine, -cosine])
    )
    return real[..., : size // 2 + 1], imaginary[..., : size // 2 + 1]
