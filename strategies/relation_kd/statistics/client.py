"""The first stage at a site, and the encoding of its statistics in a reply."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from strategies.base_client import BaseClient, Parameters
from strategies.relation_kd.settings import RelationKDSettings
from strategies.relation_kd.statistics.storage import SiteRecord
from strategies.runtime.arrays import InvalidReplyError, add_prefix, select_prefix
from strategies.runtime.payloads import ARRAY_NAMES, NOTES, Config, Reply
from tasks.data.task import DataSummary, Source, Task
from tasks.data.windows import summarise_splits
from tasks.diagnosis.statistics import SiteStatisticsBuilder, Statistics
from tasks.files import compute_digest
from tasks.sources.user_source import UserSource
from tasks.training.site_data import SiteData

STATISTICS = "statistics"
# Keys of the `update` message, which a run with a parent sends, and of its reply.
PARENT_TASK = "earlier-task"
KNOWN_SUMMARIES = "known-summaries"  # summary keys for which the server has statistics
RECORDED_RATES = "held-rates"  # the sampling rates of the parent's sites, in Hz
EXCLUDED_RECORDINGS = "excluded-recordings"  # content hashes of recordings that the parent has counted
RESAMPLED_SUMMARY = "counted"  # the site's summary at the parent's rate and window


class StatisticsClient(BaseClient):
    """Answers the first stage's only request."""

    settings: RelationKDSettings

    def fit(self, parameters: Parameters, config: Config) -> tuple[Parameters, int, Config]:
        """Returns the site's class statistics. They depend on no parameters."""
        statistics, notes = compute_site_statistics(self.site, noised_copies=self.settings.noised_copies)
        arrays = add_prefix(STATISTICS, statistics.to_arrays())
        labels = [self.site.task.classes.index(name) for name in statistics.classes]
        metrics: Config = {"labels": labels, NOTES: notes, ARRAY_NAMES: "\n".join(arrays)}
        return list(arrays.values()), self.examples, metrics


def parse_statistics(reply: Reply, task: Task) -> Statistics:
    """Returns the statistics in a reply to `fit`. Raises InvalidReplyError if they don't match `task`."""
    try:
        classes = [task.classes[label] for label in reply.metrics["labels"]]
        arrays = select_prefix(STATISTICS, reply.arrays)
        statistics = Statistics.from_arrays(classes, len(task.sensors), arrays)
    except (LookupError, ValueError, TypeError) as error:
        raise InvalidReplyError(f"sent invalid statistics ({error})") from error
    if len(set(classes)) < len(classes):
        raise InvalidReplyError(f"sent statistics with duplicate classes {classes}")
    window_count = max((moments.counts.sum() for moments in statistics.moments.values()), default=0)
    if window_count > reply.examples:
        raise InvalidReplyError(f"sent statistics of {window_count:g} windows, but has {reply.examples}")
    return statistics


def exclude_counted_recordings(source: Source, config: Config) -> Source:
    """Returns `source` without the recordings that an `update` message lists as already counted."""
    content_hashes = frozenset(config.get(EXCLUDED_RECORDINGS, ()))
    if content_hashes and isinstance(source, UserSource):
        return source.exclude_recordings(content_hashes)
    return source


def compute_summary_key(summary: DataSummary) -> str:
    """Returns a hash that changes whenever the site's statistics would."""
    fields = {"site", "digest", "windows", "sensors", "sample_rate", "window", "has_test"}
    return compute_digest([], summary.model_dump(include=fields))


def compute_site_statistics(site: SiteData, *, noised_copies: bool) -> tuple[Statistics, list[str]]:
    """Returns a site's statistics, rounded as for upload, and notes. Other sites affect neither."""
    splits, task = site.splits, site.task
    clips = (*splits.training, *splits.test, *splits.baseline)
    sensors = tuple(dict.fromkeys(sensor for clip in clips for sensor in clip.columns))
    isolated_site = SiteData(site.name, task.replace(sensors=sensors), site.settings, lambda: splits)
    builder = SiteStatisticsBuilder(isolated_site)
    statistics = builder.build(noised_copies=noised_copies)
    task_indices = dict(enumerate(map(task.sensors.index, sensors)))
    arrays = reindex_sensors(statistics, task_indices, len(task.sensors)).to_arrays()
    return Statistics.from_arrays(statistics.classes, len(task.sensors), arrays), builder.notes


def compute_server_record(server: SiteData, native_summary: DataSummary) -> SiteRecord:
    """Returns the record of the server's calibration and test recordings."""
    statistics, _ = compute_site_statistics(server, noised_copies=False)
    summary = summarise_splits(server.name, server.splits, server.settings.seed)
    return SiteRecord(server.task, statistics, summary, native_summary)


def reindex_sensors(statistics: Statistics, new_indices: Mapping[int, int], sensor_count: int) -> Statistics:
    """Moves each sensor to `new_indices[index]`, on a zero-filled axis of length `sensor_count`."""

    def reindex_array(values: np.ndarray) -> np.ndarray:
        reindexed = np.zeros((len(values), sensor_count, *values.shape[2:]), values.dtype)
        reindexed[:, list(new_indices.values())] = values[:, list(new_indices)]
        return reindexed

    training_prototypes, test_prototypes = (
        replace(prototypes, mean=reindex_array(prototypes.mean), present=reindex_array(prototypes.present))
        for prototypes in (statistics.prototypes, statistics.held_out)
    )
    return replace(
        statistics,
        moments={new_indices[index]: moments for index, moments in statistics.moments.items()},
        variance=reindex_array(statistics.variance[None])[0],
        prototypes=training_prototypes,
        held_out=test_prototypes,
    )
