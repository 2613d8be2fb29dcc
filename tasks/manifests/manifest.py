"""Each recording's label, site and machine: from a manifest CSV, or from a directory's layout."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from tasks.data.labels import get_spelling_key
from tasks.data.task import SERVER, TEST
from tasks.errors import FedslimError
from tasks.kinematics.machine import Machine, parse_bearing
from tasks.manifests.directories import (
    format_relative_paths,
    is_auxiliary_directory,
    list_recordings,
    list_subdirectories,
    scan_directory,
)
from tasks.manifests.layout import Layout, SiteTree, infer_layouts
from tasks.manifests.machine_file import read_directory_machine, resolve_machine
from tasks.manifests.manifest_csv import EXTRA_CELLS, REQUIRED_COLUMNS, read_rows
from tasks.manifests.manifest_times import parse_time_column
from tasks.manifests.quantities import parse_rpm, parse_sample_rate
from tasks.readers import Signal, read_signal
from tasks.readers.assemble import RATE_ADVICE
from tasks.readers.names import normalize_name, split_unit


@dataclass(frozen=True)
class Entry:
    """One recording of a manifest. Stored digests hash its `repr`, so no name in that may change."""

    path: Path
    label: str  # "" where the file's label column gives it, or for an unlabelled calibration recording
    site: str
    sample_rate: float | None = None
    channels: tuple[str, ...] = ()  # each as COLUMN or SENSOR=COLUMN; empty: all of them
    condition: str = ""
    machine: Machine = Machine()  # noqa: RUF009  (it is frozen)
    time: datetime | None = None
    rows: tuple[int, int] | None = None  # [start, stop), if it is a part of a long table
    origin: str = field(default="", compare=False, repr=False)  # the manifest and line that list it
    held_out: bool = False  # whether it is only for the test
    share: tuple[float, float] = (0, 1)  # the fractions of the recording between which it is used

    @property
    def name(self) -> str:
        """Its path and rows, for messages."""
        return f"{self.path}{self._rows_suffix}"

    @property
    def short_name(self) -> str:
        """`name` with only the parent directory, which is often its label."""
        return f"{Path(*self.path.parts[-2:])}{self._rows_suffix}"

    @property
    def _rows_suffix(self) -> str:
        return f" (samples {self.rows[0] + 1:,} to {self.rows[1]:,})" if self.rows else ""


def read_manifest(path: Path) -> list[Entry]:
    """Return the entries of a manifest CSV or a SITE/LABEL/files directory. No recording is opened."""
    return _require_no_problems(*validate_manifest(path))


def validate_manifest(path: Path) -> tuple[list[Entry], list[str]]:
    """Return the valid entries of `read_manifest`, and a message for each invalid one."""
    if not path.exists():
        raise FedslimError(f"{path}: no such manifest or folder.")
    entries, problems = _read_site_directories(path) if path.is_dir() else _read_csv(path, REQUIRED_COLUMNS)
    if not entries and not problems:
        advice = "Lay it out as SITE/LABEL/files." if path.is_dir() else "Add a row for each one."
        raise FedslimError(f"{path}: it holds no recordings. {advice}")
    return _unify_spellings(entries), problems


def read_file_list(path: Path) -> list[Entry]:
    """Read a manifest that needs no label and no site, such as that of a baseline, with its times."""
    return _require_no_problems(*_read_csv(path, ("path",)))


def read_site_directory(path: Path, site: str) -> list[Entry]:
    """Return the entries of one site's LABEL/files or MACHINE/LABEL/files directory."""
    if not path.is_dir():
        raise FedslimError(f"{path}: no such folder.")
    recordings = list_recordings(path)
    layout = infer_layouts([SiteTree.from_recordings(path, recordings)])[path]
    entries = _build_site_entries(path, site, recordings, layout, Machine())
    problems = list(_describe_empty_directories(path, recordings, layout, skips_output=True))
    if not entries and not problems:
        raise FedslimError(f"{path}: it holds no recordings in LABEL folders.")
    return _require_no_problems(_unify_spellings(entries), problems)


def open_entry(entry: Entry, default_rate: float | None, *, is_rate_required: bool = True) -> Signal:
    """Open the entry's channels at the manifest's rate, or else the file's, or else `default_rate` (Hz)."""
    signal = _open_channels(entry)
    file_rate = signal.sample_rate
    if rate := entry.sample_rate or file_rate or default_rate:
        notes = [note for note in signal.notes if not note.endswith(RATE_ADVICE)]
        if file_rate and abs(rate / file_rate - 1) > 1e-3:
            notes.append(f"It states {file_rate:g} Hz, but the manifest's {rate:g} Hz is used.")
        return replace(signal.replace_rate(rate), notes=tuple(notes))
    if is_rate_required:
        require_rate(signal)
    return signal


def require_rate(signal: Signal) -> None:
    """Raise FedslimError if the sampling rate of `signal` is unknown."""
    if not signal.sample_rate:
        raise FedslimError(
            f"{signal.path}: the file does not state its sampling rate. Give it in a manifest's sample_rate "
            "column, or with --set sample-rate=HZ (for `data check`, --sample-rate HZ)."
        )


def choose_spellings(names: Iterable[str], get_key: Callable[[str], str] = normalize_name) -> dict[str, str]:
    """Return one spelling for each key: the most common, and of those the first in the alphabet."""
    counts_by_key = defaultdict[str, Counter[str]](Counter)
    for name in names:
        counts_by_key[get_key(name)][" ".join(unicodedata.normalize("NFC", name).split())] += 1
    return {key: max(sorted(counts), key=counts.__getitem__) for key, counts in counts_by_key.items()}


def _require_no_problems(entries: list[Entry], problems: list[str]) -> list[Entry]:
    if problems:
        raise FedslimError("\n".join(problems[:20]))
    return entries


def _open_channels(entry: Entry) -> Signal:
    """Open the entry's channels, named as the manifest names them."""
    if not entry.channels:
        return read_signal(entry.path)
    sensors, columns = zip(*map(_parse_channel_mapping, entry.channels), strict=True)
    signal = read_signal(entry.path, columns)
    indices = [signal.find_channel_index(name) for name in columns]
    if len(set(indices)) < len(indices) or len(set(map(normalize_name, sensors))) < len(sensors):
        raise FedslimError(f"{entry.path}: '{', '.join(entry.channels)}' names one channel twice.")
    # `DE` then means one sensor in every file, whether the file calls it X097_DE_time or X109_DE_time.
    return replace(signal.select_channels(indices), channels=sensors)


def _parse_channel_mapping(text: str) -> tuple[str, str]:
    """Return the sensor and the column of `SENSOR=COLUMN`, or of a name that is both."""
    sensor, equals, column = (part.strip() for part in text.partition("="))
    if not sensor or (equals and not column):
        raise FedslimError(f"the channel '{text}' is not written as COLUMN or SENSOR=COLUMN.")
    return split_unit(sensor)[0] or sensor, column or sensor


def _read_site_directories(root: Path) -> tuple[list[Entry], list[str]]:
    recordings = {directory: list_recordings(directory) for directory in list_subdirectories(root)}
    trees = [SiteTree.from_recordings(directory, paths) for directory, paths in recordings.items() if paths]
    layouts, machine = infer_layouts(trees), read_directory_machine(root, Machine())
    entries, problems = list[Entry](), list[str]()
    for directory, paths in recordings.items():
        if paths or not is_auxiliary_directory(directory):
            layout = layouts.get(directory, Layout.LABELS)
            entries += _build_site_entries(directory, directory.name, paths, layout, machine)
            problems += _describe_empty_directories(directory, paths, layout)
            if not paths and not list_subdirectories(directory):
                problems.append(_describe_empty_directory(directory, "site"))
    return entries, problems


def _build_site_entries(
    root: Path, site: str, recordings: Sequence[Path], layout: Layout, inherited_machine: Machine
) -> list[Entry]:
    """Label a site's recordings by their directories. `inherited_machine` is from a machine.toml above."""
    entries, machines = [], {root: read_directory_machine(root, inherited_machine)}
    for path in recordings:
        parts = path.parent.relative_to(root).parts
        if layout is Layout.MACHINES and parts and (directory := root / parts[0]) not in machines:
            machines[directory] = read_directory_machine(directory, replace(machines[root], name=parts[0]))
        label = parts[layout.value] if len(parts) > layout.value else ""
        entries.append(Entry(path, label, site, machine=resolve_machine(path.parent, root, machines)))
    return entries


def _describe_empty_directories(
    root: Path, recordings: Sequence[Path], layout: Layout, *, skips_output: bool = False
) -> Iterator[str]:
    """Yield a message for each label or machine with no recording. `root` may also hold a run's output."""
    parents = {path.parent for path in recordings}
    used_directories = parents.union(*(parent.parents for parent in parents))
    for directory in list_subdirectories(root):
        if directory not in used_directories:
            if not (skips_output and is_auxiliary_directory(directory)):
                yield _describe_empty_directory(directory, "label" if layout is Layout.LABELS else "machine")
        elif layout is Layout.MACHINES:
            for child in list_subdirectories(directory):
                if child not in used_directories:
                    yield _describe_empty_directory(child, "label")


def _describe_empty_directory(directory: Path, role: str) -> str:
    contents, subject = scan_directory(directory), f"{directory}: this {role} has no recording"
    if names := format_relative_paths(contents.others + contents.manifests + contents.outputs, directory):
        return f"{subject}, only {names}. `fedslim data check FILE` says why a file is not read."
    return f"{subject}. Add some, or remove the folder."


def _read_csv(path: Path, required_columns: Sequence[str]) -> tuple[list[Entry], list[str]]:
    entries, problems, times = [], [], {}
    rows = list(read_rows(path, required_columns))
    if "site" not in required_columns:  # training reads no times
        try:
            times = parse_time_column({line: cells["time"] for line, cells in rows if cells.get("time")})
        except FedslimError as error:
            problems.append(f"{path}, {error}")
    for line, cells in rows:
        try:
            entry = _parse_row(path.parent, cells, required_columns)
            entries.append(replace(entry, time=times.get(line), origin=f"{path}, line {line}"))
        except FedslimError as error:
            problems.append(f"{path}, line {line}: {error}")
    return entries, problems


def _parse_row(directory: Path, cells: dict[str, str], required_columns: Sequence[str]) -> Entry:
    if extra_text := cells[EXTRA_CELLS]:
        raise FedslimError(
            f"it has more cells than the heading ('{extra_text}'). Quote any cell that holds the separator."
        )
    cells = defaultdict(str, {"site": cells.get("machine", "")} | cells)
    for column in required_columns:
        if not cells[column]:
            raise FedslimError(f"the {column} is blank.")
    if "\n" in cells["path"]:
        raise FedslimError(f"the path {cells['path'][:80]!r} holds a line break. Look for an unclosed quote.")
    channels = tuple(name.strip() for name in re.split(r"[,;|]", cells["channels"]) if name.strip())
    for mapping in channels:
        _parse_channel_mapping(mapping)
    rate = parse_sample_rate(cells["sample_rate"]) if cells["sample_rate"] else None
    rpm = parse_rpm(cells["rpm"]) if cells["rpm"] else None
    machine = Machine(cells["machine"], rpm, parse_bearing(cells["bearing"]) if cells["bearing"] else None)
    path = directory / cells["path"].replace("\\", "/")
    return Entry(path, cells["label"], cells["site"], rate, channels, cells["condition"], machine)


def _unify_spellings(entries: list[Entry]) -> list[Entry]:
    """Give each label, site, machine, condition and channel one spelling. A machine defaults to its site."""
    labels = choose_spellings((entry.label for entry in entries), get_spelling_key)
    sites = choose_spellings(entry.site for entry in entries) | {SERVER: SERVER, TEST: TEST}
    machines = choose_spellings(entry.machine.name or sites[normalize_name(entry.site)] for entry in entries)
    conditions = choose_spellings(entry.condition for entry in entries)
    channels = choose_spellings(name for entry in entries for name in entry.channels)
    return [
        replace(
            entry,
            label=labels[get_spelling_key(entry.label)],
            site=sites[normalize_name(entry.site)],
            condition=conditions[normalize_name(entry.condition)],
            machine=replace(entry.machine, name=machines[normalize_name(entry.machine.name or entry.site)]),
            channels=tuple(channels[normalize_name(name)] for name in entry.channels),
        )
        for entry in entries
    ]
