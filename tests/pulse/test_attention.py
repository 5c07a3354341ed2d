import tracemalloc

import jax
import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import POSITIONS, assert_streams, streamable
from tests.support import assert_close, attributes, ints, normal

GAPS = POSITIONS + "p = Div(at, chunk) qi = Unsqueeze(p, v1) gap = Sub(qi, p) "
BAND = GAPS + "ge = GreaterOrEqual(gap, low) le = LessOrEqual(gap, high) mask = And(ge, le) "
SCORES = "q = Transpose<perm=[0,2,1]>(x) scores = MatMul(q, x) "
WEIGH = " weights = Softmax(kept) y = MatMul(weights, q)"
SPELLED = SCORES + "kept = Where(mask, scores, never)" + WEIGH


def banded(body, low, high, chunk=1, **values):
    return streamable(body, low=np.array(low), high=np.array(high), chunk=np.array(chunk), **values)


@pytest.mark.parametrize(
    ("low", "high", "chunk", "size", "delay"),
    [(0, 5, 1, 4, 0), (-2, 3, 1, 3, 2), (0, 1, 4, 4, 0), (-1, 0, 4, 8, 4), (0, 1, 4, 2, 2)],
)
def test_a_band_waits_only_for_its_lookahead(low, high, chunk, size, delay):
    assert_streams(banded(BAND + SPELLED, low, high, chunk), delay, size=size)


def test_heads_an_additive_mask_and_a_position_bias():
    body = """c = Conv<pads=[1,1]>(x, w) h = Reshape(c, heads)
        scores = Einsum<equation="bhdq,bhdk->bhqk">(h, h) f = Cast<to=1>(mask) hidden = Sub(one, f)
        bias = Mul(hidden, large) g = Cast<to=1>(gap) slope = Mul(g, slopes)
        kept = Sum(scores, bias, slope) weights = Softmax(kept) nan = IsNaN(weights)
        safe = Where(nan, zero, weights) t = Transpose<perm=[0,1,3,2]>(h) y = MatMul(safe, t)"""
    values = {"w": normal(4, 2, 3) / 3, "heads": ints(1, 2, 2, -1), "slopes": -abs(normal(2, 1, 1))}
    assert_streams(banded(BAND + body, -1, 4, large=np.float32(-1e9), **values), 2)


def test_a_mask_made_by_trilu_keeps_history_up_to_max_context():
    mask = """n = Shape<start=2>(x) square = Concat<axis=0>(n, n) all = Expand(never, square)
        bias = Trilu(all, s1) """
    model = streamable(mask + SCORES + "kept = Add(scores, bias)" + WEIGH)
    stream = assert_streams(model, 0, max_context=23)

    with pytest.raises(onnx2jax.InvalidInput, match="max_context"):
        stream.scan(normal(1, 2, 24))
    with pytest.raises(onnx2jax.InvalidInput, match="max_context"):
        stream.open().push(normal(1, 2, 24))
    _, ys = jax.lax.scan(stream.step, stream.init(), normal(7, 1, 2, 4))
    assert np.isnan(ys).all((1, 2, 3)).tolist() == [False] * 5 + [True] * 2


def test_a_plan_for_one_files_mask_refuses_the_traced_mask_of_an_equal_model():
    mask = """n = Shape<start=2>(x) ends = Concat<axis=0>(n, n) part = Slice(table, origin, ends)
        mask = Greater(part, zero) """
    bands = (np.tri(8, dtype=np.float32) - np.tri(8, k=-width, dtype=np.float32) for width in (2, 5))
    narrow, wide = (onnx2jax.compile(streamable(mask + SPELLED, table=x, origin=ints(0, 0))) for x in bands)
    x, run = normal(1, 2, 8), jax.jit(lambda model, x: onnx2jax.pulsify(model, axis="T", size=4).scan(x))

    assert_close(run(narrow, x), narrow(x))
    with pytest.raises(Exception, match="planned for another mask"):
        jax.block_until_ready(run(wide, x))


@pytest.mark.parametrize(
    ("weigh", "hidden"),
    [("kept = Add(scores, part)" + WEIGH, -1e4), ("kept = Mul(scores, part) y = MatMul(kept, q)", 0)],
)
def test_that_holds_for_a_mask_with_a_bias_or_a_decay_in_it(weigh, hidden):
    body = SCORES + "n = Shape<start=2>(x) ends = Concat<axis=0>(n, n) part = Slice(table, origin, ends) "
    tables = (np.where(np.tri(8) > np.tri(8, k=-width), normal(8, 8), hidden) for width in (2, 5))
    narrow, wide = (onnx2jax.compile(streamable(body + weigh, table=x, origin=ints(0, 0))) for x in tables)
    x, run = normal(1, 2, 8), jax.jit(lambda model, x: onnx2jax.pulsify(model, axis="T", size=4).scan(x))

    assert_close(run(narrow, x), narrow(x))
    with pytest.raises(Exception, match="planned for another mask"):
        jax.block_until_ready(run(wide, x))


def test_a_stored_mask_bounds_the_stream_itself():
    mask = """n = Shape<start=2>(x) ends = Concat<axis=0>(n, n) part = Slice(table, origin, ends)
        mask = Greater(part, zero) """
    model = streamable(mask + SPELLED, table=np.tri(40, dtype=np.float32), origin=ints(0, 0))
    stream = assert_streams(model, 0, lengths=(5, 40))

    with pytest.raises(onnx2jax.InvalidInput, match="has 40 rows"):
        stream.scan(normal(1, 2, 41))


@pytest.mark.parametrize(("mask", "causal", "delay"), [(", mask", 0, 1), (", mask", 1, 0), ("", 1, 0)])
def test_the_attention_operator(mask, causal, delay):
    settings = attributes(is_causal=causal, q_num_heads=2, kv_num_heads=2)
    body = BAND + f"q = Transpose<perm=[0,2,1]>(x) y = Attention{settings}(q, q, q{mask})"
    assert_streams(banded(body, -1, 3, opset=23), delay, max_context=None if mask else 23)


def test_the_attention_operator_ignores_nan_past_the_end():
    body = """q = Transpose<perm=[0,2,1]>(x) m = Reshape(q, squares) i = com.microsoft.Inverse(m)
        r = Reshape(i, back) v = Tanh(r) y = Attention<is_causal=1, q_num_heads=1, kv_num_heads=1>(q, q, v)"""
    model = streamable(body, x="float[1,4,T]", squares=ints(-1, 2, 2), back=ints(1, -1, 4), opset=23)
    assert_streams(model, 0, lengths=[9], max_context=23)


def test_attention_to_a_fixed_memory_is_per_frame():
    body = "q = Transpose<perm=[0,2,1]>(x) y = Attention<q_num_heads=1, kv_num_heads=1>(q, memory, memory)"
    assert_streams(streamable(body, memory="float[1,5,2]", opset=23), 0)


def test_a_query_with_no_key_is_refused_if_the_operator_would_give_it_all():
    body = """t = Transpose<perm=[0,2,1]>(x) q = Unsqueeze(t, v1) bias = Where(mask, zero, large)
        y = Attention(q, q, q, bias)"""
    with pytest.raises(onnx2jax.NotStreamable, match="leaves a query no key"):
        state_shapes(banded(BAND + body, 1, 3, large=np.float32(-1e4), opset=23))
    assert state_shapes(banded(BAND + body, 0, 3, large=np.float32(-1e4), opset=23))
    assert state_shapes(banded(BAND + body, 1, 3, large=np.finfo(np.float32).min, opset=23))


def test_products_that_onnx_runtime_fused():
    body = """q = Transpose<perm=[0,2,1]>(x) scores = com.microsoft.FusedMatMul<alpha=0.5, transA=1>(x, x)
        kept = Where(mask, scores, never) weights = Softmax(kept)
        y = com.microsoft.FusedMatMul<alpha=2.0, transB=1>(x, weights)"""
    assert_streams(banded(BAND + body, -1, 2), 1, lengths=[9])


def state_shapes(model, size=1, **options):
    stream = onnx2jax.pulsify(onnx2jax.compile(model), axis="T", size=size, **options)
    return [x.shape for x in jax.eval_shape(stream.init)["buffers"].values()]


@pytest.mark.parametrize(("high", "max_context", "frames"), [(5, None, 5), (20_000, 21, 20), (10**6, 21, 20)])
def test_a_causal_history_is_as_long_at_any_chunk_size(high, max_context, frames):
    second = SPELLED.replace("scores", "s").replace("kept", "k").replace("weights", "w").replace("q", "r")
    body = (
        BAND + SPELLED.replace("y =", "z =") + " u = Transpose<perm=[0,2,1]>(z) " + second.replace("x)", "u)")
    )
    for size in (1, 8, 32):
        shapes = state_shapes(banded(body, 0, high), size, max_context=max_context)
        assert {max(shape) for shape in shapes} == {frames}


@pytest.mark.parametrize(
    ("repeat", "attend"),
    [
        (
            """u = Unsqueeze(h, v2) e = Expand(u, thrice) r = Reshape(e, six_heads)""",
            """t = Transpose<perm=[0,1,3,2]>(r) k = Mul(t, half) scores = MatMul(r, k)
            kept = Where(mask, scores, never) weights = Softmax(kept) y = MatMul(weights, r)""",
        ),
        ("r = Tile(h, repeats)", "y = Attention(r, r, r, mask)"),
    ],
)
def test_grouped_heads_are_stored_before_they_are_repeated(repeat, attend):
    values = {"two_heads": ints(1, 2, -1, 1), "thrice": ints(1, 1, 3, 1, 1), "six_heads": ints(1, 6, -1, 1)}
    values |= {"repeats": ints(1, 3, 1, 1), "half": np.float32(0.5), "opset": 23}
    model = banded(f"{BAND} h = Reshape(x, two_heads) {repeat} {attend}", 0, 5, **values)
    stream = assert_streams(model, 0, lengths=[13])

    assert [x.size for x in jax.eval_shape(stream.init)["buffers"].values()] == [2 * 5]


@pytest.mark.parametrize(("high", "chunk", "frames"), [(4095, 1, 4095), (1, 700, 2098)])
def test_a_wide_window_is_planned_in_little_memory(high, chunk, frames):
    tracemalloc.start()
    try:
        shapes = state_shapes(banded(BAND + SPELLED, 0, high, chunk))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert max(map(max, shapes)) == frames
    assert peak < 2**25


def test_a_few_queries_that_see_further_than_a_wide_window_are_noticed():
    body = "place = Mod(qi, period) all = Equal(place, s5) seen = Or(le, all) wider = And(ge, seen) "
    model = banded(BAND + body + SPELLED.replace("mask", "wider"), 0, 1023, period=np.array(1500))
    with pytest.raises(onnx2jax.NotStreamable, match="max_context"):
        state_shapes(model)


def test_rows_that_the_constants_of_a_mask_point_to_are_looked_at():
    wider = " near = LessOrEqual(gap, s8) both = And(rare, near) seen = Or(le, both) wider = And(ge, seen) "
    attend = wider + SPELLED.replace("mask", "wider")
    each = "place = Mod(qi, period) rare = Equal(place, last)"
    model = banded(BAND + each + attend, 0, 2, period=np.array(500), last=np.array(499))
    assert max(map(max, state_shapes(model))) == 8
    with pytest.raises(onnx2jax.NotStreamable, match="no steady pattern"):
        state_shapes(banded(BAND + "rare = Greater(qi, late)" + attend, 0, 2, late=np.array(9000)))


def test_a_sliding_mask_outlives_the_counter():
    stream = onnx2jax.pulsify(onnx2jax.compile(banded(BAND + SPELLED, 0, 1, 4)), axis="T", size=4)
    chunks = normal(6, 1, 2, 4)
    state, _ = jax.lax.scan(stream.step, stream.init(), chunks)
    late = state | {"clock": state["clock"].at[0].set(2**31 - 2)}

    assert_close(*(jax.lax.scan(stream.step, start, chunks)[1] for start in (late, state)))


def test_gradients_equal_those_of_the_whole_sequence():
    body = "c = Conv<pads=[1,1]>(x, k3) " + SPELLED.replace("(x)", "(c)")
    model, x = onnx2jax.compile(banded(BAND + body, -1, 2)), normal(1, 2, 7)

    streamed = jax.jit(jax.grad(lambda m: onnx2jax.pulsify(m, axis="T", size=2).scan(x).sum()))(model)

    assert_close(jax.tree.leaves(streamed), jax.tree.leaves(jax.grad(lambda m: m(x).sum())(model)), atol=1e-4)


@pytest.mark.parametrize(
    ("body", "low", "high", "reason"),
    [
        (SCORES + "kept = Identity(scores)" + WEIGH, 0, 0, "no mask"),
        (BAND + SPELLED, -(10**6), 0, "no mask"),
        (BAND + SPELLED, 0, 10**6, "max_context"),
        (BAND + SPELLED, 1, 3, "no key"),
        (BAND + SPELLED.replace("Softmax", "Softmax<axis=1>"), 0, 3, "over the queries"),
        (BAND + SCORES + "w = Softmax(scores) m = Where(mask, w, zero) y = MatMul(m, q)", 0, 3, "no mask"),
        (SCORES + "mask = Greater(scores, zero) kept = Where(mask, scores, never)" + WEIGH, 0, 0, "no mask"),
        (
            BAND
            + SCORES
            + 'w = Softmax(scores) m = Cast<to=1>(mask) y = Einsum<equation="qk,bqk,bck->bqc">(m, w, x)',
            0,
            3,
            "no mask",
        ),
        (BAND + SCORES + "y = Where(mask, scores, never)", 0, 3, "two time axes"),
    ],
)
def test_attention_with_no_band_is_refused(body, low, high, reason):
    with pytest.raises(onnx2jax.NotStreamable, match=reason):
        onnx2jax.pulsify(onnx2jax.compile(banded(body, low, high)), axis="T", size=4)
