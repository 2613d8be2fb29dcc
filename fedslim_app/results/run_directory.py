"""A run's output directory: its files, and the locks that guard them."""

import csv
import io
import json
import platform
import shutil
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from filelock import AcquireReturnProxy, FileLock, Timeout

from fedslim_app.settings import RunSettings
from strategies.runtime.migration import migrate_result, migrate_settings
from strategies.settings import EXCHANGE_KEYS
from tasks.errors import FedslimError
from tasks.files import FORMAT_VERSION, LAUNCH_LOCK, read_json, write_atomically, write_json
from tasks.spreadsheet import escape_formula

LOCK_TIMEOUT_SECONDS = 10  # the processes of a killed run take a moment to exit
VERSIONED_PACKAGES = ("fedslim", "flwr", "ray", "torch", "numpy", "onnx", "onnxruntime")
# These change how a run is executed, but not the model, so they may differ when it resumes.
OPERATIONAL_KEYS = {"out", "resume", "export", "report", "data-dir", "device", "student-keys", *EXCHANGE_KEYS}


def generate_output_path(*name_parts: str) -> Path:
    """Returns a new absolute path under runs/: the stems of `name_parts`, the time and a random suffix."""
    stems = [Path(part).stem.replace(":", "-") for part in name_parts]
    return Path("runs", "-".join([*stems, time.strftime("%Y%m%d-%H%M%S"), uuid.uuid4().hex[:4]])).absolute()


def encode_csv(rows: Sequence[Mapping[str, object]]) -> bytes:
    """Returns UTF-8 CSV with a column for each key of any row, and with spreadsheet formulas escaped."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in (columns, *(map(row.get, columns) for row in rows)):
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue().encode()


def describe_setting_changes(
    stored: Mapping[str, Any], current: Mapping[str, Any], keys: Collection[str]
) -> list[str]:
    """Returns a phrase with both values for each of `keys` that both settings have, and that differs."""
    return [
        f"{key} was {value!r} and is now {current[key]!r}"
        for key, value in stored.items()
        if key in keys and current.get(key, value) != value
    ]


class RunDirectory:
    """The paths of a run's files. The directory need not exist."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.settings = self.path / "settings.json"
        self.history = self.path / "history.csv"
        self.events = self.path / "events.jsonl"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.site_state = self.path / "site-state"
        self.weights = self.path / "model.safetensors"
        self.statistics = self.path / "statistics.safetensors"
        self.model = self.path / "model.onnx"
        self.report = self.path / "report.html"
        self.log = self.path / "flower.log"
        self.traceback = self.path / "traceback.txt"
        self.result = self.path / "result.json"  # written last, so it marks a finished run
        self._outputs = (self.result, self.checkpoint, self.model, self.weights, self.report)
        self._auxiliary_files = (self.settings, self.history, self.statistics, self.traceback)

    @classmethod
    def from_settings(cls, settings: RunSettings) -> Self:
        """Returns the directory that `out` names, or else a new one under runs/."""
        launch, method = settings.launch, settings.method
        return cls(launch.out or generate_output_path(method.data or method.scenario, launch.strategy))

    def require_available(self, *, resume: bool) -> None:
        """Raises FedslimError if there is no run to `resume`, or if a new run would overwrite a file.

        A run that failed before its first checkpoint may be overwritten.
        """
        has_started = self.events.exists()
        if resume:
            if not (has_started and self.settings.exists()):
                raise FedslimError(f"There is no run to resume in {self.path}.")
            return
        protected_paths = [
            *self._outputs,
            *(() if has_started else (*self._auxiliary_files, self.site_state)),
        ]
        if any(path.exists() for path in protected_paths):
            advice = ", or add --resume" if has_started and not self.result.exists() else ""
            raise FedslimError(f"{self.path} already holds a run. Choose another --out{advice}.")

    def clear(self) -> None:
        """Deletes the files that a run writes, and no others."""
        for path in (*self._outputs, *self._auxiliary_files, self.log, self.events):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.site_state, ignore_errors=True)

    def create(self) -> None:
        """Creates the directory if necessary. Raises FedslimError if it is not writable."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise FedslimError(f"Cannot write to the directory {self.path}: {error.strerror}.") from error

    def _acquire_lock(self, file_name: str, timeout_seconds: float) -> AcquireReturnProxy:
        self.create()
        try:
            return FileLock(self.path / file_name).acquire(timeout_seconds)
        except Timeout:
            raise FedslimError(f"Another run is using {self.path}.") from None

    @contextmanager
    def lock_for_launcher(self, *, resume: bool) -> Iterator[None]:
        """Excludes other launchers, which would read this run's events as theirs.

        If no run starts in the meantime, the directories that this created are removed.
        """
        created_paths = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock = self._acquire_lock(LAUNCH_LOCK, 0)
        try:
            with lock:
                self.require_available(resume=resume)
                yield
        finally:
            with suppress(OSError):
                if created_paths and {path.name for path in self.path.iterdir()} <= {LAUNCH_LOCK}:
                    (self.path / LAUNCH_LOCK).unlink(missing_ok=True)
                    for path in created_paths:
                        path.rmdir()

    @contextmanager
    def lock_for_server(self, settings: RunSettings) -> Iterator[str]:
        """Excludes other servers, and stores or verifies `settings`. Yields the run's persistent token."""
        with self._acquire_lock(".lock", LOCK_TIMEOUT_SECONDS):
            self.require_available(resume=settings.launch.resume)
            self.events.touch()
            if settings.launch.resume:
                self.require_same_settings(settings.run_config())
            else:
                self._write_settings(settings.run_config())
            yield read_json(self.settings)["run"]

    def _write_settings(self, run_config: Mapping[str, Any]) -> None:
        versions = {name: version(name) for name in VERSIONED_PACKAGES if find_spec(name)}  # Ray is optional
        content = {
            "format_version": FORMAT_VERSION,
            "run": uuid.uuid4().hex,
            "settings": run_config,
            "versions": {"python": platform.python_version(), **versions},
        }
        write_json(self.settings, content)

    def read_settings(self) -> dict[str, Any]:
        """Returns the run config that the run started with, in the current format."""
        content = read_json(self.settings)
        return migrate_settings(content["settings"], content["format_version"])

    def read_result(self) -> dict[str, Any]:
        """Returns the content of result.json, in the current format."""
        return migrate_result(read_json(self.result))

    def list_changed_settings(self, run_config: Mapping[str, Any]) -> list[str]:
        """Describes each value of `run_config` that differs from the stored one and affects the model."""
        return describe_setting_changes(
            self.read_settings(), run_config, run_config.keys() - OPERATIONAL_KEYS
        )

    def require_same_settings(self, run_config: Mapping[str, Any]) -> None:
        """Raises FedslimError if `run_config` would give another model than the stored settings."""
        if changes := self.list_changed_settings(run_config):
            raise FedslimError(f"--resume needs the run's original settings, but {'; '.join(changes)}.")

    def write_history(self, rows: Sequence[Mapping[str, object]]) -> None:
        """Replaces history.csv with a row for each round."""
        write_atomically(self.history, encode_csv(rows), durable=False)

    def append_event(self, event: Mapping[str, Any]) -> None:
        """Appends a line to events.jsonl, which the launcher polls."""
        with self.events.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")
