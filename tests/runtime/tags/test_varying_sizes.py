"""Each operator that has a rule for padding, in a bucket and with `Padded` inputs, against ONNX Runtime."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.runtime.tags import varying
from tests.runtime.tags.varying import Varying
from tests.support import INT64_MAX, INT64_MIN, assert_close, graph, ints, normal, reference

STORED = {
    **{f"i{n}": np.int64(n) for n in range(4)},
    **{f"v{n}": ints(n) for n in range(5)},
    "back1": ints(-1),
    "back3": ints(-3),
    "end": ints(INT64_MAX),
    "front": ints(INT64_MIN),
    "f0": np.float32(0),
    "half": np.float32(0.5),
    "third": np.float32(3),
    "gain": normal(4),
    "shift": normal(4, seed=1),
    "spread": np.abs(normal(4)) + 1,
    "kernel": normal(4, 4, 3) / 3,
    "square": normal(4, 4, 3, 3) / 6,
    "codes": (normal(4, 4, 3) * 40).astype(np.int8),
    "step": np.float32(0.05),
    "zero_point": np.uint8(120),
    "no_shift": np.int8(0),
    "table": normal(40, 4),
    "margins": ints(0, 0, 2, 0, 0, 3),
    "crops": ints(0, 0, -2, 0, 0, 3),
    "hann": np.hanning(6).astype(np.float32),
}
LENGTH = "s = Shape(x) n = Gather(s, i2) m = Unsqueeze(n, v0)"
QUANTISED = "q = QuantizeLinear(x, step, zero_point)"


def signal(body, outputs="y", opset=21, **stored):
    return Varying(body, {"x": "B,4,T"}, STORED | stored, outputs, opset)


def image(body, outputs="y", opset=21, **stored):
    return Varying(body, {"x": "B,4,T,S"}, STORED | stored, outputs, opset)


WINDOWS = [
    signal("y = Conv<pads=[2,1], strides=[3], dilations=[2]>(x, kernel, shift)"),
    image("c = Conv<pads=[1,1,1,1]>(x, square) r = Relu(c) d = Conv(r, square) y = GlobalAveragePool(d)"),
    image('y = Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, square, shift)'),
    image('y = Conv<auto_pad="SAME_LOWER", strides=[2,1]>(x, square)'),
    image('y = com.microsoft.FusedConv<pads=[1,1,1,1], activation="Relu">(x, square, shift, x)'),
    signal(f"{QUANTISED} y = ConvInteger<pads=[1,2]>(q, codes, zero_point)"),
    signal(
        f"{QUANTISED} y = QLinearConv<pads=[1,1]>"
        "(q, step, zero_point, codes, step, no_shift, half, zero_point)"
    ),
    signal("y = ConvTranspose<pads=[1,2], strides=[3], output_padding=[1]>(x, kernel, shift)"),
    image('y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(x, square)'),
    image("y = MaxPool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1], ceil_mode=1>(x)"),
    image('y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)'),
    image(
        "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) "
        "s = Shape(x) y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)",
        "y, i",
    ),
    image("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"),
    image("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,1], count_include_pad=1>(x)"),
    signal('y = AveragePool<kernel_shape=[4], strides=[3], auto_pad="SAME_LOWER">(x)'),
    signal("y = LpPool<kernel_shape=[3], strides=[2]>(x)"),
    image(f"{QUANTISED} y = com.microsoft.QLinearGlobalAveragePool(q, step, zero_point, step, zero_point)"),
    image(
        f"{QUANTISED} y = com.microsoft.QLinearAveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>"
        "(q, step, zero_point, third, zero_point)"
    ),
    Varying("y = STFT(x, i2, hann)", {"x": "B,T,1"}, STORED),
    signal(f"{LENGTH} a = Mul(m, v2) b = Add(a, v2) y = Col2Im<strides=[2]>(x, b, v4)"),
    image("y = DepthToSpace<blocksize=2>(x)"),
    image("d = DepthToSpace<blocksize=2>(x) y = SpaceToDepth<blocksize=2>(d)"),
]
RESIZES = [
    image(
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", by)',
        by=np.float32([1, 1, 2, 3]),
    ),
    image('y = Resize<mode="linear">(x, "", by)', by=np.float32([1, 1, 1.7, 0.6])),
    image('y = Resize<mode="cubic", exclude_outside=1>(x, "", by)', by=np.float32([1, 1, 2, 2])),
    image(
        'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", by)',
        by=np.float32([1, 1, 2, 2]),
    ),
    image('p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) s = Shape(x) y = Resize(p, "", "", s)'),
    image('s = Shape<end=2>(x) t = Concat<axis=0>(s, v4, v3) y = Resize<mode="linear">(x, "", "", t)'),
    image('y = Upsample<mode="linear">(x, by)', opset=9, by=np.float32([1, 1, 2, 2])),
    *(
        Varying(f"y = GridSample<{options}>(x, grid)", {"x": "B,2,T,S", "grid": "B,P,S,2"})
        for options in ('mode="cubic"', 'padding_mode="border"', 'padding_mode="reflection", align_corners=1')
    ),
    *(
        Varying(
            f"s = Shape(x) y = AffineGrid<align_corners={corners}>(theta, s)",
            {"x": "B,2,T,S", "theta": "B,2,3"},
        )
        for corners in (0, 1)
    ),
    *(
        Varying(
            f"y = RoiAlign<output_height=2, output_width=3, sampling_ratio={ratio}>(x, boxes, images)",
            {
                "x": "1,2,T,S",
                "boxes": ("P,4", lambda x, _: np.abs(x) + np.float32([1, 2, 9, 12])),
                "images": ("P", lambda x, _: np.zeros(x.shape, np.int64)),
            },
        )
        for ratio in (0, 2)
    ),
]
MOVES = [
    *(signal(f'y = Pad<mode="{mode}">(x, margins)') for mode in ("constant", "edge", "reflect", "wrap")),
    signal("y = Pad(x, crops, half)"),
    signal(f"{LENGTH} a = Neg(m) r = Mod(a, v4) p = Concat<axis=0>(v0, v0, r, v0, v0, v1) y = Pad(x, p)"),
    signal("y = Slice(x, back3, end, v2)"),
    signal("y = Slice(x, v1, back1, v2, v2)"),
    signal("y = Slice(x, back1, front, v2, back3)"),
    signal(f"{LENGTH} h = Div(m, v2) y = Slice(table, h, m)"),
    signal("y, z = Split<axis=2, num_outputs=2>(x)", "y, z"),
    signal(f"{LENGTH} r = Sub(m, v3) p = Concat<axis=0>(v3, r) y, z = Split<axis=2>(x, p)", "y, z"),
    signal("y = Tile(x, twice)", twice=ints(2, 1, 2)),
    signal(f"{LENGTH} r = Concat<axis=0>(m, v1) y = Tile(table, r)"),
    signal(
        "a = Transpose<perm=[0,2,1]>(x) b = Reshape(a, rows) c = Tanh(b) s = Shape(a) y = Reshape(c, s)",
        rows=ints(-1, 4),
    ),
    image("y = Reshape(x, merged)", merged=ints(0, 2, -1)),
    image("y = Flatten(x)"),
    Varying("y = Concat<axis=1>(a, b, a)", {"a": "B,T,2", "b": "B,S,2"}),
    signal(
        f"{LENGTH} rest = Sub(twenty, m) p = Concat<axis=0>(v1, v4, rest) o = ConstantOfShape(p) "
        "a = Slice(x, v0, v1, v0) y = Concat<axis=2>(a, o, a)",
        twenty=ints(20),
    ),
    signal("o = Optional(x) has = OptionalHasElement(o) y = OptionalGetElement(o)", "y, has"),
    image("c = Conv(x, square) y = Concat<axis=2>(c, c)"),
    Varying(
        "a = Mul(x, large) b = Concat<axis=1>(a, a) c = Slice(b, back3, end, v1) d = Flatten<axis=0>(c) "
        "e = Flatten<axis=0>(b) f = Concat<axis=1>(d, e) s = ReduceSum(f, v1) y = Mod(s, prime)",
        {"x": ("B,T", lambda x, _: (np.abs(x) * 99).astype(np.int64))},
        STORED | {"large": np.int64(2**31 + 11), "prime": np.int64(1009)},
    ),
    signal("y = Gather<axis=2>(x, back1)"),
    signal(f"{LENGTH} k = Sub(n, i2) y = Gather<axis=2>(x, k)"),
    signal(f"{LENGTH} r = Range(i0, n, i1) y = Gather(table, r)"),
    signal(f"{LENGTH} d = Neg(i2) r = Range(n, i1, d) y = Cast<to=1>(r)"),
    signal(f"{LENGTH} f = Cast<to=1>(n) y = Range(f0, f, half)"),
    signal(
        f"{LENGTH} f = Cast<to=1>(m) d = Div(f, third) c = Ceil(d) k = Cast<to=7>(c) y = Slice(x, v0, k, v2)"
    ),
    signal(f"{LENGTH} f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)"),
    signal(
        f"{LENGTH} c = Greater(m, twelve) k = Where(c, twelve, m) y = Slice(x, v0, k, v2)", twelve=ints(12)
    ),
    signal(f"{LENGTH} p = Concat<axis=0>(m, m) o = ConstantOfShape(p) e = EyeLike(o) y = Trilu<upper=0>(e)"),
    signal(f"{LENGTH} k = ArgMax<axis=2>(x) y = OneHot(k, n, off_on)", off_on=np.float32([0, 1])),
    signal(
        "l = SplitToSequence<axis=1>(x) a = SequenceAt(l, i1) k = SequenceInsert(l, a) "
        "y = ConcatFromSequence<axis=2>(k)"
    ),
    Varying(
        "y = ReverseSequence(x, n)",
        {"x": "T,B,2", "n": ("B", lambda x, sizes: sizes["T"] - np.arange(len(x)))},
    ),
]
NORMALISATIONS = [
    image("c = Conv(x, square) y = InstanceNormalization(c, gain, shift)"),
    signal("y = GroupNormalization<num_groups=2>(x, gain, shift)"),
    image("c = Conv(x, square) y = MeanVarianceNormalization(c)"),
    signal("y, a, b = BatchNormalization<training_mode=1>(x, gain, shift, shift, spread)", "y, a, b"),
    signal("g = Unsqueeze(gain, v1) y = LayerNormalization<axis=1>(x, g)"),
    signal("y, a, b = DynamicQuantizeLinear(x)", "y, a, b"),
    Varying(
        "m = ReduceMean<keepdims=0>(x, others) v = Mul(m, m) y = BatchNormalization(x, v, m, m, v)",
        {"x": "1,T,4"},
        {"others": ints(0, 2)},
    ),
    Varying("y = ai.onnx.ml.Scaler<offset=[1.0,2.0], scale=[2.0,3.0]>(x)", {"x": "T,2"}),
    *(
        Varying(
            f"y, logs = SoftmaxCrossEntropyLoss{options}(x, labels, spread)",
            {"x": "B,4,T", "labels": ("B,T", lambda x, _: (x > 0) + np.int64(1))},
            STORED,
            "y, logs",
        )
        for options in ("", '<reduction="none", ignore_index=2>')
    ),
]
CODES = [
    signal(f"{QUANTISED} t = Transpose<perm=[0,2,1]>(q) y = MatMulInteger(q, t, zero_point, zero_point)"),
    signal(
        f"{QUANTISED} y = com.microsoft.QLinearConcat<axis=2>"
        "(third, zero_point, q, step, zero_point, q, half, zero_point)"
    ),
    signal(
        f"{QUANTISED} y = com.microsoft.QLinearSoftmax<opset=13>(q, step, zero_point, fine, none)",
        fine=np.float32(1 / 256),
        none=np.uint8(0),
    ),
]


def recurrent(kind, gates, attributes="", lengths=False):
    weights = {"w": normal(2, gates * 3, 4), "r": normal(2, gates * 3, 3) / 2, "b": normal(2, gates * 6)}
    inputs = {"x": "T,B,4", "h0": "2,B,3"}
    if lengths:
        inputs["n"] = ("B", lambda x, sizes: np.int32(sizes["T"] - 3 * np.arange(len(x))))
    given = "n" if lengths else '""'
    body = f'y, h = {kind}<hidden_size=3, direction="bidirectional"{attributes}>(x, w, r, b, {given}, h0)'
    return Varying(body, inputs, weights, "y, h")


CELL = """cell (float[?,4] old, float[?,4] row) => (float[?,4] new, float[?,4] out) {
    a = Add(old, row) new = Tanh(a) out = Mul(new, gain)
}"""
COUNTED = """s = Shape(x) n = Gather(s, i0)
    h, y = Loop(n, "", h0) <body = cell (int64 i, bool go, float[?,4] old)
        => (bool on, float[?,4] new, float[?,4] out) {
        on = Identity(go) READ a = Add(old, row) new = Tanh(a) out = Identity(new)
    }>"""
LISTED = """rows = SplitToSequence<keepdims=0>(x) n = SequenceLength(rows) none = SequenceEmpty()
    all, h = Loop(n, "", none, h0) <body = cell (int64 i, bool go, seq(float[?,4]) done, float[?,4] old)
        => (bool on, seq(float[?,4]) more, float[?,4] new) {
        on = Identity(go) row = SequenceAt(rows, i) a = Add(old, row) new = Tanh(a)
        more = SequenceInsert(done, new)
    }> y = ConcatFromSequence<axis=1, new_axis=NEW>(all)"""
FRAMES = {"x": "T,B,4", "h0": "B,4"}
LOOPS = [
    recurrent("RNN", 1),
    recurrent("GRU", 3, lengths=True),
    recurrent("LSTM", 4),
    Varying(f"h, y = Scan<num_scan_inputs=1, body={CELL}>(h0, x)", FRAMES, STORED, "y, h"),
    Varying(
        f"h, y = Scan<num_scan_inputs=1, scan_input_directions=[1], scan_output_directions=[1], "
        f"scan_output_axes=[1], body={CELL}>(h0, x)",
        FRAMES,
        STORED,
        "y, h",
    ),
    Varying(COUNTED.replace("READ", "row = Gather(x, i)"), FRAMES, STORED, "y, h"),
    Varying(
        COUNTED.replace(
            "READ", "j = Unsqueeze(i, v0) k = Add(j, v1) f = Slice(x, j, k) row = Squeeze(f, v0)"
        ),
        FRAMES,
        STORED,
        "y, h",
    ),
    *(Varying(LISTED.replace("NEW", new), FRAMES, STORED, "y, h") for new in "01"),
    signal(
        "e = Erf(x) t = ReduceSum<keepdims=0>(e) c = Greater(t, f0) "
        "y = If(c) <then_branch = a () => (float[?,4,?] p) "
        "{ p = Softmax(x) }, else_branch = b () => (float[?,4,?] q) { q = Relu(x) }>"
    ),
]


def _ones_but_the_last(x, sizes):
    return (np.arange(x.shape[-1]) < x.shape[-1] - 1) * np.ones(x.shape, np.int32)


def _ids(x, sizes):
    return (np.abs(x) * 9).astype(np.int32)


TOKENS = {"q": "B,T,8", "k": "B,T,8", "v": "B,T,8"}
PAST = {"pk": "B,2,P,4", "pv": "B,2,P,4"}
ANGLES = {"cos": np.cos(normal(24, 2)), "sin": np.sin(normal(24, 2))}
ATTENTION = [
    Varying(
        "t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) d = Mul(s, half) p = Softmax(d) y = MatMul(p, k)",
        {"q": "B,T,4", "k": "B,S,4"},
        STORED,
    ),
    Varying(
        'y, keys, values = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(q, k, v, "", pk, pv)',
        TOKENS | PAST,
        outputs="y, keys, values",
        opset=23,
    ),
    Varying("y = Attention(q, k, k, m)", {"q": "B,2,T,4", "k": "B,2,S,4", "m": "T,S"}, opset=23),
    Varying(
        "y, present = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, m, past)",
        {"x": "B,T,8", "m": ("B,P_T", _ones_but_the_last), "past": "2,B,2,P,4"},
        {"w": normal(8, 24) / 3, "b": normal(24)},
        "y, present",
    ),
    Varying(
        'y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, "", m, "", pk, pv)',
        {"q": "B,T,8", "k": "B,S,8", "v": "B,S,8", "m": ("B,P_S", _ones_but_the_last)} | PAST,
        outputs="y, keys, values",
    ),
    Varying(
        "s = Shape(m) l = Gather(s, i1) total = Cast<to=6>(l) a = ReduceSum<keepdims=0>(m, v1) "
        "n = Sub(a, one) "
        "y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2, do_rotary=1>"
        "(q, k, v, pk, pv, n, total, cos, sin)",
        dict.fromkeys("qkv", "1,T,32")
        | {"pk": "1,2,P,16", "pv": "1,2,P,16", "m": ("1,P_T", lambda x, _: np.ones(x.shape, np.int32))},
        STORED | {"one": np.int32(1), "cos": np.cos(normal(24, 8)), "sin": np.sin(normal(24, 8))},
        "y, keys, values",
    ),
    Varying(
        "y = com.microsoft.Attention<num_heads=2>(x, w, b, m)",
        {"x": "B,T,8", "m": ("B,1", lambda x, _: np.ones(x.shape, np.int32))},
        {"w": normal(8, 24) / 3, "b": normal(24)},
    ),
    Varying(
        "s = Shape<start=2, end=3>(k) a = Slice(long, v0, s, v2) b = Slice(long, s, end, v2) "
        'y, keys, values = Attention(k, b, b, "", a, a)',
        {"k": "1,2,T,4", "long": "1,2,20,4"},
        STORED,
        "y, keys, values",
        opset=23,
    ),
    Varying(
        f"{LENGTH} c = Slice(cos, v0, m) d = Slice(sin, v0, m) r = Range(i0, n, i1) p = Unsqueeze(r, v0) "
        "y = RotaryEmbedding(x, c, d, p)",
        {"x": "1,2,T,4"},
        STORED | ANGLES,
        opset=23,
    ),
    Varying("y = com.microsoft.RotaryEmbedding(x, v3, cos, sin)", {"x": "B,2,T,4"}, STORED | ANGLES),
    Varying(
        'y, count = com.microsoft.EmbedLayerNormalization(ids, "", table, places, "", gain, shift, m)',
        {"ids": ("B,T", _ids), "m": ("B,T", _ones_but_the_last)},
        STORED | {"places": normal(16, 4)},
        "y, count",
    ),
]
GATES = {"codes": (normal(1, 2, 8) * 40).astype(np.int8), "scale": np.float32([0.03]), "zero": np.int8([0])}
# ONNX Runtime lacks these on the CPU, or draws and rounds otherwise.
WITH_NO_REFERENCE = [
    signal("y, kept = Dropout(x, half, yes)", "y, kept", yes=np.array(True)),
    signal("p = Sigmoid(x) y = Bernoulli(p) z = RandomNormalLike(x)", "y, z"),
    Varying(
        'y, h = LSTM<hidden_size=3, layout=1, direction="reverse">(x, w, r)',
        {"x": "B,T,4"},
        {"w": normal(1, 12, 4), "r": normal(1, 12, 3)},
        "y, h",
    ),
    Varying(
        "y, h = com.microsoft.DynamicQuantizeLSTM<hidden_size=2>"
        '(x, codes, codes, "", "", "", "", "", scale, zero, scale, zero)',
        {"x": "T,B,2"},
        GATES,
        "y, h",
    ),
    Varying(
        "y, state = LinearAttention<q_num_heads=2, kv_num_heads=2>(q, q, q, past, rate, rate)",
        {"q": "B,T,4", "past": "B,2,2,2", "rate": ("B,T,2", lambda x, _: -np.abs(x) / 9)},
        outputs="y, state",
        opset=27,
    ),
    Varying(
        'y, state = CausalConvWithState(x, taps, "", past)',
        {"x": "B,4,T", "past": "B,4,2"},
        {"taps": normal(4, 1, 3)},
        "y, state",
        opset=27,
    ),
    Varying(
        'y = com.microsoft.MoE<k=2, activation_type="relu">(x, logits, w1, "", w2)',
        {"x": "1,T,4", "logits": "T,3"},
        {"w1": normal(3, 2, 4), "w2": normal(3, 4, 2)},
    ),
    Varying(
        "y, z = com.microsoft.SkipGroupNorm<groups=2, activation=1>(x, gain, shift, skip, shift)",
        {"x": "B,T,S,4", "skip": "B,1,1,4"},
        STORED,
        "y, z",
    ),
    Varying(
        'y = com.microsoft.NhwcConv<auto_pad="SAME_UPPER", strides=[2,2]>(x, filters)',
        {"x": "B,T,S,4"},
        {"filters": normal(3, 3, 2, 4)},
    ),
]
CONTRIB = [
    signal(f"{LENGTH} y = com.microsoft.Range(v1, m)"),
    Varying("y = com.microsoft.MurmurHash3(ids)", {"ids": ("B,T", _ids)}),
    Varying(
        "y = com.microsoft.CropAndResize<extrapolation_value=2.0>(x, boxes, images, size)",
        {
            "x": "1,2,T,S",
            "boxes": ("P,4", lambda x, _: np.abs(x)),
            "images": ("P", lambda x, _: np.zeros(x.shape, np.int32)),
        },
        {"size": np.int32([3, 4])},
    ),
    Varying(
        "a = com.microsoft.GatedAdd(x, z, rate) n = com.microsoft.GatedRMSNorm(a, gain, z) "
        "y, beta = com.microsoft.LinearAttentionGate(n, shift, gain, z)",
        {"x": "B,T,4", "z": "B,T,4", "rate": "B,T,1"},
        STORED,
        "y, beta",
    ),
    Varying(
        "y = com.microsoft.MRotaryEmbedding<mrope_section=[1, 1, 0], num_heads=2>(x, ids, cos, sin)",
        {"x": "B,T,8", "ids": ("3,B,T", lambda x, _: (x > 0).astype(np.int64))},
        ANGLES,
    ),
]
CASES = [*CONTRIB, *WINDOWS, *RESIZES, *MOVES, *NORMALISATIONS, *CODES, *LOOPS, *ATTENTION]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: " ".join(case.body.split())[-60:])


@each(CASES)
def test_a_bucket_serves_every_size_and_never_shows(case, monkeypatch):
    varying.forbid_exact_programs(monkeypatch)
    varying.assert_buckets_are_invisible(case)


@each(WITH_NO_REFERENCE)
def test_a_bucket_gives_what_an_exact_program_does(case, monkeypatch):
    varying.forbid_exact_programs(monkeypatch)
    varying.assert_buckets_are_invisible(case, oracle=varying.exact_results, sizes=varying.SIZES[:1])


@each(CASES)
def test_padded_inputs_are_exact_under_jit(case):
    varying.assert_padded_inputs_are_exact(case)


@each(
    [
        *WINDOWS[1:3],
        WINDOWS[9],
        WINDOWS[12],
        RESIZES[1],
        *RESIZES[-5::2],
        NORMALISATIONS[-2],
        MOVES[2],
        *NORMALISATIONS[:5],
        *LOOPS[1::2],
        *ATTENTION[:5],
        *CONTRIB[2:],
    ]
)
def test_padding_changes_no_gradient_and_gets_none(case):
    varying.assert_padding_has_no_gradient(case)


@pytest.mark.parametrize("largest", [0, 1])
def test_nan_beats_the_padding_in_a_sort(largest):
    model = graph(f"k = Shape(x) y, i = TopK<largest={largest}>(x, k)", "y, i", x="float[T]")
    x = np.float32([np.nan, 1, -np.nan, 2])
    got, want = (onnx2jax.compile(model, buckets=buckets)(x) for buckets in ({"T": [8]}, False))
    assert_close(list(got), list(want))


@pytest.mark.parametrize("buckets", [{"T": [8]}, False])
def test_a_resize_to_a_negative_size_is_refused(buckets):
    model = graph('s = Shape(x) n = Sub(s, v4) y = Resize(x, "", "", n)', x="float[T]", v4=ints(4))
    with pytest.raises(onnx2jax.InvalidInput, match="negative"):
        onnx2jax.compile(model, buckets=buckets)(normal(3))


def test_an_axis_that_weights_fix_leaves_the_statistics_one_item():
    model = graph("y, mean = LayerNormalization(x, gain)", "y, mean", x="float[2,T]", gain=STORED["gain"])
    x = normal(2, 4)
    got = onnx2jax.compile(model, buckets={"T": [8]})(x)
    assert_close(list(got), reference(model, {"x": x}))


@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_does_not_count_the_padding(is_sorted):
    model = graph(
        f"y, first, inverse, n = Unique<sorted={is_sorted}>(x)", "y, first, inverse, n", x="float[T]"
    )
    run, x = jax.jit(onnx2jax.compile(model, bounds={"y": 4}).run), np.float32([5, 2, 5, 7, 2, 1, 0])
    for size in (0, 1, 5):
        got = varying.trimmed(run({"x": onnx2jax.Padded(x, [size])}))
        assert_close(got, reference(model, {"x": x[:size]}))
