"""Lists the recordings to diagnose or to use as a baseline: files, directories, manifests and arrays."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import filterfalse
from pathlib import Path

from tasks.data.labels import find_healthy_class, get_class_key
from tasks.errors import FedslimError
from tasks.kinematics.machine import Machine
from tasks.manifests.machine_file import find_recording_machine
from tasks.manifests.manifest import list_recordings, read_file_list
from tasks.manifests.manifest_csv import is_manifest
from tasks.readers.arrays import Samples


@dataclass(frozen=True, eq=False)
class RecordingSpec:
    """A recording, and what a manifest or a `machine.toml` says about it."""

    source: Path | Samples
    sample_rate: float | None = None
    channels: tuple[str, ...] = ()
    machine: Machine = Machine()  # noqa: RUF009  (it is frozen)
    label: str = ""
    time: datetime | None = None


def list_recording_specs(source: object) -> list[RecordingSpec]:
    """Lists the recordings of a directory or a manifest, or else the one file or array that `source` is."""
    if not isinstance(source, str | os.PathLike):
        return [source if isinstance(source, RecordingSpec) else RecordingSpec(source)]
    path = Path(source).expanduser()
    if not path.is_dir() and is_manifest(path):
        specs = [
            RecordingSpec(row.path, row.sample_rate, row.channels, row.machine, row.label, row.time)
            for row in read_file_list(path)
        ]
    else:
        files = filterfalse(is_manifest, list_recordings(path)) if path.is_dir() else [path]
        cache: dict[Path, Machine] = {}
        specs = [RecordingSpec(file, machine=find_recording_machine(file, cache)) for file in files]
    if not specs:
        raise FedslimError(f"{path}: it holds no recordings.")
    return specs


def list_baseline_specs(sources: Iterable[object], healthy: str | None) -> list[RecordingSpec]:
    """Lists one machine's healthy recordings. Of a manifest with several labels, only healthy rows count.

    `healthy` is the model's name for the healthy class.
    """
    baseline_specs = []
    for source in sources:
        specs = list_recording_specs(source)
        if len(labels := {spec.label for spec in specs}) > 1:
            if not (name := find_healthy_class(labels, healthy if healthy in labels else None)):
                raise FedslimError(f"{source}: a baseline needs a healthy label; it has {sorted(labels)}.")
            specs = [spec for spec in specs if get_class_key(spec.label) == get_class_key(name)]
        if len(machines := sorted({spec.machine.name for spec in specs})) > 1:
            raise FedslimError(f"{source}: a baseline is of one machine, but it lists {', '.join(machines)}.")
        baseline_specs += specs
    return baseline_specs
