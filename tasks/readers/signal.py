"""A multichannel recording that is read lazily."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from tasks.errors import FedslimError
from tasks.readers.names import find_matching_names, normalize_name
from tasks.readers.tachometer import Tachometer


@dataclass(frozen=True, eq=False)
class Signal:
    """A recording of `length` samples in each channel, at `sample_rate` Hz if that is known.

    `missing` and `flat` hold an (n, 2) array of [start, stop) for each channel. `breaks` are the indices of
    the samples that follow a discontinuity.
    """

    path: Path
    channels: tuple[str, ...]
    sample_rate: float | None
    length: int
    notes: tuple[str, ...]
    fetch: Callable[[int, int, list[int]], np.ndarray] = field(repr=False)
    breaks: np.ndarray = field(repr=False)
    missing: tuple[np.ndarray, ...] = field(repr=False)
    flat: tuple[np.ndarray, ...] = field(repr=False)
    units: tuple[str, ...] = ()  # one for each channel, as stated; "" if none is, and "FS" for PCM audio
    rpm: float | None = None  # the shaft speed in r/min
    start_time: datetime | None = None  # aware, with a fixed offset, if the file states a zone; else naive
    time_of_day: float | None = None  # seconds since midnight, where the file has a clock but no date
    labels: tuple[tuple[int, int, str], ...] = ()  # the start, stop and text of each run of a label column
    speeds: tuple[tuple[int, int, float], ...] = ()  # the same for a speed column, in r/min
    tachometer: Tachometer | None = None
    is_rpm_from_tachometer: bool = False  # if so, `rpm` follows the sampling rate

    def read(self, start: int, stop: int, channels: Sequence[int] | None = None) -> np.ndarray:
        """Returns samples [start, stop) as float32 (channels, n). The bounds are clipped like a slice's."""
        indices, start, stop = (
            self._resolve_channels(channels),
            max(int(start), 0),
            min(int(stop), self.length),
        )
        return self.fetch(start, stop, indices) if start < stop else np.empty((len(indices), 0), np.float32)

    def find_segments(
        self, channels: Sequence[int] | None = None, *, skip_flat: bool = False
    ) -> list[tuple[int, int]]:
        """Returns the [start, stop) intervals between breaks, missing samples and, optionally, flat runs."""
        indices = self._resolve_channels(channels)
        bounds = np.concatenate([[0], self.breaks, [self.length]]).astype(np.int64)
        spans = [self.missing[c] for c in indices] + [self.flat[c] for c in indices if skip_flat]
        gaps = np.concatenate([np.column_stack([bounds, bounds]), *spans])
        gaps = gaps[np.argsort(gaps[:, 0])]
        starts, stops = np.maximum.accumulate(gaps[:-1, 1]), gaps[1:, 0]
        is_segment = starts < stops
        return list(zip(starts[is_segment].tolist(), stops[is_segment].tolist(), strict=True))

    def find_channel_index(self, name: str) -> int:
        """Returns the index of the one channel that matches a name, a pattern or a position such as `ch2`."""
        indices = find_matching_names(name, self.channels)
        position = re.fullmatch(r"ch([1-9][0-9]{0,3})", normalize_name(name))
        if not indices and position and int(position[1]) <= len(self.channels):
            indices = [int(position[1]) - 1]
        if len(indices) != 1:
            problem = "more than one channel matches" if indices else "there is no channel"
            raise FedslimError(f"{self.path}: {problem} '{name}'. The file has: {', '.join(self.channels)}.")
        return indices[0]

    def replace_rate(self, hz: float) -> Signal:
        """Returns the same samples with the sampling rate `hz`. A tachometer's speed is recomputed."""
        if not (math.isfinite(hz) and hz > 0):
            raise FedslimError(f"A sampling rate must be a positive number of Hz, not {hz:g}.")
        rpm = self.tachometer.compute_rpm(hz) if self.tachometer and self.is_rpm_from_tachometer else self.rpm
        return replace(self, sample_rate=float(hz), rpm=rpm)

    def select_channels(self, channels: Sequence[int]) -> Signal:
        """Returns the signal with only the channels at these indices, in this order."""
        selected = list(channels)
        return replace(
            self,
            channels=tuple(self.channels[channel] for channel in selected),
            units=tuple(self.units[channel] for channel in selected if self.units),
            fetch=lambda start, stop, indices: self.fetch(start, stop, [selected[i] for i in indices]),
            missing=tuple(self.missing[channel] for channel in selected),
            flat=tuple(self.flat[channel] for channel in selected),
        )

    def _resolve_channels(self, channels: Sequence[int] | None) -> list[int]:
        return list(range(len(self.channels)) if channels is None else channels)
