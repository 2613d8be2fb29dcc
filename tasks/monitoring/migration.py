"""Converts a history of format 2, which knew files by path and kept no recordings."""

import json
import os
import sqlite3
from datetime import datetime

from tasks.monitoring.assessment import Assessment
from tasks.monitoring.records import FaultSample, HistoryState, Record, Role
from tasks.monitoring.snapshot import Condition
from tasks.monitoring.states import WARNING_INDEX, HealthIndex


def migrate_format_2(connection: sqlite3.Connection) -> tuple[list[Record], HistoryState]:
    """Returns the records and the state, and leaves only the tables of the current schema.

    Measurements and assessments carry over. A record gets its digests when its file is next seen.
    """
    records = {}
    for record_id, path, name, stamp, iso_time, seconds, level in connection.execute(
        "SELECT id, path, name, stamp, time, seconds, level FROM files"
    ).fetchall():
        size, modified_ns = map(int, stamp.split() or (0, 0))
        records[record_id] = Record(
            id=record_id,
            name=os.fsdecode(name or path),
            path=os.fsdecode(path),
            file_digest="",
            sample_digest="",
            sample_count=0,
            size=size,
            modified=modified_ns / 1e9,
            changed=modified_ns / 1e9,
            time=datetime.fromisoformat(iso_time) if iso_time else None,
            batch=0,
            seconds=seconds,
            level=level,
            is_in_series=bool(name),
        )
    state, index, series = HistoryState(baseline_sources=None), HealthIndex(), list[Record]()
    for record_id, text in connection.execute("SELECT id, assessment FROM assessments ORDER BY position"):
        record = records.get(record_id)
        if record is None or record.position is not None:  # replaced by a killed run, or listed twice
            continue
        record.position, record.is_in_series = len(series), True
        record.assessment = assessment = Assessment._make(json.loads(text))
        record.role = Role.GATHERED if assessment.is_baseline else Role.NONE
        series.append(record)
        if assessment.deviation is not None:
            can_clear = assessment.condition == Condition.RUNNING
            index.add_deviation(assessment.deviation, assessment.evidence, can_clear=can_clear)
            if index.value < WARNING_INDEX:
                state.fault_sample = None
            elif assessment.deviation >= WARNING_INDEX:
                state.fault_sample = FaultSample(
                    record_id=record_id, deviation=assessment.deviation, assessment_key=""
                )
        record.health_index = index.value
    if connection.execute("SELECT 1 FROM settings WHERE name = 'baseline'").fetchone():
        for record in records.values():
            record.role = Role.NAMED if not record.is_in_series and record.level is not None else record.role
        state.baseline_size = sum(record.role != Role.NONE for record in records.values()) or None
    for statement in (
        "INSERT OR IGNORE INTO spectra SELECT id, heights FROM envelopes JOIN assessments USING (position)",
        "UPDATE snapshots SET facts = json_set(json_remove(facts, '$.start_time'), '$.units', json('{}'))",
        *(f"DROP TABLE {table}" for table in ("settings", "files", "refs", "assessments", "envelopes")),
    ):
        connection.execute(statement)
    return list(records.values()), state
