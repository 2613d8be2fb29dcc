"""The fingerprint against closed-form values and against SciPy."""

import numpy as np
import pytest
import torch
from scipy import signal, special, stats

from tasks.features.fingerprint import (
    BAND_COUNT,
    LOG_SCALE,
    POWER_FLOOR,
    compute_fingerprint,
    compute_sensor_fingerprints,
)
from tasks.models.transforms import compute_tensor_fingerprints
from tasks.signal.spectra import standardise_rows

TIMES = np.arange(2048)
FRAME_COUNT = 63  # of 64 samples, 32 apart
# One tone in each of the 8 impact bands. Each has a whole number of cycles in a hop.
CARRIERS = np.cos(2 * np.pi * np.arange(2, 32, 4)[:, None] * TIMES / 64).sum(0)


def standardise(samples):
    return standardise_rows(np.asarray(samples, np.float32))


def compute_non_band_features(samples):
    """Returns the three impulsiveness measures, as (3, 8), and the 16 envelope bins, without LOG_SCALE."""
    features = compute_fingerprint(standardise([samples]))[0, BAND_COUNT:] / LOG_SCALE
    assert len(features) == 40
    return features[:24].reshape(3, 8), features[24:]


def test_fingerprint_band_index_rises_with_frequency():
    tones = np.sin(2 * np.pi * np.array([[0.01], [0.05], [0.2], [0.45]]) * TIMES)
    bands = compute_fingerprint(standardise(tones))[:, :BAND_COUNT].argmax(1)
    assert (np.diff(bands) > 5).all() and bands[-1] > 0.9 * BAND_COUNT


def test_fingerprint_of_stationary_tones_has_no_impulsiveness():
    impulsiveness, envelope = compute_non_band_features(CARRIERS)
    assert impulsiveness == pytest.approx(0, abs=1e-4)
    assert envelope == pytest.approx(np.log(0.1), abs=1e-4)


@pytest.mark.parametrize(("depth", "cycle_count"), [(0.5, 3), (1.5, 3), (1.0, 5)])
def test_fingerprint_of_modulated_tones_matches_closed_form(depth, cycle_count):
    # The log power in each band is depth x cos(phase), whose exponential has the mean I0(depth).
    phases = 2 * np.pi * cycle_count * (TIMES - 32) / (32 * FRAME_COUNT)
    impulsiveness, envelope = compute_non_band_features(CARRIERS * np.exp(depth / 2 * np.cos(phases)))
    log_mean = np.log(special.i0(depth))
    for actual, expected in zip(impulsiveness, (log_mean, depth - log_mean, depth / 2**0.5), strict=True):
        assert actual == pytest.approx(expected, rel=0.03)
    # A Hann window gives each neighbouring bin a quarter of the line's power.
    power = np.zeros(16)
    power[cycle_count - 2 : cycle_count + 1] = depth**2 * FRAME_COUNT / 6 * np.array([0.25, 1, 0.25])
    assert envelope == pytest.approx(np.log(power + 0.1), abs=0.04)


def test_fingerprint_of_impacts_matches_scipy():
    impacts = signal.lfilter([1], [1, -0.6, 0.85], TIMES % 290 == 0)
    samples = stats.zscore(15 * impacts + np.random.default_rng(0).normal(size=len(TIMES)))
    options = {"window": "hann", "detrend": False, "return_onesided": False}
    power = signal.spectrogram(samples, nperseg=64, noverlap=32, **options)[2][1:33]
    power = power.reshape(8, 4, FRAME_COUNT).mean(1) + POWER_FLOOR
    ratios = power.mean(1) / stats.gmean(power, axis=1), power.max(1) / power.mean(1)
    log_envelope = np.log(power).mean(0)
    envelope_power = signal.periodogram(log_envelope - log_envelope.mean(), **options)[1][1:17]
    impulsiveness, envelope = compute_non_band_features(samples)
    np.testing.assert_allclose(impulsiveness, [*np.log(ratios), np.log(power).std(1)], atol=1e-4)
    np.testing.assert_allclose(envelope, np.log(envelope_power + 0.1), atol=1e-4)
    assert envelope[:10].argmax() + 1 == round(32 * FRAME_COUNT / 290)  # harmonics lie above bin 10


def test_sensor_fingerprints_match_on_arrays_and_tensors():
    windows = standardise(np.random.default_rng(0).normal(size=(40, 2, 256)))  # more rows than one batch
    windows[3, 1] = 0
    expected = compute_fingerprint(windows.reshape(80, 256)).reshape(40, 2, -1)
    expected[3, 1] = 0
    np.testing.assert_allclose(compute_sensor_fingerprints(windows), expected, atol=1e-5)
    actual = compute_tensor_fingerprints(torch.from_numpy(windows), BAND_COUNT)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
