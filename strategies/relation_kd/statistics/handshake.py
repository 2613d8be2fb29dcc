"""Updates a parent run's statistics during the handshake, so that a run from it needs one exchange."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial, reduce

from flwr.app import Message

from strategies.relation_kd.statistics.client import (
    EXCLUDED_RECORDINGS,
    KNOWN_SUMMARIES,
    PARENT_TASK,
    RECORDED_RATES,
    RESAMPLED_SUMMARY,
    compute_server_record,
    compute_summary_key,
    exclude_counted_recordings,
    parse_statistics,
)
from strategies.relation_kd.statistics.rate_extension import add_rate
from strategies.relation_kd.statistics.site_updates import (
    PartialUpdate,
    count_rewritten_recordings,
    merge_records,
    merge_summaries,
    plan_update,
)
from strategies.relation_kd.statistics.storage import SiteRecord, StoredStatistics
from strategies.relation_kd.statistics.task_extension import (
    align_with_parent_task,
    extend_task,
    translate_record,
)
from strategies.relation_kd.withholding import list_withheld_classes
from strategies.runtime.arrays import InvalidReplyError
from strategies.runtime.federation import Federation
from strategies.runtime.migration import are_statistics_outdated, merge_healthy_classes
from strategies.runtime.payloads import UPDATE, Config, get_site_sort_key
from strategies.runtime.replies import decode_reply, read_summary
from strategies.runtime.site_registry import STARTUP_GRACE_SECONDS
from strategies.runtime.transport import exchange_messages, wait_until
from tasks.data.labels import get_class_key
from tasks.data.recording_ids import unpack_recording_ids
from tasks.data.task import SERVER, DataSummary, Task
from tasks.data.windows import summarise_splits
from tasks.diagnosis.statistics import Statistics
from tasks.errors import FedslimError
from tasks.name_lists import join_names
from tasks.readers.names import normalize_name
from tasks.training.site_data import SiteData


@dataclass(frozen=True)
class ParentStatistics:
    """A finished run's statistics, and the sites whose records a run from it discards."""

    stored: StoredStatistics
    dropped_sites: Collection[str]  # are not contacted
    replaced_sites: Collection[str]  # must answer


class UpdateHandshake:
    """A `Handshake` in which a site also sends its statistics, unless the stored ones are up to date.

    A site's final record is the sum of its entries in `stored` and `received`. A site has both if it lacks
    some of its earlier recordings, and `received` then covers only its new ones.
    """

    action = UPDATE
    # These exist once the task is negotiated.
    records: dict[str, SiteRecord]
    fresh_task: Task  # what a run with no parent would negotiate for the same sites

    def __init__(self, federation: Federation, parent: ParentStatistics) -> None:
        """Also makes `federation` exclude the dropped sites, and tolerate the absence of the stored ones."""
        self.federation, self.parent = federation, parent
        self.parent_task = merge_healthy_classes(parent.stored.task)
        discarded_sites = {*parent.dropped_sites, *parent.replaced_sites}
        self.stored = {
            site: record for site, record in parent.stored.records.items() if site not in discarded_sites
        }
        self.received: dict[str, SiteRecord] = {}
        self.partial_updates: dict[str, PartialUpdate] = {}
        self.site_rates = sorted({record.native_summary.sample_rate for record in self.stored.values()})
        self.reachable_sites = [
            site for site in federation.expected_sites if site not in parent.dropped_sites
        ]
        federation.optional_sites = self.stored.keys() - {SERVER}
        federation.expected_sites = list(dict.fromkeys([*self.reachable_sites, *federation.optional_sites]))
        if not federation.settings.lab_sites:
            federation.info = federation.info.replace(sites=tuple(self.reachable_sites))

    def wait_for_nodes(self) -> None:
        """Waits for the optional sites too: in a simulation, and in a lab if no site joins or leaves."""
        federation, timeout = self.federation, self.federation.settings.deadline
        if federation.settings.lab_sites:
            if self.parent.dropped_sites or not federation.optional_sites.issuperset(self.reachable_sites):
                return
            timeout = min(STARTUP_GRACE_SECONDS, timeout)
        wait_until(lambda: len(federation.list_new_nodes()) >= len(self.reachable_sites), timeout)

    def build_config(self, site: str) -> Config:
        """Returns the request for `site`. A simulated node has no name, so it gets every site's key."""
        keys = filter(None, map(self._get_summary_key, [site] if site else self.stored))
        return {PARENT_TASK: self.parent_task, RECORDED_RATES: self.site_rates, KNOWN_SUMMARIES: list(keys)}

    def _get_summary_key(self, site: str) -> str | None:
        """Returns the key of the summary for which the site's stored statistics are up to date."""
        record = self.stored.get(site)
        if record is None or are_statistics_outdated(record.statistics.classes, record.task):
            return None
        return compute_summary_key(record.native_summary)

    def accept_reply(self, node_id: int, summary: DataSummary, message: Message) -> None:
        """Confirms, replaces or extends the site's stored record. Raises FedslimError if it can't."""
        site = summary.site
        if self._get_summary_key(site) == compute_summary_key(summary):
            stored = self.stored[site]
            native_summary = stored.native_summary.replace(recording_ids=summary.recording_ids)
            self.stored[site] = replace(stored, native_summary=native_summary, has_unlisted_recordings=False)
            return
        record = self._read_record(summary, message)
        if (update := self._reconcile_stored_record(summary, record.statistics)) is None:
            self.received[site] = record
        elif update.has_new_recordings:
            if update.counted_hashes:
                record = self._request_new_recordings(node_id, site, update)
            self.received[site] = self._restore_sensor_names(record)
            if withheld_classes := list_withheld_classes(record.summary):
                self.federation.warn(
                    f"{site}: its new recordings of {', '.join(withheld_classes)} are too short to share "
                    "statistics of. They count once a run has all of the site's recordings."
                )

    def _read_record(self, native_summary: DataSummary, message: Message) -> SiteRecord:
        site, task = native_summary.site, extend_task(self.parent_task, native_summary, self.site_rates)
        summary = read_summary(message, site, RESAMPLED_SUMMARY)
        if not summary.matches_task(task):
            raise FedslimError(
                f"{site} does not match the earlier run's classes, sensors and windows of {task.window} "
                f"samples at {task.sample_rate:g} Hz. Start a fresh run."
            )
        try:
            reply = decode_reply(message)
            self.federation.require_declared_uploads(reply)
            statistics = parse_statistics(reply, task)
        except InvalidReplyError as error:
            raise FedslimError(f"{site} {error}.") from None
        self.federation.forward_notes(reply)
        return SiteRecord(task, statistics, summary, native_summary)

    def _reconcile_stored_record(
        self, summary: DataSummary, statistics: Statistics | None
    ) -> PartialUpdate | None:
        """Returns the update if the site's stored record must stay. Otherwise discards any such record."""
        federation, site = self.federation, summary.site
        if (stored := self.stored.get(site)) is None:
            return None
        try:
            update = plan_update(stored, summary, statistics)
        except FedslimError:
            federation.optional_sites.discard(
                site
            )  # its stored statistics are wrong, so they are no fallback
            raise
        if update:
            self.partial_updates[site] = update
        else:
            del self.stored[site]
            if rewritten_count := count_rewritten_recordings(stored.native_summary, summary):
                federation.warn(
                    f"{site}: {rewritten_count:,} of its recordings have been rewritten, and only the new "
                    "versions count. To keep the earlier ones too, give new files other paths."
                )
        has_changed = federation.settings.data and summary.digest != stored.native_summary.digest
        if has_changed and stored.has_unlisted_recordings:
            assumption = (
                "to lack some, so its stored statistics stay, and a class in which a stored recording "
                f"recurs gains nothing. If it has them all, add --set replace-sites={join_names([site])}"
                if update
                else "to have them all, so its statistics are computed again"
            )
            federation.warn(
                f"The earlier run does not list the recordings of {site}. It appears {assumption}."
            )
        return update

    def _request_new_recordings(self, node_id: int, site: str, update: PartialUpdate) -> SiteRecord:
        federation, timeout = self.federation, self.federation.settings.deadline
        config = {KNOWN_SUMMARIES: [], EXCLUDED_RECORDINGS: sorted(update.counted_hashes)}
        request = Message(federation.build_content({}, self.build_config(site) | config), node_id, UPDATE)
        reply = exchange_messages(federation.grid, [request], timeout, federation.traffic).get(node_id)
        if reply is None:
            raise FedslimError(
                f"{site} sent no statistics of its new recordings within deadline={timeout:g} s."
            )
        return self._read_record(read_summary(reply, site), reply)

    def _restore_sensor_names(self, record: SiteRecord) -> SiteRecord:
        """Spells the sensors as the site's stored record does. A task's only sensor may have any name."""
        summary = record.native_summary
        sensors = self.stored[summary.site].native_summary.sensors
        if not len(self.parent_task.main_sensors) == 1 == len(summary.sensors):
            spellings = {normalize_name(name): name for name in sensors}
            sensors = tuple(spellings.get(normalize_name(name), name) for name in summary.sensors)
        return replace(record, native_summary=summary.replace(sensors=sensors))

    def negotiate_task(self, server_summary: DataSummary) -> tuple[Task, dict[str, DataSummary]]:
        """Sets `records`, and returns their task and each site's summary for it."""
        if absent_sites := set(self.parent.replaced_sites) - {*self.federation.nodes, SERVER}:
            raise FedslimError(f"`replace-sites` names {min(absent_sites)}, which did not answer.")
        self._reconcile_server_record(server_summary)
        sites = sorted(
            self.stored | self.received, key=lambda site: (site == SERVER, get_site_sort_key(site))
        )
        summaries = [
            reduce(merge_summaries, (record.native_summary for record in self._list_records(site)))
            for site in sites
        ]
        summaries = _drop_untrained_classes(summaries, server_summary)
        self.fresh_task = self.federation.source.negotiate_task([*summaries, server_summary])
        task = align_with_parent_task(self._add_received_rates(), self.fresh_task)
        if (update := self.partial_updates.get(SERVER)) and update.has_new_recordings:
            self.received[SERVER] = self._compute_new_server_record(task, update)
        self.records = {
            site: reduce(
                merge_records, (translate_record(record, task) for record in self._list_records(site))
            )
            for site in sites
        }
        self._require_no_duplicates(task)
        return task, {site: record.summary for site, record in self.records.items() if site != SERVER}

    def _list_records(self, site: str) -> list[SiteRecord]:
        return [records[site] for records in (self.stored, self.received) if site in records]

    def _reconcile_server_record(self, summary: DataSummary) -> None:
        """Treats a stored calibration set like a site's recordings. Keeps a test set until it is replaced."""
        if (stored := self.stored.get(SERVER)) is None:
            return
        if stored.statistics.moments:
            if summary.distinct_windows:
                self._reconcile_stored_record(summary, None)
        elif summary.distinct_windows or summary.has_test:
            del self.stored[SERVER]

    def _compute_new_server_record(self, task: Task, update: PartialUpdate) -> SiteRecord:
        settings = self.federation.settings
        source = exclude_counted_recordings(
            self.federation.source, {EXCLUDED_RECORDINGS: update.counted_hashes}
        )
        server = SiteData(SERVER, task, settings, partial(source.get_splits, SERVER, task))
        native_summary = summarise_splits(SERVER, source.get_splits(SERVER, None), settings.seed)
        return self._restore_sensor_names(compute_server_record(server, native_summary))

    def _add_received_rates(self) -> Task:
        """Returns the parent's task with the window rate that each received record uses."""
        task, site_rates = self.parent_task, list(self.site_rates)
        rate_pairs = {
            (rate := record.native_summary.sample_rate, record.task.get_window_rate(rate))
            for record in self.received.values()
        }
        # The sites that add no rate come first, so that the new limits leave their rates unchanged.
        for recorded_rate, window_rate in sorted(
            rate_pairs, key=lambda pair: (pair[1] not in task.rates, -pair[0])
        ):
            task = add_rate(task, recorded_rate, window_rate, site_rates)
            site_rates.append(recorded_rate)
        return task

    def _require_no_duplicates(self, task: Task) -> None:
        """Rejects a stored site or recording that reappears under another name, and would count twice."""
        owners = defaultdict[tuple[str, str | bytes], set[str]](set)
        for site in self.stored:
            for key in _list_identity_keys(self.records[site]):
                owners[key].add(site)
        for site in self.federation.sites:
            if site not in self.received:
                continue
            keys = _list_identity_keys(translate_record(self.received[site], task))
            if other_sites := {owner for key in keys for owner in owners[key]} - {site}:
                other_site = min(other_sites)
                setting = "replace-sites" if other_site in (*self.federation.nodes, SERVER) else "drop-sites"
                raise FedslimError(
                    f"{site} has the name or the recordings of {other_site}, whose statistics are stored. "
                    f"Keep each recording at one site. If they have moved to {site}, add "
                    f"--set {setting}={join_names([other_site])}."
                )


def _list_identity_keys(record: SiteRecord) -> list[tuple[str, str | bytes]]:
    """Returns what no two sites can share. The prototypes identify recordings that have no id."""
    recording_ids = unpack_recording_ids(record.native_summary.recording_ids)
    return [
        ("name", normalize_name(record.native_summary.site)),
        *(("recording", entry.content_hash) for entry in recording_ids if not entry.is_test),
        *(("prototype", mean.tobytes()) for mean in record.statistics.prototypes.mean),
    ]


def _drop_untrained_classes(summaries: list[DataSummary], server_summary: DataSummary) -> list[DataSummary]:
    """Removes each class that has only test recordings left, because a dropped site had the others."""
    keys = {
        get_class_key(name) for summary in (*summaries, server_summary) for name in summary.distinct_windows
    }
    return [
        summary.replace(
            windows={name: count for name, count in summary.windows.items() if get_class_key(name) in keys}
        )
        for summary in summaries
    ]
