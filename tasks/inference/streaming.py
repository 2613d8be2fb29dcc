"""Streams a clip's windows through an exported model."""

import math
from collections.abc import Iterator

import numpy as np

from tasks.data.task import Clip
from tasks.diagnosis.clips import SEGMENT_WINDOWS, ClipDiagnoser, Segments
from tasks.diagnosis.evidence import Evidence
from tasks.errors import FedslimError
from tasks.features.fingerprint import compute_sensor_fingerprints
from tasks.features.frames import BATCH_SAMPLES, LONG_FRAME_SAMPLES, OrderFeatureExtractor
from tasks.inference.model_file import ModelFile
from tasks.signal.spectra import DB_PER_LOG_POWER, MAX_LEVEL_DB, standardise_rows
from tasks.threads import map_in_threads


class StreamingDiagnoser(ClipDiagnoser):
    """Diagnoses clips of any length with an exported model, in batches of windows.

    If the extractor's sensors or rate are not the model's, the network is skipped and symptoms decide.
    """

    def __init__(self, model: ModelFile, extractor: OrderFeatureExtractor) -> None:
        model = model.select_rate(extractor.rate)
        card, knowledge = model.card, model.knowledge
        self.model, self.window = model, card.window
        self.uses_network = (tuple(extractor.sensors), extractor.rate) == (card.channels, card.sample_rate)
        if knowledge and not self.uses_network:
            knowledge = knowledge.drop_fingerprints(len(extractor.sensors))
        super().__init__(knowledge, extractor, reads_symptoms=model.reads_symptoms)

    def classify_symptoms(self, symptoms: np.ndarray) -> np.ndarray:
        return self.model.classify_symptoms(symptoms)

    def compute_segments(self, clip: Clip) -> Segments:
        parts, starts, step = [], [], SEGMENT_WINDOWS if self.knowledge else 1
        has_long_frames = self.model.card.frame_windows * self.window > LONG_FRAME_SAMPLES
        map_batches = map if has_long_frames else map_in_threads
        for window_starts, evidence in map_batches(self._evaluate_batch, self._read_batches(clip)):
            if not np.isfinite(evidence.probabilities).all() or not (evidence.level < MAX_LEVEL_DB).all():
                raise FedslimError(f"{clip.name}: its values are too large for a finite answer.")
            parts.append(evidence.average_groups(step) if self.knowledge else evidence)
            starts.append(window_starts[::step][: len(parts[-1])])
        if not parts:
            raise FedslimError(f"{clip.name}: it is flat, as from a dead or unplugged sensor.")
        boundaries = np.concatenate([*starts, [clip.span.intervals[-1][1]]])
        return Segments(Evidence.concatenate(parts), boundaries / self.extractor.rate)

    def _evaluate_batch(self, batch: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, Evidence]:
        """Replaces the samples of a batch from `_read_batches` by a row of evidence for each window."""
        (starts, samples), class_count = batch, len(self.model.card.classes)
        if self.uses_network and not self.reads_symptoms:
            probabilities, fingerprints = self.model.run(samples)
        else:
            probabilities = np.full((len(samples), class_count), 1 / class_count, np.float32)
            fingerprints = samples[:, :, :0]
            if self.knowledge:
                fingerprints = compute_sensor_fingerprints(standardise_rows(samples))
        with np.errstate(all="ignore"):
            power = samples.var(2)
        present, window_counts = (power > 0).astype(np.float32), np.ones((len(samples), 1), np.float32)
        level = np.log(power + 1e-36) * DB_PER_LOG_POWER
        return starts, Evidence(probabilities, fingerprints, present, window_counts, level)

    def _read_batches(self, clip: Clip) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the start indices of consecutive windows, and (windows, sensors, samples), 0 if absent."""
        window, sensors, columns = self.window, self.extractor.sensors, list(clip.columns.values())
        # A machine's file measures a whole frame in every call, however few windows that has.
        min_segments = math.ceil(self.model.card.frame_windows / SEGMENT_WINDOWS)
        segment_count = max(BATCH_SAMPLES // (window * len(sensors) * SEGMENT_WINDOWS), min_segments)
        batch_size = SEGMENT_WINDOWS * segment_count
        for first, stop in clip.span.intervals:
            for start in range(first, stop - window + 1, batch_size * window):
                count = min(batch_size, (stop - start) // window)
                samples = clip.recording.read(start, start + count * window, columns)
                samples = samples.reshape(-1, count, window)
                batch = np.zeros((count, len(sensors), window), np.float32)
                batch[:, [sensors.index(sensor) for sensor in clip.columns]] = samples.transpose(1, 0, 2)
                # A window can be shorter than the runs that the reader marks as flat.
                if (is_varying := (samples != samples[..., :1]).any(2).all(0)).any():
                    yield (start + window * np.arange(count))[is_varying], batch[is_varying]
