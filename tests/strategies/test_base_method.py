"""fedslim's methods through Flower's `Strategy` interface."""

import numpy as np
import pytest
from conftest import build_fast_settings
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as stock
from helpers import (
    are_arrays_equal,
    get_message_arrays,
    load_weights,
)
from torch.nn import functional

import strategies
from fedslim_app.client_app import SiteApp
from fedslim_app.site.node import build_simulated_node
from simulations.engines.inprocess import FIRST_NODE_ID, open_in_process_grid
from strategies.registry import METHODS, load_method_class
from strategies.runtime.arrays import select_prefix
from strategies.runtime.payloads import Request, from_record, to_record
from tasks.errors import FedslimError

RUN_CONFIG = {"scenario": "rig-one-machine", "window": 512, "local-epochs": 1, "unrelated-key": 1}


@pytest.fixture
def grid():
    with open_in_process_grid(SiteApp(), RUN_CONFIG, 3) as grid:
        yield grid


def get_final_weights(result):
    return select_prefix("weights", from_record(result.arrays))


@pytest.mark.parametrize("name", METHODS)
def test_registry_entry_matches_exported_class(name):
    method_class = getattr(strategies, METHODS[name].path.partition(":")[2])
    assert method_class is load_method_class(name) and method_class.Settings is METHODS[name].settings
    assert isinstance(method_class(), stock.Strategy)


@pytest.mark.parametrize("name", ["relation-kd", "gossip", "fedbn"])
def test_start_matches_launcher_weights(name, grid, run):
    settings = {
        key: value
        for key, value in build_fast_settings(strategy=name).items()
        if key in METHODS[name].settings.list_keys()
    }
    evaluated_rounds = []
    result = load_method_class(name)(**settings).start(
        grid,
        evaluate_fn=lambda server_round, arrays: (
            evaluated_rounds.append(server_round) or MetricRecord({"size": len(arrays)})
        ),
    )
    stored = load_weights(run(strategy=name))
    assert are_arrays_equal(
        get_final_weights(result), {key: stored[key] for key in stored if not key.startswith("knowledge/")}
    )
    assert evaluated_rounds == list(result.evaluate_metrics_serverapp) == [0, 1, 2]
    assert list(result.train_metrics_clientapp) == [1, 2]


def test_start_prefers_arguments_to_run_config(grid):
    strategy = strategies.FedProx(proximal_mu=0.5, window=256)
    strategy.start(grid, num_rounds=1, timeout=99)
    settings = strategy.settings
    assert (
        settings.proximal_mu,
        settings.window,
        settings.local_epochs,
        settings.rounds,
        settings.deadline,
    ) == (0.5, 256, 1, 1, 99)


def test_start_stops_when_should_stop_returns_true(grid):
    calls = []

    def should_stop(server_round, result):
        calls.append((list(result.train_metrics_clientapp), from_record(result.arrays)))
        return server_round == 2

    result = strategies.FedAvg().start(grid, num_rounds=5, should_stop=should_stop)
    assert [rounds for rounds, _ in calls] == [[1], [1, 2]]
    assert are_arrays_equal(calls[-1][1], from_record(result.arrays))


def test_start_broadcasts_and_validates_initial_arrays(grid, wire):
    first = strategies.FedAvg().start(grid, num_rounds=1)
    strategies.FedAvg().start(grid, first.arrays, 1)
    assert are_arrays_equal(get_message_arrays(wire.list_exchanges("train")[1][1]), from_record(first.arrays))
    with pytest.raises(FedslimError, match=r"initial_arrays.*spectral"):
        strategies.FedAvg().start(grid, ArrayRecord([np.zeros(3)]))


def test_aggregate_train_weights_replies_by_example_count(grid):
    def build_reply(value, examples):
        arrays, metrics = (
            to_record({"weights/w": np.array([value])}),
            MetricRecord({"num-examples": examples}),
        )
        return Message(
            RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=Message(RecordDict(), 7, "train")
        )

    record, _ = strategies.FedAvg().aggregate_train(1, [build_reply(1.0, 3), build_reply(5.0, 1)])
    assert from_record(record)["weights/w"].tolist() == [2]
    failure = Message(Error(2, "failed"), reply_to=Message(RecordDict(), 7, "train"))
    assert strategies.FedAvg().aggregate_train(1, [failure]) == (None, None)


def test_method_runs_inside_flower_privacy_wrapper(grid, run):
    wrapped = stock.DifferentialPrivacyServerSideFixedClipping(strategies.FedProx(), 0, 1e6, 3)
    result = wrapped.start(grid, **strategies.start_arguments(grid), num_rounds=1)
    for name, value in load_weights(run(strategy="fedprox", rounds=1)).items():
        np.testing.assert_allclose(get_final_weights(result)[name], value, atol=1e-5)


def test_site_client_trains_through_numpy_client_interface(grid):
    client = build_simulated_node(grid.contexts[FIRST_NODE_ID], None, grid.app.cache).build_client({})
    start = client.get_parameters({})
    trained, examples, metrics = client.fit(start, {})
    assert examples == 180 and metrics["trained-windows"] == 180
    assert [array.shape for array in trained] == [array.shape for array in start]
    for _ in range(5):
        trained = client.fit(trained, {})[0]
    (before, count, _), (after, _, scores) = client.evaluate(start, {}), client.evaluate(trained, {})
    network = client.untrained(Request({}, {}))
    network.load(dict(zip(network.to_arrays(), trained, strict=True)))
    logits, labels = network(client.site.validation.samples), client.site.validation.labels
    assert after < before and count == len(labels)
    assert after == pytest.approx(functional.cross_entropy(logits, labels).item(), rel=1e-5)
    assert scores["accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())
    with pytest.raises(FedslimError, match=r"head\.output\.bias"):
        client.fit([*trained[:-1], np.zeros(1)], {})
