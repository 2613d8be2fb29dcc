"""Writes one machine's own ONNX file, with its speed, bearing and baseline built in."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import onnx

from tasks.array_api import Array
from tasks.errors import FedslimError
from tasks.export.embedding import embed_model
from tasks.export.int8 import restore_float_weights
from tasks.export.model_export import InputFeatures, serialise_model, trace_decision
from tasks.export.tracing import Traced, apply_operator, count_rows
from tasks.features import orders
from tasks.features.frames import OrderFeatureExtractor, get_framing_error
from tasks.features.orders import MAX_FRAME_SAMPLES, MIN_TURNS
from tasks.features.symptoms import Baseline, compute_symptoms
from tasks.files import FORMAT_VERSION, write_atomically
from tasks.inference.diagnoser import Diagnoser
from tasks.inference.model_file import BASELINE_ARRAYS, ModelFile
from tasks.inference.streaming import StreamingDiagnoser
from tasks.kinematics.machine import Machine
from tasks.readers import Signal
from tasks.signal.hum import detect_hum

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 100, 1_000_000
# More lenient than the test of a recording, so that a sensor near that limit isn't dropped now and then.
MAX_BASELINE_HUM_RESIDUAL = 0.3


def _require_supported_rate(rate: float) -> None:
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise FedslimError(
            f"The sample rate is {rate:g} Hz; a machine's file takes {MIN_SAMPLE_RATE:,} to "
            f"{MAX_SAMPLE_RATE:,} Hz. Check --sample-rate."
        )


def _build_device_diagnoser(diagnoser: Diagnoser) -> StreamingDiagnoser:
    """Reads the baseline at the device's rate. Unless that is the model's, only symptoms carry over."""
    if diagnoser.sample_rate is not None:
        _require_supported_rate(diagnoser.sample_rate)
    if not (baseline := diagnoser.baseline):
        rate = diagnoser.sample_rate or diagnoser.card.sample_rate
        return StreamingDiagnoser(diagnoser.model, OrderFeatureExtractor(diagnoser.card.channels, rate, []))
    originals = [recording.clip.original for recording in baseline if recording.clip.original]
    rate = min(diagnoser.sample_rate or np.inf, *(signal.sample_rate or 0 for signal in originals))
    _require_supported_rate(rate)
    model_rate = diagnoser.card.select_rate(rate)
    rate = model_rate if abs(rate / model_rate - 1) < 1e-3 else rate
    # This also refuses files that differ in their channels.
    extractor, clips = diagnoser.get_streaming_diagnoser(baseline[0].sensors, baseline[0].rate).extractor, []
    for recording in baseline:
        signal, span = extractor.resample_clip(recording.clip, rate)
        clips.append(replace(recording.clip, recording=signal, original=cast(Signal, signal), span=span))
    return StreamingDiagnoser(diagnoser.model, OrderFeatureExtractor(baseline[0].sensors, rate, clips))


def _resolve_machine(machine: Machine, extractor: OrderFeatureExtractor) -> Machine:
    """Completes `machine` from its baseline."""
    if extractor.healthy:
        first = extractor.healthy[0]
        speeds = {clip.machine.rpm for clip in extractor.healthy}
        if machine.rpm is None and len(speeds) > 1 and (None in speeds or max(speeds) > 1.05 * min(speeds)):  # type: ignore[type-var, operator]
            values = ", ".join(sorted(f"{rpm:g}" if rpm else "none" for rpm in speeds))
            raise FedslimError(f"The baseline has several speeds ({values}). Choose one with --rpm.")
        machine = replace(first.machine, rpm=machine.rpm or first.machine.rpm)
        if not extractor.select_baseline_clips(machine):
            raise FedslimError(f"None of the baseline is near {machine.rpm:g} r/min.")
    if machine.rpm is None and (machine.bearing or not extractor.healthy):
        raise FedslimError(
            "Supply the machine's speed with --rpm, and its healthy recordings with --baseline."
        )
    return machine


def _count_frame_windows(machine: Machine, extractor: OrderFeatureExtractor, window: int) -> int:
    """Returns how many consecutive windows make a frame."""
    if not (rpm := machine.rpm):
        return 1
    rate, max_length = extractor.rate, MAX_FRAME_SAMPLES // window * window
    if rate > (max_rate := max_length * rpm / (60 * MIN_TURNS)):
        raise FedslimError(
            f"At {rpm:g} r/min and {rate:g} Hz, {MIN_TURNS} turns of the shaft exceed a frame's limit of "
            f"{MAX_FRAME_SAMPLES:,} samples. Give a --sample-rate of at most {int(max_rate):,} Hz."
        )
    lengths = [clip.span.max_interval_length for clip in extractor.select_baseline_clips(machine)]
    baseline_length = max(lengths, default=max_length)
    window_count = max(min(orders.compute_frame_length(rate, rpm), baseline_length) // window, 1)
    if error := get_framing_error(window_count * window / rate, rate, rpm):
        raise FedslimError(f"The machine's symptoms can't be measured: {error}.")
    return window_count


def _find_mains_sensors(extractor: OrderFeatureExtractor) -> np.ndarray:
    """Returns which sensors follow the mains in the baseline, as those of a motor's current do."""
    is_mains = np.zeros(len(extractor.sensors), bool)
    for clip in extractor.healthy:
        start, stop = clip.span.drop_short_intervals(clip.span.max_interval_length).intervals[0]
        signals = clip.recording.read(
            start, min(stop, start + int(extractor.rate)), list(clip.columns.values())
        )
        is_mains[[extractor.sensors.index(sensor) for sensor in clip.columns]] |= detect_hum(
            signals, signals.shape[1], extractor.rate, MAX_BASELINE_HUM_RESIDUAL
        )[:, 0]
    return is_mains


def _trace_frames(samples: Traced, frame_windows: int) -> Array:
    """Joins consecutive windows into (frames x sensors, samples). Too few for one frame are repeated."""
    _, sensor_count, window = samples.shape
    # TensorRT must be able to derive every size from the input's shape, so these are integers of that.
    window_count = count_rows(samples)
    frame_count = np.maximum(apply_operator("Div", [window_count, frame_windows], ()), 1)
    positions = apply_operator("Range", [0, frame_count * frame_windows, 1], (frame_windows,))
    indices = apply_operator("Mod", [positions, window_count], positions.shape)
    frames = np.take(cast(Array, samples), cast(Array, indices), 0)
    frames = frames.reshape(-1, frame_windows, sensor_count, window)
    return np.swapaxes(frames, 1, 2).reshape(-1, frame_windows * window)


def _trace_network(streaming: StreamingDiagnoser, features: InputFeatures) -> tuple[Array, InputFeatures]:
    """Returns each window's probabilities, and the features with the fingerprints that the model gives."""
    model = streaming.model
    window_count, class_count = features.samples.shape[0], len(model.card.classes)
    if not streaming.uses_network:
        return features.is_finite * 0 + np.full(class_count, 1 / class_count), features
    samples, stored_model = model.pad_input(features.samples), onnx.load(model.path)
    restore_float_weights(stored_model.graph)
    output_shapes = {
        "probabilities": (window_count, class_count),
        "fingerprint": (*samples.shape[:2], features.fingerprints.shape[2]),
    }
    probabilities, fingerprints = embed_model(stored_model, samples, output_shapes)
    return (
        features.mask_probabilities(probabilities),
        replace(features, fingerprints=fingerprints[:, model.sensors]),
    )


def build_machine_file(diagnoser: Diagnoser) -> tuple[bytes, int]:
    """Returns the file, and how many consecutive windows make a frame."""
    model, card = diagnoser.model, diagnoser.card
    if card.for_one_machine or model.knowledge is None:
        raise FedslimError(
            f"{model.path} can't be fitted to a machine. That takes the model.onnx of a relation-kd run, "
            "in format 2 or later."
        )
    streaming = _build_device_diagnoser(diagnoser)
    extractor = streaming.extractor
    machine, sensor_count = _resolve_machine(diagnoser.machine, extractor), len(extractor.sensors)
    frame_windows = _count_frame_windows(machine, extractor, card.window)
    clip = replace(extractor.healthy[0], machine=machine) if extractor.healthy else None
    knowledge = (streaming.get_machine_knowledge(clip) if clip else streaming.knowledge) or model.knowledge

    features = InputFeatures.trace((frame_windows, sensor_count, card.window), [extractor.rate])
    features = replace(features, is_hum=features.is_hum & ~_find_mains_sensors(extractor))
    probabilities, features = _trace_network(streaming, features)
    evidence, baseline = features.build_evidence(probabilities), None
    if machine.rpm:
        framing = orders.Framing(extractor.rate, machine.rpm, machine.bearing, frame_windows * card.window)
        measured = orders.extract_order_features(_trace_frames(features.samples, frame_windows), framing)
        baseline = extractor.compute_baseline(clip) if clip else None
        shares = compute_symptoms(
            np.mean(measured.reshape(-1, sensor_count, orders.COLUMN_COUNT), 0, keepdims=True),
            np.where(features.is_hum, 0, evidence.present),
            baseline or Baseline.create_default(sensor_count),
        )
        evidence = replace(evidence, symptoms=shares, against_baseline=bool(baseline))
    baseline_arrays = dict(zip(BASELINE_ARRAYS, vars(baseline).values(), strict=True)) if baseline else {}
    outputs = {
        "probabilities": probabilities,
        **trace_decision(features, knowledge, evidence, baseline_arrays),
    }
    card_changes = {
        "format_version": FORMAT_VERSION,
        "for_one_machine": True,
        "rpm": machine.rpm,
        "bearing": machine.bearing and str(machine.bearing),
        "sample_rate": extractor.rate,
        "channels": tuple(extractor.sensors),
        "slow_rates": (),
        "frame_windows": frame_windows,
        "knowledge": {name: value.shape for name, value in {**vars(knowledge), **baseline_arrays}.items()},
    }
    file = serialise_model(features.samples.graph, outputs, card.model_copy(update=card_changes))
    return file, frame_windows


def write_machine_file(diagnoser: Diagnoser, path: Path) -> tuple[bytes, int]:
    """Writes and returns the result of `build_machine_file`. It replaces only another machine's file."""
    file, frame_windows = build_machine_file(diagnoser)
    if path.exists():
        try:
            replaceable = ModelFile(path).card.for_one_machine
        except FedslimError:
            replaceable = False
        if not replaceable:
            raise FedslimError(f"{path} exists, and is not a machine's file. Choose another name.")
    with contextlib.suppress(OSError):  # `write_atomically` then reports the cause
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, file)
    return file, frame_windows
