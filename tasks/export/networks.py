"""Traces a network. Dense models and `cnn` are traced directly, as torch's exporter takes seconds."""

import contextlib
import copy
import io
import logging
import warnings
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tasks.array_api import Array
from tasks.export.embedding import embed_model
from tasks.export.graph import OPSET
from tasks.export.tracing import Traced, apply_operator, trace_constant
from tasks.features.fingerprint import BAND_COUNT, compute_fingerprint
from tasks.models.spec import CNN_STRIDE, DENSE_MODELS
from tasks.models.stored import StoredNetwork, apply_dense_branch, compute_head_logits, fold_batch_norm

if TYPE_CHECKING:
    from tasks.models.network import Network


def _trace_cnn_branch(network: StoredNetwork, sensor: int, samples: Traced) -> Array:
    """Traces one sensor's `CnnBranch` as 1-D convolutions: (windows, samples) to (windows, width)."""
    hidden: Array = samples[:, None]
    for depth in range(3):
        weights, biases = fold_batch_norm(network.weights, f"branches.{sensor}.blocks.{depth}")
        # Training reads the first block's stride as channels.
        kernels = weights[:, :, 0] if depth else weights[:, :, 0].swapaxes(1, 2).reshape(len(weights), 1, -1)
        stride, width = 1 if depth else CNN_STRIDE, hidden.shape[2]
        margin, length = (kernels.shape[2] - stride) // 2, -(-width // stride)
        shape, pads = (hidden.shape[0], len(kernels), length), [margin, margin + -width % stride]
        hidden = apply_operator("Conv", [hidden, kernels, biases], shape, strides=[stride], pads=pads)
        hidden = apply_operator("Relu", [hidden], shape)
        if depth < 2:
            hidden = apply_operator(
                "MaxPool", [hidden], (*shape[:2], length // 2), kernel_shape=[2], strides=[2]
            )
    return np.mean(hidden, 2)


def fold_network(network: Network) -> Network:
    """Returns a copy on the CPU in which every module that can has merged its branches and BatchNorm."""
    import torch

    merged = copy.deepcopy(network).cpu().eval()
    for module in list(merged.modules()):
        if callable(fold := getattr(module, "fold", None)):
            fold()
    return merged.to(memory_format=torch.contiguous_format)


def _export_with_torch(network: StoredNetwork, samples: Traced) -> Array:
    import torch
    from onnxscript.optimizer import optimize_ir

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists every library that isn't installed
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            fold_network(network.to_module()),
            (torch.zeros(samples.shape),),
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
            optimize=False,
        )
    assert program is not None
    optimize_ir(program.model, output_size_limit=256)  # a larger table stays a formula
    return embed_model(program.model_proto, samples, {"logits": (samples.shape[0], network.spec.classes)})[0]


def trace_logits(network: StoredNetwork, inputs: Traced, present: Array, fingerprints: Array) -> Array:
    """Adds the network. `inputs` are standardised windows, whose fingerprints the graph may have already."""
    spec, sensors = network.spec, range(inputs.shape[1])
    add_constant = partial(trace_constant, inputs.graph)
    if spec.model == "cnn":
        features = [_trace_cnn_branch(network, sensor, inputs[:, sensor]) for sensor in sensors]
    elif spec.model in DENSE_MODELS:
        fixed = [inputs[:, sensor] for sensor in sensors]
        if spec.model == "spectral" and spec.bands == BAND_COUNT:
            fixed = [fingerprints[:, sensor] for sensor in sensors]
        elif spec.model == "spectral":
            fixed = [compute_fingerprint(samples, spec.bands) for samples in fixed]
        features = [apply_dense_branch(network, sensor, fixed[sensor], add_constant) for sensor in sensors]
    else:
        return _export_with_torch(network, inputs)
    return compute_head_logits(network, features, present, add_constant)
