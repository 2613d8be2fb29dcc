"""Opens a recording: detects its format from its content, and calls that format's reader."""

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from tasks.errors import FedslimError
from tasks.readers import formats
from tasks.readers.assemble import assemble_signal
from tasks.readers.decoding import ZIP_SIGNATURE, decode_text, open_decompressed
from tasks.readers.names import split_words
from tasks.readers.signal import Signal
from tasks.readers.table import Column

# Suffixes select no reader. They ensure that a damaged recording is reported rather than skipped.
_SUFFIXES = {".csv", ".tsv", ".dat", ".asc", ".lvm", ".npy", ".npz", ".wav", ".flac", ".uff", ".unv", ".bunv"}
_SUFFIXES |= {".ufb", ".mat", ".h5", ".hdf5", ".parquet", ".tdms", ".xlsx", ".xls"}
# The first bytes of each format. MATLAB's version 4 has no signature.
_SIGNATURES = {
    formats.read_audio: rb"(RIFF|RIFX|RF64)....WAVE|fLaC",
    formats.read_hdf5: rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n",
    formats.read_matlab: rb"MATLAB \d\.\d MAT-file",
    formats.read_npy: rb"\x93NUMPY",
    formats.read_parquet: rb"PAR1",
    formats.read_tdms: rb"TDSm",
    formats.read_uff: rb"\s*    -1 *\r?\n +\d+b?\s.{0,999}[A-Za-z]{3}",
}


def read_signal(path: Path, requested_names: Sequence[str] = ()) -> Signal:
    """Opens the recording at `path`, or raises a FedslimError that names the file and the cause.

    `requested_names` are names or patterns. They choose among series of different lengths or rates, and
    add columns that are not classified as sensors.
    """
    if not path.is_file():
        raise FedslimError(
            f"{path}: {'this is a directory, not a file' if path.is_dir() else 'no such file'}."
        )
    if path.stat().st_size == 0:
        raise FedslimError(f"{path}: the file is empty.")
    try:
        reader, notes = _find_reader(path)[0], list[str]()
        return assemble_signal(path, reader(path, notes), requested_names, notes)
    except FedslimError as error:
        raise FedslimError(f"{path}: {error}") from error
    except ModuleNotFoundError as error:
        raise FedslimError(f"{path}: it needs {error.name}. In a clone: pip install '.[formats]'") from error
    except Exception as error:  # Each library has its own exceptions for a damaged file.
        raise FedslimError(f"{path}: cannot be read ({str(error).strip() or repr(error)}).") from error


def is_recording(path: Path) -> bool:
    """Returns whether `path` is meant as a recording, judging by its suffix or else by its first bytes."""
    name = path.with_suffix("") if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip") else path
    if not path.is_file() or name.stem.lower() in ("readme", "license", "licence"):
        return False
    if name.suffix.lower() in _SUFFIXES or not path.stat().st_size:
        return name.suffix.lower() in _SUFFIXES
    try:
        text = _find_reader(path)[1]
    except Exception as error:  # If it can't be opened or unpacked, reading it will name the cause.
        return not isinstance(error, FedslimError)
    # Rows of samples differ only in their numbers, and have few words for each number.
    lines = [re.sub(r"\d[\d.]*([eE][-+]?\d+)?", " 0 ", line[:400]) for line in text.splitlines()[-32:]]
    templates = Counter(tuple(split_words(line)) for line in lines if split_words(line))
    row_counts = [
        count
        for template, count in templates.items()
        if count > 1 and len(template) <= 4 * template.count("0")
    ]
    return not text or 2 * sum(row_counts) > templates.total()


def _find_reader(path: Path) -> tuple[Callable[[Path, list[str]], list[Column]], str]:
    """Returns the reader for `path` and its first 32 kB of text, or "" if it is binary. Raises if unknown."""
    with path.open("rb") as file:
        names = zipfile.ZipFile(file).namelist() if (start := file.read(3)) == ZIP_SIGNATURE else []
    if "xl/workbook.xml" in names or any(name.endswith(".npy") for name in names):
        return formats.read_workbook if "xl/workbook.xml" in names else formats.read_npz, ""
    with open_decompressed(path) as stream:
        head = stream.read(1 << 15)
    reader = next(
        (reader for reader, signature in _SIGNATURES.items() if re.match(signature, head, re.S)), None
    )
    if reader and not head.startswith(start):
        raise FedslimError("only text is read while it is compressed. Unpack it first.")
    if reader or (path.suffix.lower() == ".mat" and b"\0\0" in head[:4]):
        return reader or formats.read_matlab, ""
    text = decode_text(head)
    if re.search(r"[\0-\x08]|\A\s*(%PDF|<[?!a-z]|\{|\[\s*[\"{\[])", text[:256]):
        raise FedslimError("unknown file type: it is not plain text with rows, nor a format that is read.")
    return formats.read_text, text
