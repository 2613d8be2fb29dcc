"""Finds recordings that share samples: copies, excerpts, and exports with another format or gain.

Two recordings that overlap both hold the start of one of them. So each gives a short probe, and every
recording is scanned once for all the probes, keyed by the signs of 64 consecutive second differences.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tasks.readers.signal import Signal
from tasks.readers.table import iterate_block_spans

_KEY_BITS = 64
_MIN_PROBE_LENGTH, _MAX_PROBE_LENGTH = 256, 1024
_TOLERANCE = 2e-3  # the effect of rounding to four digits or 16 bits; far less than any sensor's noise
# A steady tone has the same keys everywhere. These bounds keep tones from making the search quadratic.
_MAX_PROBES_PER_KEY, _MAX_ATTEMPTS_PER_PROBE = 16, 4


@dataclass(frozen=True, eq=False)
class _Probe:
    signal_index: int
    signal: Signal
    channel: int
    start: int
    differences: np.ndarray  # from `_normalise_differences`

    def is_found_in(self, other: Signal, channel: int, start: int) -> bool:
        """Return whether `other` holds the probe's samples in `channel`, from `start` on."""
        length = len(self.differences) + 1

        def read_differences(signal: Signal, channel: int, start: int) -> np.ndarray:
            return _normalise_differences(signal.read(start, start + length, [channel])[0])

        def is_close(expected: np.ndarray, channel: int) -> bool:
            return bool(np.linalg.norm(read_differences(other, channel, start) - expected) < _TOLERANCE)

        if start < 0 or start + length > other.length or not is_close(self.differences, channel):
            return False
        # One shared channel, such as a generated trigger, doesn't make a duplicate if the others differ.
        return self.signal.channels[self.channel] != other.channels[channel] or all(
            is_close(read_differences(self.signal, index, self.start), other.channels.index(name))
            for index, name in enumerate(self.signal.channels)
            if name in other.channels
        )


def find_duplicate_pairs(signals: Sequence[Signal]) -> list[tuple[int, int]]:
    """Return the sorted pairs of indices of `signals` that share samples, with the smaller index first."""
    probes_by_key = defaultdict[int, list[tuple[_Probe, int]]](list)
    probes_by_content = defaultdict[bytes, list[_Probe]](list)
    for probe, samples in _iterate_probes(signals):
        probes_by_content[samples.tobytes()].append(probe)
        # The scan takes a key at every 64th sample only, so the probe offers all 64 alignments.
        keys = _compute_keys(sliding_window_view(samples, _KEY_BITS + 2)[:_KEY_BITS])
        for key, shift in {key: shift for shift, key in enumerate(keys[:, 0].tolist())}.items():
            probes_by_key[key].append((probe, shift))
    rare_keys = [key for key, probes in probes_by_key.items() if len(probes) <= _MAX_PROBES_PER_KEY]
    sorted_keys = np.sort(np.array(rare_keys, np.uint64))

    pairs: set[tuple[int, int]] = set()
    for first, *others in probes_by_content.values():
        matches = [other for other in others if first.is_found_in(other.signal, other.channel, other.start)]
        pairs.update(combinations(sorted({probe.signal_index for probe in (first, *matches)}), 2))
    for index, signal in enumerate(signals if rare_keys else ()):
        attempts = Counter[_Probe]()
        for channel, position, key in _find_keys(signal, sorted_keys):
            for probe, shift in probes_by_key[key]:
                pair = (min(index, probe.signal_index), max(index, probe.signal_index))
                if probe.signal_index == index or pair in pairs or attempts[probe] >= _MAX_ATTEMPTS_PER_PROBE:
                    continue
                attempts[probe] += 1
                if probe.is_found_in(signal, channel, position - shift):
                    pairs.add(pair)
    return sorted(pairs)


def _iterate_probes(signals: Sequence[Signal]) -> Iterator[tuple[_Probe, np.ndarray]]:
    """Yield a probe and its samples from the first long enough segment of each channel."""
    for index, signal in enumerate(signals):
        for channel in range(len(signal.channels)):
            for start, stop in signal.find_segments([channel], skip_flat=True):
                if stop - start >= _MIN_PROBE_LENGTH:
                    samples = signal.read(start, min(stop, start + _MAX_PROBE_LENGTH), [channel])[0]
                    yield _Probe(index, signal, channel, start, _normalise_differences(samples)), samples
                    break


def _compute_keys(samples: np.ndarray) -> np.ndarray:
    """Pack the signs of the second differences along the last axis into uint64 keys."""
    with np.errstate(all="ignore"):
        differences = np.diff(samples)
    is_convex = differences[..., 1:] > differences[..., :-1]
    packed = np.packbits(is_convex[..., : is_convex.shape[-1] // _KEY_BITS * _KEY_BITS], -1)
    return np.ascontiguousarray(packed).view(np.uint64)


def _find_keys(signal: Signal, sorted_keys: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield (channel, sample index, key) for the first occurrence of each of `sorted_keys` in each block."""
    for start, stop in iterate_block_spans(signal.length, len(signal.channels)):
        for channel, samples in enumerate(signal.read(start, stop + _KEY_BITS + 2)):
            keys = _compute_keys(samples)
            hits = np.flatnonzero(sorted_keys[np.searchsorted(sorted_keys, keys) % len(sorted_keys)] == keys)
            for hit in hits[np.unique(keys[hits], return_index=True)[1]].tolist():
                yield channel, start + hit * _KEY_BITS, int(keys[hit])


def _normalise_differences(samples: np.ndarray) -> np.ndarray:
    """Return the first differences at unit norm, which are independent of gain and offset."""
    differences = np.diff(np.nan_to_num(samples.astype(np.float64), posinf=0, neginf=0))
    return differences / (np.linalg.norm(differences) or 1.0)
