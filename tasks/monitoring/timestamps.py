"""Reads the time of a snapshot from its file's name."""

import calendar
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone
from typing import Literal

type DateOrder = Literal["day-first", "month-first"]

_YEAR = r"(?P<year>(?:19|20)\d\d)"
# A minus sign also separates a counter from the time, so a negative offset needs ISO 8601's `T` before it.
_CLOCK = (
    r"(?:(?:(?P<iso>T)|[-._/ ]{0,3})(?P<hour>\d\d)[-._:h/]?(?P<minute>\d\d)"
    r"(?:(?!-\d\d:\d\d)[-._:m]?(?P<second>\d\d)(?:\.?(?:\d{3}){1,2})?)?"
    r"(?:(?P<utc>Z|[-_ ]?UTC)(?![A-Za-z+])"
    r"|(?P<sign>(?(iso)[-+]|\+))(?P<offset_hours>0\d|1[0-4])[-:._]?(?P<offset_minutes>00|30|45))?)?(?!\d)"
)
_YEAR_FIRST = re.compile(rf"(?<!\d){_YEAR}(?P<gap>[-._/]?)(?P<month>\d\d)(?P=gap)(?P<day>\d\d){_CLOCK}")
_YEAR_LAST = re.compile(
    rf"(?<!\d)(?P<first>\d\d?)(?P<gap>[-._/])(?P<middle>\d\d?)(?P=gap){_YEAR}{_CLOCK}",
)
_MONTHS = {month.name[:3].lower(): month.value for month in calendar.Month}
_MONTH_NAME = re.compile(
    rf"(?<!\d)(?P<day>\d\d?)[-._ ]?(?P<month>(?i:{'|'.join(_MONTHS)}))[a-z]*[-._ ]?{_YEAR}{_CLOCK}"
)
_UNIX_TIME = re.compile(r"(?<!\d)(1\d{9}|2[01]\d{8})(?:\d{3}){0,3}(?!\d)")
_EPOCH = datetime(1970, 1, 1)


def infer_date_order(names: Iterable[str]) -> DateOrder | None:
    """Returns the order of day and month in names such as `31-03-2026`, if a day above 12 settles it."""
    orders: set[DateOrder] = set()
    for name in names:
        if (match := _YEAR_LAST.search(name)) and not _YEAR_FIRST.search(name):
            if int(match["first"]) > 12:
                orders.add("day-first")
            if int(match["middle"]) > 12:
                orders.add("month-first")
    return orders.pop() if len(orders) == 1 else None


def parse_time_in_name(name: str, date_order: DateOrder | None = None) -> datetime | None:
    """Reads a time such as `2026-03-31_14.05.00`, `20260331T1405+0200`, `31Mar2026` or a Unix time.

    A date such as `03-04-2026` is read only with a `date_order`.
    """
    for match in reversed(list(_YEAR_FIRST.finditer(name))):
        if time := _build_time(match, int(match["month"]), int(match["day"])):
            return time
    if named_month := _MONTH_NAME.search(name):
        return _build_time(named_month, _MONTHS[named_month["month"].lower()], int(named_month["day"]))
    if date_order and (year_last := _YEAR_LAST.search(name)):
        month, day = ("middle", "first") if date_order == "day-first" else ("first", "middle")
        return _build_time(year_last, int(year_last[month]), int(year_last[day]))
    seconds = _UNIX_TIME.search(name)
    return datetime.fromtimestamp(int(seconds[1]), UTC) if seconds else None


def _build_time(match: re.Match[str], month: int, day: int) -> datetime | None:
    """Returns None for digits that only look like a time, such as a counter."""
    zone = UTC if match["utc"] else None
    if match["sign"]:
        offset = timedelta(hours=int(match["offset_hours"]), minutes=int(match["offset_minutes"]))
        zone = timezone(offset if match["sign"] == "+" else -offset)
    hour, minute, second = (int(match[field] or 0) for field in ("hour", "minute", "second"))
    try:
        return datetime(int(match["year"]), month, day, hour, minute, second, tzinfo=zone)
    except ValueError:
        return None


def to_seconds(time: datetime) -> float:
    """Returns seconds since 1970. A time with no zone counts as UTC, whatever this computer's zone is."""
    return time.timestamp() if time.tzinfo else (time - _EPOCH).total_seconds()
