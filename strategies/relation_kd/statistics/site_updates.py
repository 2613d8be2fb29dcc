"""Compares a known site's current recordings with those behind its stored statistics, and adds new ones."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from strategies.relation_kd.statistics.storage import SiteRecord
from strategies.relation_kd.statistics.unlisted_recordings import find_recurring_classes, is_likely_superset
from tasks.data.labels import get_class_key
from tasks.data.recording_ids import RecordingId, unpack_recording_ids
from tasks.data.task import UNLABELLED, DataSummary, RecordingHashes
from tasks.diagnosis.merging import align_domains, merge_statistics
from tasks.diagnosis.statistics import Statistics
from tasks.errors import FedslimError
from tasks.files import compute_digest
from tasks.name_lists import join_names


@dataclass(frozen=True)
class PartialUpdate:
    """The site lacks some recordings behind its stored statistics, so those statistics must stay."""

    counted_hashes: frozenset[str]  # of its current recordings that the stored statistics cover
    has_new_recordings: bool


def plan_update(
    stored: SiteRecord, summary: DataSummary, statistics: Statistics | None
) -> PartialUpdate | None:
    """Returns None if the recordings in `summary` include all stored ones, and so can replace them.

    `statistics` are those of all current recordings, if known; only unlisted recordings need them. Raises
    FedslimError if the stored statistics must stay although one of their recordings has another label now.
    """
    current_ids = unpack_recording_ids(summary.recording_ids)
    if not current_ids or summary.digest == stored.native_summary.digest:  # a scenario lists no recordings
        return None
    stored_ids = {
        entry.content_hash: entry for entry in unpack_recording_ids(stored.native_summary.recording_ids)
    }
    content_hashes = {entry.content_hash for entry in current_ids}
    # A rewritten file is a revision, unless the stored recordings show that its path gets reused.
    path_counts = Counter(entry.path_hash for entry in stored_ids.values())
    path_hashes = {entry.path_hash for entry in current_ids if path_counts[entry.path_hash] == 1}
    has_all_listed = all(
        entry.content_hash in content_hashes or entry.path_hash in path_hashes
        for entry in filter(_is_training_recording, stored_ids.values())
    )
    if has_all_listed and (
        not stored.has_unlisted_recordings or is_likely_superset(stored, summary, statistics)
    ):
        return None
    counted_ids = [entry for entry in current_ids if entry.content_hash in stored_ids]
    for entry in counted_ids:
        stored_id = stored_ids[entry.content_hash]
        if _is_training_recording(stored_id) and get_class_key(stored_id.label) != get_class_key(entry.label):
            raise FedslimError(
                f"A recording of {summary.site} is stored as '{stored_id.label}' and is now labelled "
                f"'{entry.label}'. Give all of the site's earlier recordings, or discard its stored "
                f"statistics with --set replace-sites={join_names([summary.site])}."
            )
    if stored.has_unlisted_recordings and statistics:
        # Where a class recurs and no identifier explains that, any of its recordings may have been counted.
        unlisted_classes = find_recurring_classes(stored.statistics, statistics)
        unlisted_classes -= {get_class_key(entry.label) for entry in counted_ids}
        counted_ids += [entry for entry in current_ids if get_class_key(entry.label) in unlisted_classes]
    counted_hashes = frozenset(entry.content_hash for entry in counted_ids)
    training_hashes = {entry.content_hash for entry in filter(_is_training_recording, current_ids)}
    return PartialUpdate(counted_hashes, has_new_recordings=not training_hashes <= counted_hashes)


def count_rewritten_recordings(stored: DataSummary, current: DataSummary) -> int:
    """Counts the stored training recordings whose samples are not among the current ones."""
    content_hashes = {entry.content_hash for entry in unpack_recording_ids(current.recording_ids)}
    stored_ids = filter(_is_training_recording, unpack_recording_ids(stored.recording_ids))
    return sum(entry.content_hash not in content_hashes for entry in stored_ids)


def _is_training_recording(recording_id: RecordingId) -> bool:
    return recording_id.label != UNLABELLED and not recording_id.is_test


def merge_summaries(stored: DataSummary, added: DataSummary) -> DataSummary:
    """Returns the summary of both sets of recordings, at the rate and window of `stored`."""
    window_ratio = (added.window / added.sample_rate) / (stored.window / stored.sample_rate)
    windows, distinct_windows = Counter(stored.windows), defaultdict(float, stored.distinct_windows)
    windows.update(added.windows)
    for label, window_count in added.distinct_windows.items():
        distinct_windows[label] += window_count * window_ratio
    return stored.replace(
        windows=dict(windows),
        distinct_windows=dict(distinct_windows),
        sensors=tuple(dict.fromkeys((*stored.sensors, *added.sensors))),
        named_freely=stored.named_freely and added.named_freely,
        has_speeds=stored.has_speeds and added.has_speeds,
        has_test=stored.has_test or added.has_test,
        digest=compute_digest([], stored.digest, added.digest),
        fingerprints=_merge_hashes(stored.fingerprints, added.fingerprints),
        recording_ids=_merge_hashes(stored.recording_ids, added.recording_ids),
        notes=added.notes,
    )


def _merge_hashes(stored: RecordingHashes, added: RecordingHashes) -> RecordingHashes:
    def concatenate(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
        return {label: first.get(label, "") + second.get(label, "") for label in (*first, *second)}

    return RecordingHashes(
        training=concatenate(stored.training, added.training), test=concatenate(stored.test, added.test)
    )


def merge_records(stored: SiteRecord, added: SiteRecord) -> SiteRecord:
    """Returns the record of both sets of recordings. Both records must have the same task."""
    added_statistics = align_domains(added.statistics, stored.statistics, stored.task.healthy)
    return replace(
        stored,
        statistics=merge_statistics([stored.statistics, added_statistics]),
        summary=merge_summaries(stored.summary, added.summary),
        native_summary=merge_summaries(stored.native_summary, added.native_summary),
    )
