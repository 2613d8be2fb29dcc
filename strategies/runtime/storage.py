"""Arrays as bytes and on disk: safetensors with a JSON description."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from strategies.runtime.arrays import Arrays
from strategies.runtime.migration import migrate_array_description
from tasks.errors import FedslimError
from tasks.files import FORMAT_VERSION, require_known_format, write_atomically

HEADER_OFFSET = 8  # a safetensors file begins with the byte count of its JSON header


def serialise(arrays: Mapping[str, NDArray[Any]], description: Mapping[str, Any] | None = None) -> bytes:
    """Encodes `arrays`, their order and a JSON-compatible `description` as safetensors."""
    # safetensors sorts the names, and Flower's strategies pair arrays by their order.
    ranks = {name: rank for rank, name in enumerate(sorted(arrays))}
    metadata = {**(description or {}), "order": [ranks[name] for name in arrays]}
    contiguous_arrays = {name: np.asarray(value, order="C") for name, value in arrays.items()}
    return save(contiguous_arrays, {"fedslim": json.dumps(metadata, separators=(",", ":"))})


def deserialise(content: bytes) -> tuple[Arrays, dict[str, Any]]:
    """Returns the arrays and their description. Raises ValueError if `content` is corrupt."""
    try:
        arrays = load(content)
        header_length = int.from_bytes(content[:HEADER_OFFSET], "little")
        header = json.loads(content[HEADER_OFFSET : HEADER_OFFSET + header_length])
        description = migrate_array_description(json.loads(header["__metadata__"]["fedslim"]))
        names = sorted(arrays)
        return {names[rank]: arrays[names[rank]] for rank in description.pop("order")}, description
    except (SafetensorError, LookupError, TypeError) as error:
        raise ValueError(error) from error


def write_arrays(
    path: Path, arrays: Arrays, description: Mapping[str, Any], *, durable: bool = True, private: bool = False
) -> None:
    """Replaces `path` atomically. A file that holds a site's data must be `private`."""
    content = serialise(arrays, {"format_version": FORMAT_VERSION, **description})
    write_atomically(path, content, durable=durable, private=private)


def read_arrays(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """Returns a file's arrays and description. Raises FedslimError if it is corrupt or of a newer format."""
    try:
        arrays, description = deserialise(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FedslimError(f"Cannot read {path}: {error}") from error
    require_known_format(path, description)
    return arrays, description


class SiteStore:
    """Stores a site's state by name and round, in files that only their owner can read."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _find_paths_by_round(self, name: str) -> dict[int, Path]:
        paths = self.directory.glob(f"{name}-*.safetensors")
        return {int(path.stem.rpartition("-")[2]): path for path in paths}

    def save(self, name: str, round_number: int, arrays: Arrays, *, durable: bool = True) -> None:
        """Writes a round's state. Of the earlier rounds only the last stays, which the server may resume."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.directory / f"{name}-{round_number}.safetensors"
        write_arrays(path, arrays, {}, durable=durable, private=True)
        paths = self._find_paths_by_round(name)
        for expired_round in sorted(number for number in paths if number < round_number)[:-1]:
            paths[expired_round].unlink()

    def load(self, name: str, up_to_round: int, *, exactly: bool = False) -> Arrays:
        """Returns the latest state up to a round, or {}. With `exactly`, that round's state must exist."""
        paths = self._find_paths_by_round(name)
        if exactly and up_to_round not in paths:
            raise FedslimError(f"This site has no stored {name!r} of round {up_to_round}.")
        rounds = [number for number in paths if number <= up_to_round]
        return read_arrays(paths[max(rounds)])[0] if rounds else {}
