"""The interface: state, live pieces, several inputs, JAX's transformations and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import POSITIONS, assert_streams, joined, stepped, streamable
from tests.support import assert_close, graph, ints, normal, reference

RECURRENT = streamable(
    """c = Conv<pads=[2,2]>(x, k5) t = Transpose<perm=[2,0,1]>(c)
    y, last = GRU<hidden_size=2>(t, w, r, "", "", h)""",
    "y, last",
    h="float[1,1,2]",
    w=normal(1, 6, 2),
    r=normal(1, 6, 2),
)
H = normal(1, 1, 2)


def pulsified(model, size=4, axis="T", **options):
    return onnx2jax.pulsify(onnx2jax.compile(model), axis=axis, size=size, **options)


@pytest.fixture(scope="module")
def stream():
    return pulsified(RECURRENT)


@pytest.mark.parametrize("cuts", [[], [0, 1, 1, 2], [4, 8, 12], [3, 4, 8, 19]])
def test_pieces_of_any_length_join_up_to_the_whole(stream, cuts):
    x, live = normal(1, 2, 21), stream.open(H)
    parts = [*map(live.push, np.split(x, cuts, 2)), live.close()]
    assert_close(joined(stream, parts), reference(RECURRENT, {"x": x, "h": H}))


def test_frames_come_as_soon_as_they_are_complete(stream):
    live = stream.open({"h": H})
    assert_close(live.push(normal(1, 2, 3))["last"], H)
    assert [len(live.push(normal(1, 2, count))["y"]) for count in (1, 4, 9)] == [2, 4, 8]
    assert len(live.close()["y"]) == 3
    with pytest.raises(onnx2jax.InvalidInput, match="closed"):
        live.push(normal(1, 2, 4))


@pytest.mark.parametrize("length", [1, 700])
def test_scan_equals_the_model(stream, length):
    feeds = {"x": normal(1, 2, length), "h": H}
    assert_close(list(stream.scan(tuple(feeds.values()))), reference(RECURRENT, feeds))


def test_a_stream_with_other_leaves_runs_on_those():
    proto = graph("s = Mul(x, gain) y = Add(s, bias)", x="float[T,2]", gain=normal(2), bias=normal(2, seed=1))
    stream, x = pulsified(proto), normal(8, 2)

    assert_close(stream.scan(x), reference(proto, {"x": x})[0])
    assert_close(stream.open().push(x), reference(proto, {"x": x})[0])
    silent = jax.tree.map(jnp.zeros_like, stream)
    assert not silent.scan(x).any()
    assert not silent.open().push(x).any()


def test_a_stream_opens_on_what_its_numpy_leaves_hold_now():
    stream = jax.tree.map(np.array, pulsified(graph("y = Mul(x, gain)", x="float[T,2]", gain=normal(2))))
    assert stream.open().push(normal(8, 2)).all()

    for leaf in jax.tree.leaves(stream):
        leaf[...] = 0

    assert not stream.open().push(normal(8, 2)).any()


def test_open_streams_share_no_state(stream):
    h, xs = jnp.asarray(H), [normal(1, 2, 8, seed=seed) for seed in range(2)]
    lives = [stream.open(h), stream.open(h)]
    rounds = [[live.push(x[..., at : at + 4]) for live, x in zip(lives, xs, strict=True)] for at in (0, 4)]
    for live, x, *parts in zip(lives, xs, *rounds, strict=True):
        assert_close(joined(stream, [*parts, live.close()]), reference(RECURRENT, {"x": x, "h": H}))


def test_state_resumes_from_the_host_and_near_the_end_of_its_counter(stream):
    chunks = normal(5, 1, 2, 4)
    state, _ = jax.lax.scan(stream.step, stream.init(H), chunks)
    late = jax.tree.map(np.array, state)
    late["clock"][0] = 2**31 - 3

    for chunk, valid in zip(chunks, [4, 4, 4, 3, 0], strict=True):
        (state, want), (late, got) = stream.step(state, chunk, valid), stream.step(late, chunk, valid)
        assert_close(list(got), list(want))


def test_positions_end_in_nan_where_they_would_overflow():
    stream = pulsified(streamable(POSITIONS + "f = Cast<to=1>(at) y = Add(x, f)"))
    state = stream.init()
    state["clock"] = state["clock"].at[0].set(2**31 - 1)
    assert np.isnan(stream.step(state, normal(1, 2, 4))[1]).all()


def test_vmap_serves_streams_at_their_own_positions(stream):
    chunks, fresh = normal(3, 1, 2, 4), stream.init(H)
    used, _ = stream.step(fresh, chunks[2], 4)
    states = jax.tree.map(lambda x: jnp.stack([x, x]), used)
    states = jax.tree.map(lambda all_, one: all_.at[1].set(one), states, fresh)

    _, ys = jax.vmap(stream.step)(states, chunks[:2], np.array([4, 3]))

    assert_close([y[0] for y in ys], list(stream.step(used, chunks[0], 4)[1]))
    assert_close([y[1] for y in ys], list(stream.step(fresh, chunks[1], 3)[1]))


def test_an_exported_step_runs_without_the_stream(stream):
    state, chunk = stream.init(H), normal(1, 2, 4)
    exported = jax.export.export(jax.jit(stream.step))(state, chunk, np.int32(3))
    got = jax.export.deserialize(exported.serialize()).call(state, chunk, np.int32(3))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(stream.step(state, chunk, 3)))


def test_a_stream_is_a_pytree_of_its_weights(stream):
    silent = jax.tree.map(jnp.zeros_like, stream)
    _, ys = jax.jit(lambda s, x: s.step(s.init(0 * H), x))(silent, normal(1, 2, 4))
    assert not np.any(ys["y"])


def test_frames_outside_the_sequence_put_no_nan_in_gradients():
    body = """c = Conv<pads=[1,1]>(x, k3) p = Mul(c, c) l = Log(p) d = Div(row3, c) s = Add(l, d)
        y = Conv<pads=[2,2]>(s, k5)"""
    model, x = onnx2jax.compile(streamable(body, row3=normal(2, 1))), normal(1, 2, 6)

    streamed = jax.grad(lambda m, x: onnx2jax.pulsify(m, axis="T", size=4).scan(x).sum(), (0, 1))(model, x)

    whole = jax.grad(lambda m, x: m(x).sum(), (0, 1))(model, x)
    assert_close(jax.tree.leaves(streamed), jax.tree.leaves(whole), rtol=1e-3)


@pytest.mark.parametrize(
    ("size", "padding", "lengths"), [(4, "[1,1]", (9, 5)), ({"x": 4, "slow": 2}, "[0,1]", (9, 4))]
)
def test_inputs_at_different_rates(size, padding, lengths):
    model = streamable(f"c = Conv<pads={padding}, strides=[2]>(x, k3) y = Add(c, slow)", slow="float[1,2,S]")
    stream = pulsified(model, size, {"x": 2, "slow": -1})
    feeds = {"x": normal(1, 2, lengths[0]), "slow": normal(1, 2, lengths[1])}
    want, live = reference(model, feeds), stream.open()

    assert [fact.size for fact in stream.inputs.values()] == [4, 2]
    assert_close(stepped(stream, feeds, [want[0].shape]), want)
    assert_close(joined(stream, [live.push(feeds), live.close()]), want)
    with pytest.raises(onnx2jax.InvalidInput, match="'slow' has 7 frames"):
        stream.scan(feeds | {"slow": normal(1, 2, 7)})


def test_a_file_of_fixed_length_streams_at_any_length():
    body, x = "y = Conv<pads=[1,1]>(x, k3)", normal(1, 2, 9)
    stream = pulsified(streamable(body, x="float[1,2,100]"), axis={"x": 2})
    assert_close([stream.scan(x)], reference(streamable(body), {"x": x}))


def test_dims_sets_the_batch_and_the_first_layer_the_channels():
    model = streamable("y = Conv(x, k1)", x="float[batch,channels,T]")
    assert assert_streams(model, dims={"batch": 3}, lengths=[5]).inputs["x"].shape == (3, 2, 4)


def test_printing_shows_rates_delays_and_state(stream):
    assert str(stream).splitlines() == [
        "Stream with 56 bytes of state",
        "  inputs:",
        "    x: float32[1, 2, 4], axis 2, 4 frames a step, delay 0",
        "    h: float32[1, 1, 2], fixed",
        "  outputs:",
        "    y: float32[4, 1, 1, 2], axis 0, 4 frames a step, delay 2",
        "    last: float32[1, 1, 2], running value",
    ]


@pytest.mark.parametrize(
    ("body", "values", "reason"),
    [
        ("y = Softmax<axis=2>(x)", {}, "across the time axis"),
        ("y = InstanceNormalization(x, g, g)", {"g": normal(2)}, "across the time axis"),
        ("m = ReduceMean(x, v2) y = Sub(x, m)", {}, r"\(ReduceMean\), which is known only when"),
        ("y, s, z = DynamicQuantizeLinear(x)", {}, "across the time axis"),
        ("y = RandomNormalLike(x)", {}, "no rule"),
        ("y = CumSum<reverse=1>(x, s2)", {}, "backward"),
        ("y = Slice(x, m1, v0, v2, m1)", {}, "backward"),
        (
            't = Transpose<perm=[2,0,1]>(x) y = RNN<direction="reverse">(t, w, w)',
            {"w": normal(1, 2, 2)},
            "backward",
        ),
        ("y = Concat<axis=2>(x, x)", {}, "after another"),
        ("y = Tile(x, r)", {"r": ints(1, 1, 2)}, "repeats the whole"),
        ('y = Pad<mode="wrap">(x, p)', {"p": ints(0, 0, 1, 0, 0, 1)}, "from the end"),
        ('y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, k3)', {}, "total length"),
        (
            'y = Resize<coordinate_transformation_mode="align_corners">(x, "", s)',
            {"s": np.float32([1, 1, 2])},
            "total length",
        ),
        ("n = Shape<start=2>(x) f = Cast<to=1>(n) y = Div(x, f)", {}, "total length"),
        ("n = Shape<start=2>(x) m = Min(n, v8) f = Cast<to=1>(m) y = Div(x, f)", {}, "total length"),
        (POSITIONS + "back = Sub(n, at) f = Cast<to=1>(back) y = Add(x, f)", {}, "total length"),
        (POSITIONS + "h = Div(at, s2) y = Gather<axis=2>(x, h)", {}, "no steady pattern"),
        ("y = Reshape(x, m1)", {}, "merged"),
        ("y = Reshape(x, to)", {"to": ints(2, 4)}, "baked in"),
        ("y = Add(x, table)", {"table": normal(4)}, "baked in"),
        ("y = Slice(x, v0, v8, v2)", {}, "baked in"),
        (
            "y = ScatterElements<axis=1>(x, i, u)",
            {"i": ints([[0]]), "u": normal(1, 1, 1)},
            "across the time axis",
        ),
        ("y = GatherElements<axis=1>(x, i)", {"i": ints([[0]])}, "across the time axis"),
        (
            """y = Loop(s2, yes, x) <body = step (int64 i, bool go, float[] h) => (bool more, float[] next) {
            noise = RandomNormal<shape=[1]>() next = Add(h, noise) more = Identity(go) }>""",
            {},
            "same numbers in every trip",
        ),
    ],
)
def test_what_needs_the_whole_sequence_is_refused(body, values, reason):
    with pytest.raises(onnx2jax.NotStreamable, match=reason) as refusal:
        pulsified(streamable(body, **values))
    assert refusal.type is onnx2jax.NotStreamable


def test_a_quantised_position_table_ends_the_stream():
    body = "e = com.microsoft.GatherBlockQuantized<bits=8, block_size=16>(codes, at, scales) y = Transpose(e)"
    model = streamable(POSITIONS + body, codes=np.ones((10, 16), np.uint8), scales=normal(10, 1))
    with pytest.raises(onnx2jax.InvalidInput, match="has 10 rows"):
        assert_streams(model, lengths=[10]).scan(normal(1, 2, 11))


def test_a_refusal_names_the_node_and_cuts_that_work():
    model = streamable("a = Conv(x, k3) [norm] b = Softmax<axis=2>(a) y = Conv(b, k2)")
    with pytest.raises(onnx2jax.NotStreamable, match=r"'norm' \(Softmax\).*outputs=\['a'\].*inputs=\['b'\]"):
        pulsified(model)
    for cut, axis, delay in (({"outputs": ["a"]}, "T", 2), ({"inputs": ["b"]}, {"b": 2}, 1)):
        stream = onnx2jax.pulsify(onnx2jax.compile(model, **cut), axis=axis, size=4)
        assert [fact.delay for fact in stream.outputs.values()] == [delay]


def test_a_size_that_strides_do_not_divide_gets_those_that_work():
    model = streamable("c = Conv<strides=[2]>(x, k2) y = MaxPool<kernel_shape=[3], strides=[3]>(c)")
    with pytest.raises(onnx2jax.NotStreamable, match="multiples of 6, such as 6, 12, 18"):
        pulsified(model, 8)


def test_a_length_that_the_model_rejects_raises_or_gives_nan():
    stream = pulsified(graph("y = Reshape(x, pairs)", x="float[T]", pairs=ints(-1, 2)))
    with pytest.raises(onnx2jax.InvalidInput, match="does not take 7 frames"):
        stream.scan(normal(7))
    assert np.isnan(stream.step(stream.init(), normal(4), valid=3)[1]).all()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s: pulsified(RECURRENT, axis="time"), "symbolic dimensions are 'T'"),
        (lambda s: pulsified(RECURRENT, axis={"x": 3}), "no axis 3"),
        (lambda s: pulsified(RECURRENT, size=0), "positive integer"),
        (lambda s: pulsified(RECURRENT, dims={"batch": 2}), "dims names 'batch'"),
        (lambda s: s.init(), "takes 'h'"),
        (lambda s: s.step(s.init(H), normal(1, 2, 3)), "valid="),
        (lambda s: s.step(s.init(H), normal(1, 2, 4), valid=5), "from 0 to 4"),
        (lambda s: s.step(normal(1, 2, 4), s.init(H)), "state"),
        (lambda s: s.open(H).push(normal(2, 2, 4)), "dims="),
        (lambda s: s.open(H).push(normal(2, 9)), r"must be float32\[1, 2, \?\]"),
    ],
)
def test_misuse_says_what_to_do(stream, misuse, message):
    with pytest.raises(onnx2jax.InvalidInput, match=message):
        misuse(stream)
