"""Reads the rows of a manifest CSV, however a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from tasks.errors import FedslimError, build_unknown_name_error
from tasks.readers import decode_text, read_text_file
from tasks.readers.names import normalize_name, split_words

EXTRA_CELLS = "extra"
REQUIRED_COLUMNS = ("path", "site")
_HEADING_PATTERNS = {
    **{column: column for column in ("site", "condition", "machine", "bearing")},
    "path": "path|file(name|path)?",
    "label": "label|class",
    "sample_rate": "sampl(e|ing)rate(hz)?",
    "channels": "channels?",
    "rpm": "(speed)?rpm",
    "time": "(date)?time|timestamp",
}
_BEARING_POSITION = (
    r"\d|[ab]|n?de|fe|(non)?drive(end|side)?|fan(end|side)|[io]b|(in|out)board|front|rear|second|2nd"
)
_SECOND_BEARING = re.compile(f"({_BEARING_POSITION})bearing|bearing({_BEARING_POSITION})")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\u200b\ufeff]")  # a terminal's colours, and padding
_MAX_BYTES = 50_000_000
_LONG_TABLE_ROWS = 32


def is_manifest(path: Path) -> bool:
    """Return whether `path` is a text file whose heading names a manifest's columns rather than channels."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            head = file.read(1 << 13)
        # Most files are ruled out without the cost of decoding them.
        may_have_paths = re.search(b"path|file", head.replace(b"\0", b"").lower())
        lines = decode_text(head).splitlines() if may_have_paths else []
    except FedslimError, OSError:  # reading it as a recording names the cause
        return False
    if not (location := _find_heading(lines)):
        return False
    # A long table may name the file that each sample came from, but then row after row names the same one.
    line_index, separator = location
    headings, *rows = (line.split(separator) for line in lines[line_index:][: _LONG_TABLE_ROWS + 1])
    index = list(map(_match_column, headings)).index("path")
    paths = [row[index] for row in rows if row[index:] and row[index].strip()]
    return len(paths) < _LONG_TABLE_ROWS or len(set(paths)) > 1


def read_rows(path: Path, required_columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and cells by column. `EXTRA_CELLS` has those beyond the heading."""
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise FedslimError(f"{path}: it has {size:,} bytes, and a manifest may have at most {_MAX_BYTES:,}.")
    lines = re.split(r"\r\n?|\n", read_text_file(path))
    if not (location := _find_heading(lines)):
        raise FedslimError(f"{path}: a manifest needs a heading row with the columns path, label and site.")
    first_line, separator = location
    text = "\n".join(lines[first_line:])
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        headings = next(reader)
        columns = _resolve_columns(path, headings, required_columns)
        for row in reader:
            cells = [_INVISIBLE.sub("", cell).strip() for cell in row]
            if any(cells) and row != headings and not (cells[0].startswith("#") and not any(cells[1:])):
                extra_cells = {EXTRA_CELLS: "".join(cells[len(columns) :])}
                yield first_line + reader.line_num, dict(zip(columns, cells, strict=False)) | extra_cells
    except csv.Error as error:
        raise FedslimError(f"{path}, line {first_line + reader.line_num}: {error}.") from error


def _normalise_heading(heading: str) -> str:
    return "".join(split_words(heading))


def _match_column(heading: str) -> str:
    """Return the column that `heading` names, or ""."""
    key = _normalise_heading(heading)
    return next((column for column, pattern in _HEADING_PATTERNS.items() if re.fullmatch(pattern, key)), "")


def _find_heading(lines: list[str]) -> tuple[int, str] | None:
    """Return the heading's line index, below any title, and its separator."""
    for index, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            columns = set(map(_match_column, line.split(separator))) - {""}
            # A recording may carry `label` and `site` columns beside its channels, but no paths. Its
            # header may have a line such as `File name,run 7`, so the rest must be a manifest's columns.
            if ("path" in columns and len(columns) >= 2) or line.strip().lower() == "path":
                return index, separator
    return None


def _resolve_columns(path: Path, headings: list[str], required_columns: Sequence[str]) -> list[str]:
    """Return each heading's column, or "" for one that is not read, such as remarks."""
    keys, columns = list(map(_normalise_heading, headings)), []
    for key, column in zip(keys, map(_match_column, headings), strict=True):
        # Beside a `path` column, a synonym such as `file` is not read.
        exact_key = _normalise_heading(column)
        columns.append("" if key != exact_key and exact_key in keys else column)
    absent_columns = [column for column in _HEADING_PATTERNS if column not in columns]
    for heading, key, column in zip(headings, keys, columns, strict=True):
        if column and columns.count(column) > 1:
            raise FedslimError(f"{path}: the column '{column}' appears twice.")
        if not column and _SECOND_BEARING.fullmatch(key):
            raise FedslimError(
                f"{path}: the column '{heading}' is not read. Give the sensor's bearing under 'bearing'."
            )
        name = normalize_name(heading)
        if not column and get_close_matches(name, set(absent_columns) - {"time"}, cutoff=0.8):
            raise FedslimError(f"{path}: {build_unknown_name_error('column', name, absent_columns)}")
    for column in required_columns:
        if column in absent_columns and not (column == "site" and "machine" in columns):
            raise FedslimError(f"{path}: the column '{column}' is missing.")
    return columns
