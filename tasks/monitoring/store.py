"""Keeps a history between runs, in an SQLite file. A kill loses only the last second."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, fields
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tasks.errors import FedslimError
from tasks.kinematics.machine import Bearing
from tasks.monitoring.assessment import Assessment
from tasks.monitoring.migration import migrate_format_2
from tasks.monitoring.records import HistoryState, Record
from tasks.monitoring.reference import Reference
from tasks.monitoring.series import STATE_FILE
from tasks.monitoring.snapshot import Snapshot
from tasks.signal.units import Unit

SCHEMA_VERSION = 3  # the history of format 2 has the schema version 1
APPLICATION_ID = int.from_bytes(b"FSLM")
COMMIT_SECONDS = 1.0
_ENCODED_FIELDS = ("name", "path", "time", "assessment")
_PLAIN_FIELDS = [field.name for field in fields(Record) if field.name not in _ENCODED_FIELDS]
_RECORD_COLUMNS = ", ".join([*_PLAIN_FIELDS, *_ENCODED_FIELDS])
_TABLES = {
    "state": "id INTEGER PRIMARY KEY, json TEXT",
    "records": _RECORD_COLUMNS.replace("id", "id INTEGER PRIMARY KEY", 1),
    "stamps": "path BLOB PRIMARY KEY, stamp TEXT, id INTEGER",
    "snapshots": "id INTEGER PRIMARY KEY, facts TEXT, arrays BLOB",
    "spectra": "id INTEGER PRIMARY KEY, heights BLOB",
    "reference_cache": "facts TEXT, arrays BLOB",
}


def _pack(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[str, bytes]:
    return json.dumps(facts), safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})


def _unpack(text: str, arrays: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    facts = {
        key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(text).items()
    }
    return facts, safetensors.numpy.load(arrays)


class Store:
    """`state` is written with every commit. A changed record must be passed to `save_record`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql, self._commit_time = connection, time.monotonic()
        row = connection.execute("SELECT json FROM state").fetchone()
        self.state = HistoryState.model_validate_json(row[0]) if row else HistoryState()

    def commit(self) -> None:
        self._sql.execute("INSERT OR REPLACE INTO state VALUES (0, ?)", [self.state.model_dump_json()])
        self._sql.commit()
        self._commit_time = time.monotonic()

    def commit_if_due(self) -> None:
        """To be called only where the records and the state agree with each other."""
        if time.monotonic() - self._commit_time > COMMIT_SECONDS:
            self.commit()

    def load_records(self) -> list[Record]:
        rows = self._sql.execute(f"SELECT {_RECORD_COLUMNS} FROM records ORDER BY id").fetchall()
        assessments = json.loads(f"[{','.join(row[-1] for row in rows)}]")
        return [
            Record(
                **dict(zip(_PLAIN_FIELDS, plain, strict=True)),
                name=os.fsdecode(name),
                path=os.fsdecode(path),
                time=datetime.fromisoformat(iso_time) if iso_time else None,
                assessment=Assessment._make(assessment) if assessment else None,
            )
            for (*plain, name, path, iso_time, _), assessment in zip(rows, assessments, strict=True)
        ]

    def save_record(self, record: Record) -> None:
        """Inserts or updates a record. One whose `id` is 0 is given a new one."""
        values = [
            record.id or None,
            *attrgetter(*_PLAIN_FIELDS[1:])(record),
            os.fsencode(record.name),
            os.fsencode(record.path),
            record.time and record.time.isoformat(),
            json.dumps(record.assessment),
        ]
        query = f"INSERT OR REPLACE INTO records ({_RECORD_COLUMNS}) VALUES ({', '.join('?' * len(values))})"
        record.id = self._sql.execute(query, values).lastrowid or record.id

    def delete_unplaced_records(self, records: Iterable[Record]) -> None:
        """Deletes those that never entered the series. Nothing deletes a row of the history."""
        ids = [[record.id] for record in records if record.position is None]
        for table in ("records", "stamps", "snapshots"):
            self._sql.executemany(f"DELETE FROM {table} WHERE id = ?", ids)

    def load_stamps(self) -> dict[str, tuple[str, int]]:
        """Returns, by path, each file's size and times when it was last identified, and its record's id."""
        rows = self._sql.execute("SELECT path, stamp, id FROM stamps")
        return {os.fsdecode(path): (stamp, record_id) for path, stamp, record_id in rows}

    def save_stamp(self, path: str, stamp: str, record: Record) -> None:
        self._sql.execute(
            "INSERT OR REPLACE INTO stamps VALUES (?, ?, ?)", [os.fsencode(path), stamp, record.id]
        )

    def delete_stamps(self, paths: Iterable[str]) -> None:
        self._sql.executemany("DELETE FROM stamps WHERE path = ?", [[os.fsencode(path)] for path in paths])

    def load_snapshot(self, record: Record) -> Snapshot:
        row = self._sql.execute("SELECT facts, arrays FROM snapshots WHERE id = ?", [record.id]).fetchone()
        facts, arrays = _unpack(*row)
        facts |= {
            "arrays": arrays,
            "bearing": facts["bearing"] and Bearing(*facts["bearing"]),
            "units": {sensor: Unit(*unit) for sensor, unit in facts["units"].items()},
        }
        return Snapshot(**facts)

    def save_snapshot(self, record: Record, snapshot: Snapshot, configuration: str) -> None:
        """Saves a record together with its new measurements, which outdate its assessment."""
        record.seconds, record.level = snapshot.seconds, snapshot.level
        record.configuration, record.assessment_key = configuration, ""
        self.save_record(record)
        facts = vars(snapshot) | {"arrays": None, "bearing": snapshot.bearing and astuple(snapshot.bearing)}
        self._sql.execute(
            "INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?)", [record.id, *_pack(facts, snapshot.arrays)]
        )

    def load_references(self) -> list[Reference]:
        rows = self._sql.execute("SELECT facts, arrays FROM reference_cache ORDER BY rowid")
        return [Reference.from_packed_fields(*_unpack(*row)) for row in rows]

    def save_references(self, references: Iterable[Reference]) -> None:
        self._sql.execute("DELETE FROM reference_cache")
        rows = [_pack(*reference.pack_fields()) for reference in references]
        self._sql.executemany("INSERT INTO reference_cache VALUES (?, ?)", rows)

    def load_envelopes(self) -> dict[int, bytes]:
        return dict(self._sql.execute("SELECT id, heights FROM spectra"))

    def save_envelope(self, record: Record, envelope: np.ndarray | None) -> None:
        heights = None if envelope is None else envelope.tobytes()
        self._sql.execute("INSERT OR REPLACE INTO spectra VALUES (?, ?)", [record.id, heights])


@contextmanager
def open_store(directory: Path) -> Iterator[Store]:
    """Opens the directory's history, and keeps every other run out until the block ends."""
    path = directory / STATE_FILE
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FedslimError(f"Cannot make the folder {directory}: {error.strerror}.") from error
    try:
        with closing(sqlite3.connect(path, timeout=1)) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("BEGIN EXCLUSIVE")
            store = _prepare_store(connection, path)
            store.commit()
            yield store
            store.commit()
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            raise FedslimError(f"{directory}: another `fedslim monitor` is at work in it.") from error
        if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            raise _build_foreign_file_error(path) from error
        raise FedslimError(f"Cannot use {path}: {error}.") from error


def _build_foreign_file_error(path: Path) -> FedslimError:
    return FedslimError(f"{path} is damaged, or is not a monitor's state. Move it away to start afresh.")


def _prepare_store(connection: sqlite3.Connection, path: Path) -> Store:
    """Creates the tables or migrates them, inside the open transaction."""
    [application_id], [version], [table_count] = (
        connection.execute(query).fetchone()
        for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if table_count and application_id != APPLICATION_ID:
        raise _build_foreign_file_error(path)
    if version > SCHEMA_VERSION:
        raise FedslimError(f"{path} was written by a newer fedslim. Upgrade to open it.")
    if version == SCHEMA_VERSION:
        return Store(connection)
    for table, columns in _TABLES.items():
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
    store = Store(connection)
    if table_count:
        records, store.state = migrate_format_2(connection)
        for record in records:
            store.save_record(record)
    return store
