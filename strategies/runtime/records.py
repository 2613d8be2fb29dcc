"""Encodes pydantic models as entries of a ConfigRecord, which holds only scalars and lists of scalars.

A model under the key `spec` becomes `{"spec": "ModelSpec", "spec/window": 512, "spec/widths/#0": [64, 24]}`.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from pydantic import BaseModel

_INDEX_MARK = "#"  # starts the path segment of a list item; `quote` escapes it in a dict's keys
_NONE, _EMPTY_DICT = b"none", b"empty-dict"  # a model's JSON-mode values contain no other bytes


def encode_models(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` with each model replaced by its class name and by an entry per non-default value."""
    models = {key: value for key, value in config.items() if isinstance(value, BaseModel)}
    # A config that is being reused may hold the entries of an earlier model under the same key.
    entries = {path: value for path, value in config.items() if path.partition("/")[0] not in models}
    for key, model in models.items():
        entries[key] = type(model).__name__
        entries.update(_flatten(key, model.model_dump(mode="json", exclude_defaults=True)))
    return entries


def decode_model[Model: BaseModel](config: Mapping[str, Any], key: str, model_class: type[Model]) -> Model:
    """Returns the model that `encode_models` stored under `key`. Raises ValueError if it is not valid."""
    tree: dict[str, Any] = {}
    for path, value in config.items():
        if not path.startswith(f"{key}/"):
            continue
        _, *parents, leaf = path.split("/")
        branch = tree
        for segment in parents:
            branch = branch.setdefault(segment, {})
            if not isinstance(branch, dict):
                raise ValueError(f"Entry {path} lies below a value.")
        branch[leaf] = value
    return model_class.model_validate(_restore(tree))


def _flatten(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flatten(f"{path}/{quote(key, safe=' ')}", item)
    elif isinstance(value, list) and not _is_scalar_list(value):
        for index, item in enumerate(value):
            yield from _flatten(f"{path}/{_INDEX_MARK}{index}", item)
    else:
        yield path, _NONE if value is None else _EMPTY_DICT if value == {} else value


def _is_scalar_list(values: list[Any]) -> bool:
    item_types = set(map(type, values))
    return len(item_types) <= 1 and item_types <= {bool, int, float, str}


def _restore(value: Any) -> Any:
    if not isinstance(value, dict):
        return None if value == _NONE else {} if value == _EMPTY_DICT else value
    if any(segment.startswith(_INDEX_MARK) for segment in value):
        return [_restore(item) for item in value.values()]
    return {unquote(segment): _restore(item) for segment, item in value.items()}
