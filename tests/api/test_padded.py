"""`Padded` as an input, bounds that need no `bounds=`, and the checks that run with the program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import InvalidInput, NotStatic, Padded
from tests.support import assert_close, graph, ints, normal, reference

SOFTMAX = graph("y = Softmax(x)", x="float[2,T]")
X = normal(2, 8)
LENGTHS = np.array([0, 1, 5, 8])


@pytest.fixture(scope="module")
def model():
    return onnx2jax.compile(SOFTMAX)


def with_nan(length):
    return np.where(np.arange(8) < length, X, np.float32(np.nan))


def expected(length):
    return np.pad(reference(SOFTMAX, {"x": X[:, :length]})[0], [(0, 0), (0, 8 - length)])


@pytest.mark.parametrize("length", [5, 8, np.uint8(5)], ids=repr)
@pytest.mark.parametrize("way", ["plain", "jit", "device_put"])
def test_a_padded_input_gives_a_padded_result(model, way, length):
    run = {"plain": model, "jit": jax.jit(model), "device_put": lambda x: model(jax.device_put(x))}[way]

    y = run(Padded(with_nan(length), (2, length)))

    assert y.shape == (2, length)
    assert_close(y.array, expected(length))


def test_a_narrow_size_can_go_with_a_long_array(model):
    assert jax.jit(model)(Padded(normal(2, 300), (2, np.int8(100)))).shape == (2, 100)


@pytest.mark.parametrize("each", [lambda f, xs: jax.vmap(f)(xs), jax.lax.map], ids=["vmap", "scan"])
def test_ragged_items_go_through_one_program(model, each):
    y = each(model, Padded(np.stack(list(map(with_nan, LENGTHS))), (2, LENGTHS)))

    assert_close(y.shape[1], LENGTHS)
    assert_close(y.array, np.stack(list(map(expected, LENGTHS))))


def test_a_result_can_take_the_place_of_an_input_in_a_carry(model):
    y = jax.lax.fori_loop(0, 2, lambda _, x: model(x), Padded(with_nan(5), (2, 5)))

    assert_close(y.trim(), model(model(X[:, :5])))


def test_the_padding_gets_no_gradient(model):
    got = jax.grad(lambda x: model(x).array[0, 0], allow_int=True)(Padded(with_nan(5), (2, 5)))

    assert_close(got.array, jax.grad(lambda x: model(x[:, :5])[0, 0])(X))


def test_an_input_that_is_an_output_comes_back_with_zeros():
    model = onnx2jax.compile(graph("y = Relu(x)", "x, y", x="float[2,T]"))

    assert_close(model(Padded(with_nan(5), (2, 5)))["x"].array, np.nan_to_num(with_nan(5)))


@pytest.mark.parametrize(
    "shape", [(2, 9), (2, -1), (2, 2**40), (1, 5), (5,), (2, 5.0), (2, LENGTHS), 5], ids=str
)
def test_sizes_that_do_not_fit_are_refused(model, shape):
    with pytest.raises(InvalidInput, match="size"):
        model(Padded(X, shape))


@pytest.mark.parametrize("shape", [(2, 9), (2, -1), (2,)], ids=str)
def test_trim_refuses_them_too(shape):
    with pytest.raises(InvalidInput, match="must fit its array"):
        Padded(X, shape).trim()


def test_a_result_goes_into_another_model_trimmed_if_its_sizes_are_concrete(model):
    first = graph("y = Compress<axis=1>(x, keep)", x="float[2,8]", keep="bool[8]")
    select, keep = onnx2jax.compile(first, bounds={"y": 8}), np.arange(8) < 5

    assert_close(model(select(X, keep)), expected(5)[:, :5])
    assert_close(model(jax.jit(select)(X, keep)), expected(5)[:, :5])
    assert_close(jax.jit(lambda keep: model(select(X, keep)))(keep).array, expected(5))


SELECTIONS = {
    "NonZero": "i = NonZero(m) c = Gather(x, i)",
    "Compress": "c = Compress(x, m)",
    "Unique": "r = Round(x) c = Unique(r)",
    "Slice": "n = ArgMax(x) c = Slice(x, first, n)",
    "NonMaxSuppression": """boxes = Reshape(x, by_four) s = ReduceSum(boxes, last)
        scores = Transpose<perm=[0,2,1]>(s)
        k = NonMaxSuppression(boxes, scores, last) c = GatherND(scores, k)""",
    "If": """any = ReduceMax(m) c = If(any) <then_branch = a () => (float[?] u) { u = Compress(x, m) },
        else_branch = b () => (float[?] v) { w = Not(m) v = Compress(x, w) }>""",
}


def selecting(name, then):
    stored = {"zero": np.float32(0), "first": ints(0), "last": ints(2), "by_four": ints(1, -1, 4)}
    return graph(f"m = Greater(x, zero) {SELECTIONS[name]} y = {then}(c)", x="float[N]", **stored)


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_size_that_reaches_no_output_needs_no_bound_and_no_callback(name):
    proto, xs = selecting(name, "ReduceSum"), normal(2, 12)

    exported = jax.export.export(jax.jit(jax.vmap(onnx2jax.compile(proto))))(xs)

    assert_close(exported.call(xs), np.stack([reference(proto, {"x": x})[0] for x in xs]))


@pytest.mark.parametrize("name", ["NonZero", "Compress", "Slice"])
def test_such_a_size_can_follow_a_symbolic_one(name):
    proto, spec = selecting(name, "ReduceSum"), jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), X.dtype)

    exported = jax.export.export(jax.jit(onnx2jax.compile(proto)))(spec)

    assert_close([exported.call(normal(12))], reference(proto, {"x": normal(12)}))


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_size_that_reaches_an_output_needs_a_bound(name):
    with pytest.raises(NotStatic, match="bounds="):
        jax.eval_shape(onnx2jax.compile(selecting(name, "Neg")), normal(12))


def across_devices(function):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "items")
    return jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=jax.P("items"), out_specs=jax.P("items"))


WAYS = {
    "vmap": jax.vmap,
    "jit of vmap": lambda f: jax.jit(jax.vmap(f)),
    "grad of scan": lambda f: jax.grad(lambda xs: jax.lax.map(f, xs).sum()),
    "shard_map": across_devices,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_check_calls_back_only_when_it_fails(way, monkeypatch):
    proto = graph("i = Cast<to=7>(x) g = Gather(table, i) y = Mul(g, x)", x="float[2]", table=normal(5))
    failures = []
    monkeypatch.setattr(onnx2jax.core.checks, "_fail", lambda messages, flags: failures.append(messages))
    run = WAYS[way](onnx2jax.compile(proto, check=True))

    jax.block_until_ready(run(jnp.float32([[1, 2], [3, 4]])))
    assert not failures
    try:
        jax.block_until_ready(run(jnp.float32([[1, 2], [3, 7]])))
    except InvalidInput as error:  # where the flags are concrete
        failures.append([str(error)])

    assert len(failures) == 1
    assert "out of range" in failures[0][0]


def test_numpy_gets_the_trimmed_tensor():
    assert np.asarray(Padded(np.float32([1, 2, np.nan]), [2])).tolist() == [1, 2]
