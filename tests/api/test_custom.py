"""A user's operators. ONNX Runtime runs the same graphs with the operator spelled out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import feeds_for, stepped, streamable
from tests.support import assert_close, graph, normal, reference

# By name: the node, the same in standard operators, and the function.
CASES = {
    "default": ("y = local.F(@)", "y = LeakyRelu<alpha=0.5>(@)", lambda x, *, k=0.5: jnp.maximum(x, k * x)),
    "attribute": ("y = local.F<k=0.0>(@)", "y = Relu(@)", lambda x, *, k=0.5: jnp.maximum(x, k * x)),
    "broadcast": ("y = local.F(b, @, one)", "p = Mul(b, @) y = Add(p, one)", lambda a, b, c: a * b + c),
    "variadic": ("y = local.F(@, b, @)", "y = Sum(@, b, @)", lambda *xs: sum(xs)),
    "omitted": ('y = local.F(@, "", b)', "y = Min(@, b)", lambda x, a=None, b=None: jnp.clip(x, a, b)),
    "omitted first": ('y = local.F("", @)', "y = Neg(@)", lambda a=None, b=None, c=None: -b),
    "outputs": (
        "p, q = local.F(@, b) y = Where(q, p, one)",
        "p = Add(@, b) q = Less(@, b) y = Where(q, p, one)",
        lambda a, b: (a + b, a < b),
    ),
    "unread output": ("p, y = local.F(@)", "y = Neg(@)", lambda x: (x, -x)),
    "integers": (
        "i = Cast<to=7>(@) j = local.F(i, s3) y = Cast<to=1>(j)",
        "i = Cast<to=7>(@) j = Mul(i, s3) y = Cast<to=1>(j)",
        lambda a, b: a * b,
    ),
}
ROWS = "first = Gather<axis=1>(x, s0) mask = Greater(first, zero) g = Compress<axis=0>(x, mask) "


def both(case, text, value, **values):
    """The model with the user's operator at `#` in `text`, and the one with standard operators."""
    node, standard, function = CASES[case]
    onnx2jax.register_op("F", domain="local", elementwise=True)(function)
    return [streamable(text.replace("#", own.replace("@", value)), **values) for own in (node, standard)]


@pytest.mark.parametrize("case", CASES)
def test_an_elementwise_operator_streams(case):
    text = "c = Conv<pads=[1,1]>(x, k3) # z = Conv<pads=[1,1]>(y, k3)"
    ours, standard = both(case, text, "c", outputs="z", b=normal(2, 1))
    stream = onnx2jax.pulsify(onnx2jax.compile(ours), axis="T", size=4)
    feeds = feeds_for(stream, 10)
    want = reference(standard, feeds)
    assert_close(stepped(stream, feeds, [want[0].shape]), want)


@pytest.mark.parametrize("case", CASES)
def test_an_elementwise_operator_follows_a_padded_axis(case):
    text = ROWS + "# z = ReduceMean(y, v0)"
    ours, standard = both(case, text, "g", outputs="z", x="float[8,3]", b=normal(3))
    x = 3 * normal(8, 3)
    assert_close([jax.jit(onnx2jax.compile(ours, bounds={"g": 8}))(x)], reference(standard, {"x": x}))


@pytest.mark.parametrize("case", CASES)
def test_an_elementwise_operator_works_after_a_convolution(case):
    values = {"x": "float[1,3,3,3]", "w": normal(3, 3, 1, 1), "b": normal(3, 1, 1)}
    ours, standard = both(case, "c = Conv(x, w) #", "c", **values)
    x = normal(1, 3, 3, 3)
    assert_close([onnx2jax.compile(ours)(x)], reference(standard, {"x": x}))


def after_convolution(node, function, outputs="y"):
    onnx2jax.register_op("F", domain="local", elementwise=True)(function)
    values = {"x": "float[1,3,3,3]", "w": normal(3, 3, 1, 1), "b": normal(3, 1, 1)}
    return onnx2jax.compile(graph(f"c = Conv(x, w) {node}", f"c, {outputs}", **values))(normal(1, 3, 3, 3))


def test_an_attribute_in_place_of_an_input_broadcasts_as_the_input_would():
    c, y = after_convolution("y = local.F<gains=[1.0, 2.0, 3.0]>(c)", lambda x, gains: x * gains)
    assert_close(y, c * jnp.array([1.0, 2.0, 3.0]))


def test_a_result_that_lacks_the_shape_of_the_broadcast_is_refused():
    with pytest.raises(onnx2jax.InvalidInput, match="elementwise=True"):
        after_convolution("y, z = local.F(c, b)", lambda x, b: (x + b, -b), "y, z")


def test_any_other_operator_never_sees_padding():
    onnx2jax.register_op("F", domain="local")(lambda x: x - x.mean(0))
    proto, x = streamable(ROWS + "y = local.F(g)", x="float[8,3]"), normal(8, 3)
    model, rows = onnx2jax.compile(proto, bounds={"g": 8}), x[x[:, 0] > 0]

    assert_close(model(x), rows - rows.mean(0))
    with pytest.raises(onnx2jax.NotStatic):
        jax.jit(model)(x)


def test_any_other_operator_does_not_stream():
    onnx2jax.register_op("Relu")(lambda x: x - x.mean())
    with pytest.raises(onnx2jax.NotStreamable, match="say so in register_op"):
        onnx2jax.pulsify(onnx2jax.compile(streamable("y = Relu(x)")), axis="T", size=4)


def test_an_operator_that_is_singular_at_the_filler_keeps_its_gradients():
    onnx2jax.register_op("F", domain="local", elementwise=True)(lambda x, w: w / (x * (x - 1)))
    x, keep, w = normal(1, 2, 9), np.arange(9) % 2 == 0, normal(2, 1)
    streamed = onnx2jax.compile(graph("y = local.F(x, w)", x="float[1,2,T]", w=w))
    proto = graph("k = Compress<axis=2>(x, keep) y = local.F(k, w)", x="float[1,2,9]", keep="bool[9]", w=w)
    padded = onnx2jax.compile(proto, bounds={"k": 9})

    slope = jax.grad(lambda model: onnx2jax.pulsify(model, axis="T", size=4).scan(x).sum())(streamed)
    assert_close(slope.params["w"], (1 / (x * (x - 1))).sum((0, 2))[:, None])
    slope = jax.jit(jax.grad(lambda model: model(x, keep).array.sum()))(padded)
    assert_close(slope.params["w"], (1 / (x * (x - 1)))[..., keep].sum((0, 2))[:, None])
