"""Atomic writes, versioned JSON files and content digests."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from tasks.errors import FedslimError

FORMAT_VERSION = 3
LAUNCH_LOCK = ".launch.lock"  # the first file in a run's directory


def get_cache_directory() -> Path:
    """Returns `FEDSLIM_CACHE` if it is set, and otherwise the user's cache directory for fedslim."""
    return Path(os.environ.get("FEDSLIM_CACHE") or user_cache_path("fedslim")).absolute()


def write_atomically(path: Path, content: bytes, *, durable: bool = True, private: bool = False) -> None:
    """Replaces `path` by `content`, or leaves it unchanged if the write fails.

    `durable` calls fsync first. With `private`, the file has mode 0600 from its creation on.
    """
    temporary_path = path.with_name(f".{path.name}.part")
    try:
        temporary_path.unlink(missing_ok=True)  # A stale file would keep its mode and its open readers.
        with open(temporary_path, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        raise FedslimError(f"Cannot write {path}: {error.strerror}.") from error


def find_unused_path(path: Path, is_usable: Callable[[Path], bool] = lambda path: not path.exists()) -> Path:
    """Returns the first of `path`, `STEM-2`, `STEM-3` and so on for which `is_usable` is true."""
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(filter(is_usable, itertools.chain([path], numbered_paths)))


def require_known_format(path: Path, description: Mapping[str, Any]) -> None:
    """Raises if `description`, read from `path`, has a `format_version` above `FORMAT_VERSION`."""
    if (version := description.get("format_version", 0)) > FORMAT_VERSION:
        raise FedslimError(f"{path} has format_version {version}, from a newer fedslim. Upgrade to open it.")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes `content` atomically as JSON. NaN and infinity raise ValueError."""
    write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`. Raises if it is unreadable or of a newer format."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise FedslimError(f"Cannot read {path}: {error}") from error
    require_known_format(path, content)
    return content


def compute_digest(paths: Iterable[Path], *values: object) -> str:
    """Returns 24 hexadecimal digits that depend on the files' content and `repr(values)`, not on paths."""
    digest = hashlib.sha256(repr(values).encode())
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]
