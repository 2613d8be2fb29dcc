"""Column roles: flags, counters, trends, tachometers and duplicates."""

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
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

from tasks.errors import FedslimError
from tasks.manifests.long_tables import split_long_table
from tasks.manifests.manifest import Entry
from tasks.readers import read_signal
from tasks.readers.arrays import convert_to_signal
from tasks.signal.resampling import resample_signal


def simulate_pulses(rpm=1470, duty=0.04, low=0.0, high=5.0, noise=0.01, seed=0):
    return np.where((TIME * rpm / 60 + 0.3) % 1 < duty, high, low) + noise * simulate_noise(seed)


def write_table(path, columns):
    header = ",".join(columns)
    np.savetxt(path, np.column_stack(list(columns.values())), "%.8g", ",", header=header, comments="")
    return path


NON_SENSORS = {
    "random flag": lambda rng: rng.integers(0, 2, LENGTH),
    "flag of 0 and 255": lambda rng: 255 * (rng.random(LENGTH) < rng.uniform(0.02, 0.5)),
    "analogue gate": lambda rng: 3.3 * np.repeat(rng.random(512) < 0.3, 32) + rng.normal(0, 0.01, LENGTH),
    "flag in volts": lambda rng: 3.3 * rng.integers(0, 2, LENGTH),
    "random state": lambda rng: rng.integers(0, 4, LENGTH),
    "steady thermometer": lambda rng: rng.normal(rng.uniform(20, 80), 0.02, LENGTH).round(2),
    "bit mask": lambda rng: rng.choice([0, 1, 4, 128], LENGTH),
    "held state": lambda rng: np.repeat(rng.integers(0, 5, 512), 32),
    "row counter": lambda rng: ROWS + rng.integers(10**6),
    "wrapping counter": lambda rng: (ROWS + 7) % rng.choice([8, 16, 32, 100, 128, 256, 1000]),
    "16-bit counter": lambda rng: (ROWS + 60_000) % 65_536,
    # Long runs of exactly equal length would be numbered recordings.
    "revolution counter": lambda rng: np.floor(ROWS / (rng.integers(20, 2000) + 0.5)),
    "event counter": lambda rng: np.cumsum(rng.poisson(rng.uniform(0.01, 3), LENGTH)),
    "shaft angle": lambda rng: (TIME * rng.uniform(10, 50) * 360) % 360,
    "noisy thermometer": lambda rng: (rng.uniform(20, 80) + 0.03 * TIME + rng.normal(0, 0.02, LENGTH)).round(
        2
    ),
    "cooling thermometer": lambda rng: (40 - 0.5 * TIME + rng.normal(0, 0.05, LENGTH)).round(1),
    "stepping thermometer": lambda rng: np.round(16 * (25 + rng.uniform(0.1, 2) * TIME)) / 16,
    "held thermometer": lambda rng: np.repeat(30 + rng.normal(0, 0.1, 256), 64).round(2),
    "smooth trend": lambda rng: 25 + np.sin(TIME * rng.uniform(0.3, 2)) + rng.normal(0, 0.005, LENGTH),
}
SENSORS = {
    "coarse": lambda rng, x: np.round(x / x.std() * rng.uniform(0.7, 3)),
    "coarse, unsigned": lambda rng, x: 512 + np.round(x / x.std() * rng.uniform(0.7, 3)),
    "coarse, on gravity": lambda rng, x: 1 + 0.004 * np.round(x / x.std() * rng.uniform(0.7, 3)),
    "clipped": lambda rng, x: np.clip(x, -(rail := rng.uniform(0.1, 1) * x.std()), rail),
    "clipped counts": lambda rng, x: np.clip(2048 + np.round(x * rng.uniform(5e3, 3e4)), 0, 4095),
    "clipped tone": lambda rng, x: np.clip(np.sin(2 * np.pi * 25 * TIME), -(r := rng.uniform(0.05, 0.9)), r),
    "impulsive": lambda rng, x: simulate_impacts(rng.integers(50, 3000), rng.uniform(0.5, 0.98)) + 1e-3 * x,
    "impulsive, coarse": lambda rng, x: np.round(8 * simulate_impacts(rng.integers(50, 3000))),
    "envelope": lambda rng, x: lfilter([1], [1, -rng.uniform(0.6, 0.98)], ROWS % 200 == 0) + 1e-3 * x,
    "mains current": lambda rng, x: (10 * np.sin(2 * np.pi * 50 * TIME)).round(rng.integers(0, 4)),
    "slow": lambda rng, x: rng.choice([0, 10]) + np.sin(2 * np.pi * rng.uniform(1.2, 5) * TIME) + 1e-3 * x,
    "slow, coarse": lambda rng, x: (
        rng.choice([0, 512]) + np.round(4 * np.sin(2 * np.pi * rng.uniform(2, 5) * TIME))
    ),
    "held": lambda rng, x: rng.choice([0, 1]) + 0.1 * np.repeat(x[::16], 16),
    "settling": lambda rng, x: 10 + np.exp(-TIME) + 0.01 * x,
    "quiet, on gravity": lambda rng, x: (9.81 + rng.normal(0, 0.01, LENGTH)).round(2),
    "glitch": lambda rng, x: np.where(rng.random(LENGTH) < 1e-3, 32_767, np.round(100 * x)),
    "dropouts": lambda rng, x: (1 + 0.02 * x) * np.repeat(rng.random(512) > 0.1, 32),
}


@pytest.mark.parametrize("kind", NON_SENSORS)
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6))
def test_assign_roles_excludes_unnamed_non_sensors(kind, seed):
    samples = NON_SENSORS[kind](np.random.default_rng(seed))
    signal = read_unnamed(vibration := simulate_vibration(seed), samples)
    assert (signal.channels, signal.find_segments(), signal.rpm) == (("ch1",), [(0, LENGTH)], None)
    np.testing.assert_array_equal(signal.read(0, LENGTH)[0], np.float32(vibration))


@pytest.mark.parametrize("kind", SENSORS)
@settings(max_examples=12)
@given(seed=st.integers(0, 10**6), length=st.sampled_from([LENGTH, 4096, 200]))
def test_assign_roles_keeps_unnamed_sensors(kind, seed, length):
    samples = SENSORS[kind](np.random.default_rng(seed), simulate_vibration(seed + 1))
    length = LENGTH if kind.startswith("slow") else length  # A fraction of a cycle is a trend.
    signal = read_unnamed(simulate_vibration(seed)[:length], samples[:length])
    assert (signal.channels, signal.breaks.tolist(), signal.tachometer) == (("ch1", "ch2"), [], None)


def test_assign_roles_keeps_named_and_last_sensors():
    flag = np.random.default_rng(0).integers(0, 2, LENGTH)
    columns = {"a": simulate_vibration(), "z": flag, "accel": simulate_pulses(), "b (g)": flag}
    assert convert_to_signal(columns).channels == ("a", "z", "accel", "b")
    assert convert_to_signal({"t": TIME, "a": flag}).channels == ("a",)


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("state", np.random.default_rng(0).integers(0, 4, LENGTH)),
        ("data_ready", np.ones(LENGTH)),
        ("dataReady", ROWS % 2),
        ("acc_overflow", np.zeros(LENGTH)),
        ("seq", ROWS % 8),
        ("fifo_level", np.random.default_rng(0).integers(0, 32, LENGTH)),
        ("last_edge_dt_ms", np.round(900 + 200 * simulate_noise())),
        ("since_pulse_us", ROWS % 326 * 125),
        ("loop (µs)", 125 + simulate_noise()),
    ],
)
def test_assign_roles_excludes_named_flags_counters_and_durations(name, samples):
    signal = convert_to_signal({"t_s": TIME, "ax": 1e-3 * simulate_noise(), name: samples})
    assert (signal.channels, signal.sample_rate, signal.find_segments()) == (("ax",), RATE, [(0, LENGTH)])
    assert len(convert_to_signal({"ax": simulate_noise(), name: samples}, [name]).channels) == 2


def test_assign_roles_breaks_at_rare_flag_changes_and_keeps_signed_waveforms():
    columns = {
        "vx_ms": simulate_vibration(),
        "digital_y": np.round(simulate_noise()),
        "running": 1 * (ROWS > 4999),
    }
    assert (convert_to_signal(columns).channels, convert_to_signal(columns).breaks.tolist()) == (
        ("vx_ms", "digital_y"),
        [5000],
    )


def test_assign_roles_rejects_eight_interleaved_sensors():
    samples = np.column_stack([simulate_vibration(seed, LENGTH // 8) for seed in range(8)]).ravel()
    with pytest.raises(FedslimError):
        read_unnamed(ROWS % 8, samples)


def test_read_signal_excludes_boolean_text(tmp_path):
    rows = [f"{value:.3f},{value > 0}" for value in simulate_noise(length=500)]
    (path := tmp_path / "x.csv").write_text("\n".join(["a,b", *rows]))
    assert (read_signal(path).channels, read_signal(path).find_segments()) == (("a",), [(0, 500)])


@settings(max_examples=40)
@given(
    rpm=st.floats(300, 6000),
    duty=st.sampled_from([0.03, 0.1, 0.5, 0.9]),
    levels=st.sampled_from([(0, 5), (0, 1), (-10, -18), (120, 4000), (-5, 5)]),
    noise=st.sampled_from([0, 0.002]),
    is_first=st.booleans(),
)
def test_unnamed_tachometer_gives_speed(rpm, duty, levels, noise, is_first):
    pulses = simulate_pulses(rpm, duty, *levels, noise * abs(levels[1] - levels[0]))
    signal = read_unnamed(*[simulate_vibration(), pulses][:: -1 if is_first else 1])
    assert (signal.channels, signal.find_segments()) == (("ch2" if is_first else "ch1",), [(0, LENGTH)])
    assert signal.rpm == pytest.approx(rpm, rel=1e-3)
    assert len(signal.tachometer.pulse_indices) == pytest.approx(rpm / 60 * LENGTH / RATE, abs=1.5)


@pytest.mark.parametrize(
    ("name", "samples", "rpm"),
    [
        ("tacho", np.sin(2 * np.pi * 24.5 * TIME) + 0.05 * simulate_noise(), 1470),
        ("Keyphasor (V)", np.gradient(simulate_pulses()), 1470),
        ("CH2 (V)", lfilter([0.4], [1, -0.6], simulate_pulses(duty=0.1)), 1470),
        ("speed", simulate_pulses(), 1470),
        ("tach_12ppr", simulate_pulses(12 * 1470, 0.5), 1470),
        ("tach", simulate_pulses(60 * 1470, 0.5), None),
        ("encoder", simulate_pulses(), None),
        ("tach", simulate_noise(), None),
        ("tach", np.zeros(LENGTH), None),
    ],
)
def test_named_tachometer_gives_speed_only_if_plausible(name, samples, rpm):
    signal = convert_to_signal({"t": TIME, "a": simulate_vibration(), name: samples})
    assert (signal.channels, signal.rpm) == (("a",), rpm and pytest.approx(rpm, rel=1e-3))


@pytest.mark.parametrize(("pulse_rpm", "expected_rpm"), [(1470, 1470), (4 * 1470, 1500)])
def test_tachometer_refines_stated_speed(tmp_path, pulse_rpm, expected_rpm):
    np.savez(
        tmp_path / "x.npz", a=simulate_vibration(), tach=simulate_pulses(pulse_rpm, 0.2), fs=RATE, rpm=1500
    )
    assert read_signal(tmp_path / "x.npz").rpm == pytest.approx(expected_rpm, rel=1e-3)


def test_tachometer_in_audio_spans_blocks(tmp_path):
    rows = np.arange(300_000)
    samples = np.column_stack([0.3 * simulate_vibration(length=len(rows)), 0.9 * (rows % 512 > 500)])
    soundfile.write(tmp_path / "x.wav", samples, RATE)
    signal = read_signal(tmp_path / "x.wav")
    assert (signal.channels, signal.rpm) == (("ch1",), pytest.approx(60 * RATE / 512))
    np.testing.assert_allclose(signal.tachometer.pulse_indices, np.arange(500.5, 300_000, 512))


def test_tachometer_follows_rate_resampling_and_cropping(tmp_path):
    pulses = np.where(ROWS < LENGTH // 2, simulate_pulses(1200), simulate_pulses(1800))
    columns = {"a": simulate_vibration(), "tach": pulses, "label": ROWS >= LENGTH // 2}
    signal = read_signal(write_table(tmp_path / "x.csv", columns))
    assert signal.rpm is None
    parts = [
        part for _, part in split_long_table(Entry(signal.path, "", "site"), signal.replace_rate(RATE))[0]
    ]
    assert [part.rpm for part in parts] == pytest.approx([1200, 1800], rel=1e-3)
    assert parts[0].replace_rate(2 * RATE).rpm == pytest.approx(2400, rel=1e-3)
    halved = resample_signal(parts[1], RATE / 2)
    assert halved.rpm == parts[1].rpm
    np.testing.assert_allclose(2 * halved.tachometer.pulse_indices, parts[1].tachometer.pulse_indices)


@pytest.mark.parametrize(
    ("names", "scale", "channel", "unit"),
    [
        (("acc_x[LSB]", "acc_x[mg]"), 0.061, "acc_x", "mg"),
        (("raw_x", "Accel X (g)"), 1 / 256, "Accel X", "g"),
        (("ax_counts", "ax_g"), 1 / 256, "ax_g", "g"),
        (("X (mV)", "X (m/s²)"), 0.0981, "X", "m/s²"),
    ],
)
def test_find_duplicates_keeps_physical_unit(names, scale, channel, unit):
    counts = np.round(500 * simulate_vibration())
    signal = convert_to_signal(dict(zip(names, [counts, scale * counts], strict=True)), [names[1]])
    assert (signal.channels, signal.units, signal.find_channel_index(names[1])) == ((channel,), (unit,), 0)
    np.testing.assert_allclose(signal.read(0, LENGTH)[0], scale * counts, rtol=1e-6)


def test_find_duplicates_honours_requests_and_keeps_distinct_sensors():
    counts = np.round(500 * simulate_vibration())
    assert convert_to_signal({"x[mg]": 0.061 * counts, "x[LSB]": counts}, ["x[LSB]"]).units == ("LSB",)
    assert convert_to_signal({"x (g)": counts, "x (mm/s)": simulate_vibration(2)}).units == ("g", "mm/s")
    assert convert_to_signal({"x (g)": counts, "sound (Pa)": counts}).units == ("g", "Pa")
