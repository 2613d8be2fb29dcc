"""Splits a clip into frames, extracts their order features, and computes the clip's baseline."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, product
from typing import cast

import numpy as np

from tasks.data.rates import strip_rate_suffix
from tasks.data.task import Clip, Recording
from tasks.features import orders
from tasks.features.orders import MIN_SAMPLES_PER_TURN, MIN_TURNS, Framing
from tasks.features.subsampling import compute_even_indices, subsample_evenly
from tasks.features.symptoms import Baseline, compute_symptoms
from tasks.kinematics.machine import Machine
from tasks.randomness import create_rng
from tasks.readers import Signal
from tasks.signal.resampling import resample_signal
from tasks.signal.spans import Span
from tasks.signal.spectra import standardise_rows
from tasks.threads import map_in_threads

BATCH_SAMPLES = 1 << 18
LONG_FRAME_SAMPLES = 1 << 20  # longer frames are processed one sensor at a time, to bound memory
MAX_BASELINE_FRAMES = 24
BASELINE_SPEED_TOLERANCE = 0.15  # the largest relative difference between a clip's speed and its baseline's
MAINS_RPM = (3000, 3600)
CAGE_RELATIVE_ORDER = 0.6  # 1 - FTF, for a typical bearing
MIN_ROTATION_LOG_SNR = 2.6  # shaft harmonics from this log SNR confirm the speed


@dataclass(frozen=True)
class FrameFeatures:
    """The order features of a clip's frames, in time order."""

    values: np.ndarray  # (frames, sensors, COLUMN_COUNT); NaN for an absent sensor
    centres: np.ndarray  # (frames,), in seconds
    framing: Framing

    def find_nearest(self, seconds: np.ndarray) -> np.ndarray:
        """Returns the index of the frame whose centre is nearest to each time in `seconds`."""
        return np.searchsorted((self.centres[:-1] + self.centres[1:]) / 2, seconds)

    def select_interval(self, start: float, stop: float) -> FrameFeatures:
        """Returns the frames centred from `start` to `stop` seconds, or else the nearest frame."""
        inside = np.flatnonzero((self.centres >= start) & (self.centres <= stop))
        rows = inside if len(inside) else self.find_nearest(np.array([(start + stop) / 2]))
        return replace(self, values=self.values[rows], centres=self.centres[rows])

    def compute_symptoms(self, baseline: Baseline | None, *, pooled: bool = True) -> np.ndarray:
        """Returns (1, symptoms) of the mean over frames if `pooled`, or else (frames, symptoms)."""
        values, present = np.nan_to_num(self.values), (~np.isnan(self.values[:, :, 0])).astype(np.float32)
        if pooled:
            values, present = values.mean(0, keepdims=True), present[:1]
        return compute_symptoms(values, present, baseline or Baseline.create_default(present.shape[1]))


@dataclass(frozen=True)
class FrameLayout:
    """A clip's frames: the first sample of each in `recording`, and the channels to read."""

    recording: Recording
    columns: list[int]
    starts: list[int]
    framing: Framing

    @property
    def has_long_frames(self) -> bool:
        return self.framing.length > LONG_FRAME_SAMPLES

    def read_batches(self) -> Iterator[np.ndarray]:
        """Yields the rows of (frames x sensors, samples), in batches of about BATCH_SAMPLES values."""
        length, read = self.framing.length, self.recording.read
        if self.has_long_frames:
            rows = product(self.starts, self.columns)
            return (read(start, start + length, [column]) for start, column in rows)

        def read_batch(starts: Sequence[int]) -> np.ndarray:
            return np.concatenate([read(start, start + length, self.columns) for start in starts])

        batch_size = max(BATCH_SAMPLES // length // len(self.columns), 1)
        return map_in_threads(read_batch, batched(self.starts, batch_size, strict=False))

    def compute_envelope_power(self) -> np.ndarray:
        """Returns the frames' mean envelope spectra, as (sensors, bins, bands)."""
        batches = map(standardise_rows, self.read_batches())
        spectra = [orders.compute_order_spectra(batch, self.framing)[0][:, :, :-1] for batch in batches]
        power = np.concatenate(spectra)
        return power.reshape(len(self.starts), len(self.columns), *power.shape[1:]).mean(0)


def get_framing_error(seconds: float, rate: float, rpm: float | None) -> str:
    """Returns why `seconds` of signal at `rate` Hz hold no frame and what to supply, or "" if they do."""
    if rpm is None:
        return "no speed is given. Supply `rpm`"
    if rate * 60 / rpm < MIN_SAMPLES_PER_TURN:
        min_rate = MIN_SAMPLES_PER_TURN * rpm / 60
        return f"{rate:g} Hz is too slow for {rpm:g} r/min. Record at {min_rate:.0f} Hz or more"
    if seconds * rpm / 60 < MIN_TURNS:
        return (
            f"it holds {seconds * rpm / 60:.1f} turns of the shaft, and a frame needs {MIN_TURNS}. Supply "
            f"{MIN_TURNS * 60 / rpm:.2g} s or more without a gap"
        )
    return ""


@dataclass(eq=False)
class OrderFeatureExtractor:
    """Extracts the order features of one site's clips, and their baselines.

    `healthy` has the clips from which each machine's baseline is computed. `rate` is the window rate in Hz.
    `stored_baseline` is the baseline in a machine's exported file, which was measured at `rate`.
    """

    sensors: Sequence[str]
    rate: float
    healthy: Sequence[Clip]
    seed: int = 0
    stored_baseline: Baseline | None = None
    _cache: dict[Hashable, tuple[Clip, FrameFeatures | None]] = field(default_factory=dict, init=False)

    def get_window_rate(self, clip: Clip) -> float:
        """Returns the rate in Hz in which the clip's span is counted."""
        return getattr(clip.recording, "sample_rate", None) or self.rate

    def get_native_rate(self, clip: Clip) -> float:
        """Returns the clip's rate in Hz before any resampling."""
        return (clip.original and clip.original.sample_rate) or self.rate

    def select_baseline_clips(self, machine: Machine) -> list[Clip]:
        """Returns the machine's healthy clips at the nearest speed, within BASELINE_SPEED_TOLERANCE."""
        clips = [clip for clip in self.healthy if clip.machine.name == machine.name]
        if machine.rpm is None or not clips:
            return clips
        deviations = [abs((clip.machine.rpm or machine.rpm) / machine.rpm - 1) for clip in clips]
        tolerance = min(min(deviations) + 0.05, BASELINE_SPEED_TOLERANCE)
        return [clip for clip, deviation in zip(clips, deviations, strict=True) if deviation <= tolerance]

    def get_common_rate(self, clip: Clip) -> float:
        """Returns the highest rate in Hz at which neither the clip nor its baseline is upsampled."""
        rates = map(self.get_native_rate, self.select_baseline_clips(clip.machine))
        baseline_rate = max(rates, default=self.rate if self.stored_baseline else np.inf)
        return min(self.get_native_rate(clip), baseline_rate)

    def get_framing_error(self, clip: Clip, rate: float | None = None) -> str:
        """Returns why the clip holds no frame at `rate`, by default the common rate, or "" if it does."""
        seconds = clip.span.max_interval_length / self.get_window_rate(clip)
        return get_framing_error(seconds, rate or self.get_common_rate(clip), clip.machine.rpm)

    def resample_clip(self, clip: Clip, rate: float) -> tuple[Recording, Span]:
        """Returns the clip's recording and span at `rate` Hz. A simulated clip is returned unchanged."""
        if clip.original is None:
            return clip.recording, clip.span
        signal = resample_signal(clip.original, rate)
        return signal, clip.span.scale_rate(signal.length / cast(Signal, clip.recording).length)

    def plan_frames(
        self, clip: Clip, max_count: int | None = None, rate: float | None = None
    ) -> FrameLayout | None:
        """Spreads up to `max_count` frames over the clip, at `rate` Hz. Returns None if it holds none."""
        rate, machine = rate or self.get_common_rate(clip), clip.machine
        if machine.rpm is None or self.get_framing_error(clip, rate):
            return None
        recording, span = self.resample_clip(clip, rate)
        length = min(orders.compute_frame_length(rate, machine.rpm), span.max_interval_length)
        starts = _compute_frame_starts(span, length, max_count)
        framing = Framing(rate, machine.rpm, machine.bearing, length)
        return FrameLayout(recording, list(clip.columns.values()), starts, framing)

    def extract_frames(
        self, clip: Clip, max_count: int | None = None, rate: float | None = None, snr_db: float | None = None
    ) -> FrameFeatures | None:
        """Returns the features of the frames of `plan_frames`. `snr_db` adds white noise to the clip's."""
        options = max_count, rate, snr_db
        if max_count is None:  # a whole recording is diagnosed only once, so it is not cached
            return self._compute_features(clip, *options)
        key = id(clip.recording), clip.span, clip.machine, clip.snr_db, *clip.columns, *options
        if key not in self._cache:  # the entry holds the clip, so that its recording's id is not reused
            self._cache[key] = clip, self._compute_features(clip, *options)
        return self._cache[key][1]

    def _compute_features(
        self, clip: Clip, max_count: int | None, rate: float | None, snr_db: float | None
    ) -> FrameFeatures | None:
        if (layout := self.plan_frames(clip, max_count, rate)) is None:
            return None
        framing, batches = layout.framing, layout.read_batches()
        if noise_std := sum(10 ** (-snr / 10) for snr in (clip.snr_db, snr_db) if snr is not None) ** 0.5:
            random = create_rng(self.seed, "frames", clip.label, clip.condition, clip.span)
            batches = (
                rows + random.standard_normal(rows.shape, np.float32) * rows.std(1, keepdims=True) * noise_std
                for rows in batches
            )
        map_batches = map if layout.has_long_frames else map_in_threads
        parts = list(map_batches(partial(orders.extract_order_features, framing=framing), batches))
        # Frames are measured at any rate, so a clip and its baseline are matched by the plain sensor name.
        names = list(map(strip_rate_suffix, self.sensors))
        sensor_indices = [names.index(strip_rate_suffix(sensor)) for sensor in clip.columns]
        values = np.full((len(layout.starts), len(names), orders.COLUMN_COUNT), np.nan, np.float32)
        values[:, sensor_indices] = np.concatenate(parts).reshape(len(values), -1, orders.COLUMN_COUNT)
        return FrameFeatures(values, (np.array(layout.starts) + framing.length / 2) / framing.rate, framing)

    def compute_baseline(self, clip: Clip, excluded_clip: Clip | None = None) -> Baseline | None:
        """Summarises the clip's baseline clips, except any that overlaps `excluded_clip`, or returns None."""
        rate, values = self.get_common_rate(clip), []
        candidates = self.select_baseline_clips(clip.machine)
        candidates = [candidate for candidate in candidates if self.get_native_rate(candidate) >= rate]
        candidates = subsample_evenly(candidates, MAX_BASELINE_FRAMES)
        for healthy in candidates:
            if excluded_clip and _are_overlapping(healthy, excluded_clip):
                continue
            machine = replace(clip.machine, rpm=healthy.machine.rpm or clip.machine.rpm)
            max_count = min(MAX_BASELINE_FRAMES // len(candidates), 8)
            if frames := self.extract_frames(replace(healthy, machine=machine), max_count, rate):
                values.append(frames.values)
        if values:
            return Baseline.from_measurements(np.concatenate(values))
        return self.stored_baseline if rate == self.rate else None

    def estimate_rpm(self, clip: Clip, frames: FrameFeatures) -> tuple[float, bool]:
        """Returns the speed in r/min that the signal shows, and whether it contradicts the nominal speed.

        Where the nominal speed gives no clear lines, speeds from about half to twice that are searched.
        """
        nominal_rpm, mean = frames.framing.rpm, np.nan_to_num(frames.values.mean(0))
        rotation, ratio = mean[mean[:, orders.ROTATION].argmax(), [orders.ROTATION, orders.SPEED]]
        has_race_line = mean[:, orders.OUTER : orders.BALL].max() > 3.5
        if rotation >= MIN_ROTATION_LOG_SNR + 0.4 or frames.framing.turn_count < 30 or has_race_line:
            return nominal_rpm * (float(ratio) if rotation >= MIN_ROTATION_LOG_SNR else 1), False
        candidates = []
        for rpm in nominal_rpm * 1.11 ** np.r_[-7:0, 1:8]:
            machine = replace(clip.machine, rpm=rpm, bearing=None)
            if trial := self.extract_frames(replace(clip, machine=machine), 1):
                rows = np.nan_to_num(trial.values[0])
                candidates += [(row[orders.ROTATION], rpm * row[orders.SPEED]) for row in rows]
        log_snr, rpm = max(candidates, default=(0, nominal_rpm))
        if log_snr > max(rotation + 1.2, MIN_ROTATION_LOG_SNR + 0.6) and not _is_explained(rpm, nominal_rpm):
            return float(rpm), True
        return nominal_rpm, False


def _are_overlapping(first: Clip, second: Clip) -> bool:
    return first.recording is second.recording and first.span.has_overlapping_extent(second.span)


def _is_explained(rpm: float, nominal_rpm: float) -> bool:
    """Whether a line at `rpm` is a harmonic or subharmonic of `nominal_rpm`, a cage line, or mains hum."""
    ratio = max(rpm / nominal_rpm, nominal_rpm / rpm)
    return (
        abs(ratio - round(ratio)) <= 0.06 * round(ratio)
        or abs(rpm / nominal_rpm - CAGE_RELATIVE_ORDER) < 0.03
        or any(abs(rpm / mains - 1) < 0.007 for mains in MAINS_RPM)
    )


def _compute_frame_starts(span: Span, length: int, max_count: int | None) -> list[int]:
    """Spreads frames over each interval of `span`. They may overlap a little, so as to cover both ends."""
    starts = []
    for start, stop in span.drop_short_intervals(length).intervals:
        count = max(round((stop - start) / length), 1)
        starts += [start + index * (stop - start - length) // max(count - 1, 1) for index in range(count)]
    return [starts[index] for index in compute_even_indices(len(starts), max_count or len(starts))]
