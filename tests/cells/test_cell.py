"""Pairing, and cells whose state keeps its size."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import InvalidInput, NotStatic, Unsupported
from tests.support import assert_close, graph, ints, normal, reference

LEAKY = graph(
    "a = MatMul(x, w) s = Add(a, h) hn = Tanh(s) y = Mul(hn, gain)",
    "float[batch,3] y, float[batch,3] hn",
    x="float[batch,2]",
    h="float[batch,3]",
    gain="float",
    w=normal(2, 3),
)


@pytest.fixture(scope="module")
def cell():
    return onnx2jax.stateful(onnx2jax.compile(LEAKY), fixed={"gain": 2})


def looped(xs, h):
    ys = []
    for x in xs:
        y, h = reference(LEAKY, {"x": x, "h": h, "gain": np.array(2, np.float32)})
        ys.append(y)
    return np.stack(ys)


def signature(inputs, outputs):
    """Of float vectors: "x:3 h:4". Every output copies the first input."""
    ins, outs = ([item.split(":") for item in side.split()] for side in (inputs, outputs))
    body = " ".join(f'"{name}" = Neg("{ins[0][0]}")' for name, _ in outs)
    declared = ", ".join(f'float[{size}] "{name}"' for name, size in outs)
    return graph(body, declared, **{f'"{name}"': f"float[{size}]" for name, size in ins})


@pytest.mark.parametrize(
    ("inputs", "outputs", "state"),
    [
        ("x:3 a:3 b:3", "y:3 b_out:3 a_out:3", {"a": "a_out", "b": "b_out"}),
        ("x:3 state:3", "y:3 stateN:3", {"state": "stateN"}),
        ("x:3 h0:3 c0:3", "y:3 hn:3 cn:3", {"h0": "hn", "c0": "cn"}),
        (
            "x:3 past_0:3 cache_in:3",
            "y:3 present_0:3 cache_out:3",
            {"past_0": "present_0", "cache_in": "cache_out"},
        ),
        ("x:3 h:3 state.a:3", "x_out:3 hn:3 next_state.a:3", {"state.a": "next_state.a"}),
        ("in_1:3 in_2:4", "frame:3 stack:4", {"in_2": "stack"}),
        ("audio_in:3 h_in:3", "audio_out:3 h_out:3", {"h_in": "h_out"}),
        ("input_1:3 input_2:4", "output_0:3 output_1:4", {"input_2": "output_1"}),
        ("memory:4 x:3", "kept:4 y:2", {"memory": "kept"}),
    ],
)
def test_state_pairs_by_name_and_else_by_shape(inputs, outputs, state):
    cell = onnx2jax.stateful(onnx2jax.compile(signature(inputs, outputs)))
    assert list(cell.init()) == list(state)
    assert all(f"from {output}\n" in repr(cell) for output in state.values())


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (
            "x:2 a:3 b:3",
            "y:2 c:3 d:3",
            "ambiguous: 'a' fits 'c', 'd'; 'b' fits 'c', 'd'. Pair them with state=",
        ),
        ("x:2 h:3", "y:2 hn:3 h_out:3", "by name, the state is ambiguous: 'h' fits 'h_out', 'hn'"),
        ("x:2", "y:2", "no output looks like the next value of an input"),
    ],
)
def test_unclear_pairs_are_refused(inputs, outputs, message):
    with pytest.raises(InvalidInput, match=message):
        onnx2jax.stateful(onnx2jax.compile(signature(inputs, outputs)))


def test_a_saved_step_may_have_no_state():
    proto = signature("x:3", "x_out:3")
    onnx.helper.set_model_props(proto, {"onnx2jax.stream": '{"version": 1}'})
    cell = onnx2jax.stateful(onnx2jax.compile(proto))
    state, y = cell.step(cell.init(), normal(3))
    assert state == {}
    assert_close(y, -normal(3))


def test_given_pairs_settle_it_and_other_outputs_come_by_name():
    cell = onnx2jax.stateful(onnx2jax.compile(signature("x:3 a:3 b:3", "y:3 c:3 d:3")), state={"a": "d"})
    state, outputs = cell.step(cell.init(), (normal(3), normal(3)))
    assert outputs.keys() == ("y", "c")
    assert_close(state["a"], -normal(3))


def test_a_step_is_a_scan_body_and_init_sets_the_batch(cell):
    xs, h = normal(5, 4, 2), normal(4, 3)
    run = jax.jit(lambda cell, state: jax.lax.scan(cell.step, state, xs)[1])
    assert_close(run(cell, cell.init({"h": h})), looped(xs, h))


def test_a_state_can_go_through_the_host_and_vmap(cell):
    xs = normal(2, 1, 2)
    state = jax.device_get(cell.step(cell.init(), xs[0].tolist())[0])
    _, ys = jax.vmap(cell.step, (None, 0))(state, {"x": xs[1:]})
    assert_close(ys, looped(xs, np.zeros((1, 3), np.float32))[1:])


def test_gradients_reach_params_bound_inputs_and_the_first_state():
    model, xs = onnx2jax.compile(LEAKY), normal(3, 1, 2)

    def by_cell(model, gain, h):
        cell = onnx2jax.stateful(model, fixed={"gain": gain})
        return jax.lax.scan(cell.step, cell.init({"h": h}), xs)[1].sum()

    def by_hand(model, gain, h):
        return jax.lax.scan(lambda h, x: model(x, h, gain)[::-1], h, xs)[1].sum()

    got, want = (
        jax.jit(jax.grad(f, (0, 1, 2)))(model, jnp.float32(2), normal(1, 3)) for f in (by_cell, by_hand)
    )
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want))


def test_an_input_that_decides_a_shape_must_be_bound():
    proto = graph(
        "h_out = Add(h, x) y = Tile(h_out, n)", "y, h_out", x="float[2]", h="float[2]", n="int64[1]"
    )
    model, x = onnx2jax.compile(proto), normal(2)
    cell = onnx2jax.stateful(model, fixed={"n": [2]})
    assert_close(jax.jit(onnx2jax.Cell.step)(cell, cell.init(), x)[1], np.tile(x, 2))
    with pytest.raises(NotStatic, match=r"Tile.*bind it with stateful\(..., fixed=\)"):
        onnx2jax.stateful(model).step(cell.init(), (x, ints(2)))
    with pytest.raises(NotStatic, match="Tile"):
        jax.jit(lambda n: onnx2jax.stateful(model, fixed={"n": n}).step(cell.init(), x))(ints(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"c": "hn"}}, "state names the input 'c'"),
        ({"state": {"h": "cn"}}, "state names the output 'cn'"),
        ({"state": ["h"]}, "state must be a dict"),
        ({"fixed": {"rate": 1}}, "fixed names 'rate'"),
        ({"fixed": {"gain": [1.0]}}, "input 'gain' must be"),
        ({"dims": {"N": 2}}, "the symbolic dimensions are 'batch'"),
        ({"dims": {"batch": 0}}, "positive integers"),
        ({"max_context": 1.5}, "max_context must be a positive integer"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InvalidInput, match=message):
        onnx2jax.stateful(onnx2jax.compile(LEAKY), **options)


def test_a_wrong_state_or_input_is_named(cell):
    x = normal(1, 2)
    for call, message in [
        (lambda: onnx2jax.stateful("model.onnx"), "takes what onnx2jax.compile returns"),
        (lambda: cell.init({"c": x}), "init got 'c', but the state is 'h'"),
        (lambda: cell.init({"h": x}), r"'h' must be float32\[batch, 3\]"),
        (lambda: cell.step(x, cell.init()), r"a dict of 'h', and then the inputs; it got float32\[1,2\]"),
        (lambda: cell.step({"h": x}, x), r"the state 'h' must be float32\[batch, 3\], not float32\[1,2\]"),
        (lambda: cell.step(cell.init(), (x, x)), "step takes 'x', but got 2 inputs"),
        (lambda: cell.step(cell.init()), "step takes 'x', but got 0 inputs"),
        (
            lambda: cell.step(cell.init(), normal(4, 2)),
            r"next value 'hn' is float32\[4,3\].*in dims= or in init",
        ),
    ]:
        with pytest.raises(InvalidInput, match=message):
            call()


def test_only_tensors_of_numbers_are_carried():
    proto = graph("y = Neg(x) s_out = Identity(s)", "y, s_out", x="float[2]", s="seq(float[2])")
    with pytest.raises(Unsupported, match="only tensors of numbers"):
        onnx2jax.stateful(onnx2jax.compile(proto))
