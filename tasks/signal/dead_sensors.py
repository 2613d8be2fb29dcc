"""Finds sensors that do not measure the machine, as when a cable is disconnected.

Such a sensor is flat, picks up mains hum, or shows only its noise floor, far below comparable sensors.
"""

import re
from functools import partial

import numpy as np

from tasks.power_spectrum import compute_periodogram
from tasks.readers import Signal
from tasks.readers.names import normalize_words
from tasks.readers.roles import SENSOR, get_named_role
from tasks.readers.survey import find_runs
from tasks.readers.units import normalize_unit
from tasks.signal.hum import MAINS_HZ, MAX_RESIDUAL, MAX_WHITE_RESIDUAL, detect_hum
from tasks.signal.spans import Span
from tasks.threads import map_in_threads

BLOCK_SECONDS, MAX_BLOCK_COUNT = 0.1, 400  # a longer recording is sampled
MIN_BLOCK_LENGTH = 256
BATCH_SAMPLES = 1 << 18
MIN_HUM_SECONDS = 0.15  # in a shorter recording, `detect_hum` can't tell hum from a two-pole motor
MIN_FUNDAMENTAL_FRACTION = 0.1  # of the power of hum
MAX_DEAD_LEVEL = 1 / 30  # of the loudest comparable sensor's or block's level
MAX_ROUGHNESS_RATIO = 3  # between a dead block and the samples that extend it
MIN_IMPACT_KURTOSIS = 5  # Gaussian noise has 3
# A motor's current and voltage are meant to be at the mains frequency.
_ELECTRICAL = re.compile(r"\b(currents?|strom|amps?|ampere|voltage|phase)\b|^[iuv] ?[abcuvwrst123]?$")
_ACOUSTIC = re.compile(r"\b(mic|microphone|sound|audio)\b")
_AXIS = re.compile(
    r"(\b|(?<=\ba)|(?<=acc)|(?<=accel)|(?<=vib))[xyz]\b|\b(horizontal|vertical|axial|radial)\b"
)


def _is_white(blocks: np.ndarray) -> np.ndarray:
    power = compute_periodogram(blocks)
    bands = [band.mean(-1) for band in np.array_split(power[:, 2 : int(0.8 * power.shape[-1])], 8, -1)]
    return np.max(bands, 0) < 4 * np.min(bands, 0)


def _is_hum(windows: np.ndarray, rate: float, max_residual: float = MAX_RESIDUAL) -> np.ndarray:
    length = windows.shape[-1]
    return detect_hum(windows.reshape(-1, length), length, rate, max_residual).reshape(windows.shape[:-1])


def _compute_mains_phasors(blocks: np.ndarray, rate: float) -> np.ndarray:
    """Returns the RMS phasors (2, rows) of `blocks` (rows, n) at each of `MAINS_HZ`."""
    window = np.hanning(size := blocks.shape[-1])
    kernels = window * np.exp(-2j * np.pi * np.outer(MAINS_HZ, np.arange(size)) / rate)
    return kernels @ (blocks - blocks.mean(-1, keepdims=True)).T * (np.sqrt(2) / window.sum())


@np.errstate(over="ignore", invalid="ignore")  # Samples whose squares overflow float32 are not hum.
def _measure_blocks(windows: np.ndarray, size: int, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the RMS of each window's first `size` samples, and whether the whole window is hum."""
    centred = windows[..., :size] - windows[..., :size].mean(-1, keepdims=True, dtype=np.float64)
    level, is_hum = np.sqrt(np.vecdot(centred, centred) / size), _is_hum(windows, rate)
    if is_hum.any():  # A 1 kHz test tone has the mains' period too, but lacks its fundamental.
        fundamental = np.abs(_compute_mains_phasors(centred[is_hum], rate)).max(0)
        is_hum[is_hum.copy()] = fundamental**2 > MIN_FUNDAMENTAL_FRACTION * level[is_hum] ** 2
    return level, is_hum


def _is_electrical(name: str, unit: str) -> bool:
    return bool(_ELECTRICAL.search(normalize_words(name))) or normalize_unit(unit) in ("a", "ma", "ka")


def _get_level_group(name: str, unit: str) -> str:
    """Returns a key that two channels share only if their levels are known to be in one unit."""
    key = normalize_words(name)
    if unit:  # Volts and counts say nothing of the transducer.
        return f"{normalize_unit(unit)} {_is_electrical(name, unit)} {bool(_ACOUSTIC.search(key))}"
    if _AXIS.search(key):  # the axes of one sensor
        return _AXIS.sub("*", key)
    # `accel 1` and `accel 2` are alike, but `data_1` and `data_2` may be anything.
    return re.sub(r"\d+", "*", key) if get_named_role(name) == SENSOR else f"={name}"


def _is_three_phase(block: np.ndarray, rate: float) -> bool:
    """Returns whether the mains phasors of samples (3, n) sum to zero, as a motor's currents do.

    The hum that loose cables pick up is in phase or in antiphase.
    """
    phasors = max(_compute_mains_phasors(block, rate), key=lambda row: np.abs(row).sum())
    angles = np.abs(np.angle(phasors * np.roll(phasors, 1).conj(), deg=True))
    return bool(abs(phasors.sum()) < 0.4 * np.abs(phasors).mean() and 80 < angles.min() <= angles.max() < 170)


def _find_pauses_between_impacts(blocks: np.ndarray, is_quiet: np.ndarray) -> np.ndarray:
    """Returns which of one sensor's quiet blocks lie among recurring impacts, as on a slow bearing."""
    is_pause, runs = np.zeros_like(is_quiet), find_runs(is_quiet)
    if len(find_runs(~is_quiet)) < 3:
        return is_pause
    loud_blocks = blocks[~is_quiet].astype(np.float64)
    squares = np.square(loud_blocks - loud_blocks.mean(-1, keepdims=True))
    if np.median(np.square(squares).mean(-1) / (np.square(squares.mean(-1)) + 1e-300)) > MIN_IMPACT_KURTOSIS:
        max_length = 2 * np.median(np.diff(runs)) + 1
        for start, stop in runs:
            is_pause[start:stop] = stop - start <= max_length
    return is_pause


def _find_dead_blocks(windows: np.ndarray, size: int, signal: Signal) -> np.ndarray:
    """Returns a mask (block_count, sensor_count). Each block is the first `size` samples of a window."""
    rate, units = signal.sample_rate or 1, signal.units or ("",) * len(signal.channels)
    blocks, channels = windows[..., :size], list(zip(signal.channels, units, strict=True))
    batches = filter(len, np.array_split(windows, -(-windows.size // BATCH_SAMPLES)))
    results = map_in_threads(partial(_measure_blocks, size=size, rate=rate), batches)
    level, is_hum = map(np.concatenate, zip(*results, strict=True))
    is_electrical = np.array([_is_electrical(*channel) for channel in channels])
    for first in np.flatnonzero(is_hum[:, :-2].any(0) | is_hum[:, 1:-1].any(0) | is_hum[:, 2:].any(0)):
        phases = slice(first, first + 3)
        if not any(get_named_role(*channel) == SENSOR for channel in channels[phases]):
            is_electrical[phases] |= _is_three_phase(blocks[level[:, first].argmax(), phases], rate)
    # The reference is the third loudest block, so that one impact does not make the others dead.
    reference = np.sort(level, 0)[-min(3, (len(level) + 3) // 4)]
    groups = np.array([_get_level_group(*channel) for channel in channels])
    is_quiet = level < MAX_DEAD_LEVEL * np.where(groups[:, None] == groups, reference, 0).max(1)
    for sensor in np.flatnonzero(is_quiet.any(0)):
        is_low = is_quiet[:, sensor].copy()
        is_mostly_hum = _is_hum(windows[is_low, sensor], rate, MAX_WHITE_RESIDUAL) & ~is_electrical[sensor]
        is_quiet[is_low, sensor] = is_mostly_hum | _is_white(blocks[is_low, sensor])
        is_quiet[:, sensor] &= ~_find_pauses_between_impacts(blocks[:, sensor], is_quiet[:, sensor])
    return is_quiet | (is_hum & ~is_electrical & (windows.shape[-1] / rate >= MIN_HUM_SECONDS))


def _read_windows(signal: Signal, starts: list[int], size: int) -> np.ndarray:
    """Returns (block_count, sensor_count, 2 * size): each block, continued for the hum detector."""
    # If the blocks cover the recording, one read is cheaper than many.
    samples = signal.read(0, signal.length) if len(starts) < MAX_BLOCK_COUNT else None

    def read_window(start: int) -> np.ndarray:
        is_reversed = start and start + 2 * size > signal.length  # No measure depends on time's direction.
        first, stop = (start - size, start + size) if is_reversed else (start, start + 2 * size)
        window = signal.read(first, stop) if samples is None else samples[:, first:stop]
        return window[:, ::-1] if is_reversed else window

    return np.stack([read_window(start) for start in starts])


def find_live_span(signal: Signal) -> tuple[Span, list[int], list[str]]:
    """Returns the usable span of `signal`, the indices of its live channels, and notes on what is dead.

    A channel is dropped if it is dead for at least half of the time in which any channel is live. The span
    excludes the intervals in which any remaining channel is dead.
    """
    rate = signal.sample_rate
    size = min(max(round(BLOCK_SECONDS * (rate or 1)), MIN_BLOCK_LENGTH), signal.length)
    edges = np.linspace(0, signal.length, min(signal.length // size, MAX_BLOCK_COUNT) + 1, dtype=int).tolist()
    is_dead = np.zeros((len(edges) - 1, len(signal.channels)), bool)
    if size >= MIN_BLOCK_LENGTH:
        windows = _read_windows(signal, edges[:-1], size)
        # Flat runs and gaps are known to the sample, so only blocks without them are classified here.
        is_finite = np.isfinite(windows)
        is_complete = is_finite[..., :size].all(-1) & (windows[..., :size] != windows[..., :1]).any(-1)
        windows = windows if is_finite.all() else np.where(is_finite, windows, 0)
        is_dead = _find_dead_blocks(windows, size, signal) & is_complete
    usable = [index for index in range(len(signal.channels)) if signal.find_segments([index], skip_flat=True)]
    is_running = ~is_dead[:, usable].all(1)
    live = [index for index in usable if is_running.any() and is_dead[is_running, index].mean() < 0.5]
    notes = [
        f"{name} is dead or unplugged, and is left out."
        for index, name in enumerate(signal.channels)
        if index not in live
    ]
    span = Span(tuple(signal.find_segments(live, skip_flat=True))) if live else Span()
    if is_dead[:, live].any():
        names = ", ".join(signal.channels[index] for index in live if is_dead[:, index].any())
        dead_spans = _find_dead_spans(signal, edges, is_dead[:, live], live)
        onset = f"{dead_spans[0][0] / rate:.2f} s" if rate else f"sample {dead_spans[0][0] + 1:,}"
        notes.append(
            f"{names} is dead or stopped for {len(Span(tuple(dead_spans))) / signal.length:.0%} of the time, "
            f"from {onset}. That is left out."
        )
        span = span.exclude_intervals(dead_spans)
    return span, live, notes


def _find_dead_spans(
    signal: Signal, edges: list[int], is_dead: np.ndarray, live: list[int]
) -> list[tuple[int, int]]:
    """Merges dead blocks into intervals, and extends each over the dead samples of the adjacent blocks."""
    spans: list[tuple[int, int]] = []
    for first, last in find_runs(is_dead.any(1)).tolist():
        start, stop = edges[first], edges[last]
        if first:
            limit, channel = edges[first - 1], live[is_dead[first].argmax()]
            (samples,) = signal.read(limit, start + MIN_BLOCK_LENGTH, [channel])
            start = max(start - _count_dead_samples(samples[::-1]), limit)
        if last < len(is_dead):
            # The search starts in the last dead block, of which a long recording has only the start
            # classified. It covers two more, because a block is hum only if its continuation is.
            limit, channel = edges[min(last + 2, len(is_dead))], live[is_dead[last - 1].argmax()]
            (samples,) = signal.read(edges[last - 1], limit, [channel])
            stop = min(max(stop, edges[last - 1] + MIN_BLOCK_LENGTH + _count_dead_samples(samples)), limit)
        spans.append((spans.pop()[0] if spans and start <= spans[-1][1] else start, stop))
    return spans


def _count_dead_samples(samples: np.ndarray) -> int:
    """Returns the number of leading `samples` whose roughness is like that of the first, dead, block."""
    steps = np.diff(np.nan_to_num(samples.astype(np.float64), posinf=0, neginf=0))
    length = len(steps) - len(steps) % MIN_BLOCK_LENGTH
    roughness = steps[:length].reshape(-1, MIN_BLOCK_LENGTH).std(1)
    differs = np.maximum(roughness, roughness[0]) > MAX_ROUGHNESS_RATIO * np.minimum(roughness, roughness[0])
    return int(differs.argmax()) * MIN_BLOCK_LENGTH if differs.any() else len(samples)
