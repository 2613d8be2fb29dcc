"""Failures in writing and reading a checkpoint file."""

import errno
import os

import numpy as np
import pytest

from strategies.runtime.storage import read_arrays, write_arrays
from tasks.errors import FedslimError


def test_write_arrays_keeps_previous_file_on_full_disk(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.safetensors"
    write_arrays(path, {"a": np.arange(3.0)}, {"round": 1})

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(FedslimError, match="No space left"):
        write_arrays(path, {"a": np.zeros(3)}, {"round": 2})
    arrays, description = read_arrays(path)
    assert arrays["a"].tolist() == [0, 1, 2] and description["round"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_read_arrays_rejects_newer_format(tmp_path):
    write_arrays(tmp_path / "new", {"a": np.zeros(1)}, {"format_version": 99})
    with pytest.raises(FedslimError, match="newer fedslim"):
        read_arrays(tmp_path / "new")
