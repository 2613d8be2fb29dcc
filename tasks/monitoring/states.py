"""Turns the snapshots' deviations into a health index and a state, looking only backwards."""

from collections import deque
from collections.abc import Sequence
from enum import StrEnum
from itertools import pairwise

from tasks.monitoring.limits import combine_scores, get_family_scores

WARNING_INDEX, ALARM_INDEX = 1.0, 2.5
RECOVERY_SNAPSHOTS = 6
RECOVERY_DEVIATION = 0.8  # a deviation below this is back within the limits, with some room
# This many snapshots beyond the limits within the window are an intermittent fault. By chance, that is about
# as rare as two in three.
INTERMITTENT_COUNT, INTERMITTENT_WINDOW = 3, 24
_NO_PEAKS = get_family_scores(())


class State(StrEnum):
    BASELINE = "baseline"
    HEALTHY = "healthy"
    WARNING = "warning"
    ALARM = "alarm"
    STOPPED = "stopped"
    # These two describe a history, and never one snapshot.
    NO_SIGNAL = "no-signal"
    SILENT = "silent"


def get_state(health_index: float) -> str:
    """Returns the state of a running machine with this health index."""
    if health_index < WARNING_INDEX:
        return State.HEALTHY.value
    return State.WARNING.value if health_index < ALARM_INDEX else State.ALARM.value


class HealthIndex:
    """The median of the last three deviations, so that one odd snapshot has no effect.

    From a warning on it never falls, and adds up the peak of each family of indicators. A damaged bearing
    often grows quieter for a while as a spall's edges wear round, and its line fades as its level rises.
    It is reset when the machine has stayed within its limits, as after a repair.
    """

    def __init__(self) -> None:
        self.value, self._worst, self._count, self._calm_count = 0.0, 0.0, 0, 0
        self._deviations, self._scores = deque([0.0, 0.0], 3), deque[Sequence[float | None]]([(), ()], 3)
        self._exceedances = deque[int](maxlen=INTERMITTENT_COUNT)  # the count at each of the latest
        self._peaks = _NO_PEAKS

    def add_deviation(
        self,
        deviation: float,
        scores: Sequence[float | None] = (),
        *,
        can_clear: bool = True,
        reported_index: float = 0,
    ) -> None:
        """Takes in the next snapshot.

        Without `can_clear`, it can raise the index but is no evidence of a recovery. `reported_index` is
        what an earlier run gave this snapshot, which holds if it was a warning or an alarm.
        """
        if deviation >= WARNING_INDEX or can_clear or self.value < WARNING_INDEX:
            self._update(deviation, scores, can_recover=reported_index < WARNING_INDEX)
        if reported_index >= WARNING_INDEX and reported_index > self.value:
            self.value = self._worst = reported_index

    def _update(self, deviation: float, scores: Sequence[float | None], *, can_recover: bool) -> None:
        self._count += 1
        self._deviations.append(deviation)
        self._scores.append(scores)
        confirmed, exceedances = sorted(self._deviations)[1], self._exceedances
        if deviation >= WARNING_INDEX:
            exceedances.append(self._count)
            if len(exceedances) == INTERMITTENT_COUNT and self._count - exceedances[0] < INTERMITTENT_WINDOW:
                confirmed = max(confirmed, WARNING_INDEX)
        is_calm = confirmed < RECOVERY_DEVIATION and deviation < WARNING_INDEX
        self._calm_count = self._calm_count + 1 if is_calm else 0
        has_recovered = self.value >= WARNING_INDEX and can_recover and self._has_stayed_calm()
        if has_recovered:
            exceedances.clear()
        if has_recovered or self.value < WARNING_INDEX:
            self.value, self._worst, self._peaks = confirmed, confirmed, _NO_PEAKS
        if confirmed >= WARNING_INDEX:
            families = (
                sorted(values)[1] for values in zip(*map(get_family_scores, self._scores), strict=True)
            )
            self._peaks = list(map(max, self._peaks, families, strict=True))
            self._worst = max(self._worst, confirmed)
            self.value = max(self._worst, combine_scores(self._peaks))

    def _has_stayed_calm(self) -> bool:
        """An intermittent fault must stay away for twice its interval."""
        gaps = [b - a for a, b in pairwise(self._exceedances) if b - a < INTERMITTENT_WINDOW]
        return self._calm_count >= max(RECOVERY_SNAPSHOTS, 2 * max(gaps, default=0))
