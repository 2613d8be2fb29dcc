"""Checkpoints the attributes of a Flower strategy, such as its momentum, without pickling them."""

import inspect
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import Strategy

from strategies.runtime.arrays import Arrays
from tasks.errors import FedslimError

LAYOUT = "layout"  # UTF-8 JSON: nested [kind, content] pairs, in which an array's content is its name
CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def serialize_attributes(strategy: Strategy) -> Arrays:
    """Returns the strategy's arrays and their LAYOUT. An unsupported type raises only when it is restored."""
    arrays: Arrays = {}

    def encode(value: Any) -> list[Any]:
        if isinstance(value, np.ndarray | np.generic | Array) and np.dtype(value.dtype).kind in "fiub":
            name = str(len(arrays))
            arrays[name] = value.numpy() if isinstance(value, Array) else np.asarray(value)
            return ["flower-array" if isinstance(value, Array) else "array", name]
        if value is None or isinstance(value, bool | int | float | str):
            return ["plain", value]
        if type(value) in (dict, ArrayRecord):
            return [type(value).__name__, [[encode(key), encode(item)] for key, item in value.items()]]
        if type(value) in CONTAINERS.values():
            return [type(value).__name__, [encode(item) for item in value]]
        if isinstance(value, Strategy):
            return ["strategy", {key: encode(item) for key, item in vars(value).items() if _is_state(item)}]
        return ["unknown", type(value).__name__]

    layout = json.dumps(encode(strategy))
    return arrays | {LAYOUT: np.frombuffer(layout.encode(), np.uint8)}


def _is_state(value: object) -> bool:
    """Returns False for the types that the constructor is assumed to set to the same value again."""
    return not (isinstance(value, Path | logging.Logger | type) or inspect.isroutine(value))


def restore_attributes(strategy: Strategy, state: Arrays) -> None:
    """Sets the attributes that `serialize_attributes` stored. Raises FedslimError for an unsupported type."""

    def decode(kind: str, content: Any, target: Any = None) -> Any:
        match kind:
            case "plain":
                return content
            case "array":
                return state[content].copy()
            case "flower-array":
                return Array(state[content])
            case "dict" | "ArrayRecord":
                items = {decode(*key): decode(*item) for key, item in content}
                return items if kind == "dict" else ArrayRecord(items)
            case "list" | "tuple" | "set":
                return CONTAINERS[kind](decode(*item) for item in content)
            case "strategy" if target is not None:
                for key, (item_kind, item_content) in content.items():
                    vars(target)[key] = decode(item_kind, item_content, vars(target).get(key))
                return target
        raise FedslimError(
            f"{type(strategy).__name__} can't resume: it holds a {content if kind == 'unknown' else kind}, "
            "and a checkpoint keeps only numbers, text and arrays, in lists and dicts."
        )

    kind, content = json.loads(state[LAYOUT].tobytes())
    decode(kind, content, strategy)
