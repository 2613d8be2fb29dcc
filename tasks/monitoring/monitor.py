"""One update of a machine's history: from the files that are there now to a verdict for each snapshot."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

from tasks.errors import FedslimError
from tasks.inference.diagnoser import Diagnoser
from tasks.kinematics.machine import parse_bearing
from tasks.monitoring.archive import RecordingArchive
from tasks.monitoring.baseline import PinnedBaseline
from tasks.monitoring.evaluation import SeriesEvaluator
from tasks.monitoring.history import History
from tasks.monitoring.history_builder import HistoryBuilder
from tasks.monitoring.intake import Intake
from tasks.monitoring.liveness import HOUR
from tasks.monitoring.measurements import Measurements
from tasks.monitoring.named_baseline import list_baseline_files, read_baseline_files, resolve_sources
from tasks.monitoring.placement import get_period_start, place_records, require_one_logger, restart_period
from tasks.monitoring.records import HistoryState, Record
from tasks.monitoring.series import FileMetadata, SnapshotFile, list_snapshot_files
from tasks.monitoring.snapshot_reader import SnapshotReader
from tasks.monitoring.store import Store
from tasks.signal.units import Calibration

DEFAULT_BASELINE_SIZE = 20


@dataclass(frozen=True)
class MonitorOptions:
    """The options that only `monitor` has. `Model.monitor` describes them."""

    baseline: Sequence[object] = ()
    baseline_first: int | None = None
    trust_baseline: bool = False
    restart_at: str | datetime | None = None
    timeout: float | None = None
    unit: str | None = None
    full_scale: str | float | None = None
    sensitivity: str | None = None

    def __post_init__(self) -> None:
        size = self.baseline_first
        if self.baseline and size is not None:
            raise FedslimError("Give --baseline or --baseline-first, not both.")
        if size is not None and (not isinstance(size, int) or size < 1):
            raise FedslimError(f"--baseline-first takes a number of snapshots from 1, not {size}.")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise FedslimError(f"--timeout is {self.timeout!r}; expected a positive number of hours, or inf.")

    def parse_restart_time(self) -> datetime | None:
        try:
            return None if self.restart_at is None else datetime.fromisoformat(str(self.restart_at))
        except ValueError:
            raise FedslimError(
                f"--restart-at is '{self.restart_at}'; expected a time such as '2026-03-31 14:05'."
            ) from None


class Monitor:
    """Checks the arguments and lists the files. `update_history` then does the work."""

    def __init__(
        self, diagnoser: Diagnoser, source: Path, output_directory: Path, options: MonitorOptions
    ) -> None:
        if source.is_dir() and source.resolve() == output_directory.resolve():
            raise FedslimError(
                f"{output_directory}: --out must not be the folder of the snapshots. A folder in it will do."
            )
        self.diagnoser, self.source, self.output_directory = diagnoser, source, output_directory
        self.options, self.restart_time = options, options.parse_restart_time()
        self.calibration = Calibration.from_options(options.unit, options.full_scale, options.sensitivity)
        self.files = list_snapshot_files(source, output_directory)

    def update_history(self, store: Store) -> History:
        options, state, now = self.options, store.state, time.time()
        state.batch += 1
        archive = RecordingArchive(self.output_directory)
        sources = resolve_sources(options.baseline, archive)
        baseline_files = self._list_new_baseline(sources, state)
        reader = SnapshotReader(self.diagnoser, self.calibration, self._get_defaults(state))
        intake = Intake(store, reader)
        unreadable = intake.scan_series(self.files, is_directory=self.source.is_dir())
        is_empty = not intake.available and not unreadable
        if self.source.is_dir():
            require_one_logger(store, self.source, intake.records.values())
        if not any(record.is_in_series for record in intake.records.values()):
            raise FedslimError(
                unreadable[0].problem if unreadable else f"{self.source}: it holds no recordings."
            )
        series_metadata = self.files[0].metadata if self.files else FileMetadata()
        named = read_baseline_files(baseline_files, intake, series_metadata)

        records = intake.records.values()
        series, new_records, unfinished = place_records(store, records, now)
        measurements = Measurements(store, reader, archive, records, intake.available)
        size = options.baseline_first or DEFAULT_BASELINE_SIZE
        baseline = PinnedBaseline(measurements, records, size, is_vouched_for=options.trust_baseline)
        if self._is_restart_due(state):
            self._restart_period(store, series, intake.available, now)
            baseline.set_members(baseline.members if sources and not named else [])
        if named:
            baseline.pin_recordings(named, str(sources[0]))
            archive.add_copies(baseline.sample, intake.available)
        state.baseline_sources = list(map(str, sources)) or state.baseline_sources or []
        evaluator = SeriesEvaluator(baseline, series, get_period_start(store, series))
        # An emptied folder may have lost its `machine.toml` too, which must not count as a change.
        evaluator.update_series(only_new=is_empty)
        archived = [*baseline.sample, *filter(None, [evaluator.fault_record])]
        archive.add_copies(archived, intake.available)
        store.commit()
        archive.delete_other_copies([*archived, *baseline.members, *baseline.suspects])

        builder = HistoryBuilder(self.source, baseline, series, evaluator.period_start)
        timeout = options.timeout and options.timeout * HOUR
        builder.add_outages(new_records, now, timeout, is_empty=is_empty)
        builder.add_skipped_files(unreadable, unfinished)
        builder.add_notes(options.baseline_first, intake.copy_count, has_sources=bool(sources))
        return builder.build_history(files_read=len(reader.paths_read))

    def _list_new_baseline(self, sources: list[Path], state: HistoryState) -> list[SnapshotFile]:
        """Returns no file if `--baseline` is what it was, since those recordings are pinned."""
        if not sources:
            return []
        if state.baseline_size and state.baseline_sources in (None, list(map(str, sources))):
            # A history of format 2 has no copies of them yet. They may have been deleted since.
            is_due = state.baseline_sources is None or self._is_restart_due(state)
            if not (is_due and all(source.exists() for source in sources)):
                return []
        files = list_baseline_files(sources, self.diagnoser.card.healthy, self.output_directory)
        bearing = next((file.metadata.bearing for file in files if file.metadata.bearing), None)
        state.baseline_bearing = str(bearing) if bearing else None
        return files

    def _get_defaults(self, state: HistoryState) -> FileMetadata:
        """Returns what holds for the whole machine. A manifest's speed is each snapshot's own."""
        first = self.files[0].metadata if self.files else FileMetadata()
        defaults = FileMetadata(rpm=first.rpm if self.source.is_dir() else None, bearing=first.bearing)
        if state.baseline_bearing and not defaults.bearing:
            return replace(defaults, bearing=parse_bearing(state.baseline_bearing))
        return defaults

    def _is_restart_due(self, state: HistoryState) -> bool:
        """Each time is applied once, so the option can stay in a cron line."""
        return self.restart_time is not None and self.restart_time.isoformat() not in state.restarts

    def _restart_period(
        self, store: Store, series: Sequence[Record], available: Collection[Record], now: float
    ) -> None:
        assert self.restart_time
        latest = max(datetime.fromtimestamp(now), (series[-1].time or datetime.min).replace(tzinfo=None))
        if self.restart_time.replace(tzinfo=None) > latest + timedelta(days=1):
            raise FedslimError(f"--restart-at is '{self.options.restart_at}', which lies in the future.")
        store.state.restarts.append(self.restart_time.isoformat())
        restart_period(store, series, available, self.restart_time)
