"""Files that hold a site's uploads or samples are readable by their owner alone."""

import os
import stat

import numpy as np
import pytest
from lab_helpers import write_recordings

from strategies.runtime.storage import SiteStore
from tasks.files import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")


@pytest.fixture(autouse=True)
def clear_umask():
    previous_umask = os.umask(0)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_write_atomically_creates_private_temporary_file(tmp_path, monkeypatch):
    (stale_path := tmp_path / ".secret.part").write_bytes(b"stale")
    temporary_modes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: temporary_modes.append(os.fstat(descriptor).st_mode))
    with stale_path.open("rb") as open_reader:
        write_atomically(tmp_path / "secret", b"uploads", private=True)
        assert open_reader.read() == b"stale"
    assert [stat.S_IMODE(mode) for mode in temporary_modes] == [get_mode(tmp_path / "secret")] == [0o600]


def test_run_keeps_uploads_private_and_model_shareable(run, tmp_path):
    write_recordings(tmp_path / "data" / "north", 0)
    directory = run(data=str(tmp_path / "data"), rounds=None)["folder"]
    modes = {path.stem: get_mode(path) for path in directory.glob("*.safetensors")}
    assert modes == {"statistics": 0o600, "checkpoint": 0o600, "model": 0o666}


def test_site_store_keeps_state_private(tmp_path):
    SiteStore(tmp_path).save("weights", 1, {"bias": np.zeros(2)})
    assert get_mode(tmp_path / "weights-1.safetensors") == 0o600
