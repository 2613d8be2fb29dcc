from pathlib import Path

import pytest
from monitor_helpers import save_snapshot, simulate_snapshot

from simulations.studies.plan import SHARED_TRAINING_KEYS, apply_overrides, plan_study
from simulations.studies.study import Study, load_study, parse_sweeps
from strategies.registry import CONTROLS
from tasks.errors import FedslimError


def build_plan(**study):
    return plan_study(Study.model_validate({"seeds": 1, **study}), Path("out").absolute())


def list_labels(plan):
    return [cell.arm.label for cell in plan.cells]


def test_plan_study_shares_training_settings_of_lead_strategy():
    plan = build_plan(strategies=["gossip", "relation-kd-paper"], settings={"batch-size": 8})
    assert list_labels(plan) == ["gossip", "relation-kd-paper", *CONTROLS]
    assert all(
        len({cell.config[key] for cell in plan.cells if key in cell.config}) == 1
        for key in SHARED_TRAINING_KEYS
    )
    paper = plan.cells[1].config
    assert (paper["model"], paper["batch-size"], paper["patience"]) == ("lt-small", 8, 0)
    assert paper["student-model"] == "cnn"  # not a shared key
    assert "model=lt-small" in plan.notes[0]


def test_plan_study_notes_when_only_default_strategy_uses_speeds(tmp_path):
    data = tmp_path / "data"
    for index, fault in enumerate(("healthy", "outer-race") * 2):
        save_snapshot(data / "pump" / fault / f"{index}.wav", simulate_snapshot(index, fault, length=50_000))
    (data / "pump" / "machine.toml").write_text("rpm = 1500")
    notes = [
        build_plan(strategies=["relation-kd", "fedavg"], settings={"data": str(data), **overrides}).notes[0]
        for overrides in ({}, {"model": "symptoms"})
    ]
    assert ["--model symptoms" in note for note in notes] == [True, False]


def test_plan_study_counts_seeds_from_seed_setting():
    plan = build_plan(strategies=["fedavg"], seeds=3, controls=False, settings={"seed": 7})
    assert [cell.run_directory.path.name for cell in plan.cells] == [
        f"fedavg-seed-{seed}" for seed in (7, 8, 9)
    ]
    assert [cell.config["seed"] for cell in plan.cells] == [7, 8, 9]


@pytest.mark.parametrize("calibration", ["none", "unlabelled"])
def test_plan_study_omits_calibration_only_without_labels(calibration):
    plan = build_plan(strategies=["fedavg", "local"], settings={"calibration": calibration})
    assert list_labels(plan) == ["fedavg", "local", "centralized"]
    assert "calibration-only" in plan.notes[1]


def test_plan_study_adds_controls_per_setting_and_not_per_tuning():
    plan = build_plan(strategies=["relation-kd"], sweep={"snr-db": ["-4", 4, 4.0], "temperature": [1, 2]})
    assert [label for label in list_labels(plan) if "snr-db=-4" in label] == [
        f"{method} at snr-db=-4"
        for method in ("relation-kd (temperature=1)", "relation-kd (temperature=2)", *CONTROLS)
    ]
    assert len({cell.run_directory.path for cell in plan.cells}) == len(plan.cells) == 10


def test_plan_study_passes_settings_only_to_strategies_that_read_them():
    plan = build_plan(
        strategies=["relation-kd", "fedprox"],
        controls=False,
        settings={"proximal-mu": 1},
        sweep={"temperature": [1, 2]},
    )
    assert list_labels(plan) == ["relation-kd (temperature=1)", "fedprox", "relation-kd (temperature=2)"]
    assert [cell.config.get("proximal-mu") for cell in plan.cells] == [None, 1, None]


def test_parse_sweeps_splits_on_semicolons_or_commas():
    assert parse_sweeps(["lt_widths=8,8,8,8; 4,4,4,4", "rare-classes=a,b;", "snr-db=0,"]) == {
        "lt-widths": ["8,8,8,8", "4,4,4,4"],
        "rare-classes": ["a,b"],
        "snr-db": ["0", ""],
    }


def test_apply_overrides_replaces_settings_sweep_and_variants_of_file(tmp_path):
    (tmp_path / "custom.toml").write_text('dataset = "rig"\n[[sites]]\ncopies = 2\nwindows = 4\n')
    (tmp_path / "data" / "rig").mkdir(parents=True)
    (tmp_path / "study.toml").write_text(
        """
        strategies = ["relation-kd"]
        seeds = 1
        controls = false
        settings = {rounds = 9, data-dir = "data"}
        sweep = {window = [512, 1024]}
        variants.full = {}
        variants."../plain" = {augment = false, rounds = 7}
        variants.fedavg = {strategy = "fedavg"}
        variants.custom = {scenario = "custom.toml"}
        """
    )
    study = apply_overrides(load_study(tmp_path / "study.toml"), {"rounds": 2, "window": "256"}, [], {})
    plan = plan_study(study, tmp_path / "out")
    full, plain, fedavg, custom = plan.cells
    assert list_labels(plan)[:3] == ["relation-kd (full)", "relation-kd (../plain)", "fedavg"]
    assert {(cell.config["rounds"], cell.config["window"]) for cell in plan.cells} == {(2, 256)}
    assert [cell.config["augment"] for cell in (full, plain, fedavg)] == [True, False, True]
    assert plain.run_directory.path.parent == tmp_path / "out"
    assert custom.arm.setting == {"scenario": str(tmp_path / "custom.toml")}
    assert custom.config["data-dir"] == str(tmp_path / "data")
    assert "augment" in plan.notes[0] and "augment=" not in plan.notes[0]


@pytest.mark.parametrize(
    ("study", "expected_pattern"),
    [
        ({"strategies": []}, "--strategies"),
        ({"strategies": ["fedavg", "fedprax"]}, "'fedprax'.*'fedprox'"),
        ({"strategies": ["fedavg", "no_such_module:Method"]}, "no_such_module:Method"),
        ({"settings": {"temperature": 2}}, "`temperature`"),
        ({"sweep": {"snr": [1]}}, "'snr'.*'snr-db'"),
        ({"sweep": {"window": [512, 3]}}, "window=3"),
        ({"sweep": {"seed": [1, 2]}}, "seed.*--seeds"),
        ({"sweep": {"strategy": ["local"]}}, "--strategies"),
        ({"sweep": {"rare-classes": ["nothing"]}}, "'nothing'"),
        ({"variants": {"a": {"rounds": 0}}}, r"fedavg \(a\): .*rounds"),
        ({"variants": {"a": {"rounds": 1}}, "sweep": {"rounds": [2]}}, "'a'.*rounds"),
        ({"settings": {"scenario": "demo", "data": "plant"}}, "'demo'.*'plant'"),
    ],
)
def test_plan_study_rejects_invalid_study(study, expected_pattern):
    with pytest.raises(FedslimError, match=expected_pattern):
        build_plan(**{"strategies": ["fedavg"], **study})


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [("seed = 3", "seed"), ("seeds = ", "line 1|end of document"), ("sweep.window = []", "window")],
)
def test_load_study_names_invalid_file(tmp_path, text, expected_pattern):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(FedslimError, match=f"(?=.*bad.toml).*{expected_pattern}"):
        load_study(tmp_path / "bad.toml")
