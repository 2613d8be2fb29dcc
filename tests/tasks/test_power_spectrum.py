import numpy as np
import pytest
from scipy.signal import periodogram

from tasks.power_spectrum import compute_periodogram, compute_power_spectrum

SAMPLES = 3 + np.random.default_rng(0).normal(size=(2, 3, 250))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [250, 251, 512])
def test_compute_power_spectrum_matches_scipy_periodogram(size, dtype):
    density = periodogram(SAMPLES, nfft=size, detrend=False, return_onesided=False)[1]
    power = compute_power_spectrum(SAMPLES.astype(dtype), size)
    assert power.dtype == dtype
    np.testing.assert_allclose(power, 250 * density[..., : size // 2 + 1], rtol=1e-3)


def test_compute_periodogram_matches_scipy_periodogram():
    window = np.hanning(250)
    density = periodogram(SAMPLES, window=window, return_onesided=False)[1]
    np.testing.assert_allclose(compute_periodogram(SAMPLES), np.sum(window**2) * density[..., :126])
