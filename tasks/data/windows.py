"""Draws windows from clips: standardised, with the scenario's noise, and with one row for each sensor."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tasks.data.task import UNLABELLED, Clip, DataSummary, Splits, Task
from tasks.errors import FedslimError
from tasks.randomness import create_rng
from tasks.signal.spans import Span, count_covered_samples
from tasks.signal.spectra import standardise_rows, standardise_with_level

NO_LABEL = -1
MAX_SAMPLES_PER_SITE = 250_000_000  # 1 GB of float32 windows
# With fewer raw samples than this many windows, a class's statistics would expose a window.
MIN_DISTINCT_WINDOWS = 2


class WindowArrays(NamedTuple):
    """Standardised windows, with each one's class index or `NO_LABEL`."""

    samples: NDArray[np.float32]  # (window_count, sensor_count, window); an absent sensor is all zeros
    labels: NDArray[np.int64]  # (window_count,)
    levels: NDArray[np.float32]  # (window_count, sensor_count), in dB, before standardisation


def split_validation(splits: Splits) -> Splits:
    """Move the end of each training clip to the validation clips."""
    training, validation = [], list(splits.validation)
    for clip in splits.training:
        training_span, validation_span = clip.span.split_validation(splits.window)
        training.append(replace(clip, span=training_span))
        if len(validation_span):
            window_count = max(clip.window_count // 4, 1)
            validation.append(replace(clip, span=validation_span, window_count=window_count))
    return replace(splits, training=training, validation=validation)


def count_distinct_windows(clip: Clip, window: int, seed: int) -> float:
    """Return the number of distinct raw samples in the clip's windows, divided by `window`."""
    rng_key = _build_rng_key(clip, window, seed)
    return _count_distinct_samples(clip.span, window, clip.window_count, rng_key) / window


def summarise_splits(site: str, splits: Splits, seed: int) -> DataSummary:
    """Build the summary that `site` sends in the handshake."""
    window_counts, distinct_counts = Counter[str](), defaultdict[str, float](float)
    for clip in splits.training:
        window_counts[clip.label] += clip.window_count
        distinct_counts[clip.label] += count_distinct_windows(clip, splits.window, seed)
    clips = (*splits.training, *splits.test)
    return DataSummary(
        site=site,
        windows={clip.label: window_counts[clip.label] for clip in clips},
        distinct_windows=distinct_counts,
        sensors=tuple(dict.fromkeys(sensor for clip in clips for sensor in clip.columns)),
        sample_rate=splits.sample_rate,
        window=splits.window,
        named_freely=splits.named_freely,
        longest_window=splits.longest_window,
        has_speeds=splits.has_speeds,
        digest=splits.digest,
        fingerprints=splits.residual_hashes,
        recording_ids=splits.recording_ids,
        has_test=bool(splits.test),
        notes=splits.notes,
    )


def draw_windows(clips: Sequence[Clip], task: Task, seed: int, snr_db: float | None) -> WindowArrays:
    """Draw every clip's windows, except flat ones. `snr_db` adds white noise on top of a clip's."""
    total_count = sum(clip.window_count for clip in clips)
    if total_count * len(task.sensors) * task.window > MAX_SAMPLES_PER_SITE:
        raise FedslimError(
            f"{total_count} windows of {task.window} samples from {len(task.sensors)} sensors exceed the "
            f"limit of {MAX_SAMPLES_PER_SITE:,} values at one site. Lower `max-windows` or `window`."
        )
    samples = np.zeros((total_count, len(task.sensors), task.window), np.float32)
    labels, levels = np.empty(total_count, np.int64), np.zeros(samples.shape[:2], np.float32)
    row_count = 0
    for clip in clips:
        rng = create_rng(*_build_rng_key(clip, task.window, seed))
        starts = clip.span.sample_window_starts(task.window, clip.window_count, rng)
        windows, window_levels = standardise_with_level(_read_windows(clip, starts, task.window))
        if not (has_signal := windows.any((1, 2))).all():
            windows, window_levels = windows[has_signal], window_levels[has_signal]
        if not len(windows):
            raise FedslimError(f"{clip.name} is flat: its samples never change.")
        if noise_power := sum(10 ** (-snr / 10) for snr in (clip.snr_db, snr_db) if snr is not None):
            noise = rng.standard_normal(windows.shape, np.float32) * np.float32(noise_power**0.5)
            windows = standardise_rows(windows + noise * windows.any(-1, keepdims=True))
        rows = slice(row_count, row_count + len(windows))
        sensor_indices = [task.sensors.index(sensor) for sensor in clip.columns]
        samples[rows, sensor_indices], levels[rows, sensor_indices] = windows, window_levels
        labels[rows] = NO_LABEL if clip.label == UNLABELLED else task.classes.index(clip.label)
        row_count = rows.stop
    return WindowArrays(samples[:row_count], labels[:row_count], levels[:row_count])


def _build_rng_key(clip: Clip, window: int, seed: int) -> tuple[object, ...]:
    """Return the key of the generator that positions the clip's windows. The clip must hold a window."""
    if not clip.span.count_windows(window):
        raise FedslimError(
            f"{clip.name} is too short: a span of {len(clip.span)} samples holds no window of "
            f"{window}. Use a smaller `window`, fewer sites or a longer recording."
        )
    return seed, "windows", Path(clip.name).name, clip.label, clip.condition, clip.span


@lru_cache(maxsize=1 << 14)
def _count_distinct_samples(span: Span, window: int, window_count: int, rng_key: tuple[object, ...]) -> int:
    starts = span.sample_window_starts(window, window_count, create_rng(*rng_key))
    return count_covered_samples(starts, window)


def _read_windows(clip: Clip, starts: NDArray[np.int64], window: int) -> NDArray[np.float32]:
    """Return the raw windows, with shape (len(starts), len(clip.columns), window)."""
    columns = list(clip.columns.values())
    windows: list[NDArray[np.float32]] = []
    for start, stop in clip.span.intervals:
        offsets = starts[(starts >= start) & (starts < stop)]
        if stop - start > len(offsets) * window:  # sparse windows: avoid loading the entire interval
            windows += [clip.recording.read(offset, offset + window, columns) for offset in offsets.tolist()]
        else:
            samples = clip.recording.read(start, stop, columns)
            windows += [samples[:, offset : offset + window] for offset in offsets - start]
    return np.stack(windows)
