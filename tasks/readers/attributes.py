"""A container's metadata for an array: channel names, units, and the packing of its values."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tasks.errors import FedslimError
from tasks.readers.names import normalize_words
from tasks.readers.table import MAX_MATRIX_CHANNELS

_CHANNEL = r"(?:ch(?:an(?:nel)?)?|col(?:umn)?|sig(?:nal)?|sensor|var(?:iable)?|axis|field|row)"
_NAMES_KEY = re.compile(rf"(?:{_CHANNEL}|(.+?) )?? ?(?:names?|labels|headers?|columns|channels|sensors|axes)")
_UNITS_KEY = re.compile(rf"(?:{_CHANNEL}|(.+?) )?? ?units?")
# The CF conventions' attributes for packed and missing data, sections 2.5.1 and 8.1.
_PACKING_KEY = re.compile(r"scale factor|add offset|(fill|missing) value|valid (min|max|range)")


@dataclass(frozen=True)
class Attributes:
    """Lists are keyed by the array that they describe, as in `acc_units`, or by "" for every array."""

    names: Mapping[str, list[str]] = field(default_factory=dict)
    units: Mapping[str, list[str]] = field(default_factory=dict)
    packing: Mapping[str, np.ndarray] = field(default_factory=dict)
    matrix_counts: Mapping[int, int] = field(default_factory=dict)  # by width, where `names` is stated
    is_unit_specific: bool = False  # whether the unit is stated for this array alone
    is_unit_local: bool = False  # whether the unit is stated in the array's own group
    is_packing_local: bool = False

    def select(self, array_key: str) -> Attributes:
        """Returns the attributes of one member of the group."""
        key, attributes = normalize_words(array_key), self
        if key and key in self.names:
            attributes = replace(attributes, names={"": self.names[key]})
        if key and key in self.units:
            attributes = replace(attributes, units={"": self.units[key]}, is_unit_specific=True)
        return attributes

    def get_names(self, array_name: str, width: int) -> list[str]:
        """Returns a name for each column, or "". The array's name is kept if the list fits several."""
        if len(names := self.names.get("", [])) != width or width == 1:
            return [""] * width
        return [f"{array_name}.{name}" for name in names] if self.matrix_counts.get(width, 0) > 1 else names

    def get_units(self, width: int) -> list[str]:
        """Returns a unit for each of `width` columns, or "". A single unit applies to all."""
        units = self.units.get("", [])
        return units if len(units) == width else units * width if len(units) == 1 else [""] * width

    def has_unit_for_each(self, width: int, is_only_array: bool) -> bool:
        """Returns whether each column has an explicit unit, as opposed to a default for all sensors."""
        if width > 1:
            return len(self.units.get("", [])) == width
        return self.is_unit_specific or (is_only_array and self.is_unit_local)

    def build_unpacker(
        self, name: str, width: int, is_only_array: bool
    ) -> Callable[[np.ndarray, int], np.ndarray]:
        """Returns a function of a column's samples and its index, which gives physical values and NaN."""
        packing = self.packing
        for key in ("scale factor", "add offset"):
            values = packing.get(key, np.zeros(1))
            if values.size not in (1, width) or not np.isfinite(values).all():
                raise FedslimError(
                    f"{name!r} has {key} {values.tolist()}; expected 1 or {width} finite numbers."
                )

        def unpack(samples: np.ndarray, index: int) -> np.ndarray:
            # A group's packing is that of its integer arrays; a time vector beside them is not packed.
            if not packing or not (samples.dtype.kind in "iu" or (is_only_array and self.is_packing_local)):
                return samples
            sentinels = [value for key in ("fill value", "missing value") for value in packing.get(key, ())]
            lower, upper = packing.get("valid range", np.array([-np.inf, np.inf]))[[0, -1]]
            lower, upper = packing.get("valid min", [lower])[0], packing.get("valid max", [upper])[0]
            sentinel_array = np.array(sentinels, samples.dtype if samples.dtype.kind == "f" else None)
            is_missing = np.isin(samples, sentinel_array) | (samples < lower) | (samples > upper)
            scale = np.broadcast_to(packing.get("scale factor", 1), width)[index]
            offset = np.broadcast_to(packing.get("add offset", 0), width)[index]
            return np.where(is_missing, np.nan, samples * np.float64(scale) + np.float64(offset))

        return unpack


def read_attributes(node: Mapping[str, Any], inherited: Attributes | None) -> tuple[Attributes, set[str]]:
    """Returns a group's attributes, and the keys of the members that hold them."""
    names, units, packing, keys = dict[str, list[str]](), dict[str, list[str]](), {}, set[str]()
    member_keys = {normalize_words(key) for key in node}
    for key, member in node.items():
        key_words = normalize_words(key)
        is_numeric = not isinstance(member, Mapping) and member.dtype.kind in "iuf"
        if _PACKING_KEY.fullmatch(key_words) and is_numeric and 0 < member.size <= MAX_MATRIX_CHANNELS:
            packing[key_words] = np.ravel(member[...])
            keys.add(key)
        for pattern, lists in ((_UNITS_KEY, units), (_NAMES_KEY, names)):
            if (match := pattern.fullmatch(key_words)) and (texts := _read_texts(member)):
                if not match[1] or match[1] in member_keys:
                    # One text may list every channel, as in `time,x,y`.
                    lists[match[1] or ""] = re.split(r" *[,;\t] *", texts[0]) if len(texts) == 1 else texts
                keys.add(key)
    attributes = replace(inherited or Attributes(), is_unit_local="" in units, is_packing_local=bool(packing))
    if names := {key: texts for key, texts in names.items() if len(texts) > 1}:
        attributes = replace(attributes, names=names, matrix_counts=Counter(_iterate_widths(node)))
    if units:
        attributes = replace(attributes, units={**attributes.units, **units})
    return replace(attributes, packing=packing or attributes.packing), keys


def is_attribute_key(key: str) -> bool:
    """Returns whether `key` names a list of channel names or units, or a packing attribute."""
    return any(pattern.fullmatch(normalize_words(key)) for pattern in (_PACKING_KEY, _NAMES_KEY, _UNITS_KEY))


def decode_value(value: Any) -> str:
    """Returns an attribute's value as text. Bytes are UTF-8."""
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)


def _read_texts(node: Any) -> list[str]:
    """Returns the texts of a string array or of a MATLAB cell array, or [] for anything else."""
    if isinstance(node, Mapping):
        is_empty = [not (member if isinstance(member, Mapping) else member.size) for member in node.values()]
        cells = [
            [""] if empty else _read_texts(cell) for cell, empty in zip(node.values(), is_empty, strict=True)
        ]
        is_list = all(key.isdigit() for key in map(str, node)) and all(len(cell) == 1 for cell in cells)
        return [cell[0] for cell in cells] if is_list else []
    if node.dtype.kind not in "US" or node.size > MAX_MATRIX_CHANNELS:
        return []
    return [decode_value(text).strip() for text in np.ravel(node[...]).tolist()]


def _iterate_widths(node: Any) -> Iterator[int]:
    if isinstance(node, Mapping):
        for member in node.values():
            yield from _iterate_widths(member)
    elif node.size > MAX_MATRIX_CHANNELS:
        yield node.size // max(node.shape)
