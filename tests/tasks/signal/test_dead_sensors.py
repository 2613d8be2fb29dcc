import re

import numpy as np
import pytest
from signal_helpers import (
    LENGTH,
    RATE,
    ROWS,
    TIME,
    read_unnamed,
    simulate_impacts,
    simulate_noise,
    simulate_vibration,
)

from tasks.readers.arrays import convert_to_signal
from tasks.signal.dead_sensors import find_live_span


@pytest.mark.parametrize(
    ("quiet_name", "loud_name", "is_compared"),
    [
        ("a (m/s^2)", "b (m/s²)", True),
        ("a (G)", "b (g)", True),
        ("ax", "ay", True),
        ("accel 1", "accel 2", True),
        ("a (g)", "b (mg)", False),
        ("a (g)", "b", False),
        ("mic (V)", "accel (V)", False),
        ("ax", "pressure", False),
        ("data_1", "data_2", False),
    ],
)
def test_find_live_span_compares_levels_within_one_unit(quiet_name, loud_name, is_compared):
    signal = convert_to_signal({quiet_name: 1e-4 * simulate_noise(1), loud_name: simulate_vibration()})
    assert find_live_span(signal.replace_rate(RATE))[1] == ([1] if is_compared else [0, 1])


@pytest.mark.parametrize(("degrees", "live"), [((0, 120, 240), [0, 1, 2]), ((0, 5, 180), [])])
def test_find_live_span_tells_three_phase_current_from_hum(degrees, live):
    phases = [np.sin(2 * np.pi * 50 * TIME + np.radians(angle)) for angle in degrees]
    assert find_live_span(read_unnamed(*phases))[1] == live


def test_find_live_span_keeps_pauses_between_impacts():
    span, live, notes = find_live_span(read_unnamed(simulate_impacts(3100) + 1e-4 * simulate_noise()))
    assert (len(span), live, notes) == (LENGTH, [0], [])


def test_find_live_span_reports_samples_without_rate():
    signal = convert_to_signal(np.where(ROWS < 10_240, simulate_vibration(), 1e-4 * simulate_noise()))
    (onset,) = re.findall(r"sample ([\d,]+)", find_live_span(signal)[2][0])
    assert int(onset.replace(",", "")) == pytest.approx(10_241, abs=256)
    assert float(
        re.findall(r"([\d.]+) s\b", find_live_span(signal.replace_rate(RATE))[2][0])[0]
    ) == pytest.approx(1.28, abs=0.04)


@pytest.mark.parametrize("rate", [2000, 12_000, 48_000])
@pytest.mark.parametrize("noise_fraction", [0.01, 0.03, 0.07])
@pytest.mark.parametrize(("frequency", "is_hum"), [(50, True), (60, True), (49.2, False)])
def test_find_live_span_tells_noisy_hum_from_two_pole_motor(rate, noise_fraction, frequency, is_hum):
    tone = np.sqrt(2 - 2 * noise_fraction) * np.sin(2 * np.pi * frequency * np.arange(2 * rate) / rate)
    samples = tone + np.sqrt(noise_fraction) * simulate_noise(length=2 * rate)
    span = find_live_span(convert_to_signal(samples).replace_rate(rate))[0]
    assert len(span) == (0 if is_hum else 2 * rate)


def test_find_live_span_keeps_short_snapshot_of_two_pole_motor():
    assert find_live_span(read_unnamed(np.sin(2 * np.pi * 49.2 * TIME[: RATE // 10])))[1] == [0]


@pytest.mark.parametrize("length", [LENGTH, 60 * RATE])
def test_find_live_span_excludes_hum_after_disconnection(length):
    rows = np.arange(length)
    hum = np.sin(2 * np.pi * 50 * rows / RATE) + 0.01 * simulate_noise(length=length)
    samples = np.where(rows < 0.6 * length, simulate_vibration(length=length), hum)
    ((start, stop),) = find_live_span(read_unnamed(samples))[0].intervals
    assert (start, stop) == (0, pytest.approx(0.6 * length, abs=512))


@pytest.mark.parametrize("frequency", [100, 1000])
def test_find_live_span_keeps_tone_at_mains_harmonic(frequency):
    assert find_live_span(read_unnamed(np.sin(2 * np.pi * frequency * TIME)))[1] == [0]
