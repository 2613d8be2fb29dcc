"""A machine's shaft speed and bearing fault orders, and the parser of bearing descriptions."""

import math
import re
import unicodedata
from dataclasses import astuple, dataclass

from tasks.errors import FedslimError

MIN_RPM, MAX_RPM = 30, 120_000
# Balls, ball diameter and pitch diameter in mm, and contact angle. Manufacturers differ by 1-2%.
GEOMETRIES = {
    "6004": (9, 6.35, 31.0, 0),
    "6005": (10, 6.35, 36.0, 0),
    "6201": (7, 5.95, 22.0, 0),
    "6202": (8, 5.95, 25.3, 0),
    "6203": (8, 6.747, 28.5, 0),
    "6204": (8, 7.94, 34.0, 0),
    "6205": (9, 7.94, 39.04, 0),
    "6206": (9, 9.525, 46.0, 0),
    "6207": (9, 11.11, 53.5, 0),
    "6208": (9, 12.0, 60.0, 0),
    "6210": (10, 12.7, 70.0, 0),
    "6306": (8, 12.0, 52.0, 0),
    "6307": (8, 13.49, 57.5, 0),
    "6308": (8, 15.08, 65.0, 0),
    "6309": (8, 17.46, 72.5, 0),
    "6310": (8, 19.05, 80.0, 0),
    "ER12K": (8, 7.94, 33.48, 0),
    "ER16K": (9, 7.94, 38.5, 0),
}
BEARING_SYNTAX = (
    "a designation such as 6205, its orders (outer=3.585 inner=5.415 ball=4.714 cage=0.398), or its geometry "
    "(balls=9 ball-diameter=7.94 pitch-diameter=39.04 angle=0)"
)
# Three digits count alone or after a type's prefix, as in 608 or NU210, but not in a suffix such as VA201.
_DESIGNATION = re.compile(
    r"(?<!\d)\d{4,5}(?!\d)|ER\d\dK|(?<![A-Z\d])(?:N[FHJNU]?P?|QJ|UC[A-Z]{0,2}|UK|YA[RT]|S[AB])?\d{3}(?!\d)"
)


@dataclass(frozen=True)
class Bearing:
    """Fault frequencies in orders of the shaft: BPFO, BPFI, twice the BSF, and FTF."""

    outer: float
    inner: float
    ball: float
    cage: float

    @classmethod
    def from_geometry(
        cls, balls: float, ball_diameter: float, pitch_diameter: float, angle: float = 0
    ) -> Bearing:
        """Creates a bearing from its geometry. The diameters share any unit, and `angle` is in degrees."""
        if balls != round(balls) or balls < 3 or not 0 <= angle <= 90:
            raise ValueError(f"balls={balls:g}, angle={angle:g}; expected an integer from 3, and 0 to 90")
        if not 0 < ball_diameter <= (max_diameter := 1.02 * pitch_diameter * math.sin(math.pi / balls)):
            raise ValueError(
                f"ball-diameter={ball_diameter:g}; expected above 0 and up to {max_diameter:.3g}"
            )
        ratio = ball_diameter / pitch_diameter * math.cos(math.radians(angle))
        spin = pitch_diameter / ball_diameter * (1 - ratio**2)
        return cls(balls * (1 - ratio) / 2, balls * (1 + ratio) / 2, spin, (1 - ratio) / 2)

    @classmethod
    def from_orders(
        cls, outer: float, inner: float, ball: float | None = None, cage: float | None = None
    ) -> Bearing:
        """Creates a bearing from its orders. `ball` and `cage` default to those of a zero contact angle."""
        if not 1 < outer <= inner < 5 * outer:
            raise ValueError(f"outer={outer:g}, inner={inner:g}; expected 1 < outer <= inner < 5 * outer")
        ratio = max((inner - outer) / (inner + outer), 0.01)
        return cls(outer, inner, ball or (1 - ratio**2) / ratio, cage or (1 - ratio) / 2)

    def __post_init__(self) -> None:
        if not (all(0 < order < 60 for order in astuple(self)) and self.cage < 1):
            raise ValueError(f"{self}; expected orders of the shaft, not Hz: below 60, and cage below 1")

    def __str__(self) -> str:
        return " ".join(f"{name}={order:.5g}" for name, order in vars(self).items())


@dataclass(frozen=True)
class Machine:
    """The machine of a recording. Recordings with equal `name` and `rpm` share a baseline."""

    name: str = ""
    rpm: float | None = None
    bearing: Bearing | None = None


def parse_bearing(text: str) -> Bearing:
    """Parses a designation, orders or a geometry, as `BEARING_SYNTAX` describes. Raises FedslimError."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    try:
        if "=" not in text:
            return _look_up_designation(text)
        pair = r"([A-Za-z][A-Za-z_ -]*?)\s*=\s*(\d+(?:[.,]\d+)?|\.\d+)"
        pairs = re.findall(pair, text)
        values = {re.sub(r"[- ]", "_", key.lower()): float(value.replace(",", ".")) for key, value in pairs}
        if re.sub(pair, "", text).strip(" ,;\t") or len(values) < len(pairs):
            raise ValueError("each part must be NAME=NUMBER, once")
        return Bearing.from_geometry(**values) if "balls" in values else Bearing.from_orders(**values)
    except TypeError:
        raise FedslimError(
            f"The bearing '{text}' has a missing or unknown key. Give {BEARING_SYNTAX}."
        ) from None
    except ValueError as error:
        raise FedslimError(f"The bearing '{text}' can't be used: {error}. Give {BEARING_SYNTAX}.") from None


def _look_up_designation(text: str) -> Bearing:
    """Ignores the seals, clearance and manufacturer, as in `SKF 6205-2RS/C3`."""
    designations = list(dict.fromkeys(_DESIGNATION.findall(re.sub(r"(?<=ER)[- ]", "", text.upper()))))
    if len(designations) > 1:
        raise ValueError(f"it names {' and '.join(designations)}; expected only the one at the sensor")
    if not designations or designations[0] not in GEOMETRIES:
        raise ValueError(f"its geometry is not built in, as that of {', '.join(GEOMETRIES)} is")
    return Bearing.from_geometry(*GEOMETRIES[designations[0]])


def validate_rpm(rpm: float) -> float:
    """Returns `rpm` as a float, or raises if it is outside [MIN_RPM, MAX_RPM]."""
    if not MIN_RPM <= rpm <= MAX_RPM:
        raise FedslimError(f"`rpm` is {rpm:g}; expected a shaft speed from {MIN_RPM} to {MAX_RPM:,} r/min.")
    return float(rpm)
