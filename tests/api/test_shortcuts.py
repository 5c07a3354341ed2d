"""A repeated call takes a shortcut, which must keep every check and behaviour of the first."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from onnx2jax.core.placement import aligned
from onnx2jax.runtime import programs
from tests.support import assert_close, graph, ints, normal, reference

SCALED = graph("y = Mul(x, w)", x="float[N,3]", w=normal(3))
X = normal(2, 3)
Y = X * normal(3)


def warmed(proto, feeds, **options):
    model = onnx2jax.compile(proto, **options)
    for _ in range(2):
        model.run(feeds)
    return model


@pytest.fixture
def long_calls(monkeypatch):
    """The calls that went the long way."""
    calls, in_full = [], onnx2jax.Model._evaluate_in_full

    def counted(*arguments):
        calls.append(arguments)
        return in_full(*arguments)

    monkeypatch.setattr(onnx2jax.Model, "_evaluate_in_full", counted)
    return calls


@pytest.mark.parametrize("form", [np.asarray, jnp.asarray, np.float64])
def test_only_the_first_call_goes_the_long_way(form, long_calls):
    model = warmed(SCALED, {"x": form(X)})

    assert_close([model(form(2 * X))], [2 * Y])
    assert len(long_calls) == 1


def test_the_caller_may_overwrite_an_input_at_once():
    proto = graph("p = MatMul(x, x) y = MatMul(p, x)", x="float[192,192]")
    x = aligned(np.eye(192, dtype=np.float32))
    model = warmed(proto, {"x": x})

    y = model(x)
    x[...] = 0

    assert_close([y], [np.eye(192, dtype=np.float32)])


def test_an_input_that_decides_a_shape_or_a_branch_still_does(long_calls):
    branches = "then_branch = t () => (a) { a = Neg(r) }, else_branch = e () => (b) { b = Abs(r) }"
    proto = graph(
        f"r = Reshape(x, shape) y = If<{branches}>(flag)", x="float[2,3]", shape="int64[2]", flag="bool"
    )
    model = onnx2jax.compile(proto, buckets=False)
    for _ in range(3):
        long_calls.clear()
        for shape, flag in [((3, 2), True), ((1, 6), True), ((3, 2), False)]:
            feeds = {"x": X, "shape": ints(*shape), "flag": np.array(flag)}
            assert_close(list(model.run(feeds).values()), reference(proto, feeds))
    assert not long_calls


@pytest.mark.parametrize("count", [2, 100])
def test_integers_past_32_bits_stay_exact(count):
    proto = graph("y = Transpose(i)", i=f"int64[{count}]")
    model = warmed(proto, {"i": np.arange(count)})
    large = np.arange(count) + 2**32

    for i in (large, large, np.arange(count)):
        np.testing.assert_array_equal(model(i), i)


def test_integers_that_do_not_fit_the_declared_type_are_refused():
    model = warmed(graph("y = Abs(i)", i="int8[1]"), {"i": ints(5)})

    with pytest.raises(onnx2jax.InvalidInput, match="do not fit"):
        model(ints(300))


def test_a_python_number_is_an_input_like_any_other(long_calls):
    model = warmed(graph("y = Mul(x, k)", x="float[2,3]", k="float"), {"x": X, "k": 2})

    assert_close([model(X, 3)], [3 * X])
    assert len(long_calls) == 1
    with pytest.raises(onnx2jax.InvalidInput, match="cast it"):
        model(X, np.int64(3))


def test_a_failed_check_raises_and_spoils_no_later_call():
    proto = graph("y = Gather(x, i)", x="float[2,3]", i="int64[1]")
    model = warmed(proto, {"x": X, "i": ints(1)}, check=True)

    with pytest.raises(onnx2jax.InvalidInput, match="out of range"):
        model(X, ints(2))
    assert_close([model(X, ints(0))], [X[:1]])


def test_x64_and_the_default_device_keep_their_effect():
    model = warmed(graph("y = Transpose(i)", i="int64[1]"), {"i": ints(1)})
    other = jax.devices()[1]

    for _ in range(3):
        with jax.enable_x64(True):
            assert model(ints(1)).dtype == np.int64
        with jax.default_device(other):
            assert model(ints(1)).devices() == {other}
        assert model(ints(1)).dtype == np.int32
        assert model(jax.device_put(np.int32([1]), other)).devices() == {other}


def test_a_model_that_needs_64_bits_gets_them_each_time(long_calls):
    proto = graph("y = Mul(i, i)", i="int64[1]")
    model = warmed(proto, {"i": ints(3)})

    assert model(ints(2**20)).tolist() == [2**40]
    assert model(ints(3)).dtype == np.int32
    assert len(long_calls) == 1


def test_transformations_and_meshes_see_the_call():
    model = warmed(SCALED, {"x": X})

    assert jax.make_jaxpr(lambda: model(X))().eqns
    with jax.disable_jit():
        assert_close([model(X)], [Y])
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        assert len(model(X).devices()) == 2


def test_each_key_gives_its_own_draw():
    proto = graph("y = RandomNormalLike(x)", x="float[2,3]")
    model = warmed(proto, {"x": X})

    first, second, again = (model(X, rng=jax.random.key(seed)) for seed in (1, 2, 1))

    assert (first == again).all()
    assert (first != second).all()


def test_maps_are_made_anew_for_each_call(long_calls):
    proto = graph("s = Softmax(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5, 6]>(s)", x="float[N,3]")
    model = warmed(proto, {"x": X})

    rows = model(-X)

    assert [list(row) for row in rows] == [[4, 5, 6]] * 2
    assert_close([np.float32([list(row.values()) for row in rows])], [np.asarray(jax.nn.softmax(-X))])
    assert len(long_calls) == 1


def test_a_program_that_is_in_use_stays_in_the_cache(monkeypatch, long_calls):
    monkeypatch.setattr(programs, "KEPT_PROGRAMS", 2)
    model = warmed(SCALED, {"x": X}, buckets=False)
    for rows in (3, 4, 5):
        model(normal(rows, 3))
        model(X)
    assert len(long_calls) == 4

    assert_close([model(normal(3, 3))], [normal(3, 3) * normal(3)])  # and one that has left it comes back


def test_threads_get_their_own_results():
    model = warmed(SCALED, {"x": X})
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: model(k * X), map(np.float32, range(64))))

    assert_close(results, [k * Y for k in range(64)])


_STAGED = graph(
    "m = ReduceMean(x) t = Slice(x, zero, n) above = Greater(x, m) where = NonZero(above) size = Shape(x)",
    "m, t, where, size",
    x="float[N]",
    n="int64[1]",
    zero=ints(0),
)
_STAGED_MODEL = onnx2jax.compile(_STAGED)


@given(st.integers(5, 6), st.integers(2, 4), st.integers(0, 3))
def test_any_sequence_of_sizes_and_values_agrees(length, count, seed):
    feeds = {"x": normal(length, seed=seed), "n": ints(count)}
    with warnings.catch_warnings(action="ignore", category=onnx2jax.RecompileWarning):
        assert_close(list(_STAGED_MODEL.run(feeds).values()), reference(_STAGED, feeds))
