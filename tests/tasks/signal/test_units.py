"""Units and scales, from a file's header and the options to the velocity and the verdict."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from monitor_helpers import PUMP, get_state_letters, invoke_cli, simulate_healthy

from tasks.data.rig import SAMPLE_RATE
from tasks.errors import FedslimError
from tasks.readers.units import UNITS, is_unit
from tasks.signal.units import Calibration, parse_unit

SECONDS = np.arange(SAMPLE_RATE) / SAMPLE_RATE
# 5 mm/s at the shaft's 25 Hz, as an acceleration in g.
VIBRATION = (
    5
    * 2**0.5
    * 50
    * np.pi
    / 9806.65
    * (np.sin(50 * np.pi * SECONDS) + 0.05 * np.random.default_rng(0).normal(size=SAMPLE_RATE))
)


def save_table(path, columns):
    Path(path).parent.mkdir(exist_ok=True)
    values = np.column_stack(list(columns.values()))
    np.savetxt(path, values, "%.6g", ",", header=",".join(columns), comments="", encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("m/sec²", "m/s2"),
        ("m/s/s", "m/s2"),
        ("m·s⁻²", "m/s2"),
        ("in/s^2", "in/s2"),
        ("µm", "um"),
        ("G's", "g"),
        ("g\u2019s", "g"),
        ("Amps", "a"),
        ("LSB", "counts"),
        ("mm/s RMS", "mm/s"),
    ],
)
def test_parse_unit_reads_usual_spellings(text, key):
    assert parse_unit(text) == UNITS[key]
    assert is_unit(text) and is_unit(key)


@given(st.text("0123456789.,e±/ mVgs()", max_size=12))
def test_calibration_is_finite_or_refused(text):
    for options in ((None, text, None), (None, None, text)):
        try:
            calibration = Calibration.from_options(*options)
        except FedslimError:
            continue
        assert 0 < (calibration.full_scale or calibration.sensitivity[1]).scale < np.inf


@pytest.mark.parametrize(
    ("header", "gain", "options"),
    [
        ("x (g)", 1, {"unit": "m/s2"}),
        ("x", 1000, {"unit": "mg"}),
        ("x (in/s^2)", 386.09, {}),
        ("x (V)", 0.1, {"sensitivity": "100 mV/g"}),
        ("x (mV)", 100, {"sensitivity": "10.197 mV/(m/s2)"}),
        ("x", 0.1, {"unit": "V", "sensitivity": "100mV/g"}),
        ("x (counts)", 2048, {"sensitivity": "2048 LSB/g"}),
    ],
)
def test_velocity_follows_unit_and_sensitivity(run_monitor, header, gain, options):
    save_table("pump/0.csv", {header: gain * VIBRATION})
    assert run_monitor(sample_rate=SAMPLE_RATE, **options).verdicts[0].velocity == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize("microphone", ["sound (Pa)", "sound"])
def test_unit_option_skips_microphone(run_monitor, microphone):
    save_table("pump/0.csv", {"vibration": VIBRATION, microphone: 4 * VIBRATION[::-1]})
    assert run_monitor(sample_rate=SAMPLE_RATE, unit="g").verdicts[0].velocity == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"full_scale": "2 g"},
        {"full_scale": 2000, "unit": "mg"},
        {"full_scale": "1 V", "sensitivity": "500 mV/g"},
    ],
)
def test_integer_audio_needs_full_scale(run_monitor, options):
    Path("pump").mkdir()
    soundfile.write("pump/0.wav", VIBRATION / 2, SAMPLE_RATE, "PCM_16")
    history = run_monitor(unit="mg")
    assert history.verdicts[0].velocity is None and any("--full-scale" in note for note in history.notes)
    assert run_monitor(**options).verdicts[0].velocity == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize(("unit", "advice"), [("V", "--sensitivity"), ("furlong/s2", "furlong/s2")])
def test_unusable_unit_is_reported(run_monitor, unit, advice):
    save_table("pump/0.csv", {f"x ({unit})": VIBRATION})
    history = run_monitor(sample_rate=SAMPLE_RATE, unit="g")
    assert history.verdicts[0].velocity is None and any(advice in note for note in history.notes)


@pytest.mark.parametrize(("unit", "gain"), [("m/s2", 9.80665), ("mg", 1000)])
def test_changed_unit_in_header_is_no_change(run_monitor, monitor_model, unit, gain):
    for index, samples in enumerate(simulate_healthy(9)):
        save_table(f"pump/{index}.csv", {"x (g)": samples} if index < 5 else {f"x ({unit})": gain * samples})
    history = run_monitor(sample_rate=SAMPLE_RATE)
    assert get_state_letters(history) == "hhhh"
    assert history.verdicts[-1].rms == pytest.approx(history.verdicts[0].rms, rel=0.1)
    baseline = [f"pump/{index}.csv" for index in range(5)]
    assert (
        monitor_model.diagnose("pump/8.csv", baseline=baseline, sample_rate=SAMPLE_RATE, **PUMP).label
        == "healthy"
    )


@pytest.mark.parametrize("mark_count", [1, 2])
def test_tachometer_gives_speed_at_given_rate(run_monitor, mark_count):
    pulses = 5.0 * (SECONDS * 24.5 * mark_count % 1 < 0.05)
    save_table("pump/0.csv", {"x": simulate_healthy(1, hertz=24.5, length=SAMPLE_RATE)[0], "tacho": pulses})
    assert run_monitor(sample_rate=SAMPLE_RATE).rpm == pytest.approx(1470, abs=1)


def test_changed_quantity_is_not_judged(run_monitor):
    for index, samples in enumerate(simulate_healthy(8)):
        save_table(f"pump/{index}.csv", {"x (g)" if index < 5 else "x (mm/s)": samples})
    history = run_monitor(sample_rate=SAMPLE_RATE)
    assert history.status == 5 and len(history.skipped) == 3 and "velocity" in history.skipped[0]


@pytest.mark.parametrize("command", ["predict", "monitor", "export"])
def test_second_bearing_is_refused(monitor_model, tmp_path, command):
    arguments = {"predict": [tmp_path], "monitor": [tmp_path, "--out=x"], "export": ["--out=x"]}[command]
    with pytest.raises(FedslimError, match="'6205' and '6308'"):
        invoke_cli(command, monitor_model.path, *arguments, "--rpm=1500", "--bearing=6205", "--bearing=6308")
