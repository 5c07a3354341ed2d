import math

import jax
import numpy as np
import pytest

import onnx2jax
from tests.ops.drawn import TYPES, seeded
from tests.support import assert_close, check, graph, ints, normal

_REDUCTIONS = (None, "add", "mul", "max", "min")


def index_tuples(draw, sizes, shape, *, distinct=False):
    """Indices into `sizes`, some negative, with a last axis of `len(sizes)`."""
    places, count = range(math.prod(sizes)), math.prod(shape)
    flat = draw.sample(places, count) if distinct else draw.choices(places, k=count)
    indices = np.stack(np.unravel_index(np.array(flat, int), sizes), -1).reshape(*shape, len(sizes))
    return indices - draw.between(0, 2, indices.shape) * sizes


@seeded
def test_gather(draw):
    x = draw.tensor(draw.shape(1), TYPES, special=0.2)
    axis = draw.axis(x.ndim)
    size = x.shape[axis]
    indices = draw.between(-size, size, draw.shape(0, 2), draw.one_of("int32", "int64")) if size else ints()
    draw.agrees("Gather", x, indices, axis=axis)


@seeded
def test_gather_elements(draw):
    x = draw.tensor(draw.shape(1, empty=0), TYPES)
    axis, shape = draw.axis(x.ndim), [draw.randint(1, size) for size in x.shape]
    shape[axis] = draw.randint(0, 5)
    indices = draw.between(-x.shape[axis], x.shape[axis], shape, draw.one_of("int32", "int64"))
    draw.agrees("GatherElements", x, indices, axis=axis)


@seeded
def test_gather_nd(draw):
    x = draw.tensor(draw.shape(1, empty=0), TYPES)
    batch = draw.randrange(x.ndim)
    sizes = x.shape[batch : draw.randint(batch + 1, x.ndim)]
    indices = index_tuples(draw, sizes, [*x.shape[:batch], *draw.shape(0, 2)])
    draw.agrees("GatherND", x, indices, batch_dims=batch)


@seeded
def test_scatter_elements(draw):
    reduction = draw.choice(_REDUCTIONS)
    x = draw.tensor(draw.shape(1, empty=0), ("float32", "float64", "int32", "int64") if reduction else TYPES)
    axis, shape = draw.axis(x.ndim), [draw.randint(1, size) for size in x.shape]
    indices = draw.between(-x.shape[axis], x.shape[axis], shape)
    indices = indices if reduction else indices.argsort(axis)
    kind, opset = ("Scatter", 10) if not reduction and draw.flag() else ("ScatterElements", 18)
    draw.agrees(kind, x, indices, draw.tensor(shape, x.dtype), axis=axis, reduction=reduction, opset=opset)


@seeded
def test_scatter_nd(draw):
    reduction = draw.choice(_REDUCTIONS)
    x = draw.tensor(draw.shape(1, empty=0), ("float32", "float64", "int32", "int64") if reduction else TYPES)
    depth = draw.randint(1, x.ndim)
    shape = draw.shape(0, 2, most=2) if reduction else [draw.randint(0, math.prod(x.shape[:depth]))]
    indices = index_tuples(draw, x.shape[:depth], shape, distinct=not reduction)
    draw.agrees(
        "ScatterND", x, indices, draw.tensor([*shape, *x.shape[depth:]], x.dtype), reduction=reduction
    )


@seeded
def test_reverse_sequence(draw):
    x, time = draw.tensor(draw.shape(2, empty=0), TYPES), draw.flag()
    lengths = draw.between(0, x.shape[time] + 1, [x.shape[1 - time]])
    draw.agrees("ReverseSequence", x, lengths, time_axis=time, batch_axis=1 - time)


@seeded
def test_one_hot_and_trilu(draw):
    if draw.flag():
        indices, depth = draw.between(-6, 6, draw.shape(1, 3)), np.int64(draw.randint(1, 5))
        draw.agrees("OneHot", indices, depth, draw.tensor([2]), axis=draw.axis(indices.ndim + 1))
    else:
        x = draw.tensor(draw.shape(2), ("float32", "int64", "bool"), special=0.3)
        draw.agrees("Trilu", x, draw.sometimes(draw.between(-5, 5, [])), upper=draw.flag())


@pytest.mark.parametrize("node", ["Gather(x, i)", "GatherElements(x, i)", "ScatterElements(x, i, x)"])
def test_an_index_out_of_range_raises_if_stored_or_checked(node):
    x, i = normal(2), ints(0, 2)
    with pytest.raises(onnx2jax.InvalidInput, match="out of range"):
        onnx2jax.compile(graph(f"y = {node}", x="float[2]", i="int64[2]"), check=True)(x, i)
    with pytest.raises(onnx2jax.InvalidInput, match="out of range"):
        onnx2jax.compile(graph(f"i = Constant<value_ints=[0, 2]>() y = {node}", x="float[2]"))(x)


def test_an_unchecked_gather_out_of_range_gives_nan():
    y = onnx2jax.compile(graph("y = Gather(x, i)", x="float[2]", i="int64[3]"))([1.0, 2.0], [-3, -1, 2])
    assert_close(y, np.float32([np.nan, 2, np.nan]))


@pytest.mark.parametrize(("dtype", "want"), [("float", [1, -7 / 3, 4.5]), ("int32", [1, -3, 4])])
def test_a_scattered_mean_counts_the_item_in_place(dtype, want):
    body = 'y = ScatterElements<reduction="mean">(x, i, u)'
    model = onnx2jax.compile(graph(body, x=f"{dtype}[3]", u=f"{dtype}[3]", i=ints(1, -2, 2), opset=29))
    np.testing.assert_allclose(model(np.array([1, 2, 3], dtype), np.array([-4, -5, 6], dtype)), want, 1e-6)


def test_a_scatter_can_edit_a_shape():
    body = "s = Shape(x) t = ScatterElements(s, i, u) y = Reshape(x, t)"
    check(body, {"x": normal(2, 3, 4)}, i=ints(1, 2), u=ints(12, 1))


def test_text_can_be_scattered_and_reversed():
    body = "a = ScatterND(x, i, u) y = ReverseSequence(a, n)"
    model = graph(body, x="string[2,2]", u="string[1]", i=ints(0, 1)[None], n=ints(1, 2))
    y = onnx2jax.compile(model)([["a", "b"], ["c", "d"]], ["longer"])
    assert y.tolist() == [["a", "d"], ["c", "longer"]]


def test_a_scattered_product_has_a_gradient_at_repeats_and_zeros():
    body = 'y = ScatterElements<reduction="mul">(x, i, u)'
    model = onnx2jax.compile(graph(body, u="float[4]", x=np.float32([2, 3]), i=ints(0, 0, 1, 1)))
    assert_close(jax.grad(lambda u: model(u).sum())(np.float32([0, 5, 4, 6])), np.float32([10, 0, 18, 12]))


@pytest.mark.parametrize("body", ["y = GatherElements<axis=1>(x, i)", "y = ScatterElements<axis=1>(x, i, u)"])
def test_one_row_of_indices_is_not_repeated_for_each_step_of_a_stream(body):
    model = onnx2jax.compile(graph(body, x="float[T,3]", i=ints(1)[None], u=normal(1, 1)))
    with pytest.raises(onnx2jax.NotStreamable):
        onnx2jax.pulsify(model, axis="T", size=1)
