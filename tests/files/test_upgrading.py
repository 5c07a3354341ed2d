"""The expected values follow the text of the old opsets, which ONNX Runtime does not implement."""

import pickle

import jax
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx2jax
from onnx2jax.files import load
from onnx2jax.files.opsets import OLDEST, has_changed
from tests.support import assert_close, declared, graph, ints, normal, reference

X, OTHER, C = normal(2, 3, 3, 3), normal(2, 3, 3, 3, seed=1), normal(3)
BY_CHANNEL = C[:, None, None]
POSITIVE = abs(X) + 0.5
STATISTICS = {"s": C, "b": normal(3, seed=1), "m": normal(3, seed=2), "v": abs(normal(3, seed=3))}


def old(body, opset, outputs="y", **values):
    """As exporters wrote it then: IR version 3, with every initializer as an input too."""
    model = graph(body, outputs, opset=opset, **values)
    model.ir_version = 3
    for x in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    return model


def assert_gives(want, body, opset, x=X, **stored):
    """Both as it is loaded, and in ONNX Runtime as it is saved."""
    model = onnx2jax.compile(old(body, opset, f"{declared(want)} y", x=declared(x), **stored))
    assert_close(model(x), want)
    onnx.checker.check_model(saved := model.to_onnx(), full_check=True)
    assert_close(reference(saved, {"x": x}), [want])


def normalised(x):
    s, b, m, v = (term[:, None, None] for term in STATISTICS.values())
    return (x - m) / np.sqrt(v + 1e-5) * s + b


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))


UNARY = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Clip": lambda x: x,
    "Elu": lambda x: x,
    "Exp": np.exp,
    "Floor": np.floor,
    "HardSigmoid": lambda x: np.minimum(0.2 * x + 0.5, 1),
    "LeakyRelu": lambda x: x,
    "Log": np.log,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: x,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
VARIADIC = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add, "Mean": lambda a, b: (a + b) / 2}
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}
COMPARISONS = {"Equal": np.equal, "Greater": np.greater, "Less": np.less}
LOGIC = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
PADS = [(0, 0), (0, 0), (1, 0), (2, 1)]
W = normal(4, 3)
CASES = {
    "AveragePool<kernel_shape=[2,2], pads=[1,1,0,1], strides=[1,3]>(x)": (
        6,
        np.nanmean(windows(np.pad(X, [*PADS[:3], (1, 1)], constant_values=np.nan)), (4, 5))[..., ::3],
        {},
    ),
    "BatchNormalization<is_test=1>(x, s, b, m, v)": (6, normalised(X), STATISTICS),
    "BatchNormalization<is_test=1, spatial=0>(x, s, b, m, v)": (6, normalised(X), STATISTICS),
    "BatchNormalization<consumed_inputs=[0,0,0,1,1]>(x, s, b, m, v)": (1, normalised(X), STATISTICS),
    'Cast<to="INT32">(x)': (5, X.astype(np.int32), {}),
    "Clip<min=-0.5, consumed_inputs=[0]>(x)": (1, np.maximum(X, -0.5), {}),
    "Concat(x, b)": (3, np.concatenate([X, OTHER], 1), {"b": OTHER}),
    "Concat<axis=0>(x, b)": (1, np.concatenate([X, OTHER]), {"b": OTHER}),
    "Dropout<is_test=1, ratio=0.5, consumed_inputs=[0]>(x)": (1, X, {}),
    "Dropout<is_test=0, ratio=0.0>(x)": (6, X, {}),
    "Dropout(x)": (6, X, {}),
    "Gemm<broadcast=1, alpha=2.0, transA=1>(x, w, c)": (6, 2 * W.T @ W + C, {"x": W, "w": W, "c": C}),
    "Gemm<transB=1>(x, w, c)": (1, W @ W.T + normal(4, 4), {"x": W, "w": W, "c": normal(4, 4)}),
    "GlobalLpPool<p=1.0>(x)": (1, abs(X).sum((2, 3), keepdims=True), {}),
    "InstanceNormalization<consumed_inputs=[0]>(x, s, s)": (
        1,
        ((X - X.mean((2, 3), keepdims=True)) / np.sqrt(X.var((2, 3), keepdims=True) + 1e-5) + 1) * BY_CHANNEL,
        {"s": C},
    ),
    "LpPool<p=3.0, kernel_shape=[2,2]>(x)": (1, np.cbrt((abs(windows(X)) ** 3).sum((4, 5))), {}),
    "Pad<paddings=[0,0,1,2,0,0,0,1], value=2.0>(x)": (1, np.pad(X, PADS, constant_values=2), {}),
    "PRelu(x, slopes)": (6, np.where(X < 0, BY_CHANNEL * X, X), {"slopes": C}),
    "PRelu(x, spread)": (6, np.where(X < 0, BY_CHANNEL * X, X), {"spread": BY_CHANNEL}),
    "PRelu(x, whole)": (6, np.where(X < 0, OTHER * X, X), {"whole": OTHER}),
    "PRelu<consumed_inputs=[0]>(x, one)": (1, np.where(C < 0, C[0] * C, C), {"x": C, "one": C[:1]}),
    "Reshape<shape=[0,-1,3]>(x)": (4, X.reshape(2, 9, 3), {}),
    "Selu(x)": (5, 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X)), {}),
    "Tile(x, counts)": (5, np.tile(X, [1, 2, 1, 3]), {"counts": ints(1, 2, 1, 3)}),
    "Upsample<height_scale=2.0, width_scale=3.0>(x)": (6, X.repeat(2, 2).repeat(3, 3), {}),
    'Upsample<height_scale=1.0, width_scale=2.0, mode="bilinear">(x)': (
        1,
        (X[..., [0, 0, 1, 1, 2, 2]] + X[..., [0, 1, 1, 2, 2, 2]]) / 2,
        {},
    ),
}


def test_every_operator_that_changed_is_tried():
    names = {x.name for x in onnx.defs.get_all_schemas_with_history() if x.since_version < OLDEST}
    tried = {call.partition("(")[0].partition("<")[0] for call in CASES}
    tried |= {*UNARY, *VARIADIC, *ARITHMETIC, *COMPARISONS, *LOGIC, *GATES, "Split"}

    assert {name for name in names if has_changed(name, 1)} == tried


@pytest.mark.parametrize("call", CASES)
def test_an_old_form(call):
    opset, want, values = CASES[call]
    assert_gives(want, f"y = {call}", opset, **values)


def test_consumed_inputs_mean_nothing():
    calls = {name: f"{name}<consumed_inputs=[0]>(x)" for name in UNARY}
    calls |= {name: f"{name}<consumed_inputs=[0,0]>(x, b)" for name in VARIADIC}
    body = " ".join(f"{name}_ = {call}" for name, call in calls.items())
    want = [f(POSITIVE) for f in UNARY.values()] + [f(POSITIVE, OTHER) for f in VARIADIC.values()]
    joined = f"y = Concat<axis=0>({', '.join(f'{name}_' for name in calls)})"

    assert_gives(np.concatenate(want), f"{body} {joined}", 1, POSITIVE, b=OTHER)


@pytest.mark.parametrize("name", [*ARITHMETIC, *COMPARISONS, *LOGIC])
def test_the_second_input_broadcasts_from_its_axis(name):
    x, b = (POSITIVE, C) if name in ARITHMETIC else (X > 0, np.array([True, False, False]))
    if name in COMPARISONS:
        x, b = (a.astype(np.int32 if name == "Equal" else np.float32) for a in (X.round(), ints(1, -1, 0)))
    want = (ARITHMETIC | COMPARISONS | LOGIC)[name](x, b[:, None, None])

    assert_gives(want, f"y = {name}<broadcast=1, axis=1>(x, b)", 1, x, b=b)


@settings(max_examples=settings().max_examples // 2)
@given(rank=st.integers(1, 4), data=st.data())
def test_any_run_of_axes_broadcasts_whatever_is_declared(rank, data):
    """All sizes are equal, so that a wrong axis would raise no error."""
    count = data.draw(st.integers(0, rank))
    axis = data.draw(st.none() | st.integers(0, rank - count))
    x, b = normal(*[2] * rank), normal(*[2] * count, seed=1)
    call = "Sub<broadcast=1>" if axis is None else f"Sub<broadcast=1, axis={axis}>"
    types = (
        {"x": declared(x), "b": declared(b)} if data.draw(st.booleans()) else dict.fromkeys("xb", "float[]")
    )
    model = onnx2jax.compile(old(f"y = {call}(x, b)", 6, **types))

    trailing = 0 if axis is None else rank - count - axis
    assert_close(model(x, b), x - b.reshape(b.shape + (1,) * trailing))


def test_an_axis_counts_without_the_broadcast_flag():
    assert_gives(X + BY_CHANNEL, "y = Add<axis=1>(x, b)", 6, b=C)


def test_axes_that_run_past_the_end_are_refused():
    with pytest.raises(onnx2jax.InvalidModel, match=r"node 'y'.*\[3, 3\] does not fit .* from axis 3"):
        onnx2jax.compile(old("y = Add<broadcast=1, axis=3>(x, b)", 6, x=declared(X), b=normal(3, 3)))


def test_stale_shapes_do_not_decide_the_axes():
    model = old("r = Neg(x) y = Add<broadcast=1, axis=1>(r, b)", 6, "y, float[2,3] r", x=declared(X), b=C)
    model.graph.value_info.append(model.graph.output[1])
    assert_close(onnx2jax.compile(model, outputs=["y"])(X), BY_CHANNEL - X)


def test_an_input_of_another_rank_than_declared_is_refused():
    model = onnx2jax.compile(old("y = Add<broadcast=1, axis=1>(x, b)", 6, x="float[N,3,T]", b=C))
    with pytest.raises(onnx2jax.InvalidInput):
        model(X)


def test_known_ranks_add_one_node_to_a_broadcast():
    kinds = [node.op for node in onnx2jax.compile(layer()).nodes()]
    assert kinds == ["Conv", "Unsqueeze", "Add", "Unsqueeze", "PRelu"]


@pytest.mark.parametrize("call", ["Reshape<shape=[-1]>(x)", "PRelu(x, b)"])
def test_new_constants_are_no_inputs(call):
    original = old(f"y = {call}", 4, x="float[]", b=C)
    assert load(original).optional_inputs == ["b"]
    assert set(load(onnx2jax.compile(original).to_onnx()).optional_inputs) <= {"b"}


def test_one_item_broadcasts_from_any_axis():
    assert_gives(X * C[0], "y = Mul<broadcast=1, axis=3>(x, b)", 6, b=C[:1, None])


@pytest.mark.parametrize(("call", "want"), [("Split<axis=1, split=[2,1]>", X[:, 2:]), ("Split", X[1:])])
def test_split(call, want):
    assert_gives(want, f"first, y = {call}(x)", 1)


def test_a_batch_norm_in_test_mode_does_not_train_for_its_spare_outputs():
    body = "y, m1, v1, m2, v2 = BatchNormalization<is_test=1>(x, s, b, m, v)"
    assert_gives(normalised(X), body, 6, **STATISTICS)


@pytest.mark.parametrize(("name", "opset"), [("RNN", 1), ("GRU", 1), ("GRU", 3), ("LSTM", 6)])
def test_recurrent_layers(name, opset):
    x, weights = normal(4, 2, 3), {"w": normal(1, 2 * GATES[name], 3), "r": normal(1, 2 * GATES[name], 2)}
    new = graph(f"y = {name}<hidden_size=2>(x, w, r)", opset=7, x=declared(x), **weights)
    (want,) = reference(new, {"x": x})

    assert_gives(want, f"y = {name}<hidden_size=2, output_sequence=1>(x, w, r)", opset, x, **weights)


def test_subgraphs_are_upgraded():
    body = """y = If(flag) <
        then_branch = a () => (float[2,3,3,3] z) {
            r = Reshape<shape=[3]>(c) z = Add<broadcast=1, axis=1>(x, r) },
        else_branch = b () => (float[2,3,3,3] z) { z = PRelu(x, c) }>"""

    assert_gives(X + BY_CHANNEL, body, 4, flag=np.array(True), c=C)
    assert_gives(np.where(X < 0, BY_CHANNEL * X, X), body, 4, flag=np.array(False), c=C)


def layer():
    body = "c = Conv<pads=[2,0]>(x, w) s = Add<broadcast=1, axis=1>(c, b) y = PRelu(s, slopes)"
    return old(body, 6, "float[N,3,T] y", x="float[N,2,T]", w=normal(3, 2, 3), b=C, slopes=normal(3, seed=1))


def test_it_trains_and_saves(tmp_path):
    model, x = onnx2jax.compile(layer(), params="learnt"), normal(2, 2, 3)
    assert list(model.inputs) == ["x"]
    assert {name: w.shape for name, w in model.params.items()} == {"w": (3, 2, 3), "b": (3,), "slopes": (3,)}

    slopes = jax.grad(lambda m: m(x).sum())(model)
    assert all(np.any(slope) for slope in slopes.params.values())
    tuned = jax.tree.map(np.subtract, model, slopes)
    tuned.save(tmp_path / "tuned.onnx")

    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    assert_close([tuned(x)], reference(tmp_path / "tuned.onnx", {"x": x}))
    assert_close(pickle.loads(pickle.dumps(tuned))(x), tuned(x))


@pytest.mark.filterwarnings("error::onnx2jax.RecompileWarning")
def test_it_takes_varying_sizes_and_streams():
    model = onnx2jax.compile(layer())
    for shape in [(1, 2, 5), (3, 2, 6), (3, 2, 7)]:
        x = normal(*shape)
        assert_close([model(x)], want := reference(model.to_onnx(), {"x": x}))

    live = onnx2jax.pulsify(model, axis="T", size=4, dims={"N": 3}).open()
    assert_close([np.concatenate([live.push(x), live.close()], 2)], want)


def test_a_model_with_no_changed_operator_keeps_its_graph():
    original = old("m = MatMul(x, w) y = Relu(m)", 6, x="float[1,4]", w=W)
    assert onnx2jax.compile(original).to_onnx().graph == original.graph


def test_new_names_avoid_the_models():
    body = '"y/Unsqueeze" = Neg(x) y = Add<broadcast=1, axis=1>("y/Unsqueeze", b)'
    assert_gives(BY_CHANNEL - X, body, 6, b=C)


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        ("Dropout<is_test=0>(x)", onnx2jax.Unsupported, "training mode"),
        ("BatchNormalization<is_test=0>(x, x, x, x, x)", onnx2jax.Unsupported, "training mode"),
        ("Add<broadcast=1, axis=-1>(x, x)", onnx2jax.Unsupported, "negative axis"),
        ("GlobalLpPool<p=1.5>(x)", onnx2jax.Unsupported, "whole powers"),
        ("Split(x, x)", onnx2jax.Unsupported, "lengths are an input"),
        ("Tile(x, x, x)", onnx2jax.Unsupported, "axis is an input"),
        ('Cast<to="REAL">(x)', onnx2jax.InvalidModel, "not an ONNX element type"),
        ("Add<broadcast=1, axis=1.0>(x, x)", onnx2jax.InvalidModel, "must be of type INT"),
        ("PRelu(x)", onnx2jax.InvalidModel, "two inputs"),
    ],
)
def test_what_opset_7_cannot_say_is_refused(call, error, says):
    with pytest.raises(error, match=f"node 'y' .* of opset 1.*{says}"):
        onnx2jax.compile(old(f"y = {call}", 1, x="float[2]"))


def test_an_old_operator_in_a_function_is_refused():
    function = '<domain: "local"> F (a, b) => (c) { c = PRelu(a, b) }'
    with pytest.raises(onnx2jax.Unsupported, match="only outside functions"):
        onnx2jax.compile(graph("y = local.F(x, x)", opset=6, functions=function, x="float[2]"))


def test_the_files_own_opset_is_remembered():
    assert load(layer()).written_opsets == {"": 6}
