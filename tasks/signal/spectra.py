"""Standardisation and windowed power spectra, for the features."""

import math

import numpy as np

from tasks.array_api import Array, get_namespace
from tasks.power_spectrum import compute_power_spectrum
from tasks.signal.tables import make_hann_dft_matrix, make_hann_window, make_tukey_window

DB_PER_LOG_POWER = 10 / math.log(10)
MAX_LEVEL_DB = 300  # above this, sums of squared samples may overflow float32
MAX_MATRIX_DFT_LENGTH = 64  # samples; a longer frame is faster by FFT


def standardise_rows(samples: Array) -> Array:
    """Returns `samples` (..., n) with zero mean and unit power in each row. A flat row becomes zeros."""
    return standardise_with_level(samples)[0]


def standardise_with_level(samples: Array) -> tuple[Array, Array]:
    """Returns the standardised `samples` (..., n), and each row's original variance in dB."""
    # Subtracting the first sample is exact, and keeps a large offset out of the sums.
    shifted = samples - samples[..., :1]
    centred = shifted - np.mean(shifted, -1, keepdims=True)
    power = np.mean(np.square(centred), -1, keepdims=True) + 1e-36
    return centred / np.sqrt(power), np.log(power[..., 0]) * DB_PER_LOG_POWER


def compute_tukey_spectrum(samples: Array) -> Array:
    """Returns the power (rows, bins) of `samples` (rows, n) from bin 1, padding n to a multiple of 64."""
    size = samples.shape[-1]
    return compute_power_spectrum(samples * make_tukey_window(samples, size), size + -size % 64)[:, 1:]


def compute_hann_band_power(frames: Array, filterbank: Array) -> Array:
    """Returns the power (..., bands) of `frames` (..., n). `filterbank` (bins, bands) starts at bin 1."""
    size, bin_count = frames.shape[-1], filterbank.shape[0]
    if size <= MAX_MATRIX_DFT_LENGTH:
        parts = frames @ make_hann_dft_matrix(frames, size, bin_count)
        return (parts * parts) @ get_namespace(frames).concat([filterbank, filterbank], axis=0)
    power = compute_power_spectrum(frames * make_hann_window(frames, size), size)
    return power[..., 1 : bin_count + 1] @ filterbank


def split_overlapping_frames(samples: Array, hop: int, hops_per_frame: int) -> Array:
    """Splits `samples` (rows, n) into (rows, frames, hop * hops_per_frame), `hop` samples apart."""
    hop_count = samples.shape[-1] // hop
    hops = samples[:, : hop_count * hop].reshape(-1, hop_count, hop)
    shifted = [hops[:, first : hop_count - hops_per_frame + 1 + first] for first in range(hops_per_frame)]
    return get_namespace(samples).concat(shifted, axis=2)


def compute_short_time_power(samples: Array, filterbank: Array) -> Array:
    """Returns the power (rows, frames, bands) of half-overlapping frames of two samples for each bin."""
    return compute_hann_band_power(split_overlapping_frames(samples, filterbank.shape[0], 2), filterbank)
