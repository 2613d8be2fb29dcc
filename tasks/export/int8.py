"""Weights in eight bits. The file shrinks; the runtime turns them back into floats when it loads."""

from collections.abc import Mapping

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

MIN_QUANTISED_SIZE = 256  # elements; below this, the extra nodes outweigh the saving
# Weights are stored as uint8. TensorRT takes int8 only through DequantizeLinear, which ONNX Runtime would
# compute on every call.
ZERO_POINT = 128


def _quantise(weights: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Returns the integers, and a scale for each output channel."""
    scales = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True).clip(min=1e-30) / 127
    return np.rint(weights / scales).astype(np.int8), scales.astype(np.float32)


def round_to_int8(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Rounds weights before the network is scored, so that its scores are those of the exported file."""
    return {
        name: np.multiply(*_quantise(weights))
        if weights.ndim > 1 and weights.size >= MIN_QUANTISED_SIZE
        else weights
        for name, weights in arrays.items()
    }


def store_as_int8(graph: onnx.GraphProto) -> None:
    """Stores in eight bits each tensor that they hold exactly. Folding BatchNorm changes only the scales."""
    for tensor in list(graph.initializer):
        weights = numpy_helper.to_array(tensor)
        if weights.dtype != np.float32 or weights.ndim < 2 or weights.size < MIN_QUANTISED_SIZE:
            continue
        integers, scales = _quantise(weights)
        if (np.abs(integers * scales - weights) <= 1e-3 * scales).all():
            name, offset_integers = tensor.name, (integers.astype(np.int16) + ZERO_POINT).astype(np.uint8)
            tensor.CopyFrom(numpy_helper.from_array(offset_integers, f"{name}.int8"))
            graph.initializer.append(numpy_helper.from_array(scales, f"{name}.step"))
            graph.initializer.append(
                numpy_helper.from_array(np.array(ZERO_POINT, np.float32), f"{name}.zero")
            )
            for node in (
                helper.make_node("Mul", [f"{name}.sub", f"{name}.step"], [name]),
                helper.make_node("Sub", [f"{name}.cast", f"{name}.zero"], [f"{name}.sub"]),
                helper.make_node("Cast", [tensor.name], [f"{name}.cast"], to=onnx.TensorProto.FLOAT),
            ):
                graph.node.insert(0, node)


def restore_float_weights(graph: onnx.GraphProto) -> None:
    """Undoes `store_as_int8`, also in a file of format 2, whose integers are signed."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    names = {name.removesuffix(".int8") for name in tensors if name.endswith(".int8")}
    for name in names:
        integers, scales = (numpy_helper.to_array(tensors[f"{name}.{part}"]) for part in ("int8", "step"))
        zero_point = np.float32(ZERO_POINT if integers.dtype == np.uint8 else 0)
        tensors[f"{name}.int8"].CopyFrom(numpy_helper.from_array((integers - zero_point) * scales, name))
    for index in reversed(range(len(graph.node))):
        if graph.node[index].output[0].partition(".")[0] in names:
            del graph.node[index]
