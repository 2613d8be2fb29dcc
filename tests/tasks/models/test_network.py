"""The built-in networks, in torch and as stored arrays."""

import numpy as np
import pytest
import torch
from helpers import randomise_weights
from network_helpers import NARROW_LT, build_task, build_task_network, generate_windows

from tasks.models.lt import SqueezeExcite
from tasks.models.stored import StoredNetwork


def count_learned_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_build_network_matches_published_sizes():
    task = build_task(class_count=7)
    assert count_learned_parameters(build_task_network(build_task(), model="cnn")) == 14_762
    assert count_learned_parameters(build_task_network(task, model="lt")) == pytest.approx(2.6e6, rel=0.02)
    assert build_task_network(task, model="lt-small").parameter_count < 100_000


@pytest.mark.parametrize(("lt_se", "expected"), [("none", 0), ("first", 4), ("second", 4), ("all", 5)])
def test_lt_se_sets_squeeze_excite_count(lt_se, expected):
    network = build_task_network(build_task(), **NARROW_LT, lt_se=lt_se)
    assert sum(isinstance(module, SqueezeExcite) for module in network.modules()) == expected


def test_lt_expansion_grows_size_linearly():
    networks = [build_task_network(build_task(), **NARROW_LT, lt_expansion=ratio) for ratio in (2, 3, 4)]
    steps = np.diff([network.parameter_count for network in networks])
    assert steps[0] == steps[1] > 0


@pytest.mark.parametrize("model", ["cnn-2d", "uniformer", "mobilenet-v3"])
def test_comparison_network_propagates_gradients(model):
    if model == "mobilenet-v3":
        pytest.importorskip("pytorchcv", reason="needs the vision extra")
    network = build_task_network(build_task(), model=model).train()
    torch.nn.functional.cross_entropy(network(generate_windows(build_task())), torch.arange(5)).backward()
    has_gradient = [bool(weight.grad.any()) for weight in network.parameters() if weight.dim() > 1]
    assert np.mean(has_gradient) > 0.9


def test_encode_excludes_absent_sensor_from_batch_statistics():
    task = build_task(sensor_count=2)
    reference, network = build_task_network(task).train(), build_task_network(task).train()
    samples = generate_windows(task, 8)
    reference(samples[:4])
    samples[4:, 1] = 0
    network(samples)
    name = "branches.1.blocks.0.norm.running_mean"
    torch.testing.assert_close(network.get_state_tensors()[name], reference.get_state_tensors()[name])


@pytest.mark.parametrize("head", ["hidden", "linear", "fitted"])
@pytest.mark.parametrize(("model", "bands"), [("spectral", 80), ("spectral", 40), ("cnn", 80)])
def test_stored_network_matches_torch(model, bands, head):
    task = build_task(sensor_count=2, window=512)
    network = randomise_weights(build_task_network(task, {"head": head, "bands": bands}, model=model))
    samples = generate_windows(task)
    samples[1, 1] = 0
    actual = StoredNetwork.from_network(network).predict_probabilities(samples.numpy())
    np.testing.assert_allclose(actual, network(samples).softmax(1).detach(), atol=1e-5)
