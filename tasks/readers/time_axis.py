"""Derives the sampling rate, gaps and restarts from a time or counter column."""

from dataclasses import replace
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from tasks.errors import FedslimError
from tasks.readers.fields import get_rate_error, round_rate
from tasks.readers.roles import CLOCK, COUNTER, TIME, get_seconds_per_unit
from tasks.readers.survey import interpolate_missing, is_integral, is_rising
from tasks.readers.table import Column
from tasks.readers.timestamps import SECONDS_PER_DAY


class Timing(NamedTuple):
    """A time column's rate in Hz, and the rows that follow its gaps and restarts."""

    rate: float | None
    rejection_reason: str  # why `rate` is None
    breaks: list[int]
    resolves_gaps: bool  # whether it is fine enough to show a single lost row


def join_clock(columns: list[Column], first: int) -> list[Column]:
    """Merges a clock of several columns from index `first` on, such as hour, minute and second, into one."""
    scales = list(takewhile(bool, map(get_seconds_per_unit, columns[first:-1])))
    initials = "".join(column.name[:1].lower() for column in columns[first : first + 3])
    if len(columns) > first + 3 and initials in ("", "hms") and len(scales) < 3:
        max_fraction = columns[first + 3].head.max(initial=0)
        are_integers = (is_integral(column.head) for column in columns[first : first + 4])
        has_fraction = len(columns) > first + 4 and all(are_integers)
        scales = [3600, 60, 1, 1e-3 if max_fraction < 1e3 else 1e-6 if max_fraction <= 1e6 else 1e-9][
            : 3 + has_fraction
        ]
    if len(parts := list(zip(columns[first:], scales, strict=False))) < 2:
        return columns
    for (major, major_scale), (minor, minor_scale) in pairwise(parts):
        is_valid = major.length == minor.length and is_integral(major.head) and minor.head.min(initial=0) >= 0
        if not is_valid or minor.head.max(initial=0) * minor_scale > 1.001 * major_scale:
            return columns

    def fetch(start: int, stop: int) -> np.ndarray:
        return np.sum([part.read(start, stop) * np.float64(scale) for part, scale in parts], axis=0)

    clock = replace(columns[first], name="time (s)", fetch=fetch, role=CLOCK if scales[0] == 3600 else TIME)
    if not is_rising(clock.head) or np.mean(np.diff(clock.head) > 0) < 0.02:
        return columns
    # Unnamed numbers before a clock are its date.
    return [*(c for c in columns[:first] if c.name or c.texts), clock, *columns[first + len(parts) :]]


def read_timing(column: Column) -> Timing:
    """Measures the timing of a time, clock or counter column. Raises if it is descending."""
    subject = f"'{column.name}'" if column.name else "its time column"
    if is_rising(-column.head) and np.sum(np.diff(column.head) < 0) > 3:
        raise FedslimError(f"{subject} runs backwards. Sort the rows with the oldest first.")
    breaks, elapsed, error, step_count, uneven_count, repeat_count = list[int](), 0.0, 0.0, 0, 0, 0
    for start, stop in pairwise(np.linspace(0, column.length - 1, 2 + column.length // 65_536, dtype=int)):
        steps = np.diff(filled := interpolate_missing(stamps := column.read(start, stop + 1)))
        if column.role in (COUNTER, CLOCK):
            (_unwrap_counter if column.role == COUNTER else _unwrap_clock)(filled, steps)
        # Judged block by block, because time written to so many significant digits coarsens as it grows.
        low, high = _estimate_step_range(steps)
        epsilon = 2 * float(np.spacing(np.abs(filled[[0, -1]]).max().astype(np.result_type(stamps, 1.0))))
        gap_rows = np.flatnonzero((steps < 0) | (steps > 1.5 * high + 3 * (high - low) + epsilon))
        if filled is not stamps:  # Blank stamps at either end measure no time.
            step_count -= int(np.sum((steps == 0) & ~np.isfinite(stamps[1:] + stamps[:-1])))
        breaks += (start + 1 + gap_rows).tolist()
        steps, repeats = np.delete(steps, gap_rows) if len(gap_rows) else steps, np.count_nonzero(steps == 0)
        elapsed, step_count, repeat_count = (
            elapsed + float(steps.sum()),
            step_count + len(steps),
            repeat_count + int(repeats),
        )
        error = max(error, (high if repeats > 0.02 * len(steps) else high - low) + epsilon)
        # Stretches that run more than 5% faster or slower than the others are uneven.
        if size := len(steps) // 16:
            spans = np.sort(steps[: 16 * size].reshape(16, size).sum(axis=1))
            uneven_count += size * int(np.sum(np.abs(spans - spans[8]) > 0.05 * spans[8] + error))
    unit, error = get_seconds_per_unit(column), error * (len(breaks) + 1) / elapsed if elapsed > 0 else 1
    if not unit and (is_integral(column.head) or column.unit or column.name.endswith((")", "]"))):
        reason = "has no known unit"
    elif error >= 0.02 or uneven_count > 0.1 * step_count:
        reason = "is too coarse or uneven"
    else:
        rate = round_rate(step_count / (elapsed * (unit or 1)), error)
        reason = get_rate_error(rate, bool(unit) or 5e8 < column.head[0] < 4e9)  # Unix time is in seconds.
    return Timing(None if reason else rate, f"{subject} {reason}", breaks, repeat_count <= 0.02 * step_count)


def _unwrap_counter(counts: np.ndarray, steps: np.ndarray) -> None:
    """Corrects `steps` in place where a counter wraps, within 8 bits or at the end of 16 or 32."""
    if len(rows := np.flatnonzero(steps < 0)):
        median_step, count_range = np.median(steps), np.ptp(counts)
        is_short_wrap = (steps[rows] == -count_range) & (count_range < 2**8)
        steps[rows[is_short_wrap | np.isin(median_step - steps[rows], (2**8, 2**16, 2**32))]] = median_step


def _unwrap_clock(seconds: np.ndarray, steps: np.ndarray) -> None:
    """Corrects `steps` in place at midnight, and where daylight saving moves a local clock by an hour."""
    rows = np.flatnonzero(np.abs(steps) > 3000)
    rows = rows[seconds[rows + 1] % 3600 < 1]  # Both happen on the hour.
    for shift in (-SECONDS_PER_DAY, -3600, 3600, 3600 - SECONDS_PER_DAY, SECONDS_PER_DAY - 3600):
        steps[rows[np.abs(steps[rows] - shift) <= 1]] -= shift


def _estimate_step_range(steps: np.ndarray) -> tuple[float, float]:
    """Returns the range of steps that rounding or jitter explains. Longer ones are gaps, however frequent."""
    positive = np.sort(steps[-2048:] if (steps[-2048:] > 0).all() else steps[steps > 0])
    if not len(positive):
        return 0.0, 0.0
    regular = positive[positive < 2.5 * (median := positive[(len(positive) - 1) // 2])]
    low, high = regular[(len(regular) - 1) // 50], regular[(len(regular) - 1) * 49 // 50]
    # Rounding makes steps differ by one in the last digit. Other doubled steps are dropped samples.
    is_doubled = abs(high / median - 2) < 0.01 and abs(low / median - 1) < 0.01
    return low, median if is_doubled and abs(np.log10(median) - round(np.log10(median))) > 0.01 else high
