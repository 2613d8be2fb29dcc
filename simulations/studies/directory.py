"""A study's output directory: a run directory for each cell, and the tables and report over them."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from fedslim_app.results.run_directory import RunDirectory, encode_csv
from simulations.studies.report import format_terminal_summary, write_study_report
from simulations.studies.study import Plan
from simulations.studies.summary import build_summary_record, list_rows, load_results
from tasks.data.task import describe_digest_changes
from tasks.errors import FedslimError
from tasks.files import FORMAT_VERSION, read_json, write_atomically, write_json


class StudyDirectory:
    """The paths of a study's files. After `write_outputs`, `table` holds results.csv."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan = path / "study.json"
        self.results = path / "results.csv"
        self.summary = path / "summary.csv"
        self.report = path / "report.html"
        self.log = path / "ray.log"
        self.table = pd.DataFrame()

    def _require_compatible(self, plan: Plan) -> None:
        """Raises FedslimError if the plan would overwrite foreign files, or runs with other settings."""
        run_directories = [cell.run_directory for cell in plan.cells]
        paths = [self.results, self.summary, self.report, RunDirectory(self.path).settings]
        for path in (*paths, *(run_directory.path for run_directory in run_directories)):
            if path.exists() and not self.plan.exists():
                raise FedslimError(f"{self.path} holds {path.name}, but no comparison. Choose another --out.")
        for cell, run_directory in zip(plan.cells, run_directories, strict=True):
            if run_directory.result.exists() and (
                changes := run_directory.list_changed_settings(cell.config)
            ):
                raise FedslimError(
                    f"{run_directory.path} was made with other settings: {'; '.join(changes)}. "
                    "Choose another --out."
                )

    def _move_outdated_runs(self, plan: Plan, stored_digests: Mapping[str, Any]) -> list[str]:
        """Moves the runs whose code or data changed into outdated/. Returns the distinct reasons."""
        archive = self.path / "outdated" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        reasons = []
        for cell in plan.cells:
            run_path = cell.run_directory.path
            digests = stored_digests.get(run_path.name, {"code": "", "data": cell.data_digests})
            changes = describe_digest_changes(digests["data"], cell.data_digests)
            changes += ["the code has changed"] if digests["code"] != cell.code_digest else []
            if changes and run_path.exists():
                RunDirectory(archive).create()
                run_path.rename(archive / run_path.name)
                reasons.append("; ".join(changes))
        return [
            f"Runs are redone, because {reason}. The earlier ones are now in {archive}"
            for reason in dict.fromkeys(reasons)
        ]

    @contextmanager
    def claim(self, plan: Plan) -> Iterator[list[str]]:
        """Locks the directory and writes study.json. Yields a message on each kind of outdated run."""
        RunDirectory(self.path).create()
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=2)
        except Timeout:
            raise FedslimError(f"Another comparison is using {self.path}.") from None
        with lock:
            self._require_compatible(plan)
            digests = read_json(self.plan).get("made_from", {}) if self.plan.exists() else {}
            messages = self._move_outdated_runs(plan, digests)
            for cell in plan.cells:
                digests[cell.run_directory.path.name] = {"code": cell.code_digest, "data": cell.data_digests}
            content = {
                "format_version": FORMAT_VERSION,
                "description": plan.description,
                "notes": plan.notes,
                "cells": {cell.run_directory.path.name: cell.label for cell in plan.cells},
                "made_from": digests,
            }
            write_json(self.plan, content)
            yield messages

    def write_outputs(self, plan: Plan, failures: Mapping[str, str]) -> str:
        """Writes the tables and the report of the finished cells, and returns a summary for a terminal.

        `failures` has the cause of each failed cell, by its label.
        """
        groups = load_results(plan)
        records = [record for row in list_rows(groups) for record in row.records]
        self.table = pd.DataFrame(records, dtype=object).fillna(float("nan")).infer_objects()
        summary_records = [build_summary_record(group, row) for group in groups for row in group.rows]
        write_atomically(self.results, encode_csv(records))
        write_atomically(self.summary, encode_csv(summary_records))
        if not groups:
            self.report.unlink(missing_ok=True)
            return ""
        write_study_report(self.report, plan, groups, failures)
        return format_terminal_summary(plan, groups)
