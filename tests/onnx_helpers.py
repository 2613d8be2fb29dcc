"""Checks that an exported file keeps to what runtimes other than ONNX Runtime accept."""

from collections import defaultdict

import onnx

# Operators that exported files use, each marked as supported in onnx-tensorrt's docs/operators.md for 10.15.
PORTABLE_OPERATORS = """
    Abs Add And ArgMax BatchNormalization Cast Clip Concat Conv Cos CumSum Div Equal Erf Exp Expand Floor
    Gather GatherND Gemm Greater Identity LayerNormalization Less Log MatMul Max MaxPool Min Mod Mul Neg Not
    Or Pad Pow Range ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Round Shape Sigmoid Sin
    Slice Softmax Sqrt Squeeze Sub Transpose Unsqueeze Where
"""
ELEMENTWISE_OPERATORS = (
    "Abs Add Cast Clip Div Erf Exp Floor Log Max Min Mul Neg Pow Relu Round Sigmoid Sqrt Sub"
)


def find_misfused_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Finds constants along axis 1 that are applied to nothing but the reduction of a tensor of rank 3.

    OpenVINO 2026.5 fuses such a node into the reduction, and may then broadcast along the wrong axis.
    """
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for tensor in (*graph.input, *graph.value_info):
        shapes[tensor.name] = [dimension.dim_value for dimension in tensor.type.tensor_type.shape.dim]
    consumers, variable_names = defaultdict(list), {graph.input[0].name}
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)
        if not variable_names.isdisjoint(node.input):
            variable_names.update(node.output)
    misfused_nodes = []
    for node in graph.node:
        if not node.op_type.startswith("Reduce") or len(shapes[node.input[0]]) != 3:
            continue
        while node.output[0] in variable_names and len(consumers[node.output[0]]) == 1:
            [node] = consumers[node.output[0]]
            constant_names = [name for name in node.input if name and name not in variable_names]
            if node.op_type not in ELEMENTWISE_OPERATORS.split() or len(variable_names & {*node.input}) > 1:
                break
            for name in constant_names:
                shape = [1] * (len(shapes[node.output[0]]) - len(shapes[name])) + shapes[name]
                if [axis for axis, size in enumerate(shape) if size != 1] == [1]:
                    misfused_nodes.append(node)
    return misfused_nodes


def assert_portable(file: bytes) -> None:
    model = onnx.load_from_string(file)
    onnx.checker.check_model(model, full_check=True)
    assert not find_misfused_nodes(model)
    graph = model.graph
    assert {node.op_type for node in graph.node} <= set(PORTABLE_OPERATORS.split())
    assert all(tensor.data_type != onnx.TensorProto.INT8 for tensor in graph.initializer)
    constant_names = {tensor.name for tensor in graph.initializer}
    sample_dependent_names = {graph.input[0].name}
    for node in graph.node:
        if node.op_type.startswith("Reduce") or node.op_type in ("CumSum", "Squeeze", "Unsqueeze"):
            assert constant_names.issuperset(node.input[1:]), node
        # A tensor's size may depend on the input's shape, but not on its values.
        if node.op_type in ("Range", "Reshape", "Slice", "Expand", "Pad"):
            assert sample_dependent_names.isdisjoint(node.input[node.op_type != "Range" :]), node
        if node.op_type != "Shape" and not sample_dependent_names.isdisjoint(node.input):
            sample_dependent_names.update(node.output)
