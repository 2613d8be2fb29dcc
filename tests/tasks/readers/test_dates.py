"""The date and clock fields that readers and manifests share."""

from datetime import datetime

import pytest

from tasks.readers.dates import convert_to_24_hour, parse_date_fields


@pytest.mark.parametrize(
    ("text", "expected_dates"),
    [
        ("01 02 03", {"dmy": "2003-02-01", "mdy": "2003-01-02", "ymd": "2001-02-03"}),
        ("13 02 2026", {"dmy": "2026-02-13"}),
        ("2026 02 03", {"ymd": "2026-02-03"}),
        ("11 mar 26", {"dmy": "2026-03-11"}),
        ("march 11 99", {"mdy": "1999-03-11"}),
        ("30 feb 2026", {}),
        ("11 xyz 2026", {}),
        ("003 02 12", {}),
    ],
)
def test_parse_date_fields_returns_each_valid_order(text, expected_dates):
    assert {order: str(day) for order, day in parse_date_fields(text.split()).items()} == expected_dates


@pytest.mark.parametrize("meridiem", "aApP")
def test_convert_to_24_hour_matches_strptime(meridiem):
    for hour in range(1, 13):
        assert convert_to_24_hour(hour, meridiem) == datetime.strptime(f"{hour}{meridiem}m", "%I%p").hour
