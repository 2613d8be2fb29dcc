"""Locating, downloading and reading the files of a data set."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import scipy.io
from scenario_helpers import load_scenario_splits

from tasks.data.rig import SAMPLE_RATE, SimulatedRecording
from tasks.datasets import Dataset, Row, load_dataset
from tasks.errors import FedslimError

FAULTS = ["healthy", "outer-race", "inner-race", "broken-rotor-bar", "misalignment", "voltage-unbalance"]
BLOCK_LENGTH = 4096


def test_locate_file_verifies_download_by_hash(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSLIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("tasks.datasets.download.MAX_STALLED_ATTEMPTS", 2)
    for name in ("good", "bad"):
        (tmp_path / name).write_text(name)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    dataset = Dataset(name="custom", sample_rate=1, sensors={"x": [0]}, url=url)
    build_row = partial(Row, label="", sha256=hashlib.sha256(b"good").hexdigest())
    try:
        assert dataset.locate_file(build_row(file="good"), None).read_text() == "good"
        for name in ("bad", "absent"):
            with pytest.raises(FedslimError, match=f"{url}{name}"):
                dataset.locate_file(build_row(file=name), None)
    finally:
        server.shutdown()
        server.server_close()
    assert [path.name for path in dataset.cache_directory.iterdir() if path.suffix != ".lock"] == ["good"]


def test_locate_file_names_source_of_manual_download(tmp_path):
    with pytest.raises(FedslimError, match=r"N600\.mat.*https://doi"):
        load_dataset("hust-bearing").locate_file(Row(label="", file="N600.mat"), str(tmp_path))


@pytest.fixture(scope="module")
def motor_directory(tmp_path_factory):
    """The simulated rig in HUSTmotor's layout: a header block, and time that restarts."""
    directory, length = tmp_path_factory.mktemp("motor"), 3 * BLOCK_LENGTH
    header = "Title\trig\nLegend\tX\tY\tZ\tSound\nTime (seconds) and Data Channels"
    for index, row in enumerate(load_dataset("hust-motor").recordings):
        vibration, sound = SimulatedRecording(FAULTS[index % 6], int(row.condition[:-2])).read(0, length)
        times = np.arange(length) % BLOCK_LENGTH / SAMPLE_RATE
        table = np.column_stack([times, vibration, -sound, -vibration, sound])
        np.savetxt(directory / row.file, table, "%.8f", "\t", header=header, comments="")
    return directory


@pytest.mark.parametrize("name", ["fragmented", "cross-speed", "missing-sensor"])
def test_hust_motor_scenarios_run_on_its_layout(run, motor_directory, name):
    overrides = {"scenario": f"hust-motor-{name}", "data_dir": str(motor_directory), "window": 256}
    for splits in load_scenario_splits(**overrides)[1].values():
        intervals = [
            interval for clip in (*splits.training, *splits.test) for interval in clip.span.intervals
        ]
        assert all(start // BLOCK_LENGTH == (stop - 1) // BLOCK_LENGTH for start, stop in intervals)
    result = run(**overrides, rounds=1)
    assert result["sensors"] == ["X", "Sound"] and result["accuracy"] > 0.3


def test_hust_bearing_ignores_speed_variables(tmp_path):
    samples = np.random.default_rng(0).standard_normal((512_000, 1)).astype(np.float32)
    variables = {"data": samples, "fs": 24.9, "ru": samples[:9000], "rpm": samples[:500]}
    for row in load_dataset("hust-bearing").recordings:
        scipy.io.savemat(tmp_path / row.file, variables)
    source, splits = load_scenario_splits(scenario="hust-bearing", data_dir=str(tmp_path))
    assert source.task.sample_rate == 51_200 and len(source.list_sites()) == 10
    assert sum(splits[site].training[0].window_count for site in source.list_sites()) == 400
    assert splits["server"].test[0].span.intervals == ((460_800, 512_000),)
