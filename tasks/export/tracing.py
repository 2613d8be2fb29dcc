"""Records NumPy code as an ONNX graph.

A `Traced` stands in for an array, and has only a shape and a dtype. NumPy dispatches each call to it, and it
adds the matching nodes. Any function, argument or dtype that isn't implemented here raises `TracingError`.

Floats are float32. The size of an input's first axis varies at run time, and `shape` has only a nominal value
for it. So reshape it with -1, and read it with `count_rows`.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
from onnx import helper

from tasks.export.fourier import compute_rfft
from tasks.export.graph import Graph

type Shape = tuple[int, ...]
type Axes = int | tuple[int, ...] | None

FLOAT, INTEGER, BOOLEAN = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.bool_)
DTYPES = (FLOAT, INTEGER, np.dtype(np.int32), BOOLEAN)
SLICE_END = np.iinfo(np.int64).max
# Each ufunc's operator, and the dtype kinds for which the two agree.
UFUNCS: dict[np.ufunc, tuple[str, str]] = {
    np.add: ("Add", "fi"),
    np.subtract: ("Sub", "fi"),
    np.multiply: ("Mul", "fi"),
    np.divide: ("Div", "f"),
    np.negative: ("Neg", "fi"),
    np.absolute: ("Abs", "fi"),
    np.maximum: ("Max", "fi"),
    np.minimum: ("Min", "fi"),
    np.square: ("Mul", "fi"),
    np.matmul: ("MatMul", "f"),
    np.log: ("Log", "f"),
    np.exp: ("Exp", "f"),
    np.sqrt: ("Sqrt", "f"),
    np.sin: ("Sin", "f"),
    np.cos: ("Cos", "f"),
    np.floor: ("Floor", "f"),
    np.rint: ("Round", "f"),
    np.equal: ("Equal", "fi"),
    np.less: ("Less", "fi"),
    np.greater: ("Greater", "fi"),
    np.bitwise_and: ("And", "b"),
    np.bitwise_or: ("Or", "b"),
    np.invert: ("Not", "b"),
}


class TracingError(TypeError):
    """The traced code uses a NumPy feature that has no ONNX translation here."""


class Traced(NDArrayOperatorsMixin):
    """A tensor of `graph`."""

    def __init__(self, graph: Graph, name: str, shape: Sequence[int], dtype: DTypeLike = FLOAT) -> None:
        self.graph, self.name, self.shape, self.dtype = graph, name, tuple(shape), np.dtype(dtype)
        self.ndim, self.tables = len(shape), graph.tables

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Traced:
        if ufunc not in UFUNCS or method != "__call__" or keywords:
            raise TracingError(f"Can't trace np.{ufunc.__name__}.{method} with keywords {list(keywords)}.")
        return _apply_ufunc(self.graph, ufunc, operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if (handler := FUNCTIONS.get(function)) is None:
            raise TracingError(f"Can't trace np.{function.__name__}.")
        try:
            inspect.signature(handler).bind(self.graph, *arguments, **keywords)
        except TypeError as error:
            raise TracingError(f"Can't trace this call of np.{function.__name__}: {error}.") from None
        return handler(self.graph, *arguments, **keywords)

    def _reject_conversion(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TracingError(f"A traced array of shape {self.shape} has no values to convert or iterate over.")

    __array__ = __bool__ = __iter__ = _reject_conversion

    def __getitem__(self, index: Any) -> Traced:
        """Supports integers, slices with a positive step, `None` and `...`."""
        parts = list(index) if isinstance(index, tuple) else [index]
        for part in parts:
            if not _is_basic_index(part):
                raise TracingError(f"Can't trace the index {part!r}.")
        _create_placeholder(self)[index]  # raises NumPy's IndexError
        if Ellipsis in parts:
            position, indexed_count = parts.index(Ellipsis), sum(part is not None for part in parts) - 1
            parts[position : position + 1] = [slice(None)] * (self.ndim - indexed_count)
        result, axis = self, 0
        for part in parts:
            shape = _create_placeholder(result)[(*[slice(None)] * axis, part, ...)].shape
            if part is None:
                result = apply_operator("Unsqueeze", [result, [axis]], shape)
            elif not isinstance(part, slice):
                result = apply_operator("Gather", [result, int(part)], shape, axis=axis)
                continue
            elif part != slice(None):
                bounds = [[part.start or 0], [SLICE_END if part.stop is None else part.stop], [axis]]
                result = apply_operator(
                    "Slice", [result, *bounds, *([[part.step]] if part.step else [])], shape
                )
            axis += 1
        return result

    def reshape(self, *shape: int) -> Traced:
        # ONNX reads a 0 as the input's size on that axis.
        if not shape or not all(_is_integer(size) and size for size in shape):
            raise TracingError(f"Can't trace reshape{shape}; expected nonzero integers.")
        return apply_operator("Reshape", [self, list(shape)], _create_placeholder(self).reshape(shape).shape)

    def astype(self, dtype: DTypeLike) -> Traced:
        if (dtype := np.dtype(dtype)) not in DTYPES:
            raise TracingError(f"Can't trace a cast to {dtype}; expected one of {list(map(str, DTYPES))}.")
        if dtype == self.dtype:
            return self
        return apply_operator("Cast", [self], self.shape, dtype, to=helper.np_dtype_to_tensor_dtype(dtype))


@dataclass(frozen=True)
class Spectrum:
    """The result of `np.fft.rfft`. ONNX has no complex arithmetic, so only its parts can be used."""

    real: Traced
    imag: Traced


def trace_input(graph: Graph, name: str, shape: Shape) -> Traced:
    """Adds a float32 input whose first axis varies."""
    traced = Traced(graph, name, shape)
    graph.inputs.append(_describe_tensor(name, traced, is_batched=True))
    return traced


def trace_constant(graph: Graph, value: Any, dtype: DTypeLike | None = None) -> Traced:
    """Returns `value` as a tensor of `graph`, cast to `dtype` if that is given."""
    if isinstance(value, Traced):
        if value.graph is not graph:
            raise TracingError(f"The tensor {value.name!r} belongs to another graph.")
        return value if dtype is None else value.astype(dtype)
    array = np.asarray(value, dtype)
    array = array.astype(_narrow_dtype(array.dtype), copy=False)
    return Traced(graph, graph.add_constant(array), array.shape, array.dtype)


def apply_operator(
    operator: str, inputs: Sequence[Any], shape: Shape, dtype: DTypeLike | None = None, **attributes: Any
) -> Traced:
    """Adds an ONNX node whose output has `shape`, and by default the first input's dtype."""
    graph = next(value.graph for value in inputs if isinstance(value, Traced))
    tensors = [trace_constant(graph, value) for value in inputs]
    name = graph.add_node(operator, [tensor.name for tensor in tensors], **attributes)
    return Traced(graph, name, shape, tensors[0].dtype if dtype is None else dtype)


def count_rows(array: Traced) -> Traced:
    """Returns the size of the first axis at run time, as an int64 scalar."""
    return apply_operator("Shape", [array], (array.ndim,), INTEGER)[0]


def build_model(graph: Graph, outputs: Mapping[str, Any], batched: Collection[str]) -> onnx.ModelProto:
    """Builds the model. The first axis varies in the outputs that `batched` names."""
    tensors = {name: trace_constant(graph, value) for name, value in outputs.items()}
    return graph.build_model(
        [_describe_tensor(name, tensor, is_batched=name in batched) for name, tensor in tensors.items()],
        {name: tensor.name for name, tensor in tensors.items()},
    )


def _describe_tensor(name: str, tensor: Traced, *, is_batched: bool) -> onnx.ValueInfoProto:
    shape: list[str | int] = ["windows", *tensor.shape[1:]] if is_batched else [*tensor.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def _create_placeholder(tensor: Traced) -> np.ndarray:
    """Returns an array of the same shape whose elements take no memory, for NumPy to compute shapes on."""
    return np.empty(tensor.shape, np.dtype([]))


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_basic_index(part: Any) -> bool:
    if not isinstance(part, slice):
        return part is None or part is Ellipsis or _is_integer(part)
    bounds = (part.start, part.stop, part.step)
    return all(bound is None or _is_integer(bound) for bound in bounds) and (part.step or 1) > 0


def _narrow_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind != "f" and dtype not in DTYPES:
        raise TracingError(f"Can't trace the dtype {dtype}; expected one of {list(map(str, DTYPES))}.")
    return FLOAT if dtype.kind == "f" else dtype


def _require_kind(function_name: str, dtype: np.dtype, kinds: str) -> None:
    if dtype.kind not in kinds:
        raise TracingError(f"Can't trace {function_name} on the dtype {dtype}.")


def _normalise_axis(axis: Any, ndim: int) -> int:
    if not _is_integer(axis):
        raise TracingError(f"Can't trace axis={axis!r}; expected an integer.")
    return normalize_axis_index(axis, ndim)


def _cast_to_common_dtype(graph: Graph, operands: Sequence[Any]) -> list[Traced]:
    """Casts the operands to their common dtype, by NumPy's rules."""
    dtype = np.result_type(
        *(value if type(value) in (int, float) else _get_dtype(value) for value in operands)
    )
    return [trace_constant(graph, value, _narrow_dtype(dtype)) for value in operands]


def _get_dtype(value: Any) -> np.dtype:
    return value.dtype if isinstance(value, Traced) else np.asarray(value).dtype


def _compute_matmul_shape(left: Shape, right: Shape) -> Shape:
    if min(len(left), len(right)) < 2 or left[-1] != right[-2]:
        raise TracingError(f"Can't trace np.matmul of shapes {left} and {right}; expected matching matrices.")
    return (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])


def _apply_ufunc(graph: Graph, ufunc: np.ufunc, operands: Sequence[Any]) -> Traced:
    operator, kinds = UFUNCS[ufunc]
    # A Python scalar takes the dtype of the array that it meets.
    operand_types = [type(value) if type(value) in (int, float) else _get_dtype(value) for value in operands]
    dtype, *_, output_dtype = map(_narrow_dtype, ufunc.resolve_dtypes((*operand_types, None)))
    _require_kind(f"np.{ufunc.__name__}", dtype, kinds)
    tensors = [trace_constant(graph, value, dtype) for value in operands] * (2 if ufunc is np.square else 1)
    compute_shape = _compute_matmul_shape if ufunc is np.matmul else np.broadcast_shapes
    return apply_operator(
        operator, tensors, compute_shape(*(tensor.shape for tensor in tensors)), output_dtype
    )


# The handlers' parameters are those of NumPy's functions, less the unsupported ones.


def _trace_reduce(
    operator: str, graph: Graph, a: Traced, axis: Axes = None, *, keepdims: bool = False
) -> Traced:
    _require_kind(operator, a.dtype, "f")
    if not (axes := normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)):
        return a
    shape = [
        1 if index in axes else size for index, size in enumerate(a.shape) if keepdims or index not in axes
    ]
    return apply_operator(operator, [a, list(axes)], tuple(shape), keepdims=int(keepdims))


def _trace_vector_norm(graph: Graph, x: Traced, *, axis: int, keepdims: bool = False) -> Traced:
    return _trace_reduce("ReduceL2", graph, x, _normalise_axis(axis, x.ndim), keepdims=keepdims)


def _trace_arange(graph: Graph, stop: int, /, *, dtype: DTypeLike) -> Traced:
    if not _is_integer(stop) or np.dtype(dtype) != FLOAT:
        raise TracingError(
            f"Can't trace np.arange({stop!r}, dtype={dtype}); expected an integer and float32."
        )
    return apply_operator("Range", [trace_constant(graph, 0.0), float(stop), 1.0], (max(stop, 0),))


def _trace_argmax(graph: Graph, a: Traced, axis: int) -> Traced:
    _require_kind("np.argmax", a.dtype, "f")
    axis = _normalise_axis(axis, a.ndim)
    return apply_operator("ArgMax", [a], a.shape[:axis] + a.shape[axis + 1 :], INTEGER, axis=axis, keepdims=0)


def _trace_clip(graph: Graph, a: Any, a_min: Any, a_max: Any) -> Any:
    if _get_dtype(a) == FLOAT and {type(a_min), type(a_max)} <= {int, float} and a_min <= a_max:
        return apply_operator("Clip", [a, float(a_min), float(a_max)], a.shape)
    floored = a if a_min is None else np.maximum(a, a_min)
    return floored if a_max is None else np.minimum(floored, a_max)


def _trace_concatenate(graph: Graph, arrays: Sequence[Any], axis: int = 0) -> Traced:
    tensors = _cast_to_common_dtype(graph, arrays)
    axis = _normalise_axis(axis, tensors[0].ndim)
    if len(tensors) == 1:
        return tensors[0]
    shape = np.concatenate(list(map(_create_placeholder, tensors)), axis).shape
    return apply_operator("Concat", tensors, shape, axis=axis)


def _trace_cumsum(graph: Graph, a: Traced, axis: int) -> Traced:
    _require_kind("np.cumsum", a.dtype, "f")
    return apply_operator("CumSum", [a, _normalise_axis(axis, a.ndim)], a.shape)


def _trace_pad(graph: Graph, array: Traced, pad_width: Sequence[tuple[int, int]]) -> Traced:
    _require_kind("np.pad", array.dtype, "f")
    widths = np.asarray(pad_width)
    if widths.shape != (array.ndim, 2) or widths.dtype.kind != "i" or widths.min() < 0:
        raise TracingError(f"Can't trace pad_width={pad_width}; expected {array.ndim} pairs of counts.")
    return apply_operator("Pad", [array, widths.T.ravel()], tuple((widths.sum(1) + array.shape).tolist()))


def _trace_rfft(graph: Graph, a: Traced, n: int | None = None) -> Spectrum:
    if a.ndim < 2:
        raise TracingError(f"Can't trace np.fft.rfft of shape {a.shape}; expected 2 or more axes.")
    return Spectrum(*compute_rfft(a.astype(FLOAT), a.shape[-1] if n is None else n))


def _trace_stack(graph: Graph, arrays: Sequence[Any], axis: int = 0) -> Traced:
    tensors = _cast_to_common_dtype(graph, arrays)
    axis = _normalise_axis(axis, tensors[0].ndim + 1)
    return _trace_concatenate(graph, [tensor[(*[slice(None)] * axis, None)] for tensor in tensors], axis)


def _trace_swapaxes(graph: Graph, a: Traced, axis1: int, axis2: int) -> Traced:
    permutation = list(range(a.ndim))
    permutation[axis1], permutation[axis2] = permutation[axis2], permutation[axis1]
    return apply_operator("Transpose", [a], tuple(a.shape[axis] for axis in permutation), perm=permutation)


def _trace_take(graph: Graph, a: Traced, indices: Any, axis: int) -> Traced:
    indices, axis = trace_constant(graph, indices), _normalise_axis(axis, a.ndim)
    _require_kind("the indices of np.take", indices.dtype, "i")
    shape = (*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :])
    return apply_operator("Gather", [a, indices], shape, axis=axis)


def _trace_take_along_axis(graph: Graph, arr: Any, indices: Any, axis: int) -> Traced:
    """Takes whole rows of (batch, rows, columns), at indices of (batch, count, 1)."""
    array, indices = trace_constant(graph, arr), trace_constant(graph, indices)
    _require_kind("the indices of np.take_along_axis", indices.dtype, "i")
    if (array.ndim, indices.ndim, axis) != (3, 3, 1) or indices.shape[::2] != (array.shape[0], 1):
        raise TracingError(
            f"Can't trace np.take_along_axis of shapes {array.shape} and {indices.shape} on axis {axis}; "
            "expected (batch, rows, columns) and (batch, count, 1) on axis 1."
        )
    shape = (*indices.shape[:2], array.shape[2])
    return apply_operator("GatherND", [array, indices.astype(INTEGER)], shape, batch_dims=1)


def _trace_where(graph: Graph, condition: Any, x: Any, y: Any) -> Traced:
    tensors = [trace_constant(graph, condition, BOOLEAN), *_cast_to_common_dtype(graph, [x, y])]
    _require_kind("np.where", tensors[1].dtype, "fi")
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return apply_operator("Where", tensors, shape, tensors[1].dtype)


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: partial(_trace_reduce, "ReduceSum"),
    np.mean: partial(_trace_reduce, "ReduceMean"),
    np.max: partial(_trace_reduce, "ReduceMax"),
    np.min: partial(_trace_reduce, "ReduceMin"),
    np.linalg.vector_norm: _trace_vector_norm,
    np.arange: _trace_arange,
    np.argmax: _trace_argmax,
    np.clip: _trace_clip,
    np.concatenate: _trace_concatenate,
    np.cumsum: _trace_cumsum,
    np.pad: _trace_pad,
    np.fft.rfft: _trace_rfft,
    np.stack: _trace_stack,
    np.swapaxes: _trace_swapaxes,
    np.take: _trace_take,
    np.take_along_axis: _trace_take_along_axis,
    np.where: _trace_where,
}
