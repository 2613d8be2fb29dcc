"""Copies an ONNX model into a graph that is being traced: a network from torch, or a run's stored model."""

from collections.abc import Container, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tasks.array_api import Array
from tasks.export.tracing import Shape, Traced


def _infer_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Returns the shape of each tensor of known rank, with 0 for a size that is unknown or varies."""
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {
        tensor.name: tuple(dimension.dim_value for dimension in tensor.type.tensor_type.shape.dim)
        for tensor in inferred.value_info
    }


def _is_rfft(node: onnx.NodeProto, input_shape: Shape, constant_names: Container[str]) -> bool:
    """Whether a DFT node is a one-sided transform of the last axis of real (rows, ..., samples, 1)."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return (
        len(input_shape) > 2
        and all(input_shape[1:])
        and input_shape[-1] == 1
        and attributes.get("axis", 1) % len(input_shape) == len(input_shape) - 2
        and attributes.get("onesided") == 1
        and not attributes.get("inverse")
        and all(name in constant_names for name in node.input[1:] if name)
    )


def embed_model(model: onnx.ModelProto, samples: Traced, output_shapes: Mapping[str, Shape]) -> list[Traced]:
    """Applies `model` to `samples`, and returns the float32 outputs that `output_shapes` names.

    Each real Fourier transform is traced again, which replaces its DFT node by matrix products.
    """
    graph, shapes = samples.graph, _infer_shapes(model)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    names = {"": "", model.graph.input[0].name: samples.name}
    names |= {name: graph.add_constant(array) for name, array in constants.items()}
    for node in model.graph.node:
        if node.op_type == "DFT" and _is_rfft(node, shape := shapes.get(node.input[0], ()), constants):
            signal = Traced(graph, names[node.input[0]], (1, *shape[1:])).reshape(-1, *shape[1:-1])
            size = constants[node.input[1]].item() if any(node.input[1:]) else None
            spectrum = np.fft.rfft(signal, size)
            parts: Array = np.stack([spectrum.real, spectrum.imag], -1)
            names[node.output[0]] = parts.name
        else:
            output_names = graph.copy_node(node, [names[name] for name in node.input])
            names.update(zip(node.output, output_names, strict=True))
    return [Traced(graph, names[name], shape) for name, shape in output_shapes.items()]
