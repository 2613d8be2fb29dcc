"""`read_signal` across formats: samples, errors, memory and imports."""

import gzip
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from scipy.io import savemat

from tasks.errors import FedslimError
from tasks.readers import read_signal

SAMPLES = np.random.default_rng(0).uniform(-1, 1, size=(3000, 2)).astype(np.float32)
A, B = SAMPLES.T
TIME = np.arange(3000) / 8000


def write_mat73(path):
    with pytest.importorskip("h5py").File(path, "w", userblock_size=512) as file:
        file["rig/a"], file["rig/b"], file["rig/Fs"] = A[None], B[None], [[8000.0]]
        file["remark"] = np.full((3000, 1), 65, np.uint16)
        file["remark"].attrs["MATLAB_class"] = np.bytes_("char")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def write_tdms(path):
    nptdms = pytest.importorskip("nptdms")
    with nptdms.TdmsWriter(path) as writer:
        for part in np.split(SAMPLES, 1500):
            step = {"wf_increment": 1 / 8000}
            writer.write_segment(
                [nptdms.ChannelObject("rig", n, v, step) for n, v in zip("ab", part.T, strict=True)]
            )


def write_xlsx(path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["About", "this file"])
    sheet = workbook.create_sheet("Run")
    for row in [["Pump 7"], [], ["Time (s)", "a", "b"], *np.column_stack([TIME, SAMPLES]).tolist()]:
        sheet.append(row)
    workbook.save(path)


def write_parquet(path):
    import pyarrow.parquet

    stamps = np.datetime64("2024-02-01", "ns") + np.arange(3000) * np.timedelta64(125, "us")
    table = pyarrow.table({"when": stamps, "a": A, "b": B, "state": ["ok"] * 3000})
    pyarrow.parquet.write_table(table, path, row_group_size=700)


@pytest.mark.parametrize(
    ("name", "write", "channels", "rate"),
    [
        ("rows.npy", lambda p: np.save(p, SAMPLES), ("ch1", "ch2"), None),
        ("columns.npy", lambda p: np.save(p, SAMPLES.T), ("ch1", "ch2"), None),
        ("timed.npy", lambda p: np.save(p, np.float32([TIME, A, B])), ("ch1", "ch2"), 8000),
        (
            "record.npy",
            lambda p: np.save(p, np.rec.fromarrays([TIME, A, B], names="t,a,b")),
            ("a", "b"),
            8000,
        ),
        ("x.npz", lambda p: np.savez_compressed(p, a=A, b=B, fs=8000, about={"rpm": 1}), ("a", "b"), 8000),
        (
            "x.mat",
            lambda p: savemat(p, {"x": SAMPLES, "sample_rate": 8000, "rpm": 1797}),
            ("x_1", "x_2"),
            8000,
        ),
        ("struct.mat", lambda p: savemat(p, {"s": {"t": TIME, "a": A, "b": B}}), ("s.a", "s.b"), 8000),
        ("v73.mat", write_mat73, ("rig.a", "rig.b"), 8000),
        ("x.WAV", lambda p: soundfile.write(p, SAMPLES, 8000, "FLOAT"), ("ch1", "ch2"), 8000),
        ("x.tdms", write_tdms, ("a", "b"), 8000),
        ("x.xlsx", write_xlsx, ("a", "b"), 8000),
        ("x.parquet", write_parquet, ("a", "b"), 8000),
    ],
)
def test_read_signal_returns_same_samples_in_every_format(tmp_path, name, write, channels, rate):
    write(tmp_path / name)
    signal = read_signal(tmp_path / name)
    assert (signal.channels, signal.sample_rate, signal.find_segments()) == (channels, rate, [(0, 3000)])
    np.testing.assert_array_equal(signal.read(0, 9999), SAMPLES.T)
    (tmp_path / name).rename(tmp_path / "no-suffix")
    signal = read_signal(tmp_path / "no-suffix")
    np.testing.assert_array_equal(signal.select_channels([1]).read(690, 1010), SAMPLES.T[1:, 690:1010])


def test_read_signal_excludes_series_of_other_lengths(tmp_path):
    arrays = {"data": A[:, None], "fs": 24.93, "ru": B[:2000], "ru_raw": np.tile(B, 2), "rpm": B[:2000] + 9}
    savemat(tmp_path / "N600.mat", arrays)
    signal = read_signal(tmp_path / "N600.mat")
    assert (signal.channels, signal.sample_rate, signal.length, signal.rpm) == (("data",), None, 3000, None)
    assert "ru, ru_raw" in signal.notes[0]
    assert read_signal(tmp_path / "N600.mat", ["ru_raw"]).length == 6000


def test_read_signal_requires_name_for_ambiguous_series(tmp_path):
    savemat(path := tmp_path / "175.mat", {"X217_DE_time": A, "X175_DE_time": B[:2500], "X175RPM": 1772})
    for requested_names in ([], ["DE"], ["*_DE_time"]):
        with pytest.raises(FedslimError, match=r"X217_DE_time \(3,000.*`channels`.*--channels"):
            read_signal(path, requested_names)
    for requested_names in (["X175_*"], ["X175_DE_time", "*_DE_time"]):
        signal = read_signal(path, requested_names)
        assert (signal.channels, signal.rpm, signal.find_channel_index("*_de_time")) == (
            ("X175_DE_time",),
            1772,
            0,
        )
        assert "X217_DE_time" in signal.notes[0]


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("x.npy", lambda p: np.save(p, np.array([{}, 1], object)), "pickled"),
        ("x.npy", lambda p: np.save(p, np.ones((200, 1024))), "stack of windows"),
        ("x.npz", lambda p: np.savez(p, x=np.ones((200, 1024)), y=A[:200]), "stack of windows"),
        ("x.npy", lambda p: np.save(p, A * 1j), "spectrum"),
        ("x.npy", lambda p: np.save(p, A * np.nan), "not finite"),
        ("x.mat", lambda p: savemat(p, {"fs": 8000}), "no array of samples"),
        ("x.mat", lambda p: p.write_text("not MATLAB"), "no rows of numbers"),
        ("x.mat", lambda p: p.write_bytes(b"MATLAB 5.0 MAT-file"), "cannot be read"),
        ("x.gz", lambda p: p.write_bytes(gzip.compress(b"TDSm")), "Unpack it first"),
        ("x.wav", lambda p: p.touch(), "empty"),
        ("x.doc", lambda p: p.write_bytes(b"\xd0\xcf\x11\xe0" + bytes(99)), "unknown file type"),
        ("x.csv", lambda p: None, "no such file"),
    ],
)
def test_read_signal_error_names_file_and_cause(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(FedslimError, match=f"{name}: .*{cause}"):
        read_signal(tmp_path / name)


def test_read_matlab_rejects_oversized_file(tmp_path):
    savemat(tmp_path / "x.mat", {"a": A})
    with (tmp_path / "x.mat").open("r+b") as file:
        file.truncate(600_000_000)
    with pytest.raises(FedslimError, match=r"600 MB.*500 MB.*v7\.3"):
        read_signal(tmp_path / "x.mat")


def test_read_signal_names_missing_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nptdms", None)
    (tmp_path / "x.tdms").write_text("TDSm")
    with pytest.raises(FedslimError, match=r"needs nptdms.*pip install .*\[formats\]"):
        read_signal(tmp_path / "x.tdms")


def test_read_signal_bounds_peak_memory(tmp_path):
    samples = np.tile(A, 4000)
    samples[(1 << 20) - 100 : (1 << 20) + 100] = 0
    samples[(2 << 20) - 5 : (2 << 20) + 5] = np.nan
    np.savez(tmp_path / "long.npz", a=samples)
    tracemalloc.start()
    signal = read_signal(tmp_path / "long.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < samples.nbytes / 2
    edges = [0, (1 << 20) - 100, (1 << 20) + 100, (2 << 20) - 5, (2 << 20) + 5, len(samples)]
    assert np.ravel(signal.find_segments(skip_flat=True)).tolist() == edges


def test_import_loads_no_heavy_library():
    code = (
        "import sys, tasks.validation.check; print({'pandas', 'scipy', 'torch', 'flwr'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "write", "expected_modules"),
    [
        ("x.wav", lambda p: soundfile.write(p, SAMPLES, 8000), set()),
        ("x.csv", lambda p: p.write_text("t,a,b,label\n" + "10:00:00,1.5,,ok\n" * 9), {"pyarrow"}),
        ("x.parquet", write_parquet, {"pyarrow"}),
    ],
)
def test_read_signal_imports_only_required_library(tmp_path, name, write, expected_modules):
    write(tmp_path / name)
    code = (
        "import sys, pathlib, tasks.readers; tasks.readers.read_signal(pathlib.Path(sys.argv[1]));"
        "print(*{'chardet', 'pandas', 'pyarrow', 'scipy', 'torch'} & set(sys.modules))"
    )
    assert (
        set(subprocess.check_output([sys.executable, "-c", code, tmp_path / name], text=True).split())
        == expected_modules
    )
