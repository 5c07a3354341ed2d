import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, assert_matches, graph, ints, normal

COMPUTED = "r = Tanh(x) total = ReduceSum<keepdims=0>(r) p = Greater(total, zero)"
X = np.float32([1, 4])


def branch(then, otherwise, condition=COMPUTED, *, results="t", **values):
    sides = f"then_branch = a () => ({results}) {{ {then} }}, else_branch = b () => (e) {{ {otherwise} }}"
    return graph(f"{condition} [choose] y = If(p) <{sides}>", x="float[N]", zero=np.float32(0), **values)


def test_a_computed_condition_stays_in_the_program():
    model = onnx2jax.compile(branch("t = Sqrt(x)", "e = Neg(x)"))
    assert "cond" in str(jax.make_jaxpr(model)(X))
    assert_close(jax.vmap(model)(np.stack([X, -X])), np.float32([[1, 2], [1, 4]]))


def test_the_dead_branch_puts_no_nan_in_a_gradient():
    model = onnx2jax.compile(branch("t = Sqrt(x)", "e = Mul(x, x)"))
    assert_close(
        jax.vmap(jax.grad(lambda x: model(x).sum()))(np.stack([X, -X])), np.float32([[0.5, 0.25], [-2, -8]])
    )
    assert_close(jax.jit(jax.hessian(lambda x: model(x).sum()))(-X), np.float32(2 * np.eye(2)))


@pytest.mark.parametrize("otherwise", ["e = Concat<axis=0>(x, x)", "m = Less(x, zero) e = Compress(x, m)"])
def test_branches_of_different_shapes_make_the_condition_static(otherwise):
    for x in (X, -X):
        model = assert_matches(branch("t = Neg(x)", otherwise), {"x": x})
    assert_close(jax.grad(lambda x: model(x).sum())(X), np.float32([-1, -1]))
    with pytest.raises(onnx2jax.NotStatic, match="'choose'"):
        jax.jit(model)(X)


def test_a_branch_that_does_not_fit_fails_only_when_it_is_taken():
    model = assert_matches(branch("t = Neg(x)", "e = MatMul(x, w)", w=normal(3, 3)), {"x": X})
    with pytest.raises(onnx2jax.InvalidInput, match="MatMul"):
        model(-X)


def test_both_branches_may_be_padded():
    select = "m{0} = {1}(x, zero) {0} = Compress(x, m{0})"
    proto = branch(select.format("t", "Greater"), select.format("e", "Less"))
    y = jax.jit(onnx2jax.compile(proto, bounds={"y": 3}))(np.float32([1, -2, -3, -4]))
    assert_close(y.trim(), np.float32([-2, -3, -4]))


def test_a_check_in_the_dead_branch_stays_quiet_under_vmap():
    proto = branch("i = Cast<to=7>(x) t = Gather(w, i)", "e = Neg(x)", w=np.float32([5, 6, 7, 8, 9]))
    model = jax.vmap(onnx2jax.compile(proto, check=True))
    assert_close(model(np.stack([X, -9 * X])), np.float32([[6, 9], [9, 36]]))
    with pytest.raises(onnx2jax.InvalidInput, match="out of range"):
        model(np.stack([9 * X, -X]))


BAD_INNER = "t = If(x) <then_branch = c () => (u) { u = Neg(x) }, else_branch = d () => (v) { v = Abs(x) }>"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (branch("t = Neg(x)", "e = Abs(x)", "p = Less(x, zero)"), r"'choose'.*single boolean, not bool\[2\]"),
        (branch("t = Neg(x)", "e = Abs(x)", "", p=ints(1)), "'choose'.*single boolean, not int64"),
        (branch("t = Neg(x) u = Abs(x)", "e = Abs(x)", results="t, u"), "'choose'.*then_branch has 2"),
        (branch(BAD_INNER, "e = Abs(x)"), r"\(If\).*single boolean, not float32"),
    ],
)
def test_a_malformed_if_is_named_with_the_cause(proto, cause, wrap):
    with pytest.raises(onnx2jax.InvalidModel, match=cause):
        wrap(onnx2jax.compile(proto))(X)
