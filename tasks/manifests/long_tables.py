"""Splits a table in which the label or the speed changes into recordings that have one of each."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tasks.data.labels import get_class_key
from tasks.data.task import SERVER
from tasks.errors import FedslimError, format_truncated_list
from tasks.kinematics.machine import MIN_RPM
from tasks.manifests.manifest import Entry
from tasks.readers import Signal


def split_long_table(entry: Entry, signal: Signal) -> tuple[list[tuple[Entry, Signal]], list[str]]:
    """Return the recordings in a file, and notes on the rows that are in none.

    An entry with no label takes the label column's. One with a label gets the rows that have that label.
    """
    label_runs = _select_label_runs(entry, signal)
    speed_runs = (not entry.machine.rpm and signal.speeds) or ((0, signal.length, signal.rpm or 0.0),)
    if len(label_runs) == len(speed_runs) == 1:
        return [(replace(entry, label=entry.label or label_runs[0][2]), signal)], []
    has_labels = any(label for _, _, label in label_runs)
    parts, skipped_counts = [], Counter[str]()
    for start, stop in pairwise(sorted({signal.length, *(run[0] for run in (*label_runs, *speed_runs))})):
        label, rpm = _get_run_value(label_runs, start), _get_run_value(speed_runs, start)
        if len(speed_runs) > 1 and rpm < MIN_RPM:
            skipped_counts["the machine stands still"] += stop - start
        elif entry.label and get_class_key(label) != get_class_key(entry.label):
            skipped_counts[f"their label is not '{entry.label}'"] += stop - start
        elif has_labels and not label:
            skipped_counts["their label is blank"] += stop - start
        else:
            part = replace(entry, label=entry.label or label, rows=(start, stop))
            parts.append((part, _crop_signal(signal, start, stop, rpm or None)))
    notes = [f"{count:,} samples are left out, because {cause}." for cause, count in skipped_counts.items()]
    return parts, notes


def _select_label_runs(entry: Entry, signal: Signal) -> Sequence[tuple[int, int, str]]:
    """Return the (start, stop, label) runs of the label column, or one run with the entry's label."""
    column_labels = {get_class_key(label): label for _, _, label in signal.labels if label}
    if column_labels and (not entry.label or get_class_key(entry.label) in column_labels):
        return signal.labels
    if len(column_labels) > 1:
        raise FedslimError(
            f"{entry.path}: it is labelled '{entry.label}', but its label column holds "
            f"{format_truncated_list(list(column_labels.values()), 8)}. To split it by that column, put it "
            "straight into its site's folder, or leave its label blank in a manifest."
        )
    if not entry.label and entry.site != SERVER:
        raise FedslimError(
            f"{entry.origin}: the label is blank, and {entry.path.name} has no label column."
            if entry.origin
            else f"{entry.path}: it has no label and no label column. Lay the folder out as SITE/LABEL/files."
        )
    return ((0, signal.length, entry.label),)


def _get_run_value[Value](runs: Sequence[tuple[int, int, Value]], sample_index: int) -> Value:
    return runs[bisect_right(runs, sample_index, key=lambda run: run[0]) - 1][2]


def _crop_signal(signal: Signal, start: int, stop: int, rpm: float | None) -> Signal:
    def crop_spans(spans: np.ndarray) -> np.ndarray:
        spans = np.clip(spans, start, stop) - start
        return spans[spans[:, 0] < spans[:, 1]]

    tachometer = signal.tachometer and signal.tachometer.crop(start, stop)
    if tachometer and signal.is_rpm_from_tachometer:
        rpm = tachometer.compute_rpm(signal.sample_rate)
    return replace(
        signal,
        rpm=rpm,
        tachometer=tachometer,
        length=stop - start,
        fetch=lambda first, last, channels: signal.fetch(start + first, start + last, channels),
        breaks=signal.breaks[(start < signal.breaks) & (signal.breaks < stop)] - start,
        missing=tuple(map(crop_spans, signal.missing)),
        flat=tuple(map(crop_spans, signal.flat)),
        labels=(),
        speeds=(),
    )
