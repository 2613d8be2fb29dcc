"""Flower's strategies against fedslim's sites."""

import csv
import json
import math
import shutil

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import strategy as stock
from helpers import (
    are_arrays_equal,
    get_message_arrays,
    load_weights,
)

import strategies
from fedslim_app.client_app import SiteApp
from simulations.engines.inprocess import open_in_process_grid
from strategies import round_loop
from strategies.runtime.arrays import select_prefix
from strategies.runtime.payloads import from_record
from tasks.errors import FedslimError

STOCK = "flwr.serverapp.strategy:"
RUN_CONFIG = {"scenario": "rig-one-machine", "window": 512, "local-epochs": 1, "unrelated-key": 1}


@pytest.fixture
def grid():
    with open_in_process_grid(SiteApp(), RUN_CONFIG, 3) as grid:
        yield grid


def get_final_weights(result):
    return select_prefix("weights", from_record(result.arrays))


def test_stock_start_matches_fedavg_with_or_without_handshake(grid, run):
    expected = load_weights(run(strategy="fedavg", rounds=1))
    for arguments in ({"initial_arrays": ArrayRecord()}, strategies.start_arguments(grid)):
        result = stock.FedAvg().start(grid, **arguments, num_rounds=1)
        assert set(result.evaluate_metrics_clientapp[1]) == {"loss", "accuracy"}
        for name, value in expected.items():
            np.testing.assert_allclose(get_final_weights(result)[name], value, atol=1e-5)
    frozen = stock.FedAvg().start(grid, ArrayRecord(), 1, train_config=ConfigRecord({"lr": 1e-12}))
    bias = "weights/head.output.bias"
    np.testing.assert_allclose(
        from_record(frozen.arrays)[bias], from_record(arguments["initial_arrays"])[bias], atol=1e-7
    )


def test_stock_fedprox_matches_builtin(run):
    actual = load_weights(run(strategy=f"{STOCK}FedProx", strategy_options='{"proximal_mu": 5}', rounds=1))
    expected, plain = (load_weights(run(strategy="fedprox", proximal_mu=mu, rounds=1)) for mu in (5, 0))
    name = "head.hidden.weight"
    assert (
        np.abs(actual[name] - expected[name]).max() < 1e-6 < 1e-3 < np.abs(actual[name] - plain[name]).max()
    )


PRIVACY = "DifferentialPrivacy"
OPTIONS = {
    "FedAvgM": {"server_momentum": 0.9},
    "FedProx": {"proximal_mu": 0.1},
    "FedAvg": {"fraction_train": 0.7},
    **{
        f"{PRIVACY}{side}SideFixedClipping": {"noise_multiplier": 0, "clipping_norm": 0.5}
        for side in ("Server", "Client")
    },
    **{
        f"{PRIVACY}{side}SideAdaptiveClipping": {
            "noise_multiplier": 0,
            "strategy": {"class": f"{STOCK}FedAvgM", "server_momentum": 0.5},
        }
        for side in ("Server", "Client")
    },
}
STOCK_NAMES = [name for name in stock.__all__ if name not in ("Strategy", "Result")]


@pytest.mark.parametrize("name", STOCK_NAMES)
def test_adapter_resumes_or_rejects_each_stock_strategy(name, run, monkeypatch, tmp_path):
    settings = {
        "strategy": STOCK + name,
        "strategy_options": json.dumps(OPTIONS.get(name, {})),
        "rounds": 3,
    }
    if "Xgb" in name:
        with pytest.raises(FedslimError, match=f"{name}.*XGBoost"):
            run(**settings)
        return
    save = round_loop.save_checkpoint

    def save_and_copy(path, strategy):
        save(path, strategy)
        if strategy.rounds_done == 2:
            shutil.copytree(path.parent, tmp_path / "interrupted")

    monkeypatch.setattr(round_loop, "save_checkpoint", save_and_copy)
    uninterrupted = run(**settings)
    history = list(csv.DictReader((uninterrupted["folder"] / "history.csv").read_text().splitlines()))
    assert history[0]["evaluate_loss"] != history[2]["evaluate_loss"]
    assert are_arrays_equal(
        load_weights(run(**settings, out=str(tmp_path / "interrupted"), resume=True)),
        load_weights(uninterrupted),
    )


def test_site_clips_update_before_upload(run, wire):
    options = '{"noise_multiplier": 0, "clipping_norm": 0.5}'
    run(strategy=f"{STOCK}{PRIVACY}ClientSideFixedClipping", strategy_options=options, rounds=1)
    for _, request, reply in wire.list_exchanges("train"):
        step = [
            get_message_arrays(reply)[name] - value for name, value in get_message_arrays(request).items()
        ]
        assert np.sqrt(sum(np.square(value).sum() for value in step)) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        ("Bulyan", {"num_malicious_nodes": 1}, r"Bulyan\D+7\D+3"),
        ("FedAvg", {"min_train_nodes": 4}, r"FedAvg\D+4\D+3"),
        ("FedAdam", {"eta_l": 0.1}, "eta_l.*learning-rate"),
        ("FedAvg", {"eta": 1}, "strategy-options.*'eta'"),
    ],
)
def test_adapter_rejects_invalid_options(run, name, options, pattern):
    with pytest.raises(FedslimError, match=pattern):
        run(strategy=STOCK + name, strategy_options=json.dumps(options))


@pytest.mark.parametrize("side", ["Client", "Server"])
@pytest.mark.parametrize(("initial_norm", "sign"), [(1e-6, 1), (1e6, -1)])
def test_adaptive_clipping_moves_norm_toward_update_size(grid, side, initial_norm, sign):
    wrapper_class = getattr(stock, f"{PRIVACY}{side}SideAdaptiveClipping")
    inner = stock.FedAvg(fraction_evaluate=0)
    strategy = wrapper_class(inner, 0.0, 3, initial_clipping_norm=initial_norm, clipped_count_stddev=0.0)
    strategy.start(grid, **strategies.start_arguments(grid), num_rounds=1)
    # All or none of the updates are clipped, the target quantile is 0.5, and the learning rate is 0.2.
    assert strategy.clipping_norm == pytest.approx(initial_norm * math.exp(sign * 0.1))


def list_uploads(wire, name):
    return [get_message_arrays(reply)[f"weights/{name}"] for _, _, reply in wire.list_exchanges("train", 1)]


def test_fedmedian_takes_elementwise_median(run, wire):
    name = "head.output.weight"
    weights = load_weights(run(strategy="fedmedian", rounds=1))
    np.testing.assert_allclose(weights[name], np.median(list_uploads(wire, name), 0))


def test_krum_selects_one_upload(run, wire):
    name = "head.output.weight"
    weights = load_weights(run(strategy="krum", rounds=1))
    assert sum(np.allclose(weights[name], upload) for upload in list_uploads(wire, name)) == 1


@pytest.mark.parametrize("strategy", ["fedadam", "fedyogi"])
def test_server_optimiser_applies_eta_and_averages_statistics(run, wire, strategy):
    final = load_weights(run(strategy=strategy, rounds=1, strategy_options='{"eta": 1e-5}'))
    exchanges = wire.list_exchanges("train", 1)
    initial = select_prefix("weights", get_message_arrays(exchanges[0][1]))
    assert 0 < np.abs(final["head.output.weight"] - initial["head.output.weight"]).max() < 2e-5
    name = "branches.0.blocks.0.norm.running_var"
    window_counts = [reply.content["metrics"]["num-examples"] for _, _, reply in exchanges]
    np.testing.assert_allclose(final[name], np.average(list_uploads(wire, name), 0, window_counts), 1e-5)


def test_dp_fedavg_noise_has_expected_scale_and_ignores_seed(run):
    options = '{"noise_multiplier": 0.03, "clipping_norm": 10}'
    first, second = (
        load_weights(run(strategy="dp-fedavg", rounds=1, strategy_options=options)) for _ in "ab"
    )
    difference = first["head.hidden.weight"] - second["head.hidden.weight"]
    assert difference.std() == pytest.approx(2**0.5 * 0.03 * 10 / 3, rel=0.05)
