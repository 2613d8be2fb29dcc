"""Statistics over whole columns: missing samples, flat runs, offsets and level changes."""

import numpy as np

from tasks.errors import FedslimError
from tasks.readers.table import Column, iterate_block_spans

MIN_FLAT_RUN_LENGTH = 128  # this many equal samples in a row are a dropout or a dead sensor
_MAX_GAP_COUNT, _MAX_VALUE = 2_000_000, np.finfo(np.float32).max


def is_integral(values: np.ndarray) -> bool:
    """Returns whether all `values` are integers."""
    return bool((values == np.round(values)).all())


def is_rising(values: np.ndarray) -> bool:
    """Returns whether `values` ascend, apart from a few restarts or wraps."""
    rises, falls = np.count_nonzero(values[1:] > values[:-1]), np.count_nonzero(values[1:] < values[:-1])
    return bool(rises and falls <= 0.05 * rises + (rises > 4))


def estimate_finite_count(column: Column) -> int:
    """Returns a column's length if its first block is mostly finite, and otherwise the exact count."""
    masks = map(np.isfinite, column.iterate_blocks())
    if (first_mask := next(masks)).mean() > 0.5:
        return column.length
    return int(first_mask.sum() + sum(map(np.count_nonzero, masks)))


def interpolate_missing(values: np.ndarray) -> np.ndarray:
    """Returns `values` in float64, with non-finite ones interpolated linearly, or zeros if none is finite."""
    if (is_finite := np.isfinite(values)).all() or not is_finite.any():
        return values.astype(np.float64, copy=False) if is_finite.any() else np.zeros(len(values))
    return np.interp(np.arange(len(values)), np.flatnonzero(is_finite), values[is_finite])


def find_missing_and_flat_spans(columns: list[Column]) -> list[dict[Column, np.ndarray]]:
    """Returns the non-finite spans and the flat spans by column, as (n, 2) arrays of [start, stop)."""
    missing, flat = ({column: list[np.ndarray]() for column in columns} for _ in range(2))
    for start, stop in iterate_block_spans(columns[0].length, max(len(columns), 8)):
        start = max(start - MIN_FLAT_RUN_LENGTH, 0)  # Blocks overlap, so that no flat run is split.
        for column, samples in ((c, np.ascontiguousarray(c.read(start, stop))) for c in columns):
            if not -_MAX_VALUE <= samples.min() <= samples.max() <= _MAX_VALUE:  # also true for NaN
                missing[column].append(start + find_runs(~(np.abs(samples) <= _MAX_VALUE)))
                if sum(map(len, missing[column])) > _MAX_GAP_COUNT:
                    raise FedslimError(f"it has over {_MAX_GAP_COUNT:,} runs of blank or non-finite samples.")
            # A flat run covers at least eight consecutive samples of this subsample.
            is_equal = (subsample := samples[:: MIN_FLAT_RUN_LENGTH // 8])[1:] == subsample[:-1]
            if len(is_equal) > 6 and (is_equal[:-6] & is_equal[2:-4] & is_equal[4:-2] & is_equal[6:]).any():
                repeats = find_runs(samples[1:] == samples[:-1]) + np.array([0, 1])
                flat[column].append(start + repeats[repeats[:, 1] - repeats[:, 0] >= MIN_FLAT_RUN_LENGTH])
    return [{column: _merge_spans(spans[column]) for column in columns} for spans in (missing, flat)]


def find_runs(mask: np.ndarray) -> np.ndarray:
    """Returns the [start, stop) indices of each run of True in `mask`, with shape (run_count, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _merge_spans(blocks: list[np.ndarray]) -> np.ndarray:
    if not blocks:
        return np.empty((0, 2), np.int64)
    starts, stops = np.sort(np.concatenate(blocks), axis=0).T
    overlaps = np.flatnonzero(starts[1:] <= stops[:-1])
    return np.column_stack([np.delete(starts, overlaps + 1), np.delete(stops, overlaps)])


def find_large_offset(column: Column) -> np.float64:
    """Returns a column's offset if float32 would keep under four digits of the signal on it, or else zero."""
    probe = column.read(max(column.length // 2 - 1024, 0), column.length // 2 + 1024).astype(np.float64)
    if 4 * min(np.count_nonzero(probe < 0), np.count_nonzero(probe > 0)) > len(probe):
        return np.float64(0)
    values = np.sort(probe[np.abs(probe) <= _MAX_VALUE])
    low, middle, high = values[(len(values) - 1) * np.array([1, 5, 9]) // 10] if len(values) else (0, 0, 0)
    return np.float64(middle if 0 < (high - low) * 1000 < abs(middle) else 0)


def estimate_median(column: Column, start: int, stop: int) -> float:
    """Returns the median of rows [start, stop), estimated from the middle 4,096."""
    middle = (start + stop) // 2
    values = column.read(max(middle - 2048, start), min(middle + 2048, stop))
    return float(np.median(interpolate_missing(values)))


def find_change_rows(column: Column) -> list[int]:
    """Returns the rows whose value differs from the one before."""
    rows = []
    for start, stop in iterate_block_spans(column.length):
        values = np.nan_to_num(column.read(start, stop + 1), nan=-0.5)
        rows += (start + 1 + np.flatnonzero(values[1:] != values[:-1])).tolist()
    return rows


def find_level_changes(column: Column, is_speed: bool) -> tuple[float, list[int]]:
    """Returns a column's median, and the rows at which a setting changes, or a measurement moves by 5%."""
    size, rows = min(64, column.length), []
    spans = iterate_block_spans(column.length // size * size)
    blocks = (interpolate_missing(column.read(*span)) for span in spans)
    low, middle, high = np.hstack([np.quantile(v.reshape(-1, size), [0.25, 0.5, 0.75], 1) for v in blocks])
    previous, threshold = middle[0], max(0.05 * np.abs(middle).max(), 4 * np.median(high - low))
    for index, level in enumerate(middle.tolist()):
        if abs(level - previous) > threshold:
            window = interpolate_missing(column.read((index - 1) * size, (index + 1) * size))
            rows.append((index - 1) * size + int(np.sum(np.abs(window - previous) < np.abs(window - level))))
            previous = level
    rows = rows if is_speed or np.mean(high > low) > 0.1 else find_change_rows(column)
    # Levels that alternate every few hundred rows are pulses, not operating states.
    steps = np.diff(middle[np.array(rows, int) // size - 1])
    is_pulsing = len(rows) > 8 and np.median(np.diff(rows)) < 2048 and steps.min() < 0 < steps.max()
    return float(np.median(middle)), [] if is_pulsing else rows
