import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.core.placement import aligned
from tests.networks import dense
from tests.support import assert_close, graph, ints, normal

X = normal(3, 4)
Y = np.tanh(X @ normal(4, 2) + normal(2))


class TorchLike:
    """Like a torch tensor that requires a gradient, it converts only once detached."""

    def __init__(self, array, attached=True):
        self.array, self.attached, self.dtype = array, attached, "torch.float32"

    def detach(self):
        return TorchLike(self.array, attached=False)

    def __array__(self, dtype=None, copy=None):
        if self.attached:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad")
        return self.array


@pytest.fixture(scope="module")
def model():
    return onnx2jax.compile(dense())


@pytest.mark.parametrize(
    "x",
    [
        X.tolist(),
        tuple(X),
        list(jnp.asarray(X)),
        X.astype(np.float64),
        X.astype(">f4"),
        np.asfortranarray(X),
        np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
        jnp.asarray(X),
        TorchLike(X),
    ],
)
def test_an_input_may_come_in_any_array_form(model, x):
    assert_close(model(x), Y)


def test_whole_numbers_in_a_list_may_stand_for_floats(model):
    assert_close(model([[1, 0, 0, 0]]), np.tanh(normal(4, 2)[:1] + normal(2)))


def test_a_list_may_hold_tracers(model):
    assert_close(jax.jit(lambda x: model([x[0], x[1], x[2]]))(X), Y)


def test_inputs_go_by_position_or_name():
    model = onnx2jax.compile(graph("y = Sub(b, a)", b="float", a="float"))
    results = [model(5, 3), model(5, a=3), model(a=3, b=5), model.run({"a": 3, "b": 5})["y"]]
    assert_close(results, 4 * [np.float32(2)])


def test_an_input_with_an_initializer_is_optional_and_given_by_name():
    proto = dense()
    proto.graph.input.insert(0, onnx.helper.make_tensor_value_info("w", 1, [4, 2]))
    model = onnx2jax.compile(proto)

    assert list(model.inputs) == ["x"] and "w" in model.params
    assert_close(model(X, w=np.zeros((4, 2))), np.tanh(np.tile(normal(2), (3, 1))))
    assert_close(model(X), Y)
    with pytest.raises(onnx2jax.InvalidInput, match="got 2 inputs"):
        model(X, normal(4, 2))


def test_an_optional_input_may_set_a_shape():
    proto = graph("y = Reshape(x, s)", x="float[3,4]", s=ints(2, 6))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("s", 7, [2]))
    model = onnx2jax.compile(proto)
    assert [model(X).shape, model(X, s=[6, 2]).shape, model(X, s=[1, 12]).shape] == [(2, 6), (6, 2), (1, 12)]


@pytest.mark.parametrize("size", [16, 2**18])
def test_a_buffer_may_be_refilled_while_the_call_still_runs(size):
    body = "a = MatMul(w, w) b = MatMul(a, z) s = ReduceSum<keepdims=0>(b) y = Add(x, s) same = Identity(x)"
    model = onnx2jax.compile(graph(body, "y, same", x="float[?]", w="float[256,256]", z="float[256,256]"))
    buffer, zeros, results = aligned(np.zeros(size, np.float32)), jnp.zeros((256, 256)), []
    for value in range(8):
        buffer[:] = value
        results.append(model(buffer, zeros, zeros))
    for value, outputs in enumerate(results):
        assert_close(list(outputs), 2 * [np.full(size, value, np.float32)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(), r"'x' is missing.*float32\[batch, 4\]"),
        (lambda m: m(pixels=X), "no input 'pixels'; it takes 'x'"),
        (lambda m: m(X, x=X), "both by position and by name"),
        (lambda m: m(X, X), "got 2 inputs"),
        (lambda m: m(normal(3, 5)), r"must be float32\[batch, 4\], but has shape \[3, 5\]"),
        (lambda m: m(X[0]), r"x\[None\]"),
        (lambda m: m(X[None]), r"jax\.vmap"),
        (lambda m: m(X.astype(np.uint8)), "not uint8"),
        (lambda m: m(X > 0), "not bool"),
        (lambda m: m("picture.png"), "must be float32"),
        (lambda m: m(None), "got NoneType"),
        (lambda m: m([[1.0], [2.0, 3.0]]), "must be an array"),
        (lambda m: m({"x": X}), r"model\.run"),
        (lambda m: m.run([X]), "takes a dict"),
    ],
)
def test_a_bad_call_says_what_was_expected(model, call, message):
    with pytest.raises(onnx2jax.InvalidInput, match=message):
        call(model)


def test_a_file_fixed_at_batch_one_points_to_a_vmap_that_works():
    model = onnx2jax.compile(graph("y = Neg(x)", x="float[1,4]"))
    with pytest.raises(onnx2jax.InvalidInput, match=r"jax\.vmap\(model\)\(x\[:, None\]\)"):
        model(X)
    assert_close(jax.vmap(model)(X[:, None]), -X[:, None])


@pytest.mark.parametrize("x", [[300], np.array([-1]), jnp.array([300])])
def test_integers_that_do_not_fit_are_refused_not_wrapped(x):
    model = onnx2jax.compile(graph("y = Identity(x)", x="uint8[1]"))
    with pytest.raises(onnx2jax.InvalidInput, match="do not fit"):
        model(x)
    assert_close(model(np.array([200])), np.array([200], np.uint8))


def test_floats_are_not_truncated_to_integers():
    with pytest.raises(onnx2jax.InvalidInput, match="int64"):
        onnx2jax.compile(graph("y = Neg(x)", x="int64[1]"))([1.5])
