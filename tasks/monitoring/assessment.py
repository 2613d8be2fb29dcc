"""Holds one snapshot against the baseline: is the machine running, how far has it changed, and what is it?"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tasks.diagnosis.clips import ClipDiagnosis
from tasks.diagnosis.decision import STOPPED_DB, UNKNOWN, Reason
from tasks.diagnosis.reasons import format_reason
from tasks.errors import FedslimError
from tasks.monitoring.diagnosis import SnapshotDiagnoser, is_noise_or_hum
from tasks.monitoring.envelope import Orders, measure_orders
from tasks.monitoring.limits import (
    AT_ANY_SPEED,
    BEARING_LINES,
    INDICATORS,
    collect_indicators,
    combine_scores,
    compute_speed_gain_db,
    get_family_scores,
)
from tasks.monitoring.reference import SAME_SPEED, Reference, compute_speed_gap
from tasks.monitoring.snapshot import ASSUMED_RPM, Condition, Snapshot
from tasks.monitoring.spectrum import dilate_profile, is_same_rate, match_lines, sum_machine_lines
from tasks.monitoring.states import WARNING_INDEX

QUIET_DB = -10  # against the baseline; a machine that has also lost its lines is not turning
LINES_LOST = 0.25  # the share of the baseline's lines below which they count as gone
NO_BASELINE = "The model finds no fault in it, and there is no baseline to compare it with."
INCOMPARABLE = "incomparable"  # in place of a condition, for a snapshot that gets no verdict
NO_VIBRATION = {
    Condition.STOPPED: "The machine is not running: this is hum or noise, or far quieter than its baseline.",
    Condition.DEAD_SENSOR: "The signal is flat, as from a dead or unplugged sensor.",
}


class Assessment(NamedTuple):
    """What one snapshot shows, before the snapshots around it confirm it."""

    condition: str
    label: str
    reason: str
    is_baseline: bool = False
    deviation: float | None = None  # None for the baseline, and where there is no vibration
    evidence: Sequence[float | None] = (None,) * len(INDICATORS)
    confidence: float | None = None
    rpm: float | None = None
    rms: float | None = None
    velocity: float | None = None
    time_of_day: float | None = None


class Assessor:
    """`references` is empty while there is no baseline.

    Unless the baseline `is_trusted`, it may hold a fault, so each snapshot is also screened without it.
    """

    def __init__(
        self, diagnoser: SnapshotDiagnoser, references: Sequence[Reference], *, is_trusted: bool
    ) -> None:
        self.diagnoser, self.references, self.is_trusted = diagnoser, references, is_trusted
        self.healthy = diagnoser.model.card.healthy or "healthy"

    def describe_baseline_member(
        self, snapshot: Snapshot, previous_snapshots: Sequence[Snapshot]
    ) -> tuple[Assessment, Orders]:
        measurement = Assessment(
            snapshot.condition, self.healthy, "It is part of the baseline.", is_baseline=True
        )
        return _add_figures(measurement, snapshot), measure_orders(snapshot, previous_snapshots)

    def describe_stop(self, snapshot: Snapshot) -> tuple[Assessment, Orders]:
        condition = Condition.STOPPED if snapshot.arrays else Condition(snapshot.condition)
        measurement = _add_figures(Assessment(condition, UNKNOWN, NO_VIBRATION[condition]), snapshot)
        return measurement._replace(rpm=None), Orders()

    def assess_snapshot(
        self,
        snapshot: Snapshot,
        previous_snapshots: Sequence[Snapshot],
        at_speed: Callable[[float], Snapshot | None],
    ) -> tuple[Assessment, Orders]:
        """`previous_snapshots` are those of the running machine. `at_speed` measures it at another speed."""
        if not snapshot.arrays:
            return self.describe_stop(snapshot)
        if self.references:
            assessment, orders = self._compare_with_baseline(snapshot, previous_snapshots, at_speed)
        else:
            assessment = Assessment(snapshot.condition, UNKNOWN, NO_BASELINE, deviation=0.0)
            assessment, orders = (
                _add_figures(assessment, snapshot),
                measure_orders(snapshot, previous_snapshots),
            )
        if self.is_trusted or assessment.deviation is None:
            return assessment, orders
        screening = self.diagnoser.screen_snapshot(snapshot, previous_snapshots)
        if screening.fault and not assessment.confidence:
            assessment = assessment._replace(
                label=screening.fault,
                reason=screening.reason,
                confidence=screening.confidence,
                deviation=max(assessment.deviation, WARNING_INDEX),
            )
        return assessment, orders

    def _compare_with_baseline(
        self,
        snapshot: Snapshot,
        previous_snapshots: Sequence[Snapshot],
        at_speed: Callable[[float], Snapshot | None],
    ) -> tuple[Assessment, Orders]:
        reference = self._find_reference(snapshot.rpm)
        _require_comparable(snapshot, reference)
        aligned = snapshot.select_sensors(reference.sensors)
        change = aligned.arrays["level"] - reference.limits.level
        if np.isnan(change).all():  # only sensors that the baseline lacks are live
            return self.describe_stop(replace(snapshot, condition=Condition.DEAD_SENSOR, arrays={}))
        profile = snapshot.arrays["profile"].astype(np.float32)
        match = match_lines(profile, reference.lines, reference.rpm or ASSUMED_RPM, reference.step)
        stated_ratio = snapshot.rpm / reference.rpm if snapshot.rpm and reference.rpm else 1
        loudest, lines_lost = np.nanmax(change), match.matched_share < LINES_LOST
        live = change > min(loudest, 0) + STOPPED_DB
        aligned = aligned.select_sensors(reference.sensors, live)
        if loudest < STOPPED_DB + min(compute_speed_gain_db(stated_ratio), 0):
            return self.describe_stop(snapshot)
        if compute_speed_gap(stated_ratio, 1) > SAME_SPEED:
            return self._apply_limits(aligned, reference, stated_ratio, previous_snapshots)
        if loudest < QUIET_DB and lines_lost:
            return self.describe_stop(snapshot)
        if compute_speed_gap(match.ratio, 1) <= SAME_SPEED:
            ratio, is_louder = max(stated_ratio, match.ratio), loudest >= INDICATORS["level"].margin
            return self._apply_limits(
                aligned,
                reference,
                ratio,
                previous_snapshots,
                line_share=1 if is_louder else match.matched_share,
            )
        # The machine's own lines have moved, though its stated speed has not.
        bare = {key: array for key, array in aligned.arrays.items() if key not in ("measured", "samples")}
        rpm = reference.rpm and reference.rpm * match.ratio
        moved = (rpm and at_speed(rpm)) or replace(aligned, rpm=rpm, arrays=bare)
        nearest = self._find_reference(rpm)
        ratio = rpm / nearest.rpm if rpm and nearest.rpm else match.ratio
        at_detected_speed = self._apply_limits(
            moved.select_sensors(reference.sensors, live), nearest, ratio, previous_snapshots
        )
        at_stated_speed = self._apply_limits(aligned, reference, stated_ratio, previous_snapshots)
        # A bad fault has so many lines that some fit any speed. Its own line then shows the true one.
        return (
            at_stated_speed
            if _get_bearing_score(at_stated_speed[0]) > max(_get_bearing_score(at_detected_speed[0]), 1.5)
            else at_detected_speed
        )

    def _find_reference(self, rpm: float | None) -> Reference:
        return min(self.references, key=lambda reference: compute_speed_gap(reference.rpm, rpm))

    def _apply_limits(
        self,
        snapshot: Snapshot,
        reference: Reference,
        ratio: float,
        previous_snapshots: Sequence[Snapshot],
        *,
        line_share: float = 1,
    ) -> tuple[Assessment, Orders]:
        """`line_share` is how much of the baseline's lines it has, or NaN if the baseline has too few."""
        same_speed, measurement = (
            compute_speed_gap(ratio, 1) <= SAME_SPEED,
            measure_orders(snapshot, previous_snapshots),
        )
        # Averaged spectra and single ones have different noise, so neither has limits for the other.
        comparable = reference.averaged == ("samples" in snapshot.arrays)
        measured = measurement.measured if comparable else None
        evidence = reference.limits.compute_evidence(collect_indicators(snapshot, measured), ratio)
        if not same_speed:
            evidence = {name: score for name, score in evidence.items() if name in AT_ANY_SPEED}
        scores = [round(evidence[name], 3) if name in evidence else None for name in INDICATORS]
        deviation = combine_scores(get_family_scores(scores))
        finding = self.diagnoser.diagnose_snapshot(snapshot, measured, reference if same_speed else None)
        if _has_lost_machine(snapshot, reference, line_share, evidence) or (
            is_noise_or_hum(finding)
            and (line_share < LINES_LOST or (math.isnan(line_share) and deviation >= WARNING_INDEX))
        ):
            return self.describe_stop(snapshot)
        if same_speed and self.diagnoser.get_reliable_fault(finding):
            # What another site has recorded may show sooner than the limits can tell.
            deviation = max(deviation, WARNING_INDEX)
        label, reason, confidence = self._choose_label(finding, evidence, deviation)
        condition, dead = Condition.RUNNING, _list_dead_sensors(snapshot, reference)
        if not same_speed:
            condition = Condition.OTHER_SPEED
            change = f"{abs(ratio - 1):.0%} {'faster' if ratio > 1 else 'slower'}"
            if deviation < WARNING_INDEX:
                label, reason, confidence = (
                    UNKNOWN,
                    "Its level and its bearing's lines are within limits.",
                    None,
                )
            reason = f"It turns {change} than the baseline, so only some limits apply. {reason}"
        if dead:
            condition = Condition.DEAD_SENSOR
            reason = f"{', '.join(dead)} is dead or unplugged, and is left out. {reason}"
        assessment = Assessment(condition, label, reason, False, deviation, scores, confidence)
        return _add_figures(assessment, snapshot), measurement

    def _choose_label(
        self, finding: ClipDiagnosis | None, evidence: dict[str, float], deviation: float
    ) -> tuple[str, str, float | None]:
        """Returns the label, its reason and the confidence. A snapshot beyond the limits is never healthy."""
        if deviation < WARNING_INDEX:
            return self.healthy, "It is within the limits that were learned from the baseline.", None
        largest_rise = f"The largest rise is in {INDICATORS[max(evidence, key=evidence.__getitem__)].title}."
        classes = self.diagnoser.model.card.classes
        if finding and (fault := self.diagnoser.get_fault(finding)):
            confidence = round(float(finding.decision.confidence[0]), 3)
            return fault, f"{format_reason(finding, classes)} {largest_rise}", confidence
        if finding and finding.decision.reason[0] == Reason.AMBIGUOUS:
            return UNKNOWN, f"{format_reason(finding, classes)} {largest_rise}", None
        return UNKNOWN, f"It has changed, but not clearly like any known fault. {largest_rise}", None


def _add_figures(assessment: Assessment, snapshot: Snapshot) -> Assessment:
    level, velocity = snapshot.level, snapshot.velocity
    return assessment._replace(
        rpm=snapshot.rpm and round(snapshot.rpm, 1),
        rms=None if level is None else float(f"{10 ** (level / 20):.4g}"),
        velocity=velocity and float(f"{velocity:.4g}"),
        time_of_day=snapshot.time_of_day,
    )


def _has_lost_machine(
    snapshot: Snapshot, reference: Reference, line_share: float, evidence: dict[str, float]
) -> bool:
    """Returns whether the machine's lines are gone, with only hum or noise in their place."""
    if not line_share < LINES_LOST or any(evidence.get(name, 0) >= 1 for name in (*BEARING_LINES, "impacts")):
        return False
    profiles = (dilate_profile(snapshot.arrays["profile"].astype(np.float32)), reference.lines)
    height, usual_height = (sum_machine_lines(profile, reference.step) for profile in profiles)
    return height < usual_height / 2


def _get_bearing_score(assessment: Assessment) -> float:
    scores = dict(zip(INDICATORS, assessment.evidence, strict=True))
    return max(scores[name] or 0 for name in BEARING_LINES)


def _list_dead_sensors(snapshot: Snapshot, reference: Reference) -> list[str]:
    return [name for name, live in zip(reference.names, snapshot.live, strict=True) if name and not live]


def _require_comparable(snapshot: Snapshot, reference: Reference) -> None:
    if not (
        is_same_rate(snapshot.rate, reference.rate)
        and is_same_rate(snapshot.model_rate, reference.model_rate)
    ):
        raise FedslimError(f"its rate is {snapshot.rate:g} Hz, but the baseline's is {reference.rate:g} Hz.")
    if not set(snapshot.sensors) & set(reference.sensors):
        baseline_names = ", ".join(filter(None, reference.names))
        raise FedslimError(
            f"it has none of the baseline's channels ({baseline_names}). Choose one with --channels."
        )
