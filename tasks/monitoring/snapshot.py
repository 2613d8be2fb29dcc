"""The measurements of one snapshot. None of them depends on the baseline or on any other snapshot."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np

from tasks.diagnosis.evidence import ROW_FIELDS, Evidence
from tasks.features import orders
from tasks.features.orders import Framing
from tasks.kinematics.machine import Bearing
from tasks.signal.units import Unit, compute_gain

ASSUMED_RPM = 1500  # sets only the length of a frame and the range of a spectrum, where no speed is given
BY_SENSOR = ("level", "bands", "kurtosis", "measured", "samples")


class Condition(StrEnum):
    """What a snapshot caught the machine and its sensors doing."""

    RUNNING = "running"
    STOPPED = "stopped"
    OTHER_SPEED = "other-speed"
    DEAD_SENSOR = "dead-sensor"


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`arrays` is empty if no sensor is live. Otherwise it holds these, with NaN for a dead sensor:

    `level`, `kurtosis` (sensors), `bands` (sensors, bands) and `profile`: always.
    `measured` (sensors, COLUMNS) and `envelope`: if it is long enough to resolve the fault orders.
    `samples` (sensors, samples), standardised: if it is not, so that it can be averaged with others.
    `evidence.*`: what the model sees in each third of it, if it fills the model's window.
    """

    condition: str
    seconds: float
    rate: float = 0
    sensors: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # the file's own name for each sensor, or "" if it lacks that sensor
    model_rate: float = 0  # at which the model saw it
    rpm: float | None = None
    bearing: Bearing | None = None
    step: float = 1  # the width of its spectrum's bins, in Hz
    time_of_day: float | None = None
    velocity: float | None = None
    units: dict[str, Unit] = field(default_factory=dict)  # by sensor, where known
    is_below_resolution: bool = False  # whether every sensor only toggles between a few codes of its ADC
    notes: tuple[str, ...] = ()
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def live(self) -> np.ndarray:
        return ~np.isnan(self.arrays["level"])

    @property
    def level(self) -> float | None:
        """The power of its loudest sensor, in dB."""
        return float(np.nanmax(self.arrays["level"])) if self.arrays else None

    @property
    def evidence(self) -> Evidence | None:
        if "evidence.level" not in self.arrays:
            return None
        fields: dict[str, Any] = {name: self.arrays[f"evidence.{name}"] for name in ROW_FIELDS}
        return Evidence(**fields)

    def get_framing(self, length: int) -> Framing:
        return Framing(self.rate, self.rpm or ASSUMED_RPM, self.bearing, length)

    def select_sensors(self, sensors: tuple[str, ...], live: np.ndarray | None = None) -> Snapshot:
        """Returns it with these sensors in this order. Any that it lacks or that isn't `live` is dead."""
        rows = [self.sensors.index(name) if name in self.sensors else 0 for name in sensors]
        is_selected = np.isin(sensors, self.sensors) & (True if live is None else live)
        arrays = dict(self.arrays)
        for name in arrays.keys() & BY_SENSOR:
            arrays[name] = arrays[name][rows]
            arrays[name][~is_selected] = np.nan
        if self.evidence:
            for name in ("evidence.fingerprint", "evidence.present", "evidence.level"):
                arrays[name] = arrays[name][:, rows]
            arrays["evidence.present"] = arrays["evidence.present"] * is_selected
        return replace(self, sensors=sensors, arrays=arrays)

    def to_units(self, units: Mapping[str, Unit]) -> Snapshot:
        """Returns it with each sensor's levels in that sensor's entry of `units`, where both are known."""
        gains = [compute_gain(self.units.get(sensor), units.get(sensor)) for sensor in self.sensors]
        if set(gains) <= {1} or not self.arrays:
            return self
        shift, arrays = 20 * np.log10(gains, dtype=np.float32), dict(self.arrays)
        arrays |= {"level": arrays["level"] + shift, "bands": arrays["bands"] + shift[:, None]}
        if "measured" in arrays:
            arrays["measured"] = arrays["measured"].copy()
            arrays["measured"][:, orders.LEVEL] += shift
        if "evidence.level" in arrays:
            arrays["evidence.level"] = arrays["evidence.level"] + shift
        return replace(self, units=self.units | dict(units), arrays=arrays)
