"""The columns that every format's reader returns, and their storage in temporary files."""

import mmap
import tempfile
import threading
import weakref
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial

import numpy as np

from tasks.readers.names import normalize_name, normalize_words, split_unit

MAX_COLUMNS, MAX_MATRIX_CHANNELS, MAX_TEXTS = 256, 64, 10_000
type Fetch = Callable[[int, int], np.ndarray]
type Fields = tuple[tuple[str, str], ...]
# Small recordings share an anonymous temporary file, so that thousands of them don't use up the file handles.
_scratches: weakref.WeakSet[_ScratchFile] = weakref.WeakSet()
_scratches_lock = threading.Lock()  # Sites read their files in threads.


class _ScratchFile:
    def __init__(self) -> None:
        self.file, self.lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115 - closed below
        weakref.finalize(self, self.file.close)


@dataclass(eq=False)
class Column:
    """One series of a file, with the metadata that the file gives for it."""

    name: str  # "" where the file gives none
    length: int
    fetch: Fetch | None  # rows [start, stop) in the file's own precision; None if the role says why not
    fields: Fields = ()  # the named values that apply to it, such as ("Sample rate", "25.6 kHz")
    unit: str = ""
    role: str = ""  # set by a reader only where the format states it
    texts: dict[float, str] = field(default_factory=dict)  # a text column's values, by their codes
    gap_rows: Iterable[int] = ()  # rows that follow an interruption, unless a time column shows otherwise
    format_location: Callable[[int], str] = lambda row: f"at sample {row + 1}"
    default_unit: str = ""  # stated for a whole file or matrix, so it applies only if this is a sensor
    start_time: datetime | None = None  # of a column of timestamps

    def __post_init__(self) -> None:
        self.name, unit = split_unit(self.name)
        self.unit = unit or self.unit.strip()

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns rows [start, stop), clipped to the length, in the file's dtype."""
        return self.fetch(start, min(stop, self.length)) if self.fetch else np.empty(0)

    def iterate_blocks(self) -> Iterator[np.ndarray]:
        """Yields all rows, in blocks of about a megabyte."""
        return (self.read(*span) for span in iterate_block_spans(self.length))

    @property
    def words(self) -> str:
        """The case-folded words of the name, separated by spaces."""
        return normalize_words(self.name)

    @cached_property
    def head(self) -> np.ndarray:
        """The finite values among the first 16,384 rows, in float64."""
        values = self.read(0, 16_384).astype(np.float64)
        return values if (is_finite := np.isfinite(values)).all() else values[is_finite]


def encode_text(texts: dict[float, str], text: str) -> float:
    """Returns a numeric code for `text`, ignoring case and spacing, and records it in `texts`.

    The code is a checksum, so threads need no shared counter.
    """
    code = float(zlib.crc32(normalize_name(text).rstrip(".").encode()))
    if len(texts) < MAX_TEXTS:
        texts.setdefault(code, text.strip())
    return code


def iterate_block_spans(length: int, width: int = 8) -> Iterator[tuple[int, int]]:
    """Yields [start, stop) row ranges that each hold about a million values of `width` columns."""
    rows = max((1 << 20) // max(width, 1), 4096)
    return ((start, min(start + rows, length)) for start in range(0, length, rows))


def spool_blocks(blocks: Iterable[Sequence[np.ndarray]], width: int) -> tuple[int, list[Fetch]]:
    """Writes `blocks` of `width` columns to a temporary file. Returns the row count and a fetch for each."""
    with _scratches_lock:
        scratch = (
            next((candidate for candidate in _scratches if candidate.file.tell() < 64 << 20), None)
            or _ScratchFile()
        )
        _scratches.add(scratch)
    file, edges, locations = scratch.file, [0], []
    for block in (block for block in blocks if len(block[0])):
        edges.append(edges[-1] + len(block[0]))
        with scratch.lock:
            locations.append(
                [(file.tell(), v.dtype, file.write(np.ascontiguousarray(v).data)) for v in block]
            )
            file.flush()

    def fetch(column: int, start: int, stop: int) -> np.ndarray:
        # Each call maps the file anew, since the pages of a persistent map would stay resident.
        mapped, slices = mmap.mmap(scratch.file.fileno(), 0, access=mmap.ACCESS_READ), []
        for index in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            (offset, dtype, _), first = locations[index][column], edges[index]
            values = np.frombuffer(mapped, dtype, edges[index + 1] - first, offset)
            slices.append(values[max(start - first, 0) : stop - first])
        return np.concatenate(slices)

    return edges[-1], [partial(fetch, column) for column in range(width)]


def spool_column(blocks: Iterable[np.ndarray]) -> tuple[int, Fetch]:
    """Works like `spool_blocks`, for the blocks of one column."""
    length, (fetch,) = spool_blocks(([block] for block in blocks), 1)
    return length, fetch
