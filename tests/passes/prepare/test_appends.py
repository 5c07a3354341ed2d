import random

import jax
import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import assert_streams
from tests.support import assert_close, assert_matches, graph, ints, normal, reference

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "last": np.int64(-1)} | {
    "front": ints(0),
    "h0": np.zeros(3, np.float32),
    "limit": np.float32(2),
}
STACK = "y = ConcatFromSequence<axis=0, new_axis=1>(all)"
APPEND = "longer = SequenceInsert(done, next)"


def scripted(
    read="row = SequenceAt(rows, i)",
    append=APPEND,
    after=STACK,
    *,
    split="SplitToSequence<keepdims=0>(x)",
    count="count = SequenceLength(rows)",
    initial="SequenceEmpty()",
    more="more = Identity(go)",
    outputs="y, h_end",
    **values,
):
    """`for row in x.unbind(): h = tanh(h + row); all.append(h)`, as TorchScript writes it."""
    body = f"""rows = {split} {count} none = {initial}
        [walk] all, h_end = Loop(count, "", none, h0) <body = cell (
            int64 i, bool go, seq(float[]) done, float[] h
        ) => (bool more, seq(float[]) longer, float[] next) {{
            {read} both = Add(h, row) next = Tanh(both) {append} {more}
        }}> {after}"""
    return graph(body, outputs, **{"x": "float[T,3]"} | CONSTANTS | values)


def kinds(model):
    return {node.kind for node in model._program.prepared.walk()}


def results(model, *inputs):
    return [list(y) if isinstance(y, tuple | list) else y for y in model(*inputs)]


SCANS = {
    "stacked": scripted(),
    "stacked last": scripted(after="y = ConcatFromSequence<axis=-1, new_axis=1>(all)"),
    "joined": scripted(after="y = ConcatFromSequence<axis=0>(all)"),
    "of rows that keep their axis": scripted(
        split="SplitToSequence(x, one)", after="y = ConcatFromSequence<axis=1>(all)", h0=normal(1, 3)
    ),
    "counted by the shape": scripted(count="sizes = Shape(x) count = Gather(sizes, zero)"),
    "read backward": scripted("back = Sub(last, i) row = SequenceAt(rows, back)"),
    "read from the tensor": scripted("row = Gather(x, i)"),
    "read afterwards": scripted(after="y = SequenceAt(all, last)"),
    "read by a second loop": scripted(
        after="""n = SequenceLength(all)
        sines = Loop(n, "", none) <body = each (int64 j, bool on, seq(float[]) a)
        => (bool still, seq(float[]) b) {
            still = Identity(on) item = SequenceAt(all, j) sine = Sin(item) b = SequenceInsert(a, sine) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(sines)"""
    ),
    "as a while loop": scripted(more="j = Add(i, one) more = Less(j, count)"),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_loop_over_lists_is_one_scan(name):
    model = assert_matches(SCANS[name], {"x": normal(1, 3)})
    few, many = (str(jax.make_jaxpr(model)(normal(frames, 3))) for frames in (5, 1100))
    assert "scan[" in many and few.count(" = ") == many.count(" = ")
    assert_close(list(jax.jit(model)(normal(40, 3))), reference(SCANS[name], {"x": normal(40, 3)}))


AS_LISTS = {
    "an output": scripted(after="", outputs="all, h_end"),
    "not empty at first": scripted(initial="SequenceConstruct(h0, h0)"),
    "erased from": scripted(after="rest = SequenceErase(all) y = SequenceAt(rest, last)"),
}


@pytest.mark.parametrize("frames", [4, 300])
@pytest.mark.parametrize("name", AS_LISTS)
def test_a_list_that_is_needed_is_made_after_the_scan(name, frames):
    model, x = onnx2jax.compile(AS_LISTS[name]), normal(frames, 3)
    assert "SequenceInsert" not in kinds(model)
    for run in (model, jax.jit(model)):
        assert_close(results(run, x), reference(AS_LISTS[name], {"x": x}))


def test_zero_trips_leave_the_list_as_it_was():
    for name in ("an output", "not empty at first"):
        assert_close(
            results(onnx2jax.compile(AS_LISTS[name]), normal(0, 3)),
            reference(AS_LISTS[name], {"x": normal(0, 3)}),
        )
    with pytest.raises(onnx2jax.InvalidInput, match="the sequence is empty"):
        onnx2jax.compile(scripted())(normal(0, 3))


PREFIX = (
    "j = Add(i, one) e = Unsqueeze(j, front) item = Slice(x, front, e) longer = SequenceInsert(done, item)"
)
RAGGED = {
    "joined": scripted(append=PREFIX, after="y = ConcatFromSequence<axis=0>(all)"),
    "an output": scripted(append=PREFIX, after="", outputs="all, h_end"),
    "a state that broadcasts": scripted(
        append="longer = SequenceInsert(done, h)", after="y = ConcatFromSequence<axis=0>(all)", h0=normal(1)
    ),
}


@pytest.mark.parametrize(
    ("name", "frames"), [*((name, 3) for name in RAGGED), ("a state that broadcasts", 34)]
)
def test_items_may_differ_in_shape(name, frames):
    model, x = onnx2jax.compile(RAGGED[name]), normal(frames, 3)
    for run in (model, jax.jit(model)):
        assert_close(results(run, x), reference(RAGGED[name], {"x": x}))


CARRIED = {
    "read in the body": scripted(
        "a = SequenceAt(rows, i) b = SequenceAt(done, last) row = Sub(a, b)", initial="SequenceConstruct(h0)"
    ),
    "measured in the body": scripted("k = SequenceLength(done) row = SequenceAt(rows, k)"),
    "inserted at the front": scripted(append="longer = SequenceInsert(done, next, zero)"),
    "appended to twice": scripted(append="a = SequenceInsert(done, h) longer = SequenceInsert(a, next)"),
    "begun anew": scripted(append="longer = SequenceInsert(none, next)"),
    "with an early exit": scripted(more="j = Mul(i, i) more = Less(j, two)"),
    "by a position that is not affine": scripted("j = Mod(i, two) row = SequenceAt(rows, j)"),
    "for a shape": scripted(
        append="size = Cast<to=1>(i) longer = SequenceInsert(done, size)",
        after="f = ConcatFromSequence<axis=0, new_axis=1>(all) s = Cast<to=7>(f) y = ConstantOfShape(s)",
    ),
}


@pytest.mark.parametrize("name", CARRIED)
def test_other_lists_are_still_carried(name):
    model, x = onnx2jax.compile(CARRIED[name]), normal(4, 3)
    assert "SequenceInsert" in kinds(model)
    assert_close(results(jax.jit(model), x), reference(CARRIED[name], {"x": x}))


@pytest.mark.parametrize("name", ["read in the body", "inserted at the front"])
def test_the_host_compiles_a_body_once(name, caplog):
    with jax.log_compiles():
        assert_matches(CARRIED[name], {"x": normal(40, 3)})
    assert 0 < caplog.text.count("Finished XLA compilation") < 20


@pytest.mark.parametrize("frames", [3, 34])
@pytest.mark.parametrize("position", ["Add(i, one)", "Mul(i, i)", "Identity(count)"])
def test_a_position_past_the_end_is_refused(position, frames):
    with pytest.raises(onnx2jax.InvalidInput, match="out of range"):
        onnx2jax.compile(scripted(f"j = {position} row = SequenceAt(rows, j)"))(normal(frames, 3))


def test_a_position_past_the_end_may_be_in_a_branch_that_does_not_run():
    read = """j = Add(i, one) fits = Less(j, count) row = If(fits) <
        then_branch = a () => (float[] p) { p = SequenceAt(rows, j) },
        else_branch = b () => (float[] q) { q = Identity(h) }>"""
    assert_matches(scripted(read), {"x": normal(4, 3)})


def test_a_bound_pads_the_stacked_list():
    proto = scripted("row = Gather(x, i)", count="", count_="int64")
    proto.graph.input[-1].name = "count"
    feeds = {"x": normal(5, 3), "count": np.array(3)}
    y, _ = jax.jit(onnx2jax.compile(proto, bounds={"walk": 5}))(*feeds.values())
    assert_close(y.trim(), reference(proto, feeds)[0])


@pytest.mark.parametrize("name", ["stacked", "stacked last", "joined", "counted by the shape"])
def test_a_loop_over_the_frames_streams(name):
    assert_streams(SCANS[name], 0, lengths=(3, 8, 9))


def test_a_loop_over_another_axis_streams_an_item_of_its_list():
    after = "n = SequenceLength(all) k = Sub(n, two) y = SequenceAt(all, k)"
    assert_streams(scripted(split="SplitToSequence<axis=1>(x)", after=after, h0=normal(1)), 0, lengths=(3, 8))


def test_a_list_that_is_an_input_is_scanned():
    proto = scripted(split="Identity(x)", x="seq(float[3])")
    rows = list(normal(40, 3))
    assert "scan[" in str(jax.make_jaxpr(assert_matches(proto, {"x": rows}))(rows))


def test_a_loop_over_another_axis_streams_a_list_that_was_not_empty():
    proto = scripted(
        split="SplitToSequence<axis=1>(x) first = SequenceAt(rows, last)",
        initial="SequenceConstruct(x)",
        append="item = Sub(next, first) longer = SequenceInsert(done, item)",
        after="y = ConcatFromSequence<axis=1>(all)",
        h0=normal(1),
    )
    assert_streams(proto, 0, lengths=(3, 8, 9))


def test_loops_over_lists_may_lie_inside_one_another():
    inner = """outer = SequenceAt(rows, i) items = SplitToSequence<keepdims=0>(outer)
        n = SequenceLength(items)
        sums = Loop(n, "", none) <body = each (int64 j, bool on, seq(float[]) a)
        => (bool still, seq(float[]) b) {
            still = Identity(on) item = SequenceAt(items, j) sine = Sin(item) b = SequenceInsert(a, sine) }>
        row = ConcatFromSequence<axis=0, new_axis=1>(sums)"""
    model = assert_matches(scripted(inner), {"x": normal(40, 3)})
    assert not any("Sequence" in kind for kind in kinds(model))


def test_a_list_may_hold_text():
    append = "text = Cast<to=8>(i) longer = SequenceInsert(done, text)"
    proto = scripted(append=append, initial="SequenceEmpty<dtype=8>()")
    assert onnx2jax.compile(proto)(normal(3, 3))[0].tolist() == ["0", "1", "2"]


def test_gradients_pass_through_the_lists():
    model, x = onnx2jax.compile(scripted(), outputs=["y"]), normal(5, 3)

    def by_hand(x):
        return jax.lax.scan(lambda h, row: (jax.numpy.tanh(h + row),) * 2, CONSTANTS["h0"], x)[1].sum()

    assert_close(jax.grad(lambda x: model(x).sum())(x), jax.grad(by_hand)(x))


@pytest.mark.parametrize("split", ["(x, two)", "(x, ones)"])
def test_longer_or_listed_parts_stay_a_list(split):
    proto = scripted(split=f"SplitToSequence{split}", ones=ints(1, 1, 1, 1))
    assert "SplitToSequence" in kinds(assert_matches(proto, {"x": normal(4, 3)}))


@pytest.mark.parametrize("seed", range(20))
def test_random_axes_give_the_same_items(seed):
    draw = random.Random(seed)
    x, keeps, stacks = normal(2, 3, 4), draw.randint(0, 1), draw.randint(0, 1)
    axis, rank = draw.randrange(-3, 3), 2 + keeps + stacks
    position = draw.choice(["Identity(i)", "Sub(last, i)", "Identity(last)", "Unsqueeze(i, front)"])
    proto = scripted(
        f"j = {position} row = SequenceAt(rows, j)",
        after=f"y = ConcatFromSequence<axis={draw.randrange(-rank, rank)}, new_axis={stacks}>(all)",
        split=f"SplitToSequence<axis={axis}, keepdims={keeps}>({draw.choice(['x', 'x, one'])})",
        x="float[2,3,4]",
        h0=np.zeros_like(x.take([0] if keeps else 0, axis)),
    )
    assert not any("Sequence" in kind for kind in kinds(assert_matches(proto, {"x": x})))
