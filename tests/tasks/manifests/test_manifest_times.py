"""A manifest's `time` column."""

import contextlib
import re
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.errors import FedslimError
from tasks.manifests.manifest import read_file_list
from tasks.manifests.manifest_times import parse_time_column


def read_times(directory, *cells):
    rows = [f'{index}.wav;"{cell}"' for index, cell in enumerate(cells)]
    (directory / "times.csv").write_text("\n".join(["path;time", *rows]), encoding="utf-8")
    return [entry.time and entry.time.isoformat() for entry in read_file_list(directory / "times.csv")]


@given(
    moment=st.datetimes(datetime(2002, 1, 1), datetime(2032, 1, 1)),
    date_format=st.sampled_from(
        ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d %B %Y", "%a, %b %d, %Y", "%d-%b-%y"]
    ),
    time_format=st.sampled_from(
        [" %H:%M:%S", "T%H:%M:%S", "_%H-%M-%S", " %H.%M.%S", "_%H%M%S", "\xa0%I:%M:%S\u202f%p"]
    ),
    zone=st.sampled_from(
        [("", ""), ("Z", "+00:00"), (" UTC", "+00:00"), ("+02:00", "+02:00"), (" -0530", "-05:30")]
    ),
)
def test_parse_time_column_reads_unambiguous_spellings(moment, date_format, time_format, zone):
    parsed_time = parse_time_column({2: moment.strftime(date_format + time_format) + zone[0]})[2]
    assert parsed_time.isoformat() == moment.isoformat(timespec="seconds") + zone[1]


@given(st.text("0123456789 -/.:+TZapmMr", max_size=26))
def test_parse_time_column_raises_only_fedslim_errors(cell):
    with contextlib.suppress(FedslimError):
        parse_time_column({2: cell})


@pytest.mark.parametrize(
    ("cells", "expected_times"),
    [
        (["01/02/2026 08:00", "", "13/02/2026 08:00"], ["2026-02-01T08:00:00", None, "2026-02-13T08:00:00"]),
        (["1/2/2026 12:05 AM", "1/13/2026 2:05 PM"], ["2026-01-02T00:05:00", "2026-01-13T14:05:00"]),
        (["03.03.2026", "2026/03/11 14:05:00,5"], ["2026-03-03T00:00:00", "2026-03-11T14:05:00.500000"]),
        (["46092,5868055556"], ["2026-03-11T14:05:00"]),
        (["1773237900", "2026-03-11 14-05"], ["2026-03-11T14:05:00+00:00", "2026-03-11T14:05:00"]),
    ],
)
def test_read_file_list_settles_date_order_by_column(tmp_path, cells, expected_times):
    assert read_times(tmp_path, *cells) == expected_times


@pytest.mark.parametrize(
    "cells",
    [
        ["2026-03-13", "01/02/2026 08:00"],
        ["13/02/2026", "02/14/2026"],
        ["2026-03-13", "25/03/26"],
        ["2026-03-13", "2026/13/01"],
        ["2026-03-13", "2026/03/11 14:05+25"],
        ["2026-03-13", "2026/03/11 13:05 PM"],
        ["2026-03-13", "2026-03-11 14:05 CST"],
    ],
)
def test_read_file_list_names_line_and_value_of_bad_time(tmp_path, cells):
    with pytest.raises(FedslimError, match=f"line 3: .*'{re.escape(cells[1])}'"):
        read_times(tmp_path, *cells)
