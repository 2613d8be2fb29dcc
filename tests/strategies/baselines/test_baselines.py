"""Each baseline against its definition, on the messages of a real run."""

import numpy as np
import pytest
import torch
from helpers import are_arrays_equal, get_message_arrays, load_network, load_weights

from strategies.baselines.fed_pruning import choose_masks
from strategies.baselines.feddf import FedDF
from strategies.baselines.fedkd import compress_update, compute_mutual_loss, decompress_update
from strategies.runtime.arrays import InvalidReplyError, average_models, select_prefix
from tasks.errors import FedslimError
from tasks.models.batch_inference import compute_logits
from tasks.training.loop import Batch


def list_uploads(wire, round_number, prefix="weights"):
    return [
        select_prefix(prefix, get_message_arrays(reply))
        for _, _, reply in wire.list_exchanges("train", round_number)
    ]


def list_window_counts(wire):
    return [reply.content["metrics"]["num-examples"] for _, _, reply in wire.list_exchanges("train", 1)]


def test_fedavg_weights_by_window_count_including_batch_norm(run, wire):
    final = load_weights(run(strategy="fedavg", rounds=1))
    assert len(set(list_window_counts(wire))) > 1 and any("running_var" in name for name in final)
    for name, value in final.items():
        assert value.dtype == np.float32
        expected = np.average([upload[name] for upload in list_uploads(wire, 1)], 0, list_window_counts(wire))
        np.testing.assert_allclose(value, expected, atol=1e-6)


def test_average_models_masks_branch_by_sensor():
    models = [dict.fromkeys(("branches.0.w", "branches.1.w", "head.w"), np.array([v])) for v in (1.0, 5.0)]
    mean = average_models(models, [3, 1], [[True, False], [True, True]])
    assert {name: float(value[0]) for name, value in mean.items()} == {
        "branches.0.w": 2,
        "branches.1.w": 5,
        "head.w": 2,
    }


def test_fedprox_reduces_client_drift(run, wire):
    def measure_drift(**settings):
        wire.log.clear()
        result = run(rounds=1, local_epochs=4, **settings)
        _, request, reply = wire.list_exchanges("train", 1)[1]
        name = "weights/head.hidden.weight"
        update = get_message_arrays(reply)[name] - get_message_arrays(request)[name]
        return np.linalg.norm(update), load_weights(result)

    unconstrained_drift, plain = measure_drift(strategy="fedavg")
    assert are_arrays_equal(plain, measure_drift(strategy="fedprox", proximal_mu=0)[1])
    assert measure_drift(strategy="fedprox", proximal_mu=10)[0] < unconstrained_drift / 3


def test_fedbn_uploads_batch_norm_only_after_last_round(run, wire):
    final = load_weights(run(strategy="fedbn"))
    assert not [
        name
        for upload in list_uploads(wire, 1) + list_uploads(wire, 2)
        for name in upload
        if ".norm." in name
    ]
    name = "branches.0.blocks.0.norm.running_mean"
    means = [get_message_arrays(reply)[f"norms/{name}"] for _, _, reply in wire.list_exchanges("norms")]
    assert not np.allclose(means[0], means[1])
    np.testing.assert_allclose(final[name], np.average(means, 0, list_window_counts(wire)), atol=1e-6)


def test_fedproto_averages_unweighted_and_predicts_nearest_prototype(run, wire):
    result = run(strategy="fedproto")
    assert not any(list_uploads(wire, 1) + list_uploads(wire, 2))
    means = [upload["means"] for upload in list_uploads(wire, 2, "prototypes")]
    fused = load_weights(result, "checkpoint.safetensors")["broadcast/prototypes/means"]
    np.testing.assert_allclose(fused[0], np.mean(means, 0)[0], atol=1e-5)
    np.testing.assert_allclose(fused[5], means[0][5], atol=1e-6)  # only site-1 has the rare class
    features = torch.tensor(fused[[3, 1, 5]]) + 0.01
    assert load_network(result).head(features, torch.ones(3, 2)).argmax(1).tolist() == [3, 1, 5]


def test_feddf_reduces_divergence_from_ensemble(run, monkeypatch):
    divergences, aggregate = [], FedDF.aggregate

    def aggregate_and_measure(self, server_round, replies):
        distilled, targets = aggregate(self, server_round, replies), self.predict_ensemble(replies)
        for arrays in (self.mean_of(replies), distilled):
            outputs = compute_logits(self.network(arrays), self.windows).log_softmax(1)
            divergences.append(float((targets * (targets.log() - outputs)).sum(1).mean()))
        return distilled

    monkeypatch.setattr(FedDF, "aggregate", aggregate_and_measure)
    run(strategy="feddf", rounds=1, local_epochs=6, server_steps=60, calibration="unlabelled", augment=False)
    assert divergences[1] < divergences[0] / 2


def test_compress_update_selects_minimum_rank():
    matrix = np.zeros((20, 30), np.float32)
    matrix[[0, 1, 2], [0, 1, 2]] = 10, 3, 1  # 90.9%, 99.1% and 100% of the energy
    update = {"kernel": matrix.reshape(20, 3, 10), "dense": np.eye(4, dtype=np.float32), "bias": np.ones(3)}
    compressed = compress_update(update, 0.95)
    assert compressed["kernel:left"].shape == (20, 2) and {"dense", "bias"} < set(compressed)
    restored = decompress_update(compressed, {name: value.shape for name, value in update.items()})
    assert np.linalg.norm(restored["kernel"] - update["kernel"]) == pytest.approx(1)
    with pytest.raises(InvalidReplyError, match="kernel"):
        decompress_update(compressed, {"kernel": (20, 4, 10)})


def test_mutual_loss_divides_distillation_by_task_loss():
    class ConstantNetwork:
        def __init__(self, probabilities, feature):
            self.head = lambda *_: torch.tensor([probabilities]).log()
            self.encode = lambda _: (torch.tensor([[feature]]), None)

    loss = compute_mutual_loss(
        ConstantNetwork([0.5, 0.5], 0.0),
        ConstantNetwork([0.25, 0.75], 2.0),
        Batch(None, torch.tensor([0]), None),
    )
    task, both_divergences = np.log(8), 0.25 * np.log(3)
    assert float(loss) == pytest.approx(task + (4 + both_divergences) / task)


def test_fedkd_uploads_less_and_keeps_variances_positive(run):
    result = run(strategy="fedkd")
    assert result["upload_bytes"] < 0.9 * 4 * result["parameters"]
    assert all(value.min() >= 0 for name, value in load_weights(result).items() if "running_var" in name)


def test_choose_masks_regrows_weight_with_large_gradient():
    weights = {"w": np.array([[9, 8, 7, 0.1, 0, 0, 0, 0]], np.float32)}
    importance = {"w": np.array([[0, 0, 0, 1, 0, 5, 0, 0]], np.float32)}
    assert choose_masks(weights, importance, 0.5)["w"].tolist() == [[1, 1, 1, 0, 0, 1, 0, 0]]


@pytest.mark.parametrize("strategy", ["fed-pruning", "local-pruning"])
def test_pruning_reaches_size_ratio(run, strategy):
    result = run(strategy=strategy, size_ratio=0.3)
    matrices = np.concatenate([value.ravel() for value in load_weights(result).values() if value.ndim > 1])
    assert (matrices != 0).mean() == pytest.approx(0.3, abs=0.01)
    assert result["nonzero_parameters"] < 0.35 * result["parameters"]


def test_fed_slimming_removes_channels_or_rejects_model(run):
    dense, slimmed = run(strategy="fedavg", model="cnn", rounds=1), run(strategy="fed-slimming", model="cnn")
    widths = np.array(load_network(slimmed).spec.widths)
    assert widths.min() >= 4 and widths.sum() == pytest.approx(0.45 * 224, abs=8)
    sizes = [(result["folder"] / "model.safetensors").stat().st_size for result in (slimmed, dense)]
    assert sizes[0] < 0.6 * sizes[1]
    with pytest.raises(FedslimError, match=r"lt-small.*spectral"):
        run(strategy="fed-slimming", model="lt-small")


def test_local_uploads_no_weights_and_averages_scores(run, wire):
    result = run(strategy="local", window=2048, rounds=3, local_epochs=10)
    assert not any(get_message_arrays(reply) for _, _, reply in wire.list_exchanges("train"))
    by_site = result["personal_models"]
    assert by_site["site-1"]["rare_recall"] > 0.5 and by_site["site-2"]["rare_recall"] == 0
    assert result["accuracy"] == pytest.approx(np.mean([scores["accuracy"] for scores in by_site.values()]))


def test_controls_train_on_expected_window_counts(run, wire):
    result = run(strategy="calibration-only")
    assert not any(get_message_arrays(reply) for _, _, reply in wire.log)
    assert result["trained_windows"] == 2 * 8 * 45 and result["rare_recall"] == 0
    assert run(strategy="centralized")["trained_windows"] == 2 * (180 + 300 + 300 + 45)


def test_fedavg_variants_add_calibration_steps_or_solved_head(run):
    plain = run(strategy="fedavg", window=2048)
    assert run(strategy="fedavg", use_calibration=True)["trained_windows"] == plain["trained_windows"] + 720
    assert run(strategy="fedavg-moments", window=2048)["rare_recall"] > plain["rare_recall"] + 0.5


def test_fedavg_handles_single_window_batch_and_absent_class(run, tmp_path):
    scenario = tmp_path / "tiny.toml"
    scenario.write_text(
        'dataset = "rig"\nconditions = ["20Hz"]\nrare-classes = ["healthy"]\ntest.windows = 5\n'
        "[[sites]]\ncopies = 2\nwindows = 1\nrare-windows = 0\n"
    )
    result = run(scenario=str(scenario), strategy="fedavg", batch_size=2)
    assert result["trained_windows"] == 2 * 2 * 5
    assert result["recall"]["healthy"] == 0
    assert all(np.isfinite(value).all() for value in load_weights(result).values())
