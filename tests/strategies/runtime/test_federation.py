"""Sites that fail, or send invalid replies."""

import re
import time
from functools import partial

import numpy as np
import pytest
from flwr.app import Array, Error, Message
from helpers import are_arrays_equal, get_message_arrays, load_weights
from lab_helpers import TONES, write_recordings

from simulations.engines.inprocess import FIRST_NODE_ID, InProcessGrid
from strategies.client import SiteClient
from strategies.runtime.payloads import repack_content
from tasks.errors import FedslimError

BIAS = "weights/head.output.bias"


@pytest.fixture
def run(run, tmp_path):
    """Runs on one second of each class, which is faster than the rig. Only site-1 has `loose`."""
    for seed, site in enumerate(["site-1", "site-2", "site-3", "server"]):
        write_recordings(tmp_path / "data" / site, seed, TONES | ({} if seed else {"loose": 2300}))
    return partial(run, data=str(tmp_path / "data"))


def tamper_with_training(target_site, modify):
    def tamper(site, request, reply):
        is_target = site == target_site and request.metadata.message_type == "train"
        return modify(request, reply) if is_target else None

    return tamper


def set_entry(record, key, value, request, reply):
    reply.content = repack_content(reply.content, packed=False)
    reply.content[record][key] = value


def build_error_reply(request, reply):
    return Message(Error(2, "Traceback\nMemoryError: out of memory"), reply_to=request)


# By the values that the error must name.
FAULTS = {
    f"NaN.*{BIAS}": partial(set_entry, "arrays", BIAS, Array(np.full(3, np.nan, np.float32))),
    rf"{BIAS}.*\(7,\)": partial(set_entry, "arrays", BIAS, Array(np.zeros(7, np.float32))),
    "secrets": partial(set_entry, "arrays", "secrets/raw", Array(np.zeros(9))),
    "1000000000.*num-examples": partial(set_entry, "metrics", "num-examples", 10**9),
    "-1.*trained-windows": partial(set_entry, "metrics", "trained-windows", -1),
    "site-1": partial(set_entry, "report", "site", "site-1"),
    "3.*sensors": partial(set_entry, "report", "sensors", [True] * 3),
    r"confusion.*\(1, 1\)": partial(set_entry, "report", "confusion", bytes(4)),
    "5.*notes": partial(set_entry, "report", "notes", 5),
    "MemoryError: out of memory": build_error_reply,
}


@pytest.mark.parametrize("pattern", FAULTS)
def test_invalid_reply_is_reported_and_excluded_from_mean(run, wire, pattern):
    wire.tamper = tamper_with_training("site-2", FAULTS[pattern])
    result = run(strategy="fedavg", rounds=1, min_sites=2)
    assert any(re.match(f"site-2 .*{pattern}", note) for note in result["notes"])
    replies = [reply for site, _, reply in wire.list_exchanges("train") if site != "site-2"]
    window_counts = [reply.content["metrics"]["num-examples"] for reply in replies]
    expected = np.average([get_message_arrays(reply)[BIAS] for reply in replies], 0, window_counts)
    np.testing.assert_allclose(load_weights(result)["head.output.bias"], expected, atol=1e-6)


def test_invalid_reply_stops_run_below_quorum(run, wire):
    wire.tamper = tamper_with_training("site-2", FAULTS["secrets"])
    with pytest.raises(FedslimError, match=r"site-2 .*secrets\D+3 .*min-sites\D+2"):
        run(strategy="fedavg", rounds=1)


def test_retry_repeats_only_failed_site(run, wire):
    failures = iter([build_error_reply])
    wire.tamper = tamper_with_training("site-2", lambda *pair: (fail := next(failures, None)) and fail(*pair))
    run(strategy="fedavg", rounds=1, retries=1)
    assert [site for site, _, _ in wire.list_exchanges("train")] == ["site-1", "site-2", "site-2", "site-3"]


def test_site_exception_is_reported_with_its_type(run, monkeypatch):
    train = SiteClient.train

    def train_or_raise(client, *arguments):
        return 1 / 0 if client.site.name == "site-3" else train(client, *arguments)

    monkeypatch.setattr(SiteClient, "train", train_or_raise)
    with pytest.raises(FedslimError, match=r"site-3 .*ZeroDivisionError"):
        run(strategy="fedavg")


def test_unresponsive_site_is_dropped_at_deadline(run, monkeypatch):
    pull = InProcessGrid.pull_messages

    def drop_third_reply(grid, message_ids):
        time.sleep(0.05)
        replies = pull(grid, [message_id for message_id in message_ids if message_id in grid.pending])
        dropped = (FIRST_NODE_ID + 2, "train")
        return [
            reply for reply in replies if (reply.metadata.src_node_id, reply.metadata.message_type) != dropped
        ]

    monkeypatch.setattr(InProcessGrid, "pull_messages", drop_third_reply)
    result = run(strategy="fedavg", rounds=1, min_sites=2, deadline=2)
    assert any(re.search(r"site-3 \D+ 2 s", note) for note in result["notes"])


@pytest.mark.parametrize("strategy", ["relation-kd", "fedavg"])
def test_failure_of_only_site_with_class_stops_run(run, wire, strategy):
    wire.tamper = tamper_with_training("site-1", build_error_reply)
    with pytest.raises(FedslimError, match=r"site-1 .* loose"):
        run(strategy=strategy, min_sites=1)


def test_weights_are_independent_of_reply_order_and_thread_count(run, monkeypatch):
    first, pull = load_weights(run()), InProcessGrid.pull_messages
    monkeypatch.setattr(InProcessGrid, "pull_messages", lambda *arguments: pull(*arguments)[::-1])
    monkeypatch.setattr("simulations.engines.inprocess.count_usable_cores", lambda: 1)
    assert are_arrays_equal(first, load_weights(run()))
    assert not are_arrays_equal(first, load_weights(run(seed=1)))
