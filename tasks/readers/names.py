"""Normalises, splits and matches the names of columns and channels."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from tasks.readers.units import is_unit

_BRACKETED = re.compile(r"(.*?)[ _]*[(\[\uff08] ?([^(\[]*?) ?[)\]\uff09]")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z\d])(?=[A-Z])(?!Hz)|(?<=[A-Za-z])(?=\d)")


def normalize_name(name: str) -> str:
    """Returns `name` in NFKC form, case-folded and without whitespace."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def split_words(name: str) -> list[str]:
    """Returns the case-folded alphanumeric words of `name`."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())


@lru_cache(maxsize=1024)
def normalize_words(name: str) -> str:
    """Returns a name's words with spaces between them, also splitting `timeMs` and `shaft1RPM`."""
    return " ".join(split_words(_WORD_BOUNDARY.sub(" ", name)))


def split_brackets(name: str) -> tuple[str, str]:
    """Splits `Accel (X)` into `Accel` and `X`. The second text is empty if the name ends in no brackets."""
    match = _BRACKETED.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def split_unit(name: str) -> tuple[str, str]:
    """Splits `Y (g)` into `Y` and `g`. Brackets that hold no unit, as in `Accel (X)`, stay in the name."""
    stem, bracketed = split_brackets(name := " ".join(name.split()))
    return (stem, bracketed) if bracketed and is_unit(bracketed) else (name, "")


def find_matching_names(name: str, candidates: Sequence[str], *, allow_partial: bool = True) -> list[int]:
    """Returns the indices of the `candidates` that match `name` by the strictest rule that any satisfies.

    The rules are equality, equality without case and spacing, equality without units, a glob pattern and,
    if `allow_partial`, whole words, as `DE` in `a_DE_time`.
    """
    key, bare, phrase = (
        normalize_name(name),
        normalize_name(split_unit(name)[0]),
        f" {' '.join(split_words(name))} ",
    )
    return (
        [i for i, other in enumerate(candidates) if other == name]
        or [i for i, other in enumerate(candidates) if normalize_name(other) == key]
        or [i for i, other in enumerate(candidates) if normalize_name(split_unit(other)[0]) == bare]
        or [i for i, other in enumerate(candidates) if fnmatchcase(normalize_name(other), key)]
        or [
            i
            for i, other in enumerate(candidates)
            if allow_partial and phrase in f" {' '.join(split_words(other))} "
        ]
    )
