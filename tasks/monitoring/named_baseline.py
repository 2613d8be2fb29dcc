"""Reads the recordings that `--baseline` names: files, folders, manifests and arrays."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tasks.errors import FedslimError
from tasks.inference.recordings import list_baseline_specs
from tasks.monitoring.archive import RecordingArchive
from tasks.monitoring.intake import Intake, is_snapshot_file
from tasks.monitoring.records import Record
from tasks.monitoring.series import FileMetadata, SnapshotFile, list_snapshot_files


def resolve_sources(sources: Sequence[object], archive: RecordingArchive) -> list[Path]:
    """Returns an absolute path for each source. An array becomes a file that is named by its content."""
    return [
        Path(source).expanduser().absolute()
        if isinstance(source, str | os.PathLike)
        else archive.write_array(source)
        for source in sources
    ]


def list_baseline_files(
    sources: Sequence[Path], healthy: str | None, output_directory: Path
) -> list[SnapshotFile]:
    files = []
    for source in sources:
        if source.is_dir():
            in_directory = sorted(list_snapshot_files(source, output_directory), key=lambda file: file.name)
            files += [file for file in in_directory if is_snapshot_file(file.path)]
            continue
        for row in list_baseline_specs([source], healthy):
            metadata = FileMetadata(row.sample_rate, row.channels, row.machine.rpm, row.machine.bearing)
            files.append(
                SnapshotFile(str(row.source.parent.resolve() / row.source.name), row.source.name, metadata)
            )
    if not files:
        raise FedslimError(f"{sources[0]}: it holds no recordings.")
    return files


def read_baseline_files(
    files: Sequence[SnapshotFile], intake: Intake, series_metadata: FileMetadata
) -> list[Record]:
    """Returns a record for each file. What its own metadata leaves open is as in `series_metadata`."""
    records, defaults = [], intake.reader.defaults
    for file in files:
        specific = file.metadata.drop_defaults(defaults)
        rpm = series_metadata.drop_defaults(defaults).rpm if specific.rpm is None else specific.rpm
        metadata = FileMetadata(
            specific.sample_rate, specific.channels or series_metadata.channels, rpm, None
        )
        record = intake.identify_file(file._replace(metadata=metadata), is_in_series=False)
        intake.available.setdefault(record, file.path)
        in_series = FileMetadata.from_json(record.metadata)
        if specific.rpm not in (None, in_series.rpm):
            record.metadata = replace(in_series, rpm=specific.rpm).to_json()
            record.has_baseline_metadata, record.configuration = True, ""
        records.append(record)
    return list(dict.fromkeys(records))
