import pytest

import onnx2jax
from tests.support import assert_close, graph, normal


def test_every_missing_operator_is_listed_with_its_count_and_can_be_cut_away():
    model = graph("t = Neg(x) a = local.Frob(t) b = local.Frob(a) y = local.Nicate(b)", x="float[2]")
    with pytest.raises(onnx2jax.Unsupported, match=r"local.Frob \(x2\), local.Nicate \(x1\).*register_op"):
        onnx2jax.compile(model)
    assert_close(onnx2jax.compile(model, outputs="t")(normal(2)), -normal(2))


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("y = Add(x)", "input 1"),
        ("y = Neg(x, x)", "at most 1"),
        ("y = Cast(x)", "lacks the attribute 'to'"),
        ("y = Neg<gain=2>(x)", "'gain' is not supported"),
    ],
)
def test_a_node_that_does_not_fit_its_operator_is_refused_before_any_call(body, says):
    with pytest.raises(onnx2jax.Error, match=f"node 'y'.*{says}"):
        onnx2jax.compile(graph(body, x="float[2]"))
