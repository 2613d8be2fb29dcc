"""Training on a user's files: options classes, sensors and rates are chosen."""

import numpy as np
import pytest
import scipy.io
import soundfile
from helpers import get_message_arrays
from scipy.signal import resample_poly

from tasks.data.recording_ids import unpack_recording_ids
from tasks.data.rig import SAMPLE_RATE, SimulatedRecording
from tasks.errors import FedslimError
from tasks.settings import DataSettings
from tasks.sources.selection import open_source

SETTINGS = {"sample_rate": SAMPLE_RATE, "window": 1024, "rounds": 1}


def write_recording(root, path, fault=None, channels=("vibration",), length=30_000):
    target = root / "data" / path
    target.parent.mkdir(parents=True, exist_ok=True)
    start = sum(path.encode())
    samples = SimulatedRecording(fault or target.parent.name, 25).read(start, start + length)[: len(channels)]
    match target.suffix:
        case ".wav":
            soundfile.write(target, resample_poly(samples[0], 2, 1) / 20, 2 * SAMPLE_RATE, "FLOAT")
        case ".mat":
            scipy.io.savemat(target, dict(zip(channels, samples, strict=True)))
        case _:
            np.savetxt(target, samples.T, "%.5f", ",", header=",".join(channels), comments="")
    return target


def write_sites(root, sites=("a", "b", "server"), **options):
    for site in sites:
        for fault in ("healthy", "outer-race"):
            write_recording(root, f"{site}/{fault}/{site}.csv", **options)
    return str(root / "data")


def test_run_unifies_formats_rates_and_spellings(run, tmp_path):
    data = write_sites(tmp_path, ("a", "server"))
    write_recording(tmp_path, "b/Healthy/1.wav", "healthy")
    write_recording(tmp_path, "b/outer-race/1.mat", channels=("z12",))
    write_recording(tmp_path, "b/inner-race/1.mat", channels=("z13",))
    result = run(data=data, **SETTINGS)
    assert result["classes"] == ["healthy", "inner-race", "outer-race"] and result["rare_classes"] == [
        "inner-race"
    ]
    assert (result["sensors"], result["sample_rate"]) == (["vibration"], SAMPLE_RATE)
    assert result["accuracy"] > 0.9 and result["rare_recall"] > 0.8


def test_run_without_calibration_set_uploads_no_window(run, wire, tmp_path):
    data = write_sites(tmp_path, ("a", "b", "test"))
    result = run(data=data, **SETTINGS)
    sent = [array for _, _, reply in wire.log for array in get_message_arrays(reply).values()]
    assert sent and all(SETTINGS["window"] not in array.shape for array in sent)
    assert result["tested_at"] == "server" and result["accuracy"] > 0.9


def test_run_refuses_recording_in_training_and_test(run, tmp_path):
    data = write_sites(tmp_path)
    write_recording(tmp_path, "test/healthy/copy.csv").write_bytes(
        (tmp_path / "data/a/healthy/a.csv").read_bytes()
    )
    with pytest.raises(FedslimError, match=r"a\.csv and .*copy\.csv: .*site 'a'"):
        run(data=data, **SETTINGS)


def test_run_refuses_site_with_unmatched_channels(run, tmp_path):
    data = write_sites(tmp_path, ("a", "server"))
    write_sites(tmp_path, ("b",), channels=("current",))
    with pytest.raises(FedslimError, match=r"b \(current\).*\(vibration\)"):
        run(data=data, **SETTINGS)


def test_run_refuses_channel_that_reveals_label(run, tmp_path):
    data = write_sites(tmp_path)
    write_recording(tmp_path, "a/outer-race/a.csv", channels=("vibration", "sound"))
    with pytest.raises(FedslimError, match=r"'outer-race'.*'sound'"):
        run(data=data, **SETTINGS)


def test_run_requires_rate_and_notes_short_file(run, tmp_path):
    data = write_sites(tmp_path)
    with pytest.raises(FedslimError, match="--set sample-rate=HZ"):
        run(data=data)
    write_recording(tmp_path, "a/healthy/short.csv", length=500)
    assert any("healthy/short.csv" in note for note in run(data=data, **SETTINGS)["notes"])


def test_run_repartitions_user_recordings(run, tmp_path):
    result = run(data=write_sites(tmp_path), clients=5, **SETTINGS)
    assert len(result["sites"]) == 5 and result["accuracy"] > 0.9


def test_summary_keeps_stored_digest_and_recording_ids(tmp_path):
    """Stored runs are compared by these values, so a renamed field or another hash must not change them."""
    for factor, label in ((37, "ok"), (41, "worn")):
        (tmp_path / "a" / label).mkdir(parents=True)
        samples = np.arange(9000) ** 2 * factor % 1009
        (tmp_path / "a" / label / "1.csv").write_bytes("\n".join(map(str, samples)).encode())
    (tmp_path / "machine.toml").write_text("rpm = 1500\nbearing = 'outer=3.5 inner=5.5 ball=4.5 cage=0.4'")
    splits = open_source(DataSettings(data=str(tmp_path), sample_rate=8000)).get_splits("a", None)
    recording_ids = [(item.label, item.content_hash) for item in unpack_recording_ids(splits.recording_ids)]
    assert (splits.digest, recording_ids) == (
        "492027662c1b7fc4a1574cea",
        [("ok", "Mo9Z+jQ+iyx"), ("worn", "Ol0WSUkrg3J")],
    )
