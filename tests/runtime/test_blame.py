"""A failure inside an operator is the model's or the caller's only if something refused on purpose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.support import graph, ints, normal

BUGS = {
    "KeyError": lambda x: {}["missing"],
    "AttributeError": lambda x: x.no_such_thing,
    "IndexError": lambda x: [x][1],
    "TypeError": lambda x: jnp.sum(x, no_such_option=1),
    "ValueError": lambda x: int("one"),
    "no array": lambda x: jnp.exp(object()),
    "misused tracer": lambda x: x * float(x[0]),
}
IN_A_BRANCH = """r = Softplus(x) s = ReduceSum<keepdims=0>(r) c = Greater(s, zero) y = If(c) <
    then_branch = a () => (float[3] p) { p = Neg(x) }, else_branch = b () => (float[3] q) { q = Relu(x) }>"""
IN_A_LOOP = """r = Softplus(x) s = ReduceSum<keepdims=0>(r) c = Less(s, zero) y = Loop(, c, x) <
    body = b (int64 i, bool go, float[3] a) => (bool on, float[3] e) { on = Not(go) e = Relu(a) }>"""


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("body", ["y = Relu(x)", IN_A_BRANCH, IN_A_LOOP], ids=["node", "branch", "loop"])
def test_a_bug_of_ours_is_no_error_of_the_users(monkeypatch, bug, body):
    monkeypatch.setattr(jax.nn, "relu", BUGS[bug])
    model = onnx2jax.compile(graph(body, x="float[3]", zero=np.float32(0)))

    with pytest.raises(
        RuntimeError, match=r"\(Relu\) with inputs \(float32\[3\]\).*bug in onnx2jax"
    ) as raised:
        model(np.ones(3, np.float32))
    assert not isinstance(raised.value, onnx2jax.Error)
    assert raised.value.__cause__ is not None


@pytest.mark.parametrize("operator", ["Add", "MatMul", "Concat<axis=0>"])
@pytest.mark.parametrize("stored", [False, True])
def test_shapes_that_do_not_fit_are_the_users(operator, stored):
    feeds = {"a": normal(2, 3), "b": normal(4, 5)}
    model = onnx2jax.compile(
        graph(f"y = {operator}(a, b)", **(feeds if stored else dict.fromkeys(feeds, "float[?,?]")))
    )
    with pytest.raises(onnx2jax.InvalidInput, match=r"node 'y' .* with inputs \(float32\[2,3\], float32"):
        model.run({} if stored else feeds)


def test_a_registered_operator_may_refuse_with_a_value_error():
    @onnx2jax.register_op("Picky", domain="local")
    def picky(x):
        raise ValueError("not these")

    with pytest.raises(onnx2jax.InvalidInput, match="not these"):
        onnx2jax.compile(graph("y = local.Picky(x)", x="float[3]"))(normal(3))


def test_a_bug_in_a_registered_operator_is_called_that():
    onnx2jax.register_op("Broken", domain="local")(BUGS["KeyError"])
    with pytest.raises(RuntimeError, match="bug in the function given to register_op"):
        onnx2jax.compile(graph("y = local.Broken(x)", x="float[3]"))(normal(3))


@pytest.mark.parametrize("bug", [lambda x: [x][1], lambda x: list(zip(x, (), strict=True)), BUGS["KeyError"]])
def test_a_bug_while_folding_is_no_error_of_the_users(monkeypatch, bug):
    monkeypatch.setattr(np, "sinh", bug)
    with pytest.raises(RuntimeError, match="bug in onnx2jax"):
        onnx2jax.compile(graph("y = Sinh(c)", c=ints(1, 2)))()
