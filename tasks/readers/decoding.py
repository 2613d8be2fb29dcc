"""Decompression and character decoding of text files."""

import codecs
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import IO

from tasks.errors import FedslimError

ZIP_SIGNATURE = b"PK\x03"
_DECOMPRESSORS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7z": "lzma"}
_BLOCK_BYTES = 1 << 20
# Numbers, separators and NUL padding. UTF-16 text has a NUL beside each of these, and does not match.
_NON_WORD = re.compile(rb"(?<!\0)[-+\d.,;\s]+(?!\0)|\0{4,}")
# In these, the Windows-1252 bytes of `µs` or `m/s²` are likely letters.
_EXCLUDED_ENCODINGS = ("cp1250", "cp874", "tis-620", "big5")


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Opens `path` for binary reading. It decompresses gzip, bzip2, xz, and a zip archive of one file."""
    with path.open("rb") as file:
        if (start := file.peek(3)[:3]) != ZIP_SIGNATURE:
            yield import_module(_DECOMPRESSORS[start]).open(file) if start in _DECOMPRESSORS else file
            return
        archive = zipfile.ZipFile(file)
        members = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
        if len(members) != 1:
            raise FedslimError(f"it is an archive of {len(members)} files. Unpack it first.")
        yield archive.open(members[0])


def iterate_utf8_blocks(stream: IO[bytes], notes: list[str]) -> Iterator[bytes]:
    """Yields `stream` in UTF-8, and names any legacy encoding in `notes`. Invalid bytes become U+FFFD."""
    blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
    for block in blocks:
        if block.isascii() and b"\0" not in block:  # The first non-ASCII label may be far into a recording.
            yield block
            continue
        if not (encoding := _detect_encoding(block)).lower().startswith(("utf", "ascii")):
            notes.append(
                f"It is not UTF-8, and is read as {encoding}. If names are garbled, save it as UTF-8."
            )
        yield from map(str.encode, codecs.iterdecode(chain([block], blocks), encoding, "replace"))


def decode_text(content: bytes) -> str:
    """Returns `content` as text, in the encoding that is detected, with its line endings unchanged."""
    return b"".join(iterate_utf8_blocks(io.BytesIO(content), [])).decode()


def read_text_file(path: Path) -> str:
    """Returns `decode_text` of the file at `path`. Raises FedslimError if it can't be read."""
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise FedslimError(f"{path}: {error.strerror}") from error


def _detect_encoding(content: bytes) -> str:
    import chardet

    # The detector's models are of prose, so it gets each distinct word once, and no columns of numbers.
    words = b" ".join(dict.fromkeys(_NON_WORD.split(content)))
    era = chardet.EncodingEra.MODERN_WEB
    result = chardet.detect(
        words, encoding_era=era, prefer_superset=True, exclude_encodings=_EXCLUDED_ENCODINGS
    )
    return result["encoding"] or "utf-8"  # None stands for binary content.
