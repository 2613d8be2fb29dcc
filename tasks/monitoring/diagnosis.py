"""Asks the model about a snapshot's stored measurements, with a baseline or without one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tasks.data.labels import is_healthy_label
from tasks.diagnosis.clips import ClipDiagnosis, Segments
from tasks.diagnosis.decision import UNKNOWN, Reason
from tasks.diagnosis.evidence import Evidence
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.diagnosis.reasons import format_reason
from tasks.features import orders
from tasks.features.frames import MIN_ROTATION_LOG_SNR
from tasks.features.symptoms import RACES, SYMPTOMS, Baseline, compute_symptoms
from tasks.inference.model_file import ModelFile
from tasks.monitoring.envelope import measure_orders
from tasks.monitoring.reference import Reference, StoredDiagnoser
from tasks.monitoring.snapshot import Snapshot


class Screening(NamedTuple):
    """What the model makes of a snapshot with no baseline, as `predict` would."""

    is_idle: bool = False
    fault: str | None = None  # `unknown` for a clear line at a race's order that no class explains
    reason: str = ""
    confidence: float | None = None


def is_noise_or_hum(finding: ClipDiagnosis | None) -> bool:
    """A snapshot that is shorter than the model's window has no fingerprint, which would pass for noise."""
    return bool(
        finding and finding.evidence.fingerprint.any() and finding.decision.reason[0] == Reason.NOT_RUNNING
    )


def has_rotation(measured: np.ndarray | None) -> bool:
    """Returns whether any sensor of (sensors, COLUMNS) has clear lines at the shaft's stated speed."""
    return measured is not None and bool((measured[:, orders.ROTATION] >= MIN_ROTATION_LOG_SNR).any())


class SnapshotDiagnoser:
    def __init__(self, model: ModelFile) -> None:
        self.model = model
        self._get_diagnoser = cache(partial(StoredDiagnoser, model))

    def diagnose_snapshot(
        self, snapshot: Snapshot, measured: np.ndarray | None, reference: Reference | None
    ) -> ClipDiagnosis | None:
        """`measured` is (sensors, COLUMNS). Returns None if the snapshot has nothing that the model reads."""
        diagnoser, stored = self._get_diagnoser(snapshot.sensors, snapshot.model_rate), snapshot.evidence
        knowledge = reference.knowledge if reference else diagnoser.knowledge
        if measured is None and (stored is None or self.model.reads_symptoms):
            return None
        if stored is None and knowledge is None and not self.model.reads_symptoms:
            return None
        evidence = (
            stored.average() if stored else self._build_empty_evidence(len(snapshot.sensors), knowledge)
        )
        if measured is not None:
            baseline = reference.baseline if reference else None
            shares = _compute_symptoms(measured, baseline)
            evidence = replace(evidence, symptoms=shares, against_baseline=bool(baseline))
        decision = diagnoser.classify_rows(knowledge, evidence)
        return ClipDiagnosis(decision, evidence, Segments(evidence, np.empty(0)), decision.label)

    def _build_empty_evidence(self, sensor_count: int, knowledge: DiagnosisParameters | None) -> Evidence:
        class_count, feature_count = (
            len(self.model.card.classes),
            knowledge.scale.shape[-1] if knowledge else 1,
        )
        absent = np.zeros((1, sensor_count), np.float32)
        return Evidence(
            np.full((1, class_count), 1 / class_count),
            np.zeros((1, sensor_count, feature_count)),
            absent,
            np.ones((1, 1)),
            absent,
        )

    def get_fault(self, finding: ClipDiagnosis) -> str | None:
        """Returns the class that the model names, unless that is a healthy one."""
        card, index = self.model.card, finding.decision.label[0]
        if index < 0 or card.classes[index] == card.healthy or is_healthy_label(card.classes[index]):
            return None
        return card.classes[index]

    def get_reliable_fault(self, finding: ClipDiagnosis | None) -> str | None:
        """Returns the same, but only from a model that can also answer `unknown` and `healthy`."""
        return (
            self.get_fault(finding) if finding and self.model.knowledge and self.model.card.healthy else None
        )

    def screen_snapshot(self, snapshot: Snapshot, previous_snapshots: Sequence[Snapshot]) -> Screening:
        """Checks a snapshot for the baseline. A short one is averaged with `previous_snapshots`."""
        if not snapshot.arrays or snapshot.is_below_resolution:
            return Screening(is_idle=True)
        measured = measure_orders(snapshot, previous_snapshots).measured
        finding = self.diagnose_snapshot(snapshot, measured, None)
        if finding and (fault := self.get_reliable_fault(finding)):
            confidence = round(float(finding.decision.confidence[0]), 3)
            return Screening(False, fault, format_reason(finding, self.model.card.classes), confidence)
        if measured is None:
            return Screening()
        shares = _compute_symptoms(measured, None)[0]
        if shares[RACES].sum() > 0.5:
            return Screening(False, UNKNOWN, f"It shows {list(SYMPTOMS.values())[shares.argmax()]}.")
        return Screening(is_idle=is_noise_or_hum(finding) and not has_rotation(measured))


def _compute_symptoms(measured: np.ndarray, baseline: Baseline | None) -> np.ndarray:
    present = (~np.isnan(measured[None, :, orders.LEVEL])).astype(np.float32)
    return compute_symptoms(
        np.nan_to_num(measured[None]), present, baseline or Baseline.create_default(len(measured))
    )
