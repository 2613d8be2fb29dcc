"""Decides which parts of a user's recordings are for training, for the test and for a baseline."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from statistics import median

from tasks import DEFAULT_WINDOW
from tasks.data.labels import get_class_key
from tasks.data.task import Clip
from tasks.settings import MIN_WINDOW
from tasks.signal.spans import TEST_FRACTION

MIN_SPLIT_LENGTH = 8 * DEFAULT_WINDOW  # samples; the last 30% of less would hold too few windows to score
UNLIMITED_WINDOW = 1 << 20  # longer than the default at any rate
WINDOWS_PER_SINGLE_FILE = 5  # the minimum for training, validation and the test


def group_clips(clips: Sequence[Clip], key: Callable[[Clip], Hashable]) -> list[list[Clip]]:
    """Group the clips with equal keys, in order of first occurrence."""
    groups = defaultdict(list)
    for clip in clips:
        groups[key(clip)].append(clip)
    return list(groups.values())


def get_operating_point(clip: Clip) -> tuple[str, str, str, int]:
    """Return the label, condition, machine name and speed bin. A bin is about 10% wide."""
    speed_bin = round(math.log(clip.machine.rpm) / 0.1) if clip.machine.rpm else 0
    return clip.label, clip.condition, clip.machine.name, speed_bin


def compute_max_window(training: Sequence[Clip], test: Sequence[Clip]) -> int:
    """Return the longest window, a power of two, with which every class can be trained on and scored.

    Validation and test spans have yet to be split off the `training` clips.
    """

    def list_lengths_by_class(clips: Sequence[Clip]) -> list[list[int]]:
        groups = group_clips(clips, lambda clip: get_class_key(clip.label))
        return [[clip.span.max_interval_length for clip in group] for group in groups]

    limits = [
        median(lengths) if len(lengths) > 2 else max(lengths) / WINDOWS_PER_SINGLE_FILE
        for lengths in list_lengths_by_class(training)
    ]
    limits += map(median, list_lengths_by_class(test))
    # A class that is too short to split must not shorten the others' windows.
    default = MIN_WINDOW if training else UNLIMITED_WINDOW
    min_limit = min((limit for limit in limits if limit >= MIN_WINDOW), default=default)
    return min(2 ** int(math.log2(min_limit)), UNLIMITED_WINDOW)


def split_holdout(clips: Sequence[Clip], window: int) -> tuple[list[Clip], list[Clip]]:
    """Return training and test clips: each clip's end, or the last files of a class of several short ones."""
    training, test = [], []
    for group in group_clips(clips, get_operating_point):
        is_short = median(len(clip.span) for clip in group) < max(MIN_SPLIT_LENGTH, window / TEST_FRACTION)
        if is_short and len(group) > 2:
            test_count = max(round(TEST_FRACTION * len(group)), 1)
            training += group[:-test_count]
            test += group[-test_count:]
            continue
        for clip in group:
            head, tail = _split_clip(clip, 1 - TEST_FRACTION)
            can_split = head.span.count_windows(window) and tail.span.count_windows(window)
            training.append(head if can_split else clip)
            test += [tail] if can_split else []
    return training, test


def split_baseline(healthy_clips: Sequence[Clip]) -> tuple[list[Clip], list[Clip]]:
    """Return baseline and test clips: the first and second half of each operating point's files or file."""
    baseline, test = list[Clip](), list[Clip]()
    for group in group_clips(healthy_clips, get_operating_point):
        parts = _split_clip(group[0], 0.5) if len(group) == 1 else group
        baseline += parts[: len(parts) // 2]
        test += parts[len(parts) // 2 :]
    return baseline, test


def _split_clip(clip: Clip, fraction: float) -> tuple[Clip, Clip]:
    head, tail = clip.span.slice_fraction(0, fraction), clip.span.slice_fraction(fraction, 1)
    return replace(clip, span=head), replace(clip, span=tail)
