import numpy as np
import pytest
import torch
from scipy.signal import spectrogram, windows
from scipy.stats import zscore

from tasks.signal.spectra import compute_short_time_power, compute_tukey_spectrum, standardise_with_level
from tasks.signal.tables import make_uniform_filterbank, make_warped_filterbank

SAMPLES = np.random.default_rng(0).normal(size=(3, 1024)).astype(np.float32)
ARRAY_TYPES = pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])


def test_standardise_with_level_matches_scipy_zscore():
    standardised, level = standardise_with_level(5 + 10 * SAMPLES)
    np.testing.assert_allclose(standardised, zscore(SAMPLES, 1), atol=1e-5)
    np.testing.assert_allclose(level, 20 + 10 * np.log10(SAMPLES.var(1)), atol=1e-4)


@ARRAY_TYPES
@pytest.mark.parametrize("bin_count", [32, 128])  # by matrix product, and by FFT
def test_compute_short_time_power_matches_scipy_spectrogram(convert, bin_count):
    samples = convert(SAMPLES)
    power = compute_short_time_power(samples, make_uniform_filterbank(samples, bin_count, 8))
    options = {"nperseg": 2 * bin_count, "noverlap": bin_count, "detrend": False, "return_onesided": False}
    density = spectrogram(SAMPLES, window="hann", **options)[2][:, 1 : bin_count + 1]
    expected = density.reshape(3, 8, bin_count // 8, -1).mean(2).swapaxes(1, 2)
    np.testing.assert_allclose(np.asarray(power), expected, rtol=1e-3)


@ARRAY_TYPES
def test_compute_tukey_spectrum_matches_scipy_window(convert):
    window = windows.tukey(2049, 0.1)[1::2]  # sampled at the centre of each sample's interval
    expected = np.abs(np.fft.rfft(SAMPLES * window)[:, 1:]) ** 2 / 1024
    np.testing.assert_allclose(np.asarray(compute_tukey_spectrum(convert(SAMPLES))), expected, atol=1e-4)


@ARRAY_TYPES
def test_make_warped_filterbank_is_normalised_and_widens(convert):
    filterbank = np.asarray(make_warped_filterbank(convert(SAMPLES), 512, 16))
    np.testing.assert_allclose(filterbank.sum(0), 1, rtol=1e-5)
    assert (np.diff(filterbank.argmax(0)) > 0).all() and (np.diff(filterbank.max(0)) < 0).all()


def test_cache_table_separates_inference_tensors():
    with torch.inference_mode():
        make_uniform_filterbank(torch.zeros(1), 12, 3)
    assert not make_uniform_filterbank(torch.zeros(1), 12, 3).is_inference()
