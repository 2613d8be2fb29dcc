"""Decides which labels name the same class, and which class is healthy."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from tasks.errors import FedslimError, build_unknown_name_error
from tasks.readers.names import normalize_name, split_words

HEALTHY_KEY = "healthy"
# In order of preference: where labels use several of these, the class takes the first one's spelling.
_HEALTHY_TERMS = (
    *("healthy", "normal", "ok", "good", "okay", "health", "baseline", "nominal", "intact", "undamaged"),
    *("nofault", "nofaults", "faultfree", "faultless", "nonfaulty", "notfaulty"),
    *("nodefect", "nodefects", "defectfree", "nodamage"),
    *("gesund", "gut", "sain", "sano", "saudável", "正常", "健康", "정상", "норма"),
)
_QUALIFIER = "bearings?|motor|machine|condition|state|operation|operating|running|baseline|data"
_HEALTHY_PATTERN = re.compile(f"(?:{_QUALIFIER})?({'|'.join(_HEALTHY_TERMS)})(?:{_QUALIFIER}){{0,2}}")
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[-_]+(?=[^\W_])|(?<=\d)[-_]+(?=[^\W\d_])")


def get_spelling_key(label: str) -> str:
    """Return `label` without its letter case, its word separators and a final full stop."""
    # Between two digits, or before a number, a dash may be a range or a sign.
    return normalize_name(_WORD_SEPARATOR.sub("", label)).rstrip(".") or normalize_name(label)


@lru_cache(maxsize=4096)
def get_class_key(label: str) -> str:
    """Return a key that is equal for all labels of one class."""
    return HEALTHY_KEY if is_healthy_label(label) else get_spelling_key(label)


def is_healthy_label(label: str) -> bool:
    """Return whether `label` is a common name for a healthy machine, such as `normal` or `No fault`."""
    return _HEALTHY_PATTERN.fullmatch(get_spelling_key(label).replace(".", "")) is not None


def find_healthy_class(classes: Iterable[str], setting: str | None) -> str | None:
    """Return the class that `setting` names, or else the one whose name is a synonym of `healthy`."""
    classes = list(classes)
    if setting:
        if (healthy := find_class(setting, classes)) is None:
            raise build_unknown_name_error("class", setting, classes)
        return healthy
    return min(filter(is_healthy_label, classes), key=_rank_healthy_label, default=None)


def _rank_healthy_label(label: str) -> int:
    key = get_spelling_key(label)
    return _HEALTHY_TERMS.index(key) if key in _HEALTHY_TERMS else len(_HEALTHY_TERMS)


def find_class(label: str, classes: Collection[str], healthy: str | None = None) -> str | None:
    """Return the one of `classes` that `label` belongs to, or None.

    The spelling decides first, because a run of format 2 can have both `healthy` and `normal` as classes.
    """
    if label in classes:
        return label
    for get_key in (get_spelling_key, get_class_key):
        key = get_key(label)
        for name in classes:
            if get_key(name) == key:
                return name
    return healthy if is_healthy_label(label) else None


def require_no_reserved_label(labels: Iterable[str], source_name: str) -> None:
    """Refuse a class that could not be told from the model's answer `unknown`."""
    for label in labels:
        if "".join(split_words(label)) == "unknown":
            raise FedslimError(
                f"{source_name} has the label '{label}', but `unknown` is reserved for the answer that no "
                "class fits. Rename the label, or remove its recordings."
            )
