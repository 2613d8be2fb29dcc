"""Units, channel names and packed values, as files state them."""

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from tasks.errors import FedslimError
from tasks.readers import read_signal
from tasks.readers.arrays import convert_to_signal

SAMPLES = np.random.default_rng(0).normal(size=(3, 300)).round(3)
COUNTS = np.round(1000 * SAMPLES[0]).astype(np.int16)
UNITS = [
    "in/s^2",
    "in/s²",
    "µm",
    "μm",
    "um",
    "mil",
    "mils",
    "cm/s2",
    "ft/s2",
    "mV",
    "V",
    "Pa",
    "g's",
    "G",
    "mg",
]
UNITS += ["m/s/s", "m s-2", "m·s⁻²", "mm/s RMS", "g pk", "IPS", "M/SEC^2", "Gal", "micron", "counts", "nm"]


def read_rows(directory, header, template):
    rows = [template.format(*row) for row in SAMPLES.T]
    (directory / "x.txt").write_text("\n".join([header, *rows]), "utf-8")
    return read_signal(directory / "x.txt")


@given(unit=st.sampled_from(UNITS), template=st.sampled_from(["a ({})", "a[{}]", "a_({})", "a [ {} ]"]))
def test_split_unit_keeps_stated_spelling(unit, template):
    signal = convert_to_signal({template.format(unit): SAMPLES[0]})
    assert (signal.channels, signal.units) == (("a",), (unit,))


@pytest.mark.parametrize(
    ("names", "units"),
    [
        (["vib (furlongs)"], ["furlongs"]),
        (["vib [Zork]"], ["Zork"]),
        (["vib (yd/h^2)"], ["yd/h^2"]),
        (["Accel (X)"], [""]),
        (["Accel [y]"], [""]),
        (["Accel (DE)", "Mic (left)", "Vib (drive end)"], ["", "", ""]),
        (["Accel (vorne)", "Accel (hinten)"], ["", ""]),
        (["DE (H)", "DE (V)", "DE (A)"], ["", "", ""]),
        (["acc_x_mg", "vel_mm_s", "ay_mps2"], ["mg", "mm/s", "m/s2"]),
        (["az_ms2", "a in g", "b / m/s²"], ["m/s2", "g", "m/s²"]),
        (["sensor_g", "current_a", "vib_v"], ["", "", ""]),
    ],
)
def test_complete_units_tells_units_from_names(names, units):
    assert list(convert_to_signal(dict(zip(names, SAMPLES, strict=False))).units) == units


@pytest.mark.parametrize(
    ("header", "template", "channels", "units"),
    [
        ("a,b,c\ng,in/s²,Zork", "{},{},{}", "a b c", "g in/s² Zork"),
        ("# Unit: in/s^2\na,b,c", "{},{},{}", "a b c", "in/s^2 in/s^2 in/s^2"),
        ("Units,g\na,b,c", "{},{},{}", "a b c", "g g g"),
        ("a,b,c", "{} g,{}mm/s,{} Pa", "a b c", "g mm/s Pa"),
        ("", "Sample ax: {}, ay: {}, az: {} m/s2", "ax ay az", "m/s2 m/s2 m/s2"),
        ("", "X: {} Y: {} Z: {} m/s²", "X Y Z", "m/s² m/s² m/s²"),
        ("", "x={}g\ty={}g\tz={}g", "x y z", "g g g"),
        ("", "[imu] X: {} g, Y: {} g, Z: {} g, temp: 25.5 °C", "X Y Z", "g g g"),
    ],
)
def test_read_text_finds_units(tmp_path, header, template, channels, units):
    signal = read_rows(tmp_path, header, template)
    assert (list(signal.channels), list(signal.units)) == (channels.split(), units.split())
    np.testing.assert_array_equal(signal.read(0, 300), np.float32(SAMPLES))


@pytest.mark.parametrize(
    "first_line", ["0.8, az: 0.1 m/s2", "ay: 0.8, az: 0.1 m/s2", "x: 1, ay: 0.8, az: 0.1 m/s2"]
)
def test_read_text_skips_truncated_first_line(tmp_path, first_line):
    signal = read_rows(tmp_path, first_line, "Sample ax: {}, ay: {}, az: {} m/s2")
    assert (signal.channels, signal.length) == (("ax", "ay", "az"), 300)


def test_read_text_ignores_plant_unit(tmp_path):
    assert read_rows(tmp_path, "Unit: Pump 7\na,b,c", "{},{},{}").units == ("", "", "")


def test_read_text_applies_prefix_to_every_axis(tmp_path):
    signal = read_rows(tmp_path, "", "Accel X: {0}, Y: {1} m/s^2, Gyro X: {2}, Y: {0} rad/s")
    assert (signal.channels, signal.units) == (("Accel X", "Accel Y"), ("m/s^2", "m/s^2"))


@pytest.mark.parametrize(
    ("name", "subtype", "unit"),
    [
        ("x.wav", "PCM_16", "FS"),
        ("x.wav", "PCM_32", "FS"),
        ("x.flac", "PCM_24", "FS"),
        ("x.wav", "FLOAT", ""),
    ],
)
def test_read_audio_marks_integer_samples_as_full_scale(tmp_path, name, subtype, unit):
    soundfile.write(tmp_path / name, SAMPLES.T / 8, 8000, subtype)
    assert read_signal(tmp_path / name).units == (unit,) * 3


def test_read_parquet_takes_unit_from_field_metadata(tmp_path):
    import pyarrow.parquet

    schema = pyarrow.schema([pyarrow.field("a", pyarrow.float64(), metadata={"unit": "in/s²"})])
    pyarrow.parquet.write_table(pyarrow.table([SAMPLES[0]], schema=schema), tmp_path / "x.parquet")
    assert read_signal(tmp_path / "x.parquet").units == ("in/s²",)


def write_container(path, members):
    if path.suffix == ".mat":
        savemat(path, {k: np.array(v, object) if isinstance(v, list) else v for k, v in members.items()})
    elif path.suffix == ".npz":
        np.savez(path, **members)
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            for key, value in members.items():
                is_attribute = path.suffix == ".nc" and np.size(value) < 64
                (file["data"].attrs if is_attribute else file)[key] = value
    return path


@pytest.mark.parametrize("suffix", [".mat", ".npz", ".h5", ".nc"])
@pytest.mark.parametrize(
    "description",
    [
        {"channel_names": ["Time (µs)", "X (g)", "Y (g)", "Z (g)"]},
        {"columns": ["t", "X", "Y", "Z"], "units": ["us", "g", "g", "g"]},
        {"header": "time_us,X,Y,Z", "unit": "g"},
    ],
)
def test_tree_columns_applies_name_and_unit_lists(tmp_path, suffix, description):
    matrix = np.vstack([1e6 + 200 * np.arange(300), SAMPLES])
    signal = read_signal(write_container(tmp_path / f"x{suffix}", {"data": matrix} | description))
    assert (signal.channels, signal.units, signal.sample_rate) == (("X", "Y", "Z"), ("g",) * 3, 5000)
    assert signal.notes == ()


def test_tree_columns_shares_lists_between_arrays(tmp_path):
    members = {"acc": SAMPLES, "gyro": SAMPLES, "axes": ["x", "y", "z"], "acc_units": "g"}
    members |= {"t": np.arange(300) / 2, "t_unit": "ms"}
    signal = read_signal(write_container(tmp_path / "x.npz", members))
    assert (signal.channels, signal.units[0], signal.sample_rate) == (("acc.x", "acc.y", "acc.z"), "g", 2000)


@pytest.mark.parametrize("suffix", [".mat", ".npz", ".h5", ".nc"])
def test_tree_columns_unpacks_scale_offset_and_missing_values(tmp_path, suffix):
    counts = COUNTS.copy()
    counts[[100, 200]] = -32768, 30_000
    members = {"data": counts, "scale_factor": 0.001, "add_offset": 2.0, "missing_value": np.int16(-32768)}
    members |= {"valid_range": np.array([-32768, 20_000]), "units": "g", "time": np.arange(300) / 1000}
    signal = read_signal(write_container(tmp_path / f"x{suffix}", members))
    assert (signal.units, signal.sample_rate) == (("g",), 1000)
    assert signal.find_segments() == [(0, 100), (101, 200), (201, 300)]
    np.testing.assert_allclose(signal.read(0, 100)[0], SAMPLES[0, :100] + 2, atol=1e-6)


def test_tree_columns_unpacks_each_channel_and_float_fill_values(tmp_path):
    samples = SAMPLES.T.astype(np.float32)
    samples[7, 1] = 9.96921e36
    members = {"data": samples, "scale_factor": np.array([1, 2, 4]), "_FillValue": np.float32(9.96921e36)}
    signal = read_signal(write_container(tmp_path / "x.nc", members))
    assert signal.missing[1].tolist() == [[7, 8]]
    np.testing.assert_allclose(signal.read(8, 300), SAMPLES[:, 8:] * [[1], [2], [4]], rtol=1e-6)
    with pytest.raises(FedslimError, match=r"'data'.*\[1, 2\]"):
        read_signal(write_container(tmp_path / "x.nc", members | {"scale_factor": np.array([1, 2])}))
