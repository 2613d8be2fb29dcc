"""The table of physical units, and their spellings."""

import re
import unicodedata
from enum import StrEnum
from typing import NamedTuple


class Quantity(StrEnum):
    """A physical quantity that a sensor measures or outputs."""

    ACCELERATION = "acceleration"
    VELOCITY = "velocity"
    DISPLACEMENT = "displacement"
    VOLTAGE = "voltage"
    PRESSURE = "pressure"
    CURRENT = "current"
    COUNTS = "counts"
    FULL_SCALE = "full scale"  # integer PCM audio, which is read as values from -1 to 1


class Unit(NamedTuple):
    """`scale` converts a value to mm/s², mm/s, mm, V, Pa or A, depending on `quantity`."""

    quantity: str
    scale: float


STANDARD_GRAVITY = 9806.65  # in mm/s²
_LENGTHS = {"m": 1000, "cm": 10, "mm": 1, "um": 1e-3, "nm": 1e-6, "in": 25.4, "mil": 0.0254, "ft": 304.8}
_PREFIXES = {"": 1, "m": 1e-3, "u": 1e-6}
UNITS = {
    **{f"{p}g": Unit(Quantity.ACCELERATION, STANDARD_GRAVITY * scale) for p, scale in _PREFIXES.items()},
    **{f"{length}/s2": Unit(Quantity.ACCELERATION, scale) for length, scale in _LENGTHS.items()},
    **{f"{length}/s": Unit(Quantity.VELOCITY, scale) for length, scale in _LENGTHS.items()},
    **{length: Unit(Quantity.DISPLACEMENT, scale) for length, scale in _LENGTHS.items()},
    **{f"{prefix}v": Unit(Quantity.VOLTAGE, scale) for prefix, scale in _PREFIXES.items()},
    **{f"{prefix}pa": Unit(Quantity.PRESSURE, scale) for prefix, scale in (_PREFIXES | {"k": 1e3}).items()},
    **{f"{prefix}a": Unit(Quantity.CURRENT, scale) for prefix, scale in (_PREFIXES | {"k": 1e3}).items()},
    "counts": Unit(Quantity.COUNTS, 1),
    "fs": Unit(Quantity.FULL_SCALE, 1),
}
# The power of the angular frequency that converts each kind of vibration to a velocity.
VELOCITY_EXPONENTS: dict[str, int] = {
    Quantity.ACCELERATION: -1,
    Quantity.VELOCITY: 0,
    Quantity.DISPLACEMENT: 1,
}
_TIME_PREFIXES = _PREFIXES | {"milli": 1e-3, "micro": 1e-6, "n": 1e-9, "nano": 1e-9}
_SECOND_NAMES = ("s", "sec", "secs", "second", "seconds")
_SECONDS: dict[str, float] = {
    **{prefix + name: scale for prefix, scale in _TIME_PREFIXES.items() for name in _SECOND_NAMES},
    **dict.fromkeys(("min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
}
RPM_PER_UNIT = dict.fromkeys(("rpm", "r/min", "rev/min", "1/min", "u/min"), 1.0)
RPM_PER_UNIT |= {"hz": 60.0, "rad/s": 9.5492966}
COUNTS_PATTERN = re.compile(r"counts?|cnts?|lsbs?|raw|adc(counts?|codes?)?|codes?|digits?|bits?")
_ALIASES = {
    **dict.fromkeys(("gn", "gs", "g's"), "g"),
    **dict.fromkeys(("volt", "volts"), "v"),
    **dict.fromkeys(("amp", "amps"), "a"),
    **dict.fromkeys(("micron", "microns"), "um"),
    **dict.fromkeys(("-", "eu", "unit", "units"), ""),
    **{"ips": "in/s", "mils": "mil", "gal": "cm/s2"},
}
_SPELLINGS = (
    (r"[\^*·.]", ""),
    (r"(?<=.)(rms|pk|peak)$", ""),
    (r"sec(ond)?", "s"),
    (r"inch(es)?", "in"),
    (r"/s/s$|s-2$", "/s2"),
    (r"s-1$", "/s"),
    (rf"^({COUNTS_PATTERN.pattern})$", "counts"),
)
# Every symbol of the table, and others that are recognised as units but are not converted.
_SYMBOL = "|".join(map(re.escape, [*UNITS, *_ALIASES])) + (
    r"|[mukh]?(g|gn|v|a|n|nm|m|t|w|pa|hz|bar)|mg'?s|ge|mgal|inch(es)?|thou|[mu]in|lbf|kgf|psi|uε|m?dps|gauss"
    r"|(micro|milli|centi)?(met(er|re)s?|volts?|amp(ere)?s?|pascals?|-?g)|count|lsbs?|raw|adc(counts?|codes?)?"
    r"|db(\(?[acvz]\)?|fs|spl)?|deg(rees?)?[cf]?|celsius|kelvin|rad"
)
_UNIT = re.compile(
    rf"(({_SYMBOL})(/({_SYMBOL}))?|\w+/(s|sec|second|min)(\W*2?|/s(ec)?)|([mcu]?m|in|ft)\W?(s\W{{1,2}}[12]|p?s2))"
    r"([-_,.]?(rms|pk|peak|pp|p-p|pk-pk|0-pk?))?|[°%].*"
)


def _fold_characters(text: str) -> str:
    folded = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    return folded.translate(str.maketrans("\u03bc\u2019\u2212", "u'-"))


def normalize_unit(text: str) -> str:
    """Returns `text` as `UNITS` spells it, such as `m/s2` for `M/sec²`, or "" for a placeholder."""
    key = _fold_characters(text)
    for pattern, replacement in _SPELLINGS:
        key = re.sub(pattern, replacement, key)
    return _ALIASES.get(key, key)


def is_unit(text: str) -> bool:
    """Returns whether `text` is the symbol of a unit, as opposed to an axis, a position or a number."""
    key = _fold_characters(text)
    return key in _SECONDS or key in RPM_PER_UNIT or (key != "n/a" and bool(_UNIT.fullmatch(key)))


def parse_time_unit(text: str) -> float:
    """Returns the seconds in the unit `text`, or 0 if it is no unit of time."""
    return _SECONDS.get(_fold_characters(text), 0)
