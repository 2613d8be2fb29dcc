"""Hashes by which a lab's server finds duplicates between sites that send it no samples.

Each is a hash of the linear-prediction residual around a peak of a recording's curvature (its second
difference). A copy, an excerpt or an export with another gain has the same peaks. Only the residual's signs
are hashed, so even an inverted hash would reveal no sample.
"""

from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tasks.data.duplicates.leaks import RecordingUse, describe_leak
from tasks.data.recording_ids import HASH_LENGTH, hash_bytes
from tasks.data.task import SERVER, DataSummary, RecordingHashes
from tasks.errors import FedslimError
from tasks.readers import Signal
from tasks.readers.table import iterate_block_spans

MAX_HASHES_PER_SITE, MAX_HASHES_PER_CHANNEL = 512, 64
_RADIUS = 72  # samples on each side of a peak
_PREDICTOR_ORDER, _MIN_CANDIDATE_PEAKS = 16, 8
_MAX_CORRELATION = 0.7  # that of two sign vectors that differ in 15% of their elements
_MIN_DISTINCT_VALUES = 8  # pulses and square waves are equal in different recordings


def compute_residual_hashes(recordings: Sequence[tuple[Signal, str, bool]]) -> RecordingHashes:
    """Return at most `MAX_HASHES_PER_SITE` hashes of a site's (signal, label, is_test) recordings."""
    channel_count = sum(len(signal.channels) for signal, _, _ in recordings)
    hash_count = min(-(-MAX_HASHES_PER_SITE // max(channel_count, 1)), MAX_HASHES_PER_CHANNEL)
    ranked_items = {
        (rank, (hash_text, label, is_test))
        for signal, label, is_test in recordings
        for channel in range(len(signal.channels))
        for rank, hash_text in enumerate(_hash_channel(signal, channel, hash_count))
    }
    # Sites with more channels than hashes all keep the smallest hashes, so their selections still overlap.
    return RecordingHashes.pack(item for _, item in sorted(ranked_items)[:MAX_HASHES_PER_SITE])


def require_no_shared_hashes(summaries: Sequence[DataSummary]) -> None:
    """Raise FedslimError, naming the sites and labels, if a hash that two sites sent shows a leak."""
    first_uses: dict[str, RecordingUse] = {}
    leaks: dict[tuple[RecordingUse, RecordingUse], None] = {}  # an ordered set
    for summary in summaries:
        items = summary.fingerprints.unpack(HASH_LENGTH)
        for hash_text, label, is_test in islice(items, MAX_HASHES_PER_SITE):
            use = RecordingUse(summary.site, label, is_test)
            first_use = first_uses.setdefault(hash_text, use)
            if first_use.site != use.site and describe_leak(first_use, use):
                leaks[first_use, use] = None
    if leaks:
        lines = [f"The same recording is in {' and in '.join(map(_format_use, uses))}." for uses in leaks]
        advice = "Scores on copies mean nothing, so keep each recording at one site."
        raise FedslimError("\n".join([*lines[:10], advice]))


def _format_use(use: RecordingUse) -> str:
    if use.site == SERVER:
        location = "the test set" if use.is_test else "the calibration set"
    else:
        location = f"the {'test' if use.is_test else 'training'} data of {use.site}"
    return f"{location} ('{use.label}')" if use.label else location


def _hash_channel(signal: Signal, channel: int, hash_count: int) -> list[str]:
    """Return the hashes at a channel's highest curvature peaks, the highest first."""
    peaks = nlargest(max(hash_count, _MIN_CANDIDATE_PEAKS), _iterate_curvature_peaks(signal, channel))
    segments = [signal.read(index - _RADIUS, index + _RADIUS, [channel])[0] for _, index in peaks]
    segments = [segment for segment in segments if len(np.unique(segment)) >= _MIN_DISTINCT_VALUES]
    signs = np.reshape(list(map(_compute_residual_signs, segments)), (-1, 2 * _RADIUS - _PREDICTOR_ORDER))
    # Signs that nearly recur within the recording are not noise, and could be in any other recording too.
    is_unique = (np.abs(signs @ signs.T) > _MAX_CORRELATION * signs.shape[1]).sum(1) == 1
    return [hash_bytes(np.packbits(row > 0).tobytes()) for row in signs[is_unique][:hash_count]]


def _iterate_curvature_peaks(signal: Signal, channel: int) -> Iterator[tuple[float, int]]:
    """Yield the height and the sample index of each block's highest local maxima of absolute curvature."""
    from scipy.ndimage import maximum_filter1d

    interior = slice(_RADIUS - 1, 1 - _RADIUS)
    for first, last in signal.find_segments([channel], skip_flat=True):
        for start, stop in iterate_block_spans(max(last - first - 2 * _RADIUS, 0), 1):
            samples = signal.read(first + start, first + stop + 2 * _RADIUS, [channel])[0]
            curvature = np.abs(np.diff(samples.astype(np.float64), 2))
            peaks = np.flatnonzero((curvature == maximum_filter1d(curvature, _RADIUS))[interior])
            heights = curvature[interior][peaks]
            for index in np.argsort(-heights, kind="stable")[:MAX_HASHES_PER_CHANNEL]:
                yield float(heights[index]), first + start + int(peaks[index]) + _RADIUS


def _compute_residual_signs(samples: np.ndarray) -> np.ndarray:
    # Tones and ringing recur in a machine's other recordings. The residual of a linear predictor does not.
    rows = sliding_window_view(samples - samples.mean(dtype=np.float64), _PREDICTOR_ORDER + 1)
    residual = rows[:, -1] - rows[:, :-1] @ np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0]
    return np.where(residual * residual[np.abs(residual).argmax()] > 0, 1, -1)  # the same for either polarity
