"""Combines the sites' summaries into one task: classes, sensors, sampling rates and rare classes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import median, median_high

from tasks import DEFAULT_WINDOW
from tasks.data.duplicates.residual_hashes import require_no_shared_hashes
from tasks.data.labels import (
    find_class,
    find_healthy_class,
    get_class_key,
    get_spelling_key,
    is_healthy_label,
    require_no_reserved_label,
)
from tasks.data.rates import MAX_UPSAMPLING_FACTOR, SlowRate
from tasks.data.task import SERVER, UNLABELLED, DataSummary, Source, Task
from tasks.data.windows import summarise_splits
from tasks.errors import FedslimError, build_unknown_name_error, format_truncated_list
from tasks.name_lists import resolve_names
from tasks.readers.names import normalize_name
from tasks.settings import MIN_WINDOW, DataSettings

UNNAMED_SENSOR = "signal"  # the only channel of files that don't name it
MAX_CLASSES, MAX_SENSORS = 200, 16
FULL_BAND_HZ = 64_000  # an accelerometer shows nothing that needs a higher rate
RARE_FRACTION = 0.25  # of the median class's recorded time


def negotiate_task_schema(summaries: Sequence[DataSummary], settings: DataSettings) -> Task:
    """Return the task for a user's recordings. Raise FedslimError if the sites can't train together."""
    require_no_shared_hashes(summaries)
    summaries = [summary for summary in summaries if summary.windows]
    site_summaries = [summary for summary in summaries if summary.site != SERVER]
    for summary in summaries:
        source_name = "The calibration or test set" if summary.site == SERVER else summary.site
        require_no_reserved_label(summary.windows, source_name)
    classes, healthy = _choose_classes(summaries, settings.healthy)
    trained_labels = {label for summary in summaries for label in summary.distinct_windows}
    trained_classes = {find_class(label, classes, healthy) for label in trained_labels}
    if problems := find_class_problems(classes, trained_classes):
        raise FedslimError(problems[0])
    if settings.rare_classes is None:
        rare_classes = _find_rare_classes(site_summaries, classes, healthy)
    else:
        rare_classes = _parse_rare_classes(settings.rare_classes, classes, healthy)
    rate = _choose_main_rate(site_summaries)
    max_window = 2 ** math.floor(math.log2(_compute_max_window(summaries, rate)))
    window = settings.window or min(max(max_window, MIN_WINDOW), DEFAULT_WINDOW)
    return Task(
        classes=tuple(classes),
        sensors=(),
        sample_rate=rate,
        window=window,
        rare_classes=tuple(rare_classes),
        healthy=healthy,
        slow_rates=_choose_slow_rates(summaries, rate, window),
    ).replace_sensors(_choose_sensors(summaries))


def negotiate_task_locally(source: Source, settings: DataSettings) -> Task:
    """Return the task without a handshake, which is possible where one machine holds every site's files."""
    sites = (*source.list_sites(), SERVER)
    summaries = [summarise_splits(site, source.get_splits(site, None), settings.seed) for site in sites]
    return source.negotiate_task(summaries)


def find_class_problems(classes: Collection[str], trained_classes: Collection[str | None]) -> list[str]:
    """Return a message if there are too few or too many `classes`, and one for each with no training data."""
    problems = []
    if not 2 <= len(classes) <= MAX_CLASSES:
        problems.append(f"A model needs 2 to {MAX_CLASSES} classes; the recordings have {len(classes)}.")
    for name in classes:
        if name not in trained_classes:
            problems.append(f"The class '{name}' is in the test set only, so it cannot be learned.")
    return problems


def describe_classes(task: Task, labels: Iterable[str]) -> list[str]:
    """Return notes on how the recordings' `labels` became the healthy class of `task`."""
    if task.healthy is None:
        return [
            f"No class is recognised as healthy among {format_truncated_list(task.classes, 8)}, so machines "
            "have no baseline and every class counts as a fault. Name the healthy class with "
            "--set healthy=LABEL."
        ]
    labels = [label for label in set(labels) if find_class(label, task.classes, task.healthy) == task.healthy]
    synonyms = _map_keys_to_spellings(sorted(labels), get_spelling_key)
    synonyms.pop(get_spelling_key(task.healthy), None)
    quoted_synonyms = ", ".join(f"'{label}'" for label in synonyms.values())
    return [f"Recordings labelled {quoted_synonyms} count as '{task.healthy}'."] if synonyms else []


def has_distinct_healthy_synonym(labels: Collection[str], healthy: str) -> bool:
    """Return whether one site has a label such as `normal` beside a `healthy` class with another name."""
    has_class = find_class(healthy, labels) is not None
    return has_class and not is_healthy_label(healthy) and any(map(is_healthy_label, labels))


def compute_min_window_rate(summaries: Iterable[DataSummary], rate: float, window: int) -> float:
    """Return `rate`, doubled until every site's recordings fill `window` samples."""
    return rate * 2 ** max(math.ceil(math.log2(window / _compute_max_window(summaries, rate)) - 1e-6), 0)


def _map_keys_to_spellings(names: Iterable[str], get_key: Callable[[str], str]) -> dict[str, str]:
    """Return the first spelling for each key."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(get_key(name), name)
    return spellings


def _choose_classes(summaries: Sequence[DataSummary], healthy: str | None) -> tuple[list[str], str | None]:
    """Return one spelling of each class in alphabetical order, and the healthy class."""
    labels = [label for summary in summaries for label in summary.windows if label != UNLABELLED]
    labels = list(_map_keys_to_spellings(labels, get_spelling_key).values())
    healthy = find_healthy_class(labels, healthy)
    if healthy and not any(has_distinct_healthy_synonym(summary.windows, healthy) for summary in summaries):
        labels = [label for label in labels if label == healthy or not is_healthy_label(label)]
    return sorted(_map_keys_to_spellings(labels, get_class_key).values(), key=get_spelling_key), healthy


def _find_rare_classes(
    summaries: Sequence[DataSummary], classes: list[str], healthy: str | None
) -> list[str]:
    """Return the classes with few raw samples, or at one site only when most classes are at several."""
    seconds, sites = defaultdict[str | None, float](float), defaultdict[str | None, set[str]](set)
    for summary in summaries:
        for label, window_count in summary.distinct_windows.items():
            name = find_class(label, classes, healthy)
            seconds[name] += window_count * summary.window / summary.sample_rate
            sites[name].add(summary.site)
    are_shared = median(len(sites[name]) for name in classes) > 1
    min_seconds = RARE_FRACTION * median(seconds[name] for name in classes)
    return [name for name in classes if seconds[name] < min_seconds or (are_shared and len(sites[name]) == 1)]


def _parse_rare_classes(setting: str, classes: list[str], healthy: str | None) -> list[str]:
    rare_classes = []
    for label in resolve_names(setting, classes):
        if (name := find_class(label, classes, healthy)) is None:
            raise build_unknown_name_error("class", label, classes)
        rare_classes.append(name)
    return list(dict.fromkeys(rare_classes))


def _choose_sensors(summaries: Sequence[DataSummary]) -> list[str]:
    """Return one spelling of each sensor, in order of first occurrence."""
    named_summaries = [summary for summary in summaries if summary.sensors != (UNNAMED_SENSOR,)]
    names = (name for summary in named_summaries for name in summary.sensors)
    sensors = _map_keys_to_spellings(names, normalize_name)
    if len(sensors) > MAX_SENSORS:
        raise FedslimError(
            f"The recordings have {len(sensors)} channels, past the limit of {MAX_SENSORS}. "
            "Name the ones to use in a manifest's `channels` column."
        )
    if len(sensors) <= 1:
        return list(sensors.values()) or [UNNAMED_SENSOR]
    if all(summary.named_freely for summary in named_summaries):  # different machines with different sensors
        if all(len(summary.sensors) == 1 for summary in named_summaries):
            return [UNNAMED_SENSOR]
        names = (name for summary in summaries for name in summary.sensors)
        return list(_map_keys_to_spellings(names, normalize_name).values())
    # Sites may lack sensors, but one that shares none with the rest has most likely misnamed them.
    site_keys = [set(map(normalize_name, summary.sensors)) for summary in summaries]
    connected_keys = {Counter(key for keys in site_keys for key in keys).most_common(1)[0][0]}
    for _ in sensors:
        connected_keys = connected_keys.union(*(keys for keys in site_keys if keys & connected_keys))
    for summary, keys in zip(summaries, site_keys, strict=True):
        if not keys & connected_keys or summary.sensors == (UNNAMED_SENSOR,):
            others = [name for key, name in sensors.items() if key not in keys]
            raise FedslimError(
                f"The channels of {summary.site} ({', '.join(summary.sensors)}) don't match those of the "
                f"other sites ({', '.join(others)}). Give each sensor one name everywhere."
            )
    return list(sensors.values())


def _choose_main_rate(summaries: Sequence[DataSummary]) -> float:
    """Return the fastest site's rate. A site with speeds, or above the full band, yields to nearby rates."""
    median_rate = median_high([summary.sample_rate for summary in summaries])
    required_rates = [
        min(summary.sample_rate, FULL_BAND_HZ)
        for summary in summaries
        if summary.sample_rate > MAX_UPSAMPLING_FACTOR * median_rate
        or (summary.sample_rate <= FULL_BAND_HZ and not summary.has_speeds)
    ]
    return max([median_rate, *required_rates])


def _choose_slow_rates(summaries: Sequence[DataSummary], rate: float, window: int) -> tuple[SlowRate, ...]:
    """Group the far slower sites. A group's rate is its fastest site's, doubled until a window fits."""
    slow_rates, threshold = [], rate / MAX_UPSAMPLING_FACTOR
    site_rates = [summary.sample_rate for summary in summaries if summary.site != SERVER]
    while fastest := max((site_rate for site_rate in site_rates if site_rate < threshold), default=0):
        group = [other for other in summaries if other.sample_rate < threshold or other.site == SERVER]
        if (group_rate := compute_min_window_rate(group, fastest, window)) < rate:
            rate = group_rate
            slow_rates.append(SlowRate(threshold, rate))
        threshold = fastest / MAX_UPSAMPLING_FACTOR
    return tuple(slow_rates)


def _compute_max_window(summaries: Iterable[DataSummary], rate: float) -> float:
    """Return the longest window, in samples at `rate`, that every site's recordings fill."""
    return min(max(site.longest_window, site.window) * rate / site.sample_rate for site in summaries)
