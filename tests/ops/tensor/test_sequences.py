import jax
import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import assert_streams
from tests.support import assert_close, assert_matches, check, graph, ints, normal


def test_sequences_are_built_edited_and_joined():
    body = """s = SplitToSequence<axis=1>(x, parts) t = SequenceInsert(s, x, at) u = SequenceErase(t)
        n = SequenceLength(u) y = ConcatFromSequence<axis=-1>(u) z = SequenceAt(u, at)"""
    check(body, {"x": normal(2, 5), "at": np.int64(-2)}, "y, n, z, u", parts=np.int64(2))


@pytest.mark.parametrize(
    ("split", "length"),
    [(np.int64(1), 3), (np.int64(2), 1), (ints(1, 1, 1), 3), (ints(1, 2), 3), (ints(1), 1)],
)
@pytest.mark.parametrize("keepdims", [0, 1])
def test_only_a_scalar_split_can_drop_the_axis(split, length, keepdims):
    check(f"y = SplitToSequence<keepdims={keepdims}>(x, split)", {"x": normal(length, 4)}, split=split)


def test_longer_parts_keep_their_axis():
    model = onnx2jax.compile(graph("y = SplitToSequence<keepdims=0>(x, two)", x="float[3]", two=np.int64(2)))
    assert [part.shape for part in model(normal(3))] == [(2,), (1,)]


def test_unbind_drops_the_axis_in_a_stream_too():
    body = "parts = SplitToSequence<axis=1, keepdims=0>(x, one) y = SequenceAt(parts, one)"
    assert_streams(graph(body, x="float[1,2,T]", one=np.int64(1)))


def test_a_traced_position_picks_among_items_of_one_shape():
    proto = graph("s = SplitToSequence<keepdims=0>(x) y = SequenceAt(s, i)", x="float[3,2]", i="int64")
    assert_close(jax.jit(onnx2jax.compile(proto))(normal(3, 2), -1), normal(3, 2)[2])
    with pytest.raises(onnx2jax.InvalidInput, match="position 3 is out of range"):
        onnx2jax.compile(proto)(normal(3, 2), 3)


def test_sequence_map_takes_items_of_any_shape():
    body = """y = SequenceMap(s, x)
        <body = g (float[?] a, float b) => (float[?] c) { p = Less(a, b) c = Compress(a, p) }>"""
    assert_matches(
        graph(body, s="seq(float[?])", x="float"), {"s": [normal(3), normal(5)], "x": np.array(0, "f")}
    )


def test_a_sequence_of_text_stays_on_the_host():
    proto = graph("y = SequenceConstruct(x, x)", x="string[1]")
    assert [item.tolist() for item in onnx2jax.compile(proto)(["a"])] == [["a"], ["a"]]


def test_an_optional_input_picks_a_branch():
    body = """p = OptionalHasElement(o) y = If(p) <then_branch = a () => (t) { t = OptionalGetElement(o) },
        else_branch = b () => (e) { e = Identity(fallback) }>"""
    model = jax.jit(onnx2jax.compile(graph(body, o="optional(int64[1])", fallback=ints(7, 8))))
    assert_close([model(ints(1)), model(None)], [ints(1), ints(7, 8)])
