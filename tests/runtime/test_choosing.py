import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, graph, ints, normal, reference

X = normal(2, 4)
GELU = "a = Div(x, root) e = Erf(a) b = Add(e, one) c = Mul(x, b) y = Mul(c, half)"


@pytest.mark.parametrize(
    "stored", ["", "half = Constant<value_float=0.5>()", "half = Constant<value=float {0.5}>()"]
)
def test_a_listed_scalar_is_no_fixed_number_for_a_rewrite(stored):
    numbers = {"root": 2**0.5, "one": 1} | ({} if stored else {"half": 0.5})
    proto = graph(f"{stored} {GELU}", x="float[2,4]", **{name: np.float32(x) for name, x in numbers.items()})
    (want,) = reference(proto, {"x": X})
    model = onnx2jax.compile(proto, params=["half"]).with_params({"half": 1.5})

    assert_close(model(X), 3 * want)
    assert_close(jax.grad(lambda m: m(X).sum())(model).params["half"], 2 * want.sum())
    assert_close(reference(model.to_onnx(), {"x": X}), [3 * want])
    assert jax.tree.structure(onnx2jax.compile(model.to_onnx(), params=["half"])) == jax.tree.structure(model)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (["weigth"], "Nearest to 'weigth': 'weight'"),
        (["scales"], "decide a shape"),
        (["axes"], "is int64"),
        (["unread"], "no output depends"),
        (["tied"], "ties to 'weight'"),
        (["h"], "cannot take"),
        ("weight", '"learnt" or a list'),
        ({"weight": X}, "with_params"),
        ([3], "names of tensors, not int"),
    ],
)
def test_a_bad_list_is_refused(params, message):
    body = "tied = Identity(weight) h = MatMul(x, tied) r = Resize(h, , scales) y = Unsqueeze(r, axes)"
    stored = {"weight": normal(4, 4), "scales": np.float32([1, 2]), "axes": ints(0), "unread": normal(2)}
    with pytest.raises(onnx2jax.InvalidInput, match=message):
        onnx2jax.compile(graph(body, x="float[2,4]", **stored), params=params)


@pytest.mark.parametrize("params", [None, "learnt"])
@pytest.mark.parametrize("value", [0, 1, -1e5, np.nan])
def test_a_saved_file_has_the_same_params_whatever_their_values(params, value):
    proto = graph(
        "h = MatMul(x, w) a = Mul(h, g) y = Add(a, b)",
        x="float[2,4]",
        w=normal(4, 4),
        g=normal(1),
        b=normal(4),
    )
    model = onnx2jax.compile(proto, params=params)
    assert model.to_onnx() == proto and len(model.params) == 3

    saved = jax.tree.map(lambda w: np.full(w.shape, value, np.float32), model).to_onnx()
    again = onnx2jax.compile(saved, params=params)
    assert jax.tree.structure(again) == jax.tree.structure(model)
    assert again.with_params(model.params).to_onnx() == proto
