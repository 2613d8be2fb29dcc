import numpy as np
import pytest

from tasks.readers.arrays import convert_to_signal
from tasks.signal.resampling import resample_signal


@pytest.mark.parametrize(
    ("source", "target"), [(48000, 12000), (51200, 48000), (12000, 48000), (44100, 20000)]
)
def test_resample_signal_preserves_tone_across_slices(source, target):
    def generate_tone(rate):
        return 3 + np.sin(2 * np.pi * 900 * np.arange(rate) / rate)

    signal = resample_signal(convert_to_signal(generate_tone(source)).replace_rate(source), target)
    assert (signal.sample_rate, signal.length) == (target, target)
    slices = np.hstack([signal.read(start, start + 1777) for start in range(0, target, 1777)])
    np.testing.assert_allclose(slices[0, 400:-400], generate_tone(target)[400:-400], atol=1e-3)


def test_resample_signal_suppresses_aliasing():
    signal = convert_to_signal(np.sin(2 * np.pi * 9000 * np.arange(48000) / 48000)).replace_rate(48000)
    assert np.abs(resample_signal(signal, 12000).read(1000, 11000)).max() < 1e-3
    assert resample_signal(signal, 48000) is signal


def test_resample_signal_does_not_filter_across_gap():
    noise = np.random.default_rng(0).uniform(-1, 1, 3000)
    samples = np.concatenate([noise[:1001] + 100, [np.nan] * 10, noise[1011:]])
    signal = resample_signal(convert_to_signal(samples).replace_rate(3000), 2000)
    assert signal.find_segments() == [(0, 668), (674, 2000)]
    assert signal.read(0, 668).min() > 98
    assert np.abs(signal.read(674, 2000)).max() < 2
