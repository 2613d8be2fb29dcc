"""Parses time zones, times of day, and the start time in a file's header."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tasks.readers.dates import convert_to_24_hour, parse_date_fields
from tasks.readers.names import normalize_words
from tasks.readers.table import Fields

SECONDS_PER_DAY = 86_400
# CST, IST and BST each name several zones, so they are recognised but give no offset.
_OFFSET_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2}
_OFFSET_HOURS |= {"EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11}
_OFFSET_HOURS |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_IANA_NAME = r"(?:Africa|America|Antarctica|Asia|Atlantic|Australia|Europe|Indian|Pacific|Etc|US)/[\w/+-]+"
ZONE_PATTERN = (
    r"(?:(?:UTC|GMT) ?[-+]\d\d?(?::?\d\d)?|[-+](?:0\d|1[0-4])(?::?(?:00|15|30|45))?"
    rf"|{'|'.join(_OFFSET_HOURS)}|CST|IST|BST|{_IANA_NAME})"
)
_ZONE = re.compile(rf"{ZONE_PATTERN}(?![\w:]|[.,]\d)")
_OFFSET = re.compile(r"(?:UTC|GMT)? ?([-+])(\d\d?):?(\d\d)?")
_CLOCK = re.compile(
    r"(?<![\d:+])(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?: ?(?i:([AP])M))?"
    rf"(?:\s?[(\[]?({_ZONE.pattern}))?"
)
DATE = re.compile(r"\d+([-./])[^\W_]+\1\d+|\d\d? [A-Za-z]{3,9},? \d{4}|[A-Za-z]{3,9} \d\d?, \d{4}")
_CELL_DATE = r"\d[\w./-]*(?: days?)?|\d\d? [^\W\d]+,? \d{4}|[^\W\d]+ \d\d?, \d{4}"
CLOCK_CELL = re.compile(
    rf"(?:(?:{_CELL_DATE})[ T_]+)?(\d\d?):(\d\d):(\d\d)(?:[.,:](\d+))?(?: ?([AP])M)?"
    rf"(?P<suffix> ?(?P<zone>{ZONE_PATTERN})(?:\[[\w/+-]+\]| [A-Z]{{3,4}})?)?"
)
_START_FIELD = re.compile(
    r"(wf |time coverage )?(start(ed)? ?)?(date)? ?(time|timestamp)?( (utc|gmt)( \d+)*)?"
)
ZONE_FIELD = re.compile(r"time ?zone|tz|utc ?offset")


@lru_cache(maxsize=64)
def parse_zone(text: str) -> tzinfo | None:
    """Returns the zone of `Z`, `+02:00`, `UTC-5`, `CEST` or `Europe/Berlin`; None if `text` names none."""
    if text in _OFFSET_HOURS:
        return timezone(timedelta(hours=_OFFSET_HOURS[text]))
    with suppress(ValueError, OSError, ZoneInfoNotFoundError):
        if match := _OFFSET.fullmatch(text):
            offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
            return timezone(-offset if match[1] == "-" else offset)
        if re.fullmatch(_IANA_NAME, text):
            return ZoneInfo(text)
    return None


def get_offset_seconds(zone_text: str) -> float:
    """Returns a fixed zone's offset from UTC, or 0 for any other text."""
    zone = parse_zone(zone_text)
    return zone.utcoffset(None).total_seconds() if isinstance(zone, timezone) else 0.0


def parse_time_of_day(cell: str) -> float | None:
    """Returns seconds since midnight, in UTC if the cell has an offset. The date is ignored."""
    if not (clock := CLOCK_CELL.fullmatch(cell)):
        return None
    hours = convert_to_24_hour(int(clock[1]), clock[5])
    seconds = hours * 3600 + int(clock[2]) * 60 + float(f"{clock[3]}.{clock[4] or 0}")
    return (seconds - get_offset_seconds(clock["zone"])) % SECONDS_PER_DAY if clock["zone"] else seconds


def find_zone_suffix(cell: str) -> tuple[str, float]:
    """Returns the text that follows the time in a cell, and its offset from UTC in seconds."""
    clock = CLOCK_CELL.fullmatch(cell)
    return (clock["suffix"], get_offset_seconds(clock["zone"])) if clock and clock["zone"] else ("", 0.0)


def find_zone_in_name(name: str) -> str:
    """Returns the zone in a heading such as `Time (UTC+2)` or `timestamp_utc`, or ""."""
    match = re.search(rf"[ _(\[]({_ZONE.pattern})", re.sub(r"(?i)utc|gmt", "UTC", name))
    return match[1] if match else ""


def _to_fixed_offset(instant: datetime) -> datetime:
    """Replaces a named zone by its offset: datetimes of one `ZoneInfo` compare by their wall clocks."""
    offset = instant.utcoffset()
    return instant if offset is None else instant.replace(tzinfo=timezone(offset), fold=0)


def convert_unix_time(microseconds: int, zone_text: str | None) -> datetime:
    """Returns the time in the named zone, or a naive time if `zone_text` is None."""
    instant = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)
    if zone_text is None:
        return instant.replace(tzinfo=None)
    return _to_fixed_offset(instant.astimezone(parse_zone(zone_text) or UTC))


def parse_start_time(fields: Fields) -> datetime | None:
    """Returns the time of the first sample, aware if a zone is stated. Later fields take precedence."""
    start_fields = [
        (name, text) for name, text in reversed(fields) if _START_FIELD.fullmatch(normalize_words(name))
    ]
    if not start_fields:
        return None
    # A complete time with its own zone outranks parts that may be in different zones.
    for name, text in start_fields:
        if (instant := _parse_datetime(text, find_zone_in_name(name))) and instant.tzinfo:
            return instant
    zones = [text.strip() for name, text in reversed(fields) if ZONE_FIELD.fullmatch(normalize_words(name))]
    zones = [match[0] for text in zones if (match := _ZONE.search(text))]
    zones += filter(None, (find_zone_in_name(name) for name, _ in start_fields))
    return _parse_datetime("\t".join(text for _, text in start_fields), next(iter(zones), ""))


def parse_epoch(text: str, elapsed_seconds: float) -> datetime | None:
    """Returns the time `elapsed_seconds` after a CF reference time, whose default zone is UTC."""
    text = re.sub(r" ([-+])(\d:\d\d)$", r" \g<1>0\2", text) if ":" in text else f"{text} 00:00"
    epoch = _parse_datetime(text, "UTC")
    return epoch and epoch + timedelta(seconds=elapsed_seconds)


def _parse_datetime(text: str, default_zone: str) -> datetime | None:
    date_match, clock = DATE.search(text), _CLOCK.search(text)
    # LabVIEW writes the start of 1904 for an unknown time.
    if not (date_match and clock and (day := _parse_date(date_match[0])) and day.year > 1904):
        return None
    hours = convert_to_24_hour(int(clock[1]), clock[4])
    seconds = float((clock[3] or "0").replace(",", "."))
    instant = datetime(day.year, day.month, day.day) + timedelta(
        0, seconds, minutes=int(clock[2]), hours=hours
    )
    is_range = not clock[3] and (clock[5] or "").startswith("-") and f"T{clock[0]}" not in text  # 10:00-11:00
    return _to_fixed_offset(instant.replace(tzinfo=parse_zone((not is_range and clock[5]) or default_zone)))


def _parse_date(text: str) -> date | None:
    """Returns None if `text` is no date, or if its day and month could be exchanged."""
    fields = re.findall(r"[^\W_]+", text.lower())
    dates = parse_date_fields(fields)
    if all(map(str.isdecimal, fields)):
        if 4 not in (len(fields[0]), len(fields[2])):
            return None
        if "." in text:  # Only the day-first order is written with points.
            dates.pop("mdy", None)
    return next(iter(dates.values())) if len(set(dates.values())) == 1 else None
