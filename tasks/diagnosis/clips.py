"""Diagnoses a clip as a whole and segment by segment, using its speed, bearing and baseline if known."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from tasks.data.task import Clip
from tasks.diagnosis.decision import Decision, Reason, classify_evidence
from tasks.diagnosis.evidence import Evidence
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.diagnosis.prototypes import Prototypes
from tasks.errors import FedslimError
from tasks.features.frames import FrameFeatures, OrderFeatureExtractor
from tasks.features.subsampling import subsample_evenly
from tasks.features.symptoms import IMPACTS, RACES, SYMPTOMS, Baseline

SEGMENT_WINDOWS = 8
MAX_BASELINE_CLIPS, BASELINE_PROTOTYPE_COUNT = 16, 3
DECISION_BATCH_SIZE = 32


@dataclass(frozen=True)
class Segments:
    """A clip's evidence, with one row for each group of about SEGMENT_WINDOWS windows."""

    evidence: Evidence
    starts: np.ndarray  # (segments + 1,): each start in seconds, then the last segment's end


@dataclass(frozen=True)
class ClipDiagnosis:
    """The decision on one clip, with the intermediate results that explain it."""

    decision: Decision  # a single row
    evidence: Evidence  # the row that `decision` was computed from
    segments: Segments
    segment_labels: np.ndarray  # (segments,): class indices, or -1 for unknown
    starts_at: float | None = None  # in seconds, if the answer holds for only a part
    frames: FrameFeatures | None = None
    baseline: Baseline | None = None
    rpm: float | None = None  # as the signal shows it
    is_rpm_contradicted: bool = False  # whether `rpm` replaced the nominal speed


class ClipDiagnoser(ABC):
    """The diagnosis that evaluation and inference share. A subclass runs the network."""

    def __init__(
        self, knowledge: DiagnosisParameters | None, extractor: OrderFeatureExtractor, *, reads_symptoms: bool
    ) -> None:
        self.knowledge, self.extractor, self.reads_symptoms = knowledge, extractor, reads_symptoms
        self._by_baseline: dict[tuple[int, ...], DiagnosisParameters] = {}

    @abstractmethod
    def compute_segments(self, clip: Clip) -> Segments:
        """Runs the network and the fingerprint over the clip."""

    @abstractmethod
    def classify_symptoms(self, symptoms: np.ndarray) -> np.ndarray:
        """Runs a `symptoms` network: maps (rows, symptoms) to probabilities of (rows, classes)."""

    def compute_baseline_prototypes(
        self, healthy: list[Clip], scale: np.ndarray
    ) -> tuple[Prototypes, np.ndarray]:
        """Returns the prototypes of a machine's `healthy` clips, and each sensor's highest level in dB."""
        clips = subsample_evenly(healthy, MAX_BASELINE_CLIPS)
        parts = [self.compute_segments(clip).evidence for clip in clips]
        # Each clip is split into thirds, so that the prototypes' radii cover the machine's drift.
        rows = Evidence.concatenate([part.average_groups(math.ceil(len(part) / 3)) for part in parts])
        zeros, symptoms = np.zeros(len(rows), int), np.zeros((len(rows), 2, len(SYMPTOMS)))
        means, present, windows = rows.fingerprint, rows.present, rows.windows[:, 0]
        prototypes = Prototypes(zeros, zeros, zeros + 1.0, windows, means, present, zeros * 1.0, symptoms)
        max_level = np.where(present > 0, rows.level, -400).max(0)
        return prototypes.cluster(BASELINE_PROTOTYPE_COUNT, scale), max_level

    def get_machine_knowledge(self, clip: Clip) -> DiagnosisParameters | None:
        """Returns `knowledge` with the baseline of the clip's machine added, if it has one. It is cached."""
        if self.knowledge is None or not (healthy := self.extractor.select_baseline_clips(clip.machine)):
            return self.knowledge
        if (key := tuple(map(id, healthy))) not in self._by_baseline:
            prototypes, level = self.compute_baseline_prototypes(healthy, self.knowledge.scale)
            self._by_baseline[key] = self.knowledge.add_baseline(prototypes, level)
        return self._by_baseline[key]

    def diagnose(
        self, clip: Clip, max_frame_count: int | None = None, snr_db: float | None = None
    ) -> ClipDiagnosis:
        """Diagnoses `clip` from up to `max_frame_count` frames, to which `snr_db` adds white noise.

        A run of faulty segments can override the decision on the whole clip, and then sets `starts_at`.
        """
        segments, extractor, frames = self.compute_segments(clip), self.extractor, None
        if self.knowledge or self.reads_symptoms:
            frames = extractor.extract_frames(clip, max_frame_count, snr_db=snr_db)
        if self.reads_symptoms and frames is None:
            error = extractor.get_framing_error(clip)
            raise FedslimError(f"{clip.name}: the model reads symptoms, but {error}.")
        rpm, is_contradicted = extractor.estimate_rpm(clip, frames) if frames else (None, False)
        if is_contradicted:
            clip = replace(clip, machine=replace(clip.machine, rpm=rpm))
            frames = extractor.extract_frames(clip, max_frame_count, snr_db=snr_db) or frames
        knowledge = self.get_machine_knowledge(clip)
        baseline = extractor.compute_baseline(clip) if frames else None

        def classify_range(start: int, stop: int) -> tuple[Decision, Evidence]:
            evidence = segments.evidence[start:stop].average()
            if frames:
                symptoms = frames.select_interval(*segments.starts[[start, stop]]).compute_symptoms(baseline)
                evidence = replace(evidence, symptoms=symptoms, against_baseline=bool(baseline))
            return self.classify_rows(knowledge, evidence), evidence

        rows = segments.evidence
        if frames:
            nearest = frames.find_nearest((segments.starts[:-1] + segments.starts[1:]) / 2)
            symptoms = frames.compute_symptoms(baseline, pooled=False)[nearest]
            rows = replace(rows, symptoms=symptoms, against_baseline=bool(baseline))
        overall, evidence = classify_range(0, len(rows))
        labels = overall.label
        if len(rows) > 1:
            batches = (rows[i : i + DECISION_BATCH_SIZE] for i in range(0, len(rows), DECISION_BATCH_SIZE))
            labels = np.concatenate([self.classify_rows(knowledge, batch).label for batch in batches])
        result = ClipDiagnosis(
            overall, evidence, segments, labels, None, frames, baseline, rpm, is_contradicted
        )
        if knowledge and knowledge.healthy.any():
            healthy = int(knowledge.healthy.argmax())
            for start, stop in _find_abnormal_runs(labels, healthy):
                decision, evidence = classify_range(start, stop)
                is_sustained = stop - start >= len(labels) / 5
                if frames and decision.reason[0] == Reason.SYMPTOMS:
                    frame_count = len(frames.select_interval(*segments.starts[[start, stop]]).centres)
                    # Impacts at no bearing order that end well before the clip does are external knocks.
                    has_ended = len(labels) - stop >= min(2, len(labels) / 5)
                    is_transient = has_ended and evidence.symptoms[0].argmax() == IMPACTS
                    is_sustained = is_sustained and frame_count >= 2 and not is_transient
                if _should_override(decision, evidence, overall, healthy, is_sustained):
                    starts_at = float(segments.starts[start])
                    return replace(result, decision=decision, evidence=evidence, starts_at=starts_at)
        return result

    def classify_rows(self, knowledge: DiagnosisParameters | None, evidence: Evidence) -> Decision:
        """Returns a decision for each row of `evidence`. Without `knowledge`, none is `unknown`."""
        if knowledge:
            return classify_evidence(knowledge, evidence)
        scores = self.classify_symptoms(evidence.symptoms) if self.reads_symptoms else evidence.probabilities
        return Decision(scores, scores.argmax(1), scores.max(1), np.full(len(scores), Reason.LIKELIEST))


def _find_abnormal_runs(labels: np.ndarray, healthy: int) -> list[tuple[int, int]]:
    """Returns (start, stop) of the 3 longest runs of labels other than `healthy`, if 10% are `healthy`."""
    is_healthy = labels == healthy
    edges = np.flatnonzero(np.diff(np.r_[True, is_healthy, True])).reshape(-1, 2)
    runs = sorted(edges.tolist(), key=lambda run: run[0] - run[1])[:3] if is_healthy.mean() >= 0.1 else []
    # An `unknown` segment at the edge of a run may be partly healthy, and is trimmed.
    return [
        (
            start + (labels[start] < 0 and stop - start > 2),
            stop - (labels[stop - 1] < 0 and stop - start > 2 and stop < len(labels)),
        )
        for start, stop in runs
    ]


def _should_override(
    run: Decision, evidence: Evidence, overall: Decision, healthy: int, is_sustained: bool
) -> bool:
    """Whether the decision on a `run` replaces the `overall` one. A short run needs stronger evidence."""
    label, overall_label = int(run.label[0]), int(overall.label[0])
    if label == healthy or overall_label not in (healthy, -1, label):
        return False
    has_race_line = evidence.symptoms is not None and evidence.symptoms[0, RACES].sum() > 0.9
    return is_sustained or has_race_line or run.reason[0] in (Reason.FINGERPRINT, Reason.LOUD)
