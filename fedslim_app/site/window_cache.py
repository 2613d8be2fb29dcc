"""Caches the sites' windows between messages, in memory and optionally in a file."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from strategies.runtime.storage import read_arrays, write_arrays
from tasks.data.task import Source
from tasks.errors import FedslimError
from tasks.settings import DataSettings
from tasks.training.site_data import SiteData

MAX_CACHED_SAMPLES = 550_000_000  # 2.2 GB of windows; further sites extract theirs for each message
SPLITS = ("training", "validation")


class WindowCache:
    """A thread-safe cache for one ClientApp, which may serve many sites. `source` is its open recordings."""

    def __init__(self, source: Source | None = None) -> None:
        self.source = source
        self._lock = threading.RLock()
        self._items: dict[Hashable, Any] = {}
        self._sample_count = 0

    def get_or_create[Value](self, key: Hashable, create: Callable[[], Value]) -> Value:
        """Returns the value of `key`, and calls `create` for it the first time."""
        with self._lock:
            if key not in self._items:
                self._items[key] = create()
            return self._items[key]

    def load_windows(self, data: SiteData, version: object, path: Path | None = None) -> SiteData:
        """Returns the cached SiteData with the same settings and `version`, or else fills in `data`."""
        data_settings = data.settings.model_dump(include=set(DataSettings.model_fields))
        key = hashlib.sha256(
            repr((data.name, data.task, data_settings, data.reads_symptoms, version)).encode()
        ).hexdigest()
        if key in self._items:
            return self._items[key]
        if path and not _read_windows(path, key, data):
            _write_windows(path, key, data)
        sample_count = data.training.samples.numel() + data.validation.samples.numel()
        with self._lock:
            # Sites are asked in the same order each round, so evicting the oldest would always miss.
            if self._sample_count < MAX_CACHED_SAMPLES:
                self._items[key] = data
                self._sample_count += sample_count
        return data


def _read_windows(path: Path, key: str, data: SiteData) -> bool:
    try:
        arrays, description = read_arrays(path)
    except FedslimError:
        return False
    if description["key"] != key:
        return False
    for split in SPLITS:
        setattr(data, split, data.to_tensors(arrays[f"{split}/samples"], arrays[f"{split}/labels"]))
    data.distinct_windows, data.sensors = arrays["distinct"], description["sensors"]
    return True


def _write_windows(path: Path, key: str, data: SiteData) -> None:
    arrays = {
        f"{split}/{name}": getattr(getattr(data, split), name).cpu().numpy()
        for split in SPLITS
        for name in ("samples", "labels")
    }
    with contextlib.suppress(OSError, FedslimError):  # on a full disk, the site is only slower
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        description = {"key": key, "sensors": data.sensors}
        write_arrays(path, arrays | {"distinct": data.distinct_windows}, description, private=True)
