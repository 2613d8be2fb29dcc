"""Reads CSV, LVM and other text tables with pyarrow, and cell by cell only where pyarrow rejects a line."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tasks.errors import FedslimError
from tasks.readers import roles, text_layout
from tasks.readers.cells import BLANK, CLOCK, NUMBER, TEXT, classify_cell, has_number, parse_number
from tasks.readers.decoding import iterate_utf8_blocks, open_decompressed
from tasks.readers.fields import parse_header_rate
from tasks.readers.table import Column, Fields, encode_text, spool_blocks
from tasks.readers.timestamps import SECONDS_PER_DAY, find_zone_in_name, find_zone_suffix, parse_time_of_day
from tasks.readers.units import parse_time_unit
from tasks.threads import map_in_threads

_HEAD_BYTES, _HEAD_LINES = 1 << 18, 2000  # the part of a file from which its layout is inferred
_MIN_BLOCK_BYTES = 8192  # a block that pyarrow rejects is subdivided down to this size
_MAX_SKIPPED_LINES = 1_000_000
_LOCAL_DATE = rb"(?<![\d-])\d+[./]\d+[./]\d+ (?=\d\d:\d\d:)"  # removed, since pyarrow reads only ISO dates
# The columns of a block, and its lines without samples, each with the index of the row that it precedes.
type _ParsedBlock = tuple[list[np.ndarray], list[tuple[int, str]]]


def read_columns(path: Path, notes: list[str]) -> list[Column]:
    """Returns the columns of a text table, and describes in `notes` the lines that are skipped."""
    head = next(blocks := _iterate_line_blocks(path, notes))
    raw_lines = head[: head.find(b"\n", _HEAD_BYTES) + 1 or None].splitlines(keepends=True)[:_HEAD_LINES]
    lines = [line.rstrip(b"\r\n").decode() for line in raw_lines] or [""]
    layout = text_layout.find_layout(lines)
    first, kinds = text_layout.find_first_row(lines, layout, notes), layout.kinds
    names, units = text_layout.parse_names_and_units(lines[: first + 1], layout)
    notes += ["Its header does not name its columns one by one."] if first and kinds[1:] and not names else []
    kinds += [BLANK] * (max(names, default=0) + 1 - len(kinds))  # A named column may fill later.
    for i, name in names.items():
        kinds[i] = TEXT if kinds[i] == BLANK and roles.get_named_role(name) == roles.LABEL else kinds[i]
    if has_number(layout.split_line(lines[first])[len(kinds) :]):
        notes.append(f"Line {first + 1} has more numbers than the other rows; the extra ones are left out.")
    parser = _Parser(layout, lines[first:])
    body = chain([head[sum(map(len, raw_lines[:first])) :]], blocks)
    length, fetches = spool_blocks(parser.iterate_blocks(body), len(kinds))

    skipped_rows, spacing = [row for row, _ in parser.skipped_lines], parser.spacing
    heading = list(names.values())
    remarks = [(row, cells) for row, line in parser.skipped_lines if (cells := layout.split_line(line))]
    if any(
        cells != heading and len(cells) == len(heading) > 1 and heading[0] in cells for _, cells in remarks
    ):
        raise FedslimError(f"its columns change midway, from {heading}. Save each table as a separate file.")
    fields = _collect_fields(lines, first, parser, names)
    # A row of empty cells is how a spreadsheet saves lost samples.
    gap_rows = {row for row, line in parser.skipped_lines if line.strip() or len(kinds) == 1}
    if lines[0].startswith(text_layout.LVM):
        fields = tuple((name.replace("Delta_X", "Delta_X (s)"), text) for name, text in fields)
        units |= {i: "s" for i, name in names.items() if name == "X_Value"}
        names = {i: name for i, name in names.items() if name not in ("X_Value", "Comment")}
        gap_rows -= _find_contiguous_lvm_segments(lines[:first], remarks, layout, fields)
    elif remarks:
        line = first + 1 + (remarks[0][0] + bisect_left(skipped_rows, remarks[0][0])) * spacing
        notes.append(f"Line {line} and {len(remarks) - 1:,} more are text, not samples, and are left out.")

    def format_location(row: int) -> str:
        return f"on line {first + 1 + (row + bisect_right(skipped_rows, row)) * spacing}"

    header_units = [text for name, text in fields if name.lower() in ("unit", "units")]
    default_unit = next((unit for unit in header_units if not parse_time_unit(unit)), "")
    create_column = partial(
        Column, gap_rows=gap_rows, format_location=format_location, default_unit=default_unit
    )
    columns = []
    for i, (fetch, texts) in enumerate(zip(fetches, parser.texts, strict=True)):
        unit, role = ("s", roles.CLOCK) if kinds[i] == CLOCK else (units.get(i, ""), "")
        # In `X:0.7`, the constant text is the next column's name.
        if not (layout.is_serial and i not in names and len(texts) == 1):
            columns.append(create_column(names.get(i, ""), length, fetch, fields, unit, role, texts))
    return columns


def _collect_fields(lines: list[str], first: int, parser: _Parser, names: dict[int, str]) -> Fields:
    """Returns the named values above, beside and among the samples, which start at `lines[first]`."""
    layout = parser.layout
    beside = [line for line in lines[first : first + 32] if layout.kinds[0] == BLANK and line[:1].isalpha()]
    among = [line for _, line in parser.skipped_lines[:2000] if not line.startswith(("Date", "Time"))]
    fields = text_layout.parse_header_fields([*lines[:first], *beside, *dict.fromkeys(among)], layout)
    if CLOCK not in layout.kinds:
        return fields
    start = " ".join(cell for cell in layout.split_line(lines[first]) if classify_cell(cell) != NUMBER)
    zone = find_zone_in_name(names.get(layout.kinds.index(CLOCK), ""))
    return (*fields, ("start", start), ("time zone", zone))


def _find_contiguous_lvm_segments(
    header: list[str], remarks: list[tuple[int, list[str]]], layout: text_layout.Layout, fields: Fields
) -> set[int]:
    """Returns the first rows of the LVM segments whose X0 continues the time of the previous segment."""
    properties = dict(cells[:2] for cells in map(layout.split_line, header) if cells[1:])
    if properties.get("X_Dimension", "Time") != "Time":
        raise FedslimError(f"its X axis is {properties['X_Dimension']}, so it holds {roles.SPECTRUM}.")
    rate = parse_header_rate(fields)[0] or 0
    origin = parse_number(properties.get("X0", ""), layout.decimal) or 0
    starts = ((row, [*cells, ""][1]) for row, cells in remarks if cells[0] == "X0")
    return {
        row
        for row, x0 in starts
        if abs(((parse_number(x0, layout.decimal) or 0) - origin) * rate - row) < 0.5
    }


def _iterate_line_blocks(path: Path, notes: list[str]) -> Iterator[bytes]:
    """Yields a file's text in UTF-8, in blocks of whole lines."""
    with open_decompressed(path) as stream:
        pending = next(blocks := iterate_utf8_blocks(stream, notes), b"")
        for block in blocks:
            if not (end := pending.rfind(b"\n", 0, -1) + 1 or pending.rfind(b"\r", 0, -1) + 1):
                raise FedslimError(text_layout.PACKED_WAVEFORM_MESSAGE)
            yield pending[:end]
            pending = pending[end:] + block
        yield pending


class _Parser:
    """Parses blocks of lines into numeric columns, and collects the lines that hold no samples."""

    def __init__(self, layout: text_layout.Layout, lines: list[str]) -> None:
        self.layout, self.first_line = layout, lines[0]
        self.spacing = 2 if 3 * lines.count("") > len(lines) + 3 else 1  # 2 if every other line is blank
        self.skipped_lines: list[tuple[int, str]] = []  # each with the index of the row that it precedes
        self.texts = [dict[float, str]() for _ in layout.kinds]
        self.zoned_columns: list[int] = []  # clocks with a zone that pyarrow can't parse
        types, cells = {}, layout.split_line(lines[0]) + [""] * len(layout.kinds)
        for index, (kind, cell) in enumerate(zip(layout.kinds, cells, strict=False)):
            dtype = pa.dictionary(pa.int32(), pa.string()) if kind == TEXT else pa.float64()
            if kind == CLOCK:
                has_iso_date, zone = re.match(r"\d{4}-\d\d-\d\d.\d\d:", cell), find_zone_suffix(cell)[0]
                is_iso_zone = has_iso_date and re.fullmatch(r"Z|[-+][\d:]+", zone)
                dtype = (
                    pa.timestamp("ns", "UTC" if is_iso_zone else None) if has_iso_date else pa.time64("ns")
                )
                self.zoned_columns += [index] if zone and not is_iso_zone else []
            types[f"f{index}"] = dtype
        self.options = csv.ConvertOptions(column_types=types, null_values=[""], decimal_point=layout.decimal)

    def iterate_blocks(self, blocks: Iterator[bytes]) -> Iterator[list[np.ndarray]]:
        """Yields the columns of each block, in order. Blocks are parsed in threads."""
        row_count = 0
        for columns, skipped_lines in chain.from_iterable(map_in_threads(self._parse, blocks)):
            self.skipped_lines += [(row_count + row, line) for row, line in skipped_lines]
            if len(self.skipped_lines) > _MAX_SKIPPED_LINES:
                raise FedslimError(f"more than {_MAX_SKIPPED_LINES:,} of its lines hold no samples.")
            row_count += len(columns[0])
            yield columns

    def _parse(self, block: bytes) -> list[_ParsedBlock]:
        if columns := self._parse_with_arrow(block):
            return [(columns, [])]
        parts = re.findall(rb"(?s).{1,%d}[^\r\n]*\r*\n?" % max(len(block) // 8, _MIN_BLOCK_BYTES), block)
        return [*chain(*map(self._parse, parts))] if parts[1:] else [self._parse_by_cell(block)]

    def _parse_with_arrow(self, block: bytes) -> list[np.ndarray] | None:
        """Returns the columns of `block`, or None if any of its lines is irregular."""
        layout, width, first = self.layout, len(self.layout.kinds), self.layout.kinds.index(NUMBER)
        zone, offset_seconds = self._find_zone(block)
        zone_count = block.count(zone) if zone else 0
        block = block.replace(zone, b"") if zone else block
        if layout.is_serial or layout.unit_suffix:
            block = layout.normalize_text(block.decode()).encode()
        if layout.separator != " " and (date := re.search(_LOCAL_DATE, block[:999])):
            block = block.replace(date[0], b"")
        if layout.separator == " ":  # Keeps one space of each run, and none at the start of a line.
            characters = np.frombuffer(b"\n" + block.replace(b"\t", b" "), np.uint8)
            block = characters[1:][(characters[1:] != 32) | (characters[:-1] > 32)].tobytes()
        options = csv.ReadOptions(
            use_threads=False, block_size=len(block) + 1, autogenerate_column_names=True
        )
        dialect = csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=self.spacing > 1)
        dialect.quote_char = b'"' in block and '"'
        try:
            arrays = (
                csv.read_csv(pa.py_buffer(block), options, dialect, self.options).combine_chunks().columns
            )
        except pa.ArrowInvalid:
            return None
        if (
            not arrays[first:]
            or arrays[first].null_count
            or any(c.null_count < len(c) for c in arrays[width:])
        ):
            return None
        columns = list(
            map(convert_arrow_array, (array.chunk(0) for array in arrays), self.texts, strict=False)
        )
        if zone and zone_count != len(arrays[0]) * len(
            self.zoned_columns
        ):  # It was removed from other cells too.
            return None
        for index in self.zoned_columns if zone else ():
            columns[index] = (columns[index] - offset_seconds) % SECONDS_PER_DAY
        return columns + [np.full(len(arrays[0]), np.nan, np.float32)] * (width - len(columns))

    def _find_zone(self, block: bytes) -> tuple[bytes, float]:
        """Returns the first row's zone and its offset in seconds. Rows in another zone then fail to parse."""
        if not self.zoned_columns or not (lines := block[:4096].lstrip(b"\r\n").splitlines()):
            return b"", 0.0
        cells = self.layout.split_line(lines[0].decode(errors="ignore"))[self.zoned_columns[0] :]
        zone, offset_seconds = find_zone_suffix(cells[0] if cells else "")
        return zone.encode(), offset_seconds

    def _parse_by_cell(self, block: bytes) -> _ParsedBlock:
        layout, width, rows, skipped_lines = self.layout, len(self.layout.kinds), list[object](), []
        for line in re.findall(r"(?!\Z)([^\r\n]*)(?:\r\n?|\n|\Z)", block.decode()):
            if not layout.is_sample_row(cells := layout.split_line(line)):
                skipped_lines += [(len(rows), line[:1000])] if line or self.spacing == 1 else []
                continue
            # With a number too many, or too few between spaces, any cell may be in the wrong column.
            is_short = layout.separator == " " and len(cells) < width
            is_misaligned = is_short or has_number(cells[width:])
            cells = ([] if is_misaligned and line != self.first_line else cells) + [""] * width
            rows.append([self._parse_cell(column, cell) for column, cell in enumerate(cells[:width])])
        return list(np.array(rows, np.float64).reshape(-1, width).T), skipped_lines

    def _parse_cell(self, column: int, cell: str) -> float | None:
        if (kind := self.layout.kinds[column]) == TEXT:
            return encode_text(self.texts[column], cell)
        return parse_time_of_day(cell) if kind == CLOCK else parse_number(cell, self.layout.decimal)


def convert_arrow_array(column: pa.Array, texts: dict[float, str]) -> np.ndarray:
    """Returns numbers as they are, times as seconds since midnight, and strings as codes added to `texts`.

    It reads the buffers directly, because `to_numpy` imports pandas.
    """
    column = column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column
    if not pa.types.is_primitive(column.type) or pa.types.is_boolean(column.type):
        coded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
        codes = [encode_text(texts, str(text)) for text in coded.dictionary.to_pylist()]
        indices = np.nan_to_num(convert_arrow_array(coded.indices, {}), nan=-1).astype(int)
        return np.array([*codes, np.nan])[indices]
    letter = "f" if pa.types.is_floating(column.type) else "u" if str(column.type)[0] == "u" else "i"
    (valid, data), rows = column.buffers(), slice(column.offset, column.offset + len(column))
    values = np.frombuffer(data, f"{letter}{column.type.bit_width // 8}", rows.stop)[rows]
    if hasattr(column.type, "unit"):  # Nanoseconds since 1970 don't fit a float64.
        tick_seconds = parse_time_unit(column.type.unit)
        values = values % round(SECONDS_PER_DAY / tick_seconds) * tick_seconds
    is_valid = column.null_count and np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[rows]
    return np.where(is_valid, values, np.nan) if column.null_count else values
