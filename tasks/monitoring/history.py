"""A machine's verdicts over time, and what they come to now."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tasks.diagnosis.decision import UNKNOWN
from tasks.kinematics.machine import Bearing
from tasks.monitoring.snapshot import Condition
from tasks.monitoring.states import WARNING_INDEX, State

RECENT_LABELS = 12
UNREAD_IN_A_ROW = 3  # fewer may be files that are still being written


class Verdict(NamedTuple):
    """The answer for one snapshot. docs/monitoring.md describes each field."""

    file: str
    time: datetime | None
    state: str
    label: str
    health_index: float
    condition: str
    deviation: float | None
    confidence: float | None
    rpm: float | None
    rms: float | None
    velocity: float | None
    time_of_day: float | None
    reason: str
    evidence: dict[str, float | None]

    @property
    def when(self) -> str:
        """Its time, or else its file's name."""
        return self.time.isoformat(" ", "seconds") if self.time else Path(self.file).name


class Status(IntEnum):
    """The command's exit status. 1 is an error, and 2 a mistake in its arguments."""

    WELL = 0
    WARNING = 3
    ALARM = 4
    NOT_WATCHED = 5
    SILENT = 6


_STATUS_BY_STATE: dict[str, Status] = {
    State.WARNING: Status.WARNING,
    State.ALARM: Status.ALARM,
    State.NO_SIGNAL: Status.NOT_WATCHED,
    State.SILENT: Status.SILENT,
}


@dataclass(frozen=True)
class History:
    """What `monitor` found."""

    source: str
    verdicts: list[Verdict] = field(repr=False)
    notes: list[str]
    skipped: list[str]  # why each file that has no verdict has none
    unread_at_end: int  # how many of those come after the last verdict
    files_read: int  # by this call
    rpm: float | None
    bearing: Bearing | None
    envelopes: list[bytes | None] = field(repr=False)  # a row of `envelope_row` for each verdict
    period_start: int = 0  # the index of the first verdict since the user last restarted the history
    outages: dict[str, str] = field(default_factory=dict)  # a sentence for `silent` or `no-signal`, or both
    page: Path | None = None
    table: Path | None = None

    @cached_property
    def _running(self) -> list[Verdict]:
        """The verdicts of the running machine that have its latest state, the newest first."""
        period = self.verdicts[self.period_start :]
        running = (verdict for verdict in reversed(period) if verdict.state != State.STOPPED)
        last = next(running, None)
        return [last, *takewhile(lambda verdict: verdict.state == last.state, running)] if last else []

    @property
    def state(self) -> str:
        """The state in which the machine last ran, or an outage. Neither that nor a stop hides an alarm."""
        state = State.STOPPED if self.verdicts[self.period_start :] else State.BASELINE
        last_state = self._running[0].state if self._running else state
        return (
            last_state if last_state in (State.WARNING, State.ALARM) else next(iter(self.outages), last_state)
        )

    @property
    def since(self) -> Verdict:
        """The first verdict with that state. For a silent logger, it is the last one."""
        if self.state == State.NO_SIGNAL:
            return list(takewhile(lambda verdict: verdict.state == State.STOPPED, self.verdicts[::-1]))[-1]
        if self.state == State.SILENT or self.period_start == len(self.verdicts):
            return self.verdicts[-1]
        return self._running[-1] if self._running else self.verdicts[self.period_start]

    @property
    def label(self) -> str:
        """The fault that was named most often of late, if the state is a warning or an alarm."""
        if self.state in (State.WARNING, State.ALARM):
            named = [verdict.label for verdict in self._running if verdict.confidence][:RECENT_LABELS]
            return Counter(named).most_common(1)[0][0] if named else UNKNOWN
        if self.state == State.BASELINE and self._running:
            return self.since.label
        return State.HEALTHY if self.state == State.HEALTHY else UNKNOWN

    @property
    def status(self) -> Status:
        is_dead = [verdict.condition for verdict in self.verdicts[-2:]] == [Condition.DEAD_SENSOR] * 2
        is_unwatched = is_dead or self.unread_at_end >= UNREAD_IN_A_ROW
        return _STATUS_BY_STATE.get(self.state, Status.NOT_WATCHED if is_unwatched else Status.WELL)

    def changes(self) -> list[Verdict]:
        """Lists the verdicts at which the state or the condition changes, or a new fault is first named."""
        changes, named, previous = list[Verdict](), set[str](), None
        for verdict in self.verdicts:
            is_new_fault = (
                verdict.confidence and verdict.state != State.HEALTHY and verdict.label not in named
            )
            if is_new_fault or (verdict.state, verdict.condition) != previous:
                changes.append(verdict)
            previous = verdict.state, verdict.condition
            if is_new_fault:
                named.add(verdict.label)
            elif verdict.state in (State.HEALTHY, State.BASELINE):
                named.clear()
        return changes

    def summary(self) -> list[str]:
        """Says in a few sentences what the state is, since when, and why."""
        last, state, since = self.verdicts[-1], self.state, self.since
        lines = []
        if state in (State.WARNING, State.ALARM):
            fault = "no known fault fits" if self.label == UNKNOWN else f"the diagnosis is {self.label}"
            period = self.verdicts[self.period_start :]
            *_, first = takewhile(lambda verdict: verdict.health_index >= WARNING_INDEX, reversed(period))
            lines.append(f"{state.capitalize()} since {since.when}: {fault}.")
            lines[0] += "" if first is since else f" The first warning was at {first.when}."
            deviating = (verdict for verdict in self._running if (verdict.deviation or 0) >= WARNING_INDEX)
            lines += [verdict.reason for verdict in deviating if verdict.label == self.label][:1]
        elif state == State.HEALTHY:
            lines.append(f"Healthy since {since.when}.")
        elif state == State.BASELINE:
            lines.append("The baseline is being gathered, or no snapshot has followed it yet.")
        lines += self.outages.values()
        if last.condition != Condition.RUNNING:
            *_, first = takewhile(
                lambda verdict: verdict.condition == last.condition, reversed(self.verdicts)
            )
            lines.append(f"Since {first.when}: {last.reason}")
        if self.unread_at_end >= UNREAD_IN_A_ROW:
            lines.append(f"The last {self.unread_at_end:,} files could not be used.")
        return lines
