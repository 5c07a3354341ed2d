import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, assert_matches, graph, ints, normal, reference


def assignment(compute):
    """`y = x.clone(); y[x > 0] = compute(x[x > 0])`, as PyTorch exports it."""
    body = f"""
        mask = Greater(x, f0) n = NonZero(mask) at = Transpose(n) g = GatherND(x, at) {compute}
        shape = Shape(x) same = Expand(mask, shape) n2 = NonZero(same) at2 = Transpose(n2)
        flat = Reshape(v, rest) s = Shape(at2) count = Gather(s, zero) updates = Slice(flat, zero, count)
        y = ScatterND(x, at2, updates)
    """
    return graph(body, x="float[B,4]", f0=np.float32(0), zero=ints(0), rest=ints(-1))


@pytest.mark.parametrize("compute", ["v = Log(g)", "m = ReduceMean(g) d = Sub(g, m) v = Softmax(d)"])
def test_masked_assignment_is_one_program_with_no_bound_and_no_callback(compute):
    proto = assignment(compute)
    jitted = jax.jit(onnx2jax.compile(proto))
    for x in (normal(3, 4), np.abs(normal(3, 4))):
        assert_close([jitted(x)], reference(proto, {"x": x}))
    assert_close(jitted(-x), -x)
    assert "callback" not in str(jax.make_jaxpr(jitted)(x))


def test_items_outside_the_mask_put_no_nan_in_a_gradient():
    model, x = onnx2jax.compile(assignment("v = Log(g)")), np.float32([[0, 2, -1, 4]])
    assert_close(jax.jit(jax.grad(lambda x: model(x).sum()))(x), np.float32([[1, 0.5, 1, 0.25]]))


def test_masked_assignment_exports_with_a_symbolic_batch():
    proto = assignment("v = Sqrt(g)")
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), np.float32)
    exported = jax.export.export(jax.jit(onnx2jax.compile(proto)))(spec)
    assert_close([exported.call(normal(3, 4))], reference(proto, {"x": normal(3, 4)}))


def test_an_operator_that_needs_the_true_size_still_gets_it():
    assert_matches(assignment("u = Unique(g) v = Exp(u)"), {"x": normal(3, 4)})


def test_the_count_of_a_traced_mask_is_never_taken_from_stand_ins():
    body = """m = Greater(x, zero) nz = NonZero(m) i = Transpose(nz) v = GatherND(x, i) n = Size(v)
        t = HannWindow(n) k = ReduceSum(t) y = ScatterND(x, first, k)"""
    proto, x = graph(body, x="float[4]", zero=np.float32(0), first=np.int64([[0]])), np.float32([1, -2, 3, 4])
    model = assert_matches(proto, {"x": x})
    with pytest.raises(onnx2jax.NotStatic, match="HannWindow"):
        jax.jit(model)(x)


def test_a_mask_made_of_weights_has_a_gradient():
    body = """m = Greater(w, zero) nz = NonZero(m) i = Transpose(nz) v = GatherND(x, i) g = GatherND(w, i)
        u = Mul(v, g) y = ScatterND(x, i, u)"""
    proto = graph(body, x="float[4]", w=np.float32([0.5, -0.3, 0.7, -0.2]), zero=np.float32(0))
    model, x = assert_matches(proto, {"x": normal(4)}), np.float32([1, 2, 3, 4])
    for transform in (lambda f: f, jax.jit):
        assert_close(transform(jax.grad(lambda m: m(x).sum()))(model).params["w"], np.float32([1, 0, 3, 0]))


def test_one_row_of_indices_gathers_from_the_first_selected_row_alone():
    body = """
        n = NonZero(mask) at = Transpose(n) g = GatherND(x, at)
        first = GatherElements<axis=1>(g, order) v = Add(g, first) y = ScatterND(x, at, v)
    """
    proto = graph(body, x="float[5,3]", mask="bool[5]", order=ints(2, 0, 1)[None])
    assert_matches(proto, {"x": normal(5, 3), "mask": np.array([1, 0, 1, 1, 0], bool)})


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_an_empty_selection_joins_a_tensor_of_any_other_sizes(transform):
    body = """m = Greater(x, zero) nz = NonZero(m) i = Transpose(nz) at = Concat<axis=0>(i, first)
        y = ScatterND(square, at, one)"""
    constants = {"zero": np.float32(0), "one": np.float32([1]), "square": np.zeros((2, 2), np.float32)}
    proto = graph(body, x="float[3]", first="int64[?,?]", **constants)
    feeds = {"x": np.float32([-1, -2, -3]), "first": np.int64([[1, 0]])}
    assert_close([transform(onnx2jax.compile(proto))(**feeds)], reference(proto, feeds))
