"""The unscaled power spectrum that the readers, the features, the monitor and the reports share."""

import math

import numpy as np

from tasks.array_api import Array, get_namespace


def compute_power_spectrum(samples: Array, size: int) -> Array:
    """Returns |rfft|² of `samples` (..., n), zero-padded to `size` >= n, with shape (..., size // 2 + 1)."""
    xp = get_namespace(samples)
    if isinstance(samples, np.ndarray):
        # NumPy takes its vectorised float32 path, six times faster, only if it scales and does not pad.
        padded = np.zeros((*samples.shape[:-1], size), samples.dtype)
        np.multiply(samples, math.sqrt(size), out=padded[..., : samples.shape[-1]])
        spectrum = np.fft.rfft(padded, norm="ortho")
    else:
        spectrum = xp.fft.rfft(samples, n=size)
    return xp.square(spectrum.real) + xp.square(spectrum.imag)


def compute_periodogram(samples: np.ndarray) -> np.ndarray:
    """Returns the float64 power spectrum of `samples` (..., n), mean-free and times `np.hanning(n)`."""
    size = samples.shape[-1]
    centred = samples - samples.mean(-1, keepdims=True, dtype=np.float64)
    return compute_power_spectrum(centred * np.hanning(size), size)
