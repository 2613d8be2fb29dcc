"""Parses a manifest's `time` column. The entire column decides between day-first and month-first dates."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta

from tasks.errors import FedslimError
from tasks.readers.dates import FIELD_ORDERS, convert_to_24_hour, parse_date_fields
from tasks.readers.timestamps import parse_zone

_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_DATE_FIELD = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"{_DATE_FIELD}[-/._ ,年]+{_DATE_FIELD}[-/._ ,月]+(\d{{1,4}})[.日]?(?:[ ,t_-]+(?:at )?(.+))?"
)
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:[ t_-]?(\d\d[:._-]?\d\d.*))?")
_TIME = re.compile(
    r"(?P<hour>\d{1,2})(?P<separator>[:._-]?)(?P<minute>\d\d)"
    r"(?:(?P=separator)(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?)? ?(?P<zone>(?:z|utc|gmt)?(?:[-+]\d{1,2}(?::?[0-5]\d)?)?)"
)
# `fromisoformat` would take the minutes of 14-05 for an offset, and those of 14.05 for a fraction.
_ISO_PREFIX = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d(:|$)")
_UNIX_TIME = re.compile(r"1\d{9}(\.\d+)?|1\d{12}")  # seconds or milliseconds, from 2001 to 2033
_SPREADSHEET_SERIAL = re.compile(r"[45]\d{4}([.,]\d+)?")  # days, from 2009 to 2064
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_ADVICE = "Write it as in 2026-03-31 14:05:00 or 2026-03-31T14:05:00+02:00."


def parse_time_column(cells: Mapping[int, str]) -> dict[int, datetime]:
    """Parse the cells, which are keyed by line number. A time with an offset, `Z` or `UTC` is aware.

    Raise FedslimError with the line and the value if a cell is invalid, or the column leaves it ambiguous.
    """
    candidates = {line: _parse_candidates(cell) for line, cell in cells.items()}
    field_orders, deciding_line = list(FIELD_ORDERS), 0
    for line, times in candidates.items():
        if not times:
            raise FedslimError(f"line {line}: the time '{cells[line]}' is no date and time. {_ADVICE}")
        remaining_orders = [order for order in field_orders if order in times]
        if not remaining_orders:
            raise FedslimError(
                f"line {line}: the time '{cells[line]}' has its day and month in another order than "
                f"'{cells[deciding_line]}' on line {deciding_line}. {_ADVICE}"
            )
        if remaining_orders != field_orders:
            field_orders, deciding_line = remaining_orders, line
    for line, times in candidates.items():
        if len(dates := sorted({times[order].date().isoformat() for order in field_orders})) > 1:
            raise FedslimError(
                f"line {line}: the time '{cells[line]}' could be on {' or '.join(dates)}, and no other row "
                f"settles that. {_ADVICE}"
            )
    return {line: times[field_orders[0]] for line, times in candidates.items()}


def _parse_candidates(cell: str) -> dict[str, datetime]:
    """Return the cell's value under each order of day, month and year in which it is valid."""
    text = " ".join(unicodedata.normalize("NFKC", cell).replace("\u2212", "-").split()).lstrip("'")
    if instant := _parse_machine_format(text):
        return dict.fromkeys(FIELD_ORDERS, instant)
    text = _WEEKDAY.sub("", text.lower())
    match = _COMPACT_DATE.fullmatch(text) or _DATE.fullmatch(text)
    if match is None or (time_of_day := _parse_time_of_day(match[4] or "00:00")) is None:
        return {}
    fields = match.groups()[:3]
    times = {order: datetime.combine(day, time_of_day) for order, day in parse_date_fields(fields).items()}
    # A month's name or a leading four-digit year says nothing about the order in the other rows.
    if times and (len(fields[0]) == 4 or not all(map(str.isdigit, fields))):
        return dict.fromkeys(FIELD_ORDERS, next(iter(times.values())))
    return times


def _parse_machine_format(text: str) -> datetime | None:
    """Parse a Unix time, a spreadsheet's serial number or ISO 8601."""
    if _UNIX_TIME.fullmatch(text):
        return datetime.fromtimestamp(float(text) / (1000 if text.isdigit() and len(text) == 13 else 1), UTC)
    if _SPREADSHEET_SERIAL.fullmatch(text):
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(float(text.replace(",", ".")) * 86400))
    with suppress(ValueError):
        return datetime.fromisoformat(text) if _ISO_PREFIX.match(text) else None
    return None


def _parse_time_of_day(text: str) -> time | None:
    match = _TIME.fullmatch(text)
    if match is None or (match["meridiem"] and not 1 <= int(match["hour"]) <= 12):
        return None
    hour, zone = convert_to_24_hour(int(match["hour"]), match["meridiem"]), parse_zone(match["zone"].upper())
    microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
    with suppress(ValueError):
        if zone or not match["zone"]:
            return time(hour, int(match["minute"]), int(match["second"] or 0), microsecond, zone)
    return None
