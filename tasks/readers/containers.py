"""Columns from the arrays and nested structures of a container such as MAT, HDF5, NPZ, TDMS or UFF."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from tasks.readers import table
from tasks.readers.attributes import Attributes, decode_value, read_attributes
from tasks.readers.fields import parse_header_rate
from tasks.readers.roles import SPECTRUM, TIME
from tasks.readers.table import MAX_MATRIX_CHANNELS, Column, Fetch, Fields, iterate_block_spans
from tasks.readers.timestamps import convert_unix_time, parse_epoch, parse_start_time
from tasks.readers.units import parse_time_unit

# A matrix's columns are read one after another, and share one read of its rows.
_read_cached = lru_cache(maxsize=1)(lambda read, start, stop: read(start, stop))


def build_column_fetchers(read: Fetch, width: int) -> list[Fetch]:
    """Returns a fetch for each column of `read`, which returns arrays of shape (rows, width)."""
    return [partial(lambda i, start, stop: _read_cached(read, start, stop)[:, i], i) for i in range(width)]


def split_matrix(name: str, array: Any) -> list[Column]:
    """Returns the columns of a vector or matrix, whose longest axis is time. Other arrays get no fetch."""
    shape, size = tuple(array.shape), math.prod(array.shape)
    if (kind := array.dtype.kind) not in "iuf" or size < 2:
        role = {"c": SPECTRUM, "O": "pickled Python objects, which are never loaded"}.get(kind, "no samples")
        return [Column(name, size if kind == "c" else 1, None, role=role)]
    width, axis = size // max(shape), shape.index(max(shape))
    if sum(n > 1 for n in shape) > 2 or width > MAX_MATRIX_CHANNELS:
        role = f"a stack of windows {shape}, not samples by at most {MAX_MATRIX_CHANNELS} channels"
        return [Column(name, size, None, role=role)]

    def read(start: int, stop: int) -> np.ndarray:
        return np.moveaxis(array[(slice(None),) * axis + (slice(start, stop),)], axis, 0).reshape(-1, width)

    fetches = enumerate(build_column_fetchers(read, width), 1)
    return [Column(f"{name}_{n}" if name and width > 1 else name, max(shape), fetch) for n, fetch in fetches]


def spool_vector(
    name: str,
    chunks: Iterable,
    properties: Iterable[tuple[str, Any]],
    unit: str = "",
    zone: str | None = None,
) -> Column:
    """Returns a column of the numbers, times or strings in `chunks`. `zone` is the times' zone."""
    texts, origins = dict[float, str](), list[Any]()

    def convert_chunk(chunk: np.ndarray) -> np.ndarray:
        if chunk.dtype.kind in "Mm":
            origins[:] = origins or [chunk[0]]
            return (chunk - origins[0]) / np.timedelta64(1, "s")
        if chunk.dtype.kind in "iuf":
            return chunk
        return np.array([table.encode_text(texts, decode_value(text)) for text in chunk])

    length, fetch = table.spool_column(convert_chunk(np.asarray(chunk[:])) for chunk in chunks if len(chunk))
    fields = tuple((key, decode_value(value)) for key, value in properties)
    column = Column(name, length, fetch, fields, "s" if origins else unit, TIME if origins else "", texts)
    if origins and isinstance(origins[0], np.datetime64) and origins[0] > np.datetime64("1905"):
        column.start_time = convert_unix_time(int(origins[0].astype("M8[us]").astype(np.int64)), zone)
    return column


def _collect_scalars(key: str, node: Any) -> dict[str, str] | None:
    """Returns a structure's values by name, or None if it holds an array other than one value repeated."""
    if isinstance(node, Mapping):
        members = [_collect_scalars(*member) for member in node.items()]
        return (
            None if None in members else {k: text for member in members for k, text in (member or {}).items()}
        )
    if node.size > MAX_MATRIX_CHANNELS or len(values := set(np.ravel(node[...]).tolist())) > 1:
        return None
    return {key: decode_value(values.pop())} if values else {}


def iterate_tree_columns(
    node: Mapping[str, Any],
    path: str = "",
    inherited_fields: Fields = (),
    inherited: Attributes | None = None,
) -> Iterator[Column]:
    """Yields the columns of nested dicts of arrays. Scalars and lists describe sibling and nested arrays."""
    scalars = {key: _collect_scalars(key, member) for key, member in node.items()}
    values = {name: text for member in scalars.values() for name, text in (member or {}).items()}
    fields = tuple((dict(inherited_fields) | values).items())
    attributes, attribute_keys = read_attributes(node, inherited)
    array_keys = [key for key in node if scalars[key] is None and key not in attribute_keys]
    is_only_array = len(array_keys) == 1 and bool(path)  # a struct or data set with one array
    titles = {key.lower(): text for key, text in values.items() if key in node and is_only_array}
    for key in array_keys:
        member = node[key]
        name = titles.get("name") or titles.get("title") or ".".join(filter(None, [path, key]))
        if isinstance(member, Mapping):
            yield from iterate_tree_columns(member, name, fields, attributes.select(key))
        elif member.dtype.kind in "MmUSb" and len(member.shape) == 1:
            yield spool_vector(name, (member[a:b] for a, b in iterate_block_spans(member.size)), fields)
        elif (columns := split_matrix(name, member))[0].fetch is None:
            yield from columns
        else:
            yield from _spool_matrix(name, columns, fields, attributes.select(key), is_only_array)


def _spool_matrix(
    name: str, columns: list[Column], fields: Fields, attributes: Attributes, is_only_array: bool
) -> Iterator[Column]:
    """Unpacks and spools a matrix, so that the file can be closed."""
    width = len(columns)
    unpack = attributes.build_unpacker(name, width, is_only_array)
    spans = iterate_block_spans(columns[0].length, width)
    blocks = ([unpack(column.read(*span), index) for index, column in enumerate(columns)] for span in spans)
    names, units = attributes.get_names(name, width), attributes.get_units(width)
    for index, (column, fetch) in enumerate(zip(columns, table.spool_blocks(blocks, width)[1], strict=True)):
        column = replace(column, name=names[index] or column.name, fetch=fetch, fields=fields)
        # One unit for several columns is that of the sensors, not of the time column among them.
        if attributes.has_unit_for_each(width, is_only_array):
            column.unit = column.unit or units[index]
        elif not parse_time_unit(units[index]):
            column.default_unit = units[index]
        # The CF conventions write a time's unit as `seconds since 2024-02-01 08:00:00 +02:00`.
        if (match := re.fullmatch(r"(\w+) since (.+)", column.unit)) and (
            seconds := parse_time_unit(match[1])
        ):
            column.unit, column.role = match[1], TIME
            if len(column.head):
                column.start_time = parse_epoch(match[2], column.head[0] * seconds)
        yield column


def join_consecutive_records(columns: list[Column]) -> Iterator[Column]:
    """Concatenates columns of one name and rate that have different start times, with gaps between them."""
    records = defaultdict(list)
    for column in columns:
        records[column.name, parse_header_rate(column.fields)[0]].append(column)
    for parts in records.values():
        start_times = (parse_start_time(part.fields) for part in parts if len(parts) > 1)
        by_start = {start.timestamp(): part for start, part in zip(start_times, parts, strict=False) if start}
        if len(by_start) == len(parts):
            parts = [by_start[start] for start in sorted(by_start)]
            length, fetch = table.spool_column(block for part in parts for block in part.iterate_blocks())
            gap_rows = list(accumulate(part.length for part in parts))
            parts = [replace(parts[0], length=length, fetch=fetch, gap_rows=gap_rows)]
        yield from parts
