"""What follows from positions has no delay, and can shape a mask, however it is computed."""

import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import POSITIONS, assert_streams, stepped, streamable
from tests.support import assert_close, ints, normal, reference

ROWS = POSITIONS + "nv = Unsqueeze(n, v0) column = Unsqueeze(at, v1) "
BAND = "gap = Sub(column, at) ge = GreaterOrEqual(gap, s0) le = LessOrEqual(gap, s4) band = And(ge, le) "
ATTEND = """ q = Transpose<perm=[0,2,1]>(x) scores = MatMul(q, x) kept = Where(mask, scores, never)
    weights = Softmax(kept) y = MatMul(weights, q)"""
PAIRS = "zeros = Mul(column, s0) pairs = Concat<axis=1>(zeros, column) "
PACKED = """first = Slice(ids, v0, v1, v1) before = Sub(first, s1) joined = Concat<axis=1>(before, ids)
    left = Slice(joined, v0, nv, v1) right = Slice(joined, v1, end, v1) jump = Sub(right, left)
    steady = Equal(jump, s1) jumps = Not(steady) counted = Cast<to=7>(jumps) number = CumSum(counted, s1)
    of_key = GatherND(number, pairs) of_query = Unsqueeze(of_key, v1) same = Equal(of_query, of_key)
    causal = LessOrEqual(at, column) mask = And(causal, same)"""


def pulsified(model, size=2, **options):
    return onnx2jax.pulsify(onnx2jax.compile(model), axis="T", size=size, **options)


def assert_streams_with(model, extra, **options):
    """With a second streamed input, and no delay."""
    stream, feeds = pulsified(model, **options), {"x": normal(1, 2, 17), "ids": extra[None]}
    want = reference(model, feeds)
    assert stream.outputs["y"].delay == 0
    with np.errstate(invalid="ignore"):  # integers have no NaN to put past the end
        assert_close(stepped(stream, feeds, [want[0].shape]), want, atol=2e-5)


def test_sequences_that_are_packed_by_position_need_no_max_context():
    model = streamable(ROWS + PAIRS + "again = Mod(at, s5) ids = Unsqueeze(again, v0) " + PACKED + ATTEND)
    assert_streams(model, 0, size=2, lengths=[23])


def test_sequences_that_are_packed_by_an_input():
    model = streamable(ROWS + PAIRS + PACKED + ATTEND, ids="int64[1,T]")
    assert_streams_with(model, np.array([*range(3, 9), *range(4), *range(7)]), max_context=20)


@pytest.mark.parametrize(
    "mask",
    [
        PAIRS
        + """real = Cast<to=9>(ids) keys = GatherND(real, pairs)
        both = And(band, keys) mask = Cast<to=9>(both)""",
        """wide = Unsqueeze(at, v0) keys = GatherElements<axis=1>(ids, wide) ones = Cast<to=7>(band)
        both = Mul(ones, keys) hidden = Equal(both, s0) mask = Not(hidden)""",
        """square = Concat<axis=0>(nv, nv) all = Expand(at, square) keys = Gather<axis=1>(ids, all)
        real = Cast<to=9>(keys) mask = And(band, real)""",
        """real = Cast<to=9>(ids) new = And(band, real) places = Unsqueeze(at, v1)
        mask = ScatterND(band, places, new)""",
    ],
)
def test_a_padding_mask_leaves_the_band_readable(mask):
    model = streamable(ROWS + BAND + mask + ATTEND, ids="int64[1,T]")
    assert_streams_with(model, (np.arange(17) % 4 != 2).astype(np.int64))


def test_positions_that_are_moved_have_no_delay():
    """Each term is also the limit of a mask, which the host must be able to read."""
    terms = {
        "zeros": "Pad(at, crop)",
        "edge": 'Pad<mode="edge">(at, crop)',
        "mirror": 'Pad<mode="reflect">(at, crop)',
        "prefix": "Slice(longer, v0, nv)",
        "count": "CumSum<exclusive=1>(odd, s0)",
        "ahead": "Gather(twice, at)",
        "fixed": "Add(third, at)",
    }
    body = """longer = Concat<axis=0>(two, at) odd = Mod(at, s2) double = Mul(n, s2)
        whole = Range(s0, double, s1) twice = Slice(whole, v1, end, v0, v2) third = Gather(at, s2) """
    body += " ".join(f"{name} = {term} f_{name} = Cast<to=1>({name})" for name, term in terms.items())
    body += f""" total = Sum({", ".join(f"f_{name}" for name in terms)}) wave = Sin(total)
        big = Greater(wave, zero) inner = Mod(gap, s4) edges = Equal(inner, s0) own = And(edges, band)
        some = And(big, band) mask = Or(some, own)"""
    model = streamable(ROWS + BAND + body + ATTEND, crop=ints(2, -2), two=ints(7, 4))
    assert_streams(model, 0, size=3, lengths=(5, 23))


@pytest.mark.parametrize(
    "late",
    [
        "late = Equal(at, far)",
        "p = Pad(at, crop) late = Equal(p, s1)",
        "m = Mod(at, hundred) e = Equal(m, s0) c = Cast<to=7>(e) k = CumSum(c, s0) late = Equal(k, twenty)",
        'u = Cast<to=13>(at) k = BitShift<direction="RIGHT">(u, bits) late = Cast<to=9>(k)',
    ],
    ids=["constant", "padded", "summed", "shifted"],
)
def test_a_running_sum_may_show_its_pattern_late(late):
    values = {"far": np.array(70_000), "crop": ints(2000, -2000), "bits": np.array(11, np.uint64)}
    values |= {"hundred": np.array(100), "twenty": np.array(20)}
    body = POSITIONS + late + " f = Cast<to=1>(late) sums = CumSum(f, s0) y = Add(x, sums)"
    assert_streams(streamable(body, **values), 0, size=8192, lengths=[70_010])


def test_stacked_positions_count_as_far_as_their_frames():
    body = """wide = Expand(column, features) stacked = Reshape(wide, pairs)
        last = Gather<axis=1>(stacked, m1) y = Squeeze(last, v1)"""
    stream = pulsified(streamable(ROWS + body, features=ints(1, 64), pairs=ints(-1, 128)))
    state = stream.init() | {"clock": np.array([2**30, 2**31 - 1], np.int32)}
    assert stream.step(state, normal(1, 2, 2))[1].tolist() == [2**30 + 1]


def test_indices_that_fall_out_of_step_late_are_refused():
    body = "late = Equal(at, far) back = Sub(at, s3) i = Where(late, back, at) y = Gather<axis=2>(x, i)"
    with pytest.raises(onnx2jax.NotStreamable, match="no steady pattern"):
        pulsified(streamable(POSITIONS + body, far=np.array(500_000)))


def test_overlap_add_at_indices_gathered_from_a_range():
    body = """frames = Transpose<perm=[0,2,1]>(x) wide = MatMul(frames, basis) flat = Reshape(wide, m1)
        hops = Mul(n, s2) total = Add(hops, s4) totals = Unsqueeze(total, v0) zeros = ConstantOfShape(totals)
        samples = Range(s0, total, s1) starts = Range(s0, hops, s2) column = Unsqueeze(starts, v1)
        windows = Add(column, within) unfolded = Gather(samples, windows) places = Reshape(unfolded, each)
        y = ScatterND<reduction="add">(zeros, places, flat)"""
    model = streamable(POSITIONS + body, basis=normal(2, 6), within=np.arange(6), each=ints(-1, 1))
    assert_streams(model, 0, size=3, lengths=(1, 10))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("back = Sub(at, s1) p = Gather(at, back) f = Cast<to=1>(p) y = Add(x, f)", "count from the end"),
        ("p = Range(n, s0, down) f = Cast<to=1>(p) y = Add(x, f)", "depends on the total length"),
        ("p = Slice(at, m1, start, v0, m1) f = Cast<to=1>(p) y = Add(x, f)", "runs backward"),
        ("p = Concat<axis=0>(at, at) y = Cast<to=1>(p)", "one whole sequence after another"),
        (  # a limit that data of moderate size would never pass
            "big = Max(x, one) f = Cast<to=7>(big) m = Greater(f, s1) mask = Slice(m, v0, v1, v1)" + ATTEND,
            "no mask",
        ),
    ],
)
def test_what_is_no_function_of_position_is_refused(body, reason):
    with pytest.raises(onnx2jax.NotStreamable, match=reason):
        pulsified(streamable(POSITIONS + body, down=np.array(-1), start=ints(1 - 2**63)))
