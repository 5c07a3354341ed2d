import jax
import numpy as np
import pytest

import onnx2jax
from tests.ops.quantised.support import node
from tests.support import assert_close, assert_matches, normal, reference

# The length of the new chunk, the room in the past, each sequence's total, and the largest total.
STEPS = {
    "prompt": (4, 0, [4, 4], 4),
    "padded prompt": (4, 0, [4, 2], 4),
    "prompt into a buffer": (4, 8, [4, 3], 4),
    "token": (1, 5, [6, 6], 6),
    "ragged token": (1, 5, [6, 3], 6),
    "token into a buffer": (1, 8, [6, 2], 6),
    "chunk": (3, 4, [7], 7),
}
TABLES = {7: normal(16, 8), 8: normal(16, 8, seed=1)}


def step(name, extra=None, outputs="y, k, v", *, packed=False, **attributes):
    length, room, totals, total = STEPS[name] if isinstance(name, str) else name
    batch = len(totals)
    qkv = [normal(batch, length, 16 * heads, seed=n) for n, heads in enumerate((4, 2, 2))]
    inputs = dict(enumerate([np.concatenate(qkv, -1), None, None] if packed else qkv))
    inputs |= {3: normal(batch, 2, room, 16), 4: normal(batch, 2, room, 16, seed=1)}
    inputs |= {5: np.int32(totals) - 1, 6: np.int32(total), **(extra or {})}
    listed = [inputs.get(index) for index in range(max(inputs) + 1)]
    kind = "com.microsoft.GroupQueryAttention"
    return node(kind, listed, outputs, fed=(*range(7), 9, 16), num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize("name", STEPS)
def test_each_kind_of_step(name):
    assert_matches(*step(name))


@pytest.mark.parametrize("name", ["ragged token", "chunk"])
@pytest.mark.parametrize(
    "options",
    [
        {"extra": TABLES, "do_rotary": 1, "packed": True, "local_window_size": 2},
        {"extra": TABLES, "do_rotary": 1, "rotary_interleaved": 1, "smooth_softmax": 1, "scale": 0.1},
        {"extra": {11: normal(4)}, "softcap": 1.5, "causal": 0},
    ],
)
def test_options(name, options):
    assert_matches(*step(name, **options))


@pytest.mark.parametrize(("name", "qk_output"), [("prompt", 1), ("token into a buffer", 2), ("chunk", 1)])
def test_positions_biases_and_scores(name, qk_output):
    length, _, totals, total = STEPS[name]
    positions = np.arange(len(totals) * length).reshape(-1, length)[:, ::-1] + 2
    extra = TABLES | {9: positions, 10: normal(1, 4, length, total)}
    assert_matches(*step(name, extra, "y, k, v, qk", do_rotary=1, softcap=2.0, qk_output=qk_output))


@pytest.mark.parametrize("window", [0, 1])
def test_the_narrowest_windows(window):
    assert_matches(*step("chunk", local_window_size=window))


def test_padded_chunks_of_several_sequences():
    model, feeds = step((3, 8, (5, 4), 8), TABLES | {16: np.int32([3, 1])}, do_rotary=1)
    (y, k, _), (want, keys, _) = onnx2jax.compile(model)(**feeds), reference(model, feeds)
    assert_close(
        [y[0], y[1, :1], k[0, :, :5], k[1, :, :4]], [want[0], want[1, :1], keys[0, :, :5], keys[1, :, :4]]
    )


@pytest.mark.parametrize(("length", "total", "resident"), [(1, 4, 4), (1, 6, 3), (4, 10, 4), (7, 7, 4)])
def test_a_sliding_cache_keeps_the_latest_positions(length, total, resident):
    extra = TABLES | {10: normal(1, 1, length, total)}
    options = {"do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}
    model, feeds = step((length, 5, (total,), total), extra, **options)
    (y, k, _), (want, keys, _) = onnx2jax.compile(model)(**feeds), reference(model, feeds)
    assert_close([y, k[:, :, :resident]], [want, keys[:, :, :resident]])


def test_queries_and_keys_are_normalised_by_head():
    weights = {14: normal(16), 15: normal(16, seed=1)}
    model, feeds = step("token", weights, qk_norm_epsilon=0.5)
    got = list(onnx2jax.compile(model)(**feeds))
    for name, weight in zip(("i0", "i1"), weights.values(), strict=True):
        heads = feeds[name].reshape(2, 1, -1, 16)
        feeds[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.5) * weight).reshape(2, 1, -1)
    assert_close(got, reference(step("token")[0], feeds))


def test_lengths_may_be_traced_over_a_buffer():
    model, feeds = step("token into a buffer")
    compiled, total = onnx2jax.compile(model), {"i6": feeds.pop("i6")}
    assert_close(list(jax.jit(lambda xs: compiled(**xs, **total))(feeds)), reference(model, feeds | total))


def test_a_length_past_the_cache_is_no_answer():
    model, feeds = step((1, 5, (6, 9), 6))
    y = onnx2jax.compile(model)(**feeds)[0]
    assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()
    with pytest.raises(onnx2jax.InvalidInput, match="does not fit the cache"):
        onnx2jax.compile(model, check=True)(**feeds)


@pytest.mark.parametrize("options", [{"k_quant_type": "PER_TENSOR"}, {"kv_cache_bit_width": 4}])
def test_a_quantised_cache_is_refused(options):
    model, feeds = step("token", **options)
    with pytest.raises(onnx2jax.Unsupported, match="quantised key and value cache"):
        onnx2jax.compile(model)(**feeds)
