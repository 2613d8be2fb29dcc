"""Turns recordings that a program holds in arrays into files, which sites in any process can read."""

import csv
import hashlib
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tasks.errors import FedslimError
from tasks.files import get_cache_directory
from tasks.readers.arrays import to_named_arrays


@contextmanager
def write_temporary_manifest(data: Mapping[str, Any], owner: str | None) -> Iterator[Path]:
    """Write `{site: {label: recordings}}` to the user's cache, yield its manifest, and remove the files.

    The path depends on the samples and on `owner`, so a run resumes only with the same arrays.
    """
    rows, digest = [], hashlib.sha256((owner or uuid.uuid4().hex).encode())
    for site, classes in data.items():
        if not isinstance(classes, Mapping):
            raise FedslimError(f"data[{site!r}] must be a dict from each label to its recordings.")
        for label, value in classes.items():
            is_list = isinstance(value, list | tuple) and value and not np.isscalar(value[0])
            for arrays in map(to_named_arrays, value if is_list else [value]):
                rows.append((site, label, arrays))
                schema = [(name, array.shape, array.dtype) for name, array in arrays.items()]
                digest.update(repr((site, label, schema)).encode())
                for array in arrays.values():
                    digest.update(np.ascontiguousarray(array).data)
    directory = get_cache_directory() / "arrays" / digest.hexdigest()[:32]
    directory.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with (directory / "arrays.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "label", "site"])
            for number, (site, label, arrays) in enumerate(rows, 1):
                path = directory / f"recording-{number}.npy"
                dtype = [(name, array.dtype) for name, array in arrays.items()]
                np.save(path, arrays[""] if "" in arrays else np.rec.fromarrays(list(arrays.values()), dtype))
                writer.writerow([path.name, str(label), str(site)])
        yield directory / "arrays.csv"
    finally:
        shutil.rmtree(directory, ignore_errors=True)
