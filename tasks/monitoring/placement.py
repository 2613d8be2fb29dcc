"""Gives new records their positions in the series, and starts a new period where the user restarts it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from itertools import pairwise, takewhile
from pathlib import Path

from tasks.errors import FedslimError, format_truncated_list
from tasks.monitoring.ordering import find_position, sort_batch
from tasks.monitoring.records import Record
from tasks.monitoring.store import Store

WRITING_SECONDS = 600  # for so long after its last change, a short file may still be growing


def place_records(
    store: Store, records: Iterable[Record], now: float
) -> tuple[list[Record], list[Record], Record | None]:
    """Returns the whole series, the records that are new in it, and one that may still be being written."""
    in_series = [record for record in records if record.is_in_series]
    series = sorted((r for r in in_series if r.position is not None), key=lambda record: record.position or 0)
    batch = [record for record in in_series if record.position is None]
    batch = sort_batch(batch, {record.name for record in series})
    unfinished = batch.pop() if batch and _is_being_written([*series[-8:], *batch[-9:]], now) else None
    for record in batch:
        position = find_position(series, record)
        if store.state.is_restart_pending and position == len(series):
            record.starts_period, store.state.is_restart_pending = True, False
        series.insert(position, record)
    for position, record in enumerate(series):
        if record.position != position:
            record.position = position
            store.save_record(record)
    return series, batch, unfinished


def _is_being_written(records: Sequence[Record], now: float) -> bool:
    """Returns whether the last file is fresh, and clearly shorter than each of the few before it."""
    *predecessors, last = records[-9:]
    shortest = min((record.seconds for record in predecessors), default=0)
    return last.seconds <= 0.9 * shortest and abs(now - last.modified) < WRITING_SECONDS


def require_one_logger(store: Store, source: Path, records: Iterable[Record]) -> None:
    """Refuses new snapshots from subfolders whose times interleave, as those of several machines do."""
    batch = [record for record in records if record.position is None and record.is_in_series]
    timed = sorted((r for r in batch if r.time and "/" in r.name), key=lambda record: record.timestamp)
    subfolders = [record.name.partition("/")[0] for record in timed]
    runs = Counter(second for first, second in pairwise(["", *subfolders]) if first != second)
    names = sorted(name for name, run_count in runs.items() if run_count >= 3)
    if len(names) > 1 and 2 * runs.total() > len(subfolders):
        store.delete_unplaced_records(batch)
        store.commit()
        raise FedslimError(
            f"{source}: monitor one machine at a time. The folders {format_truncated_list(names, 10)} "
            "have snapshots from the same hours. If they are one series, list its files in a manifest."
        )


def get_period_start(store: Store, series: Sequence[Record]) -> int:
    """Returns the position of the first record since the user last restarted the history."""
    if store.state.is_restart_pending:
        return len(series)
    return next((record.position or 0 for record in reversed(series) if record.starts_period), 0)


def restart_period(
    store: Store, series: Sequence[Record], available: Collection[Record], time: datetime
) -> None:
    """Judges the series afresh from `time` on, or from the first file after it that is still there."""

    def is_in_new_period(record: Record) -> bool:
        # A time with no zone is on the snapshot's own clock.
        own_time = record.time or datetime.fromtimestamp(record.modified).astimezone()
        if not (time.tzinfo and own_time.tzinfo):
            return record in available and own_time.replace(tzinfo=None) >= time.replace(tzinfo=None)
        return record in available and own_time >= time

    period = list(takewhile(is_in_new_period, reversed(series)))
    for record in period:
        record.assessment, record.health_index, record.starts_period = None, 0, record is period[-1]
        store.save_record(record)
    store.state.fault_sample, store.state.is_restart_pending = None, not period
