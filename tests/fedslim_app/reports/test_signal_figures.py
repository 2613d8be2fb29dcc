from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal

from fedslim_app.reports.signal_figures import compute_psd


def test_compute_psd_matches_scipy_welch():
    rate, samples = 2048, np.random.default_rng(0).normal(3, 2, (1, 4096))
    recording = SimpleNamespace(read=lambda start, stop, columns: samples[columns, start:stop])
    span = SimpleNamespace(
        max_interval_length=4096,
        count_windows=lambda length: 4096 // length,
        sample_window_starts=lambda length, *_: np.arange(0, 4096, length),
    )
    extractor = SimpleNamespace(get_native_rate=lambda _: rate, resample_clip=lambda *_: (recording, span))
    frequencies, density_db = compute_psd(extractor, SimpleNamespace(columns={"x": 0}), "x")
    expected_frequencies, expected_density = signal.welch(samples[0], rate, np.hanning(1024), noverlap=0)
    assert frequencies == pytest.approx(expected_frequencies[2:])
    # SciPy doesn't double the Nyquist bin.
    assert density_db[:-1] == pytest.approx(10 * np.log10(expected_density[2:-1]), abs=0.01)
