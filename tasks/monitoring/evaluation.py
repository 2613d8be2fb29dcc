"""Walks through the series: assesses what is new or outdated, and follows the health index."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from tasks.diagnosis.decision import STOPPED_DB, UNKNOWN
from tasks.errors import FedslimError
from tasks.monitoring.assessment import INCOMPARABLE, Assessment, Assessor
from tasks.monitoring.baseline import PinnedBaseline
from tasks.monitoring.envelope import MAX_LOOKBACK, Orders
from tasks.monitoring.ordering import is_provably_later
from tasks.monitoring.records import FaultSample, Record, Role
from tasks.monitoring.reference import SAME_SPEED, compute_speed_gap
from tasks.monitoring.snapshot import Condition, Snapshot
from tasks.monitoring.states import ALARM_INDEX, WARNING_INDEX, HealthIndex


def _get_deviation(assessment: Assessment | None) -> float:
    return (assessment and assessment.deviation) or 0


class SeriesEvaluator:
    """Records before `period_start` are left as they were judged."""

    def __init__(self, baseline: PinnedBaseline, series: Sequence[Record], period_start: int) -> None:
        self.baseline, self.series, self.period_start = baseline, series, period_start
        self.measurements, self.store, self.state = baseline.measurements, baseline.store, baseline.state
        self._only_new = False
        self._by_id = {record.id: record for record in series}
        self._describer = Assessor(
            baseline.diagnoser, [], is_trusted=True
        )  # for verdicts that need no limits

    @property
    def assessment_key(self) -> str:
        configuration = self.measurements.reader.configuration
        return f"{configuration} {self.state.baseline_version} {self.baseline.is_vouched_for:d}"

    @property
    def fault_record(self) -> Record | None:
        return self._by_id[sample.record_id] if (sample := self.state.fault_sample) else None

    def update_series(self, *, only_new: bool) -> None:
        """With `only_new`, no record that has an assessment gets another."""
        key, self._only_new = self.assessment_key, only_new
        if any(self._is_outdated(record, key) for record in reversed(self.series)):
            self.baseline.get_assessor()  # refuses options under which nothing can be measured
            self._retest_fault_sample()
        while not self._walk_series():
            pass

    def _is_outdated(self, record: Record, key: str) -> bool:
        return record.assessment is None or (
            record.assessment_key != key
            and not self._only_new
            and (record.position or 0) >= self.period_start
            and self.measurements.is_measurable(record)
        )

    def _walk_series(self) -> bool:
        """Returns False if it discarded the baseline, and must begin again."""
        index, last_deviating, key = HealthIndex(), None, self.assessment_key
        for position, record in enumerate(self.series):
            if record.starts_period:
                index, last_deviating = HealthIndex(), None
            is_fresh = is_outdated = self._is_outdated(record, key)
            if is_outdated:
                if record.assessment is None and self._discard_initial_stop(position):
                    return False
                is_fresh = self._update_assessment(record, is_calm=index.value < WARNING_INDEX)
            assessment = record.assessment
            assert assessment is not None
            if assessment.deviation is not None or assessment.is_baseline:
                can_clear = index.value < WARNING_INDEX or (
                    record.can_clear
                    and assessment.condition == Condition.RUNNING
                    and (last_deviating is None or is_provably_later(record, last_deviating))
                )
                deviation = assessment.deviation or 0
                index.add_deviation(
                    deviation, assessment.evidence, can_clear=can_clear, reported_index=record.health_index
                )
                last_deviating = record if deviation >= WARNING_INDEX else last_deviating
            if is_outdated or record.health_index != index.value:
                record.health_index = index.value
                self._update_fault_sample(record, is_fresh)
                self.store.save_record(record)
                self.store.commit_if_due()
        return True

    def _update_assessment(self, record: Record, *, is_calm: bool) -> bool:
        """Returns False if the earlier assessment stays, because the new one would lose a row or a fault."""
        assessment, orders = self._assess_record(record, is_calm=is_calm)
        previous, fault_record = record.assessment, self.fault_record
        record.assessment_key = self.assessment_key
        record.can_clear = (
            not (fault_record and self.state.fault_sample)
            or self.state.fault_sample.is_detected
            or (record.position or 0) < (fault_record.position or 0)
        )
        if previous and (
            assessment.condition == INCOMPARABLE
            or _get_deviation(assessment) < WARNING_INDEX <= _get_deviation(previous)
            or (assessment.deviation is None and record.health_index >= WARNING_INDEX)
        ):
            return False
        record.assessment = assessment
        self.store.save_envelope(record, orders.envelope)
        return True

    def _assess_record(self, record: Record, *, is_calm: bool) -> tuple[Assessment, Orders]:
        baseline = self.baseline
        try:
            snapshot = baseline.load_snapshot(record)
            previous_snapshots = self._load_earlier(record, snapshot)
            is_candidate = record.role == Role.NONE and (record.position or 0) >= self.period_start
            if is_candidate and not baseline.is_pinned:
                is_calm = is_calm and record.health_index < WARNING_INDEX
                if not baseline.offer_record(record, snapshot, previous_snapshots, is_calm=is_calm):
                    return self._describer.describe_stop(snapshot)
            if record.role in (Role.GATHERED, Role.NAMED) and not baseline.is_faulty_member(record):
                return self._describer.describe_baseline_member(snapshot, previous_snapshots)
            return baseline.get_assessor().assess_snapshot(
                snapshot, previous_snapshots, lambda rpm: self._measure_at_speed(record, rpm)
            )
        except FedslimError as error:
            return Assessment(INCOMPARABLE, UNKNOWN, str(error)), Orders()

    def _measure_at_speed(self, record: Record, rpm: float) -> Snapshot | None:
        snapshot = self.measurements.measure_at_speed(record, rpm)
        return snapshot and snapshot.to_units(self.baseline.get_units())

    def _load_earlier(self, record: Record, snapshot: Snapshot) -> list[Snapshot]:
        """Returns the running snapshots with which a short one is averaged."""
        previous_snapshots, position = list[Snapshot](), record.position or 0
        first = max(position - MAX_LOOKBACK, self.period_start)
        for other in self.series[first:position] if "samples" in snapshot.arrays else ():
            rpm = other.assessment and other.assessment.rpm
            if rpm and compute_speed_gap(rpm, snapshot.rpm) < SAME_SPEED:
                with suppress(FedslimError):
                    previous_snapshots.append(self.baseline.load_snapshot(other))
        return previous_snapshots

    def _retest_fault_sample(self) -> None:
        """Checks that the present fault still shows. If not, calm snapshots are no evidence of a recovery."""
        sample, record = self.state.fault_sample, self.fault_record
        if not (sample and record) or sample.assessment_key == self.assessment_key:
            return
        sample.assessment_key, sample.is_detected = self.assessment_key, False
        with suppress(FedslimError):
            snapshot = self.baseline.load_snapshot(record)
            assessment, _ = self.baseline.get_assessor().assess_snapshot(
                snapshot,
                self._load_earlier(record, snapshot),
                lambda rpm: self._measure_at_speed(record, rpm),
            )
            sample.is_detected = _get_deviation(assessment) >= _get_detection_threshold(sample)

    def _update_fault_sample(self, record: Record, is_fresh: bool) -> None:
        """Keeps the latest snapshot at an alarm's deviation, or else the most deviating one."""
        sample, current, deviation = (
            self.state.fault_sample,
            self.fault_record,
            _get_deviation(record.assessment),
        )
        if (record.position or 0) < ((current.position or 0) if current else self.period_start):
            return
        if record.health_index < WARNING_INDEX:
            self.state.fault_sample = None
            return
        threshold = WARNING_INDEX
        if sample:
            threshold = (
                min(sample.deviation, ALARM_INDEX) if sample.is_detected else _get_detection_threshold(sample)
            )
        if is_fresh and deviation >= threshold:
            self.state.fault_sample = FaultSample(
                record_id=record.id, deviation=deviation, assessment_key=self.assessment_key
            )

    def _discard_initial_stop(self, position: int) -> bool:
        """Drops a baseline that turns out to be of the stopped machine. Returns whether it did.

        That shows when two snapshots in a row are far louder than all before them but a run-up.
        """
        baseline, record = self.baseline, self.series[position]
        first = (baseline.members or baseline.suspects)[:1]
        if (
            not first
            or first[0].role == Role.NAMED
            or (record.level or -math.inf) < (first[0].level or 0) - STOPPED_DB / 2
        ):
            return False
        running = (r for r in self.series[self.period_start : position][::-1] if _get_level(r) is not None)
        previous, run_up = next(running, None), next(running, None)
        if not (previous and run_up):
            return False
        try:
            snapshots = [baseline.load_snapshot(previous), baseline.load_snapshot(record)]
        except FedslimError:
            return False
        max_level = min(snapshot.level or -math.inf for snapshot in snapshots) + STOPPED_DB
        if not all(
            (_get_level(r) or 0) < max_level for r in chain(first, running)
        ) or not baseline.is_start_up(snapshots):
            return False
        baseline.set_members([])
        self.state.fault_sample = None
        for stopped in self.series[self.period_start : previous.position]:
            if _get_level(stopped) is not None:
                stopped.assessment = self._describer.describe_stop(self.store.load_snapshot(stopped))[0]
            stopped.health_index, stopped.assessment_key = 0, self.assessment_key
            self.store.save_record(stopped)
        previous.assessment, previous.health_index = None, 0
        self.store.save_record(previous)
        return True


def _get_level(record: Record) -> float | None:
    """Returns the level in dB of a snapshot that was taken to be of the running machine."""
    assessment = record.assessment
    if assessment and assessment.rms and (assessment.is_baseline or assessment.deviation is not None):
        return 20 * math.log10(assessment.rms)
    return None


def _get_detection_threshold(sample: FaultSample) -> float:
    return max(min(sample.deviation, ALARM_INDEX) / 2, WARNING_INDEX)
