"""Scores a final model on a site's or the server's test recordings. Nothing else touches those."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tasks.data.task import SERVER, TEST, Clip
from tasks.data.windows import WindowArrays, count_distinct_windows, draw_windows
from tasks.diagnosis.clips import SEGMENT_WINDOWS, ClipDiagnoser, Segments
from tasks.diagnosis.decision import Decision
from tasks.diagnosis.evidence import Evidence
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.features.fingerprint import compute_sensor_fingerprints
from tasks.models.stored import StoredNetwork
from tasks.randomness import create_rng
from tasks.scores import ConfusionMatrix
from tasks.training.site_data import SiteData

MAX_TEST_FRAMES, BASELINE_WINDOWS = 12, 48
HIGH_CONFIDENCE = 0.9
UNKNOWN_ANSWER, NAMED, NAMED_CONFIDENTLY = range(3)


@dataclass
class ConfusionCounts:
    """Counts by true class and most probable class. They can be summed over sites."""

    windows: ConfusionMatrix
    recordings: np.ndarray  # the third axis is UNKNOWN_ANSWER, NAMED or NAMED_CONFIDENTLY

    @classmethod
    def create_empty(cls, class_count: int) -> ConfusionCounts:
        """Returns counts of zero."""
        shape = class_count, class_count
        return cls(np.zeros(shape, np.int64), np.zeros((*shape, 3), np.int64))

    def __add__(self, other: ConfusionCounts) -> ConfusionCounts:
        return ConfusionCounts(self.windows + other.windows, self.recordings + other.recordings)

    def add_decision(self, label: int, decision: Decision, count: int = 1) -> None:
        """Adds `count` recordings of the true class `label`, decided as in the first row of `decision`."""
        level = int(decision.label[0] >= 0) + int(decision.confidence[0] >= HIGH_CONFIDENCE)
        self.recordings[label, decision.probabilities[0].argmax(), level] += count


@dataclass(frozen=True)
class _ClipWindows:
    windows: WindowArrays
    fingerprints: np.ndarray
    distinct_count: float  # the samples that the overlapping windows cover, over the window length


@dataclass
class TestSet:
    """A site's test clips. With `drops_a_sensor`, each window with several sensors loses a random one."""

    __test__ = False
    site: SiteData
    drops_a_sensor: bool = False
    _cache: dict[int, _ClipWindows] = field(default_factory=dict)

    @property
    def clips(self) -> list[Clip]:
        return self.site.splits.test

    def get_windows(self, clip: Clip) -> _ClipWindows:
        """Returns the cached windows and fingerprints of a test clip or a baseline clip."""
        if (key := id(clip)) not in self._cache:
            task, settings = self.site.task, self.site.settings
            if any(clip is healthy for healthy in self.site.extractor.healthy):
                clip = replace(clip, window_count=min(clip.span.count_windows(task.window), BASELINE_WINDOWS))
            windows = draw_windows([clip], task, settings.seed, settings.scored_snr_db)
            count = count_distinct_windows(clip, task.window, settings.seed)
            self._cache[key] = _ClipWindows(windows, compute_sensor_fingerprints(windows.samples), count)
        return self._cache[key]

    @cached_property
    def sensor_dropout_masks(self) -> list[np.ndarray]:
        """For each clip, (windows, sensors) with False for the sensor that each window loses."""
        by_clip = [np.asarray(self.get_windows(clip).windows.samples.any(2)) for clip in self.clips]
        present = np.concatenate(by_clip)
        draws = create_rng(self.site.settings.seed, "dropped sensor").random(present.shape) * present
        dropped = (draws == draws.max(1, keepdims=True)) & (present.sum(1, keepdims=True) > 1)
        return np.split(~dropped, np.cumsum(list(map(len, by_clip)))[:-1])

    def compute_confusion_counts(
        self, network: StoredNetwork, knowledge: DiagnosisParameters | None
    ) -> dict[str, ConfusionCounts]:
        """Returns the counts by the site whose machine was tested, or under `test` for the server's clips.

        Windows are scored one by one, as in the papers. Symptoms need a longer frame, so where they are
        measured, each window counts as its recording's most probable class.
        """
        site, classes = self.site, self.site.task.classes
        by_site: dict[str, ConfusionCounts] = {}
        diagnoser = _TestSetDiagnoser(self, network, knowledge)
        for index, clip in enumerate(self.clips):
            diagnoser.masks = {id(clip): self.sensor_dropout_masks[index]} if self.drops_a_sensor else {}
            if diagnoser.reads_symptoms and clip.machine.rpm and diagnoser.extractor.get_framing_error(clip):
                continue
            finding = diagnoser.diagnose(clip, MAX_TEST_FRAMES, site.settings.scored_snr_db)
            label, predicted = classes.index(clip.label), diagnoser.predictions[id(clip)]
            if finding.frames:
                predicted = np.full(len(predicted), finding.decision.probabilities[0].argmax())
            site_name = clip.scoring_site or (TEST if site.name == SERVER else site.name)
            counts = by_site.setdefault(site_name, ConfusionCounts.create_empty(len(classes)))
            counts.windows[label] += np.bincount(predicted, minlength=len(classes))
            counts.add_decision(label, finding.decision)
        return by_site

    def compute_accuracy(self, networks: list[StoredNetwork], masks: list[np.ndarray]) -> float | None:
        """Returns the networks' pooled window accuracy, using the sensors in each clip's mask, or None."""
        is_correct = []
        for clip, mask in zip(self.clips, masks, strict=True):
            cached = self.get_windows(clip)
            samples = cached.windows.samples * mask[..., None]
            if (rows := samples.any((1, 2))).any():
                for network in networks:
                    probabilities = network.predict_probabilities(samples[rows], cached.fingerprints[rows])
                    is_correct.append(probabilities.argmax(1) == cached.windows.labels[rows])
        return float(np.concatenate(is_correct).mean()) if is_correct else None

    @property
    def independent_window_counts(self) -> dict[str, int]:
        """For each class, how many test windows there could be without overlap."""
        counts = dict.fromkeys(self.site.task.classes, 0)
        for clip in self.clips:
            counts[clip.label] += min(clip.span.count_windows(self.site.task.window), clip.window_count)
        return counts


class _TestSetDiagnoser(ClipDiagnoser):
    """Diagnoses clips from a test set's windows. `masks` and `predictions` are keyed by a clip's id."""

    def __init__(self, tests: TestSet, network: StoredNetwork, knowledge: DiagnosisParameters | None) -> None:
        extractor = tests.site.extractor
        # A recording with no speed gets no baseline, as in `predict` with no options.
        if not all(clip.machine.rpm for clip in extractor.healthy):
            extractor = replace(extractor, healthy=[clip for clip in extractor.healthy if clip.machine.rpm])
        super().__init__(knowledge, extractor, reads_symptoms=network.spec.model == "symptoms")
        self.tests, self.network = tests, network
        self.masks: dict[int, np.ndarray] = {}
        self.predictions: dict[int, np.ndarray] = {}

    def compute_segments(self, clip: Clip) -> Segments:
        cached = self.tests.get_windows(clip)
        samples = cached.windows.samples
        if id(clip) in self.masks:
            samples = samples * self.masks[id(clip)][..., None]
        count, present = len(samples), samples.any(2).astype(np.float32)
        probabilities = np.zeros((count, 1), np.float32)
        if not self.reads_symptoms:
            probabilities = self.network.predict_probabilities(samples, cached.fingerprints)
        self.predictions[id(clip)] = probabilities.argmax(1)
        weights = np.full((count, 1), cached.distinct_count / count, np.float32)
        evidence = Evidence(probabilities, cached.fingerprints, present, weights, cached.windows.levels)
        evidence = evidence.average_groups(round(SEGMENT_WINDOWS * count / cached.distinct_count))
        boundaries = np.linspace(clip.span.intervals[0][0], clip.span.intervals[-1][1], len(evidence) + 1)
        return Segments(evidence, boundaries / self.extractor.get_window_rate(clip))

    def classify_symptoms(self, symptoms: np.ndarray) -> np.ndarray:
        return self.network.predict_probabilities(symptoms[:, None].astype(np.float32))
