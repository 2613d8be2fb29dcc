"""The sampling rates that joining sites add to a task. No earlier site moves to another rate.

All rates are in Hz. `site_rates` are those at which the task's sites record.
"""

import math
from collections.abc import Collection

from tasks.data.rates import MAX_UPSAMPLING_FACTOR, SlowRate
from tasks.data.schema_negotiation import FULL_BAND_HZ, compute_min_window_rate
from tasks.data.task import DataSummary, Task
from tasks.errors import FedslimError


def select_joining_rate(site: DataSummary, task: Task, site_rates: Collection[float]) -> float:
    """Returns the rate of a joining site's windows: the task's, or its native rate if that is far from it."""
    get_rate = task.get_window_rate
    task_rate, native_rate = get_rate(site.sample_rate), min(site.sample_rate, FULL_BAND_HZ)
    if task_rate / MAX_UPSAMPLING_FACTOR <= native_rate <= task_rate * MAX_UPSAMPLING_FACTOR:
        return task_rate
    # A faster recording is never resampled to a lower rate than a slower one.
    min_rate = max((get_rate(rate) for rate in site_rates if rate <= site.sample_rate), default=0)
    max_rate = min((get_rate(rate) for rate in site_rates if rate >= site.sample_rate), default=math.inf)
    return min(max(compute_min_window_rate([site], native_rate, task.window), min_rate), max_rate)


def add_rate(task: Task, recorded_rate: float, window_rate: float, site_rates: Collection[float]) -> Task:
    """Returns a task that resamples `recorded_rate` to `window_rate`, and `site_rates` as `task` does."""
    if (task_rate := task.get_window_rate(recorded_rate)) == window_rate:
        return task
    # Each window rate serves the recordings below its limit.
    limits = {task.sample_rate: math.inf} | {slow.rate: slow.below for slow in task.slow_rates}
    peer_rates = [rate for rate in site_rates if task.get_window_rate(rate) == task_rate]
    if window_rate < task_rate:
        limits[window_rate] = _select_limit(recorded_rate, min(peer_rates, default=task_rate), task_rate)
    else:
        limits[window_rate] = limits[task_rate]
        limits[task_rate] = _select_limit(max(peer_rates, default=0), recorded_rate, window_rate)
    main_rate, *lower_rates = sorted(limits, reverse=True)
    slow_rates = tuple(SlowRate(limits[rate], rate) for rate in lower_rates)
    extended = task.replace(sample_rate=main_rate, slow_rates=slow_rates)
    moves_site = any(extended.get_window_rate(rate) != task.get_window_rate(rate) for rate in site_rates)
    if moves_site or extended.get_window_rate(recorded_rate) != window_rate:
        raise FedslimError(
            f"A new site at {recorded_rate:g} Hz needs windows at {window_rate:g} Hz, which conflicts with "
            "the other sites' rates. Let the sites join one at a time, or start a fresh run."
        )
    return extended.replace_sensors(task.main_sensors)


def _select_limit(slower_rate: float, faster_rate: float, upper_window_rate: float) -> float:
    """Returns a limit between two sites' rates: a fresh run's if that qualifies, or their geometric mean."""
    default_limit = upper_window_rate / MAX_UPSAMPLING_FACTOR
    return (
        default_limit if slower_rate < default_limit <= faster_rate else math.sqrt(slower_rate * faster_rate)
    )
