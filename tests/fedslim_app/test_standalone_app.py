"""The ServerApp of plain `flwr run`, on an in-process grid."""

import json
import logging
import tomllib

import pytest
from conftest import build_fast_settings
from flwr.app import ArrayRecord, Context, RecordDict
from flwr.serverapp.strategy import FedAvg
from helpers import ROOT

import strategies
from fedslim_app.client_app import SiteApp
from fedslim_app.standalone_app import app
from simulations.engines.inprocess import RUN_ID, InProcessGrid, open_in_process_grid
from strategies.runtime.node_count import fit_sites_to_nodes, query_node_count
from strategies.settings import MethodSettings
from tasks.errors import FedslimError

DECLARED_CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
FEDAVG_CONFIG = build_fast_settings(strategy="fedavg", rounds="")


@pytest.fixture
def run_app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("flwr"), "filters", [])  # a failed run adds a filter

    def run_app(node_count, overrides):
        assert overrides.keys() <= DECLARED_CONFIG.keys()
        config = DECLARED_CONFIG | overrides
        with open_in_process_grid(SiteApp(), config, node_count) as grid:
            app(grid, Context(RUN_ID, 1, {}, RecordDict(), config))
        [result_path] = tmp_path.glob("runs/*/result.json")
        return result_path

    return run_app


@pytest.mark.parametrize("node_count", [2, 3, 7])
def test_app_runs_one_site_per_node(run_app, node_count):
    result = json.loads(run_app(node_count, FEDAVG_CONFIG | {"num-server-rounds": 1}).read_text())
    assert (len(result["sites"]), result["rounds"]) == (node_count, 1)


def test_app_resumes_with_stored_settings_and_node_count(run_app):
    result_path = run_app(2, FEDAVG_CONFIG | {"rounds": 1})
    overrides = {"resume": True, "out": str(result_path.parent)}
    assert run_app(2, overrides) == result_path
    result_path.unlink()
    with pytest.raises(FedslimError, match="num-supernodes=2"):
        run_app(4, overrides)
    assert json.loads(run_app(2, overrides).read_text())["resumed_from_round"] == 1


def test_app_inherits_settings_of_from_run(run_app, run):
    parent_result = run(student=False)
    overrides = {"from-run": str(parent_result["folder"]), "drop-sites": "site-3", "report": False}
    result = json.loads(run_app(2, overrides | {"export": False}).read_text())
    assert (result["window"], result["changes"]["dropped"]) == (512, ["site-3"])


@pytest.mark.parametrize(
    ("node_count", "overrides", "expected_value"),
    [
        (2, {"scenario": "cwru-composite"}, "num-supernodes=3"),
        (2, {"clients": 5}, "num-supernodes=5"),
        (1, {}, "num-supernodes=3"),
        (2, {"rounds": 2, "num-server-rounds": 3}, "num-server-rounds=3"),
        (2, {"scenario": "demo", "data": "recordings"}, "scenario"),
    ],
)
def test_app_logs_only_cause_after_failure(run_app, tmp_path, caplog, node_count, overrides, expected_value):
    with pytest.raises(FedslimError, match=expected_value) as failure:
        run_app(node_count, overrides)
    caplog.clear()
    logging.getLogger("flwr").error("Simulation raised an exception", exc_info=failure.value)
    logging.getLogger("flwr").error("Exit Code: 700")
    [line] = caplog.text.splitlines()
    assert str(failure.value) in line and not list(tmp_path.iterdir())


def test_query_node_count_counts_nodes_that_are_not_yet_visible(monkeypatch):
    visible_counts = iter([0, 0, 1])
    monkeypatch.setattr(
        InProcessGrid, "get_node_ids", lambda grid: list(grid.contexts)[: next(visible_counts, 1)]
    )
    with open_in_process_grid(SiteApp(), {}, 50) as grid:
        assert query_node_count(grid, timeout=10) == 50


def test_fit_sites_to_nodes_repartitions_recordings_only_with_partition():
    settings = MethodSettings.select({"scenario": "cwru-composite"})
    assert fit_sites_to_nodes(settings, 3).clients is None
    assert fit_sites_to_nodes(settings.replace(partition="iid"), 8).clients == 8


def test_strategy_start_runs_one_site_per_node():
    config = {"scenario": "rig-one-machine", "window": 256, "local-epochs": 1, "num-server-rounds": 1}
    with open_in_process_grid(SiteApp(), config, 2) as grid:
        strategy = strategies.FedAvg()
        strategy.start(grid)
        assert (len(strategy.federation.sites), strategy.rounds_done) == (2, 1)
        assert FedAvg().start(grid, ArrayRecord(), 1).evaluate_metrics_clientapp[1]["loss"] > 0
