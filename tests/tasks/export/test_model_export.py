"""Exported networks against the torch networks that they come from."""

import json

import numpy as np
import onnx
import pytest
import torch
from helpers import randomise_weights
from network_helpers import NARROW_LT, build_task, build_task_network, generate_windows
from onnx_helpers import assert_portable

from tasks.export.int8 import round_to_int8
from tasks.export.model_export import to_onnx
from tasks.export.networks import fold_network
from tasks.inference.runtime import open_session
from tasks.models.stored import StoredNetwork


def test_fold_network_preserves_output():
    network = randomise_weights(build_task_network(build_task(), **NARROW_LT))
    folded, samples = fold_network(network), generate_windows(build_task())
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    assert folded.parameter_count < network.parameter_count
    torch.testing.assert_close(folded(samples), network(samples), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "sensor_count", "window"),
    [
        ({"model": "spectral"}, 2, 1000),
        ({"model": "cnn"}, 1, 1001),
        (NARROW_LT, 1, 2048),
        ({"model": "lt-small"}, 1, 4096),
    ],
)
def test_to_onnx_matches_network_on_raw_samples(settings, sensor_count, window):
    task, spec_changes = build_task(sensor_count, window), {"head": "fitted"} if sensor_count > 1 else {}
    network = randomise_weights(build_task_network(task, spec_changes, **settings))
    samples = generate_windows(task)
    samples[1, 1:] = 0  # an absent sensor
    with torch.no_grad():
        for _ in range(25):  # fits BatchNorm's statistics, so that the output depends on the input
            network.train()(generate_windows(task, 16))
        expected = network.eval()(samples).softmax(1)
    assert float(expected.std(0).max()) > 1e-3
    file = to_onnx(StoredNetwork.from_network(network), task)
    session = open_session(file, threads=1)
    [actual] = session.run(None, {"samples": (samples * 1e-4 + 3e-3).numpy()})
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == list(task.classes) and metadata["window"] == str(window)
    assert_portable(file)
    assert b".py" not in file and len(file) < 4 * network.parameter_count + 60_000


def test_to_onnx_stores_rounded_weights_as_uint8_without_loss():
    task = build_task()
    network = randomise_weights(build_task_network(task, {"head": "fitted", "widths": ((24, 10),)}))
    network.load(round_to_int8(network.to_arrays()))
    file, samples = to_onnx(StoredNetwork.from_network(network), task), generate_windows(task)
    tensors = onnx.load_from_string(file).graph.initializer
    sizes = [np.prod(tensor.dims) for tensor in tensors if tensor.data_type == onnx.TensorProto.UINT8]
    assert sum(sizes) == 24 * 120 + 10 * 130
    assert_portable(file)
    [actual] = open_session(file, threads=1).run(None, {"samples": samples.numpy()})
    np.testing.assert_allclose(actual, network(samples).softmax(1).detach(), atol=1e-4)
