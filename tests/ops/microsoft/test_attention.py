import numpy as np
import pytest

import onnx2jax
from tests.ops.quantised.support import check_node, codes, i8, node, scales, u8
from tests.pulse.streaming import assert_streams, streamable
from tests.support import assert_close, ints, normal, reference

ATTENTION, MULTI_HEAD = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"
i32 = np.int32

# For a batch of 2, with 3 queries and 5 keys.
MASKS = {
    "none": None,
    "ends": i32([5, 3]),
    "ends and starts": i32([5, 4, 1, 2]),
    "keys": i32([[1, 1, 1, 1, 0], [0, 1, 0, 1, 1]]),
    "pairs": codes(u8, 2, 3, 5, bits=1).astype(i32) | i32([1, 0, 0, 0, 0]),
}


def run(kind, inputs, outputs="y", **attributes):
    model, feeds = node(kind, inputs, outputs, **attributes)
    return list(onnx2jax.compile(model).run(feeds).values())


@pytest.mark.parametrize(("mask", "unidirectional"), list(zip(MASKS, [1, 0, 0, 1, 0], strict=True)))
def test_attention_with_a_past_and_every_mask(mask, unidirectional):
    inputs = [normal(2, 3, 6), normal(6, 24), normal(24), MASKS[mask], normal(2, 2, 2, 2, 4)]
    check_node(ATTENTION, inputs, "y, present", fed=(0, 3, 4), num_heads=2, unidirectional=unidirectional)


def test_attention_with_a_bias_a_scale_and_wider_values():
    inputs = [normal(2, 3, 6), normal(6, 20), normal(20), i32([3, 1]), None, normal(1, 2, 3, 3)]
    check_node(ATTENTION, inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 12], scale=0.3, mask_filter_value=-2.0)


def test_a_square_mask_is_cut_to_the_current_positions():
    inputs, mask = [normal(2, 3, 6), normal(6, 24), normal(24)], codes(u8, 2, 1, 7, 7, bits=1).astype(i32)
    mask[..., 0], past = 1, normal(2, 2, 2, 2, 4)
    want = reference(*node(ATTENTION, [*inputs, mask[:, 0, 2:5, :5], past], "y, p", num_heads=2))
    assert_close(run(ATTENTION, [*inputs, mask, past], "y, p", num_heads=2), want)


def test_a_cache_of_fixed_size_gives_what_a_growing_one_does():
    inputs, cache = [normal(2, 3, 6), normal(6, 24), normal(24), MASKS["keys"]], normal(2, 2, 2, 8, 4)
    options = {"num_heads": 2, "unidirectional": 1}
    want, grown = reference(*node(ATTENTION, [*inputs, cache[..., :2, :]], "y, p", **options))
    y, kept = run(ATTENTION, [*inputs, cache, None, i32([2])], "y, p", past_present_share_buffer=1, **options)
    assert_close([y, kept[..., :5, :], kept[..., 5:, :]], [want, grown, cache[..., 5:, :]])


def test_attention_rotates_as_rotary_embedding_does():
    x, w, angles = normal(1, 3, 6), normal(6, 24), np.outer(np.arange(3), [1, 0.01]).astype(np.float32)
    q, k, v = np.split(x @ w, 3, -1)
    tables = [np.int64([0]), np.cos(angles), np.sin(angles)]
    q, k = (reference(*node("com.microsoft.RotaryEmbedding", [z, *tables]))[0] for z in (q, k))
    want = reference(*node(MULTI_HEAD, [q, k, v], num_heads=2))
    assert_close(run(ATTENTION, [x, w], num_heads=2, do_rotary=1), want)


@pytest.mark.parametrize(("dtype", "columns"), [(u8, ()), (i8, (24,))])
def test_quantised_attention(dtype, columns):
    weights, zero = codes(dtype, 8, 24, bits=7), codes(dtype, *columns, bits=5)
    inputs = [
        codes(u8, 2, 3, 8),
        weights,
        normal(24),
        scales() / 4,
        scales(*columns),
        MASKS["keys"],
        u8(130),
        zero,
    ]
    inputs.append(normal(2, 2, 2, 2, 4))
    check_node(
        "com.microsoft.QAttention", inputs, "y, present", num_heads=2, unidirectional=1, tolerance=1e-4
    )


@pytest.mark.parametrize(("mask", "unidirectional"), [("ends", 1), ("keys", 0), ("pairs", 1)])
def test_multi_head_attention_with_a_past(mask, unidirectional):
    qkv, past = [normal(2, 3, 8, seed=n) for n in range(3)], [normal(2, 2, 2, 4, seed=n) for n in range(2)]
    inputs = [*qkv, normal(24), MASKS[mask], normal(2, 1, 3, 5), *past]
    check_node(
        MULTI_HEAD,
        inputs,
        "y, k, v, float[?,?,?,?] qk",
        fed=range(8),
        num_heads=2,
        unidirectional=unidirectional,
    )


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("shapes", [((2, 5, 8), (2, 5, 8)), ((2, 2, 5, 4), (2, 2, 5, 4))])
def test_cross_attention(shapes, unidirectional):
    inputs = [normal(2, 3, 8), normal(*shapes[0]), normal(*shapes[1], seed=1), normal(24), MASKS["keys"]]
    check_node(MULTI_HEAD, inputs, num_heads=2, unidirectional=unidirectional)


def test_packed_heads_give_what_separate_ones_do():
    packed = normal(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, index].reshape(2, 3, 8) for index in range(3))
    want = reference(*node(MULTI_HEAD, [q, k, v], num_heads=2))
    assert_close(run(MULTI_HEAD, [packed], num_heads=2), want)
    assert_close(run(MULTI_HEAD, [q, packed[:, :, :, 1:]], num_heads=2), want)


def test_beams_read_each_others_caches():
    qkv, past = [normal(4, 1, 8, seed=n) for n in range(3)], [normal(4, 2, 6, 4, seed=n) for n in range(2)]
    beams = codes(u8, 2, 2, 6, bits=1).astype(i32)
    rows = np.repeat([0, 2], 2)[:, None] + beams.reshape(4, 6)[:, :3]
    gathered = [x[rows, :, np.arange(3)].swapaxes(1, 2) for x in past]
    want = reference(*node(MULTI_HEAD, [*qkv, None, None, None, *gathered], "y, k, v", num_heads=2))
    assert_close(run(MULTI_HEAD, [*qkv, None, None, None, *past, i32([3]), beams], num_heads=2), want[:1])


def test_a_decoder_attends_to_an_encoders_cache():
    inputs = [normal(2, 1, 8), normal(2, 2, 5, 4), normal(2, 2, 5, 4, seed=1), MASKS["keys"]]
    check_node("com.microsoft.DecoderMaskedMultiHeadAttention", inputs, num_heads=2)


@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((2, 3, 16), [2], 4, {}),
        ((2, 2, 3, 8), [[0, 1, 2], [5, 3, 3]], 4, {"interleaved": 1}),
        ((2, 3, 16), [[0, 1, 2], [5, 3, 3]], 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
        ((2, 3, 16), [1], 4, {"num_heads": 2, "rotary_embedding_dim": 4}),
        ((2, 3, 16), [1], 4, {"scale": 0.5}),
    ],
)
def test_rotary_embedding(shape, positions, pairs, attributes):
    inputs = [normal(*shape), np.int64(positions), normal(6, pairs), normal(6, pairs, seed=1)]
    check_node("com.microsoft.RotaryEmbedding", inputs, fed=(0, 1), **attributes)


@pytest.mark.parametrize(
    ("kind", "inputs", "reason"),
    [
        ("RotaryEmbedding", [normal(2, 3, 16), np.int64([0]), normal(4, 2), normal(4, 2)], "heads of size 8"),
        ("MultiHeadAttention", [normal(2, 3, 8), normal(2, 1, 5, 4), normal(2, 1, 5, 4)], "num_heads=2"),
        ("Attention", [normal(1, 3, 4), normal(4, 12), None, None, normal(3, 1, 2, 1, 2)], "past must hold"),
    ],
)
def test_tensors_that_contradict_the_heads_are_refused(kind, inputs, reason):
    with pytest.raises(onnx2jax.Error, match=reason):
        run(f"com.microsoft.{kind}", inputs, num_heads=2)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 32), {"mrope_section": [4, 3, 1], "num_heads": 2}),
        ((2, 2, 3, 16), {"mrope_section": [4, 3, 1], "mrope_layout": 1, "interleaved": 1}),
        (
            (2, 3, 48),
            {
                "mrope_section": [1, 2, 5],
                "mrope_layout": 1,
                "num_heads": 2,
                "rotary_embedding_dim": 16,
                "scale": 0.5,
            },
        ),
    ],
)
def test_a_multimodal_rotation_takes_each_pair_from_one_of_three_positions(shape, options):
    positions = np.arange(18).reshape(3, 2, 3) % 7
    inputs = [normal(*shape), positions, normal(7, 8), normal(7, 8, seed=1)]
    check_node("com.microsoft.MRotaryEmbedding", inputs, fed=(0, 1), **options)


def test_the_table_of_a_multimodal_rotation_ends_a_stream():
    body = """dims = Shape(x) n = Gather(dims, s1) at = Range(s0, n, s1) own = Unsqueeze(at, front)
        ids = Concat<axis=0>(own, own, own)
        y = com.microsoft.MRotaryEmbedding<mrope_section=[1, 1, 0], num_heads=1>(x, ids, cos, sin)"""
    model = streamable(body, x="float[1,T,4]", front=ints(0, 1), cos=normal(10, 2), sin=normal(10, 2, seed=1))
    stream = assert_streams(model, lengths=[10])
    with pytest.raises(onnx2jax.InvalidInput, match="has 10 rows"):
        stream.scan(normal(1, 11, 4))
