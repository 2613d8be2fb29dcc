"""A fault that one machine has had is named on others, and what can't be named is `unknown`."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import soundfile
from diagnosis_helpers import SITE_FAULTS, simulate_recording, train_on_sites, write_sites
from typer.testing import CliRunner

import fedslim
from fedslim.cli.main import app
from fedslim_app.results.summary import format_transfer_warnings
from tasks.data.rig import DESIGNS, SAMPLE_RATE, MachineDesign
from tasks.diagnosis.decision import Reason
from tasks.diagnosis.reasons import CLOSED_SET_NOTE
from tasks.inference.runtime import open_session
from tasks.kinematics.machine import parse_bearing

NEW_DESIGN = MachineDesign(27, parse_bearing("6206"), 44, 0.8)  # not in the training data
SECONDS = np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE
NOISE = np.random.default_rng(0).normal(size=len(SECONDS))
NOT_MACHINES = {
    "noise": NOISE,
    "pink noise": np.fft.irfft(np.fft.rfft(NOISE) / np.arange(1, len(NOISE) // 2 + 2) ** 0.5),
    "tone": np.sin(2 * np.pi * 1000 * SECONDS) + 0.01 * NOISE,
    "hum": np.sin(2 * np.pi * 50 * SECONDS) + 0.3 * np.sin(2 * np.pi * 150 * SECONDS) + 0.01 * NOISE,
    "sweep": np.sin(2 * np.pi * (100 + 500 * SECONDS) * SECONDS),
}


def build_options(design):
    baseline = [simulate_recording("healthy", design, index) for index in (5, 6)]
    machine = {"rpm": 60 * design.shaft_hz, "bearing": str(design.bearing)}
    return {"sample_rate": SAMPLE_RATE, "baseline": baseline, **machine}


def get_reason(answer):
    return answer.finding.decision.reason[0]


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    return train_on_sites(write_sites(tmp_path_factory.mktemp("sites") / "data"))


@pytest.fixture(scope="module")
def model(trained_run):
    return trained_run.model


def test_first_stage_takes_one_exchange(trained_run):
    result = trained_run.result
    assert (len(trained_run.history), result["uploads"], result["teacher"]) == (1, ["statistics"], None)
    assert result["accuracy"] == 1 and result["cost"]["onnx_bytes"] < 64_000
    assert (trained_run.folder / "statistics.safetensors").stat().st_size < len(SITE_FAULTS) * 64_000


def test_result_marks_untested_classes(trained_run):
    result = trained_run.result
    assert result["recall_by_site"]["pump"]["inner-race"] == 1
    assert result["recall_by_site"]["fan"]["inner-race"] is None
    assert (result["recall_elsewhere"]["outer-race"], result["recall_elsewhere"]["inner-race"]) == (1, None)
    [line] = format_transfer_warnings(result)
    assert "inner-race, misalignment" in line and "outer-race" not in line


@pytest.mark.parametrize("design", [DESIGNS["conveyor"], NEW_DESIGN], ids=["a site", "a new machine"])
@pytest.mark.parametrize("fault", ["healthy", "outer-race", "inner-race", "misalignment"])
def test_diagnose_names_fault_new_to_machine(model, design, fault):
    assert model.diagnose(simulate_recording(fault, design, 8), **build_options(design)).label == fault


@pytest.mark.parametrize("fault", ["outer-race", "inner-race"])
def test_diagnose_names_race_without_bearing_at_other_rate(model, fault):
    options = build_options(NEW_DESIGN)
    half_rate = {
        "sample_rate": SAMPLE_RATE / 2,
        "baseline": [samples[::2] for samples in options["baseline"]],
    }
    assert (
        model.diagnose(simulate_recording(fault, NEW_DESIGN)[::2], rpm=options["rpm"], **half_rate).label
        == fault
    )


@pytest.mark.parametrize("has_machine", [True, False])
def test_diagnose_unseen_fault_is_unknown(model, has_machine):
    pump = DESIGNS["pump"]
    options = build_options(pump) if has_machine else {"sample_rate": SAMPLE_RATE}
    answer = model.diagnose(simulate_recording("broken-rotor-bar", pump, 8), **options)
    assert (answer.label, answer.confidence) == ("unknown", 0)
    assert get_reason(answer) == Reason.UNKNOWN_CLASS
    assert model.diagnose(simulate_recording("healthy", pump, 8), **options).label == "healthy"


def test_diagnose_weak_symptom_is_not_healthy(model):
    pump = DESIGNS["pump"]
    answers = [
        model.diagnose(simulate_recording("voltage-unbalance", pump, index), **build_options(pump))
        for index in (8, 11)
    ]
    assert [answer.label for answer in answers] == ["unknown"] * 2


def test_diagnose_new_machine_without_baseline_is_unknown(model):
    answer = model.diagnose(
        simulate_recording("healthy", replace(NEW_DESIGN, stiffness=0.35)), sample_rate=SAMPLE_RATE
    )
    assert (answer.label, answer.confidence) == ("unknown", 0) and "baseline" in answer.reason


@pytest.mark.parametrize("name", NOT_MACHINES)
def test_diagnose_noise_and_tones_are_unknown(model, name):
    for options in (
        {"sample_rate": SAMPLE_RATE},
        {"sample_rate": SAMPLE_RATE, "rpm": 1500},
        build_options(NEW_DESIGN),
    ):
        assert model.diagnose(NOT_MACHINES[name], **options).label == "unknown"


@pytest.mark.parametrize(("gain", "reason"), [(10, Reason.LOUD), (0.01, Reason.NOT_RUNNING)])
def test_diagnose_level_far_from_baseline_is_unknown(model, gain, reason):
    answer = model.diagnose(gain * simulate_recording("healthy", NEW_DESIGN), **build_options(NEW_DESIGN))
    assert (answer.label, get_reason(answer)) == ("unknown", reason)


@pytest.mark.parametrize(("design", "has_machine"), [(DESIGNS["pump"], False), (NEW_DESIGN, True)])
def test_diagnose_reports_start_of_late_fault(model, design, has_machine):
    samples = np.r_[
        simulate_recording("healthy", design, 8, seconds=9), simulate_recording("outer-race", design, 8)
    ]
    answer = model.diagnose(
        samples, **(build_options(design) if has_machine else {"sample_rate": SAMPLE_RATE})
    )
    assert answer.label == "outer-race" and answer.starts_at == pytest.approx(9, abs=1)
    assert (answer.windows[0], answer.windows[-1]) == ("healthy", "outer-race")


def test_diagnose_reports_contradicted_rpm(model):
    answer = model.diagnose(
        simulate_recording("outer-race", NEW_DESIGN), sample_rate=SAMPLE_RATE, rpm=1250, bearing="6206"
    )
    assert answer.rpm == pytest.approx(60 * NEW_DESIGN.shaft_hz, rel=0.03) and "1250" in answer.notes[0]


def test_diagnose_names_missing_rpm_or_duration(model):
    with pytest.raises(fedslim.FedslimError, match="--rpm"):
        model.diagnose(simulate_recording("healthy", NEW_DESIGN), sample_rate=SAMPLE_RATE, bearing="6206")
    answer = model.diagnose(
        simulate_recording("outer-race", NEW_DESIGN)[:4096], sample_rate=SAMPLE_RATE, rpm=1620
    )
    assert " 0.3 s" in answer.notes[0]


def test_machine_file_matches_diagnose(model, tmp_path):
    machine_model = model.export(tmp_path / "new.onnx", **build_options(NEW_DESIGN))
    assert machine_model.path.stat().st_size < 64_000
    assert {node.domain for node in onnx.load(machine_model.path).graph.node} == {""}
    session = open_session(machine_model.path)
    recordings = {
        fault: simulate_recording(fault, NEW_DESIGN, 8) for fault in (*model.classes, "voltage-unbalance")
    }
    for fault, samples in (recordings | {"noise": NOISE.astype(np.float32)}).items():
        windows = samples[: 48 * 2048].reshape(48, 1, 2048)
        [label], [reason] = session.run(["label", "reason"], {"samples": windows})
        expected = fault if fault in model.classes else "unknown"
        assert [*model.classes, "unknown"][label] == expected
        assert machine_model.diagnose(samples, sample_rate=SAMPLE_RATE).label == expected
        assert (reason == Reason.NOT_RUNNING) == (fault == "noise")


def test_export_refuses_to_replace_other_file(model):
    before = model.path.read_bytes()
    with pytest.raises(fedslim.FedslimError, match=model.path.name):
        model.export(model.path, **build_options(NEW_DESIGN))
    assert model.path.read_bytes() == before


def test_predict_reads_directories_and_writes_explanations(model, tmp_path):
    for name, fault in (("baseline/a", "healthy"), ("new/<b>", "inner-race"), ("new/ok", "healthy")):
        (path := tmp_path / f"{name}.wav").parent.mkdir(exist_ok=True)
        soundfile.write(path, simulate_recording(fault, NEW_DESIGN, len(name)), SAMPLE_RATE, "FLOAT")
    machine = ["--rpm", "1620", "--bearing", "6206", "--baseline", tmp_path / "baseline"]
    arguments = ["predict", model.path, tmp_path / "new", *machine, "--explain", tmp_path / "pages"]
    result = CliRunner().invoke(app, [*map(str, arguments), "--format", "json"], catch_exceptions=False)
    faulty, healthy = json.loads(result.stdout)
    assert (faulty["label"], healthy["label"]) == ("inner-race", "healthy")
    assert sum(faulty["probabilities"].values()) == pytest.approx(1, abs=1e-3)
    page = (tmp_path / "pages" / faulty["page"]).read_text()
    assert "inner race" in page and page.count("<img") >= 3 and "<b>.wav" not in page


def test_result_warns_of_missing_speeds(tmp_path):
    site_faults = dict.fromkeys(SITE_FAULTS, ("healthy", "outer-race", "inner-race"))
    result = train_on_sites(
        write_sites(tmp_path / "data", has_speeds=False, site_faults=site_faults), export=False
    ).result
    assert result["accuracy"] > 0.95
    assert (
        format_transfer_warnings(result)[0].startswith("Warning")
        and "`rpm`" in format_transfer_warnings(result)[0]
    )


def test_result_names_site_with_swapped_labels(tmp_path):
    site_faults = dict.fromkeys(SITE_FAULTS, ("healthy", "outer-race", "inner-race"))
    labels = {("fan", "outer-race"): "inner-race", ("fan", "inner-race"): "outer-race"}
    notes = train_on_sites(
        write_sites(tmp_path / "data", site_faults=site_faults, labels=labels), export=False
    ).result["notes"]
    [note] = [note for note in notes if "'inner-race'" in note and "'outer-race'" in note]
    assert [site for site in SITE_FAULTS if site in note] == ["fan"]


def test_envelope_rule_names_race_faults(tmp_path):
    run = train_on_sites(write_sites(tmp_path / "data"), strategy="envelope-rule")
    assert [run.result["recall"][name] for name in ("healthy", "outer-race", "inner-race")] == [1, 1, 1]
    answer = run.model.diagnose(simulate_recording("inner-race", NEW_DESIGN), **build_options(NEW_DESIGN))
    assert answer.label == "inner-race" and CLOSED_SET_NOTE in answer.notes[0]


def test_upload_and_export_fit_size_limit_with_three_axes(tmp_path):
    faults = (*SITE_FAULTS["pump"], "misalignment", "voltage-unbalance", "broken-rotor-bar")

    def simulate_axes(fault, design):
        return {axis: simulate_recording(fault, design, index, seconds=1) for index, axis in enumerate("XYZ")}

    data = {
        site: {fault: simulate_axes(fault, design) for fault in faults} for site, design in DESIGNS.items()
    }
    run = fedslim.run(
        data=data, sample_rate=SAMPLE_RATE, engine="inprocess", out=tmp_path / "run", report=False
    )
    machine_model = run.model.export(
        tmp_path / "new.onnx",
        **build_options(NEW_DESIGN) | {"baseline": simulate_axes("healthy", NEW_DESIGN)},
    )
    assert max(run.result["largest_upload_bytes"], machine_model.path.stat().st_size) < 64_000


@pytest.mark.parametrize("extra_samples", [1, 2, 3])
def test_export_accepts_baseline_of_any_length_at_other_rate(model, extra_samples, tmp_path):
    options = build_options(NEW_DESIGN) | {
        "sample_rate": 4 * SAMPLE_RATE,
        "rpm": 4 * 60 * NEW_DESIGN.shaft_hz,
    }
    options["baseline"] = simulate_recording("healthy", NEW_DESIGN, seconds=13)[
        : 12 * SAMPLE_RATE + extra_samples
    ]
    machine_model = model.export(tmp_path / "fast.onnx", **options)
    assert (
        machine_model.diagnose(
            simulate_recording("outer-race", NEW_DESIGN, 3), sample_rate=4 * SAMPLE_RATE
        ).label
        == "outer-race"
    )


def test_diagnose_transfers_fault_from_noisy_site(tmp_path):
    pump, random = DESIGNS["pump"], np.random.default_rng(1)
    shared = ("healthy", "outer-race", "misalignment", "voltage-unbalance")

    def add_noise(samples):
        return samples + samples.std() * random.normal(size=len(samples))

    data = {
        "quiet": {fault: simulate_recording(fault, pump, 0) for fault in shared},
        "noisy": {fault: add_noise(simulate_recording(fault, pump, 1)) for fault in (*shared, "inner-race")},
    }
    run = fedslim.run(
        data=data, sample_rate=SAMPLE_RATE, engine="inprocess", out=tmp_path / "run", report=False
    )
    faults = (*shared, "inner-race", "broken-rotor-bar")
    answers = [
        run.model.diagnose(simulate_recording(fault, pump, 2), sample_rate=SAMPLE_RATE).label
        for fault in faults
    ]
    assert answers == [*faults[:-1], "unknown"]
