"""Lists one machine's snapshot files, in a folder or a manifest."""

import json
import os
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tasks.errors import FedslimError, format_truncated_list
from tasks.kinematics.machine import Bearing, Machine
from tasks.manifests.machine_file import MACHINE_FILE, resolve_machine
from tasks.manifests.manifest import read_file_list
from tasks.manifests.manifest_csv import is_manifest

STATE_FILE = "monitor-state.sqlite"
_UNFINISHED = (".part", ".partial", ".filepart", ".crdownload", ".tmp", ".temp", "~")


@dataclass(frozen=True, eq=False)
class FileMetadata:
    """What a manifest or a `machine.toml` states about a file.

    Files share an instance where they can, and it is compared by identity, which is quick in a long series.
    """

    sample_rate: float | None = None
    channels: tuple[str, ...] = ()
    rpm: float | None = None
    bearing: Bearing | None = None

    def drop_defaults(self, defaults: FileMetadata) -> FileMetadata:
        """Drops the speed and the bearing if they are the whole folder's, so that they follow its changes."""
        return replace(
            self,
            rpm=None if self.rpm == defaults.rpm else self.rpm,
            bearing=None if self.bearing == defaults.bearing else self.bearing,
        )

    def to_json(self) -> str:
        return json.dumps([self.sample_rate, self.channels, self.rpm, self.bearing and astuple(self.bearing)])

    @classmethod
    def from_json(cls, text: str) -> FileMetadata:
        sample_rate, channels, rpm, bearing = json.loads(text) if text else (None, (), None, None)
        return cls(sample_rate, tuple(channels), rpm, bearing and Bearing(*bearing))


class SnapshotFile(NamedTuple):
    """Paths are strings here, since ten thousand `Path`s take long to make."""

    path: str  # absolute
    name: str  # relative to the folder or the manifest
    metadata: FileMetadata
    time: datetime | None = None  # from a manifest


def list_snapshot_files(source: Path, output_directory: Path) -> list[SnapshotFile]:
    """Lists a manifest's rows, or the files at any depth of a folder, apart from monitors' own output."""
    if source.is_dir():
        machines: dict[Path, Machine] = {}
        root = source.resolve()
        groups = list(_walk_directory(root, "", root, output_directory.resolve(), machines))
        owners = {owner: machines[owner].name for owner, files in groups if files}
        if len(owners) > 1 and (len(set(owners.values())) > 1 or "" in owners.values()):
            names = sorted(os.path.relpath(owner, root) for owner in owners)
            raise FedslimError(
                f"{source}: monitor one machine at a time. {format_truncated_list(names, 10)} have a "
                f"{MACHINE_FILE} each. If they are one machine, give `machine` the same name in all of them."
            )
        return [file for _, files in groups for file in files]
    if not is_manifest(source):
        problem = "it is neither a folder nor a manifest" if source.exists() else "no such folder or manifest"
        raise FedslimError(f"{source}: {problem}. Give the folder that holds the snapshots.")
    directory = source.parent.resolve()
    rows, get_metadata = read_file_list(directory / source.name), cache(FileMetadata)
    if len(machine_names := {row.machine.name for row in rows} - {""}) > 1:
        raise FedslimError(
            f"{source}: monitor one machine at a time. It lists {', '.join(sorted(machine_names))}."
        )
    return [
        SnapshotFile(
            path := os.path.normpath(row.path),
            path.removeprefix(f"{directory}{os.sep}"),
            get_metadata(row.sample_rate, row.channels, row.machine.rpm, row.machine.bearing),
            row.time,
        )
        for row in rows
    ]


def _walk_directory(
    directory: Path, prefix: str, owner: Path, skipped: Path, machines: dict[Path, Machine]
) -> Iterator[tuple[Path, list[SnapshotFile]]]:
    """Yields each directory's files, with the nearest directory at or above it that has a `machine.toml`."""
    try:
        entries = list(os.scandir(directory))
    except OSError as error:
        raise FedslimError(f"{directory}: {error.strerror}.") from error
    names = {entry.name.lower() for entry in entries}
    if prefix and STATE_FILE in names:
        return
    if MACHINE_FILE not in names:  # spares listing the directory again
        machines[directory] = resolve_machine(directory.parent, directory.parent, machines)
    machine = resolve_machine(directory, directory.parent, machines)
    owner = directory if MACHINE_FILE in names else owner
    metadata, files = FileMetadata(rpm=machine.rpm, bearing=machine.bearing), []
    for entry in entries:
        lower_name = entry.name.lower()
        if lower_name.startswith((".", "~$", "__macosx")) or lower_name.endswith((".toml", *_UNFINISHED)):
            continue
        if not entry.is_dir():
            files.append(SnapshotFile(entry.path, prefix + entry.name, metadata))
        elif (child := Path(entry.path).resolve()) not in (skipped, *machines, *directory.parents):
            yield from _walk_directory(child, f"{prefix}{entry.name}/", owner, skipped, machines)
    yield owner, files
