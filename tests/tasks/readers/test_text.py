"""Text recordings in the dialects of spreadsheets and loggers."""

import re
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.errors import FedslimError
from tasks.readers import Signal, read_signal

SAMPLES = np.random.default_rng(0).normal(size=(300, 2)).round(4)


def parse_text(text: str, *requested_names: str, encoding: str = "utf-8") -> Signal:
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "typed.csv")).write_bytes(text.encode(encoding))
        return read_signal(path, requested_names)


def format_rows(template: str, times: object = None) -> list[str]:
    stamps = np.arange(len(SAMPLES)) / 1000 if times is None else times
    return [
        template.format(t=t, a=a, b=b, i=i)
        for i, (t, (a, b)) in enumerate(zip(stamps, SAMPLES, strict=False))
    ]


def parse_time_column(times: np.ndarray, number_format: str, heading: str = "time") -> Signal:
    noise = np.random.default_rng(1).normal(size=len(times))
    return parse_text(
        f"{heading},a\n"
        + "".join(f"{t:{number_format}},{v:.3f}\n" for t, v in zip(times, noise, strict=True))
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    separator=st.sampled_from([",", ", ", ";", "\t", " ", "   ", "|"]),
    decimal_comma=st.booleans(),
    quoted=st.booleans(),
    trailing=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from([[], ["Pump 7 of 12"], ["Export", "", "Operator: Kim", "2024"]]),
    footer=st.sampled_from([[], ["", ""], ["End of data"]]),
    number_format=st.sampled_from([".4f", ".6e", "+.4f"]),
)
def test_read_text_parses_every_dialect(
    separator, decimal_comma, quoted, trailing, newline, title, footer, number_format
):
    def format_line(cells):
        if quoted or (decimal_comma and "," in separator):
            cells = [f'"{cell}"' for cell in cells]
        return separator.join(cells) + separator * trailing

    body = [
        format_line(
            [
                f"{value:{number_format}}".replace(".", "," if decimal_comma else ".")
                for value in (i / 1000, *pair)
            ]
        )
        for i, pair in enumerate(SAMPLES)
    ]
    signal = parse_text(newline.join([*title, format_line(["Time", "a", "b"]), *body, *footer]))
    assert (signal.channels, signal.sample_rate, signal.find_segments()) == (("a", "b"), 1000, [(0, 300)])
    np.testing.assert_array_equal(signal.read(0, 300), SAMPLES.T.astype(np.float32))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([*'0123,;.\t "-e\n\n', "t", "time", "nan", "12:00:01", "1.5,2\n"]), max_size=60)
)
def test_read_text_returns_finite_segments_or_raises(pieces):
    try:
        signal = parse_text("".join(pieces))
    except FedslimError:
        return
    assert all(np.isfinite(signal.read(*span)).all() for span in signal.find_segments())


@pytest.mark.parametrize(
    ("header", "template", "channels", "rate"),
    [
        ("", "{t};{a};{b}", ("ch1", "ch2"), 1000),
        ("", "{i},{a},{b}", ("ch1", "ch2"), None),
        (",a,b", "{i},{a},{b}", ("a", "b"), None),
        (",0,1", "{i},{a},{b}", ("ch1", "ch2"), None),
        ("index,t,a,b", "{i},{t},{a},{b}", ("a", "b"), 1000),
        ("a,b,Time [s]", "{a},{b},{t}", ("a", "b"), 1000),
        ("time_ms,a,b", "{i},{a},{b}", ("a", "b"), 1000),
        ("time,a,b", "{i},{a},{b}", ("a", "b"), None),
        ("time,a,b\nms,g,g", "{i},{a},{b}", ("a", "b"), 1000),
        ("T,DE_time", "{a},{b}", ("T", "DE_time"), None),
        ("a,A", "{a},{b}", ("a_1", "A_2"), None),
        ("Time (s) a [g] b", "{t} {a} {b}", ("a", "b"), 1000),
        ("a,b,Label", "{a},{b},3", ("a", "b"), None),
        ("t,a,b\n-,-,-", "{t},{a},{b}", ("a", "b"), 1000),
        ("# a b", "{a} {b}", ("a", "b"), None),
        ("stamp,a,b", "2024-02-01 08:00:{t:06.3f},{a},{b}", ("a", "b"), 1000),
        ("state,a,b,remark", "ok,{a},{b},fine", ("a", "b"), None),
        ("Sample Rate: 25.6 kHz\na,b", "{a},{b}", ("a", "b"), 25600),
        ("Sampling frequency (Hz);12800,5\na;b", "{a};{b}", ("a", "b"), 12800.5),
        ("sample_rate,48000\nrpm,1797\na,b", "{a},{b}", ("a", "b"), 48000),
        ("# fs = 12,000 Hz\na,b", "{a},{b}", ("a", "b"), 12000),
        ("Sample rate: 500.000\na,b", "{a},{b}", ("a", "b"), 500),
        ("fs=24.9\na,b", "{a},{b}", ("a", "b"), None),
    ],
)
def test_read_text_excludes_axes_and_infers_rate(header, template, channels, rate):
    signal = parse_text("\n".join([header, *format_rows(template)]))
    assert (signal.channels, signal.sample_rate) == (channels, rate)
    np.testing.assert_array_equal(signal.read(0, 300), SAMPLES.T.astype(np.float32))


@pytest.mark.parametrize(
    ("rate", "number_format", "origin"),
    [
        (25600, ".8f", 0),
        (25600, ".5f", 0),
        (25600, ".4f", 0),
        (48828, ".6f", 0),
        (12000, ".6f", 1.7e9),
        (25600, "g", 9),
    ],
)
def test_read_timing_recovers_rate_from_rounded_times(rate, number_format, origin):
    signal = parse_time_column(origin + np.arange(40_000) / rate, number_format)
    assert (signal.sample_rate, signal.find_segments()) == (rate, [(0, 40_000)])


def test_read_timing_breaks_at_gaps_and_restarts():
    ticks = np.concatenate([np.arange(500), np.arange(501, 900), np.arange(300)])
    signal = parse_time_column(ticks / 2000, ".4f")
    assert (signal.sample_rate, signal.find_segments()) == (2000, [(0, 500), (500, 899), (899, 1199)])


@pytest.mark.parametrize("lost", [1, 100])
def test_read_timing_excludes_gaps_from_rate(lost):
    ticks = np.arange(3000)
    signal = parse_time_column((ticks + ticks // 30 * lost) / 5000, ".4f")
    assert (signal.sample_rate, len(signal.find_segments())) == (5000, 100)


def test_read_text_keeps_names_of_initially_blank_columns():
    signal = parse_text(
        "\n".join(["t,a,b,c,d", *format_rows("{t},{a},,,")[:40], *format_rows("{t},{a},{b},{a},{b}")[40:]])
    )
    assert signal.channels == ("a", "b", "c", "d")
    assert (signal.find_segments([0]), signal.find_segments([3])) == ([(0, 300)], [(40, 300)])


def test_read_timing_rejects_varying_rate():
    assert parse_time_column(np.cumsum(np.repeat([0.001, 0.002], 1000)), ".4f").sample_rate is None


def test_read_text_marks_invalid_cells_as_missing():
    lines = format_rows("{t},{a},{b}")
    lines[0], lines[1] = "#N/A,1,1", "0.001,(0.5),2-"
    lines[2], lines[100], lines[299] = "0.002,,1", "0.1,1,#VALUE!", "0.299,0.5"
    signal = parse_text("\n".join(["t,a,b", *lines]))
    assert (signal.sample_rate, signal.read(1, 2).tolist()) == (1000, [[-0.5], [-2]])
    assert signal.find_segments([0]) == [(0, 2), (3, 300)]
    assert signal.find_segments([1]) == [(0, 100), (101, 299)]
    assert "a is blank or not finite on line 4" in signal.notes[0]


def test_read_text_breaks_at_empty_row():
    lines = format_rows("{a},{b}")
    assert parse_text("\n".join(["a,b", *lines[:50], ",", *lines[50:]])).find_segments() == [
        (0, 50),
        (50, 300),
    ]


def test_read_text_parses_single_column_of_decimal_commas():
    signal = parse_text("\n".join(format_rows("{a:.4f}")).replace(".", ","))
    np.testing.assert_array_equal(signal.read(0, 300), SAMPLES.T[:1].astype(np.float32))


def test_read_signal_subtracts_large_offset():
    signal = parse_text("a\n" + "\n".join(f"{1e8 + value:.4f}" for value in SAMPLES[:, 0]))
    np.testing.assert_allclose(np.diff(signal.read(0, 300)[0]), np.diff(SAMPLES[:, 0]), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,a\n", "no rows of numbers"),
        ("12,345\n13,5\n11,25\n", "two whole numbers or one with a decimal comma"),
        ("a;b\n1,234;987\n2,345;876\n", "decimals or thousands"),
        ("a,b\n1,25,3,5\n2,75,4,5\n", "both its columns and its decimals"),
        ("\n".join(format_rows("{a:.2f},{b:.2f}")).replace(".", ","), "both its columns and its decimals"),
        ("time,a\n" + "\n".join(format_rows("{t},{a}")[::-1]), "runs backwards"),
        ("Frequency (Hz),a\n" + "\n".join(format_rows("{i},{a}")), "spectrum"),
        (",".join(["0.5"] * 3000), "packed into one row"),
        ("a\nnan\ninf\n", "no rows of numbers|not finite"),
        ("\n".join(f"{'LR'[i % 2]}H,{row}" for i, row in enumerate(format_rows("{a},{b}"))), r"\d+ sensors"),
        ("\n".join(f"{i % 3 + 1},{row}" for i, row in enumerate(format_rows("{a},{b}"))), r"\d+ sensors"),
        (
            "sensor_id,a\n" + "\n".join(f"{i // 32 % 2},{row}" for i, row in enumerate(format_rows("{a}"))),
            r"\d+ sensors",
        ),
        (
            "\n".join(["a,b", *format_rows("{a},{b}"), "b,a", *format_rows("{b},{a}")]),
            "columns change midway",
        ),
        ("\n".join(["t,temperature", *format_rows("{t},{a}")]), "temperature holds no vibration.*--channels"),
    ],
    ids=range(14),
)
def test_read_text_error_names_cause(text, cause):
    with pytest.raises(FedslimError, match=cause):
        parse_text(text)


def test_read_text_parses_hust_motor_layout(tmp_path):
    samples = np.random.default_rng(2).normal(size=(3 * 32768, 4)).round(4)
    path = tmp_path / "BF_10HZ.txt"
    with path.open("w") as file:
        file.write("Title:\tBF\nFrequency Limit\t10000\nSpectral Lines\t12800\nNumber of Blocks\t3\n")
        file.write("Legend\tX\tY\tZ\tSound\nOn/Off\tON\tON\tON\tON\nVolts/Unit\t0.1\t0.1\t0.1\t0.05\n\n")
        file.write("Time (seconds) and Data Channels\n")
        np.savetxt(file, np.column_stack([np.tile(np.arange(32768) / 25600, 3), samples]), "%.8f", "\t")
    signal = read_signal(path)
    assert (signal.channels, signal.sample_rate) == (("X", "Y", "Z", "Sound"), 25600)
    assert signal.find_segments() == [(0, 32768), (32768, 65536), (65536, 98304)]
    np.testing.assert_array_equal(signal.read(5, 98304, [3, 0]), samples.T[[3, 0], 5:].astype(np.float32))


def test_read_text_parses_ottawa_layout(tmp_path):
    names = ("Accelerometer 1 (m/s^2)", "Microphone (V)", "Temperature (Celsius)")
    path = tmp_path / "H_H_1_0.CSV"
    path.write_text("\n".join([",".join(names), *format_rows("{a},{b},2{t}")]), encoding="utf-8-sig")
    signal = read_signal(path)
    assert (signal.channels, signal.units) == (("Accelerometer 1", "Microphone"), ("m/s^2", "V"))
    assert (signal.sample_rate, signal.length, signal.select_channels([1]).units) == (None, 300, ("V",))
    assert [signal.find_channel_index(name) for name in ("Microphone (V)", "ACCELEROMETER 1", "ch2")] == [
        1,
        0,
        1,
    ]
    assert read_signal(path, ["temperature"]).channels[2] == "Temperature"
    with pytest.raises(FedslimError, match=r"no channel 'Z'.*Microphone"):
        signal.find_channel_index("Z")


@pytest.mark.parametrize(
    ("second_start", "segments"), [(150 / 1024, [(0, 300)]), (0, [(0, 150), (150, 300)])]
)
def test_read_text_joins_contiguous_lvm_segments(second_start, segments):
    def format_header(start):
        return [
            "Samples\t150\t150\t",
            "Date\t2020/03/04\t2020/03/04\t",
            "Time\t10:00:01,5\t10:00:01,5\t",
            "Y_Unit_Label\tN\tg\t",
            f"X0\t{start:E}\t{start:E}\t",
            "Delta_X\t0.000977\t0.000977\t",
            "***End_of_Header***",
            "X_Value\tF\tm\tComment",
        ]

    body = format_rows("\t{a}\t{b}")
    signal = parse_text(
        "\n".join(
            ["LabVIEW Measurement", *format_header(0), *body[:150], *format_header(second_start), *body[150:]]
        )
    )
    assert (signal.channels, signal.units, signal.sample_rate) == (("F", "m"), ("N", "g"), 1024)
    assert (signal.find_segments(), signal.start_time) == (segments, datetime(2020, 3, 4, 10, 0, 1, 500_000))
    short = parse_text("\n".join(["LabVIEW Measurement", *format_header(0), *body[:3]]))
    np.testing.assert_array_equal(short.read(0, 99), SAMPLES.T[:, :3].astype(np.float32))


@pytest.mark.parametrize(
    ("header", "template", "channels", "rate"),
    [
        ("", "10:00:{t:06.3f} -> {a},{b}", ("ch1", "ch2"), 1000),
        ("10:00:00.000 -> p,q", "10:00:{t:06.3f} -> {a},{b}", ("p", "q"), 1000),
        ("", "X:{a},Y:{b}", ("X", "Y"), None),
        ("", "ax = {a}  ay = {b}", ("ax", "ay"), None),
        ("", "14,5,20,{i}00,{a},{b}", ("ch1", "ch2"), 10000),
        ("", "2024;2;1;14;5;{t};{a};{b}", ("ch1", "ch2"), 1000),
        ("hour,minute,second,ms,a,b", "14,5,20,{i},{a},{b}", ("a", "b"), 1000),
        ("hh,mm,ss,ms,a,b", "14,5,20,{i},{a},{b}", ("a", "b"), 1000),
        ("25600,2", "{a},{b}", ("ch1", "ch2"), None),
        ("when;a;b", "01.02.2024 08:00:{t:06.3f};{a};{b}", ("a", "b"), 1000),
        ("secs,nsecs,a,b", "1700000000,{i}000000,{a},{b}", ("a", "b"), 1000),
        ("timeMs,a,b", "{t},{a},{b}", ("a", "b"), 1e6),
        ("Dauer (µs),a,b", "{i}00,{a},{b}", ("a", "b"), 10000),
        ("when,a,b", "2024-02-01T08:00:{t:06.3f}Z,{a},{b}", ("a", "b"), 1000),
        ("when,a,b", "01/02/2024 08:00:{t:06.3f} PM,{a},{b}", ("a", "b"), 1000),
        ("when,a,b", "1 Feb 2024 08:00:{t:06.3f},{a},{b}", ("a", "b"), 1000),
        ("t\uff08ms\uff09,a,b", "{i},{a},{b}", ("a", "b"), 1000),
        ("X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-1e-1,1e-4,", "{i},{a},{b},", ("CH1", "CH2"), 10000),
        ("# data_rate = 2000.0 Hz, lowpass = 500 Hz\npacket,a,b", "{i},{a},{b}", ("a", "b"), 2000),
        ("Sample rate: 51 200 Hz\na,b", "{a},{b}", ("a", "b"), 51200),
        ("Sample rate 2.5 kS/s\na b", "{a} {b}", ("a", "b"), 2500),
        ("sample_rate,100,100\na,b", "{a},{b}", ("a", "b"), 100),
        ("Sample interval (ms): 40\na,b", "{a},{b}", ("a", "b"), 25),
        ("SampleRate,Gain\n12800,2\na,b", "{a},{b}", ("a", "b"), 12800),
        ("a,b,gyro_x,magX,Oil temp,tacho,class_label", "{a},{b},{a},{b},{a},{b},2", ("a", "b"), None),
        ("ax,ay,gx,T1 (°C),Unnamed: 0", "{a},{b},{a},{b},{a}", ("ax", "ay"), None),
        ("gyro_x,gyro_y", "{a},{b}", ("gyro_x", "gyro_y"), None),
        ("outer_fault_1,vibration_speed", "{a},{b}", ("outer_fault_1", "vibration_speed"), None),
        ("Accel (X),Accel (Y)", "{a},{b}", ("Accel (X)", "Accel (Y)"), None),
    ],
)
def test_read_text_parses_logger_layouts(header, template, channels, rate):
    signal = parse_text("\n".join([header, *format_rows(template)]))
    assert (signal.channels, signal.sample_rate, signal.find_segments()) == (channels, rate, [(0, 300)])
    np.testing.assert_array_equal(signal.read(0, 300), SAMPLES.T.astype(np.float32))


@pytest.mark.parametrize(
    ("header", "step", "reason"),
    [
        ("timestamp,a", 1.6, "no known unit"),
        ("time,a", 1000 / 51200, "no known unit"),
        ("Time (ticks),a", 0.001, "no known unit"),
        ("Time (s),a", 39.0625, "implausible"),
        ("Abtastrate: 51.200 Hz\nindex,a", 1, "decimal or a thousands mark"),
        ("Sample rate: 25.6\nindex,a", 1, "no known unit"),
        ("Sample rate: 600 furlongs\nindex,a", 1, "no known unit"),
        ("data_rate: 9600\nindex,a", 1, "no known unit"),
        ("fs: 1000\nsample rate: 2000\nindex,a", 1, "disagree"),
        ("fs: 2000\ntime (s),a", 0.001, "disagree"),
    ],
)
def test_read_text_rejects_ambiguous_rate(header, step, reason):
    signal = parse_text("\n".join([header, *format_rows("{t},{a}", np.arange(300) * step)]))
    assert (signal.channels, signal.sample_rate) == (("a",), None)
    assert any(
        reason in note and "`sample_rate`" in note and "--sample-rate" in note for note in signal.notes
    )


def format_two_states(name: str, before: object, after: object) -> str:
    values = np.random.default_rng(3).normal(size=(3000, 2))
    cells = [before] * 1001 + [after] * 1999
    if isinstance(before, float):
        cells = np.array(cells) * (1 + 0.002 * values[:, 1])
    return "\n".join(
        [f"a,{name}", *(f"{value:.3f},{cell}" for value, cell in zip(values[:, 0], cells, strict=True))]
    )


@pytest.mark.parametrize(
    ("name", "before", "after", "labels", "rpm"),
    [
        ("label", 0, 1, ("0", "1"), None),
        ("Fault type", "healthy", "outer race", ("healthy", "outer race"), None),
        ("load", 0, 2, (), None),
        ("load", 10.0, 20.0, (), None),
        ("file_id", 101, 102, (), None),
        ("mode", "idle", "cutting", (), None),
        ("k", 3, 4, (), None),
        ("motor_rpm", 900.0, 1200.0, (), 1200),
        ("Speed (Hz)", 15.0, 20.0, (), 1200),
        ("speed", 15.0, 20.0, (), None),
    ],
)
def test_assemble_signal_breaks_at_label_setting_and_speed_changes(name, before, after, labels, rpm):
    signal = parse_text(format_two_states(name, before, after))
    assert (signal.channels, signal.find_segments()) == (("a",), [(0, 1001), (1001, 3000)])
    assert signal.labels == tuple(
        (*span, text) for span, text in zip(signal.find_segments(), labels, strict=False)
    )
    assert signal.rpm == (rpm and pytest.approx(rpm, rel=0.01))
    assert any("changes after sample 1,001" in note for note in signal.notes)


def test_assemble_signal_keeps_steady_speed_and_constant_sensor():
    assert parse_text(format_two_states("rpm", 900.0, 900.0)).find_segments() == [(0, 3000)]
    dead = parse_text(format_two_states("side", 0, 0))
    assert (dead.channels, dead.flat[1].tolist()) == (("a", "side"), [[0, 3000]])


def test_assemble_signal_adds_requested_columns():
    text = "\n".join(["X,ax,gyro_x,Oil temp", *format_rows("{i},{a},{b},{b}")])
    assert parse_text(text, "X").channels == ("ax",)
    assert parse_text(text, "temp", "gyro_*").channels == ("ax", "Oil temp", "gyro_x")


@pytest.mark.parametrize(
    ("header", "template", "start", "time_of_day", "rpm"),
    [
        ("Date\t3/26/2014\nTime\t15:29\nSpeed: 25 Hz", "{a}", datetime(2014, 3, 26, 15, 29), None, 1500),
        ("Date\t3/4/2014\nTime\t15:29\nSpeed: 25", "{a}", None, None, None),
        ("RPM = 1797\nt,a", "2024-02-01 08:00:{t:06.3f},{a}", datetime(2024, 2, 1, 8), None, 1797),
        ("day,t,a", "2024-02-01,08:00:{t:06.3f},{a}", datetime(2024, 2, 1, 8), None, None),
        ("", "9,30,2,{i}00,{a}", None, 34202, None),
    ],
)
def test_read_text_parses_start_time_and_speed(header, template, start, time_of_day, rpm):
    signal = parse_text("\n".join([header, *format_rows(template)]))
    assert (signal.start_time, signal.time_of_day, signal.rpm) == (start, time_of_day, rpm)


def test_read_text_merges_label_spellings():
    cells = [""] * 2500 + ["Outer race"] * 250 + ["outer  race."] * 250
    signal = parse_text("a,label\n" + "".join(f"{np.sin(i):.3f},{cell}\n" for i, cell in enumerate(cells)))
    assert signal.labels == ((0, 2500, ""), (2500, 3000, "Outer race"))


@pytest.mark.parametrize(
    ("name", "encoding", "reported"),
    [("振动", "gbk", "GB"), ("振動センサ", "shift_jis", "932|JIS"), ("Вибрация", "cp1251", "1251")],
)
def test_read_text_decodes_and_reports_legacy_encoding(name, encoding, reported):
    signal = parse_text("\n".join([f"t(ms),{name}", *format_rows("{i},{a}")]), encoding=encoding)
    assert (signal.channels, signal.sample_rate) == ((name,), 1000)
    assert re.search(reported, signal.notes[0])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("unit", ["g", "m/s²"])
def test_read_text_ignores_nul_padding(unit, encoding):
    signal = parse_text("\n".join([f"a ({unit})", *format_rows("{a}"), "\0" * 4096]), encoding=encoding)
    assert (signal.units, signal.length) == ((unit,), 300)


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 0.5"])
def test_read_text_keeps_heading_above_invalid_cell(cell):
    assert parse_text("\n".join(["vibration", cell, *format_rows("{a}")])).channels == ("vibration",)


def test_read_text_keeps_samples_beside_oscilloscope_settings():
    left = ["Record Length,300", "Sample Interval,1e-3", ",", "Source,CH1", *[","] * 296]
    signal = parse_text(
        "\n".join(f"{notes},,{row}" for notes, row in zip(left, format_rows("{t},{a}"), strict=True))
    )
    assert (signal.sample_rate, signal.find_segments()) == (1000, [(0, 300)])
    np.testing.assert_array_equal(signal.read(0, 300), SAMPLES.T[:1].astype(np.float32))


def test_read_text_reports_line_numbers_of_invalid_rows():
    lines = format_rows("{a},{b}")
    signal = parse_text(
        "\n".join(["a,b", *lines[:100], "paused", *lines[100:200], "1.5,2.53.5,4.5", *lines[201:]])
    )
    assert signal.find_segments() == [(0, 100), (100, 200), (201, 300)]
    assert "Line 102" in signal.notes[0]
    assert "on line 203" in signal.notes[2]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-16", "\r"), ("cp1252", "\n")])
def test_read_text_decodes_label_in_late_block(encoding, newline):
    samples = np.random.default_rng(4).normal(size=200_000).round(3)
    lines = [
        f"{i / 48000:.8f},{v},{'ok' if i < 190_000 else 'défaut'}" for i, v in enumerate(samples.tolist())
    ]
    lines[150_000] = f"{150_000 / 48000},ERR,ok"
    signal = parse_text(newline.join(["time,a,label", *lines]), encoding=encoding)
    assert (signal.sample_rate, signal.labels[1]) == (48000, (190_000, 200_000, "défaut"))
    assert any("on line 150002" in note for note in signal.notes)
    samples[150_000] = np.nan
    np.testing.assert_array_equal(signal.read(0, 200_000)[0], samples.astype(np.float32))
