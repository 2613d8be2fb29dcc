"""What an earlier release stored still opens. `released/` holds a small simulated run in each format."""

import csv
import json
import shutil
import stat
from datetime import datetime, timedelta

import numpy as np
import onnxruntime
import pytest
import torch
from cryptography import x509
from helpers import RELEASED_DIRECTORY
from monitor_helpers import LENGTH, PUMP, save_snapshot
from typer.testing import CliRunner

from fedslim import Run, load
from fedslim.cli.main import app
from fedslim_app.lab.bundles import ServerBundle, SiteBundle
from fedslim_app.lab.permissions import restrict_permissions
from fedslim_app.lab.sites import add_site
from fedslim_app.results.summary import format_full_verdict
from strategies.runtime.storage import read_arrays
from tasks.data.rig import SAMPLE_RATE, SimulatedRecording
from tasks.data.task import Task
from tasks.export.model_export import to_onnx
from tasks.models.network import build_network
from tasks.models.spec import ModelSpec
from tasks.models.stored import StoredNetwork

RELEASED_RUNS = sorted(RELEASED_DIRECTORY.glob("format-*"))
for_each_format = pytest.mark.parametrize("released_run", RELEASED_RUNS, ids=lambda path: path.name)


def invoke_cli(*arguments):
    outcome = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout


@for_each_format
def test_resume_reproduces_released_result(released_run, tmp_path):
    directory = shutil.copytree(
        released_run, tmp_path / "run", ignore=shutil.ignore_patterns("result.json", "model.*")
    )
    invoke_cli("run", "--resume", "--engine=inprocess", "--out", directory)
    expected, actual = (json.loads((path / "result.json").read_text()) for path in (released_run, directory))
    assert actual["resumed_from_round"] == expected["rounds"] and actual["classes"] == expected["classes"]
    assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=0.05)  # processors round differently


def test_run_opens_released_result():
    runs = [Run(path) for path in RELEASED_RUNS[:2]]
    assert [run.result["stages"] for run in runs] == [[], ["statistics", "teacher", "student"]]
    assert all(f"{run.result['accuracy']:.1%}" in format_full_verdict(run.result) for run in runs)


def test_resume_format_1_without_shareable_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.diagnosis.statistics.MIN_DISTINCT_WINDOWS", 10**6)
    directory = shutil.copytree(
        RELEASED_RUNS[0], tmp_path / "run", ignore=shutil.ignore_patterns("result.json")
    )
    invoke_cli("run", "--resume", "--engine=inprocess", "--out", directory)
    expected, actual = (
        json.loads((path / "result.json").read_text()) for path in (RELEASED_RUNS[0], directory)
    )
    assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=0.05)
    assert any("`unknown`" in note for note in actual["notes"])


@for_each_format
def test_released_weights_match_released_export(released_run, tmp_path):
    arrays, description = read_arrays(released_run / "model.safetensors")
    task = Task.model_validate(description["task"])
    network = build_network(ModelSpec.model_validate(description["spec"]), torch.device("cpu")).load(arrays)
    signal = SimulatedRecording("outer-race", 25).read(0, 8 * task.window)
    windows = {"samples": signal.reshape(2, 8, -1).transpose(1, 0, 2)}
    expected, actual = (
        onnxruntime.InferenceSession(model).run(None, windows)[0]
        for model in (released_run / "model.onnx", to_onnx(StoredNetwork.from_network(network), task))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    np.savez(path := tmp_path / "new.npz", vibration=signal[0], sound=signal[1], sample_rate=SAMPLE_RATE)
    [diagnosis] = json.loads(invoke_cli("predict", released_run / "model.onnx", path, "--format=json"))
    assert max(diagnosis["probabilities"], key=diagnosis["probabilities"].get) == "outer-race"
    if released_run.name == "format-1":
        assert diagnosis["windows"] == [task.classes[label] for label in expected.argmax(1)]
        assert "`unknown`" in diagnosis["reason"]


@pytest.mark.parametrize("released_run", RELEASED_RUNS[1:], ids=lambda path: path.name)
def test_released_run_supports_from_and_machine_export(released_run, tmp_path):
    options = [
        "--engine=inprocess",
        "--set=report=false",
        "--set=drop-sites=site-3",
        "--out",
        tmp_path / "run",
    ]
    invoke_cli("run", "--from", released_run, *options)
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert result["changes"]["dropped"] == ["site-3"] and result["accuracy"] > 0.7
    invoke_cli("export", released_run / "model.onnx", "--rpm=1500", "--out", tmp_path / "machine.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "machine.onnx")
    assert session.get_modelmeta().custom_metadata_map["rpm"] == "1500.0"


def test_machine_file_of_format_2_diagnoses():
    model = load(RELEASED_RUNS[1] / "machine.onnx")
    for fault in ("healthy", "outer-race"):
        channels = dict(zip(model.channels, SimulatedRecording(fault, 25).read(0, 4 * LENGTH), strict=True))
        assert model.diagnose(channels, sample_rate=SAMPLE_RATE).label == fault


def test_lab_of_format_2_opens_and_adds_site(tmp_path):
    lab = shutil.copytree(RELEASED_RUNS[1] / "lab", tmp_path / "lab")
    server, site = ServerBundle.from_lab(lab), SiteBundle.from_lab(lab, "north")
    (site.path / "data").mkdir(exist_ok=True)  # git stores no empty directory, and no permissions
    restrict_permissions(site)
    assert stat.S_IMODE(site.key.stat().st_mode) == 0o600
    assert (site.read_config().site, site.read_config().server, server.read_config().port) == (
        "north",
        "127.0.0.1:9443",
        9443,
    )
    authority, certificate = (
        x509.load_pem_x509_certificate(path.read_bytes())
        for path in (site.ca_certificate, server.certificate)
    )
    certificate.verify_directly_issued_by(authority)
    add_site(lab, "east")
    assert list(server.read_public_keys()) == ["east", "north", "south"]


def save_released_snapshots(directory, hours, fault):
    """Simulates the snapshots behind the stored history, which has the hours 0 to 11, and later ones."""
    recording = SimulatedRecording(fault, 25, 1 if fault == "healthy" else 4)
    for hour in hours:
        name = f"{datetime(2026, 3, 1) + timedelta(hours=hour):%Y%m%dT%H%M}.wav"
        save_snapshot(directory / name, recording.read(hour * LENGTH, (hour + 1) * LENGTH)[0])


@pytest.mark.parametrize("has_new_model", [False, True])
@pytest.mark.parametrize("has_files", [False, True])
def test_history_of_format_2_keeps_rows_and_alarm(has_files, has_new_model, monitor_model, tmp_path):
    out, source = shutil.copytree(RELEASED_RUNS[1] / "monitor", tmp_path / "out"), tmp_path / "pump"
    stored_rows = list(csv.DictReader((out / "monitor.csv").read_text().splitlines()))
    model = monitor_model if has_new_model else load(RELEASED_RUNS[1])
    options = {**PUMP, "out": out, "baseline_first": 6, "channels": "" if has_new_model else "vibration"}
    source.mkdir()
    if has_files:
        save_released_snapshots(source, range(9), "healthy")
        save_released_snapshots(source, range(9, 12), "outer-race")
    history = model.monitor(source, **options)
    rows = [(verdict.time.isoformat(), verdict.state) for verdict in history.verdicts]
    assert rows == [(row["time"], row["state"]) for row in stored_rows]
    assert history.status == 4 and all(history.envelopes)
    assert len(list(out.glob("monitor-recordings/*"))) == (7 if has_files else 0)
    save_released_snapshots(source, range(12, 20), "outer-race")
    history = model.monitor(source, **options)
    assert history.status == 4 and min(verdict.deviation for verdict in history.verdicts[12:]) > 2.5
    save_released_snapshots(source, range(20, 28), "healthy")
    history = model.monitor(source, **options)
    assert (history.state, len(history.verdicts)) == ("healthy", 28)
