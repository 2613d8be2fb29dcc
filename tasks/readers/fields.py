"""Parses the sampling rate, the shaft speed and the tachometer's pulse count from header fields."""

import re
from collections.abc import Iterator
from functools import lru_cache

from tasks.readers.cells import parse_number
from tasks.readers.names import normalize_name, normalize_words
from tasks.readers.table import Column, Fields
from tasks.readers.units import RPM_PER_UNIT, parse_time_unit

_RATE = r"(sampl(es?|ing)|scan|acquisition) ?(rate|freq|frequency|per second)|abtastrate|fs|sr|srate|sfreq"
_RATE += r"|f ?samp(le)?|data ?rate|odr"
_STEP = r"dt|delta ?[tx]|time ?step|sampl(e|ing) ?(interval|period)|^(wf |x ?)?(increment|interval)"
_QUANTITY = re.compile(
    r"(\d(?:[\d.,]*\d|[^\w\t,.;](?=\d{3}\b))*(?:e[-+]?\d+)?)[\s(\[]*([^\W\d][\w/]*+(?! ?[:=]))?", re.I
)
_HERTZ = ("hz", "sps", "s/s", "sa/s", "samples/s", "samples/sec")
HERTZ_PER_UNIT = {p + unit: scale for unit in _HERTZ for p, scale in (("", 1), ("k", 1e3), ("m", 1e6))}
_CUSTOMARY_RATES = sorted({base * 2**i * 10**j for base in (1, 3, 25) for i in range(18) for j in range(7)})


def has_ambiguous_separator(text: str) -> bool:
    """Returns whether the one mark in a number such as `51.200` may separate decimals or thousands."""
    return bool(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text))


def _parse_quantities(fields: Fields, pattern: str) -> Iterator[tuple[float, str, str, bool]]:
    """Yields the value, unit, quoted text and `has_ambiguous_separator` of each field named `pattern`."""
    for name, text in fields:
        words, value = normalize_words(name), _QUANTITY.match(text)
        match = re.search(rf"\b(?:{pattern})(?: in)?(?: (?P<unit>\w+(?: s)?))?$", words)
        if match and value and not re.search(r"\b(max|min |rated|tach|gyr)", words):
            unit = normalize_name(match["unit"] or value[2] or "") if "/" not in name else ""
            unit = unit or "".join(re.findall(r"[(\[](.*)[)\]]", normalize_name(name)))
            magnitude = parse_number(value[1], "." if "." in value[1] else ",") or 0.0
            yield magnitude, unit, f"'{name.strip()} = {value[0].strip()}'", has_ambiguous_separator(value[1])


@lru_cache(maxsize=64)
def parse_header_rate(fields: Fields) -> tuple[float | None, bool, tuple[str, ...]]:
    """Returns the rate in Hz or None, whether it derives from an interval, and why fields were rejected."""
    rates, steps, rejections = dict[float, str](), dict[float, str](), list[str]()
    for value, unit, wording, is_ambiguous in _parse_quantities(fields, _RATE):
        default_unit = "bits" if re.search("(?i)data.?rate", wording) else "hz"
        rate = value * HERTZ_PER_UNIT.get(unit or default_unit, 0)
        error = "may have a decimal or a thousands mark" if is_ambiguous and 0 < rate < 400 else ""
        rejections += [f"{wording} {error}"] if (error := error or get_rate_error(rate, bool(unit))) else []
        rates |= {} if error else {round(rate, 6): wording}
    for value, unit, wording, _ in _parse_quantities(fields, _STEP):
        rate = 1 / step if (step := value * parse_time_unit(unit or "s")) else 0
        if error := get_rate_error(rate, bool(unit)):
            rejections += [f"{wording} {error}"] if value else []
        else:  # A step of 0.000977 s is 1,024 Hz, written with too few digits.
            figures = int(f"{value:.6e}".split("e")[0].replace(".", "").rstrip("0"))
            steps[round_rate(rate, min(0.5 / figures, 2e-3))] = wording
    if len(candidates := rates or steps) > 1:
        return None, False, (f"{' and '.join(candidates.values())} disagree",)
    return next(iter(candidates), None), not rates, tuple(rejections)


def get_rate_error(rate: float, has_unit: bool) -> str:
    """Returns why `rate` in Hz is rejected, or "". Without a unit, no other unit may be plausible."""
    if 9.99 <= rate <= 1e7 if has_unit else 99.9 <= rate <= 4e5:
        return ""
    return f"gives {rate:g} Hz, which is implausible" if has_unit and rate else "has no known unit"


def round_rate(rate: float, relative_error: float) -> float:
    """Returns a customary or integral rate within `relative_error` of `rate`, or else `rate` to 9 digits."""
    customary = min(_CUSTOMARY_RATES, key=lambda candidate: abs(candidate - rate))
    if abs(round(rate) - rate) <= rate * 1e-7:
        return float(round(rate))
    matches = (
        hz for hz in (customary, round(rate, -2), round(rate)) if abs(hz - rate) <= rate * relative_error
    )
    return float(next(matches, f"{rate:.9g}"))


@lru_cache(maxsize=64)
def parse_header_rpm(fields: Fields) -> float | None:
    """Returns the shaft speed in r/min, or None unless `fields` give exactly one."""
    speeds = {
        value * RPM_PER_UNIT.get(unit or ("rpm" if "rpm" in wording.lower() else ""), 0)
        for value, unit, wording, is_ambiguous in _parse_quantities(fields, "rpm|speed|drehzahl")
        if not is_ambiguous
    } - {0}
    return speeds.pop() if len(speeds) == 1 else None


def parse_pulses_per_revolution(column: Column) -> int | None:
    """Returns the count in a name such as `tach_60ppr` or in a field. Otherwise 1, or None for an encoder."""
    unit_pattern = r"[pc]pr|(?:pulses?|counts?|teeth) (?:per )?(?:rev\w*|turn)"
    if match := re.search(rf"(\d+) ?(?:{unit_pattern})\b", normalize_words(f"{column.name} {column.unit}")):
        return int(match[1]) or None
    for name, text in column.fields:
        if re.search(rf"\b(?:{unit_pattern})$", normalize_words(name)) and (match := re.match(r"\d+", text)):
            return int(match[0]) or None
    return None if "encoder" in column.words else 1
