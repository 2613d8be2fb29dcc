"""Time zones, clock changes and start times."""

import tempfile
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.readers import read_signal, text
from tasks.readers.timestamps import parse_start_time

SAMPLES = np.random.default_rng(0).normal(size=4000).round(3)
BERLIN = ZoneInfo("Europe/Berlin")
FORMATS = [
    "%Y-%m-%dT%H:%M:%S.%f%:z",
    "%Y-%m-%d %H:%M:%S.%f%z",
    "%Y-%m-%d %H:%M:%S.%f %:z",
    "%Y/%m/%d %H:%M:%S.%f %z",
    "%d.%m.%Y %H:%M:%S.%f%:z",
    "%Y-%m-%d %H:%M:%S.%f %Z",
]


def read_lines(lines):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "x.csv")).write_text("\n".join(lines))
        return read_signal(path)


def read_timestamps(start, time_format, separator=",", heading="time"):
    """Reads 4 s at 1 kHz from the aware time `start`, written in its zone."""
    instants = (start.astimezone(UTC) + timedelta(milliseconds=row) for row in range(len(SAMPLES)))
    stamps = (instant.astimezone(start.tzinfo).strftime(time_format) for instant in instants)
    rows = [f"{stamp}{separator}{sample}" for stamp, sample in zip(stamps, SAMPLES, strict=True)]
    return read_lines([f"{heading}{separator}a", *rows])


def assert_same_time(actual, expected):
    assert actual.isoformat() == expected.isoformat()
    assert actual.tzinfo is None or isinstance(actual.tzinfo, timezone)


@settings(max_examples=25)
@given(
    start=st.datetimes(datetime(2001, 1, 1), datetime(2040, 1, 1)),
    offset_minutes=st.sampled_from([0, 120, -300, 330, -570, 840]),
    time_format=st.sampled_from(FORMATS),
    separator=st.sampled_from(",;\t"),
)
def test_read_text_keeps_offset_of_time_column(start, offset_minutes, time_format, separator):
    start = start.replace(tzinfo=timezone(timedelta(minutes=offset_minutes)))
    signal = read_timestamps(start, time_format, separator)
    assert (signal.channels, signal.sample_rate, signal.find_segments()) == (("a",), 1000, [(0, 4000)])
    assert_same_time(signal.start_time, start)


@pytest.mark.parametrize("time_format", [*FORMATS, "%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%d,%H:%M:%S.%f,%:z"])
@pytest.mark.parametrize(
    "start", ["2025-10-26 02:59:58", "2025-03-30 01:59:58", "2025-07-01 23:59:58", "2025-07-01 01:59:58"]
)
def test_read_text_finds_no_gap_at_clock_change_or_midnight(start, time_format):
    start = datetime.fromisoformat(start).replace(tzinfo=BERLIN)
    signal = read_timestamps(start, time_format, heading="day,time,zone" if "," in time_format else "time")
    assert (signal.channels, signal.sample_rate, signal.find_segments()) == (("a",), 1000, [(0, 4000)])
    assert_same_time(signal.start_time, start if "z" in time_format.lower() else start.replace(tzinfo=None))


def test_read_text_finds_gap_hidden_by_offset():
    rows = [
        f"2025-10-26T02:30:{row / 1000:06.3f}+0{2 - row // 2000}:00,{SAMPLES[row]}" for row in range(4000)
    ]
    assert read_lines(["time,a", *rows]).find_segments() == [(0, 2000), (2000, 4000)]


@pytest.mark.parametrize("time_format", [*FORMATS, "%H:%M:%S.%f%:z"])
def test_read_text_parses_offsets_in_bulk(monkeypatch, time_format):
    monkeypatch.delattr(text._Parser, "_parse_by_cell")  # It is a hundred times slower.
    assert read_timestamps(datetime(2025, 7, 1, 8, tzinfo=BERLIN), time_format).sample_rate == 1000


def test_read_text_takes_zone_from_heading():
    start = datetime(2025, 7, 1, 8, tzinfo=UTC)
    assert_same_time(read_timestamps(start, "%Y-%m-%d %H:%M:%S.%f", heading="Time (UTC)").start_time, start)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Start time: 2025-07-01T08:00:00Z", "2025-07-01T08:00:00+00:00"),
        ("# start = 2025-07-01 08:00:00.250+02:00", "2025-07-01T08:00:00.250000+02:00"),
        ("Start,2025-07-01T08:00-05:00", "2025-07-01T08:00:00-05:00"),
        ("Date,7/21/2025\nTime,8:00:00 PM EDT", "2025-07-21T20:00:00-04:00"),
        ("Date: 1 Jul 2025\nTime: 08:00:00 UTC+5:30", "2025-07-01T08:00:00+05:30"),
        ("Start time (UTC): 2025-07-01 08:00:00", "2025-07-01T08:00:00+00:00"),
        ("Start: 2025-07-01 08:00:00\nTime zone: Europe/Berlin", "2025-07-01T08:00:00+02:00"),
        ("Start: 2025-07-01 08:00:00\nUTC offset: -05:00", "2025-07-01T08:00:00-05:00"),
        ("Start: 2025-07-01 08:00:00 CST", "2025-07-01T08:00:00"),
        ("Date: 2025-07-01\nTime: 08:00-09:00", "2025-07-01T08:00:00"),
        ("Date: 2025-07-01\nTime: 08:00:00-09:00:00", "2025-07-01T08:00:00"),
    ],
)
def test_read_text_keeps_zone_of_header(header, expected):
    signal = read_lines([header, "a,b", *(f"{sample},{-sample}" for sample in SAMPLES[:99])])
    assert_same_time(signal.start_time, datetime.fromisoformat(expected))


@given(
    st.lists(st.sampled_from([*"0129:-+/. TZ", "2025-07-01", "08:00", "UTC", "Jul", "Europe/X"]), max_size=12)
)
def test_parse_start_time_never_raises(pieces):
    assert isinstance(parse_start_time((("start", "".join(pieces)),)), datetime | None)


@pytest.mark.parametrize(
    ("zone", "start", "expected"),
    [
        ("Europe/Berlin", "2025-10-26T00:59:58", "2025-10-26T02:59:58+02:00"),
        ("Europe/Berlin", "2025-10-26T01:30:00", "2025-10-26T02:30:00+01:00"),
        ("-05:00", "2025-07-01T23:59:58", "2025-07-01T18:59:58-05:00"),
        ("UTC", "2025-07-01T08:00:00", "2025-07-01T08:00:00+00:00"),
        (None, "2025-07-01T08:00:00", "2025-07-01T08:00:00"),
    ],
)
@pytest.mark.parametrize("unit", ["ms", "ns"])
def test_read_parquet_keeps_zone(tmp_path, zone, start, expected, unit):
    import pyarrow.parquet

    stamps = np.datetime64(start, unit) + np.arange(4000) * np.timedelta64(1, "ms")
    table = pyarrow.table({"when": pyarrow.array(stamps, pyarrow.timestamp(unit, zone)), "a": SAMPLES})
    pyarrow.parquet.write_table(table, tmp_path / "x.parquet")
    signal = read_signal(tmp_path / "x.parquet")
    assert (signal.sample_rate, signal.find_segments()) == (1000, [(0, 4000)])
    assert_same_time(signal.start_time, datetime.fromisoformat(expected))


@pytest.mark.parametrize("has_time_channel", [False, True])
def test_read_tdms_gives_utc(tmp_path, has_time_channel):
    nptdms, start = pytest.importorskip("nptdms"), np.datetime64("2025-07-01T08:00", "us")
    properties = {} if has_time_channel else {"wf_start_time": start, "wf_increment": 1e-3}
    channels = [nptdms.ChannelObject("rig", "a", SAMPLES, properties)]
    stamps = start + np.arange(4000) * np.timedelta64(1, "ms")
    channels += [nptdms.ChannelObject("rig", "stamp", stamps)] if has_time_channel else []
    with nptdms.TdmsWriter(tmp_path / "x.tdms") as writer:
        writer.write_segment(channels)
    assert_same_time(read_signal(tmp_path / "x.tdms").start_time, datetime(2025, 7, 1, 8, tzinfo=UTC))


def test_read_hdf5_keeps_zone_of_attribute_or_epoch(tmp_path):
    h5py, expected = pytest.importorskip("h5py"), datetime.fromisoformat("2025-07-01T08:00:10-06:00")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"], file.attrs["start_time"] = SAMPLES, expected.isoformat()
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["a"], file["time"] = SAMPLES, 10_000 + np.arange(4000)
        file["time"].attrs["units"] = "milliseconds since 2025-7-1 08:00:00 -6:00"
    assert_same_time(read_signal(tmp_path / "a.h5").start_time, expected)
    assert_same_time((signal := read_signal(tmp_path / "b.h5")).start_time, expected)
    assert signal.sample_rate == 1000
