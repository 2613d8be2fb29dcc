"""A setting counts because it is set, whatever its value. Results name the stages that ran."""

import csv
from pathlib import Path

import pytest
from folder_helpers import write_clean_sites

import fedslim
from fedslim_app.results.stages import format_method_name
from fedslim_app.results.summary import format_verdict
from fedslim_app.run.launch import resolve_run_settings
from fedslim_app.settings import RunSettings
from simulations.studies.plan import apply_overrides, plan_study
from simulations.studies.study import Study, list_study_names, load_study
from strategies.runtime.migration import FORMAT_2_STUDENT_DEFAULTS
from tasks.errors import FedslimError

STATISTICS_ONLY = "relation-kd (statistics only)"
NO_OUTPUTS = {"engine": "inprocess", "export": False, "report": False, "window": 512}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Recordings with a calibration set, so that a student is feasible."""
    return str(write_clean_sites(tmp_path_factory.mktemp("data"), sites=("north", "south", "server")))


def list_cell_configs(**study):
    study = Study.model_validate({"seeds": 1, "controls": False, **study})
    return [cell.config for cell in plan_study(study, Path("out").absolute()).cells]


@pytest.mark.parametrize("key", [key for key, value in FORMAT_2_STUDENT_DEFAULTS.items() if value != ""])
def test_resolve_enables_student_for_key_set_to_default(key):
    default_config = RunSettings.resolve({"data": "recordings"}).run_config()
    config = RunSettings.resolve({"data": "recordings", key: default_config[key]}).run_config()
    assert (default_config["student"], config["student"], config["student-keys"]) == (False, "", key)
    for original in (default_config, config):  # the ServerApp resolves the launcher's config again
        assert RunSettings.resolve(original).run_config() == original


def test_run_trains_student_for_explicit_default_and_on_resume(data, tmp_path):
    run = fedslim.run(data=data, temperature=3, out=tmp_path, **NO_OUTPUTS)
    assert run.result["stages"] == ["statistics", "teacher", "student"] and run.result["teacher"]
    assert format_method_name(run.result) == "relation-kd"
    assert resolve_run_settings({"resume": True, "out": tmp_path}).method.student is None


def test_run_without_student_reports_stage_and_unused_key(data, tmp_path):
    first = fedslim.run(data=data, out=tmp_path / "a", **NO_OUTPUTS | {"report": True})
    assert first.result["strategy"] == "relation-kd" and first.result["stages"] == ["statistics"]
    assert STATISTICS_ONLY in (first.folder / "report.html").read_text()
    assert "statistics only" in format_verdict(first.result)
    assert "temperature" not in str(first.result["notes"])
    child = fedslim.run(from_run=first, temperature=3, out=tmp_path / "b", **NO_OUTPUTS)
    (first.folder / "result.json").unlink()
    resumed = fedslim.run(resume=True, temperature=3, out=first.folder, **NO_OUTPUTS)
    for run in (child, resumed):
        assert run.result["stages"] == ["statistics"] and "temperature" in str(run.result["notes"])


def test_compare_qualifies_statistics_only_run_in_every_table(data, tmp_path):
    table = fedslim.compare(
        strategies=["relation-kd"], seeds=1, controls=False, data=data, out=tmp_path, **NO_OUTPUTS
    )
    assert table[["strategy", "method", "stages"]].values.tolist() == [
        ["relation-kd", STATISTICS_ONLY, "statistics"]
    ]
    assert next(csv.DictReader((tmp_path / "summary.csv").read_text().splitlines()))["stages"] == "statistics"
    for name in ("report.html", "tables/scores.csv", "tables/scores.tex", "tables/costs.md"):
        assert STATISTICS_ONLY in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("study", "expected_students"),
    [
        ({"sweep": {"temperature": [2, 3, ""]}}, ["", "", ""]),
        ({"sweep": {"site-spread": [1, 3]}}, [False, False]),
        ({"variants": {"full": {}, "no-outputs": {"output-weight": 0}}}, ["", ""]),
        ({"variants": {"ours": {}, "fedavg": {"strategy": "fedavg", "rounds": 3}}}, [False, None]),
        ({"strategies": ["fedavg", "relation-kd"]}, [None, False]),
    ],
)
def test_plan_study_gives_all_arms_same_stages(data, study, expected_students):
    configs = list_cell_configs(**{"strategies": ["relation-kd"], "settings": {"data": data}, **study})
    assert [
        RunSettings.resolve(config).run_config().get("student") for config in configs
    ] == expected_students


def test_num_server_rounds_is_rounds_in_studies_flags_and_scenarios(tmp_path):
    [config] = list_cell_configs(strategies=["fedavg"], variants={"short": {"num-server-rounds": 4}})
    assert config["rounds"] == 4
    study = Study(strategies=["fedavg"], settings={"rounds": 9})
    assert apply_overrides(study, {"num-server-rounds": 2}, [], {}).settings == {"rounds": 2}
    assert apply_overrides(study, {}, [], {"num-server-rounds": [1, 2]}).sweep == {"rounds": [1, 2]}
    scenario = tmp_path / "short.toml"
    scenario.write_text('dataset = "rig"\nsettings.num-server-rounds = 7\n[[sites]]\nwindows = 4\n')
    assert RunSettings.resolve({"scenario": scenario}).method.rounds == 7
    assert RunSettings.resolve({"rounds": "3", "num_server_rounds": 3}).method.rounds == 3
    with pytest.raises(FedslimError, match=r"num-server-rounds=2.*rounds=1"):
        Study.from_mapping({"settings": {"rounds": 1, "num-server-rounds": 2}})


@pytest.mark.parametrize(
    ("overrides", "expected_augment"),
    [
        ({"strategy": "relation-kd-paper"}, False),
        ({"strategy": "gossip"}, False),
        ({"strategy": "fedavg", "preset": "relation-kd-paper"}, False),
        ({"strategy": "fedavg", "preset": "dfed-lt-paper"}, False),
        ({"strategy": "fedkd", "scenario": "cwru-composite"}, False),
        ({"strategy": "fedavg", "scenario": "hust-motor-missing-sensor"}, False),
        ({"strategy": "gossip", "scenario": "hust-bearing", "augment": True}, True),
        ({"strategy": "fedavg"}, True),
    ],
)
def test_resolve_disables_augmentation_for_paper_settings(overrides, expected_augment):
    assert RunSettings.resolve(overrides).method.augment is expected_augment


@pytest.mark.parametrize("name", [name for name in list_study_names() if "/" in name])
def test_paper_study_augments_only_on_request(name):
    for flags, expected in (({}, False), ({"augment": True}, True)):
        study = apply_overrides(
            load_study(name).replace(seeds=1), {"scenario": "rig-one-machine", **flags}, [], {}
        )
        assert {cell.config["augment"] for cell in plan_study(study, Path("out")).cells} == {expected}


def test_plan_study_disables_augmentation_for_all_arms_with_paper_method():
    configs = list_cell_configs(strategies=["fedavg", "relation-kd-paper"], controls=True)
    assert [config["augment"] for config in configs] == [False] * 5


@pytest.mark.parametrize("strategy", ["relation-kd-paper", "gossip"])
def test_paper_method_augments_only_on_request_and_on_resume(strategy, run, monkeypatch):
    calls = []
    monkeypatch.setattr("tasks.training.loop.augment_batch", lambda *_: calls.append(1))
    overrides = {"strategy": strategy, "model": "cnn", "conditions": "20Hz", "rounds": 1}
    run(**overrides)
    assert not calls
    run_directory = run(**overrides, augment=True)["folder"]
    assert calls and resolve_run_settings({"resume": True, "out": run_directory}).method.augment is True
