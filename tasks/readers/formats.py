"""One reader for each format, which returns the file's columns and appends any remarks to `notes`.

Each imports its library only when it is called.
"""

import math
import warnings
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tasks.errors import FedslimError
from tasks.readers import containers, roles, timestamps
from tasks.readers.attributes import decode_value, is_attribute_key
from tasks.readers.fields import parse_header_rate
from tasks.readers.table import Column, spool_column
from tasks.readers.units import parse_time_unit

# Opening a short file takes longer than decoding it, so the last few are cached in memory.
_MAX_CACHED_SAMPLES = 1 << 17
_read_all_cached = lru_cache(maxsize=16)(lambda read, length: read(0, length))


def _check_size(size: int, megabytes: int, alternative: str = "CSV, which has no limit") -> None:
    if size > megabytes * 1e6:
        raise FedslimError(
            f"it has {size / 1e6:,.0f} MB; the limit is {megabytes} MB. Save it as {alternative}."
        )


def read_audio(path: Path, notes: list[str]) -> list[Column]:
    """Reads WAV or FLAC, lazily. Integer samples are scaled to ±1, with the unit `FS`."""
    import soundfile

    info = soundfile.info(path := path.resolve())
    dtype = "float64" if info.subtype in ("DOUBLE", "PCM_32") else "float32"

    def read_rows(start: int, stop: int) -> np.ndarray:
        return soundfile.read(path, stop - start, start, dtype=dtype, always_2d=True, fill_value=np.nan)[0]

    def read_cached_rows(start: int, stop: int) -> np.ndarray:
        return _read_all_cached(read_rows, info.frames)[start:stop]

    is_short = info.frames * info.channels <= _MAX_CACHED_SAMPLES
    fetches = containers.build_column_fetchers(read_cached_rows if is_short else read_rows, info.channels)
    fields = (("fs", f"{info.samplerate} Hz"),)
    unit = "" if info.subtype in ("FLOAT", "DOUBLE") else "FS"  # libsndfile scales integers to full scale 1.
    return [Column("", info.frames, fetch, fields, unit, roles.SENSOR) for fetch in fetches]


class _MappedArray:
    """An NPY array that is memory-mapped for each read, so that its pages do not stay resident."""

    def __init__(self, path: Path | str, field: Any = ...) -> None:
        self.path, self.field, array = path, field, np.load(path, mmap_mode="r")[field]
        self.shape, self.dtype, self.size = array.shape, array.dtype, array.size

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(np.load(self.path, mmap_mode="r")[self.field][index])


def read_npy(path: Path, notes: list[str]) -> list[Column]:
    """Reads a vector, a matrix or a record array. Pickled objects are rejected."""
    if isinstance(array := _open_npy(path.resolve()), _MappedArray):
        return containers.split_matrix("", array)
    return list(containers.iterate_tree_columns({"": array}))


def read_npz(path: Path, notes: list[str]) -> list[Column]:
    """Reads the arrays of an NPZ archive. Its scalars become header fields."""
    with zipfile.ZipFile(path) as archive, TemporaryDirectory() as directory:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        arrays = {name.removesuffix(".npy"): _open_npy(archive.extract(name, directory)) for name in names}
        return list(containers.iterate_tree_columns(arrays))


def _open_npy(path: Path | str) -> Any:
    try:
        names = (array := _MappedArray(path)).dtype.names
    except ValueError as error:
        if "Python objects" not in str(error):
            raise
        return np.array([0, 1], object)  # Pickles are never loaded. This placeholder is rejected.
    return {field: _MappedArray(path, field) for field in names} if names else array


def read_matlab(path: Path, notes: list[str]) -> list[Column]:
    """Reads versions 4 to 7, in which a variable can only be loaded whole."""
    from scipy.io.matlab import loadmat, whosmat

    _check_size(path.stat().st_size, 500, "MATLAB v7.3")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # SciPy warns of MATLAB objects.
        with suppress(TypeError):  # It can't list a file that holds such objects, though it can load one.
            sizes = [math.prod(n) * np.dtype(np.sctypeDict.get(c, "b")).itemsize for _, n, c in whosmat(file)]
            _check_size(sum(sizes), 500, "MATLAB v7.3")
        return list(
            containers.iterate_tree_columns(_convert_matlab_value(loadmat(file, simplify_cells=True)))
        )


def _convert_matlab_value(value: Any) -> Any:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        value = {str(position): member for position, member in enumerate(value, 1)}
    if isinstance(value, dict):
        return {
            key: _convert_matlab_value(member) for key, member in value.items() if not key.startswith("__")
        }
    return {} if np.asarray(value).dtype.kind in "OV" else np.asarray(value)


def read_hdf5(path: Path, notes: list[str]) -> list[Column]:
    """Reads HDF5, and so MATLAB's version 7.3."""
    import h5py

    def convert_node(node: Any) -> Any:
        attributes = _read_hdf5_attributes(node)
        if isinstance(node, h5py.Group):
            # `#refs#` and the like are MATLAB's own, and links could lead out of the file.
            keys = [k for k in node if k[0] != "#" and isinstance(node.get(k, getlink=True), h5py.HardLink)]
            members = {key: convert_node(node[key]) for key in keys}
            # A struct array has an array of references for each field, and those have no class.
            if keys and all(getattr(node[k], "dtype", 0) == "O" and not node[k].attrs for k in keys):
                with suppress(AttributeError):  # Arrays of strings look the same.
                    return {n: {k: members[k].get(n, {}) for k in keys} for n, _ in members[keys[0]].items()}
            return attributes | members
        if node.shape is None or {"MATLAB_empty", "MATLAB_object_decode"} & set(node.attrs):
            return {}
        if str(attributes.get("NAME", "")).startswith("This is a netCDF dimension but not"):
            return {}
        if h5py.check_ref_dtype(node.dtype):
            return {
                str(n): convert_node(node.file[link]) for n, link in enumerate(np.ravel(node[()]), 1) if link
            }
        if node.attrs.get("MATLAB_class") == b"char":
            return np.array("".join(map(chr, np.ravel(node[()])[:256])))
        if node.dtype.names and node.dtype.names != ("real", "imag"):
            return attributes | {name: np.asarray(node[name]) for name in node.dtype.names}
        node = np.array(node[()], "S") if h5py.check_string_dtype(node.dtype) else node
        return attributes | {"": node} if attributes and node.size > 1 else node

    with h5py.File(path, "r") as file:
        return list(containers.iterate_tree_columns(convert_node(file)))


def _read_hdf5_attributes(node: Any) -> dict[str, np.ndarray]:
    """Returns the scalars, and the lists that describe channels."""
    attributes = {}
    for key in node.attrs:
        value = np.asarray(node.attrs[key])
        if value.dtype.kind in "OS" and all(isinstance(text, str | bytes) for text in value.flat):
            value = np.array([decode_value(text) for text in value.flat]).reshape(value.shape)
        if value.dtype.kind not in "OV" and (value.size == 1 or is_attribute_key(key)):
            attributes[key] = value
    return attributes


def read_parquet(path: Path, notes: list[str]) -> list[Column]:
    """Reads Parquet's flat columns, with their units and time zones. A pandas index is no sensor."""
    import pyarrow.parquet

    from tasks.readers.text import convert_arrow_array

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        schema, columns = file.schema_arrow, list[Column]()
        fields = tuple((k.decode(), v.decode()) for k, v in (schema.metadata or {}).items() if len(v) < 64)
        for index, (name, kind) in enumerate(zip(schema.names, schema.types, strict=True)):
            if pyarrow.types.is_nested(kind) or pyarrow.types.is_null(kind) or not file.metadata.num_rows:
                columns.append(Column(name, 1, None, role="lists or nothing, not one sample a row"))
                continue
            texts, batches = dict[float, str](), file.iter_batches(columns=[name], use_threads=False)
            length, fetch = spool_column(convert_arrow_array(batch[0], texts) for batch in batches)
            metadata = schema.field(index).metadata or {}
            unit = decode_value(metadata.get(b"unit") or metadata.get(b"units") or "")
            columns.append(column := Column(name, length, fetch, unit=unit, texts=texts))
            if hasattr(kind, "unit"):
                column.role, column.unit = roles.TIME if pyarrow.types.is_duration(kind) else roles.CLOCK, "s"
                ticks = next(file.iter_batches(1, columns=[name]))[0][0].value
                if pyarrow.types.is_timestamp(kind) and ticks is not None:
                    microseconds = ticks * round(parse_time_unit(kind.unit) * 1e9) // 1000
                    zone = kind.tz or ("UTC" if timestamps.find_zone_in_name(name) == "UTC" else None)
                    column.start_time = timestamps.convert_unix_time(microseconds, zone)
            elif name in (schema.pandas_metadata or {}).get("index_columns", ()):
                column.role = roles.find_role(column, [column]).replace(roles.SENSOR, roles.INDEX)
    return [replace(column, fields=fields) for column in columns]


def read_tdms(path: Path, notes: list[str]) -> list[Column]:
    """Reads the scaled channels of a TDMS file, with their properties as header fields."""
    from nptdms import TdmsFile

    groups: dict[Column, str] = {}
    with TdmsFile.open(path) as file:
        for group, channel in ((g, channel) for g in file.groups() for channel in filter(len, g.channels())):
            properties = file.properties | group.properties | channel.properties
            axis, unit = properties.get("wf_xunit_string") or "s", properties.get("unit_string", "")
            keys = {"wf_increment": f"dt ({axis})"}
            # TDMS timestamps are in UTC.
            fields = [
                (keys.get(k, k), f"{v}Z" if isinstance(v, np.datetime64) else v)
                for k, v in properties.items()
            ]
            # Chunk by chunk, as they are stored: a slice would decode its whole chunk again each time.
            column = containers.spool_vector(channel.name, channel.data_chunks(), fields, unit, "UTC")
            column.role = roles.SPECTRUM if axis.lower().endswith("hz") else column.role
            groups[column] = group.name
    # A logger that is stopped mid-write leaves a group's channels at slightly different lengths.
    for members in ([c for c in groups if groups[c] == name] for name in dict.fromkeys(groups.values())):
        max_length, rate = max((c.length, parse_header_rate(c.fields)[0] or 0) for c in members)
        members = [
            c for c in members if 2 * c.length > max_length and parse_header_rate(c.fields)[0] in (None, rate)
        ]
        if (min_length := min(column.length for column in members)) < max_length:
            notes.append(
                f"Its channels end unevenly, and are cut from {max_length:,} to {min_length:,} samples."
            )
        for column in members:
            column.length = min_length
    columns = list(containers.join_consecutive_records(list(groups)))
    for column in [c for c in columns if c in groups and sum(c.name == other.name for other in columns) > 1]:
        column.name = f"{groups[column]}.{column.name}"
    return columns


def read_uff(path: Path, notes: list[str]) -> list[Column]:
    """Reads the time responses in a Universal File's data set 58. pyuff holds several copies in memory."""
    import pyuff

    _check_size(path.stat().st_size, 50)
    file, columns = pyuff.UFF(str(path)), []
    records = [file.read_datasets(index) for index, kind in enumerate(file.get_dataset_types()) if kind == 58]
    for record in records:
        texts = {key: v.strip().removeprefix("NONE") for key, v in record.items() if isinstance(v, str)}
        # The ID line names the response, unless it names the kind of function.
        title = texts["rsp_ent_name"] or ("" if texts["id1"].lower().startswith("time") else texts["id1"])
        nodes = {other["rsp_node"] for other in records if other["rsp_ent_name"] == record["rsp_ent_name"]}
        direction = ("", "X", "Y", "Z", "RX", "RY", "RZ")[abs(record["rsp_dir"])]
        direction = direction if not title or len({other["rsp_dir"] for other in records}) > 1 else ""
        name = f"{title} {record['rsp_node'] if len(nodes) > 1 else ''} {direction}"
        samples, axis = record["data"][: record["num_pts"]], texts["abscissa_axis_units_lab"] or "s"
        is_even = record["abscissa_spacing"]
        if len(samples) < record["num_pts"]:
            notes.append(f"A record is cut short, at {len(samples):,} of {record['num_pts']:,} samples.")
        fields = [("start", texts["id3"]), (f"dt ({axis})", record["abscissa_inc"] * is_even)]
        columns.append(containers.spool_vector(name, [samples], fields, texts["ordinate_axis_units_lab"]))
        columns[-1].role = {5: roles.OTHER, 19: roles.SPEED}.get(record["ordinate_spec_data_type"], "")
        # Function 0 is general and 1 a time response. Axis 0 is unknown, 1 general and 17 time.
        if record["func_type"] > 1 or record["abscissa_spec_data_type"] not in (0, 1, 17) or axis == "Hz":
            columns[-1] = Column(name, 1, None, role=roles.SPECTRUM)
        elif not is_even:  # Each sample has its own time.
            columns.append(containers.spool_vector(f"{name} time", [record["x"]], fields, axis))
    return list(containers.join_consecutive_records(columns))


def read_workbook(path: Path, notes: list[str]) -> list[Column]:
    """Reads an Excel workbook's largest sheet as text. openpyxl reads about a megabyte a second."""
    import openpyxl

    _check_size(path.stat().st_size, 50)
    # It warns of styles and extensions, which don't affect values. Given a path, it checks the suffix.
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file, TemporaryDirectory() as directory:
        sheets: dict[str, Path] = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs state a sheet's size wrongly.
            sheets[sheet.title] = Path(directory, str(len(sheets)))
            with sheets[sheet.title].open("w", encoding="utf-8-sig") as text:
                for row in sheet.values:
                    print(*(" ".join(str("" if c is None else c).split()) for c in row), sep="\t", file=text)
        title = max(sheets, key=lambda name: sheets[name].stat().st_size)
        notes += [f"Of its sheets, only the largest, '{title}', is read."] if len(sheets) > 1 else []
        return read_text(sheets[title], notes)


def read_text(path: Path, notes: list[str]) -> list[Column]:
    """Reads a text table, which may be compressed."""
    from tasks.readers import text

    return text.read_columns(path, notes)
