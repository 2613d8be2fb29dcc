"""The sampling rates, in Hz, at which a model reads windows.

A recording that is far slower than the model's rate would fill a window with few real samples. So the model
has each sensor once more for each slow rate, and a recording fills only the sensors of its rate.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_UPSAMPLING_FACTOR = 5  # a site that is slower than the others by more than this keeps its rate
_RATE_SUFFIX = re.compile(r" at [\d.]+ Hz$")


class SlowRate(NamedTuple):
    """Recordings that are slower than `below` are read at `rate`."""

    below: float
    rate: float


def find_slow_rate(recorded_rate: float, slow_rates: Sequence[SlowRate]) -> float | None:
    """Return the slow rate at which a recording is read, or None if it is read at the main rate."""
    return min((slow.rate for slow in slow_rates if recorded_rate < slow.below), default=None)


def choose_window_rate(recorded_rate: float, main_rate: float, slow_rates: Sequence[SlowRate]) -> float:
    """Return the rate to which a recording is resampled."""
    return find_slow_rate(recorded_rate, slow_rates) or main_rate


def list_window_rates(main_rate: float, slow_rates: Sequence[SlowRate]) -> tuple[float, ...]:
    """Return the main rate and then each slow rate."""
    return (main_rate, *(slow.rate for slow in slow_rates))


def add_rate_suffix(sensor: str, slow_rate: float | None) -> str:
    """Return the sensor's name at a slow rate, as in `X at 3200 Hz`, or unchanged for None."""
    return f"{sensor} at {slow_rate:.12g} Hz" if slow_rate else sensor


def strip_rate_suffix(sensor: str) -> str:
    """Invert `add_rate_suffix`."""
    return _RATE_SUFFIX.sub("", sensor)


def expand_sensor_names(sensors: Sequence[str], slow_rates: Sequence[SlowRate]) -> tuple[str, ...]:
    """Return `sensors`, followed by their names at each slow rate."""
    return (*sensors, *(add_rate_suffix(sensor, slow.rate) for slow in slow_rates for sensor in sensors))


def select_main_rate_sensors(sensors: Sequence[str], slow_rates: Sequence[SlowRate]) -> tuple[str, ...]:
    """Invert `expand_sensor_names`."""
    return tuple(sensors[: len(sensors) // (1 + len(slow_rates))])
