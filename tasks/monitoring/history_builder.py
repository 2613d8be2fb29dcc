"""Turns the stored records into the `History` that users get, with its notes and outages."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tasks.diagnosis.reasons import CLOSED_SET_NOTE
from tasks.errors import FedslimError
from tasks.monitoring.assessment import INCOMPARABLE, Assessment
from tasks.monitoring.baseline import PinnedBaseline
from tasks.monitoring.history import History, Verdict
from tasks.monitoring.intake import UnreadableFile
from tasks.monitoring.limits import INDICATORS
from tasks.monitoring.liveness import DAY, HOUR, find_lost_signal, update_silence
from tasks.monitoring.ordering import MIN_LOGGER_INTERVAL, get_name_key
from tasks.monitoring.records import Record
from tasks.monitoring.snapshot import Condition, Snapshot
from tasks.monitoring.states import WARNING_INDEX, State, get_state
from tasks.monitoring.timestamps import parse_time_in_name, to_seconds

SMALL_BASELINE = 8


def _format_duration(seconds: float) -> str:
    return f"{seconds / DAY:,.1f} days" if seconds >= 2 * DAY else f"{seconds / HOUR:.1f} hours"


def _build_verdict(file: str, record: Record, assessment: Assessment) -> Verdict:
    state = get_state(record.health_index)
    if assessment.deviation is None and not assessment.is_baseline:
        state = State.STOPPED.value
    elif assessment.is_baseline and record.health_index < WARNING_INDEX:
        state = State.BASELINE.value
    return Verdict(
        file,
        record.time,
        state,
        assessment.label,
        record.health_index,
        str(assessment.condition),
        assessment.deviation,
        assessment.confidence,
        assessment.rpm,
        assessment.rms,
        assessment.velocity,
        assessment.time_of_day,
        assessment.reason,
        dict(zip(INDICATORS, assessment.evidence, strict=True)),
    )


class HistoryBuilder:
    def __init__(
        self, source: Path, baseline: PinnedBaseline, series: Sequence[Record], period_start: int
    ) -> None:
        self.source, self.baseline, self.series, self.state = source, baseline, series, baseline.state
        self.notes, self.skipped, self.outages = list[str](), list[str](), dict[str, str]()
        self.records, self.verdicts, self.unread_at_end = list[Record](), list[Verdict](), 0
        directory = source if source.is_dir() else source.parent
        prefix = "" if directory == Path() else f"{directory}{os.sep}"
        for record in series:
            if (assessment := record.assessment) and assessment.condition == INCOMPARABLE:
                self.skipped.append(f"{record.path}: {assessment.reason}")
                self.unread_at_end += 1
            elif assessment:
                file = record.path if record.name == record.path else prefix + record.name
                self.records.append(record)
                self.verdicts.append(_build_verdict(file, record, assessment))
                self.unread_at_end = 0
        if not self.verdicts:
            raise FedslimError(self.skipped[0])
        self.period_start = sum((record.position or 0) < period_start for record in self.records)
        self.typical_snapshot = Snapshot("", 0)
        if sample := baseline.sample:
            self.typical_snapshot = baseline.store.load_snapshot(sample[len(sample) // 2])

    def add_outages(
        self, new_records: Sequence[Record], now: float, timeout: float | None, *, is_empty: bool
    ) -> None:
        """`timeout` is in seconds. `is_empty` says that the source has no snapshot file left."""
        newest = max(new_records, key=lambda record: record.position or 0, default=None)
        last = self.verdicts[-1].when
        if silence := update_silence(self.state.deliveries, self.series, newest, now, timeout):
            duration = _format_duration(silence)
            self.outages[State.SILENT] = f"Silent for {duration}: no snapshot has arrived since {last}."
        elif is_empty and timeout is None:
            self.outages[State.SILENT] = f"Silent: {self.source} has no snapshot left. The last was {last}."
        timestamps = [record.timestamp for record in self.records]
        is_stopped = [verdict.state == State.STOPPED for verdict in self.verdicts]
        if stop := find_lost_signal(timestamps, is_stopped, timeout):
            self.outages[State.NO_SIGNAL] = (
                f"No signal for {_format_duration(stop)}. Unless the machine is stopped, check the sensor."
            )

    def add_skipped_files(self, unreadable: Sequence[UnreadableFile], unfinished: Record | None) -> None:
        names = {record.name for record in self.series} if unreadable else set()
        for file, problem in sorted(unreadable, key=lambda item: get_name_key(item.file.name)):
            self.skipped.append(problem)
            last, time = self.records[-1], file.time or parse_time_in_name(file.name, self.state.date_order)
            if time and last.time:
                is_later = to_seconds(time) >= last.timestamp
            else:
                is_later = get_name_key(file.name) > get_name_key(last.name)
            with suppress(OSError):  # after a reset of the clock, or in a ring buffer
                margin = 0 if file.name in names else MIN_LOGGER_INTERVAL
                is_later = is_later or Path(file.path).stat().st_mtime > last.modified + margin
            self.unread_at_end += is_later
        if unfinished:
            self.skipped.append(
                f"{unfinished.path}: it is shorter than the others, and may still be being written."
            )
            self.unread_at_end += 1

    def add_notes(self, requested_size: int | None, copy_count: int, *, has_sources: bool) -> None:
        baseline, last, typical, size = (
            self.baseline,
            self.verdicts[-1],
            self.typical_snapshot,
            self.state.baseline_size,
        )
        is_raised = last.health_index >= WARNING_INDEX and self.period_start < len(self.verdicts)
        notes = self.notes
        if not (has_sources or requested_size or baseline.is_named):
            notes.append(
                f"No baseline is named, so the first {size or baseline.size} snapshots serve as one."
            )
        if size and requested_size not in (None, size):
            notes.append(
                f"The baseline stays pinned, with {size} snapshots. To choose it again, add --restart-at."
            )
        if is_raised and (baseline.is_faulty or not baseline.is_pinned):
            notes.append(
                "The model finds a fault in snapshots that were meant as the baseline. If they are normal "
                "for this machine, add --trust-baseline and --restart-at."
            )
        if self.state.fault_sample and not self.state.fault_sample.is_detected:
            notes.append(
                "The fault that raised this state doesn't show with this model and these options, so no "
                "snapshot can clear it. After a repair, add --restart-at."
            )
        if copy_count:
            notes.append(f"Files that repeat another's samples, and so are no new snapshots: {copy_count:,}.")
        notes += typical.notes
        if baseline.diagnoser.model.knowledge is None:
            notes.append(f"{CLOSED_SET_NOTE}.")
        if typical.arrays and not typical.rpm:
            notes.append(
                "No speed is given, so no fault's order can be looked for. Supply --rpm and --bearing."
            )
        if size and size < SMALL_BASELINE and last.deviation is not None:
            notes.append(
                f"The baseline has only {size} of the {SMALL_BASELINE} or more snapshots that show how much "
                "the machine varies when it is healthy."
            )
        if last.condition == Condition.OTHER_SPEED:
            notes.append(
                "For full limits at this speed, name a new --baseline with recordings at each `rpm`."
            )

    def build_history(self, files_read: int) -> History:
        envelopes = self.baseline.store.load_envelopes()
        return History(
            str(self.source),
            self.verdicts,
            self.notes,
            self.skipped,
            self.unread_at_end,
            files_read,
            self.typical_snapshot.rpm,
            self.typical_snapshot.bearing,
            [envelopes.get(record.id) for record in self.records],
            self.period_start,
            self.outages,
        )
