import random

import jax
import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import assert_streams
from tests.support import INT64_MAX, assert_close, assert_matches, graph, ints, normal, reference

INTEGERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "largest": 2**31 - 1}
CONSTANTS = {name: np.int32(value) for name, value in INTEGERS.items()} | {
    "nought": np.float32(0),
    "half": np.float32(0.5),
    "yes": np.array(True),
    "no": np.array(False),
    "four": np.int64(4),
    "endless": np.int64(INT64_MAX),
    "axis": ints(0),
    "h0": np.zeros(3, np.float32),
    "w": normal(3, 3) / 3,
}
LENGTH = "sizes = Shape(x) narrow = Cast<to=6>(sizes) length = Gather(narrow, zero)"
FIRST = "total = Cast<to=1>(length) start = Less(nought, total)"
AS_FLOATS = "a = Cast<to=1>(u) b = Cast<to=1>(n) more = Less(a, b)"


def cell(
    test=AS_FLOATS, *, given='"", start, zero', step="Add(t, one)", before=FIRST, length=LENGTH, **values
):
    """A recurrent layer as tf2onnx writes it: `t` counts up to `n`, and the weight `r` is carried too."""
    body = f"""{length} {before}
        [walk] t_end, h_end, n_end, r_end, y = Loop({given}, h0, length, w) <body = cell (
            int64 i, bool go, int32 t, float[3] h, int32 n, float[3,3] r
        ) => (bool more, int32 u, float[3] next, int32 n_next, float[3,3] r_next, float[3] row) {{
            u = {step} frame = Gather(x, t) old = MatMul(h, r) both = Add(frame, old) next = Tanh(both)
            row = Identity(next) n_next = Identity(n) r_next = Identity(r) {test}
        }}>"""
    return graph(body, "y, h_end, t_end", x="float[T,3]", **CONSTANTS | values)


def is_scan(model, *inputs):
    program = str(jax.make_jaxpr(model)(*inputs))
    return "scan[" in program and "while[" not in program


def is_counted(model):
    program = model._program
    before, after = ([n for n in g.walk() if n.kind == "Loop"] for g in (program.graph, program.prepared))
    return after[0].subgraphs["body"].outputs[0] != before[0].subgraphs["body"].outputs[0]


COUNTED = {
    "as floats": cell(),
    "as int64": cell("a = Cast<to=7>(u) b = Cast<to=7>(n) more = Greater(b, a)"),
    "up to the last": cell("last = Sub(n, one) more = LessOrEqual(u, last)"),
    "in vectors": cell("a = Unsqueeze(u, axis) b = Unsqueeze(n, axis) c = Less(a, b) more = Squeeze(c)"),
    "with the length read in the body": cell(
        "s = Shape(x) k = Gather(s, zero) a = Cast<to=7>(u) c = Less(a, k) more = And(go, c)"
    ),
    "with a maximum": cell(given="four, start, zero"),
    "with no maximum": cell(given="endless, start, zero"),
    "and the iteration": cell("c = Less(i, four) d = Less(u, n) more = And(c, d)"),
    "and a limit that is never met": cell("c = Less(u, largest) d = Less(u, n) more = And(c, d)"),
    "from one by threes": cell(
        given='"", start, one', step="Add(three, t)", before="start = Less(one, length)"
    ),
    "backward": cell(
        "more = GreaterOrEqual(u, zero)",
        given='"", start, last',
        step="Sub(t, two)",
        before="last = Sub(length, one) start = GreaterOrEqual(last, zero)",
    ),
    "with another first condition": cell(before="start = Less(three, length)"),
    "with a count of its own": cell(
        "more = Identity(go)", given='count, "", zero', before="count = Cast<to=7>(length)"
    ),
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_counted_loop_is_a_scan(name):
    model = onnx2jax.compile(COUNTED[name])
    assert is_scan(model, normal(1100, 3))
    for x in (normal(frames, 3) for frames in (0, 1, 8)):
        assert_close(list(jax.jit(model)(x)), reference(COUNTED[name], {"x": x}))


@pytest.mark.parametrize("first", ['""', "yes", "no"])
def test_only_the_first_condition_decides_the_first_trip(first):
    proto = cell("more = Less(u, zero)", given=f"four, {first}, two")
    assert is_counted(assert_matches(proto, {"x": normal(5, 3)}))


NEAR_MISSES = {
    "a float length": cell("a = Cast<to=1>(u) b = Cast<to=1>(n) c = Mul(b, half) more = Less(a, c)"),
    "a fraction": cell("a = Cast<to=1>(t) more = Less(a, half)"),
    "a narrow cast": cell("a = Cast<to=9>(t) b = Cast<to=6>(a) more = Less(b, one)"),
    "a growing step": cell(given='"", start, one', step="Add(t, t)"),
    "a counter that moves away": cell("more = Greater(u, zero)", given="four, start, zero"),
    "either of two": cell("c = Less(u, two) d = Less(u, n) more = Or(c, d)"),
    "an early exit": cell("s = ReduceMin<keepdims=0>(h) c = Less(s, half) d = Less(u, n) more = And(c, d)"),
    "the size of the state": cell("s = Size(h) a = Cast<to=7>(u) more = Less(a, s)"),
    "floats that round": cell(
        "c = Add(u, big) d = Add(n, big) a = Cast<to=1>(c) b = Cast<to=1>(d) more = Less(a, b)",
        big=np.int32(2**24 - 2),
    ),
    "a hidden huge limit": cell(
        "k = Gather(limits, zero) more = Less(i, k)", given="four, start, zero", limits=ints(INT64_MAX, 1)
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_conditions_are_left_alone(name):
    assert not is_counted(assert_matches(NEAR_MISSES[name], {"x": normal(7, 3)}))


def test_a_length_that_is_an_input_is_no_part_of_the_program():
    proto, x = cell(length="length = Identity(given)"), normal(6, 3)
    proto.graph.input.extend(graph("y = Identity(given)", given="int32").graph.input)
    last = onnx2jax.compile(proto, outputs=["h_end"])
    lengths = np.int32([0, 2, 6])
    wants = [reference(proto, {"x": x, "given": np.asarray(n)}) for n in lengths]

    assert not is_counted(last)
    assert_close(jax.vmap(last, (None, 0))(x, lengths), np.stack([want[1] for want in wants]))
    y, *_ = jax.jit(onnx2jax.compile(proto, bounds={"walk": 6}))(x, lengths[1])
    assert_close(y.trim(), wants[1][0])


def test_a_carried_input_that_steers_an_inner_loop_compiles_once(caplog):
    body = """y, n_end = Loop(four, "", x, given) <body = outer (int64 i, bool go, float[3] h, int64 n)
        => (bool more, float[3] next, int64 same) { more = Identity(go) same = Identity(n)
        next = Loop(n, "", h) <body = inner (int64 j, bool on, float[3] a)
        => (bool still, float[3] b) { still = Identity(on) b = Sin(a) }> }>"""
    proto = graph(body, x="float[3]", given="int64", four=np.int64(4))
    model, feeds = (
        assert_matches(proto, {"x": normal(3), "given": np.array(2)}),
        {"x": normal(3), "given": np.array(3)},
    )
    with jax.log_compiles():
        y = model.run(feeds)["y"]
    assert "Finished XLA compilation" not in caplog.text
    assert_close([y], reference(proto, feeds))


def test_a_bound_still_pads():
    proto, x = cell(), normal(3, 3)
    y, *_ = jax.jit(onnx2jax.compile(proto, bounds={"y": 5}))(x)
    assert_close(y.trim(), reference(proto, {"x": x})[0])


def test_the_length_may_be_that_of_a_padded_axis():
    length = """peaks = ReduceMax<keepdims=0>(x, columns) mask = Greater(peaks, half)
        kept = Compress(peaks, mask) sizes = Shape(kept)
        narrow = Cast<to=6>(sizes) length = Gather(narrow, zero)"""
    proto = cell(length=length, columns=ints(1))
    run = jax.jit(onnx2jax.compile(proto, outputs=["h_end"], bounds={"kept": 8}))
    for x in (normal(8, 3), normal(8, 3) - 9):
        assert_close(run(x), reference(proto, {"x": x})[1])


@pytest.mark.parametrize("name", ["as floats", "up to the last", "with a count of its own"])
def test_a_counted_loop_streams(name):
    assert_streams(COUNTED[name], 0, lengths=(3, 8, 9))


def test_gradients_reach_a_carried_weight():
    model, x = onnx2jax.compile(cell(), outputs=["h_end"]), normal(5, 3)

    def by_hand(w):
        return jax.lax.scan(lambda h, frame: (jax.numpy.tanh(frame + h @ w), None), CONSTANTS["h0"], x)[
            0
        ].sum()

    slopes = jax.grad(lambda model: model(x).sum())(model)
    assert_close(slopes.params["w"], jax.grad(by_hand)(CONSTANTS["w"]))


def test_the_length_may_be_symbolic():
    proto, x = cell(), normal(5, 3)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("T, 3"), np.float32)
    exported = jax.export.export(jax.jit(onnx2jax.compile(proto)))(spec)
    assert_close(list(exported.call(x)), reference(proto, {"x": x}))


def test_a_state_that_never_changes_comes_out_as_it_went_in():
    proto = cell()
    proto.graph.output.add(name="r_end")
    assert list(assert_matches(proto, {"x": normal(2, 3)}).params) == list(onnx2jax.compile(cell()).params)


def test_states_that_change_places_are_still_carried():
    body = """y, z = Loop(trips, "", x, w) <body = swap (int64 i, bool go, float[3] a, float[3] b)
        => (bool more, float[3] c, float[3] d) { more = Identity(go) c = Identity(b) d = Identity(a) }>"""
    assert_matches(
        graph(body, "y, z", x="float[3]", w=normal(3, seed=1), trips=np.int64(3)), {"x": normal(3)}
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_counters_make_the_same_trips(seed):
    draw = random.Random(seed)
    kind, code, dtype = draw.choice([("int32", 6, np.int32), ("int64", 7, np.int64)])
    step = draw.choice([1, 1, 2, 3, -1, -2])

    def comparison(counter, result):
        to, strict = draw.choice([1, 6, 7]), draw.choice(["", "OrEqual"])
        low, high = (f"{result}_a", f"{result}_b")[:: 1 if step > 0 else -1]
        test = draw.choice([f"Less{strict}({low}, {high})", f"Greater{strict}({high}, {low})"])
        return f"{result}_a = Cast<to={to}>({counter}) {result}_b = Cast<to={to}>(end) {result} = {test}"

    rank, trips, first = draw.choice(["", "[1]"]), draw.choice(['""', "most"]), draw.choice(["start", "yes"])
    body = f"""size = Size(x) length = Cast<to={code}>(size)
        end = {"Add" if step > 0 else "Sub"}(shift, length)
        {comparison("t0", "start")}
        last, y = Loop({trips}, {first}, t0) <body = count (int64{rank} i, bool go, {kind} t)
        => (bool more, {kind} u, {kind} row) {{
            u = Add(t, step) row = Identity(t) {comparison(draw.choice("tu"), "more")}
        }}>"""
    numbers = {"step": step, "t0": draw.randint(-3, 3), "shift": draw.randint(-2, 2)}
    constants = {name: dtype(value) for name, value in numbers.items()}
    proto = graph(
        body, "last, y", x="float[T]", yes=np.array(True), most=np.int64(draw.randint(0, 6)), **constants
    )
    for length in (draw.randint(0, 2), draw.randint(3, 9)):
        assert is_counted(assert_matches(proto, {"x": normal(length)}))
