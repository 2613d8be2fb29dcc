"""`fedslim run --from`: sites that join, change and leave, and the stored statistics of the others."""

import html
import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from flwr.app import Array
from helpers import RELEASED_DIRECTORY
from lab_grid import open_lab_grid
from lab_helpers import FEDSLIM, RATE, TONES, read_weights, write_recordings

import fedslim
from fedslim_app.results.change_summary import format_changes
from strategies.relation_kd.statistics.storage import StoredStatistics
from strategies.runtime.payloads import read_content_arrays, repack_content
from strategies.runtime.storage import read_arrays, write_arrays
from tasks.errors import FedslimError

TONES_WITH_LOOSE = TONES | {"loose": 2300}
NEW_TONES = {"healthy": 300, "loose": 2300}


@pytest.fixture
def train(tmp_path):
    indices = itertools.count()

    def train(**settings):
        defaults = {"engine": "inprocess", "export": False, "report": False}
        return fedslim.run(**defaults | {"out": tmp_path / f"trained-{next(indices)}"} | settings)

    return train


@pytest.fixture
def data(tmp_path):
    for seed, site in enumerate(["north", "south"]):
        write_recordings(tmp_path / "data" / site, seed)
    return tmp_path / "data"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    with open_lab_grid(tmp_path, monkeypatch) as grid:
        yield grid


@pytest.fixture
def april(tmp_path):
    """New recordings of the site `north`, without its earlier ones."""
    write_recordings(tmp_path / "april" / "north", 7, NEW_TONES)
    return tmp_path / "april"


def isolate_site(site_directory):
    """Returns a SITE/LABEL directory that holds a copy of this site, and no other."""
    data_directory = site_directory.parent.with_name(f"only-{site_directory.name}")
    shutil.copytree(site_directory, data_directory / site_directory.name)
    return data_directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_same_model(first, second):
    for key in ("classes", "sensors", "rare_classes", "healthy", "sample_rate", "window"):
        assert first.result[key] == second.result[key]
    assert read_weights(first.folder) == read_weights(second.folder)


def list_statistics_senders(wire):
    return [reply.content["report"]["site"] for _, _, reply in wire.log if read_content_arrays(reply.content)]


def copy_recordings(source, destination, name="april.wav", labels="*"):
    for path in source.glob(f"*/{labels}/take.wav"):
        (directory := destination / path.parent.relative_to(source)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / name)


def count_recordings(run, site="north"):
    """Returns how many recordings of each class the site's stored prototypes cover."""
    statistics = StoredStatistics.read(run.folder / "statistics.safetensors").records[site].statistics
    counts = np.bincount(statistics.prototypes.label, statistics.prototypes.recordings)
    return dict(zip(statistics.classes, counts.tolist(), strict=True))


def downgrade_to_format_2(run):
    arrays, description = read_arrays(run.folder / "statistics.safetensors")
    for site in description["sites"]:
        del site["has_unlisted_recordings"], site["summary"]["recording_ids"]
        del site["own_terms"]["recording_ids"]
    write_arrays(run.folder / "statistics.safetensors", arrays, description | {"format_version": 2})
    return run


def test_from_run_adds_class_in_one_exchange_and_drop_sites_reverts_it(train, data, wire):
    first = train(data=data)
    parent_files = read_files(first.folder)
    east = isolate_site(write_recordings(data / "east", 2, TONES_WITH_LOOSE))
    wire.log.clear()
    second = train(from_run=first, data=east, export=True, report=True)
    assert len(wire.log) == second.result["exchanges"] == 1
    assert_same_model(second, train(data=data))
    assert second.model.diagnose(data / "east" / "loose" / "take.wav").label == "loose"
    changes = second.result["changes"]
    assert (changes["added"], changes["away"]) == (["east"], ["north", "south"])
    assert {"site": "east", "class": "loose", "before": None, "after": 1} in changes["recalls"]
    assert second.result["recall_by_site"]["north"] == {"healthy": 1, "loose": None, "worn": 1}
    assert changes["new_classes"] == ["loose"]

    wire.log.clear()
    third = train(from_run=second, drop_sites=["East"])
    assert not wire.log
    assert_same_model(third, first)
    assert third.result["changes"]["lost_classes"] == ["loose"]
    assert third.result["changes"]["dropped"] == ["east"]
    statistics = "statistics.safetensors"
    assert (third.folder / statistics).read_bytes() == (first.folder / statistics).read_bytes()
    assert b"east" not in (third.folder / "checkpoint.safetensors").read_bytes()
    assert read_files(first.folder) == parent_files


def test_from_run_requests_only_changed_site_and_reports_recall_decrease(train, data, wire):
    write_recordings(data / "west", 2)
    first = train(data=data)
    wire.log.clear()
    assert train(from_run=first).result["changes"]["unchanged"] == ["west", "north", "south"]
    assert not list_statistics_senders(wire)

    shutil.rmtree(data / "west")
    write_recordings(data / "west", 2, {"healthy": TONES["worn"], "worn": TONES["healthy"]})
    second = train(from_run=first)
    assert list_statistics_senders(wire) == ["west"]
    assert_same_model(second, train(data=data))
    changes = second.result["changes"]
    assert (changes["changed"], changes["unchanged"]) == (["west"], ["north", "south"])
    assert {"site": None, "class": "worn", "before": 1, "after": 0} in changes["recalls"]


def test_drop_sites_skips_site_until_data_names_it(train, data):
    write_recordings(data / "west", 2)
    first, path = train(data=data), data / "west" / "worn" / "take.wav"
    original_bytes = path.read_bytes()
    path.write_bytes(b"damaged")
    later = train(from_run=train(from_run=first, drop_sites="west"))
    assert list(later.result["sites"]) == ["north", "south"]
    assert later.result["changes"]["kept_out"] == ["west"]
    path.write_bytes(original_bytes)
    assert_same_model(train(from_run=later, data=data), first)


@pytest.mark.parametrize(
    ("old_channels", "new_channels"),
    [(["x"], ["y", "x"]), (["x", "y"], ["y"]), (None, ["acc"])],
    ids=["new-sensor", "fewer-sensors", "renamed-sensor"],
)
def test_from_run_matches_fresh_run_with_other_sensors(train, tmp_path, old_channels, new_channels):
    data = tmp_path / "data"
    for seed, site in enumerate(["north", "south"]):
        write_recordings(data / site, seed, channels=old_channels)
    first = train(data=data)
    second = train(
        from_run=first,
        data=isolate_site(write_recordings(data / "east", 2, TONES_WITH_LOOSE, channels=new_channels)),
    )
    assert_same_model(second, train(data=data))
    assert_same_model(train(from_run=second, drop_sites="east"), first)


def test_from_run_resamples_and_respells_in_one_exchange(train, data, wire):
    first = train(data=data)
    west = isolate_site(
        write_recordings(data / "western", 2, {"Healthy": 300, "WORN": 1100, "loose": 2300}, 6000, 2)
    )
    wire.log.clear()
    second = train(from_run=first, data=west)
    assert len(wire.log) == 1
    assert_same_model(second, train(data=data))


def test_from_run_keeps_parent_sample_rate(train, data, tmp_path):
    first = train(data=data)
    for seed, site in enumerate(["east", "west"], 2):
        write_recordings(tmp_path / "fast" / site, seed, TONES_WITH_LOOSE, rate=16000)
    second = train(from_run=first, data=tmp_path / "fast")
    assert (second.result["sample_rate"], second.result["recall"]["loose"]) == (8000, 1)
    fresh_windowing = second.result["changes"]["fresh_run_would_take"]
    assert fresh_windowing == {"sample_rate": 16000, "window": 2048, "slow_rates": []}
    assert_same_model(train(from_run=second, drop_sites="east,west"), first)


def test_from_run_rejects_recordings_shorter_than_window(train, data):
    first = train(data=data)
    with pytest.raises(FedslimError, match=r"east.*1024.*8000"):
        train(
            from_run=first,
            data=isolate_site(write_recordings(data / "east", 2, TONES_WITH_LOOSE, seconds=0.12)),
        )


def test_from_run_uses_stored_server_record(train, data):
    for seed, site in enumerate(["server", "test"], 5):
        write_recordings(data / site, seed)
    first = train(data=data)
    second = train(from_run=first, data=isolate_site(write_recordings(data / "east", 2, TONES_WITH_LOOSE)))
    assert_same_model(second, train(data=data))
    assert second.result["recall_by_site"]["test"] == {"healthy": 1, "loose": None, "worn": 1}

    write_recordings(data / "test", 7, {"loose": 2300})
    third = train(from_run=second, data=data)
    assert third.result["recall"]["loose"] == 1 and third.result["changes"]["changed"] == ["server"]
    assert_same_model(train(from_run=third, drop_sites="east"), first)


def test_drop_sites_reports_parent_student(train, run):
    first = run(rounds=1, student_steps=2)
    second = train(from_run=first["folder"], drop_sites="site-1", report=True)
    assert first["teacher"] and not second.result["teacher"]
    assert second.result["recall"]["broken-rotor-bar"] == 0
    assert second.result["changes"]["earlier_had_student"]
    assert format_changes(second.result)[-1] in html.unescape((second.folder / "report.html").read_text())
    assert "site-1" not in StoredStatistics.read(second.folder / "statistics.safetensors").records


def test_from_run_rejects_renamed_site(train, data):
    first = train(data=data)
    (data / "south").rename(data / "plant-2")
    with pytest.raises(FedslimError, match=r"plant-2.*south.*drop-sites=south"):
        train(from_run=first)
    assert_same_model(train(from_run=first, drop_sites="south"), train(data=data))


def test_from_run_resumes(train, data, monkeypatch, tmp_path):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    first, east = train(data=data), isolate_site(write_recordings(data / "east", 2, TONES_WITH_LOOSE))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fedslim_app.run.job.evaluate_model", raise_interrupt)
        train(from_run=first, data=east, out=tmp_path / "cut")
    resumed = train(out=tmp_path / "cut", resume=True)
    assert resumed.result["changes"]["added"] == ["east"]
    assert_same_model(resumed, train(data=data))


def test_from_run_rejects_invalid_statistics(train, data, wire):
    def negate_variance(site, request, reply):
        reply.content = repack_content(reply.content, packed=False)
        variance = reply.content["arrays"]["statistics/variance"].numpy()
        reply.content["arrays"]["statistics/variance"] = Array(-np.ones_like(variance))

    first, wire.tamper = train(data=data), negate_variance
    with pytest.raises(FedslimError, match=r"east.*statistics"):
        train(from_run=first, data=isolate_site(write_recordings(data / "east", 2)))


def test_from_run_rejects_invalid_settings_before_writing(train, run, data, tmp_path):
    first, out = train(data=data), tmp_path / "out"
    damaged = shutil.copytree(first.folder, tmp_path / "damaged")
    (damaged / "statistics.safetensors").write_bytes(b"")
    settings_by_pattern = {
        "statistics.safetensors.*format-1": {"from_run": RELEASED_DIRECTORY / "format-1"},
        "strategy=fedavg": {"from_run": run(data=str(data), strategy="fedavg", rounds=1)["folder"]},
        "data.*result.json": {"from_run": data},
        "damaged/statistics.safetensors": {"from_run": damaged},
        "drop-sites=north.*--from": {"from_run": None, "drop_sites": "north"},
        "'nort'.*'north'": {"drop_sites": "nort"},
        "drop-sites=north,south": {"drop_sites": "north,south"},
        "seed.*0.*1": {"seed": 1},
        "strategy=relation-kd.*fedavg": {"strategy": "fedavg"},
        "student=true": {"student": True},
        "data=.*scenario=demo": {"scenario": "demo"},
        "mistyped": {"data": tmp_path / "mistyped"},
        "--out.*inside": {"out": first.folder / "inside"},
    }
    for pattern, settings in settings_by_pattern.items():
        with pytest.raises(FedslimError, match=pattern):
            train(**{"from_run": first, "out": out} | settings)
        assert not out.exists()


def test_from_option_matches_fresh_run_on_ray(train, data, tmp_path):
    write_recordings(data / "test", 5)
    first, out = train(data=data), tmp_path / "grown"
    partial_data = isolate_site(write_recordings(data / "east", 2, TONES_WITH_LOOSE))
    shutil.copytree(data / "south", partial_data / "south")
    options = ["--data", partial_data, "--set", "drop-sites=south", "--set", "report=false", "--out", out]
    output = subprocess.check_output([FEDSLIM, "run", "--from", first.folder, *options], text=True)
    result = fedslim.Run(out).result
    assert (result["changes"]["added"], result["changes"]["dropped"], result["exchanges"]) == (
        ["east"],
        ["south"],
        1,
    )
    assert all(line in output for line in format_changes(result))
    shutil.rmtree(data / "south")
    assert read_weights(out) == read_weights(train(data=data).folder)


def test_first_stage_imports_no_torch(data, tmp_path):
    script = """
import sys, fedslim
first = fedslim.run(data="data", engine="inprocess", out="first")
fedslim.run(from_run=first, drop_sites="south", engine="inprocess", out="second")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("convert", [lambda run: run, downgrade_to_format_2], ids=["format-3", "format-2"])
def test_from_run_adds_new_recordings_once(train, data, april, convert):
    second = train(from_run=convert(train(data=data)), data=april, export=True)
    assert count_recordings(second) == {"healthy": 2, "loose": 1, "worn": 1}
    assert second.result["changes"]["extended"] == ["north"] and second.result["exchanges"] == 1
    for path in (*data.glob("north/*/take.wav"), *april.glob("north/*/take.wav")):
        assert second.model.diagnose(path).label == path.parent.name

    repeated = train(from_run=second, data=april)
    assert (
        read_weights(repeated.folder) == read_weights(second.folder)
        and repeated.result["changes"]["changed"] == []
    )
    copy_recordings(april, data)
    assert_same_model(train(from_run=repeated, data=data), train(data=data))


def test_from_run_recognises_renamed_and_rescaled_recording(train, data, april):
    first = train(data=data)
    expected_weights = read_weights(train(from_run=first, data=april).folder)
    samples, _ = soundfile.read(data / "north/healthy/take.wav")
    soundfile.write(april / "north/healthy/renamed.wav", 0.5 * samples, RATE, "FLOAT")
    second = train(from_run=first, data=april)
    assert count_recordings(second) == {"healthy": 2, "loose": 1, "worn": 1}
    assert read_weights(second.folder) == expected_weights and second.result["exchanges"] == 2


def test_from_format_2_counts_recurring_recording_once(train, data):
    first = downgrade_to_format_2(train(data=data))
    shutil.rmtree(data / "north/worn")
    write_recordings(data / "north", 7, {"loose": 2300})
    assert count_recordings(train(from_run=first)) == {"healthy": 1, "loose": 1, "worn": 1}


def test_from_format_2_accepts_renamed_class(train, data):
    first = downgrade_to_format_2(train(data=data))
    (data / "north/worn").rename(data / "north/loose")
    assert_same_model(train(from_run=first), train(data=data))


def test_replace_sites_discards_retained_recordings(train, data):
    write_recordings(data / "north", 7, {"loose": 2300})
    first = train(data=data)
    shutil.rmtree(data / "north/loose")
    second = train(from_run=first)
    assert_same_model(second, first)
    assert second.result["changes"]["retained"] == ["north"]
    third = train(from_run=second, replace_sites=["North"])
    assert_same_model(third, train(data=data))
    assert third.result["changes"]["lost_classes"] == ["loose"]


def test_from_run_keeps_recordings_at_reused_paths(train, data):
    run = train(data=data)
    for seed, tones in enumerate([{"healthy": 300}, TONES], 7):
        shutil.rmtree(data / "north")
        write_recordings(data / "north", seed, tones)
        run = train(from_run=run)
    assert count_recordings(run) == {"healthy": 3, "worn": 2}


def test_from_run_extends_site_with_other_rate_sensor_and_spelling(train, tmp_path):
    write_recordings(tmp_path / "data/north", 0, channels=["x", "y"])
    write_recordings(tmp_path / "april/north", 7, {"OK": 300, "loose": 2300}, 6000, 2, ["X", "z"])
    second = train(from_run=train(data=tmp_path / "data"), data=tmp_path / "april")
    assert count_recordings(second) == {"healthy": 2, "loose": 1, "worn": 1}
    assert second.result["sensors"] == ["x", "y", "z"]
    assert_same_model(train(from_run=second), second)


def test_from_run_extends_calibration_set(train, data, tmp_path):
    write_recordings(data / "server", 5, {"healthy": 300, "bent": 3100})
    write_recordings(tmp_path / "april/server", 7, NEW_TONES)
    second = train(from_run=train(data=data), data=tmp_path / "april")
    assert count_recordings(second, "server") == {"bent": 1, "healthy": 2, "loose": 1}
    assert_same_model(train(from_run=second), second)
    assert train(from_run=second, replace_sites="server").result["changes"]["lost_classes"] == ["bent"]


def test_from_run_relabels_only_complete_site(train, data):
    first = train(data=data)
    (data / "north/worn").rename(data / "north/loose")
    assert_same_model(train(from_run=first), train(data=data))
    shutil.rmtree(data / "north/healthy")
    with pytest.raises(FedslimError, match=r"'worn'.*'loose'.*replace-sites=north"):
        train(from_run=first)


@pytest.mark.parametrize("is_recipient_complete", [True, False])
def test_from_run_rejects_recording_moved_between_sites(train, data, is_recipient_complete):
    first = train(data=data)
    if not is_recipient_complete:
        (data / "south/worn/take.wav").unlink()
    (data / "north/worn/take.wav").rename(data / "south/worn/moved.wav")
    (data / "north/worn").rmdir()
    with pytest.raises(FedslimError, match="replace-sites=north"):
        train(from_run=first)
    assert_same_model(train(from_run=first, replace_sites="north,south"), train(data=data))


def test_replace_sites_rejects_absent_unknown_and_dropped_sites(train, data, april):
    first = train(data=data)
    for expected_name, settings in [
        ("south", {"replace_sites": "south", "data": april}),
        ("'nort'", {"replace_sites": "nort"}),
        ("drop-sites", {"replace_sites": "north", "drop_sites": "north"}),
        ("--from", {"replace_sites": "north", "from_run": None, "data": data}),
    ]:
        with pytest.raises(FedslimError, match=expected_name):
            train(**{"from_run": first} | settings)


def test_from_run_in_lab_counts_each_recording_once(lab, april, tmp_path):
    data = tmp_path / "data"
    first = lab.train_first_stage("first")
    shutil.rmtree(data / "north/worn")
    copy_recordings(april, data)
    second = lab.train_first_stage("second", from_run=first["folder"])
    assert [site for site, _, _ in lab.log].count("north") == 2
    assert count_recordings(fedslim.Run(second["folder"])) == {"healthy": 2, "loose": 1, "worn": 1}
    third = lab.train_first_stage("third", from_run=second["folder"], replace_sites="north")
    assert read_weights(third["folder"]) == read_weights(lab.train_first_stage("fresh")["folder"])

    shutil.rmtree(data / "north/healthy")
    (data / "north/loose").rename(data / "north/bent")
    with pytest.raises(FedslimError, match="replace-sites=north"):
        lab.train_first_stage("relabelled", from_run=third["folder"])
