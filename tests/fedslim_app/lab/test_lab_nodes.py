"""A lab's nodes: their paths, caches and logs, and runs in which they are late or offline."""

import json
import os
import shutil
import time

import numpy as np
import pytest
import soundfile
from flwr.app import ConfigRecord, Context, Message, RecordDict
from lab_grid import SITES, open_lab_grid
from lab_helpers import RATE, TONES, read_weights, wait_until, write_recordings
from pydantic import RootModel
from typer.testing import CliRunner

from fedslim.cli.main import app
from fedslim_app.lab.node import STATE_RETENTION_SECONDS, build_lab_node
from fedslim_app.site.window_cache import WindowCache
from simulations.engines.inprocess import RUN_ID, set_server_identity
from strategies.client import SiteClient
from strategies.registry import METHODS
from strategies.runtime.payloads import SUMMARY, Reply, read_content_arrays, to_record
from strategies.runtime.records import decode_model, encode_models
from strategies.runtime.run_info import RunInfo
from tasks.data.task import DataSummary, Task
from tasks.errors import FedslimError
from tasks.manifests.manifest import open_entry
from tasks.process import process_settings
from tasks.sources import site_files

RUN = RunInfo(run="0" * 32, strategy=METHODS["fedavg"].path, settings={"data": "any"})


def build_node(config, run=RUN):
    return build_lab_node(Context(RUN_ID, 1, config, RecordDict(), {}), run, WindowCache())


@pytest.fixture
def lab(tmp_path, monkeypatch):
    with open_lab_grid(tmp_path, monkeypatch) as grid:
        yield grid


def test_lab_without_server_recordings_matches_simulation(lab, run):
    result = lab.train()
    simulated = run(data=str(lab.directory / "data"), strategy="fedavg")
    assert result["tested_at"] == "sites"
    assert result["confusion"] == simulated["confusion"]
    # Only a lab's handshake carries the hashes by which copies are found.
    assert result["upload_bytes"] == pytest.approx(simulated["upload_bytes"], rel=0.02)
    assert read_weights(result["folder"]) == read_weights(simulated["folder"])


def test_packed_arrays_that_are_truncated_name_their_site(lab, monkeypatch):
    deliver, counts = lab._deliver, []

    def deliver_truncated(request):
        reply = deliver(request)
        counts.extend(len(message.content["arrays"]) for message in (request, reply))
        if request.metadata.message_type == "train" and lab.names[request.metadata.dst_node_id] == "south":
            reply.content["arrays"] = to_record({"packed": reply.content["arrays"]["packed"].numpy()[:-9]})
        return reply

    monkeypatch.setattr(lab, "_deliver", deliver_truncated)
    with pytest.raises(FedslimError, match=r"^south "):
        lab.train(retries=0)
    assert set(counts) == {1}


def test_sites_hold_nothing_out_with_server_test_set(lab, run):
    write_recordings(lab.directory / "recordings" / "test", 9)
    write_recordings(lab.directory / "data" / "test", 9)
    result = lab.train()
    assert result["tested_at"] == "server"
    assert read_weights(result["folder"]) == read_weights(
        run(data=str(lab.directory / "data"), strategy="fedavg")["folder"]
    )


def test_build_lab_node_takes_paths_only_from_node_config(lab, tmp_path):
    outside = write_recordings(tmp_path / "outside" / "north", 9, {"secret": 500}).parent
    (outside / "scenario.toml").write_text("reading this would fail")
    paths = dict.fromkeys(("data", "data-dir"), str(outside)) | {"scenario": str(outside / "scenario.toml")}
    run_info = RUN.replace(state_folder=str(outside), settings=paths)
    node = build_node(lab.configs["north"], run_info)
    assert {clip.label for clip in node.load_splits().training} == set(TONES)
    assert node.state_directory == tmp_path / "state" / "north" / RUN.run
    assert "outside" not in node.settings.model_dump_json()
    with pytest.raises(FedslimError, match=r"scenario\.toml.*`data`"):
        build_node(lab.configs["north"], RUN.replace(settings=paths | {"data": None}))


def test_build_lab_node_reads_only_its_manifest_rows(lab, tmp_path):
    manifest = tmp_path / "data" / "manifest.csv"
    manifest.write_text("path,label,site\nnorth/worn/take.wav,worn,North\nmissing.wav,other,south\n")
    node = build_node(lab.configs["north"] | {"data": str(manifest)})
    assert [clip.label for clip in node.load_splits().training] == ["worn"]


def test_window_file_is_invalidated_by_changed_file_or_setting(lab, tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(site_files, "open_entry", lambda *args: opened.append(args) or open_entry(*args))
    task = Task(classes=tuple(TONES), sensors=("signal",), sample_rate=RATE, window=512)

    def load_site_data(seed=0):
        return (
            build_node(
                lab.configs["north"],
                RUN.replace(task=task, settings={"data": "any", "window": 512, "seed": seed}),
            )
            .build_client({})
            .site
        )

    first, again = load_site_data(), load_site_data()
    assert len(opened) == len(TONES)
    assert again.training.samples.equal(first.training.samples)
    assert (again.distinct_windows == first.distinct_windows).all()

    path = tmp_path / "data" / "north" / "worn" / "take.wav"
    before = path.stat()
    path.write_bytes((tmp_path / "data" / "south" / "worn" / "take.wav").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    replaced = load_site_data()
    assert not replaced.training.samples.equal(first.training.samples)
    assert not load_site_data(seed=1).training.samples.equal(replaced.training.samples)


def test_build_lab_node_refuses_raw_window_uploads(lab):
    with pytest.raises(FedslimError, match="north failed: centralized"):
        lab.train(strategy="centralized", retries=0)


def test_build_lab_node_removes_only_expired_state(lab, tmp_path):
    state = tmp_path / "state" / "north"
    for name in (RUN.run, "1" * 32, "2" * 32, "not-a-run"):
        (state / name).mkdir(parents=True)
        if name != "2" * 32:
            os.utime(state / name, (0, time.time() - STATE_RETENTION_SECONDS - 1))
    build_node(lab.configs["north"])
    assert {path.name for path in state.iterdir()} == {RUN.run, "2" * 32, "not-a-run"}


def test_handshake_rejects_name_of_another_site(lab):
    lab.configs["west"]["site"] = "north"
    with pytest.raises(FedslimError, match=r"west.*north"):
        lab.train()


def test_client_app_ignores_message_from_another_node(lab):
    north, south, _ = lab.contexts
    with process_settings():
        set_server_identity()
        request = Message(RecordDict(), north, SUMMARY)
    vars(request.metadata)["_src_node_id"] = south
    assert lab.app(request, lab.contexts[north]).has_error()
    assert f"node {south}" in (lab.directory / "state" / "north" / "site.log").read_text()


def test_lab_sites_selects_subset_of_registered_sites(lab):
    assert set(lab.train(lab_sites="north,west")["sites"]) == {"north", "west"}


def test_handshake_waits_for_required_site(lab):
    lab.activated["west"] = time.time() + 3600
    lab.pool.submit(lambda: (wait_until(lambda: lab.pushed), time.sleep(0.5), lab.activated.update(west=0)))
    assert set(lab.train()["sites"]) == set(SITES)


def test_handshake_without_site_fails_or_warns_by_min_sites(lab):
    lab.activated["west"] = time.time() + 3600
    with pytest.raises(FedslimError, match=r"^west .* 3 .*min-sites"):
        lab.train(retries=0)
    assert any("west" in note for note in lab.train(min_sites=2)["notes"])


@pytest.mark.parametrize("message", [2, 6], ids=["handshake", "round"])
def test_restarted_node_is_retried_before_deadline(lab, run, message):
    lab.restarts_at = message
    result = lab.train(deadline=60)
    assert result["seconds"] < 30
    assert any("south" in note for note in result["notes"])
    assert read_weights(result["folder"]) == read_weights(
        run(data=str(lab.directory / "data"), strategy="fedavg")["folder"]
    )


def test_simulated_node_refuses_lab_settings(run):
    with pytest.raises(FedslimError, match="--lab"):
        run(lab_sites="site-1,site-2,site-3")


def test_from_run_uses_stored_statistics_of_offline_or_failing_site(lab, tmp_path):
    write_recordings(tmp_path / "data" / "west", 7, {"loose": 2300})
    complete, first = lab.train_first_stage("all"), lab.train_first_stage("first", lab_sites="north,south")
    lab.activated["north"] = time.time() + 3600
    shutil.rmtree(tmp_path / "data" / "south")
    grown = lab.train_first_stage("grown", from_run=first["folder"])
    assert sorted(site for site, _, _ in lab.log) == ["south", "west"]
    assert read_weights(grown["folder"]) == read_weights(complete["folder"])
    assert grown["changes"]["away"] == ["north", "south"] and grown["seconds"] < 5
    assert any(note.startswith("south failed") for note in grown["notes"])

    dropped = lab.train_first_stage("dropped", from_run=grown["folder"], drop_sites="west")
    assert "west" not in [site for site, _, _ in lab.log]
    assert read_weights(dropped["folder"]) == read_weights(first["folder"])


def test_from_run_names_offline_new_site(lab):
    first = lab.train_first_stage("first", lab_sites="north,south")
    lab.activated["west"] = time.time() + 3600
    with pytest.raises(FedslimError, match=r"^west "):
        lab.train_first_stage("grown", from_run=first["folder"], retries=0)


@pytest.mark.parametrize(
    "damage",
    [
        {"site": None},
        {"windows": {"healthy": "many"}},
        {"windows": {}},
        {"windows": {"healthy": -4, "worn": 9}},
        {"distinct_windows": {"made-up": 9}},
        {"windows": {"made-up": 9}, "distinct_windows": {"made-up": 9}},
        {"sample_rate": 0},
    ],
    ids=str,
)
def test_late_site_with_malformed_summary_is_excluded(lab, monkeypatch, damage):
    lab.activated["west"], deliver = time.time() + 3600, lab._deliver

    def deliver_with_late_join(message):
        reply = deliver(message)
        if message.metadata.message_type == "train":
            lab.activated["west"] = 0
        elif message.metadata.message_type == SUMMARY and lab.names[message.metadata.dst_node_id] == "west":
            report = reply.content["report"]
            summary = decode_model(report, "summary", DataSummary).model_dump() | damage
            reply.content["report"] = ConfigRecord(encode_models({"summary": RootModel[dict](summary)}))
        return reply

    monkeypatch.setattr(lab, "_deliver", deliver_with_late_join)
    result = lab.train(min_sites=2)
    assert list(result["sites"]) == ["north", "south"]
    assert any("west" in note for note in result["notes"])


def test_site_log_keeps_file_names_from_server(lab, tmp_path):
    worn, log = tmp_path / "data" / "north" / "worn", tmp_path / "state" / "north" / "site.log"
    soundfile.write(worn / "acme-press-7.wav", np.zeros(RATE), RATE)
    noted = lab.train_first_stage("noted", report=True)
    assert any(note.startswith("north") and "site.log" in note for note in noted["notes"])
    (worn / "acme-press-8.wav").write_text("no recording")
    with pytest.raises(FedslimError, match=r"^north failed.*site\.log") as failure:
        lab.train_first_stage("failed")
    assert "acme-press-7" in log.read_text() and "acme-press-8" in log.read_text()
    files = [path for name in ("noted", "failed") for path in (tmp_path / name).rglob("*") if path.is_file()]
    assert "acme" not in str(failure.value) and not [path for path in files if b"acme" in path.read_bytes()]


def test_client_app_withholds_undeclared_uploads(lab, monkeypatch):
    def fit_raw_windows(client, parameters, config):
        return [client.site.training.samples.numpy()], 1, {"array-names": "windows/raw"}

    monkeypatch.setattr(SiteClient, "fit", fit_raw_windows)
    with pytest.raises(FedslimError, match=r"north failed[^;]* windows,"):
        lab.train(retries=0)
    assert all(reply.has_error() for _, sent, reply in lab.log if sent.metadata.message_type == "train")


@pytest.mark.parametrize("strategy", ["local", "local-pruning", "fedproto"])
def test_local_models_reach_no_other_site(lab, strategy):
    lab.train(strategy=strategy)

    def collect_trained_arrays(message):
        return {
            array.tobytes()
            for array in read_content_arrays(message.content).values()
            if len(np.unique(array)) > 9
        }

    uploads = {site: set() for site in SITES}
    initial = next(
        collect_trained_arrays(sent) for _, sent, _ in lab.log if sent.metadata.message_type == "train"
    )
    for site, _, reply in lab.log:
        uploads[site] |= collect_trained_arrays(reply) - initial
    assert all(uploads.values())
    for site, sent, _ in lab.log:
        assert not (collect_trained_arrays(sent) - uploads[site]) & set().union(*uploads.values())


def test_preview_uploads_matches_sent_replies(lab, tmp_path):
    def run_data_check(path, *options):
        arguments = ["data", "check", str(path), "--uploads", "--window", "512", *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    north = tmp_path / "data" / "north"
    soundfile.write(north / "worn" / "acme-press-7.wav", np.zeros(RATE), RATE)
    summary, statistics = json.loads(run_data_check(north, "--format", "json", "--set", "seed=3"))
    lab.train_first_stage(seed=3)
    first, second, _ = (Reply(reply) for site, _, reply in lab.log if site == "north")
    assert summary["fields"] == decode_model(first.metrics, "summary", DataSummary).model_dump(mode="json")
    assert statistics["fields"] == second.metrics
    assert statistics["arrays"] == {name: value.tolist() for name, value in second.arrays.items()}

    bundle = tmp_path / "bundle"
    shutil.copytree(north / "healthy", bundle / "data" / "healthy")
    (bundle / "site.toml").write_text('site = "plant"\nserver = "localhost"\ndata = "data"\n')
    assert "plant would send this statistics reply" in run_data_check(bundle)
    output = run_data_check(north.parent)
    assert all(f"{site} would send" in output for site in SITES) and "acme" not in output
    assert all(name in output for name in second.arrays)
    with pytest.raises(FedslimError, match="mistyped"):
        run_data_check(tmp_path / "mistyped")
