"""The order of the hooks, resuming, and early stopping."""

from functools import partial

import numpy as np
import pytest
from helpers import are_arrays_equal, load_weights
from lab_helpers import TONES, write_recordings

from strategies import Method, round_loop
from strategies.client import SiteClient
from strategies.runtime.arrays import add_prefix, select_prefix
from tasks.errors import FedslimError


@pytest.fixture
def run(run, tmp_path):
    """Runs on one second of each class, which is faster than the rig. Only site-1 has `loose`."""
    for seed, site in enumerate(["site-1", "site-2", "site-3", "server"]):
        write_recordings(tmp_path / "data" / site, seed, TONES | ({} if seed else {"loose": 2300}))
    return partial(run, data=str(tmp_path / "data"))


hook_calls = []


class CountingClient(SiteClient):
    """Uploads how often it has trained, which it keeps in its store."""

    def on_train(self, request):
        count = self.store.load("count", request.round - 1).get("count", np.zeros(1)) + 1
        self.store.save("count", request.round, {"count": count})
        upload = super().on_train(request)
        upload.arrays.update(add_prefix("extra", {"count": count}))
        return upload


class CountingMethod(Method):
    """Sums the sites' counts in its checkpointed state, and records the calls of its hooks."""

    client = CountingClient
    uploads = ("weights", "extra")

    def prepare(self):
        hook_calls.append("prepare")
        self.total = np.zeros(1)

    def build_initial_arrays(self):
        hook_calls.append("build_initial_arrays")
        return super().build_initial_arrays()

    def check(self, reply):
        hook_calls.append("check")

    def aggregate(self, server_round, replies):
        hook_calls.append("aggregate")
        self.total += sum(select_prefix("extra", reply.arrays)["count"] for reply in replies)
        return self.mean_of(replies)

    def state(self):
        hook_calls.append("state")
        return {"total": self.total}

    def restore(self, state):
        hook_calls.append("restore")
        self.total = state["total"].copy()

    def finish(self):
        hook_calls.append("finish")
        self.details["total"] = self.total.item()
        return super().finish()


def interrupt_second_round(run, monkeypatch, **settings):
    """Interrupts before the second checkpoint, when the sites have already stored that round's state."""
    save = round_loop.save_checkpoint

    def save_or_interrupt(path, method):
        if method.rounds_done == 2:
            raise KeyboardInterrupt
        save(path, method)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(round_loop, "save_checkpoint", save_or_interrupt)
        run(**settings)


def test_hooks_run_in_order_and_state_survives_resume(run, monkeypatch, tmp_path):
    settings = {"strategy": f"{__name__}:CountingMethod", "rounds": 2, "out": str(tmp_path / "interrupted")}
    one_round = ["check", "check", "check", "aggregate", "state"]
    hook_calls.clear()
    interrupt_second_round(run, monkeypatch, **settings)
    assert hook_calls == ["prepare", "build_initial_arrays", *one_round, *one_round[:-1]]
    with pytest.raises(FedslimError, match="--resume"):
        run(**settings)
    with pytest.raises(FedslimError, match=r"seed\D+0\D+4"):
        run(**settings, resume=True, seed=4)
    hook_calls.clear()
    assert run(**settings, resume=True)["total"] == 3 * 1 + 3 * 2
    assert hook_calls == ["prepare", "restore", *one_round, "finish"]


@pytest.mark.parametrize(
    "strategy",
    ["relation-kd", "gossip", "fedbn", "fedkd", "fedproto", "fed-pruning", "fed-slimming", "fedadam"],
)
def test_resumed_run_matches_uninterrupted_run(run, monkeypatch, tmp_path, strategy):
    settings = {"strategy": strategy, "model": "spectral", "rounds": 3}
    uninterrupted, output_directory = run(**settings), str(tmp_path / "interrupted")
    interrupt_second_round(run, monkeypatch, **settings, out=output_directory)
    resumed = run(**settings, out=output_directory, resume=True)
    assert (resumed["resumed_from_round"], uninterrupted["resumed_from_round"]) == (1, None)
    assert are_arrays_equal(load_weights(resumed), load_weights(uninterrupted))
    assert resumed["trained_windows"] == uninterrupted["trained_windows"]
    assert len((resumed["folder"] / "history.csv").read_text().splitlines()) == 4


class ConstantMethod(Method):
    def aggregate(self, server_round, replies):
        return self.arrays


@pytest.mark.parametrize(("patience", "expected_rounds"), [(0, 5), (2, 3)])
def test_patience_counts_rounds_without_improvement(run, patience, expected_rounds):
    assert (
        run(strategy=f"{__name__}:ConstantMethod", rounds=5, patience=patience)["rounds"] == expected_rounds
    )
