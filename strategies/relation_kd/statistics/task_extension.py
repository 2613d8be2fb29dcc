"""How the task changes when sites join or leave. Its rates and window stay, for the stored statistics."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from strategies.relation_kd.statistics.client import reindex_sensors
from strategies.relation_kd.statistics.rate_extension import add_rate, select_joining_rate
from strategies.relation_kd.statistics.storage import SiteRecord
from tasks.data.labels import find_class, find_healthy_class, is_healthy_label
from tasks.data.schema_negotiation import has_distinct_healthy_synonym
from tasks.data.task import DataSummary, Task
from tasks.diagnosis.merging import merge_statistics
from tasks.readers.names import normalize_name


def extend_task(task: Task, site: DataSummary, site_rates: Collection[float]) -> Task:
    """Adds a site's new classes, sensors and rate, so that it can compute statistics in the first exchange.

    The site and the server both call this. `site_rates` are those of the task's sites, in Hz.
    """
    task = add_rate(task, site.sample_rate, select_joining_rate(site, task, site_rates), site_rates)
    classes, sensors = list(task.classes), task.main_sensors
    healthy = task.healthy or find_healthy_class(site.windows, None)
    has_healthy_class = healthy in (*classes, *site.windows)
    merges_synonyms = has_healthy_class and not has_distinct_healthy_synonym(site.windows, healthy or "")
    for label in site.windows:
        is_synonym = merges_synonyms and label != healthy and is_healthy_label(label)
        if not is_synonym and find_class(label, classes) is None:
            classes.append(label)
    if not len(sensors) == 1 == len(site.sensors):  # a task's only sensor may have any name at a site
        sensor_keys = set(map(normalize_name, sensors))
        sensors += tuple(name for name in site.sensors if normalize_name(name) not in sensor_keys)
    return task.replace(classes=tuple(classes), healthy=healthy).replace_sensors(sensors)


def align_with_parent_task(parent_task: Task, fresh_task: Task) -> Task:
    """Returns `fresh_task` with the rates, the window and the class spellings of `parent_task`."""
    spellings = {name: find_class(name, parent_task.classes) or name for name in fresh_task.classes}
    return fresh_task.copy_windowing_from(parent_task).replace(
        classes=tuple(spellings.values()),
        rare_classes=tuple(spellings[name] for name in fresh_task.rare_classes),
        healthy=fresh_task.healthy and spellings[fresh_task.healthy],
    )


def translate_record(record: SiteRecord, task: Task) -> SiteRecord:
    """Reindexes a record for `task`, by sensor and class name. It merges classes that `task` unifies."""
    summary = record.summary
    new_indices = {
        _get_sensor_index(record.task, name, rate): _get_sensor_index(task, name, rate)
        for rate in record.task.rates
        for name in record.native_summary.sensors
    }
    statistics = reindex_sensors(record.statistics, new_indices, len(task.sensors))
    statistics = replace(
        statistics, classes=tuple(_get_class_name(name, task) for name in statistics.classes)
    )
    if len(set(statistics.classes)) < len(statistics.classes):
        statistics = merge_statistics([statistics])
    summary = summary.replace(
        sample_rate=task.sample_rate,
        windows=_sum_by_class(summary.windows, task),
        distinct_windows=_sum_by_class(summary.distinct_windows, task),
        sensors=tuple(
            task.sensors[new_index]
            for old_index, new_index in new_indices.items()
            if record.task.sensors[old_index] in summary.sensors
        ),
    )
    return replace(record, task=task, statistics=statistics, summary=summary)


def _get_sensor_index(task: Task, name: str, window_rate: float) -> int:
    """Returns the index in `task.sensors` of a site's sensor at one of the task's rates."""
    keys = [normalize_name(sensor) for sensor in task.main_sensors]
    return task.rates.index(window_rate) * len(keys) + (
        keys.index(normalize_name(name)) if len(keys) > 1 else 0
    )


def _get_class_name(label: str, task: Task) -> str:
    return find_class(label, task.classes, task.healthy) or label


def _sum_by_class[Count: (int, float)](counts: Mapping[str, Count], task: Task) -> dict[str, Count]:
    totals: dict[str, Count] = {}
    for label, count in counts.items():
        name = _get_class_name(label, task)
        totals[name] = totals.get(name, 0) + count
    return totals
