"""Format detection, the metadata of each binary format, and random text layouts."""

import bz2
import gzip
import io
import lzma
import tempfile
import zipfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from tasks.errors import FedslimError
from tasks.readers import is_recording, read_signal
from tasks.readers.arrays import convert_to_signal

SAMPLES = np.random.default_rng(0).normal(size=(3, 600)).round(4)
A, B, C = SAMPLES
TEXT = "a,b\n" + "".join(f"{a},{b}\n" for a, b in zip(A, B, strict=True))


def assert_samples(signal, expected):
    np.testing.assert_array_equal(signal.read(0, signal.length), np.float32(expected))


def create_zip(*contents):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"runs/{number}.csv", content)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("x.csv.gz", gzip.compress),
        ("x.bz2", bz2.compress),
        ("x.txt.xz", lzma.compress),
        ("x.zip", create_zip),
        ("gzipped.csv", gzip.compress),
        ("2020.01.02.03.04.05", bytes),
        ("x.xls", bytes),
        ("x.mat", bytes),
        ("x", bytes),
    ],
)
def test_read_signal_detects_format_by_content(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(TEXT.encode("utf-16")))
    assert is_recording(tmp_path / name)
    assert_samples(read_signal(tmp_path / name), [A, B])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("README.txt", TEXT.encode(), False),
        ("notes.txt", b"Pump 7 was run for 10 minutes.\nBearing 6205.\nAsk Kim about run 3.\n", False),
        ("machine.toml", b"[bearing]\nballs = 9\npitch = 39.04\nrpm = 1797\n", False),
        ("result.json", b'{"loss": [\n' + b"0.5,\n" * 99 + b"0.5]}", False),
        ("rig.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), False),
        ("manual.pdf", b"%PDF-1.4\n" + b"0000000009 00000 n\n" * 99, False),
        ("both.zip", create_zip(TEXT, TEXT), False),
        ("damaged.wav", b"RIFF", True),
        ("cut.csv.gz", gzip.compress(TEXT.encode())[:99], True),
        ("serial.log", b"X:0.1,Y:-0.2\nX:-0.3,Y:0.4\n" * 20, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_is_recording_classifies_files(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert is_recording(tmp_path / name) is expected


def write_tdms(path, *channels):
    nptdms = pytest.importorskip("nptdms")
    with nptdms.TdmsWriter(path) as writer:
        writer.write_segment([nptdms.ChannelObject(*channel) for channel in channels])
    return read_signal(path)


def test_read_tdms_applies_units_and_time_channel(tmp_path):
    properties = {"wf_increment": 0.0390625, "wf_xunit_string": "ms", "unit_string": "g"}
    signal = write_tdms(tmp_path / "x", ("g", "Time", np.arange(600) / 25600), ("g", "a", A, properties))
    assert (signal.channels, signal.units, signal.sample_rate) == (("a",), ("g",), 25600)
    with pytest.raises(FedslimError, match="holds a spectrum"):
        write_tdms(tmp_path / "x", ("g", "a", A, {"wf_xunit_string": "Hz"}))


def test_read_tdms_joins_groups_with_distinct_start_times(tmp_path):
    def build_properties(number):
        return {"wf_increment": 1e-3, "wf_start_time": np.datetime64(f"2024-01-0{number}", "us")}

    signal = write_tdms(
        tmp_path / "x", ("late", "a", B, build_properties(2)), ("early", "a", A, build_properties(1))
    )
    assert (signal.find_segments(), signal.start_time) == (
        [(0, 600), (600, 1200)],
        datetime(2024, 1, 1, tzinfo=UTC),
    )
    assert_samples(signal, [np.r_[A, B]])
    assert write_tdms(
        tmp_path / "x", ("p", "a", A, build_properties(1)), ("q", "a", B, build_properties(1))
    ).channels == ("p.a", "q.a")


def test_read_tdms_truncates_to_common_length(tmp_path):
    signal = write_tdms(tmp_path / "x", ("g", "a", A), ("g", "b", B[:500]))
    assert_samples(signal, [A[:500], B[:500]])
    assert "cut from 600 to 500" in signal.notes[0]


def format_uff_record(samples, direction, step=1e-4, axis="s", entity="NONE", date="NONE"):
    lines = ["    -1", "    58", "Time", "NONE", date, "NONE", "NONE"]
    lines.append(f"{1:5}{0:10}{0:5}{0:10} {entity:10}{1:10}{direction:4} {'NONE':10}{0:10}{0:4}")
    lines.append(f"{2:10}{len(samples):10}{1:10}{0:13.5e}{step:13.5e}{0:13.5e}")
    for quantity, unit in ((17, axis), (12, "g"), (0, "NONE"), (0, "NONE")):
        lines.append(f"{quantity:10}{0:5}{0:5}{0:5} {'NONE':20} {unit:20}")
    lines += ["".join(f"{value:13.5e}" for value in row) for row in samples.reshape(-1, 6)]
    return "\n".join([*lines, "    -1", ""])


def test_read_uff_parses_directions_units_and_dates(tmp_path):
    pytest.importorskip("pyuff")
    records = [
        format_uff_record(samples, direction, 0.0390625, "ms")
        for samples, direction in zip(SAMPLES, (3, -1, 2), strict=True)
    ]
    (path := tmp_path / "x.bunv").write_text("".join(records))
    signal = read_signal(path)
    assert (signal.channels, signal.units, signal.sample_rate) == (("Z", "X", "Y"), ("g",) * 3, 25600)
    assert_samples(signal, SAMPLES)
    path.write_text(
        "".join(format_uff_record(A, 1, entity="Pump", date=f"0{n}-Apr-16 13:49:58") for n in (1, 2))
    )
    signal = read_signal(path)
    assert (signal.channels, signal.breaks.tolist(), signal.start_time.day) == (
        ("Pump",),
        [600],
        1,
    )


def test_read_matlab_applies_names_and_intervals(tmp_path):
    channels = np.array([{"Name": "force", "Data": C[:40]}, {"Name": "vibration_1", "Unit": "g", "Data": A}])
    savemat(
        tmp_path / "x.mat", {"run_01": {"X": {"Name": "", "Data": np.arange(600) / 64000}, "Y": channels}}
    )
    signal = read_signal(tmp_path / "x.mat")
    assert (signal.channels, signal.units, signal.sample_rate) == (("vibration_1",), ("g",), 64000)
    savemat(tmp_path / "x.mat", {"s": {"x_values": {"increment": 1 / 25600}, "y": {"values": SAMPLES.T}}})
    assert read_signal(tmp_path / "x.mat").sample_rate == 25600
    savemat(tmp_path / "x.mat", {"p": {"interval": 1e-3, "values": A}, "q": {"interval": 1e-4, "values": B}})
    assert [read_signal(tmp_path / "x.mat", [name]).sample_rate for name in "pq"] == [1000, 10000]


def test_read_hdf5_resolves_matlab_structs_and_cells(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "x.mat", "w", userblock_size=512) as file:

        def create_references(*values, kind="double"):
            stored = [file.create_dataset(f"#refs#/{len(file.get('#refs#', ()))}", data=[v]) for v in values]
            for dataset in stored:
                dataset.attrs["MATLAB_class"] = np.bytes_(kind)
            return np.array([[dataset.ref] for dataset in stored], h5py.ref_dtype)

        file["Signal/Data"] = create_references(A, B)
        file["Signal/Name"] = create_references(list(b"front"), list(b"side"), kind="char")
        file["c"], file["fs"], file["rpm"] = create_references(C), [[25600.0]], 900 + A[None, :50]
        file["c"].attrs["MATLAB_class"] = np.bytes_("cell")
    signal = read_signal(tmp_path / "x.mat")
    assert (signal.channels, signal.sample_rate) == (("front", "side", "c.1"), 25600)
    assert_samples(signal, SAMPLES)


def test_read_hdf5_applies_attributes(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        file["vibration"], file["operator"], file["tags"] = SAMPLES.T, "Kim", ["new", "greased"]
        file["vibration"].attrs.update({"sampling_rate": "25.6 kHz", "units": "m/s²"})
        file.attrs.update({"rpm": 1500, "start_time": "2024-02-01T08:00:00"})
    signal = read_signal(tmp_path / "x.h5")
    assert (signal.channels[0], signal.units[0], signal.sample_rate) == ("vibration_1", "m/s²", 25600)
    assert (signal.rpm, signal.start_time) == (1500, datetime(2024, 2, 1, 8))
    assert_samples(signal, SAMPLES)


def test_read_parquet_parses_index_labels_nulls_and_start(tmp_path):
    import pyarrow.parquet

    columns = {
        "when": np.datetime64("2024-02-01T08:00", "ns") + np.arange(600) * np.timedelta64(1, "ms"),
        "a": [None, *A[1:]],
        "label": ["ok"] * 250 + ["worn"] * 350,
        "key": np.random.default_rng(1).permutation(600),
    }
    table = pyarrow.table(columns, metadata={"pandas": '{"index_columns": ["key"]}'})
    pyarrow.parquet.write_table(table, tmp_path / "x.parquet", row_group_size=99)
    signal = read_signal(tmp_path / "x.parquet")
    assert (signal.channels, signal.sample_rate, signal.start_time) == (("a",), 1000, datetime(2024, 2, 1, 8))
    assert (signal.find_segments(), signal.labels[1]) == ([(1, 250), (250, 600)], (250, 600, "worn"))


def test_convert_to_signal_assigns_roles():
    samples = {"t": np.arange(600) / 2000, "Y (g)": A, "tacho": B}
    signal = replace(convert_to_signal(samples), channels=("renamed",))
    assert (signal.units, signal.sample_rate) == (("g",), 2000)
    assert convert_to_signal(samples, ["tacho"]).channels == ("Y", "tacho")


@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True))
def test_read_text_recovers_samples_and_rate_from_random_layout(random):
    rate, width = random.choice([25, 100, 625, 2560, 12000, 25600, 48000, 51200]), random.randint(1, 3)
    separator = random.choice([",", ", ", ";", "\t", " ", "|"])
    mark = "." if "," in separator else random.choice(".,")
    unit, scale = random.choice([("s", 1), ("ms", 1e3), ("µs", 1e6), ("us", 1e6)])
    names = [name + random.choice(["", " (g)", " [m/s²]"]) for name in ("front", "side", "top")[:width]]
    columns = {name: [f"{value:.4f}" for value in row] for name, row in zip(names, SAMPLES, strict=False)}
    times, preamble = np.arange(600) / rate, random.choice([[], ["Prüfstand 7"], ["Export 2024", ""]])
    source = random.choice(["column", "bare column", "rate", "interval", "clock", "nothing"])
    if source.endswith("column"):
        name = "time" if source == "bare column" else random.choice(["Time ({})", "t [{}]", "time_{}"])
        columns = {name.format(unit): [f"{time * scale:.8f}" for time in times]} | columns
    elif source == "clock":
        columns = {"stamp": [f"10:00:{time:09.6f}" for time in times]} | columns
    elif source == "rate":
        spellings = [f"{rate} Hz", f"{rate / 1000} kHz", f"{rate:,} Hz", f"{rate:.3f} Hz", f"{rate / 1000}"]
        preamble.append(f"Sample rate: {random.choice(spellings)}")
    elif source == "interval":
        preamble.append(f"dt = {scale / rate:.9g} {unit}")
    extras = {
        "label": ["ok"] * 600,
        "rpm": [f"{900 + value:.1f}" for value in C],
        "index": map(str, range(600)),
    }
    columns |= random.sample(list(extras.items()), random.randint(0, 3))
    lines = [*preamble, separator.join(columns), *map(separator.join, zip(*columns.values(), strict=True))]
    text = random.choice(["\n", "\r\n", "\r\r\n"]).join(lines)
    text = text.translate({44: 46, 46: 44}) if mark == "," else text
    data = text.encode(random.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "x.dat")).write_bytes(random.choice([bytes, gzip.compress])(data))
        signal = read_signal(path)
    assert (signal.channels, signal.find_segments()) == (("front", "side", "top")[:width], [(0, 600)])
    assert_samples(signal, SAMPLES[:width])
    if signal.sample_rate is None and source in ("bare column", "rate"):
        assert any("--sample-rate" in note for note in signal.notes)
    else:
        assert signal.sample_rate == (None if source == "nothing" else rate)


def test_read_text_parses_unicode_minus_in_utf_8(tmp_path):
    rows = [f"{row / 5000:.4f},{value:.4f}".replace("-", "\u2212") for row, value in enumerate(A)]
    (tmp_path / "a.csv").write_text("\n".join(["time,vibration", *rows]), "utf-8")
    signal = read_signal(tmp_path / "a.csv")
    assert not signal.notes
    np.testing.assert_allclose(signal.read(0, len(A))[0], A, atol=1e-4)
