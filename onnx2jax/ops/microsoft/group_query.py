"""GroupQueryAttention: a decoder's attention, over a cache in which each sequence has its own length."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Context, op
from onnx2jax.core.padded import written
from onnx2jax.core.values import Static
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported
from onnx2jax.kernels.attention import Band, Scoring
from onnx2jax.ops.microsoft.attention import PACKS_SEQUENCES, rotated_at
from onnx2jax.ops.nn.attention import Heads, merge_heads, split_heads
from onnx2jax.ops.nn.normalisation import rms_normalization


def grouped_heads(
    query: Array, key: Array | None, value: Array | None, count: int, shared: int
) -> Sequence[Array]:
    if key is None and value is None:
        return jnp.split(split_heads(query, count + 2 * shared), [count, count + shared], 1)
    if key is None or value is None:
        raise InvalidModel("key and value go together")
    return [split_heads(query, count), split_heads(key, shared), split_heads(value, shared)]


def _rows(x: Array, indices: Array, valid: Array) -> Array:
    """The rows `[batch, count]` of each head, with zeros where they are not `valid`."""
    chosen = jnp.take_along_axis(x, indices[:, None, :, None], 2, mode="clip")
    return jnp.where(valid[:, None, :, None], chosen, jnp.zeros((), x.dtype))


def _extended(
    ctx: Context, past: Array | None, new: Array, kept: Array, added: Array | int, capacity: int
) -> Array:
    """For each sequence, the first `kept` rows of the past, then `added` new rows, then zeros."""
    if past is not None and ctx.uses_buffer:  # in place, so a row that was masked out may stay
        return written(past, new, kept, 2)
    row, before = jnp.arange(capacity), 0 if past is None else past.shape[2]
    joined = new if past is None else jnp.concatenate([past, new], 2)
    return _rows(joined, jnp.where(row < kept, row, row - kept + before), row < kept + added)


def _evicted(total: Array, capacity: int, window: int) -> Array:
    """How many positions a sliding cache has dropped: it frees all of its slack at a time."""
    step = capacity - window + 1
    return step * -(-jnp.maximum(total - capacity, 0) // step)


def _normalised(ctx: Context, x: Array, weight: Array | None, epsilon: float) -> Array:
    if weight is None:
        return x
    wide = jnp.promote_types(x.dtype, np.float32)
    y, _ = rms_normalization(ctx, x.astype(wide), weight.astype(wide), epsilon=epsilon)
    return y.astype(x.dtype)


@op(
    "GroupQueryAttention",
    domain=MICROSOFT,
    axes=PACKS_SEQUENCES,
    learns=("head_sink", "q_norm_weight", "k_norm_weight"),
    untrained=("cos_cache", "sin_cache", "k_scale", "v_scale"),
)
def group_query_attention(
    ctx: Context,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: Array,
    total_sequence_length: Static[int],
    cos_cache: Array | None = None,
    sin_cache: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: Array | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Array]:
    has_scales = k_scale is not None or v_scale is not None
    if {k_quant_type, v_quant_type} != {"NONE"} or kv_cache_bit_width or has_scales:
        raise Unsupported("a quantised key and value cache is not supported; export it with a float one")
    if (past_key is None) != (past_value is None):
        raise InvalidModel("past_key and past_value go together")
    q, k, v = grouped_heads(query, key, value, num_heads, kv_num_heads)
    queries, slots = q.shape[2], 0 if past_key is None else past_key.shape[2]
    if sliding_window_cache and not 0 < local_window_size <= slots:
        raise InvalidInput("a sliding cache must have room for local_window_size positions")

    # For each sequence, as [batch, 1]: its length after this step, and the position of its first query.
    total, steps = seqlens_k.reshape(-1, 1) + 1, ctx.true_size("query", queries)
    first = jnp.maximum(total - (steps if query_seqlens is None else query_seqlens.reshape(-1, 1)), 0)
    added, longest = ctx.true_size("new", k.shape[2]), ctx.true_size("longest", total_sequence_length)
    cached = jnp.where(added == steps, first, total - added)

    q = _normalised(ctx, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalised(ctx, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise InvalidModel("do_rotary needs cos_cache and sin_cache")
        positions = first + jnp.arange(queries) if position_ids is None else position_ids
        if position_ids is not None and query_seqlens is None:  # a prompt reads only the first
            counted, is_prompt = position_ids.ravel()[:1, None] + jnp.arange(queries), steps == longest
            if isinstance(is_prompt, jax.Array):
                positions = jnp.where(is_prompt, counted, positions[:, :queries])
            elif is_prompt:
                positions = counted
        if ctx.true_sizes:  # padding may reach past the tables
            positions = jnp.where(jnp.arange(positions.shape[1]) < jnp.maximum(steps, added), positions, 0)
        tables = cos_cache, sin_cache
        q, k = (rotated_at(ctx, x, positions[:, : x.shape[2]], *tables, rotary_interleaved) for x in (q, k))

    start = _evicted(cached, slots, local_window_size) if sliding_window_cache else jnp.zeros_like(total)
    capacity = slots + k.shape[2] if sliding_window_cache else jax.core.max_dim(slots, total_sequence_length)
    k, v = (
        _extended(ctx, past, new, cached - start, added, capacity)
        for past, new in ((past_key, k), (past_value, v))
    )
    position = start + jnp.arange(capacity)
    if not causal and local_window_size >= 0:
        raise InvalidModel("local_window_size needs causal attention")
    band = Band(first - start, max(local_window_size - 1, -1), 0) if causal else None
    lengths = (total - start) * (local_window_size != 0)  # for a window of no keys, the band has no limit
    if attention_bias is not None:
        attention_bias = jnp.take_along_axis(attention_bias, position[:, None, None], 3, mode="clip")
    sink = jnp.zeros(1) if head_sink is None and smooth_softmax == 1 else head_sink
    scoring = Scoring(scale or None, softcap, attention_bias, band=band, lengths=lengths, sink=sink)
    heads = Heads(ctx, q, k, v, scoring)
    # Lengths that the cache cannot hold must not look like an answer.
    fits = (cached - start <= ctx.true_size("past", slots)) & (
        total - start <= ctx.true_size("key", capacity)
    )
    fits &= total > 0
    if ctx.settings.check:
        ctx.require(fits, "seqlens_k does not fit the cache and total_sequence_length")
    y = jnp.where(fits[..., None], merge_heads(heads.output()), np.nan)
    if sliding_window_cache:
        rows = _evicted(total, slots, local_window_size) - start + jnp.arange(slots)
        k, v = (_rows(x, rows, rows + start < total) for x in (k, v))
    if not ctx.wants(3):
        return [y, k, v]
    if sliding_window_cache or qk_output not in (1, 2):
        raise Unsupported("output_qk needs a qk_output of 1 or 2, and no sliding cache")
    _, _, biased, weights = heads.scores()
    scores = weights if qk_output == 2 else jnp.where(biased == -np.inf, 0, biased)
    return [y, k, v, scores[..., :total_sequence_length].astype(query.dtype)]
