"""Each rule gives the whole-sequence result, edges included, at the least delay."""

import numpy as np
import pytest

import onnx2jax
from tests.pulse.streaming import POSITIONS, assert_streams, pads, streamable
from tests.support import assert_close, ints, normal

LONG = {"lengths": (8, 9, 11, 22)}
EVEN = {"lengths": (4, 8, 12, 20)}
SUM_BODY = """body = step (float[] h, float[] frame) => (float[] next, float[] out) {
    sum = Add(h, frame) next = Tanh(sum) out = Neg(next) }"""
QUANTISED = {"scale": np.float32(0.05), "point": np.uint8(131), "origin": np.int8(0)}
CODES = (normal(2, 2, 3) * 20).astype(np.int8)


def scales(*values):
    return np.array([1, 1, *values], np.float32)


def case(name, body, delay, options=None, **values):
    return pytest.param(body, delay, options or {}, values, id=name)


PER_FRAME = [
    case(
        "merged with the batch and split again",
        """t = Transpose<perm=[0,2,1]>(x) a = Reshape(t, rows) c = Conv<pads=[1,1]>(x, k3)
        u = Transpose<perm=[0,2,1]>(c) b = Reshape(u, rows) s = Add(a, b) m = Gemm(s, w)
        y = Reshape(m, back)""",
        1,
        x="float[3,2,T]",
        rows=ints(-1, 2),
        w=normal(2, 5),
        back=ints(3, -1, 5),
    ),
    case(
        "frames stacked after a delay",
        "c = Conv<pads=[1,1]>(x, k3) t = Transpose<perm=[0,2,1]>(c) y = Reshape(t, to)",
        1,
        EVEN,
        to=ints(1, -1, 4),
    ),
    case(
        "einsum, norms and reductions",
        """e = Einsum<equation="...ct,cd->...td">(x, w) l = LayerNormalization(e, g) s = Softmax(l)
         r = ReduceMax<keepdims=0>(s, m1) q = Squeeze(r) y = Unsqueeze(q, v1)""",
        0,
        {"size": 1},
        w=normal(2, 3),
        g=normal(3),
    ),
    case(
        "quantised convolution",
        """q = QuantizeLinear(x, scale, point)
        c = QLinearConv<pads=[1,1]>(q, scale, point, w, scale, origin, scale, point)
        y = DequantizeLinear(c, scale, point)""",
        1,
        w=CODES,
        **QUANTISED,
    ),
    case(
        "chunks of a sequence",
        """p = SplitToSequence<axis=1>(x) a = SequenceAt(p, s1) q = SequenceInsert(p, a)
        y = ConcatFromSequence<axis=1>(q)""",
        0,
    ),
    case(
        "a weight that shared a sequence with the stream",
        """p = SequenceConstruct(row, x) q = SequenceErase(p) c = ConcatFromSequence<axis=1>(q)
        u = Unsqueeze(c, v2) y = Add(x, u)""",
        0,
    ),
]

WINDOWS = [
    case(
        "dequantised, with and without a quantised input",
        """k = DequantizeLinear(w, scale, origin) a = Conv<pads=[2,0]>(x, k)
        q = QuantizeLinear(a, scale, point) d = DequantizeLinear(q, scale, point)
        y = Conv<pads=[1,1]>(d, k)""",
        1,
        w=CODES,
        **QUANTISED,
    ),
    case("causal", "y = Conv<pads=[4,0], dilations=[2]>(x, k3)", 0),
    case("padded beyond the kernel", "y = Conv<pads=[6,5], strides=[2]>(x, k2)", 0),
    case("same", 'y = Conv<auto_pad="SAME_LOWER">(x, k4)', 1),
    case(
        "rank 2 with groups",
        "y = Conv<pads=[1,1,0,1], strides=[2,2], group=2>(x, w)",
        0,
        x="float[1,2,5,T]",
        w=normal(4, 1, 2, 3),
    ),
    case(
        "transposed",
        "y = ConvTranspose<strides=[3], pads=[2,1], dilations=[2], output_padding=[1]>(x, k4)",
        2,
    ),
    case("transposed with gaps", "y = ConvTranspose<strides=[4]>(x, k2)", 2),
    case(
        "max pool after a pad", "q = Pad(x, p) y = MaxPool<kernel_shape=[4], pads=[1,1]>(q)", 0, p=pads(2, 0)
    ),
    case(
        "average with a partial window",
        "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1, count_include_pad=1>(x)",
        0,
    ),
    case(
        "centred stft",
        """m = ReduceSum<keepdims=0>(x, v1) p = Pad<mode="reflect">(m, both) s = Unsqueeze(p, v2)
        y = STFT(s, s2, w)""",
        1,
        LONG,
        both=ints(0, 3, 0, 3),
        w=normal(6),
    ),
    case(
        "overlap-add by Col2Im",
        """n = Shape<start=2>(x) a = Mul(n, v2) b = Add(a, v2) s = Concat<axis=0>(v1, b)
        y = Col2Im<strides=[1,2]>(x, s, block)""",
        0,
        x="float[1,4,T]",
        block=ints(1, 4),
    ),
    case(
        "overlap-add by a scatter",
        POSITIONS
        + """h = Mul(at, s2) u = Unsqueeze(h, v1) i = Add(u, within) flat = Reshape(i, m1)
         t = Transpose<perm=[0,2,1]>(x) f = Reshape(t, m1) k = Shape<start=2>(x) a = Mul(k, v2) b = Add(a, v2)
         z = ConstantOfShape(b) y = ScatterElements<reduction="add">(z, flat, f)""",
        0,
        x="float[1,4,T]",
        within=ints(0, 1, 2, 3),
    ),
    case(
        "overlap-add by ScatterND",
        POSITIONS
        + 'i = Unsqueeze(at, v1) t = Transpose<perm=[2,0,1]>(x) y = ScatterND<reduction="add">(t, i, t)',
        0,
    ),
    case(
        "pixel shuffle",
        "s = SpaceToDepth<blocksize=2>(x) y = DepthToSpace<blocksize=2>(s)",
        0,
        EVEN,
        x="float[1,1,2,T]",
    ),
]

MARGINS = [
    case("constant pad", "y = Pad(x, p, one)", 0, p=ints(0, 1, 6, 0, 0, 2)),
    case("edge pad", 'e = Pad<mode="edge">(x, p) s = Sigmoid(e) y = Conv(s, k3)', 0, p=pads(2, 3)),
    case("reflection waits for its source", 'y = Pad<mode="reflect">(x, p)', 4, LONG, p=pads(5, 6)),
    case(
        "pad up to a multiple",
        """n = Shape<start=2>(x) m = Neg(n) r = Mod(m, v4) p = Concat<axis=0>(five, r) q = Pad(x, p)
        y = Conv<strides=[4]>(q, k4)""",
        0,
        five=ints(0, 0, 0, 0, 0),
    ),
    case("prefix and suffix", "y = Concat<axis=2>(a, x, b)", 0, a=normal(1, 2, 5), b=normal(1, 2, 3)),
    case(
        "first frame repeated before",
        "f = Slice(x, v0, v1, v2) c = Concat<axis=2>(f, f, x) y = Conv(c, k3)",
        0,
    ),
    case(
        "last frame repeated after",
        "f = Slice(x, m1, end, v2) c = Concat<axis=2>(x, f, f) y = Conv(c, k3)",
        2,
    ),
    case("strided slice", "y = Slice(x, v1, m1, v2, v2)", 1),
    case(
        "cropped to the input",
        "c = Conv<pads=[2,2]>(x, k3) n = Shape<start=2>(x) s = Slice(c, v0, n, v2) y = Add(s, x)",
        0,
    ),
    case("linear resize", 'y = Resize<mode="linear">(x, "", s)', 1, s=scales(2)),
    case(
        "cubic resize",
        'y = Resize<mode="cubic", exclude_outside=1>(x, "", s)',
        2,
        {"atol": 1e-4},
        x="float[1,1,3,T]",
        s=scales(2, 1.5),
    ),
    case("upsample", "y = Upsample(x, s)", 0, s=scales(2), opset=9),
    case("resize before opset 11", "y = Resize(x, s)", 0, s=scales(2), opset=10),
    case("resize down", 'y = Resize<mode="linear">(x, "", s)', 0, s=scales(0.5)),
    case("resize to sizes", 'd = Shape(x) s = Mul(d, by) y = Resize(x, "", "", s)', 0, by=ints(1, 1, 3)),
    case(
        "unfolded by a gather",
        POSITIONS
        + """l = Sub(n, s2) st = Range(s0, l, s2) u = Unsqueeze(st, v1) i = Add(u, within)
        y = Gather<axis=2>(x, i)""",
        1,
        within=ints(0, 1, 2),
    ),
    case("exclusive sum", "p = Pad(x, two, one) y = CumSum<exclusive=1>(p, s2)", 0, two=pads(2, 0)),
]

LOOPS = [
    case(
        "lstm after a delay",
        """c = Conv<pads=[2,2]>(x, k5) t = Transpose<perm=[2,0,1]>(c)
        y, h, cell = LSTM<hidden_size=2>(t, w, r, b, "", first)""",
        2,
        outputs="y, h, cell",
        w=normal(1, 8, 2),
        r=normal(1, 8, 2),
        b=normal(1, 16),
        first="float[1,1,2]",
    ),
    case(
        "gru across features, from a state as long as the stream",
        """t = Transpose<perm=[1,0,2]>(x) u = Reshape(t, to) n = Shape<start=2>(x) m = Mul(n, v3)
        s = Concat<axis=0>(v2, m, v2) h = ConstantOfShape<value=float[1]{0.5}>(s)
        g = GRU<hidden_size=2, direction="bidirectional">(u, w, r, "", "", h) y = Reshape(g, back)""",
        0,
        x="float[3,2,T]",
        to=ints(2, -1, 1),
        back=ints(2, 2, 3, -1, 2),
        w=normal(2, 6, 1),
        r=normal(2, 6, 2),
    ),
    case(
        "scan along time",
        f"""c = Conv<pads=[1,1]>(x, k3)
        last, y = Scan<num_scan_inputs=1, scan_input_axes=[2], {SUM_BODY}>(row, c)""",
        1,
        outputs="y, last",
    ),
    case(
        "scan across channels with a convolution in its body",
        """d = Shape(x) s = Slice(d, v1, end) h = ConstantOfShape(s)
        last, y = Scan<num_scan_inputs=1, scan_input_directions=[1],
        body = step (float[] old, float[] f) => (float[] next, float[] out) { a = Add(old, f)
        u = Unsqueeze(a, v0) c = Conv<pads=[1,1]>(u, k3) next = Squeeze(c, v0) out = Neg(next) }>(h, x)""",
        2,
        outputs="y, last",
        x="float[2,2,T]",
    ),
    case(
        "loop that appends slices",
        POSITIONS
        + """e = SequenceEmpty()
        last, all = Loop(n, yes, row, e) <body = step (int64 i, bool go, float[1,2] h, seq(float[]) old)
        => (bool more, float[1,2] next, seq(float[]) new) { a = Unsqueeze(i, v0) b = Add(a, v1)
        f = Slice(x, a, b, v2) g = Squeeze(f, v2) p = Cast<to=1>(i) s = Sum(h, g, p) next = Sin(s)
        new = SequenceInsert(old, next) more = Identity(yes) }>
        y = ConcatFromSequence<axis=2, new_axis=1>(all)""",
        0,
        outputs="y, last",
    ),
    case(
        "loop whose work on weights is hoisted",
        POSITIONS
        + """last, y = Loop(n, yes, row) <body = step (int64 i, bool go, float[1,2] h)
        => (bool more, float[1,2] next, float[1,2] out) { u = Neg(w) f = Gather<axis=2>(x, i)
        p = MatMul(f, u) next = Add(h, p) out = Neg(next) more = Identity(yes) }>""",
        0,
        w=normal(2, 2),
    ),
    case(
        "loop with no inputs",
        """y = Loop("", "") <body = step (int64 i, bool go) => (bool more, float[1,2,T] out) {
         more = Less(i, s1) out = Neg(x) }>""",
        0,
    ),
    case("running totals of int64", "i = Cast<to=7>(x) c = CumSum(i, s2) y = ReduceSum(c)", 0),
    case(
        "loop of layers",
        """y = Loop(s2, yes, x) <body = step (int64 i, bool go, float[] h) => (bool more, float[] next) {
         next = Conv<pads=[1,1]>(h, k3) more = Identity(go) }>""",
        2,
    ),
    case(
        "if on a fixed input",
        """y = If(c) <then_branch = a () => (float[] t) { t = Conv<pads=[1,1]>(x, k3) },
         else_branch = b () => (float[] e) { e = Neg(x) }>""",
        1,
        c="bool",
    ),
    case(
        "summaries",
        """y = Conv<pads=[1,1]>(x, k3) m = GlobalAveragePool(y) a = Tanh(m) b = ReduceMax(y, v2)
        c = Gather<axis=2>(y, m1) d = Gather<axis=2>(y, s1)""",
        1,
        outputs="y, a, b, c, d",
    ),
]

POSITION = [
    case("mask of the real frames", POSITIONS + "real = Less(at, n) y = Where(real, x, one)", 0),
    case(
        "sinusoid after a delay",
        POSITIONS + "f = Cast<to=1>(at) e = Sin(f) c = Conv<pads=[1,1]>(x, k3) y = Add(c, e)",
        1,
    ),
    case("table", POSITIONS + "e = Gather<axis=1>(table, at) y = Add(x, e)", 0, table=normal(2, 23)),
    case(
        "window sum of ones",
        """d = Shape(x) o = Expand(one, d) s = ConvTranspose<strides=[2]>(o, k4)
        t = ConvTranspose<strides=[2]>(x, k4) y = Mul(t, s)""",
        0,
    ),
    case(
        "tiled speaker",
        "n = Shape<start=2>(x) r = Concat<axis=0>(v1, v1, n) t = Tile(who, r) y = Concat<axis=1>(x, t)",
        0,
        who="float[1,3,1]",
    ),
]


@pytest.mark.parametrize(
    ("body", "delay", "options", "values"), PER_FRAME + WINDOWS + MARGINS + LOOPS + POSITION
)
def test_streams_like_the_whole_sequence(body, delay, options, values):
    assert_streams(streamable(body, **values), delay, **options)


@pytest.mark.parametrize("options", [{"platform": "cuda"}, {"precision": "bfloat16"}])
def test_other_lowerings_stream_too(options):
    body = (
        "c = Conv<pads=[1,1]>(x, k3) p = MaxPool<kernel_shape=[2]>(c) y = ConvTranspose<strides=[2]>(p, k4)"
    )
    model, x = onnx2jax.compile(streamable(body), **options), normal(1, 2, 9)
    assert_close(onnx2jax.pulsify(model, axis="T", size=2).scan(x), model(x), atol=1e-2)
