"""Diagnoses recordings with an exported model. It needs neither torch nor Flower."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from tasks.data.task import Clip
from tasks.diagnosis.clips import ClipDiagnosis
from tasks.diagnosis.decision import UNKNOWN
from tasks.diagnosis.reasons import CLOSED_SET_NOTE, NOT_RUNNING_REASON, format_reason
from tasks.errors import FedslimError
from tasks.features.frames import OrderFeatureExtractor
from tasks.features.subsampling import subsample_evenly
from tasks.inference.channels import ChannelMapper
from tasks.inference.model_file import ModelFile
from tasks.inference.recordings import RecordingSpec, list_baseline_specs
from tasks.inference.streaming import StreamingDiagnoser
from tasks.kinematics.machine import Machine, parse_bearing, validate_rpm
from tasks.readers import Signal, read_signal
from tasks.readers.arrays import convert_to_signal
from tasks.signal.dead_sensors import find_live_span
from tasks.signal.resampling import resample_signal
from tasks.signal.spans import Span
from tasks.signal.units import Unit, compute_gain, get_channel_units, scale_signal

MAX_UPSAMPLING_FACTOR = 32  # beyond it, a recording covers too little of the model's bandwidth
MAX_BASELINE_FILES = 48  # for each speed; more are subsampled
MAX_UNMATCHED_CHANNELS = 16
NOMINAL_SPEED_TOLERANCE = 0.06


@dataclass(frozen=True)
class Diagnosis:
    """The answer for one recording."""

    file: Path
    label: str  # a class, or `unknown`
    confidence: float  # 0 for `unknown`
    windows: list[str]  # the answer over time, for windows that don't overlap
    notes: tuple[str, ...]
    probabilities: dict[str, float]
    reason: str
    starts_at: float | None = None  # in seconds, if the answer holds for only a part of the recording
    rpm: float | None = None  # as the signal shows it, if a speed was given
    finding: ClipDiagnosis | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class LoadedRecording:
    """A recording as a clip of `sensors` at `rate` Hz. The clip has no columns if no sensor is live."""

    clip: Clip
    sensors: tuple[str, ...]
    rate: float
    notes: list[str]


class Diagnoser:
    """Diagnoses recordings of one machine. The arguments are the options of `predict`.

    They override what manifests and files state. `baseline` has paths, arrays or `RecordingSpec` objects.
    """

    def __init__(
        self,
        model: ModelFile,
        *,
        sample_rate: float | None = None,
        channels: str | Sequence[str] = (),
        rpm: float | None = None,
        bearing: str | None = None,
        baseline: Sequence[object] = (),
    ) -> None:
        card = model.card
        if card.for_one_machine and (bearing or baseline or rpm not in (None, card.rpm)):
            raise FedslimError(
                f"{model.path} is one machine's own file, with its speed, bearing and baseline built in. "
                "For others, use the run's model.onnx."
            )
        self.model, self.card, self.sample_rate = model, card, sample_rate
        self.channel_mapper = ChannelMapper(card.channels, channels)
        rpm, bearing = card.rpm if rpm is None else rpm, card.bearing if bearing is None else bearing
        self.machine = Machine(
            "",
            None if rpm is None else validate_rpm(rpm),
            None if bearing is None else parse_bearing(str(bearing)),
        )
        self.baseline_specs = list_baseline_specs(baseline, card.healthy)
        self._by_layout: dict[tuple[tuple[str, ...], float], StreamingDiagnoser] = {}
        self._baseline_units: dict[str, Unit] = {}

    @property
    def uses_symptoms(self) -> bool:
        """Whether the model can use a speed, a bearing and a baseline."""
        return self.model.reads_symptoms or self.model.knowledge is not None

    @cached_property
    def baseline(self) -> list[LoadedRecording]:
        """The baseline's recordings that have a live sensor, loaded at the first access."""
        by_speed: dict[float | None, list[RecordingSpec]] = {}
        for spec in self.baseline_specs:
            by_speed.setdefault(spec.machine.rpm and round(spec.machine.rpm, -2), []).append(spec)
        specs = [spec for group in by_speed.values() for spec in subsample_evenly(group, MAX_BASELINE_FILES)]
        recordings = [self.load_recording(spec, as_baseline=True) for spec in specs]
        running = [recording for recording in recordings if recording.clip.columns]
        if recordings and not running:
            raise FedslimError(
                f"{recordings[0].clip.name}: a baseline must be of the running machine, "
                "but this is only hum or noise."
            )
        return running

    def read_signal(self, spec: RecordingSpec) -> Signal:
        """Opens a file or an array, with the columns that the model or the user asks for."""
        if isinstance(spec.source, Path):
            return read_signal(spec.source, self._get_channel_mapper(spec).column_names)
        return convert_to_signal(spec.source)

    def load_recording(
        self, spec: RecordingSpec, *, as_baseline: bool = False, signal: Signal | None = None
    ) -> LoadedRecording:
        """Resolves a recording's machine, sensors, units and rate, and finds the span that can be diagnosed.

        `signal` is the result of `read_signal`, if the caller has it. With `as_baseline`, the recording's
        metadata takes precedence over the speed and the rate that the constructor got.
        """
        mapper, signal = self._get_channel_mapper(spec), signal or self.read_signal(spec)
        notes = list(signal.notes)
        if spec.channels and mapper is self.channel_mapper and not mapper.requested:
            indices = [signal.find_channel_index(name.rpartition("=")[2]) for name in spec.channels]
            signal = signal.select_channels(indices)
        rate_override = spec.sample_rate or (None if as_baseline and signal.sample_rate else self.sample_rate)
        rated_signal = signal.replace_rate(rate_override) if rate_override else signal
        machine = self._resolve_machine(spec, rated_signal, as_baseline)
        is_stopped = spec.machine.rpm == 0 and (as_baseline or not self.machine.rpm)
        if machine.rpm is None and not (as_baseline or is_stopped):
            self._reject_missing_rpm(signal)
        # Symptoms need neither the model's sensors nor its rate.
        has_speed = bool(machine.rpm) or is_stopped
        has_symptoms = has_speed and self.uses_symptoms and not self.card.for_one_machine
        sensors, columns = self._map_sensors(signal, mapper, has_symptoms, notes)
        signal = self._override_rate(signal.select_channels(list(columns.values())), rate_override, notes)
        names = [sensors[sensor] for sensor in columns]
        if self.baseline_specs:
            signal = self._convert_to_baseline_units(signal, names, as_baseline)
        rate = self._select_window_rate(signal, has_symptoms, notes)
        span, live_indices, dead_notes = self._find_live_span(signal)
        resampled = resample_signal(signal, rate)
        span = span.scale_rate(resampled.length / signal.length)
        has_window = span.count_windows(self.card.window) > 0
        if not has_window and (error := _get_window_error(resampled, self.card.window)):
            raise FedslimError(f"{signal.path}: {error}")
        if flat := [signal.channels[index] for index in live_indices if len(signal.flat[index])]:
            notes.append(f"Flat stretches in {', '.join(flat)} are not diagnosed.")
        live_columns = {names[index]: index for index in live_indices if has_window and not is_stopped}
        clip = Clip(str(signal.path), "", resampled, live_columns, span, 0, machine=machine, original=signal)
        return LoadedRecording(clip, sensors, rate, notes + dead_notes if live_columns else notes)

    def _resolve_machine(self, spec: RecordingSpec, signal: Signal, as_baseline: bool) -> Machine:
        recorded_rpm = spec.machine.rpm or self._get_recorded_rpm(signal)
        rpm = (recorded_rpm or self.machine.rpm) if as_baseline else (self.machine.rpm or recorded_rpm)
        machines = self.machine, spec.machine, *(baseline.machine for baseline in self.baseline_specs)
        return Machine("", rpm, next((machine.bearing for machine in machines if machine.bearing), None))

    def _map_sensors(
        self, signal: Signal, mapper: ChannelMapper, has_symptoms: bool, notes: list[str]
    ) -> tuple[tuple[str, ...], dict[int, int]]:
        """Returns the sensors to diagnose with, and the channel index by sensor index."""
        if columns := mapper.map_columns(signal, notes):
            return self.card.channels, columns
        if not has_symptoms or len(signal.channels) > MAX_UNMATCHED_CHANNELS:
            hint = mapper.format_hint(signal)
            raise FedslimError(f"{signal.path}: no channel is named like a sensor. {hint}")
        names = ", ".join(signal.channels)
        notes.append(f"No channel is named like a sensor of the model, so the symptoms in {names} decide.")
        return signal.channels, {index: index for index in range(len(signal.channels))}

    def _find_live_span(self, signal: Signal) -> tuple[Span, list[int], list[str]]:
        """Calls `find_live_span`. A model that can't answer `unknown` is given hum and noise too."""
        span, live_indices, dead_notes = find_live_span(signal)
        if self.model.knowledge is not None:
            return span, live_indices, dead_notes
        live_indices = live_indices or list(range(len(signal.channels)))
        span = Span(tuple(signal.find_segments(live_indices, skip_flat=True)))
        return span, live_indices, dead_notes[: len(signal.channels) - len(live_indices)]

    def _get_recorded_rpm(self, signal: Signal) -> float | None:
        """Returns the file's speed. A tachometer at n times the nominal speed is taken to have n marks."""
        if not (signal.rpm and signal.is_rpm_from_tachometer and self.machine.rpm):
            return signal.rpm
        mark_count = max(round(signal.rpm / self.machine.rpm), 1)
        is_multiple = abs(signal.rpm / mark_count / self.machine.rpm - 1) <= NOMINAL_SPEED_TOLERANCE
        return signal.rpm / mark_count if is_multiple else signal.rpm

    def _convert_to_baseline_units(self, signal: Signal, sensors: list[str], is_baseline: bool) -> Signal:
        """Scales each channel to the unit that the baseline first states for its sensor."""
        units = get_channel_units(signal)
        if is_baseline:
            declared_units = {sensor: unit for sensor, unit in zip(sensors, units, strict=True) if unit}
            self._baseline_units = declared_units | self._baseline_units
        elif not self.baseline:
            return signal
        targets = map(self._baseline_units.get, sensors)
        try:
            return scale_signal(signal, list(map(compute_gain, units, targets, strict=True)))
        except FedslimError as error:
            raise FedslimError(f"{signal.path}: {error}") from None

    def _get_channel_mapper(self, spec: RecordingSpec) -> ChannelMapper:
        if self.channel_mapper.requested or not spec.channels:
            return self.channel_mapper
        try:
            return ChannelMapper(self.card.channels, spec.channels)
        except FedslimError:  # the manifest's channels are not sensors of the model
            return self.channel_mapper

    def _reject_missing_rpm(self, signal: Signal) -> None:
        if self.machine.bearing or self.model.reads_symptoms:
            subject = "A bearing's orders need" if self.machine.bearing else "This model needs"
            raise FedslimError(f"{signal.path}: {subject} the shaft's speed. Supply it with --rpm.")

    def _override_rate(self, signal: Signal, rate: float | None, notes: list[str]) -> Signal:
        if rate is None and signal.sample_rate is None:
            raise FedslimError(
                f"{signal.path}: it does not state its sampling rate. Give it with --sample-rate HZ, or in "
                f"Python with `sample_rate` (the model was trained at {self.card.sample_rate:g} Hz)."
            )
        if rate and signal.sample_rate and abs(signal.sample_rate / rate - 1) > 1e-3:
            notes.append(f"The file states {signal.sample_rate:g} Hz, but the given {rate:g} Hz is used.")
        return signal if rate is None else signal.replace_rate(rate)

    def _select_window_rate(self, signal: Signal, has_symptoms: bool, notes: list[str]) -> float:
        rate = signal.sample_rate or 0
        model_rate = self.card.select_rate(rate)
        if rate * MAX_UPSAMPLING_FACTOR < model_rate:
            if has_symptoms:
                return rate
            raise FedslimError(f"{signal.path}: {rate:g} Hz is too low for a model of {model_rate:g} Hz.")
        if rate < 0.9 * model_rate and not has_symptoms:
            warning = "" if self.model.knowledge else " The diagnosis may be wrong."
            notes.append(
                f"At {rate:g} Hz it holds nothing above {rate / 2:g} Hz, "
                f"while the model was trained at {model_rate:g} Hz.{warning}"
            )
        return model_rate

    def get_streaming_diagnoser(self, sensors: tuple[str, ...], rate: float) -> StreamingDiagnoser:
        """Returns the cached diagnoser for clips of `sensors` at `rate` Hz, which the baseline must share."""
        if (sensors, rate) not in self._by_layout:
            for recording in self.baseline:
                if (recording.sensors, recording.rate) != (sensors, rate):
                    raise FedslimError(
                        f"{recording.clip.name}: a baseline must have the channels and about the rate of the "
                        f"recording ({', '.join(sensors)}; {rate:g} Hz)."
                    )
            clips = [recording.clip for recording in self.baseline]
            extractor = OrderFeatureExtractor(sensors, rate, clips, stored_baseline=self.model.baseline)
            self._by_layout[sensors, rate] = StreamingDiagnoser(self.model, extractor)
        return self._by_layout[sensors, rate]

    def diagnose(self, spec: RecordingSpec) -> Diagnosis:
        """Loads and diagnoses one recording."""
        return self.diagnose_loaded(self.load_recording(spec))

    def diagnose_loaded(self, recording: LoadedRecording) -> Diagnosis:
        """Diagnoses the result of `load_recording`. Without a live sensor, the label is `unknown`."""
        clip, classes, notes = recording.clip, self.card.classes, tuple(recording.notes)
        if not clip.columns:
            uniform = dict.fromkeys(classes, 1 / len(classes))
            windows = [UNKNOWN] * max(getattr(clip.recording, "length", 0) // self.card.window, 1)
            return Diagnosis(Path(clip.name), UNKNOWN, 0.0, windows, notes, uniform, NOT_RUNNING_REASON)
        diagnoser = self.get_streaming_diagnoser(recording.sensors, recording.rate)
        finding, labels = diagnoser.diagnose(clip), np.array([*classes, UNKNOWN], object)
        decision = finding.decision
        window_counts = finding.segments.evidence.windows[:, 0].round().astype(int)
        return Diagnosis(
            file=Path(clip.name),
            label=labels[decision.label[0]],
            confidence=float(decision.confidence[0]),
            windows=np.repeat(labels[finding.segment_labels], window_counts).tolist(),
            notes=(*notes, *self._iterate_notes(clip, finding, diagnoser.extractor)),
            probabilities=dict(zip(classes, decision.probabilities[0].tolist(), strict=True)),
            reason=format_reason(finding, classes),
            starts_at=finding.starts_at,
            rpm=finding.rpm,
            finding=finding,
        )

    def _iterate_notes(
        self, clip: Clip, finding: ClipDiagnosis, extractor: OrderFeatureExtractor
    ) -> Iterator[str]:
        if not self.uses_symptoms and (self.machine.rpm or self.baseline_specs):
            yield f"{CLOSED_SET_NOTE}. It also makes no use of a speed, bearing or baseline."
        elif self.model.knowledge is None:
            yield f"{CLOSED_SET_NOTE}."
        if not self.uses_symptoms or not (rpm := clip.machine.rpm):
            return
        if finding.is_rpm_contradicted:
            yield f"It turns at about {finding.rpm:.0f} r/min, not {rpm:g}, so that is used. Check `rpm`."
        if finding.frames is None:
            yield f"Its symptoms can't be measured: {extractor.get_framing_error(clip)}."
        elif self.baseline_specs and finding.baseline is None:
            errors = map(extractor.get_framing_error, extractor.select_baseline_clips(clip.machine))
            error = next(filter(None, errors), f"none of it is near {rpm:g} r/min")
            yield f"The baseline is not used: {error}."


def _get_window_error(signal: Signal, window: int) -> str:
    """Returns why `signal` holds no window of `window` samples, or "" if it holds one of hum or noise."""
    requirement = f"one window of {window:,} samples at {signal.sample_rate:g} Hz"
    if signal.length < window:
        return f"it is too short: {signal.length:,} samples, and the model needs {requirement}."
    if all(stop - start < window for start, stop in signal.find_segments()):
        return f"its gaps and blank or non-finite samples leave no stretch as long as {requirement}."
    by_channel = (signal.find_segments([index], skip_flat=True) for index in range(len(signal.channels)))
    if any(stop - start >= window for segments in by_channel for start, stop in segments):
        return ""
    return f"{', '.join(signal.channels)} is flat, as from a dead or unplugged sensor."
