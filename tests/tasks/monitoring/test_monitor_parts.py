"""The monitor's health index, limits, times, order and velocity, without a model."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.monitoring.limits import INDICATORS, Limits
from tasks.monitoring.ordering import find_position, is_provably_later, sort_batch
from tasks.monitoring.records import Record
from tasks.monitoring.spectrum import Spectrum
from tasks.monitoring.states import HealthIndex
from tasks.monitoring.timestamps import infer_date_order, parse_time_in_name
from tasks.signal.units import parse_unit


def follow_index(deviations, can_clear=True, index=None):
    index, values = index or HealthIndex(), []
    for deviation in deviations:
        index.add_deviation(deviation, can_clear=can_clear)
        values.append(index.value)
    return values


def test_health_index_needs_two_snapshots_of_three():
    assert follow_index([9, 0.2, 0.3, 0.3, 0.1, 2, 3]) == [0, 0.2, 0.3, 0.3, 0.3, 0.3, 2]


def test_health_index_holds_peak_until_within_limits():
    assert follow_index([9, 9, *[1.2] * 20])[-1] == 9
    assert follow_index([4, 4, *[0.3] * 7])[-2:] == [4, 0.3]


@pytest.mark.parametrize("period", [3, 5, 11])
def test_health_index_holds_warning_for_intermittent_fault(period):
    values = follow_index(([5] + [0.1] * (period - 1)) * 6 + [0.1] * 2 * period)
    assert max(values[: 2 * period]) < 1 and set(values[2 * period : 6 * period]) == {1} and values[-1] == 0.1


def test_health_index_ignores_rare_outliers():
    assert max(follow_index(([5] + [0.1] * 11) * 6)) < 1


def test_health_index_rises_with_level_while_line_fades():
    index, values = HealthIndex(), []
    for line, level in [(3, 0)] * 2 + [(2, 2)] * 2:
        index.add_deviation(3, [{"outer": line, "level": level}.get(name) for name in INDICATORS])
        values.append(index.value)
    assert values == [0, 3, 3, round(2 ** (1 / 3) + 2 + 1, 3)]


def test_health_index_without_can_clear_only_rises():
    follow_index([2, 2], index=(index := HealthIndex()))
    assert follow_index([0] * 20 + [3, 3], can_clear=False, index=index)[-3:] == [2, 2, 3]


def test_health_index_keeps_reported_alarm():
    (index := HealthIndex()).add_deviation(0.1, reported_index=3)
    assert follow_index([0.1] * 6, index=index) == [3, 3, 3, 3, 0.1, 0.1]


def test_limits_follow_the_baselines_spread_and_only_rises_count():
    columns = sum(own.columns for own in INDICATORS.values())
    steady = np.zeros((200, 1, columns))
    varying = steady + np.random.default_rng(0).normal(0, 2, (200, 1, 1))
    louder = np.full((1, columns), 6.0)
    assert Limits.from_readings(steady).compute_evidence(louder)["level"] == 1.5
    assert Limits.from_readings(varying).compute_evidence(louder)["level"] == pytest.approx(
        6 / (4 * 2), rel=0.1
    )
    assert set(Limits.from_readings(steady).compute_evidence(-louder).values()) == {0}
    assert Limits.from_readings(steady).compute_evidence(louder, speed_ratio=10**0.1)[
        "level"
    ] == pytest.approx(0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("2004.02.12.10.32.39", "2004-02-12T10:32:39"),
        ("pump7_20260331T1405.wav", "2026-03-31T14:05:00"),
        ("20260331140509123.csv", "2026-03-31T14:05:09"),
        ("2026/03/31/14h05m09.csv", "2026-03-31T14:05:09"),
        ("2026-03-31.csv", "2026-03-31T00:00:00"),
        ("1774965900000.npy", "2026-03-31T14:05:00+00:00"),
        ("20260331T140509Z.wav", "2026-03-31T14:05:09+00:00"),
        ("2026-03-31T14-05-09+02-00.wav", "2026-03-31T14:05:09+02:00"),
        ("20260331T140509-0500.wav", "2026-03-31T14:05:09-05:00"),
        ("2026-03-31T14:05-05:00.wav", "2026-03-31T14:05:00-05:00"),
        ("20260331_140509-0100.wav", "2026-03-31T14:05:09"),
        ("31Mar2026 14.05.wav", "2026-03-31T14:05:00"),
        ("20260331_0075.csv", None),
        ("03-04-2026.csv", None),
        ("acc_00016.csv", None),
    ],
)
def test_parse_time_in_name(name, expected):
    time = parse_time_in_name(name)
    assert (time and time.isoformat()) == expected


@given(
    st.datetimes(datetime(1970, 1, 2), datetime(2099, 1, 1)),
    st.sampled_from([None, 0, 120, -300, 345]),
    st.sampled_from(["%Y%m%dT%H%M%S%z", "%Y-%m-%dT%H:%M:%S%:z", "%d-%m-%YT%H.%M.%S%z", "%d%b%YT%H%M%S%z"]),
)
def test_parse_time_in_name_inverts_strftime(time, offset_minutes, time_format):
    zone = None if offset_minutes is None else timezone(timedelta(minutes=offset_minutes))
    time = time.replace(microsecond=0, tzinfo=zone, fold=0)
    assert parse_time_in_name(f"pump_{time:{time_format}}.wav", "day-first").isoformat() == time.isoformat()


def test_infer_date_order_needs_day_above_12():
    assert infer_date_order(["01-04-2026", "31-03-2026"]) == "day-first"
    assert infer_date_order(["04.01.2026", "3.31.2026"]) == "month-first"
    assert infer_date_order(["01-04-2026"]) is infer_date_order(["13-01-2026", "01-13-2026"]) is None


def build_records(names, write_interval=0.001, batch=1):
    """Returns records of files that were written in the order of `names`."""
    write_times = 1.8e9 + write_interval * np.arange(len(names))
    return [
        Record(0, name, name, "", "", 0, 0, written, written, parse_time_in_name(name), batch)
        for name, written in zip(names, write_times, strict=True)
    ]


@pytest.mark.parametrize(
    ("written", "write_interval", "expected"),
    [
        ("a10 a9 a100", 0.001, "a9 a10 a100"),
        ("a10 a11 a8 a9", 0.001, "a8 a9 a10 a11"),  # copied in alphabetical order
        ("s3 s4 s0 s1 s2", 0.001, "s3 s4 s0 s1 s2"),  # a ring buffer
        ("s3 s0 s4 s2 s1", 0.001, "s0 s1 s2 s3 s4"),
        ("fe ab cd", 600, "fe ab cd"),
        ("a20260102 b c20260101", 0.001, "c20260101 a20260102 b"),
        ("20260101 20260102 20000101 20000102", 0.001, "20260101 20260102 20000101 20000102"),
        ("20260101 20360101 20260102", 0.001, "20260101 20360101 20260102"),
        ("20260103 20260104 20260101 20260102", 0.001, "20260101 20260102 20260103 20260104"),
        ("20261025T0240 20261025T0250 20261025T0205", 600, "20261025T0240 20261025T0250 20261025T0205"),
        ("20261025T0205+0100 20261025T0250+0200", 0.001, "20261025T0250+0200 20261025T0205+0100"),
    ],
)
def test_sort_batch(written, write_interval, expected):
    records = sort_batch(build_records(written.split(), write_interval), ())
    assert " ".join(record.name for record in records) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("20260104", 3), ("20260107", 5), ("20260102T1200", 5), ("20260102", 5), ("20000101", 5), ("7", 5)],
)
def test_find_position_inserts_only_into_gap(name, expected):
    series = build_records(["20260101", "20260102", "20260103", "20260105", "20260106"])
    assert find_position(series, *build_records([name])) == expected


def test_is_provably_later_needs_clock_and_arrival():
    [fault] = build_records(["20260105"], batch=2)
    candidates = [*build_records(["20260106", "20260104", "20360101"], batch=2), *build_records(["20260106"])]
    assert [is_provably_later(record, fault) for record in candidates] == [True, False, False, False]


@pytest.mark.parametrize(
    ("unit", "amplitude"),
    [("g", 9806.65 / 100 / np.pi), ("in/s²", 25.4 / 100 / np.pi), ("mm/s", 1), ("µm", 0.1 * np.pi)],
)
def test_compute_velocity_matches_tone_in_band(unit, amplitude):
    seconds = np.arange(8000) / 8000
    samples = 1 + sum(np.sin(2 * np.pi * hertz * seconds) for hertz in (4, 50, 1500))
    velocity = Spectrum.from_frames(samples[None, None], 8000).compute_velocity(0, parse_unit(unit), 1500)
    assert velocity == pytest.approx(amplitude / 2**0.5, rel=0.002)
    assert Spectrum.from_frames(samples[None, None], 1000).compute_velocity(0, parse_unit(unit), 1500) is None


@pytest.mark.parametrize("rpm", [240, 500, 600])
def test_compute_velocity_includes_shaft_line_of_slow_machine(rpm):
    samples = 5 * 2**0.5 * np.sin(2 * np.pi * rpm / 60 * np.arange(16000) / 4000)
    velocity = Spectrum.from_frames(samples[None, None], 4000).compute_velocity(0, parse_unit("mm/s"), rpm)
    assert velocity == pytest.approx(5, rel=0.002)
