"""Duplicates between a lab's sites, which send each other and the server no samples."""

import time

import numpy as np
import pytest
from folder_helpers import LABELS, simulate_recording, write_clean_sites, write_wav

from tasks.data.duplicates.residual_hashes import (
    MAX_HASHES_PER_SITE,
    compute_residual_hashes,
    require_no_shared_hashes,
)
from tasks.data.recording_ids import HASH_LENGTH
from tasks.data.schema_negotiation import negotiate_task_schema
from tasks.data.task import DataSummary, RecordingHashes
from tasks.data.windows import summarise_splits
from tasks.errors import FedslimError
from tasks.manifests.manifest import read_site_directory
from tasks.readers.arrays import convert_to_signal
from tasks.settings import DataSettings
from tasks.sources.selection import open_server_source
from tasks.sources.user_source import UserSource


def negotiate_in_lab(root):
    """Return the task from the serialised summaries of sites that each read only their directory."""
    settings = DataSettings(data=str(root), lab_sites="north,south")
    sources = {"server": open_server_source(settings)}
    for site in ("north", "south"):
        site_settings = settings.replace(data=str(root / site))
        sources[site] = UserSource(site, read_site_directory(root / site, site), site_settings, has_test=True)
    summaries = [summarise_splits(site, source.get_splits(site, None), 0) for site, source in sources.items()]
    received = [DataSummary.model_validate_json(summary.model_dump_json()) for summary in summaries]
    return negotiate_task_schema(received, settings)


def build_summary(site, hashes):
    fields = {"windows": {}, "distinct_windows": {}, "sensors": (), "sample_rate": 1, "window": 1}
    return DataSummary(site=site, fingerprints=hashes, **fields)


def hash_arrays(*arrays):
    return compute_residual_hashes([(convert_to_signal(array), "ok", False) for array in arrays])


@pytest.mark.parametrize(
    ("site", "expected_location"), [("south", "south"), ("test", "test set"), ("server", "calibration set")]
)
def test_handshake_finds_excerpt_with_other_gain(tmp_path, site, expected_location):
    write_clean_sites(tmp_path, ("north", "south", "server", "test"))
    assert negotiate_in_lab(tmp_path).classes == LABELS
    excerpt = simulate_recording("outer-race", "north")[5003:11_000]
    write_wav(tmp_path / site / "outer-race/secret.wav", np.round(0.1 - 2 * excerpt, 5))
    with pytest.raises(
        FedslimError, match=rf"(?=.*{expected_location})(?=.*north \('outer-race'\))"
    ) as error:
        negotiate_in_lab(tmp_path)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("noise_level", [0.1, 1e-3, 1e-5])
def test_compute_residual_hashes_separates_recordings_of_steady_machine(noise_level):
    indices, rng = np.arange(20_000), np.random.default_rng(0)
    ringing = np.exp(-(indices % 256) / 20) * np.sin(indices % 256)
    for periodic in (ringing, np.sin(indices * np.pi / 4), indices // 50 % 2):
        first, second = (hash_arrays(periodic + rng.normal(0, noise_level, len(indices))) for _ in range(2))
        assert set(first.unpack(HASH_LENGTH)).isdisjoint(second.unpack(HASH_LENGTH))


def test_compute_residual_hashes_bounds_upload_of_many_files():
    arrays = list(np.random.default_rng(0).normal(size=(700, 400)))
    north, south = hash_arrays(*arrays), hash_arrays(*arrays[::20])
    assert len(north.model_dump_json()) < 6000
    with pytest.raises(FedslimError, match=r"north.*south"):
        require_no_shared_hashes([build_summary("north", north), build_summary("south", south)])


def test_require_no_shared_hashes_allows_shared_test_data_of_one_class():
    def build_tester(site, label):
        return build_summary(site, RecordingHashes(test={label: "x" * HASH_LENGTH}))

    require_no_shared_hashes([build_tester("north", "ok"), build_tester("south", "Normal")])
    with pytest.raises(FedslimError, match=r"'ok'.*'worn'"):
        require_no_shared_hashes([build_tester("north", "ok"), build_tester("south", "worn")])


def test_require_no_shared_hashes_scales_to_1000_sites():
    rng = np.random.default_rng(0)
    texts = [rng.bytes(MAX_HASHES_PER_SITE * HASH_LENGTH // 2).hex() for _ in range(999)]
    summaries = [
        build_summary(f"site-{index}", RecordingHashes(training={"ok": text}))
        for index, text in enumerate([*texts, texts[0]])
    ]
    start_time = time.process_time()
    with pytest.raises(FedslimError, match=r"\A.*site-0 .*site-999 .*\n.*\Z"):
        require_no_shared_hashes(summaries)
    assert time.process_time() - start_time < 3
