"""The built-in studies: each of its methods and variants runs once, on a few windows."""

import pytest
import tomli_w
from conftest import FAST_SETTINGS, build_fast_settings
from lab_helpers import slow
from report_helpers import read_csv_rows

from fedslim.comparison import execute_plan
from simulations.studies.plan import apply_overrides, plan_study
from simulations.studies.study import list_study_names, load_study
from tasks.errors import FedslimError
from tasks.scenarios import load_scenario

PAPER_STUDIES = [name for name in list_study_names() if "/" in name]
LARGE_STUDIES = {
    f"dfed-lt/{name}" for name in ("table-4", "table-5", "table-6", "heavy-noise", "participants")
}
MINIMAL_SETTINGS = FAST_SETTINGS | {"rounds": 1, "window": 256, "server-steps": 2, "student-steps": 2}
SMALL_RIG = {
    "dataset": "rig",
    "rare-classes": ["broken-rotor-bar"],
    "conditions": ["20Hz"],
    "calibration": {"windows": 3},
    "test": {"windows": 4},
    "sites": [{"copies": 3, "windows": 3}],
}


def test_list_study_names_covers_experiments_of_papers():
    relation_kd = [
        *(f"table-{n}" for n in (5, 7, 8, 9, 12, 13, 14)),
        "table-8-cause",
        "tables-10-11",
        "figure-9",
    ]
    dfed_lt = [
        *(f"table-{n}" for n in (4, 5, 6)),
        "heavy-noise",
        "expansion",
        "width",
        "squeeze-excite",
        "participants",
    ]
    assert set(PAPER_STUDIES) == {f"relation-kd/{name}" for name in relation_kd} | {
        f"dfed-lt/{name}" for name in dfed_lt
    }
    for study in map(load_study, PAPER_STUDIES):
        assert study.paper_data and bool(study.stand_in) == ("HUST" in study.paper_data)
    with pytest.raises(FedslimError, match="'dfed-lt/table-5'"):
        load_study("dfedlt/table-5")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow, slow] if name in LARGE_STUDIES else [])
        for name in PAPER_STUDIES
    ],
)
def test_paper_study_runs_on_small_rig(name, tmp_path, monkeypatch):
    if name == "dfed-lt/table-4":
        pytest.importorskip("pytorchcv", reason="needs the vision extra")
    monkeypatch.setattr("simulations.studies.directory.write_study_report", lambda *_: None)
    (scenario := tmp_path / "rig.toml").write_text(tomli_w.dumps(SMALL_RIG))
    study = load_study(name)
    strategies = {*study.strategies, *(variant.get("strategy") for variant in study.variants.values())} - {
        None
    }
    used_keys = {key for strategy in strategies for key in build_fast_settings(strategy=strategy)}
    settings = {key: value for key, value in MINIMAL_SETTINGS.items() if key in used_keys}
    one_noise_level = {key: values[:1] for key, values in study.sweep.items() if key == "snr-db"}
    small_study = apply_overrides(
        study.replace(seeds=1), settings | {"scenario": str(scenario)}, [], one_noise_level
    )
    plan = plan_study(small_study, tmp_path / "out")
    execute_plan(plan, print, on_ray=False)
    rows = read_csv_rows(tmp_path / "out" / "results.csv")
    assert len(rows) == len(plan.cells) > 1 and all(int(row["trained_windows"]) > 0 for row in rows)
    assert {row["strategy"] for row in rows} >= set(study.strategies)
    assert {row["variant"] for row in rows} >= set(study.variants)
    assert all(0 <= float(row["accuracy_with_only_sound"]) <= 1 for row in rows)
    assert all(0 <= float(row["validation_accuracy_at_site-3"]) <= 1 for row in rows)
    assert study.paper_data in plan.notes[0]
    if name in ("dfed-lt/table-4", "dfed-lt/expansion", "dfed-lt/width"):
        assert len({row["parameters"] for row in rows}) == len(rows)


@pytest.mark.parametrize("name", list_study_names())
def test_plan_study_accepts_built_in_study(name, shared_data, tmp_path):
    study = apply_overrides(load_study(name), {"data-dir": str(shared_data)}, [], {})
    cells = plan_study(study, tmp_path).cells
    assert len({cell.run_directory.path for cell in cells}) == len(cells) >= study.seeds
    assert "rig" not in {load_scenario(cell.config["scenario"]).dataset for cell in cells}
