"""Measures one snapshot's recording."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np

from tasks.diagnosis.evidence import ROW_FIELDS
from tasks.errors import FedslimError
from tasks.features import orders
from tasks.features.frames import OrderFeatureExtractor, get_framing_error
from tasks.files import compute_digest
from tasks.inference.diagnoser import Diagnoser, LoadedRecording
from tasks.inference.recordings import RecordingSpec
from tasks.kinematics.machine import MIN_RPM, Machine
from tasks.monitoring.envelope import compute_envelope_row
from tasks.monitoring.series import FileMetadata
from tasks.monitoring.snapshot import ASSUMED_RPM, Condition, Snapshot
from tasks.monitoring.spectrum import Spectrum
from tasks.readers import Signal
from tasks.signal.spectra import standardise_rows
from tasks.signal.units import VELOCITY_EXPONENTS, Calibration, Unit

MEASUREMENT_VERSION = 1  # raise it when a measurement changes its meaning, so that recordings are read again
MAX_FRAMES = 16  # of a long snapshot, an even sample is measured
MIN_SAMPLES = 256
MIN_TURNS = 2  # fewer show no repetition, however many snapshots are averaged
MAX_IDLE_CODES = 5  # distinct values of a signal that is smaller than its ADC's step


class SnapshotReader:
    """`defaults` is what holds for the whole series. The diagnoser's options override it."""

    def __init__(self, diagnoser: Diagnoser, calibration: Calibration, defaults: FileMetadata) -> None:
        self.diagnoser, self.calibration, self.defaults = diagnoser, calibration, defaults
        # A snapshot that doesn't fill the model's window still has a level and symptoms.
        self._opener = copy.copy(diagnoser)
        self._opener.card = diagnoser.card.model_copy(update={"window": min(diagnoser.card.window, 64)})
        options = (diagnoser.sample_rate, diagnoser.channel_mapper.requested, diagnoser.machine, calibration)
        self.configuration = compute_digest([diagnoser.model.path], MEASUREMENT_VERSION, defaults, *options)
        self.paths_read: set[str] = set()

    def describe_file(self, path: str, metadata: FileMetadata, *, is_in_series: bool = True) -> RecordingSpec:
        """Completes a file's metadata. A recording from elsewhere may well state another rate."""
        default_rpm = None if self.diagnoser.machine.rpm else self.defaults.rpm
        machine = Machine(
            "",
            default_rpm if metadata.rpm is None else metadata.rpm,
            metadata.bearing or self.defaults.bearing,
        )
        sample_rate = metadata.sample_rate or (self.diagnoser.sample_rate if is_in_series else None)
        return RecordingSpec(Path(path), sample_rate, metadata.channels, machine)

    def measure_snapshot(self, listed: RecordingSpec, signal: Signal | None = None) -> Snapshot:
        """`signal` is the opened recording, if that is at hand."""
        signal = signal or self.diagnoser.read_signal(listed)
        try:
            # As for a baseline, the speed that is stated for this very file overrides the machine's.
            opened = self._opener.load_recording(listed, as_baseline=True, signal=signal)
        except FedslimError:
            if not (snapshot := self._measure_flat_signal(signal, listed)):
                raise
        else:
            snapshot = self._measure_clip(opened, listed)
        self.paths_read.add(str(listed.source))
        return snapshot

    def _measure_clip(self, opened: LoadedRecording, listed: RecordingSpec) -> Snapshot:
        clip, signal = opened.clip, opened.clip.original
        assert signal is not None and signal.sample_rate
        snapshot = _describe_signal(signal, signal.sample_rate, Condition.STOPPED)
        rpm = 0 if listed.machine.rpm is None and signal.rpm == 0 else clip.machine.rpm
        if not clip.columns or (rpm is not None and rpm < MIN_RPM):
            return snapshot
        if rpm is None and (clip.machine.bearing or self.diagnoser.model.reads_symptoms):
            subject = "A bearing's orders need" if clip.machine.bearing else "This model needs"
            raise FedslimError(f"{signal.path}: {subject} the shaft's speed. Supply it with --rpm.")
        names = tuple(signal.channels[clip.columns[s]] if s in clip.columns else "" for s in opened.sensors)
        snapshot = replace(
            snapshot,
            condition=Condition.DEAD_SENSOR
            if len(clip.columns) < len(signal.channels)
            else Condition.RUNNING,
            sensors=tuple(clip.columns),
            names=names,
            model_rate=opened.rate,
            rpm=rpm,
            bearing=clip.machine.bearing,
        )
        snapshot = self._measure_frames(snapshot, opened, signal).select_sensors(opened.sensors)
        return replace(snapshot, arrays=snapshot.arrays | self._compute_evidence(opened))

    def _measure_flat_signal(self, signal: Signal, listed: RecordingSpec) -> Snapshot | None:
        """Returns None unless every chosen channel is flat."""
        choice = self.diagnoser.channel_mapper
        if listed.channels and not choice.requested:
            channels = [signal.find_channel_index(name.rpartition("=")[2]) for name in listed.channels]
        else:
            channels = list(choice.map_columns(signal, []).values() or range(len(signal.channels)))
        rate = listed.sample_rate or signal.sample_rate or self.diagnoser.sample_rate
        varies = any(
            stop - start >= MIN_SAMPLES
            for channel in channels
            for start, stop in signal.find_segments([channel], skip_flat=True)
        )
        if varies or not rate or not all(len(signal.flat[channel]) for channel in channels):
            return None
        return _describe_signal(signal, rate, Condition.DEAD_SENSOR)

    def _measure_frames(self, snapshot: Snapshot, opened: LoadedRecording, signal: Signal) -> Snapshot:
        rate, columns = snapshot.rate, list(opened.clip.columns.values())
        measurer = OrderFeatureExtractor(snapshot.sensors, opened.rate, [])
        clip = replace(opened.clip, machine=replace(opened.clip.machine, rpm=snapshot.rpm or ASSUMED_RPM))
        cut, arrays, notes = measurer.plan_frames(clip, MAX_FRAMES), {}, list(opened.notes)
        if cut:
            starts, length = cut.starts, cut.framing.length
        else:
            span = measurer.resample_clip(clip, rate)[1]
            length = min(
                span.max_interval_length, orders.compute_frame_length(rate, clip.machine.rpm or ASSUMED_RPM)
            )
            starts = [start for start, _ in span.drop_short_intervals(length).intervals[:MAX_FRAMES]]
        if length < MIN_SAMPLES:
            raise FedslimError(
                f"{signal.path}: it is too short: {length} samples in a row, and {MIN_SAMPLES} are needed."
            )
        frames = np.stack([signal.read(start, start + length, columns) for start in starts])
        if not np.abs(frames).max() < 1e15:
            raise FedslimError(f"{signal.path}: its values are too large to be measured.")
        spectrum, scaled = Spectrum.from_frames(frames, rate), standardise_rows(frames)
        if cut:
            arrays["envelope"] = compute_envelope_row(cut.compute_envelope_power(), cut.framing)
        if cut and snapshot.rpm and (order_frames := measurer.extract_frames(clip, MAX_FRAMES)):
            arrays["measured"] = order_frames.values.mean(0)
        elif snapshot.rpm:
            # If the rate would do for a longer snapshot, then only the length stands in the way.
            if snapshot.get_framing(length).turn_count >= MIN_TURNS and not get_framing_error(
                1e9, rate, snapshot.rpm
            ):
                arrays["samples"] = scaled[0].astype(np.float16)
                notes.append("A snapshot is too short to resolve the fault orders, so several are averaged.")
            else:
                notes.append(f"Its symptoms can't be measured: {measurer.get_framing_error(clip)}.")
        arrays |= {
            "level": spectrum.compute_levels().astype(np.float32),
            "bands": spectrum.compute_band_levels().astype(np.float32),
            "kurtosis": np.log(np.mean(np.square(np.square(scaled)), (0, 2)) / 3 + 1e-12),
            "profile": spectrum.compute_line_profile().astype(np.float16),
        }
        snapshot = replace(
            snapshot,
            step=spectrum.step,
            is_below_resolution=_is_below_resolution(frames[0]),
            notes=tuple(notes),
            arrays=arrays,
        )
        return self._add_velocity(snapshot, spectrum, signal.select_channels(columns))

    def _add_velocity(self, snapshot: Snapshot, spectrum: Spectrum, signal: Signal) -> Snapshot:
        """Adds each sensor's unit, and the highest velocity. `signal` has one channel for each sensor."""
        units, velocities, notes = dict[str, Unit](), [], list(snapshot.notes)
        for row, (sensor, channel) in enumerate(zip(snapshot.sensors, signal.channels, strict=True)):
            unit, note = self.calibration.resolve_unit(channel, signal.units[row] if signal.units else "")
            notes += [note] if note else []
            units |= {sensor: unit} if unit else {}
            if unit and unit.quantity in VELOCITY_EXPONENTS:
                velocities.append(spectrum.compute_velocity(row, unit, snapshot.rpm))
        if None in velocities:
            notes.append(
                "No velocity is given: that takes a rate of 2,000 Hz, and 0.2 s without a gap. "
                "A slow machine needs 1 s or four turns."
            )
        velocity = max(filter(None, velocities), default=None)
        return replace(snapshot, units=units, velocity=velocity, notes=tuple(notes))

    def _compute_evidence(self, opened: LoadedRecording) -> dict[str, np.ndarray]:
        if not opened.clip.span.count_windows(self.diagnoser.card.window):
            return {}
        evidence = (
            self.diagnoser.get_streaming_diagnoser(opened.sensors, opened.rate)
            .compute_segments(opened.clip)
            .evidence
        )
        thirds = evidence.average_groups(-(-len(evidence) // 3))
        return {f"evidence.{name}": np.asarray(getattr(thirds, name), np.float32) for name in ROW_FIELDS}


def _is_below_resolution(samples: np.ndarray) -> bool:
    """Returns whether each row of (sensors, samples) clusters at a few values, with wide gaps between."""
    margin = samples.shape[1] // 100
    values = np.sort(samples, 1)[:, margin : samples.shape[1] - margin]
    return bool((np.diff(values).max(1) * MAX_IDLE_CODES > values[:, -1] - values[:, 0]).all())


def _describe_signal(signal: Signal, rate: float, condition: Condition) -> Snapshot:
    return Snapshot(condition, signal.length / rate, rate, time_of_day=signal.time_of_day)
