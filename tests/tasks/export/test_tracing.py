"""The tracer against NumPy: each supported operation gives NumPy's result, and any other raises."""

import numpy as np
import onnx
import pytest

from tasks.export.graph import Graph
from tasks.export.tracing import FUNCTIONS, UFUNCS, TracingError, build_model, count_rows, trace_input
from tasks.inference.runtime import open_session

SAMPLES = np.random.default_rng(0).uniform(-3, 3, (5, 4, 6)).astype(np.float32)
NOMINAL_SHAPE = (2, 4, 6)  # the graph runs on another number of rows than it is traced with


def to_integers(x):
    return (x * 3).astype(np.int64)


def stack_parts(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1)


def run_traced(function, samples=SAMPLES):
    traced = trace_input(Graph(), "x", (2, *samples.shape[1:]))
    result = function(traced)
    model = build_model(traced.graph, {"y": result}, [])
    for dimension in model.graph.output[0].type.tensor_type.shape.dim:
        dimension.Clear()
    onnx.checker.check_model(model, full_check=True)
    return result, open_session(model.SerializeToString(), threads=1).run(None, {"x": samples})[0]


def assert_matches_numpy(function, samples=SAMPLES, tolerance=1e-5):
    traced, actual = run_traced(function, samples)
    expected = function(samples)
    assert traced.shape == function(samples[:2]).shape
    assert actual.shape == expected.shape
    assert actual.dtype == traced.dtype == (np.float32 if expected.dtype.kind == "f" else expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=tolerance)


OPERANDS = {
    "f": lambda x: np.abs(x) + 0.5,
    "i": lambda x: to_integers(x),
    "b": lambda x: x > 0,
}


@pytest.mark.parametrize(
    ("ufunc", "kind"),
    [(ufunc, kind) for ufunc, (_, kinds) in UFUNCS.items() for kind in kinds if ufunc is not np.matmul],
)
def test_ufunc_matches_numpy(ufunc, kind):
    assert_matches_numpy(lambda x: ufunc(*map(OPERANDS[kind], (x, x[:, :1])[: ufunc.nin])))


CALLS = {
    **{
        reduction: [
            lambda x, reduction=reduction: reduction(x),
            lambda x, reduction=reduction: reduction(x, 0),
            lambda x, reduction=reduction: reduction(x, axis=-1, keepdims=True),
            lambda x, reduction=reduction: reduction(x, (0, 2)),
            lambda x, reduction=reduction: reduction(x, ()),
        ]
        for reduction in (np.sum, np.mean, np.max, np.min)
    },
    np.linalg.vector_norm: [lambda x: np.linalg.vector_norm(x, axis=-2, keepdims=True)],
    np.arange: [lambda x: np.arange(7, dtype=np.float32, like=x)],
    np.argmax: [lambda x: np.argmax(x, -2), lambda x: np.argmax(np.rint(x), axis=2)],
    np.clip: [
        lambda x: np.clip(x, -1, 0.5),
        lambda x: np.clip(x, None, 1),
        lambda x: np.clip(x, 1, -1),
        lambda x: np.clip(x, x[:, :1], None),
        lambda x: np.clip(to_integers(x), -1, 2.5),
    ],
    np.concatenate: [
        lambda x: np.concatenate([x, x]),
        lambda x: np.concatenate([x], 1),
        lambda x: np.concatenate((to_integers(x), x[..., :2]), axis=-1),
    ],
    np.cumsum: [lambda x: np.cumsum(x, 0), lambda x: np.cumsum(x, axis=-1)],
    np.pad: [lambda x: np.pad(x, [(0, 0), (1, 2), (0, 3)])],
    np.fft.rfft: [lambda x: stack_parts(np.fft.rfft(x)), lambda x: stack_parts(np.fft.rfft(x, n=4))],
    np.stack: [
        lambda x: np.stack([x, -x]),
        *(lambda x, axis=axis: np.stack([x, -x], axis) for axis in (1, -1, -2)),
    ],
    np.swapaxes: [lambda x: np.swapaxes(x, 0, -1)],
    np.take: [lambda x: np.take(x, [[0, -1], [2, 2]], 1), lambda x: np.take(x, 1, axis=-1)],
    np.take_along_axis: [lambda x: np.take_along_axis(x, x[:, :2, :1].astype(np.int32), 1)],
    np.where: [lambda x: np.where(x > 0, x, 1), lambda x: np.where(np.rint(x), 1, to_integers(x[:, :1]))],
}


def test_every_supported_function_has_cases():
    assert CALLS.keys() == FUNCTIONS.keys()


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_function_matches_numpy(function):
    for call in CALLS[function]:
        assert_matches_numpy(call)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x[:, ::2],
        lambda x: np.sum(x[:, 0, ::2], 1),
        lambda x: x[::2, 1:-1, 1::3],
        lambda x: x[:, -3:, :100],
        lambda x: x[:, 3:1],
        lambda x: x[-1, None, ..., np.int64(2)],
        lambda x: x[0, 1, 2],
        lambda x: x[..., None],
        lambda x: x.reshape(-1, 3, 2),
        lambda x: x @ np.swapaxes(x, 1, 2),
        lambda x: np.ones((3, 4)) @ x,
        lambda x: np.rint(np.floor(x) + 0.5),
        lambda x: to_integers(x) / 2,
        lambda x: to_integers(x) * 0.5,
        lambda x: np.sqrt(np.abs(to_integers(x))),
        lambda x: (x > 0) * x + (x > 1) * 2,
        lambda x: x.astype(bool),
        lambda x: x[..., :1] * np.arange(40.0),  # stored as float16
        lambda x: x[..., :1] * np.arange(40.0) * np.full(40, 1e6),  # too large for that
    ],
)
def test_expression_matches_numpy(expression):
    assert_matches_numpy(expression)


@pytest.mark.parametrize(
    ("length", "size"), [(2048, 2048), (1000, 1024), (2500, 8192), (502, 502), (61, 61), (300, 225)]
)
def test_rfft_matches_numpy(length, size):
    samples = np.random.default_rng(size).normal(size=(3, length)).astype(np.float32)
    assert_matches_numpy(lambda x: stack_parts(np.fft.rfft(x, size)), samples, 1e-5 * length**0.5)


def test_count_rows_is_read_at_run_time():
    assert run_traced(count_rows)[1] == len(SAMPLES)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x[:, ::-1],
        lambda x: x[:, [0, 2]],
        lambda x: x[x > 0],
        lambda x: x[True],
        lambda x: x.reshape(0, 24),
        lambda x: x.astype(np.float64),
        lambda x: x**3,
        lambda x: x * 1j,
        lambda x: (x > 0) + (x > 1),
        lambda x: to_integers(x) & 1,
        lambda x: x @ np.ones(6),
        lambda x: x + trace_input(Graph(), "x", NOMINAL_SHAPE),
        lambda x: x if x > 0 else -x,
        lambda x: list(x),
        lambda x: np.asarray(x),
        lambda x: np.add.reduce(x),
        lambda x: np.add.outer(x, x),
        lambda x: np.add(x, 1, out=x),
        lambda x: np.exp(x, dtype=np.float64),
        lambda x: np.sort(x),
        lambda x: np.sum(x > 0, 1),
        lambda x: np.sum(x, 1, np.float64),
        lambda x: np.mean(to_integers(x), 1),
        lambda x: np.mean(x, 1, where=SAMPLES[0] > 0),
        lambda x: np.max(x, 1, initial=0),
        lambda x: np.linalg.vector_norm(x, axis=1, ord=1),
        lambda x: np.arange(1, 7, dtype=np.float32, like=x),
        lambda x: np.arange(7, dtype=np.int64, like=x),
        lambda x: np.argmax(x),
        lambda x: np.argmax(x, 1, keepdims=True),
        lambda x: np.concatenate([x, x], None),
        lambda x: np.cumsum(x),
        lambda x: np.pad(x, 1),
        lambda x: np.pad(x, [(0, 0), (0, 0), (1, 1)], "edge"),
        lambda x: np.fft.rfft(x, axis=1),
        lambda x: np.fft.rfft(x, norm="ortho"),
        lambda x: np.take(x, [9], 1, mode="wrap"),
        lambda x: np.take_along_axis(x, to_integers(x), 1),
        lambda x: np.where(x > 0),
    ],
)
def test_unsupported_expression_raises(expression):
    with pytest.raises(TracingError):
        expression(trace_input(Graph(), "x", NOMINAL_SHAPE))
