"""Puts snapshots in order: by their own times and names where those can be right, and else by arrival."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from statistics import median

from tasks.monitoring.records import Record
from tasks.monitoring.timestamps import to_seconds

CLOCK_JUMP_SECONDS = 365 * 86400  # a larger step between two snapshots is a wrong clock, not a pause
MIN_LOGGER_INTERVAL = 10  # in seconds; files that were written closer together may be copies
INTERVAL_WINDOW = 50  # the most recent snapshots, which give the usual interval
_NUMBER = re.compile(r"\d+")


def get_name_key(name: str) -> tuple[str, str]:
    """Returns a sort key under which 9 precedes 10."""
    return _NUMBER.sub(lambda digits: digits[0].zfill(20), name), name


def sort_batch(records: Sequence[Record], earlier_names: Collection[str]) -> list[Record]:
    """Returns the records that one run found, in the order in which the logger most likely made them.

    The files' times of change count only where a copy in arbitrary order can't explain them.
    """
    stated_order = _sort_by_time_and_name(records)
    write_order = sorted(stated_order, key=lambda record: record.modified)
    write_gaps = [second.modified - first.modified for first, second in pairwise(write_order)]
    is_from_logger = sum(gap < MIN_LOGGER_INTERVAL for gap in write_gaps) <= len(write_gaps) // 10
    if not any(record.time for record in records):
        has_reused_name = any(record.name in earlier_names for record in records)
        is_plausible = is_from_logger or has_reused_name or _is_wrapped(stated_order, write_order)
        return write_order if is_plausible else stated_order
    ranks = {record: rank for rank, record in enumerate(stated_order)}
    backward_steps = sum(ranks[second] < ranks[first] for first, second in pairwise(write_order))
    if is_from_logger and 0 < backward_steps <= 1 + len(records) // 4:
        return write_order
    # A logger with a wrong clock may have stamped its files too, but can't have set their ctime.
    return (
        _sort_clock_epochs(stated_order, lambda record: record.modified)
        or _sort_clock_epochs(stated_order, lambda record: record.changed)
        or stated_order
    )


def _sort_by_time_and_name(records: Sequence[Record]) -> list[Record]:
    """A record with no time follows the one whose name precedes its own."""
    seconds, previous = dict[Record, float](), float("-inf")
    for record in sorted(records, key=lambda record: get_name_key(record.name)):
        previous = seconds[record] = to_seconds(record.time) if record.time else previous
    return sorted(seconds, key=seconds.__getitem__)


def _is_wrapped(name_order: list[Record], write_order: list[Record]) -> bool:
    """Returns whether the names ran to their end and began again, as in a ring buffer."""
    offset = name_order.index(write_order[0]) if name_order else 0
    return (
        2 <= offset <= len(name_order) - 2
        and write_order == name_order[offset:] + name_order[:offset]
        and write_order != sorted(write_order, key=lambda record: record.name)  # the order of a plain copy
    )


def _sort_clock_epochs(time_order: list[Record], get_arrival: Callable[[Record], float]) -> list[Record]:
    """Orders records by arrival if that differs from `time_order` only across jumps of the clock.

    Returns an empty list otherwise.
    """
    for first, second in pairwise(time_order):
        is_jump = second.timestamp - first.timestamp > CLOCK_JUMP_SECONDS
        if get_arrival(second) < get_arrival(first) and not is_jump:
            return []
    arrival_order = sorted(time_order, key=get_arrival)
    return arrival_order if arrival_order != time_order else []


def _get_ordinal(record: Record) -> tuple[str, float] | None:
    """Returns the kind and the value of a record's index in the logger's sequence: a time, or a counter."""
    if record.time:
        return "time", to_seconds(record.time)
    numbers = _NUMBER.findall(record.name)
    return (_NUMBER.sub("#", record.name), int(numbers[0])) if len(numbers) == 1 else None


def find_position(series: Sequence[Record], record: Record) -> int:
    """Returns the index at which a new record belongs: in the gap that it fills, or else at the end."""
    ordinal, values = _get_ordinal(record), list[float]()
    if ordinal is None:
        return len(series)
    kind, value = ordinal
    # Only the stretch since the clock or the counter last went backwards is searched.
    for predecessor in reversed(series):
        other = _get_ordinal(predecessor)
        if not other or other[0] != kind or (values and other[1] > values[-1]):
            break
        values.append(other[1])
        if other[1] <= value and (len(values) == 1 or len(values) >= INTERVAL_WINDOW):
            break
    values.reverse()
    index = bisect_right(values, value)
    if not 0 < index < len(values) or values[index - 1] == value:
        return len(series)
    gap, interval = values[index] - values[index - 1], median(b - a for a, b in pairwise(values))
    return len(series) - len(values) + index if 1.5 * interval < gap < CLOCK_JUMP_SECONDS else len(series)


def is_provably_later(record: Record, other: Record) -> bool:
    """Returns whether both the arrival and the logger's clock allow that `record` was made after `other`."""
    if record.batch < other.batch:
        return False
    return not (record.time and other.time) or 0 <= record.timestamp - other.timestamp < CLOCK_JUMP_SECONDS
