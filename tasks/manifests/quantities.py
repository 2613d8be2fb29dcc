"""Parses the sampling rates and shaft speeds that users type into a manifest or a `machine.toml`."""

import math
import re
from collections.abc import Mapping

from tasks.errors import FedslimError
from tasks.kinematics.machine import MIN_RPM, validate_rpm
from tasks.readers.cells import parse_number
from tasks.readers.fields import HERTZ_PER_UNIT, has_ambiguous_separator
from tasks.readers.names import normalize_name
from tasks.readers.units import RPM_PER_UNIT


def parse_sample_rate(text: str) -> float:
    """Return the Hz in `48000`, `48 000`, `25600,0`, `48,000.0` or `25.6 kHz`."""
    digits, scale = _split_quantity(text, HERTZ_PER_UNIT | {"k": 1000})
    if scale == 1 and has_ambiguous_separator(digits):
        hz = _remove_separators(digits)
        raise FedslimError(f"the sample_rate '{text}' is ambiguous. If it means {hz} Hz, write {hz}.")
    if not 0 < (rate := _parse_decimal(digits) * scale) < math.inf:
        raise FedslimError(f"the sample_rate '{text}' is not a positive number of Hz.")
    return round(rate, 9)


def parse_rpm(text: str) -> float:
    """Return the r/min in `1797`, `1797,5`, `1 797 rpm` or `1,797`, and 0 for a stopped machine."""
    digits, _ = _split_quantity(text, {unit: 1 for unit, scale in RPM_PER_UNIT.items() if scale == 1})
    rpm = _parse_decimal(digits)
    if has_ambiguous_separator(digits) and rpm < MIN_RPM:  # no shaft is so slow, so it marks thousands
        rpm = float(_remove_separators(digits))
    if math.isnan(rpm):
        raise FedslimError(f"the rpm '{text}' is not a number of turns a minute.")
    return validate_rpm(rpm) if rpm else 0.0


def _split_quantity(text: str, scale_by_unit: Mapping[str, float]) -> tuple[str, float]:
    """Return the number in `text`, without spaces and apostrophes, and the scale of its unit or else 1."""
    text = re.sub("['\u2019]", "", normalize_name(text))
    unit = max(filter(text.endswith, scale_by_unit), key=len, default="")
    return text.removesuffix(unit), scale_by_unit.get(unit, 1)


def _parse_decimal(digits: str) -> float:
    """Return the value, or NaN. The last point or comma is the decimal mark."""
    value = parse_number(digits, "," if digits.rfind(",") > digits.rfind(".") else ".")
    return math.nan if value is None else value


def _remove_separators(digits: str) -> str:
    return re.sub("[.,]", "", digits)
