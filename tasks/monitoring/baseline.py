"""The baseline: which records belong to it, how it is gathered and checked, and the limits that it gives."""

from collections.abc import Collection, Sequence
from statistics import median

import numpy as np

from tasks.diagnosis.decision import STOPPED_DB
from tasks.errors import FedslimError
from tasks.files import compute_digest
from tasks.monitoring.assessment import Assessor
from tasks.monitoring.diagnosis import SnapshotDiagnoser, has_rotation
from tasks.monitoring.envelope import MAX_LOOKBACK
from tasks.monitoring.limits import INDICATORS
from tasks.monitoring.measurements import Measurements
from tasks.monitoring.records import Record, Role
from tasks.monitoring.reference import fit_references
from tasks.monitoring.snapshot import Snapshot
from tasks.monitoring.states import WARNING_INDEX
from tasks.signal.units import Unit

MAX_MEMBERS = 200  # of a larger baseline, an even sample sets the limits
MIN_PARTIAL_MEMBERS = 3  # from which a baseline that is still being gathered gives limits


class PinnedBaseline:
    """Without named recordings, it is the first `size` snapshots of a running machine that show no fault.

    `is_vouched_for` says that the user takes it as healthy, whatever the model finds in it.
    """

    def __init__(
        self, measurements: Measurements, records: Collection[Record], size: int, *, is_vouched_for: bool
    ) -> None:
        self.measurements, self.store, self.state = measurements, measurements.store, measurements.store.state
        self.size, self.is_vouched_for = size, is_vouched_for
        self.diagnoser = SnapshotDiagnoser(measurements.reader.diagnoser.model)
        in_order = sorted((r for r in records if r.role != Role.NONE), key=lambda r: (r.position or 0, r.id))
        self.members = [record for record in in_order if record.role != Role.SUSPECT]
        self.suspects = [record for record in in_order if record.role == Role.SUSPECT]
        self._assessor: Assessor | None = None
        self._pin_if_complete()

    @property
    def is_pinned(self) -> bool:
        return self.state.baseline_size is not None

    @property
    def is_named(self) -> bool:
        return any(record.role == Role.NAMED for record in self.members)

    @property
    def sample(self) -> list[Record]:
        """The records that set the limits. A faulty machine is compared with its own first snapshots."""
        use_suspects = not self.is_pinned and len(self.members) < MIN_PARTIAL_MEMBERS <= len(self.suspects)
        records = self.suspects if use_suspects else self.members
        return records[:: -(-max(len(records), self.state.baseline_size or self.size) // MAX_MEMBERS)]

    @property
    def is_faulty(self) -> bool:
        """Whether the model finds a fault in most of it. Valid after `get_assessor`."""
        return 2 * len(self.state.faulty_ids) > len(self.sample)

    def is_faulty_member(self, record: Record) -> bool:
        """Returns whether a member is to be judged, since it shows the fault that most of them do."""
        return self.is_pinned and not self.get_assessor().is_trusted and record.id in self.state.faulty_ids

    def _pin_if_complete(self) -> None:
        if not self.is_pinned and len(self.members) >= self.size:
            self.state.baseline_size = len(self.members)

    def set_members(self, records: Sequence[Record]) -> None:
        """Pins these recordings or, with none, begins to gather again. Every assessment is then outdated."""
        for record in (*self.members, *self.suspects):
            record.role = Role.NONE
            self.store.save_record(record)
        for record in records:
            record.role = Role.NAMED
            self.store.save_record(record)
        self.members, self.suspects, self._assessor = list(records), [], None
        self.state.baseline_size = len(records) or None
        self.state.baseline_version += 1

    def pin_recordings(self, records: Sequence[Record], source_name: str) -> None:
        """Replaces the baseline, unless it has all of `records` already. None of them may have deviated."""
        if self.is_pinned and set(records) <= set(self.members):
            return
        records = [
            r for r in records if not (r.assessment and (r.assessment.deviation or 0) >= WARNING_INDEX)
        ]
        if not records:
            raise FedslimError(
                f"{source_name}: each of these snapshots was beyond the limits of the present baseline. "
                "To take them as healthy all the same, add --restart-at."
            )
        load, screen = self.measurements.load_snapshot, self.diagnoser.screen_snapshot
        if not (running := [record for record in records if not screen(load(record), []).is_idle]):
            raise FedslimError(f"{source_name}: a baseline must be of the running machine, but this is not.")
        self.set_members(running)

    def offer_record(
        self, record: Record, snapshot: Snapshot, previous_snapshots: Sequence[Snapshot], *, is_calm: bool
    ) -> bool:
        """Takes a new snapshot into the baseline if it is fit. Returns whether the machine is running.

        Without `is_calm` there is a warning, and a snapshot in which the model misses the fault is not fit.
        """
        screening = self.diagnoser.screen_snapshot(snapshot, previous_snapshots)
        levels = [self.load_snapshot(member).level or 0 for member in self.members[-9:]]
        if screening.is_idle or (len(levels) > 2 and (snapshot.level or 0) < median(levels) + STOPPED_DB):
            return False
        if screening.fault and not self.is_vouched_for:
            if len(self.suspects) < max(self.size, MIN_PARTIAL_MEMBERS):
                record.role, self._assessor = Role.SUSPECT, None
                self.suspects.append(record)
        elif is_calm:
            record.role, self._assessor = Role.GATHERED, None
            self.members.append(record)
            self._pin_if_complete()
        return True

    def is_start_up(self, snapshots: Sequence[Snapshot]) -> bool:
        """Returns whether snapshots that are far louder than all before them show the machine's first start.

        They might instead show a sudden fault, so they must be free of symptoms. A pinned baseline must also
        show no rotation, and differ from them by more than its gain or one dominant line.
        """
        for snapshot in snapshots:
            screening = self.diagnoser.screen_snapshot(snapshot, [])
            has_impacts = np.nanmax(snapshot.arrays["kurtosis"]) > INDICATORS["impacts"].margin
            if screening.is_idle or screening.fault or has_impacts:
                return False
        if not self.is_pinned:
            return True
        quiet, loud = self.load_snapshot(self.sample[0]), snapshots[-1]
        if has_rotation(quiet.arrays.get("measured")) or quiet.sensors != loud.sensors or not quiet.arrays:
            return False
        quiet_shape, loud_shape = (s.arrays["bands"] - s.arrays["level"][:, None] for s in (quiet, loud))
        is_reshaped = np.nanmax(np.abs(loud_shape - quiet_shape)) > INDICATORS["bands"].margin
        return bool(is_reshaped and np.nanmax(loud_shape) < 10 * np.log10(0.5))

    def get_units(self) -> dict[str, Unit]:
        """Returns each sensor's unit in the baseline, in which all levels are compared."""
        first = (self.members or self.suspects)[:1]
        try:
            return self.measurements.load_snapshot(first[0]).units if first else {}
        except FedslimError:
            return {}

    def load_snapshot(self, record: Record) -> Snapshot:
        """Returns any record's current measurements, in the baseline's units."""
        return self.measurements.load_snapshot(record).to_units(self.get_units())

    def get_assessor(self) -> Assessor:
        """Measures and checks the baseline again if the model or an option has changed."""
        if self._assessor is None:
            sample = self.sample if self.is_pinned or len(self.sample) >= MIN_PARTIAL_MEMBERS else []
            contents = [(record.id, record.file_digest, record.metadata) for record in sample]
            key = compute_digest([], self.measurements.reader.configuration, self.is_vouched_for, contents)
            if self.state.reference_key != key:
                self._learn_limits(sample)
                self.state.reference_key = key
            is_trusted = self.is_vouched_for or (self.is_pinned and not self.is_faulty)
            self._assessor = Assessor(self.diagnoser, self.store.load_references(), is_trusted=is_trusted)
        return self._assessor

    def _learn_limits(self, sample: Sequence[Record]) -> None:
        snapshots, problem = {}, "it shows no running machine."
        for record in sample:
            try:
                snapshots[record.id] = self.load_snapshot(record)
            except FedslimError as error:
                problem = str(error)
        levels = sorted(snapshot.level for snapshot in snapshots.values() if snapshot.level is not None)
        if sample and not levels:
            raise FedslimError(f"The baseline can't be measured with this model and these options: {problem}")
        min_level = levels[3 * (len(levels) - 1) // 4] + STOPPED_DB if levels else 0
        snapshots = {key: s for key, s in snapshots.items() if s.level is not None and s.level >= min_level}
        in_order = list(snapshots.values())
        self.state.faulty_ids = [
            record_id
            for index, (record_id, snapshot) in enumerate(snapshots.items())
            if not self.is_vouched_for
            and self.diagnoser.screen_snapshot(snapshot, in_order[max(index - MAX_LOOKBACK, 0) : index]).fault
        ]
        excluded = () if self.is_faulty else self.state.faulty_ids
        usable = [
            snapshot for record_id, snapshot in snapshots.items() if record_id not in excluded
        ] or in_order
        self.store.save_references(fit_references(usable, self.diagnoser.model) if usable else [])
