"""What one diagnosis costs: operations, time and memory, on one thread."""

import time
from collections.abc import Callable
from statistics import median

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tasks.inference.runtime import open_session

WARM_UP_RUNS, TIMED_RUNS = 30, 300
MAX_TIMING_SECONDS = 1.0  # a large network is timed over fewer runs
VIEW_OPERATORS = ("Reshape", "Squeeze", "Unsqueeze", "Identity")  # these share their input's memory


def measure_latency_us(run: Callable[[], object]) -> float:
    """Returns the median duration of `run()` in microseconds, after a warm-up."""
    times: list[float] = []
    for runs in (WARM_UP_RUNS, TIMED_RUNS):
        times, deadline = [], time.perf_counter() + MAX_TIMING_SECONDS
        while len(times) < runs and (start := time.perf_counter()) < deadline:
            run()
            times.append(time.perf_counter() - start)
    return median(times) * 1e6


def _build_feed(model: onnx.ModelProto, window_count: int) -> dict[str, np.ndarray]:
    [port] = model.graph.input
    sizes = [dimension.dim_value for dimension in port.type.tensor_type.shape.dim[1:]]
    return {port.name: np.random.default_rng(0).random((window_count, *sizes), np.float32)}


def measure_onnx_latency_us(model: bytes, window_count: int = 1) -> float:
    """Returns the median microseconds of one call with `window_count` random windows, on one thread."""
    session, feed = open_session(model, threads=1), _build_feed(onnx.load_from_string(model), window_count)
    return measure_latency_us(lambda: session.run(None, feed))


def _describe_tensors(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns an array with each tensor's shape and dtype in a call on `feed`. They take no memory."""
    probe = onnx.shape_inference.infer_shapes(model)
    graph, names = probe.graph, [name for node in model.graph.node for name in node.output if name]
    dtypes = {
        tensor.name: helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
        for tensor in (*graph.value_info, *graph.output)
    }
    del graph.output[:]
    graph.node.extend(helper.make_node("Shape", [name], [f"{name}.shape"]) for name in names)
    graph.output.extend(onnx.ValueInfoProto(name=f"{name}.shape") for name in names)
    shapes = open_session(probe.SerializeToString(), threads=1, optimised=False).run(None, feed)
    computed = {
        name: np.broadcast_to(np.zeros((), dtypes[name]), shape)
        for name, shape in zip(names, shapes, strict=True)
    }
    return feed | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer} | computed


def _count_flops(node: onnx.NodeProto, values: dict[str, np.ndarray]) -> int:
    if node.op_type not in ("Conv", "MatMul", "Gemm"):
        return 0
    first, second = (values[name] for name in node.input[:2])
    return 2 * values[node.output[0]].size * (second[0].size if node.op_type == "Conv" else first.shape[-1])


def measure_cost(file: bytes, window_count: int = 1) -> dict[str, float]:
    """Measures one call with `window_count` windows.

    `flops` counts matrix products and convolutions. `memory_bytes` is the weights, the tables that the
    runtime works out when it loads, and the peak size of the intermediate results.
    """
    model = onnx.load_from_string(file)
    feed = _build_feed(model, window_count)
    values, buffer_of = _describe_tensors(model, feed), {name: name for name in feed}
    dynamic_nodes = []  # the nodes that depend on the input
    for node in model.graph.node:
        if not buffer_of.keys().isdisjoint(node.input):
            dynamic_nodes.append(node)
            shared = buffer_of.get(node.input[0]) if node.op_type in VIEW_OPERATORS else None
            buffer_of |= {name: shared or name for name in node.output if name}
    constants = {name for node in dynamic_nodes for name in node.input if name and name not in buffer_of}
    last_use = {
        buffer_of[name]: step
        for step, node in enumerate(dynamic_nodes)
        for name in node.input
        if name in buffer_of
    }
    live, peak = set(feed), 0
    for step, node in enumerate(dynamic_nodes):
        live |= {buffer_of[name] for name in node.output if name}
        peak = max(peak, sum(values[name].nbytes for name in live))
        live = {name for name in live if last_use.get(name, len(dynamic_nodes)) > step}
    return {
        "flops": sum(_count_flops(node, values) for node in dynamic_nodes),
        "latency_us": round(measure_onnx_latency_us(file, window_count), 1),
        "memory_bytes": peak + sum(values[name].nbytes for name in constants),
        "onnx_bytes": len(file),
    }
