import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx2jax
from onnx2jax.passes.derivatives.unselected import guard_unselected
from tests.support import assert_close, assert_matches, graph, ints, normal, reference

X = np.array([-2, 0, 0.5, 200], np.float32)
W = np.array([1.5, 2, 3, 4], np.float32)
LITERALS = {"zero": np.float32(0), "one": np.float32(1), "low": np.float32(-5), "half": np.float32(0.5)}
BETWEEN = "p = Greater(x, zero) q = Less(x, one) c = And(p, q)"


def built(body, x="float[4]", **tensors):
    return graph(body, x=x, w=W, **LITERALS, **tensors)


def slopes(model, x):
    by_weights, by_x = jax.jit(jax.grad(lambda m, x: m(x).sum(), (0, 1)))(model, x)
    return by_x, by_weights.params.get("w")


def rewrites(proto):
    program = onnx2jax.compile(proto)._program
    return len(guard_unselected(program.graph, program.stored).nodes) - len(program.graph.nodes)


@pytest.mark.parametrize(
    ("arm", "value", "slope"),
    [
        ("Log(x)", np.log(0.5), 2),
        ("Sqrt(x)", 0.5**0.5, 0.5**0.5),
        ("Div(one, x)", 2, -4),
        ("Pow(x, low)", 32, -320),
        ("Exp(x)", np.exp(0.5), np.exp(0.5)),
        ("Asin(x)", np.arcsin(0.5), 0.75**-0.5),
    ],
)
def test_an_unselected_singularity_reaches_neither_input_nor_weight(arm, value, slope):
    model = assert_matches(built(f"{BETWEEN} f = {arm} t = Mul(w, f) y = Where(c, t, x)"), {"x": X})
    want = [np.float32([1, 1, 3 * slope, 1]), np.float32([0, 0, value, 0])]
    assert_close(list(slopes(model, X)), want)


STEPS = [
    *(f"{kind}({{}})" for kind in ("Log", "Sqrt", "Exp", "Reciprocal", "Tanh", "Neg")),
    *("Mul({}, w)", "Div(w, {})", "Div({}, x)", "Add(x, {})", "Pow({}, half)", "Max({}, low)"),
]


@settings(max_examples=settings.default.max_examples // 3)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.booleans())
def test_unselected_items_have_no_gradient_and_leave_the_others_alone(steps, negated):
    arm = " ".join(f"t{i + 1} = {step.format(f't{i}')}" for i, step in enumerate(["Log({})", *steps]))
    arm = arm.replace("t0", "x") + f" f = Identity(t{len(steps) + 1})"
    choice = "n = Not(c) y = Where(n, zero, f)" if negated else "y = Where(c, f, zero)"
    x, selected = np.float32([-2, 0, 1, 3]), np.array([False, False, False, True])
    model = assert_matches(built(f"c = Greater(x, one) {arm} {choice}"), {"x": x})
    alone = onnx2jax.compile(built(f"{arm} y = Identity(f)"))

    want = jax.tree.leaves(slopes(alone, np.full(4, 3, np.float32)))
    if np.isfinite(alone(np.full(4, 3, np.float32))).all() and np.isfinite(want).all():
        assert_close(jax.tree.leaves(slopes(model, x)), [np.where(selected, g, 0) for g in want])


def test_both_modes_and_second_order_are_finite():
    model = onnx2jax.compile(built("c = LessOrEqual(x, zero) t = Log(x) y = Where(c, x, t)"))
    for outer in (jax.jacfwd, jax.jacrev):
        got = jax.jit(outer(jax.grad(lambda x: model(x).sum())))(X)
        assert_close(got, np.diag(np.float32([0, 0, -4, -1 / 200**2])))


@pytest.mark.parametrize(
    ("body", "want"),
    [
        (
            "p = Greater(x, zero) q = Less(x, one) t = Log(x) u = Where(q, t, x) y = Where(p, u, x)",
            [1, 1, 2, 1],
        ),
        ("t = Log(x) n = IsNaN(t) i = IsInf(t) c = Or(n, i) y = Where(c, zero, t)", [0, 0, 2, 0.005]),
        ("a = Abs(x) t = Log(a) y = Max(t, low)", [-0.5, 0, 2, 0.005]),
        ("a = Abs(x) t = Log(a) y = Clip(t, low, one)", [-0.5, 0, 2, 0]),
        ("t = Exp(x) y = Min(half, t)", [np.exp(-2), 0, 0, 0]),
        (
            """s = ReduceSum<keepdims=0>(x) f = Greater(s, zero) y = If(f) <
                then_branch = a () => (float[4] r) { c = Greater(x, zero) t = Log(x) r = Where(c, t, zero) },
                else_branch = b () => (float[4] r) { r = Neg(x) }>""",
            [0, 0, 2, 0.005],
        ),
    ],
    ids=["nested", "nan_to_num", "max", "clip", "min", "subgraph"],
)
def test_other_ways_to_select_are_guarded_too(body, want):
    assert_close(slopes(assert_matches(built(body), {"x": X}), X)[0], np.float32(want))


def test_missing_data_does_not_reach_a_weight():
    x = np.float32([1, np.nan, 3, np.nan])
    model = assert_matches(built("c = IsNaN(x) t = Mul(x, w) y = Where(c, zero, t)"), {"x": x})
    assert_close(slopes(model, x)[1], np.float32([1, 0, 3, 0]))


def test_a_fully_masked_softmax_row_has_no_gradient():
    x = np.stack([W, np.full(4, -np.inf, np.float32)])
    body = "t = Add(x, w) s = Softmax(t) c = IsNaN(s) p = Where(c, zero, s) y = Mul(p, p)"
    model = assert_matches(built(body, x="float[?,4]"), {"x": x})
    assert_close(slopes(model, x)[1], slopes(model, x[:1])[1])


DROPPED = "s = Softmax<axis=1>(x) n = IsNaN(s) drop = Or(n, mask) y = Where(drop, zero, s)"


def test_a_softmax_keeps_its_axis_under_a_wider_condition():
    assert_matches(built(DROPPED, x="float[3,4]", mask=normal(2, 3, 4) > 0), {"x": normal(3, 4)})


def test_a_dropped_item_of_a_softmax_still_moves_the_others():
    mask, x = np.array([[False, False, True, True]]), normal(1, 4)
    model = onnx2jax.compile(built(DROPPED, x="float[1,4]", mask=mask))
    assert_close(slopes(model, x)[0], jax.grad(lambda x: (jax.nn.softmax(x) * ~mask).sum())(x))


@pytest.mark.parametrize(
    "selection", ["c = Greater(b, k) y = Where(c, k, h)", "y = Max(h, b)", "y = Clip(h, k)"]
)
@pytest.mark.parametrize("singular", ["Mod(a, b)", "Div(a, b)", "Pow(b, k)"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_int64_stays_exact_in_an_arm(selection, singular, transform):
    body = f"r = {singular} p = Mul(r, large) h = Mod(p, m) {selection}"
    constants = {"large": np.int64(1103515245), "m": np.int64(1000003), "k": np.int64(1)}
    proto = graph(body, a="int64[3]", b="int64[3]", **constants)
    feeds = {"a": ints(100000, 3, 70000), "b": ints(70001, 1, 7)}
    assert_close(transform(onnx2jax.compile(proto))(**feeds), reference(proto, feeds)[0])


def test_a_condition_may_broadcast_against_the_arm():
    body = "n = ReduceL2(x, last) c = Greater(n, zero) t = Div(x, n) u = Mul(t, w) y = Where(c, u, zero)"
    x = np.stack([np.zeros(4, np.float32), normal(4)])
    model = assert_matches(built(body, x="float[?,4]", last=ints(-1)), {"x": x})
    assert_close(slopes(model, x)[1], x[1] / np.linalg.norm(x[1]))


@pytest.mark.parametrize(
    "body",
    [
        "c = Greater(x, zero) t = Mul(x, w) y = Where(c, t, x)",
        "t = Div(x, half) y = Clip(t, zero, one)",
        "s = Shape(x) f = Cast<to=1>(s) r = Sqrt(f) t = Div(x, r) c = Greater(x, zero) y = Where(c, t, low)",
        "e = Exp(x) m = Min(e, one) n = Cast<to=7>(m) y = ConstantOfShape(n)",
    ],
)
def test_shapes_and_arms_with_no_singularity_are_left_alone(body):
    assert rewrites(built(body)) == 0


def test_a_long_run_of_selections_grows_linearly():
    step = "c{1} = Less(x{0}, one) a{1} = Exp(x{0}) b{1} = Log(x{0}) x{1} = Where(c{1}, a{1}, b{1})"
    body = " ".join(step.format(i, i + 1) for i in range(40))
    assert rewrites(built(f"x0 = Neg(x) {body} y = Neg(x40)")) < 40 * 200


@pytest.mark.parametrize(("kind", "instruction"), [("Log", " log("), ("Softmax", " exponential(")])
def test_xla_removes_the_copied_arm(kind, instruction):
    def count(body):
        return jax.jit(onnx2jax.compile(built(body))).lower(X).compile().as_text().count(instruction)

    assert count(f"t = {kind}(x) c = IsNaN(t) y = Where(c, zero, t)") == count(f"y = {kind}(x)") > 0


@pytest.mark.parametrize(
    "weights",
    ["p = Softmax(x) s = Cast<to=1>(p)", "s = LogSoftmax(x)", "p = Softmax(x) s = Add(p, p)"],
)
def test_a_masked_row_has_a_gradient_of_zero_however_its_nan_is_replaced(weights):
    proto = graph(f"{weights} n = IsNaN(s) y = Where(n, zero, s)", x="float[2,3]", zero=np.float32(0))
    x = np.float32([[1, 2, 3], [-np.inf] * 3])
    slope = jax.grad(lambda x: onnx2jax.compile(proto)(x)[:, 0].sum())(x)
    assert (slope[0] != 0).all()
    assert (slope[1] == 0).all()


def test_a_selection_that_also_chooses_a_branch_is_guarded():
    body = """l = Log(x) m = Max(l, low) s = ReduceMean<keepdims=0>(m) c = Greater(s, low) y = If(c) <
        then_branch = a () => (float[2] p) { p = Neg(m) },
        else_branch = b () => (float[2] q) { q = Abs(m) }>"""
    model = onnx2jax.compile(graph(body, x="float[2]", low=np.float32(-2)))
    assert jax.grad(lambda x: model(x).sum())(np.float32([0, 2])).tolist() == [0, -0.5]
