"""Infers the units of a file's sensors, and finds sensors that the file holds in two units."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tasks.readers.names import (
    normalize_name,
    normalize_words,
    split_brackets,
    split_unit,
    split_words,
)
from tasks.readers.survey import is_integral
from tasks.readers.table import Column
from tasks.readers.units import COUNTS_PATTERN, is_unit, normalize_unit

# Without brackets, only symbols that are no axis or phase count: `_v` may be vertical, and `_a` phase A.
_UNIT_SUFFIX = re.compile(
    r"(?i)(.+?)(?: in | ?/ ?|[ _])"
    r"(m?g|mv|pa|[uµμ]m|mils?|ips|lsb|counts|volts?|(?:[mc]?m|in|ft)(?:[/_]|ps?|_per_)s?(?<=s)[\^_]?[2²]?|ms2)"
)
_DESCRIPTORS = re.compile(
    r"[a-z]|[xyz]+|n?de|ods|[fb][ea]|[io]b|out|ch|ref|ax|rad|tan|lat|hor\w*|vert?\w*|axial\w*|radial\w*"
    r"|tangential|lateral|longitudinal|transverse|left|right|top|bottom|front|rear|back|side|upper|lower|up"
    r"|down|(in|out)(board|put|let)|inner|outer|north|south|east|west|drive|driven|motor|pump|fan|gear\w*"
    r"|bearing|housing|casing|shaft|spindle|base|frame|foot|rotor|stator|turbine|compressor|generator"
    r"|\w+(ed|pass)|envelope|rms|peak|mean|avg|min|max|ac|dc|new|old|main|spare|test|copy"
    r"|healthy|normal|faulty?|good|bad|acc\w*|vib\w*|velocity|sound|mic\w*|current|sensor|signal|data"
)


def clear_direction_letters(columns: Sequence[Column]) -> None:
    """In `DE (H)`, `DE (V)` and `DE (A)`, the letters are horizontal, vertical and axial, not units."""
    names = {column.name for column in columns if column.unit == "H"}
    for name in names:
        if len(group := [column for column in columns if column.name == name]) > 1:
            for column in group:
                column.unit = "" if column.unit in ("H", "V", "A") else column.unit


def infer_units(sensors: Sequence[Column]) -> None:
    """Gives sensors without a unit the one in their name, or else the one that the file states for all."""
    stem_counts = Counter(normalize_name(split_brackets(sensor.name)[0]) for sensor in sensors)
    for sensor in (sensor for sensor in sensors if not sensor.unit):
        stem, bracketed = split_brackets(sensor.name)
        # Text that tells two channels apart is part of their names.
        is_conventional = bracketed.islower() or sensor.name.endswith("]") or "^" in bracketed
        if stem_counts[normalize_name(stem)] == 1 and is_conventional and _is_unit_like(bracketed):
            sensor.unit = bracketed
        elif suffix := _split_suffix(sensor.name)[1]:
            sensor.unit = suffix
        # A file's `Unit` may also be the plant's, as in `Unit: Pump 7`.
        elif sensor.default_unit and (is_unit(sensor.default_unit) or _is_unit_like(sensor.default_unit)):
            sensor.unit = sensor.default_unit


def _is_unit_like(text: str) -> bool:
    is_symbolic = re.fullmatch(r"[^\W\d_]+([/*·][^\W\d_]+)*(\^-?\d|(?<=s)2)?", text)
    return bool(is_symbolic) and not all(_DESCRIPTORS.fullmatch(word) for word in split_words(text))


def _split_suffix(name: str) -> tuple[str, str]:
    """Splits `acc_x_mg` into `acc_x` and `mg`, and `vel_mm_s` into `vel` and `mm/s`."""
    if not (match := _UNIT_SUFFIX.fullmatch(name)):
        return name, ""
    if match[2].lower() == "g" and not re.search(
        r"acc|vib|\ba?[xyz]\b| in g|/", f"{normalize_words(match[1])} {name}"
    ):
        return name, ""  # `sensor_g` follows `sensor_f`.
    unit = re.sub(r"(?i)^([mc]?m|in|ft)(?:_per_|_|p)?s_?(?=[\^2²]|$)", r"\1/s", match[2])
    return (match[1], unit) if is_unit(unit) else (name, "")


def find_duplicates(sensors: Sequence[Column], requested_names: Sequence[str]) -> list[Column]:
    """Returns the columns that repeat another sensor in a less useful unit.

    A unit in `requested_names` is preferred, then a physical unit, then volts, and counts last.
    """
    units = {sensor: _get_effective_unit(sensor) for sensor in sensors}
    if len(set(units.values())) < 2:
        return []
    requests = {
        (normalize_name(name), normalize_unit(unit)) for name, unit in map(split_unit, requested_names)
    }
    stems = {
        sensor: [
            word
            for word in normalize_words(_split_suffix(sensor.name)[0]).split()
            if not COUNTS_PATTERN.fullmatch(word)
        ]
        for sensor in sensors
    }

    def get_rank(sensor: Column) -> tuple[bool, int]:
        is_requested = (normalize_name(sensor.name), units[sensor]) in requests
        return not is_requested, {"counts": 3, "v": 2, "mv": 2, "": 1}.get(units[sensor], 0)

    def is_duplicate(sensor: Column, original: Column) -> bool:
        if units[sensor] == units[original] or sensor.length != original.length:
            return False
        has_counts = "counts" in (units[sensor], units[original])
        has_same_stem = stems[sensor] == stems[original]
        if has_same_stem and not stems[sensor] and not has_counts:
            return False
        min_correlation = 0.999 if not has_same_stem else 0.5 if has_counts else 0.99
        return (has_counts or has_same_stem) and _compute_correlation(sensor, original) > min_correlation

    originals, duplicates = list[Column](), list[Column]()
    for sensor in sorted(sensors, key=get_rank):
        is_copy = any(is_duplicate(sensor, original) for original in originals)
        (duplicates if is_copy else originals).append(sensor)
    return duplicates


def _get_effective_unit(sensor: Column) -> str:
    """Returns the normalised unit. Integers under a name such as `raw_x` are counts."""
    if (
        not sensor.unit
        and any(map(COUNTS_PATTERN.fullmatch, sensor.words.split()))
        and is_integral(sensor.head)
    ):
        return "counts"
    return normalize_unit(sensor.unit)


def _compute_correlation(first: Column, second: Column) -> float:
    """Returns the correlation of the first rows; 1 if both are constant, as a dead sensor's are."""
    samples = np.array([first.read(0, 4096), second.read(0, 4096)], np.float64)
    if not (samples := samples[:, np.isfinite(samples).all(axis=0)]).size:
        return 0.0
    is_constant = np.ptp(samples, axis=1) == 0
    if is_constant.any():
        return float(is_constant.all() and normalize_name(first.name) == normalize_name(second.name))
    return float(np.ravel(np.corrcoef(samples))[1])
