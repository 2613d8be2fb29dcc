"""Identifies files by their content, and adds a record for each snapshot that is new."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tasks.errors import FedslimError
from tasks.files import compute_digest
from tasks.manifests.manifest_csv import is_manifest
from tasks.monitoring.records import Record
from tasks.monitoring.series import FileMetadata, SnapshotFile
from tasks.monitoring.snapshot import Snapshot
from tasks.monitoring.snapshot_reader import SnapshotReader
from tasks.monitoring.store import Store
from tasks.monitoring.timestamps import infer_date_order, parse_time_in_name
from tasks.readers import Signal, is_recording

BLOCK_SAMPLES = 1 << 18


class UnreadableFile(NamedTuple):
    file: SnapshotFile
    problem: str


def compute_sample_digest(signal: Signal, sample_count: int) -> str:
    """Hashes the first `sample_count` samples but one. In a file that is being written, that may be cut."""
    digest = hashlib.sha256()
    for start in range(0, sample_count - 1, BLOCK_SAMPLES):
        digest.update(signal.read(start, min(start + BLOCK_SAMPLES, sample_count - 1)).tobytes())
    return digest.hexdigest()[:24]


def is_snapshot_file(path: str) -> bool:
    """Returns whether a file that lies in a folder is meant as a recording."""
    try:
        return is_recording(Path(path)) and not is_manifest(Path(path))
    except OSError:  # reading it will name the cause
        return True


class Intake:
    """`available` has the path of each record whose file this run has seen."""

    def __init__(self, store: Store, reader: SnapshotReader) -> None:
        self.store, self.reader = store, reader
        self.records = {record.id: record for record in store.load_records()}
        self.available: dict[Record, str] = {}
        self.copy_count = 0
        self._stamps = store.load_stamps()
        self._by_digest: dict[str, list[Record]] = defaultdict(list)
        self._unidentified: dict[str | float, list[Record]] = defaultdict(list)  # by base name and by mtime
        for record in self.records.values():
            self._index_record(record)

    def _index_record(self, record: Record) -> None:
        if record.file_digest:
            self._by_digest[record.file_digest].append(record)
            self._by_digest[record.sample_digest].append(record)
        else:
            self._unidentified[Path(record.path).name].append(record)
            self._unidentified[record.modified].append(record)

    def scan_series(self, files: Sequence[SnapshotFile], *, is_directory: bool) -> list[UnreadableFile]:
        """Brings the records up to date with the series' files. Returns those that can't be read."""
        self._infer_date_order(files)
        get_metadata = cache(lambda metadata: metadata.drop_defaults(self.reader.defaults))
        to_json = cache(FileMetadata.to_json)
        seen: dict[Record, SnapshotFile] = {}
        unreadable, known_names = [], {record.name for record in self.records.values()}
        for file in files:
            file = SnapshotFile(file.path, file.name, get_metadata(file.metadata), file.time)
            if is_directory and file.path not in self._stamps and not is_snapshot_file(file.path):
                continue
            try:
                record = self.identify_file(file, is_in_series=True)
            except FedslimError as error:
                # A manifest may go on listing a file that was deleted after it was read.
                is_deleted = isinstance(error.__cause__, FileNotFoundError)
                if not (is_deleted and (is_directory or known_names & {file.name, file.path})):
                    unreadable.append(UnreadableFile(file, str(error)))
                continue
            self.copy_count += record in seen
            if record not in seen or file.path == record.path:
                seen[record] = file
        for record, file in seen.items():
            self._link_file(record, file, to_json(file.metadata))
        self.store.delete_stamps(self._stamps.keys() - {file.path for file in files})
        return unreadable

    def _infer_date_order(self, files: Sequence[SnapshotFile]) -> None:
        state = self.store.state
        if state.date_order is None:
            state.date_order = infer_date_order(file.name for file in files if file.path not in self._stamps)
            for record in self.records.values() if state.date_order else ():
                record.time = record.time or parse_time_in_name(record.name, state.date_order)
                self.store.save_record(record)

    def _link_file(self, record: Record, file: SnapshotFile, metadata: str) -> None:
        """Follows a rename, or a change in the manifest."""
        self.available[record] = file.path
        is_metadata_new = metadata != record.metadata and not record.has_baseline_metadata
        if is_metadata_new:
            record.metadata, record.configuration, record.assessment_key = metadata, "", ""
        current = (file.name, file.path, file.time or record.time, True)
        if is_metadata_new or current != (record.name, record.path, record.time, record.is_in_series):
            record.name, record.path, record.time, record.is_in_series = current
            self.store.save_record(record)

    def identify_file(self, file: SnapshotFile, *, is_in_series: bool) -> Record:
        """Returns the record with this file's content. If there is none, measures the file and adds one."""
        try:
            # The stamp is taken first, so a file that grows while it is read is read again next time.
            status = os.stat(file.path)  # noqa: PTH116
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            known_stamp, record_id = self._stamps.get(file.path, ("", 0))
            if stamp == known_stamp:
                return self.records[record_id]
            file_digest = compute_digest([Path(file.path)])
        except OSError as error:
            raise FedslimError(f"{file.path}: {error.strerror}.") from error
        candidate = Record(
            id=0,
            name=file.name,
            path=file.path,
            file_digest=file_digest,
            sample_digest="",
            sample_count=0,
            size=status.st_size,
            modified=status.st_mtime_ns / 1e9,
            changed=status.st_ctime_ns / 1e9,
            time=file.time,
            batch=self.store.state.batch,
            metadata=file.metadata.to_json(),
            is_in_series=is_in_series,
        )
        record = self._find_by_digest(file_digest, candidate) or self._read_file(
            candidate, file.metadata, self.records.get(record_id)
        )
        self._stamps[file.path] = stamp, record.id
        self.store.save_stamp(file.path, stamp, record)
        self.store.commit_if_due()
        return record

    def _find_by_digest(self, digest: str, candidate: Record) -> Record | None:
        """A dead sensor writes the same content again and again, so such a record needs its name or mtime."""
        for record in self._by_digest.get(digest, ()):
            if digest in (record.file_digest, record.sample_digest) and (
                record.level is not None
                or record.name == candidate.name
                or (record.modified == candidate.modified and not Path(record.path).exists())
            ):
                return record
        return None

    def _read_file(self, candidate: Record, metadata: FileMetadata, previous: Record | None) -> Record:
        """`previous` is the record that this path had before its content changed."""
        listed = self.reader.describe_file(candidate.path, metadata, is_in_series=candidate.is_in_series)
        signal = self.reader.diagnoser.read_signal(listed)
        candidate.sample_count = signal.length
        candidate.sample_digest = compute_sample_digest(signal, signal.length)
        if record := self._find_by_digest(candidate.sample_digest, candidate):  # as after compression
            record.file_digest = candidate.file_digest
            self._index_record(record)
            self.store.save_record(record)
            return record
        snapshot = self.reader.measure_snapshot(listed, signal)
        candidate.time = (
            candidate.time
            or signal.start_time
            or parse_time_in_name(candidate.name, self.store.state.date_order)
        )
        has_grown = (
            previous
            and 0 < previous.sample_count < signal.length
            and compute_sample_digest(signal, previous.sample_count) == previous.sample_digest
        )
        record = (previous if has_grown else self._find_unidentified(candidate, snapshot)) or candidate
        for field in ("file_digest", "sample_digest", "sample_count", "size", "modified", "metadata", "time"):
            setattr(record, field, getattr(candidate, field))
        self.store.save_snapshot(record, snapshot, self.reader.configuration)
        self.records[record.id] = record
        self._index_record(record)
        return record

    def _find_unidentified(self, candidate: Record, snapshot: Snapshot) -> Record | None:
        """Finds a record of format 2, which has no digest, by two of its name, its stamp and its level."""
        base_name = Path(candidate.path).name
        for record in (
            *self._unidentified.get(base_name, ()),
            *self._unidentified.get(candidate.modified, ()),
        ):
            matches = (
                Path(record.path).name == base_name,
                record.size == candidate.size and record.modified == candidate.modified,
                abs((record.level or 0) - (snapshot.level or 0)) < 1e-3,
                record.time is not None and record.time == candidate.time,
            )
            if not record.file_digest and sum(matches) >= 2:
                return record
        return None
