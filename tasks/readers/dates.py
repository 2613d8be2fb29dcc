"""Date and clock fields, as both file headers and manifests write them."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date

FIELD_ORDERS = ("dmy", "mdy", "ymd")
_MONTH_PREFIXES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CENTURY_PIVOT = 69  # as in POSIX, a two-digit year from this one on is in the 1900s


def parse_date_fields(fields: Sequence[str]) -> dict[str, date]:
    """Return the date under each of `FIELD_ORDERS` in which the three lower-case `fields` are valid.

    The month may be an English name. A two-digit year then comes last, as in a spreadsheet's 11-Mar-26.
    """
    dates = {}
    for order in FIELD_ORDERS:
        year, month, day = (fields[order.index(field)] for field in "ymd")
        if len(year) not in (2, 4) or len(day) > 2 or (order == "ymd" and len(year) == 2 and month.isalpha()):
            continue
        with suppress(ValueError, OverflowError):
            century = 0 if len(year) == 4 else 2000 if int(year) < _CENTURY_PIVOT else 1900
            month_number = int(month) if len(month) <= 2 else _MONTH_PREFIXES.index(month[:3]) + 1
            dates[order] = date(century + int(year), month_number, int(day))
    return dates


def convert_to_24_hour(hour: int, meridiem: str | None) -> int:
    """Return the hour from 0 to 23. `meridiem` is "a" or "p" in either case, or None for a 24-hour clock."""
    return hour % 12 + 12 * (meridiem.lower() == "p") if meridiem else hour
