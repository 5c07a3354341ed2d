"""Partial evaluation: what is static, when a model traces again, and where its stages are cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime.stages import Stages
from tests.support import assert_close, assert_matches, graph, ints, normal, reference

SCALARS = {"i0": np.int64(0), "i1": np.int64(1), "f0": np.float32(0), "zero": ints(0), "rest": ints(-1)}
FLATTEN = (
    "s = Shape(x) b = Gather(s, i0) u = Unsqueeze(b, zero) t = Concat<axis=0>(u, rest) y = Reshape(x, t)"
)
DURATIONS = 'e = Exp(x) t = Einsum<equation="i->">(e) n = Cast<to=7>(t) [frames] r = Range(i0, n, i1)'
DURATIONS += " f = Cast<to=1>(r) y = Mul(f, t)"
POSITIVES = "t = Tanh(x) p = Greater(t, f0) [pick] n = NonZero(p) y = Gather(z, n)"


@pytest.fixture
def traces(monkeypatch):
    """Grows by one for each stage that is traced to its end, and so compiled."""
    calls, trace = [], Stages._trace

    def counted(*args):
        results = trace(*args)
        calls.append(None)
        return results

    monkeypatch.setattr(Stages, "_trace", counted)
    return calls


def test_a_new_shape_traces_again_and_a_new_value_does_not(traces):
    model = onnx2jax.compile(graph(FLATTEN, x="float[B,2,T]", **SCALARS))
    for count, x in [(1, normal(3, 2, 4)), (1, normal(3, 2, 4, seed=1)), (2, normal(1, 2, 5))]:
        assert_close(model(x), x.reshape(len(x), -1))
        assert len(traces) == count


@pytest.mark.parametrize("convert", [np.array, jnp.array, list])
def test_a_new_value_of_a_static_input_never_gets_an_old_answer(convert, traces):
    model = onnx2jax.compile(graph("y = Reshape(x, s)", x="float[6]", s="int64[2]"))
    for shape in [(2, 3), (3, 2), (2, 3)]:
        assert model(normal(6), convert(shape)).shape == shape
    assert len(traces) == 2


def test_changing_an_input_or_a_result_in_place_does_not_reach_the_cache():
    model, shape = onnx2jax.compile(graph("y = Reshape(x, s)", x="float[6]", s="int64[2]")), ints(2, 3)
    model(normal(6), shape)
    shape[:] = 3, 2
    assert model(normal(6), shape).shape == (3, 2)
    assert model(normal(6), ints(2, 3)).shape == (2, 3)


def test_only_what_a_shape_needs_of_an_input_is_static(traces):
    proto = graph("n = ReduceSum(mask) y = Slice(x, zero, n)", x="float[3]", mask="int64[3]", **SCALARS)
    model = onnx2jax.compile(proto)
    assert model(normal(3), ints(1, 1, 0)).shape == model(normal(3), ints(0, 1, 1)).shape == (2,)
    assert len(traces) == 1


def test_a_computed_size_cuts_a_stage_and_only_the_second_traces_again(traces):
    proto = graph(DURATIONS, x="float[2]", **SCALARS)
    model = onnx2jax.compile(proto)
    for count, x in [(2, [0.3, 0.2]), (2, [0.2, 0.3]), (3, [1, 1])]:
        assert_close([model(x)], reference(proto, {"x": np.float32(x)}))
        assert len(traces) == count


def test_other_positions_of_as_many_items_need_no_new_program(traces):
    model = onnx2jax.compile(graph(POSITIVES, x="float[3]", z="float[3]", **SCALARS))
    assert_close(model([1, -1, 1], [4, 5, 6]), np.float32([[4, 6]]))
    assert_close(model([-1, 1, 1], [4, 5, 6]), np.float32([[5, 6]]))
    assert len(traces) == 2


def test_every_kind_of_derivative_passes_through_stages():
    model, x = onnx2jax.compile(graph(DURATIONS, x="float[2]", **SCALARS)), np.float32([0.5, 0.6])
    for derive in (jax.jacfwd, jax.grad, jax.hessian):
        assert_close(derive(lambda x: model(x).sum())(x), derive(lambda x: 3 * jnp.exp(x).sum())(x))


def test_a_float_that_sets_a_shape_keeps_its_gradient():
    model = onnx2jax.compile(graph("r = Range(a, b, d) y = Mul(r, b)", a="float", b="float", d="float"))
    slopes = jax.grad(lambda *inputs: model(*inputs).sum(), (0, 1, 2))(1.0, 3.5, 1.0)
    assert_close(list(slopes), list(np.float32([10.5, 6, 10.5])))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_a_value_dependent_shape_under_jit_or_vmap_names_the_node_and_bounds(wrap):
    with pytest.raises(onnx2jax.NotStatic, match=r"'frames' \(Range\).*bounds=\{'frames': n\}"):
        wrap(onnx2jax.compile(graph(DURATIONS, x="float[2]", **SCALARS)))(normal(2))


def test_a_closed_over_input_stays_static_under_jit():
    model = onnx2jax.compile(graph("y = Reshape(x, s)", x="float[6]", s="int64[2]"))
    assert jax.jit(lambda x: model(x, [3, 2]))(normal(6)).shape == (3, 2)
    with pytest.raises(onnx2jax.NotStatic, match="close over"):
        jax.jit(model)(normal(6), ints(3, 2))


def test_what_is_computed_from_closed_over_inputs_alone_is_static_under_jit():
    model = onnx2jax.compile(graph(POSITIVES, x="float[3]", z="float[3]", **SCALARS))
    assert_close(jax.jit(lambda z: model([1, -1, 1], z))(np.float32([4, 5, 6])), np.float32([[4, 6]]))
    with pytest.raises(onnx2jax.NotStatic, match="'pick'"):
        jax.jit(lambda x: model(x, [4, 5, 6]))(normal(3))


def test_a_large_mask_stays_in_the_program():
    body = """s = Shape(x) n = Gather(s, i0) r = Range(i0, n, i1) c = Unsqueeze(r, rest) m = Less(r, c)
        e = ConstantOfShape(s) a = Where(m, x, e) y = ReduceSum(a)"""
    model = onnx2jax.compile(graph(body, x="float[T,T]", **SCALARS))
    assert len(jax.jit(model).lower(jax.ShapeDtypeStruct((1000, 1000), np.float32)).as_text()) < 30_000


def test_shape_arithmetic_works_on_symbolic_dimensions():
    body = f"{FLATTEN} r = Range(i0, b, i1) f = Cast<to=1>(r) z = Unsqueeze(f, rest) w = Add(y, z)"
    proto = graph(body, "w, s", x="float[B,2,T]", **SCALARS)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, t"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: list(onnx2jax.compile(proto)(x))))(spec)
    for x in (normal(3, 2, 4), normal(1, 2, 2)):
        assert_close(exported.call(x), reference(proto, {"x": x}))


def test_shape_arithmetic_is_exact_past_32_bits():
    body = "s = Shape(x) a = Mul(s, big) b = Div(a, half) y = Expand(f0, b)"
    assert_matches(graph(body, x="float[T]", big=ints(2**40), half=ints(2**39), **SCALARS), {"x": normal(3)})


def test_a_model_can_be_cut_at_named_tensors_around_unsupported_nodes():
    proto = graph(
        "a = local.Unknown(x) b = Relu(a) c = Add(b, z) y = local.Unknown(c)", x="float[2]", z="float[2]"
    )
    model = onnx2jax.compile(proto, inputs=["a"], outputs=["c", "b"])
    assert (list(model.inputs), list(model.outputs)) == (["a", "z"], ["c", "b"])
    assert_close(list(model(np.float32([-1, 2]), [1, 1])), [np.float32([1, 3]), np.float32([0, 2])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["nope"]}, "no such tensor"),
        ({"outputs": ["y", "y"]}, "twice"),
        ({"outputs": []}, "empty"),
    ],
)
def test_a_bad_cut_says_why(options, message):
    with pytest.raises(onnx2jax.InvalidInput, match=message):
        onnx2jax.compile(graph("y = Relu(x)", x="float[2]"), **options)


@pytest.mark.parametrize(
    ("body", "message"), [("y = Gather(a, b)", "out of range"), ("y = Div(a, c)", "by zero")]
)
def test_check_raises_in_a_plain_call_and_under_jit(body, message):
    proto = graph(f"c = Sub(b, two) {body}", a="int64[2]", b="int64[1]", two=ints(2))
    model = assert_matches(proto, {"a": ints(4, 5), "b": ints(-2)}, check=True)
    with pytest.raises(onnx2jax.InvalidInput, match=message):
        model([4, 5], [2])
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(jax.jit(model)(ints(4, 5), ints(2)))
    assert "callback" not in str(jax.make_jaxpr(onnx2jax.compile(proto))(ints(4, 5), ints(-2)))
