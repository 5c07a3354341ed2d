import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.api.model import program_of
from tests.support import assert_close, graph, ints, normal, reference

ONES, ZEROS, X = np.ones(4, np.float32), np.zeros(4, np.float32), "float[2,4]"
ANGLES = np.arange(20)[:, None] * 0.3 ** np.arange(2)
SINUSOIDS = np.concatenate([np.sin(ANGLES), np.cos(ANGLES)], 1).astype(np.float32)
CODES = np.arange(16, dtype=np.int8).reshape(4, 4)


def f32(values):
    return np.array(values, np.float32)


def learnt(proto, **options):
    return set(onnx2jax.compile(proto, params="learnt", **options).params)


# After `h = MatMul(x, w)`. The tensors whose names start with "p" are learnt.
CASES = {
    "batch norm": (
        "y = BatchNormalization(h, p1, p2, m, v)",
        {"p1": ONES, "p2": ZEROS, "m": normal(4), "v": normal(4) ** 2},
    ),
    "batch norm spelled out": (
        "a = Sub(h, m) s = Sqrt(v) b = Div(a, s) y = Mul(b, p)",
        {"m": normal(4), "v": normal(4) ** 2, "p": ONES},
    ),
    "standardised input": ("a = Sub(x, m) b = Div(a, s) y = Add(b, h)", {"m": normal(4), "s": normal(4)}),
    "standardised by Keras": ("a = Sub(x, m) b = Mul(a, s) y = Add(b, h)", {"m": normal(4), "s": normal(4)}),
    "centred pixels": ("t = Cast<to=1>(i) a = Sub(t, m) y = Add(a, h)", {"i": "uint8[2,4]", "m": normal(4)}),
    "layer norm by tf2onnx": (
        """m = ReduceMean<keepdims=0>(h, axes) v = Abs(m)
        a = BatchNormalization(h, g, b, m, v) y = Mul(a, p)""",
        {"axes": ints(0), "g": ONES, "b": ZEROS, "p": ONES},
    ),
    "weights clamped at zero": ("y = MatMul(h, p)", {"p": np.maximum(normal(4, 40) - 0.5, 0)}),
    "a bank of filters": (
        "y = MatMul(h, f)",
        {"f": f32([np.roll([0.3, 0.9, 0.4] + [0] * 4, n) for n in range(4)])},
    ),
    "a graph's edges": (
        "y = MatMul(h, a)",
        {"a": f32([[0, 5, 0, 3], [7, 0, 0, 0], [0, 0, 0, 0], [9, 0, 0, 0]])},
    ),
    "rotary frequencies": (
        "t = Cast<to=1>(i) a = Mul(t, f) c = Cos(a) y = Mul(h, c)",
        {"i": "int64[2,1]", "f": normal(4)},
    ),
    "frequencies of a float time": (
        "a = Mul(t, f) c = Sin(a) y = Add(h, c)",
        {"t": "float[2,1]", "f": normal(4)},
    ),
    "a sine of features": ("a = Mul(h, p) y = Sin(a)", {"p": ONES}),
    "slopes of positions": (
        "t = Cast<to=1>(i) a = Mul(t, s) y = Add(h, a)",
        {"i": "int64[2,1]", "s": normal(4)},
    ),
    "positions": ("a = Gather(p, i) y = Add(h, a)", {"i": "int64[2]", "p": normal(20, 4)}),
    "sinusoids": ("a = Gather(t, i) y = Add(h, a)", {"i": "int64[2]", "t": SINUSOIDS}),
    "class token": ("a = Expand(p, s) y = Concat<axis=0>(a, h)", {"p": ZEROS, "s": ints(1, 4)}),
    "layer scale": ("y = Mul(h, p)", {"p": ONES * 1e-6}),
    "slope": ("y = PRelu(h, p)", {"p": f32([0.25])}),
    "weight norm": (
        "n = ReduceL2(p1) u = Div(p1, n) v = Mul(u, p2) y = MatMul(h, v)",
        {"p1": normal(4, 4), "p2": ONES},
    ),
    "one bias": ("a = MatMul(h, p1) y = Add(a, p2)", {"p1": normal(4, 1), "p2": f32([0])}),
    "literals": (
        "a = Add(h, e) b = Mul(a, k) y = Pow(b, n)",
        {"e": f32([1e-6]), "k": f32(0.5373), "n": f32([2])},
    ),
    "log scale": ("s = Exp(p) y = Mul(h, s)", {"p": f32(2.6592)}),
    "window mask": ("y = Add(h, m)", {"m": f32([[0, 0, -100, -100], [-100, 0, 0, 0]])}),
    "pruning mask": ("v = Mul(p, m) y = MatMul(h, v)", {"p": normal(4, 4), "m": f32(normal(4, 4) > 0)}),
    "dummy norm": ("a = LayerNormalization(h, g, b) y = Mul(a, p)", {"g": ONES, "b": ZEROS, "p": ONES}),
    "untrained norm": ("y = LayerNormalization(h, p1, p2)", {"p1": ONES, "p2": ZEROS}),
    "a norm of constants": ("g = Constant<value=float[4] {1, 1, 1, 1}>() y = LayerNormalization(h, g)", {}),
    "scales": ("v = DequantizeLinear(c, s) y = MatMul(h, v)", {"c": CODES, "s": normal(4)}),
    "scales spelled out": ("f = Cast<to=1>(c) v = Mul(f, s) y = MatMul(h, v)", {"c": CODES, "s": normal(4)}),
    "through a quantiser": (
        "c = QuantizeLinear(p, s) v = DequantizeLinear(c, s) y = MatMul(h, v)",
        {"p": normal(4, 4), "s": normal(4)},
    ),
    "in a branch": (
        """v = If<then_branch = a () => (r) { r = Transpose(p1) },
            else_branch = b () => (s) { s = Neg(p2) }>(c)
        y = MatMul(h, v)""",
        {"c": "bool", "p1": normal(4, 4), "p2": normal(4, 4)},
    ),
    "as a loop's state": (
        """y, u, z = Loop<body = b (int64 i, bool c, s, v, t) => (c, r, v, q) { r = Add(s, v) q = Add(t, r) }>
        (n, , h, p, first)""",
        {"n": np.array(2), "p": ZEROS, "first": ZEROS},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_learnt(case):
    body, values = CASES[case]
    proto = graph(f"h = MatMul(x, w) {body}", x=X, w=normal(4, 4, seed=1), **values)
    assert learnt(proto) == {"w", *(name for name in values if name.startswith("p"))}


def test_weights_in_constant_nodes_are_learnt():
    proto = graph("h = MatMul(x, w) a = Mul(h, g) y = Add(a, b)", x=X, w=normal(4, 4), g=ONES, b=normal(4))
    for tensor in proto.graph.initializer:
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    proto.graph.ClearField("initializer")
    assert learnt(proto) == {"w", "g", "b"}


@pytest.mark.parametrize("seed", range(10))
def test_drawn_weights_never_pass_for_tables(seed):
    rng = np.random.default_rng(seed)
    rows, spread = rng.integers(2, 40), 10.0 ** rng.integers(-4, 1)
    values = {"w": rng.normal(0, spread, (4, rows)), "g": rng.normal(1, spread, rows), "b": rng.random(rows)}
    proto = graph("h = MatMul(x, w) a = Mul(h, g) y = Add(a, b)", x=X, **jax.tree.map(f32, values))
    assert learnt(proto) == set(values)


@pytest.mark.parametrize("merged", ["v = Identity(g) m = Identity(b) @(x, g, b, m, v)", "@(x, g, b, b, g)"])
def test_statistics_merged_with_weights_stay_fixed(merged):
    body, x = merged.replace("@", "y = BatchNormalization<epsilon=0.0>"), normal(2, 4)
    model = jax.tree.map(
        lambda w: w + 2, onnx2jax.compile(graph(body, x=X, g=ONES, b=ZEROS), params="learnt")
    )
    assert_close(model(x), 3 * x + 2)
    assert_close(reference(model.to_onnx(), {"x": x}), [3 * x + 2])
    assert jax.tree.structure(onnx2jax.compile(model.to_onnx(), params="learnt")) == jax.tree.structure(model)


def test_merged_gains_part_and_tied_matrices_do_not():
    body = "k = Identity(g) v = Identity(w) a = MatMul(x, w) b = Mul(a, g) c = MatMul(b, v) y = Mul(c, k)"
    assert learnt(graph(body, x=X, g=ONES, w=normal(4, 4))) == {"w", "g", "k"}


def test_a_cut_decides_as_the_whole_does():
    body = "a = Mul(x, f) c = Cos(a) h = MatMul(c, w) y = Unknown(h, h)"
    proto = graph(body, x=X, f=normal(4), w=normal(4, 4))
    assert (learnt(proto, outputs="a"), learnt(proto, outputs="h")) == (set(), {"w"})


@pytest.mark.parametrize("params", ["learnt", ["b"], []])
def test_frozen_weights_are_tuned_like_params(params):
    body = """c = Conv(x, k) n = BatchNormalization(c, g, b, m, v) u = Mul(w1, s)
        p = MatMul(n, w2) q = MatMul(n, w3) r = MatMul(n, u) y = Sum(p, q, r)"""
    vectors = {name: normal(4, seed=seed) ** 2 for seed, name in enumerate("gbmvs")}
    matrices = {f"w{seed}": normal(4, 4, seed=seed) for seed in (1, 2, 3)}
    proto, x = graph(body, x="float[1,2,4]", k=normal(4, 2, 1), **vectors, **matrices), normal(1, 2, 4)
    models = onnx2jax.compile(proto, params=params), onnx2jax.compile(proto)
    ours, default = ([n.op.name for n in program_of(m).lowered().stages.graph.nodes] for m in models)
    assert ours == default and "BatchNormalization" not in ours
    assert_close([models[0](x)], reference(proto, {"x": x}), atol=1e-4)


@pytest.mark.parametrize(("params", "is_folded"), [(["g", "b"], False), (["k", "g"], True)])
def test_a_trained_norm_is_not_folded_into_a_frozen_kernel(params, is_folded):
    vectors = {name: normal(4, seed=seed) ** 2 for seed, name in enumerate("gbmv")}
    body = "c = Conv(x, k) y = BatchNormalization(c, g, b, m, v)"
    proto, x = graph(body, x="float[1,2,4]", k=normal(4, 2, 1), **vectors), normal(1, 2, 4)
    model = onnx2jax.compile(proto, params=params)
    assert (len(program_of(model).lowered().stages.graph.nodes) == 1) == is_folded
    assert_close([model(x)], reference(proto, {"x": x}), atol=1e-4)
