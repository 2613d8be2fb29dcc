"""The simulated machines."""

import numpy as np
import pytest

from tasks.data.rig import DESIGNS, SAMPLE_RATE, SimulatedRecording


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_simulated_recording_has_envelope_peak_at_bpfo(design):
    vibration = SimulatedRecording("outer-race", design).read(0, 2 * SAMPLE_RATE)[0]
    envelope_spectrum = np.abs(np.fft.rfft(np.diff(vibration, prepend=0) ** 2))  # in bins of 0.5 Hz
    bpfo = design.shaft_hz * design.bearing.outer
    first_bin = round(bpfo)
    peak_hz = (first_bin + envelope_spectrum[first_bin : 3 * first_bin].argmax()) / 2
    assert peak_hz == pytest.approx(bpfo, rel=0.03)
