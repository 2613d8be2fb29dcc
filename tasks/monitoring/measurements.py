"""Provides each record's measurements under the current model and options, measuring again where needed."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from tasks.errors import FedslimError
from tasks.monitoring.archive import RecordingArchive
from tasks.monitoring.envelope import MAX_LOOKBACK
from tasks.monitoring.records import Record
from tasks.monitoring.series import FileMetadata
from tasks.monitoring.snapshot import Snapshot
from tasks.monitoring.snapshot_reader import SnapshotReader
from tasks.monitoring.store import Store


class Measurements:
    """`available` has the path of each record whose file is still there."""

    def __init__(
        self,
        store: Store,
        reader: SnapshotReader,
        archive: RecordingArchive,
        records: Collection[Record],
        available: Mapping[Record, str],
    ) -> None:
        self.store, self.reader, self.archive = store, reader, archive
        self.records, self.available = records, available
        self.load_snapshot = lru_cache(2 * MAX_LOOKBACK)(self._load_snapshot)

    def _get_path(self, record: Record) -> str | Path | None:
        return self.available.get(record) or self.archive.get_path(record)

    def is_measurable(self, record: Record) -> bool:
        """Returns whether the record's measurements are current, or can be made so."""
        return record.configuration == self.reader.configuration or bool(self._get_path(record))

    def _measure_recording(self, record: Record, metadata: FileMetadata) -> Snapshot:
        path = str(self._get_path(record))
        return self.reader.measure_snapshot(
            self.reader.describe_file(path, metadata, is_in_series=record.is_in_series)
        )

    def _load_snapshot(self, record: Record) -> Snapshot:
        if record.configuration == self.reader.configuration:
            return self.store.load_snapshot(record)
        if not self._get_path(record):
            return self._adapt_snapshot(self.store.load_snapshot(record))
        snapshot = self._measure_recording(record, FileMetadata.from_json(record.metadata))
        self.store.save_snapshot(record, snapshot, self.reader.configuration)
        return snapshot

    def measure_at_speed(self, record: Record, rpm: float) -> Snapshot | None:
        """Measures a recording again for another speed, if it is still there."""
        if self._get_path(record):
            with suppress(FedslimError):
                metadata = replace(FileMetadata.from_json(record.metadata), rpm=rpm)
                return snapshot if (snapshot := self._measure_recording(record, metadata)).arrays else None
        return None

    def _adapt_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Keeps what depends on no model from measurements whose recording is gone."""
        arrays = {key: value for key, value in snapshot.arrays.items() if not key.startswith("evidence.")}
        snapshot = replace(snapshot, arrays=arrays)
        running = (r for r in self.records if r.level is not None and self.is_measurable(r))
        if not arrays or not (template_record := next(running, None)):
            return snapshot
        template = self.load_snapshot(template_record)
        sensors = {
            name: sensor for name, sensor in zip(template.names, template.sensors, strict=True) if name
        }
        if sensors.keys().isdisjoint(snapshot.names):
            raise FedslimError(
                f"its recording is gone, and its channels ({', '.join(filter(None, snapshot.names))}) are "
                f"not those that are read now ({', '.join(sensors)})."
            )
        if snapshot.bearing != template.bearing:
            arrays.pop("measured", None)
        return replace(
            snapshot,
            sensors=tuple(sensors.get(name, "") for name in snapshot.names),
            names=tuple(name if name in snapshot.names else "" for name in template.names),
            model_rate=template.model_rate,
            bearing=template.bearing,
            units=template.units,
        ).select_sensors(template.sensors)
