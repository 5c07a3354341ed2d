import numpy as np

import onnx2jax
from tests.ops.drawn import FLOATS, seeded
from tests.support import check, graph, ints, normal

_REDUCIBLE = (*FLOATS, "int32", "int64")


def without_nan(x):
    """Whether a NaN wins in ONNX Runtime depends on where it lies."""
    return np.where(np.isnan(x), np.zeros_like(x), x)


def reduction_agrees(draw, kind, x):
    axes, keepdims = draw.axes(x.ndim, 0), draw.one_of(0, 1, None)
    if draw.flag():
        draw.agrees(kind, x, axes=axes or None, keepdims=keepdims, opset=12)
    else:
        given = ints(*axes) if axes or draw.flag() else None
        draw.agrees(kind, x, given, keepdims=keepdims, noop_with_empty_axes=draw.flag(), opset=18)


@seeded
def test_sums_and_products(draw):
    kind = draw.one_of("ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare")
    shape = draw.shape(0, 3, most=2) if kind == "ReduceProd" else draw.shape()
    reduction_agrees(draw, kind, draw.tensor(shape, _REDUCIBLE, special=0.2))


@seeded
def test_extremes_and_logarithms(draw):
    kind = draw.one_of("ReduceMax", "ReduceMin", "ReduceLogSum", "ReduceLogSumExp")
    types = FLOATS if "Log" in kind else (*_REDUCIBLE, "int8", "uint8")
    reduction_agrees(draw, kind, without_nan(draw.tensor(draw.shape(), types, special=0.3)))


@seeded
def test_arg_extremes_break_ties(draw):
    x = draw.tensor(draw.shape(1, empty=0), (*FLOATS, "int32", "int8", "uint8"), special=0.3)
    attributes = {"axis": draw.axis(x.ndim), "keepdims": draw.flag(), "select_last_index": draw.flag()}
    draw.agrees(draw.one_of("ArgMax", "ArgMin"), without_nan(x).round(), **attributes)


@seeded
def test_cumulative_sums(draw):
    x = draw.tensor(draw.shape(1), _REDUCIBLE, special=0.3)
    axis = np.array(draw.axis(x.ndim), draw.one_of("int32", "int64"))
    draw.agrees("CumSum", x, axis, exclusive=draw.flag(), reverse=draw.flag())


@seeded
def test_top_k_breaks_ties(draw):
    x = draw.tensor(draw.shape(1, 3, most=7), _REDUCIBLE).round()
    axis = draw.axis(x.ndim)
    k = draw.randint(0, x.shape[axis])
    if k and x.dtype == np.float32 and draw.random() < 0.3:
        draw.agrees("TopK", x, k=k, axis=axis, outputs=2, opset=9)
    else:
        draw.agrees("TopK", x, ints(k), axis=axis, largest=draw.flag(), outputs=2)


def test_an_empty_axis_reduces_to_the_identity():
    kinds = ["Sum", "Prod", "Max", "Min", "L2", "LogSumExp"]
    body = " ".join(f"{kind} = Reduce{kind}(x, axes)" for kind in kinds)
    check(body, {"x": normal(0, 3)}, ", ".join(kinds), axes=ints(0))


def test_no_axes_mean_all_or_none():
    body = "y = ReduceL1(x, axes) z = ReduceL1<noop_with_empty_axes=1>(x, axes)"
    check(body, {"x": normal(2, 3)}, "y, z", axes=ints())


def test_an_integer_mean_truncates_and_does_not_overflow():
    x = np.int32([[2**31 - 1, 2**30, 2**30], [-7, 1, 1], [7, -1, -1], [-(2**31), -5, 0]])
    check("y = ReduceMean(x, axes)", {"x": x}, axes=ints(1))


def test_zeros_of_both_signs_tie_in_top_k():
    body = "v, y = TopK(x, k) w, z = TopK<largest=0>(x, k)"
    check(body, {"x": np.float32([-0.0, 0.0, -0.0, 0.0])}, "y, z", k=ints(3))


def test_nan_wins_a_maximum_wherever_it_lies():
    model = onnx2jax.compile(graph("y = ReduceMax<keepdims=0>(x, axes)", x="float[3,3]", axes=ints(1)))
    assert np.isnan(model(np.where(np.eye(3), np.nan, 1))).all()
