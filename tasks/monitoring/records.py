"""What a monitor stores between runs: a record for each snapshot, and the state of the history."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel

from tasks.monitoring.assessment import Assessment
from tasks.monitoring.timestamps import DateOrder, to_seconds


class Role(StrEnum):
    """A record's part in the current baseline."""

    NONE = ""
    GATHERED = "gathered"  # one of the first snapshots of the series
    NAMED = "named"  # a recording from `--baseline`
    SUSPECT = "suspect"  # one of the first snapshots, in which the model found a fault


@dataclass(eq=False, slots=True)
class Record:
    """One snapshot. It is identified by its content, and outlives its file."""

    id: int
    name: str  # relative to the folder or manifest
    path: str  # absolute, where the file was last seen
    file_digest: str  # empty in a record of format 2, until its file is seen again
    sample_digest: str
    sample_count: int
    size: int
    modified: float  # the file's mtime when it was first read, in seconds since 1970
    changed: float  # its ctime
    time: datetime | None  # from a manifest, the file or its name
    batch: int  # the number of the run that found it
    seconds: float = 0
    level: float | None = None  # in dB; None if no sensor is live
    metadata: str = ""  # what a manifest or a `machine.toml` states for this file alone, as JSON
    has_baseline_metadata: bool = False  # whether the manifest of a baseline has overridden the series'
    configuration: str = ""  # a digest of the model and the options with which it was measured
    is_in_series: bool = True  # False for a baseline recording from elsewhere
    position: int | None = None  # in the series; None until it is placed
    starts_period: bool = False  # whether the user restarted the history here
    role: str = Role.NONE
    assessment: Assessment | None = None
    assessment_key: str = ""  # the configuration and the baseline on which `assessment` rests
    health_index: float = 0  # from a warning upwards, no later run lowers it
    can_clear: bool = True  # False if it was judged with options under which the fault doesn't show

    @property
    def timestamp(self) -> float:
        """Its own time in seconds since 1970, or else its file's."""
        return to_seconds(self.time) if self.time else self.modified


class FaultSample(BaseModel):
    """The snapshot that shows the present fault best. Its recording is kept, to test new options on."""

    record_id: int
    deviation: float
    assessment_key: str
    is_detected: bool = True  # under `assessment_key`


class DeliveryLog(BaseModel):
    """When snapshots arrived. Times are this computer's, in seconds since 1970."""

    is_live: bool = False  # whether a logger was seen delivering, as opposed to an archive being read
    last_arrival: float | None = None  # of the last run that found a new snapshot
    last_lag: float = 0  # by which that snapshot's own time preceded its arrival
    last_delivery: float = 0  # from which silence is counted
    last_poll: float = 0
    pauses: list[float] = []  # silences that ended, in seconds


class HistoryState(BaseModel):
    batch: int = 0
    date_order: DateOrder | None = None
    baseline_size: int | None = None  # set when the baseline is pinned
    baseline_version: int = 0
    baseline_sources: list[str] | None = []  # None in a history of format 2, which doesn't list them
    baseline_bearing: str | None = None  # as the baseline's manifest or `machine.toml` states it
    reference_key: str = ""  # a digest of what the stored limits were learned from
    faulty_ids: list[int] = []  # those of their records in which the model finds a fault
    restarts: list[str] = []  # the values of `--restart-at` that have been applied
    is_restart_pending: bool = False  # the next snapshot starts a period
    fault_sample: FaultSample | None = None
    deliveries: DeliveryLog = DeliveryLog()
