"""Writes a model as one ONNX file of standard operators: raw samples in, a diagnosis out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper

from tasks.array_api import Array
from tasks.data.rates import list_window_rates
from tasks.data.task import Task
from tasks.diagnosis.decision import Reason, classify_evidence
from tasks.diagnosis.evidence import Evidence
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.export.graph import Graph
from tasks.export.int8 import store_as_int8
from tasks.export.networks import trace_logits
from tasks.export.tracing import Traced, build_model, count_rows, trace_constant, trace_input
from tasks.features.fingerprint import compute_fingerprint
from tasks.inference.metadata import ModelCard
from tasks.models.stored import StoredNetwork, softmax
from tasks.signal.hum import detect_hum
from tasks.signal.spectra import MAX_LEVEL_DB, standardise_with_level

BATCHED_OUTPUTS = ("probabilities", "fingerprint")  # these have a row for each window


@dataclass(frozen=True)
class InputFeatures:
    """A graph's input, and the features that take no learning. Each has a row for each window."""

    samples: Traced
    standardised: Traced
    present: Array  # (windows, sensors): 1 for a sensor that isn't flat
    level: Array
    fingerprints: Array
    is_finite: Array  # (windows, 1): 1 if no sample is NaN, infinite or too large to be squared
    is_hum: Array  # (1, sensors), of all the windows as one recording

    @classmethod
    def trace(cls, shape: tuple[int, int, int], rates: Sequence[float]) -> InputFeatures:
        """Starts a graph whose input is (windows, sensors, window). The rates share the sensors equally."""
        samples, (_, sensor_count, window) = trace_input(Graph(), "samples", shape), shape
        group_size = sensor_count // len(rates)
        standardised, level = standardise_with_level(samples)
        present, rows = (np.max(standardised, 2) > 0).astype(np.float32), standardised
        if len(rates) > 1:  # a window fills the sensors of one rate, so the silent ones need no fingerprint
            rows = np.sum(standardised.reshape(-1, len(rates), group_size * window), 1)
        fingerprints = compute_fingerprint(rows.reshape(-1, window))
        fingerprints = np.concatenate(
            [fingerprints.reshape(-1, group_size, fingerprints.shape[1])] * len(rates), 1
        )
        is_finite = np.min((level < MAX_LEVEL_DB).astype(np.float32), 1, keepdims=True)  # NaN compares false
        signals: Array = np.swapaxes(samples, 0, 1).reshape(sensor_count, -1)
        sample_count = (count_rows(samples) * window).astype(np.float32)
        starts = range(0, sensor_count, group_size)
        groups = [signals[start : start + group_size] for start in starts] if len(rates) > 1 else [signals]
        is_hum = [detect_hum(group, sample_count, rate) for group, rate in zip(groups, rates, strict=True)]
        hum_mask = np.concatenate(is_hum).reshape(1, -1)
        return cls(samples, standardised, present, level, fingerprints, is_finite, hum_mask)

    def mask_probabilities(self, probabilities: Array) -> Array:
        """Makes all classes equally likely in a window that is flat or not finite."""
        has_signal = np.max(self.present, 1, keepdims=True) * self.is_finite > 0
        return np.where(has_signal, probabilities, 1 / probabilities.shape[1])

    def build_evidence(self, probabilities: Array) -> Evidence:
        """Takes all the windows of a call as one recording."""
        windows = np.max(self.present, 1, keepdims=True)
        return Evidence(probabilities, self.fingerprints, self.present, windows, self.level).average()


def _store_table(graph: Graph, table: np.ndarray) -> Array:
    """Stores an array. Where it has a row for each sensor, the empty ones of absent sensors are left out."""
    if table.ndim < 3 or (is_filled := table.any(2)).mean() > 0.8:
        return trace_constant(graph, table)
    rows: Array = trace_constant(graph, np.concatenate([0 * table[0, :1], table[is_filled]]))
    return np.take(rows, (is_filled.cumsum().reshape(is_filled.shape) * is_filled).astype(np.int32), 0)


def trace_decision(
    features: InputFeatures,
    knowledge: DiagnosisParameters,
    evidence: Evidence,
    extra_arrays: Mapping[str, np.ndarray] = {},
) -> dict[str, Array]:
    """Returns the decision's outputs, and those from which `predict` reads what the decision rests on.

    `predict` drops flat, non-finite and humming stretches before it decides. A file gets them as they come,
    and answers that the machine is not running.
    """
    graph = features.samples.graph
    arrays = {name: _store_table(graph, table) for name, table in {**vars(knowledge), **extra_arrays}.items()}
    traced_knowledge = replace(knowledge, **{name: arrays[name] for name in vars(knowledge)})
    decision = classify_evidence(traced_knowledge, evidence)
    is_valid = np.min(features.is_finite, 0) * np.max(evidence.present, 1) > 0
    has_vibration = np.max(evidence.present - features.is_hum, 1) > 0
    # A motor's current is hum too, and matches the recordings that the model was trained on.
    is_running = is_valid & (has_vibration | np.equal(decision.reason, Reason.FINGERPRINT.value))
    return {
        "label": np.where(is_running, decision.label, -1),
        "confidence": np.where(is_running, decision.confidence, 0),
        "reason": np.where(is_running, decision.reason, Reason.NOT_RUNNING.value),
        "scores": np.where(is_running[:, None], decision.probabilities, 1 / len(knowledge.healthy)),
        "knowledge": np.concatenate([array.reshape(-1) for array in arrays.values()], 0),
        "fingerprint": features.fingerprints,
    }


def serialise_model(graph: Graph, outputs: Mapping[str, Array], card: ModelCard) -> bytes:
    """Returns the ONNX file that computes `outputs`, with `card` as its metadata."""
    model = build_model(graph, outputs, BATCHED_OUTPUTS)
    store_as_int8(model.graph)
    helper.set_model_props(model, card.to_props())
    return bytes(model.SerializeToString())


def to_onnx(network: StoredNetwork, task: Task, knowledge: DiagnosisParameters | None = None) -> bytes:
    """Returns a run's `model.onnx`. Without `knowledge`, its only output is `probabilities`."""
    shapes = {name: value.shape for name, value in vars(knowledge).items()} if knowledge else {}
    card = ModelCard(
        classes=task.classes,
        sample_rate=task.sample_rate,
        window=task.window,
        channels=task.sensors,
        healthy=task.healthy,
        slow_rates=task.slow_rates,
        knowledge=shapes,
    )
    if network.spec.model == "symptoms":
        symptoms = trace_input(Graph(), "symptoms", (2, network.spec.window))[:, None]
        probabilities = softmax(trace_logits(network, symptoms, None, None))
        return serialise_model(symptoms.graph, {"probabilities": probabilities}, card)
    features = InputFeatures.trace(
        (2, len(task.sensors), task.window), list_window_rates(task.sample_rate, task.slow_rates)
    )
    logits = trace_logits(network, features.standardised, features.present, features.fingerprints)
    outputs = {"probabilities": features.mask_probabilities(softmax(logits))}
    if knowledge:
        outputs |= trace_decision(features, knowledge, features.build_evidence(outputs["probabilities"]))
    return serialise_model(features.samples.graph, outputs, card)
