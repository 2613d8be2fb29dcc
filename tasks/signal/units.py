"""Converts between units, and calibrates volts, counts and PCM values to units of vibration."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from tasks.errors import FedslimError, build_unknown_name_error
from tasks.readers import Signal
from tasks.readers.names import normalize_words
from tasks.readers.units import UNITS, VELOCITY_EXPONENTS, Quantity, Unit, is_unit, normalize_unit

_OTHER_SENSOR = re.compile(r"\b(sound|audio|mic|microphone|acoustic|currents?|voltage|pressure)\b")
_NUMBER_AND_UNIT = re.compile(r"\s*±?\s*(\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+)\s*([^\d\s,.].*)?")


def parse_unit(text: str) -> Unit:
    """Returns the unit that `text` spells, or raises FedslimError."""
    if (key := normalize_unit(text)) not in UNITS:
        raise build_unknown_name_error("unit", text, UNITS)
    return UNITS[key]


def compute_gain(unit: Unit | None, target: Unit | None) -> float:
    """Returns the factor from `unit` to `target`. It is 1 if either has no known physical scale."""
    if unit is None or target is None or Quantity.FULL_SCALE in (unit.quantity, target.quantity):
        return 1.0
    if unit.quantity != target.quantity:
        raise FedslimError(f"its unit is one of {unit.quantity}, but the baseline's is of {target.quantity}.")
    return unit.scale / target.scale


def get_channel_units(signal: Signal) -> list[Unit | None]:
    """Returns the unit of each channel, or None where the file states no known one."""
    return [UNITS.get(normalize_unit(text)) for text in signal.units or [""] * len(signal.channels)]


def scale_signal(signal: Signal, gains: list[float]) -> Signal:
    """Returns `signal` with each channel multiplied by its gain."""
    if set(gains) <= {1}:
        return signal
    factors = np.array(gains, np.float32)[:, None]
    return replace(signal, fetch=lambda start, stop, rows: signal.fetch(start, stop, rows) * factors[rows])


def _split_number(option: str, text: str, example: str) -> tuple[float, str]:
    match = _NUMBER_AND_UNIT.fullmatch(text)
    if not match or not 0 < float(match[1]) < math.inf:
        raise FedslimError(f"{option} is '{text}'; expected a positive number and a unit, as in '{example}'.")
    return float(match[1]), match[2] or ""


@dataclass(frozen=True)
class Calibration:
    """The user's calibration options, for samples whose file gives no unit of vibration."""

    default_unit: Unit | None = None  # of samples with no stated unit
    full_scale: Unit | None = None  # the value of a sample of 1 in an audio file
    sensitivity: tuple[str, Unit] | None = None  # the sensor's output quantity, and the vibration for 1 of it

    @classmethod
    def from_options(
        cls, unit: str | None, full_scale: str | float | None, sensitivity: str | None
    ) -> Calibration:
        """Parses values such as `g`, `16 g` and `100 mV/g`. A bare `full_scale` is in `unit`."""
        calibration = cls(None if unit is None else parse_unit(unit))
        if full_scale is not None:
            value, text = _split_number("--full-scale", str(full_scale), "16 g")
            if not (scale_unit := parse_unit(text) if text else calibration.default_unit):
                raise FedslimError(f"--full-scale is '{full_scale}', with no unit. Write it as in '16 g'.")
            calibration = replace(calibration, full_scale=Unit(scale_unit.quantity, value * scale_unit.scale))
        if sensitivity is not None:
            value, text = _split_number("--sensitivity", str(sensitivity), "100 mV/g")
            output, vibration = (
                UNITS.get(normalize_unit(part.strip(" ()"))) for part in text.partition("/")[::2]
            )
            if not (output and vibration and vibration.quantity in VELOCITY_EXPONENTS):
                raise FedslimError(
                    f"--sensitivity is '{sensitivity}'; expected volts or counts for each unit of vibration, "
                    "as in '100 mV/g'."
                )
            per_output = Unit(vibration.quantity, vibration.scale / (value * output.scale))
            calibration = replace(calibration, sensitivity=(output.quantity, per_output))
        return calibration

    def resolve_unit(self, channel: str, file_unit: str) -> tuple[Unit | None, str]:
        """Returns a channel's unit, and a note if an option or a stated unit can't be used.

        A unit that the file states wins. The options don't apply to a channel named like a microphone.
        """
        key = normalize_unit(file_unit)
        unit = UNITS.get(key)
        # Brackets after a name may also hold something else than a unit, such as the sensor's position.
        if key and not unit and (is_unit(file_unit) or not (self.default_unit or self.full_scale)):
            return None, f"The unit '{file_unit}' of {channel} is unknown, so it gives no velocity."
        if _OTHER_SENSOR.search(normalize_words(channel)):
            return unit, ""
        if not unit or unit.quantity == Quantity.FULL_SCALE:
            unit = self.full_scale or unit or self.default_unit
        if unit and self.sensitivity and unit.quantity == self.sensitivity[0]:
            per_output = self.sensitivity[1]
            return Unit(per_output.quantity, per_output.scale * unit.scale), ""
        if not unit:
            return (
                None,
                f"{channel} states no unit. For --sensitivity, add --unit V." if self.sensitivity else "",
            )
        if unit.quantity == Quantity.FULL_SCALE and (self.default_unit or self.sensitivity):
            return unit, f"{channel} is integer audio, which has no scale. For a velocity, give --full-scale."
        if unit.quantity in (Quantity.VOLTAGE, Quantity.COUNTS):
            return unit, f"{channel} holds {unit.quantity}. For a velocity, give --sensitivity."
        return unit, ""
