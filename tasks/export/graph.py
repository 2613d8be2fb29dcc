"""Builds an ONNX graph of standard operators, node by node. Tensors are referred to by name."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 18, 8
MIN_FLOAT16_SIZE = 33  # elements; a smaller tensor saves less than its Cast node takes


class Graph:
    """Equal constants are stored once, and so are equal nodes."""

    def __init__(self) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []
        self.tables: dict[Hashable, Any] = {}  # the cache of `tasks.signal.tables.cache_table`
        self._nodes: dict[Hashable, onnx.NodeProto] = {}
        self._constants: dict[Hashable, onnx.TensorProto] = {}
        self._name_count = 0

    def _allocate_name(self) -> str:
        # Longer names would outweigh a slim model's weights.
        self._name_count += 1
        return np.base_repr(self._name_count, 36)

    def add_constant(self, value: ArrayLike) -> str:
        """Stores `value`, as float16 if it is float32 and loses nothing by that."""
        array = np.asarray(value)
        if array.dtype == np.float32 and array.size >= MIN_FLOAT16_SIZE:
            with np.errstate(over="ignore"):
                narrowed = array.astype(np.float16)
            if np.array_equal(narrowed, array):
                return self.add_node("Cast", [self.add_constant(narrowed)], to=onnx.TensorProto.FLOAT)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, self._allocate_name())
        return self._constants[key].name

    def add_node(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Adds a node with one output, and returns that output's name."""
        return self.copy_node(helper.make_node(operator, [], ["output"], **attributes), inputs)[0]

    def copy_node(self, template: onnx.NodeProto, inputs: Sequence[str]) -> list[str]:
        """Applies the operator and attributes of `template` to `inputs`, and returns the outputs' names."""
        node = helper.make_node(template.op_type, inputs, [], domain=template.domain or None)
        node.attribute.extend(template.attribute)
        if (key := (node.SerializeToString(), *map(bool, template.output))) not in self._nodes:
            node.output.extend(name and self._allocate_name() for name in template.output)
            self._nodes[key] = node
        return list(self._nodes[key].output)

    def build_model(
        self, outputs: Sequence[onnx.ValueInfoProto], sources: Mapping[str, str]
    ) -> onnx.ModelProto:
        """Builds a model of what `outputs` depend on. `sources` maps each output's name to its tensor's."""
        required_names, nodes = set(sources.values()), []
        for node in reversed(self._nodes.values()):
            if not required_names.isdisjoint(node.output):
                nodes.append(node)
                required_names.update(filter(None, node.input))
        nodes.reverse()
        nodes += [helper.make_node("Identity", [source], [name]) for name, source in sources.items()]
        constants = [tensor for tensor in self._constants.values() if tensor.name in required_names]
        return helper.make_model(
            helper.make_graph(nodes, "fedslim", self.inputs, outputs, constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="fedslim",
        )
