"""Identifies a site's recordings across runs, so that `--from` counts each of them once."""

import hashlib
import os
from base64 import b64encode
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tasks.data.task import RecordingHashes
from tasks.readers import Signal

HASH_LENGTH = 11  # base64 characters: 66 bits, so that thousands of sites have no collision
_PATH_HASH_LENGTH = 6
_SEGMENT_COUNT, _SEGMENT_LENGTH = 4, 512


class RecordingId(NamedTuple):
    """One of the recordings that a site's summary lists."""

    content_hash: str
    path_hash: str
    label: str
    is_test: bool


def hash_bytes(content: bytes, length: int = HASH_LENGTH) -> str:
    """Return the first `length` base64 characters of the SHA-256 of `content`."""
    return b64encode(hashlib.sha256(content).digest()).decode()[:length]


def compute_content_hash(signal: Signal) -> str:
    """Hash the length of `signal`, and whether each sample of a few segments exceeds the one before.

    The hash survives a rename, a lossless conversion, another gain and another channel order.
    """
    segment_length = min(_SEGMENT_LENGTH, signal.length)
    starts = np.linspace(0, signal.length - segment_length, _SEGMENT_COUNT).astype(int).tolist()
    samples = np.hstack([signal.read(start, start + segment_length) for start in starts])
    channel_bits = sorted(np.packbits(channel[1:] > channel[:-1]).tobytes() for channel in samples)
    return hash_bytes(b"%d " % signal.length + b"".join(channel_bits))


def compute_recording_id(signal: Signal, path: Path, first_sample: int) -> str:
    """Return the content hash followed by a hash of `path`. `first_sample` tells a table's parts apart."""
    location = b"%d " % first_sample + os.fsencode(path.absolute())
    return compute_content_hash(signal) + hash_bytes(location, _PATH_HASH_LENGTH)


def unpack_recording_ids(packed_ids: RecordingHashes) -> list[RecordingId]:
    """Return the recordings in a summary's `recording_ids`."""
    return [
        RecordingId(text[:HASH_LENGTH], text[HASH_LENGTH:], label, is_test)
        for text, label, is_test in packed_ids.unpack(HASH_LENGTH + _PATH_HASH_LENGTH)
    ]
