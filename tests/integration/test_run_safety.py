"""What a run is trained and tested on, and what it leaves alone."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from folder_helpers import LABELS, ONE_EXCHANGE, SITES, simulate_recording, write_clean_sites, write_wav
from helpers import read_documented_file

import fedslim
from simulations.studies import plan
from tasks.datasets import Dataset, Row, list_dataset_names, load_dataset
from tasks.errors import FedslimError
from tasks.process import process_settings
from tasks.settings import DataSettings, TrainingSettings
from tasks.sources.selection import open_source
from tasks.training.device import prepare_device


@pytest.fixture
def data(tmp_path):
    return write_clean_sites(tmp_path / "data", (*SITES, "west"))


def test_unseen_and_conditions_filter_manifest(run, tmp_path):
    rows = ["path,label,site,condition"]
    for number, condition in enumerate(("slow", "medium", "fast")):
        for label in LABELS:
            path = write_wav(tmp_path / f"{condition}-{label}.wav", simulate_recording(label, number))
            rows.append(f"{path},{label},north,{condition}")
    (manifest := tmp_path / "list.csv").write_text("\n".join(rows))
    splits = open_source(DataSettings(data=str(manifest), unseen="Fast", conditions="slow")).get_splits(
        "north", None
    )
    assert [{clip.condition for clip in clips} for clips in (splits.training, splits.test)] == [
        {"slow"},
        {"fast"},
    ]
    assert run(data=str(manifest), unseen="fast", **ONE_EXCHANGE)["accuracy"] > 0.9
    for key in ("unseen", "conditions"):
        with pytest.raises(FedslimError, match=r"'fats'.*'fast'"):
            run(data=str(manifest), **{key: "fats"})


def swap_labels(data):
    for old, new in (("inner-race", "x"), ("outer-race", "inner-race"), ("x", "outer-race")):
        (data / "south" / old).rename(data / "south" / new)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [(swap_labels, "south"), (lambda data: shutil.rmtree(data / "west"), "west")],
)
def test_resume_rejects_changed_data(run, data, change, pattern):
    directory = run(data=str(data), **ONE_EXCHANGE)["folder"]
    (directory / "result.json").unlink()
    change(data)
    with pytest.raises(FedslimError, match=pattern):
        run(out=str(directory), resume=True, **ONE_EXCHANGE)


def test_compare_reruns_outdated_cells_and_keeps_user_files(data, tmp_path, monkeypatch):
    out = tmp_path / "study"
    cell = out / "relation-kd-seed-0"

    def compare():
        options = {"strategies": ["relation-kd"], "seeds": 1, "controls": False, "export": False}
        fedslim.compare(data=str(data), out=str(out), engine="inprocess", **options)
        return json.loads((cell / "settings.json").read_text())["run"]

    (out / "figures").mkdir(parents=True)
    (out / "figures/seeds.png").write_text("mine")
    first = compare()
    (cell / "remarks.txt").write_text("mine")
    (cell / "result.json").unlink()
    second = compare()
    assert first != second == compare() and (cell / "remarks.txt").exists()
    swap_labels(data)
    third = compare()
    monkeypatch.setattr(plan, "compute_code_digest", lambda *paths: "other")
    assert len({second, third, compare()}) == 3
    user_files = [*out.glob("outdated/*/*/remarks.txt"), out / "figures/seeds.png"]
    assert [path.read_text() for path in user_files] == ["mine", "mine"]


def test_run_stores_traceback_of_custom_client(run, data, tmp_path, monkeypatch):
    source = read_documented_file("smoothed.py").replace(
        "logits = network(batch.samples)", "logits = {}['typo']"
    )
    (tmp_path / "mistyped.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FedslimError, match=r"KeyError: 'typo'.*traceback.txt"):
        run(data=str(data), strategy="mistyped:Smoothed", out=str(tmp_path / "out"))
    assert "logits = {}['typo']" in (tmp_path / "out/traceback.txt").read_text()


def test_prepare_device_disables_tf32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with process_settings():
        assert prepare_device(TrainingSettings()).type == "cuda" and not torch.backends.cudnn.allow_tf32


def test_locate_file_resumes_truncated_download(tmp_path, monkeypatch):
    content, starts = bytes(range(250)) * 40, []

    class TruncatingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            starts.append(start := int(self.headers["Range"].removeprefix("bytes=").rstrip("-")))
            self.send_response(206)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            self.wfile.write(content[start : start + 1500])

    monkeypatch.setenv("FEDSLIM_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        dataset = Dataset(name="own", sample_rate=1, sensors={"x": [0]}, url=address)
        try:
            path = dataset.locate_file(
                Row(label="", file="a", sha256=hashlib.sha256(content).hexdigest()), None
            )
        finally:
            server.shutdown()
    assert path.read_bytes() == content and starts == list(range(0, 10_000, 1500))


def test_load_dataset_has_hash_for_every_download():
    for dataset in map(load_dataset, list_dataset_names()):
        hashed_files = {row.file for row in dataset.all_rows if row.sha256}
        assert not dataset.url or hashed_files == {row.file for row in dataset.all_rows}
