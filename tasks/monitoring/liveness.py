"""Tells a logger that has gone silent from an archive, and a lost signal from a usual stop."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from statistics import median

from tasks.monitoring.ordering import MIN_LOGGER_INTERVAL
from tasks.monitoring.records import DeliveryLog, Record

HOUR, DAY = 3600, 86400
MIN_SILENCE, MISSED_SNAPSHOTS = HOUR / 2, 3
MIN_STOP = DAY
MAX_USUAL_PAUSE, PAUSE_MARGIN = 4 * DAY, 1.5  # a long weekend; anything longer is never learned as usual
ARCHIVE_AGE = 30 * DAY
RECENT_COUNT = 2000  # of snapshots and of pauses, from which timeouts are learned


def _list_gaps(series: Sequence[Record]) -> list[float]:
    """Returns the seconds between recent snapshots, without jumps of the clock and the gaps of a copy."""
    gaps = []
    for first, second in pairwise(series[-RECENT_COUNT:]):
        gap = second.timestamp - first.timestamp
        if (0 if second.time else MIN_LOGGER_INTERVAL) < gap <= 3 * ARCHIVE_AGE:
            gaps.append(gap)
    return gaps


def compute_silence_timeout(series: Sequence[Record], pauses: Sequence[float]) -> float:
    """Returns the seconds without a new snapshot after which the logger counts as silent.

    A pause that has occurred twice, such as a night or the wait for a daily upload, is usual.
    """
    gaps = _list_gaps(series)
    repeated_pause = max(sorted([0, 0, *lengths])[-2] for lengths in (gaps, pauses))
    return max(
        MIN_SILENCE,
        MISSED_SNAPSHOTS * median(gaps or [0]),
        min(PAUSE_MARGIN * repeated_pause, MAX_USUAL_PAUSE),
    )


def _compute_lag(record: Record, now: float) -> float:
    """Returns a snapshot's age in seconds. A time with no zone may be in UTC or in this computer's zone."""
    lags = [now - record.timestamp]
    with suppress(OverflowError, OSError, ValueError):  # a year that the platform can't convert
        lags += [now - record.time.timestamp()] if record.time else []
    return min(lags, key=abs)


def _log_arrival(log: DeliveryLog, series: Sequence[Record], newest: Record, now: float) -> None:
    lag, timeout = _compute_lag(newest, now), compute_silence_timeout(series, log.pauses)
    has_steady_lag = False
    if log.last_arrival is None:
        log.is_live = abs(lag) <= timeout and bool(_list_gaps(series))
    else:
        # A clock that is set wrongly still runs, while an archive that is read in parts jumps ahead.
        elapsed, drift = now - log.last_arrival, abs(lag - log.last_lag)
        has_steady_lag = elapsed > 60 and drift <= timeout
        log.is_live |= abs(lag) < ARCHIVE_AGE or (has_steady_lag and drift < elapsed / 2)
        if log.last_poll > log.last_arrival:
            log.pauses = [*log.pauses, log.last_poll - log.last_arrival][-RECENT_COUNT:]
    ages = [age for age in (now - newest.modified, lag) if age >= 0]
    age = min(ages) if len(ages) == 2 and min(ages) < ARCHIVE_AGE and not has_steady_lag else 0
    log.last_arrival, log.last_lag, log.last_delivery = now, lag, now - age


def update_silence(
    log: DeliveryLog, series: Sequence[Record], newest: Record | None, now: float, timeout: float | None
) -> float | None:
    """Logs one run, which found `newest` or nothing. Returns the seconds of silence, if they are too many.

    A `timeout` in seconds replaces the learned one, and says that the source is no archive.
    """
    previous_arrival = now if log.last_arrival is None else log.last_arrival
    if newest:
        _log_arrival(log, series, newest, now)
    log.last_poll = now
    if timeout is None and not log.is_live:
        return None
    timeout = timeout or compute_silence_timeout(series, log.pauses)
    # New files that follow closely on the last ones are a backlog that is still arriving.
    is_catching_up = newest is not None and now - previous_arrival <= timeout
    silence = now - log.last_delivery
    return silence if silence > timeout and not is_catching_up else None


def find_lost_signal(
    timestamps: Sequence[float], is_stopped: Sequence[bool], timeout: float | None
) -> float | None:
    """Returns the seconds for which the last snapshots have held no vibration, if they are too many.

    Without a `timeout`, a stop may last a day, or somewhat longer than any earlier one.
    """
    if not (is_stopped and is_stopped[-1]):
        return None
    durations, start = [], 0
    for is_stop, run in groupby(is_stopped):
        end = start + len(list(run))
        if is_stop:
            steps = (b - a for a, b in pairwise(timestamps[start:end]))
            durations.append(sum(step for step in steps if 0 < step < ARCHIVE_AGE))
        start = end
    learned_timeout = min(PAUSE_MARGIN * max(durations[:-1], default=0), MAX_USUAL_PAUSE)
    return durations[-1] if durations[-1] >= (timeout or max(MIN_STOP, learned_timeout)) else None
