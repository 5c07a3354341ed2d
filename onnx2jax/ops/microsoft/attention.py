"""Attention with its projection built in, MultiHeadAttention, and the rotary embeddings."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Call, Context, forwards, op
from onnx2jax.core.labels import Axes, labelled
from onnx2jax.core.traits import at_least
from onnx2jax.core.values import Codes
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported
from onnx2jax.kernels import products
from onnx2jax.kernels.attention import Band, Scoring
from onnx2jax.ops.math.linalg import PackedFactor
from onnx2jax.ops.nn.attention import Heads, appended, merge_heads, rotary_axes, rotate, split_heads
from onnx2jax.ops.quantised.matmul import PackedMatrix, joint_scale, product
from onnx2jax.ops.tensor.indexing import gather

PACKS_SEQUENCES = "its masks, lengths and caches tie the sequences of a batch to their places"
_MULTI_HEAD_TRAITS = {"ranks": {"cache_indirection": 3}, "axes": PACKS_SEQUENCES, "learns": ("bias",)}


def _visible(mask: Array, batch: int, queries: int, keys: int, offset: Array | int) -> Array:
    """Any of ONNX Runtime's padding masks, as booleans that broadcast against the scores."""
    if mask.ndim == 1:  # ends; or ends, then starts; or ends, then offsets that a packed batch would need
        if mask.shape[0] not in (batch, 2 * batch, 3 * batch + 2):
            raise InvalidInput(f"a mask of {mask.shape[0]} items does not fit a batch of {batch}")
        bounds, position = mask.reshape(-1, 1, 1, 1), jnp.arange(keys)
        starts = bounds[batch:] if mask.shape[0] == 2 * batch else 0
        return (position < bounds[:batch]) & (position >= starts)
    if mask.ndim == 4:  # square, for the longest sequence
        return jax.lax.dynamic_slice_in_dim(mask, offset, queries, 2)[..., :keys] > 0
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _appended(ctx: Context, past: Array | None, new: Array, length: Array | None) -> Array:
    """`length` comes with a cache of fixed size, and says how much of it is in use."""
    if past is None:
        return new
    if length is None:
        return appended(ctx, past, new, _past_length(ctx, past, length))
    # Past the end, the update would move back over other rows.
    fits = length.reshape(()) + new.shape[2] <= past.shape[2]
    return jax.lax.dynamic_update_slice_in_dim(past, jnp.where(fits, new, np.nan), length.reshape(()), 2)


def _past_length(ctx: Context, past: Array | None, length: Array | None) -> Array | int:
    return (
        0 if past is None else ctx.true_size("past", past.shape[2]) if length is None else length.reshape(())
    )


def _padded_keys(x: Array, keys: int) -> Array:
    """A single column broadcasts."""
    return x if x.shape[-1] == 1 else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, keys - x.shape[-1])])


def _masked_attention(
    ctx: Context,
    heads: Sequence[Array],
    mask: Array | None,
    bias: Array | None,
    offset: Array | int,
    used: Array | int | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Heads:
    """`offset` is the first query's position. `used` counts the real keys, where there is room for more."""
    query, key, value = heads
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    hard = None
    if unidirectional:  # ONNX Runtime never masks the last query, even where keys outnumber queries
        is_last = jnp.arange(queries) == ctx.true_size("query", queries) - 1
        hard = Band(offset, right=0).mask(queries, keys) | is_last[:, None]
    if used is not None:
        hard = (jnp.arange(keys) < used) & (True if hard is None else hard)
        if not ctx.uses_buffer:  # that has zeros where others may have NaN
            key, value = (jnp.where(jnp.arange(keys)[:, None] < used, x, 0) for x in (key, value))
        mask = mask if mask is None or mask.ndim == 1 else _padded_keys(mask, keys)
        bias = None if bias is None else _padded_keys(bias, keys)
    if mask is not None:  # a finite penalty, so that a row of nothing but padding still has an answer
        penalty = jnp.where(_visible(mask, batch, queries, keys, offset), 0, np.float32(mask_filter_value))
        bias = penalty if bias is None else bias + penalty
    return Heads(ctx, query, key, value, Scoring(scale or None, bias=bias, mask=hard))


def _rotated_by_position(x: Array, offset: Array | int, width: int) -> Array:
    """GPT-NeoX's rotation, which needs no tables."""
    rates = (10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    angles = (offset + jnp.arange(x.shape[2]))[:, None] * rates
    return rotate(x, jnp.cos(angles), jnp.sin(angles))


@forwards(to=_masked_attention)
def _self_attention(
    ctx: Context,
    projected: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None = None,
    past_length: Array | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> list[Array]:
    sizes = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    if len(sizes) != 3 or sum(sizes) != projected.shape[-1]:
        raise InvalidModel(f"the weights' {projected.shape[-1]} columns are not a query, a key and a value")
    if past_present_share_buffer and past is not None and past_length is None:
        raise InvalidModel("past_present_share_buffer needs the input past_sequence_length")
    if past is not None and past.shape[:1] != (2,):
        raise InvalidInput("past must hold the keys and the values along its first axis")
    query, key, value = (split_heads(x, num_heads) for x in jnp.split(projected, np.cumsum(sizes[:2]), -1))
    past_key, past_value = (None, None) if past is None else past
    length = past_length if past_present_share_buffer and past is not None else None
    offset = _past_length(ctx, past_key, length)
    if do_rotary:
        width = rotary_embedding_dim or query.shape[3]
        query, key = (_rotated_by_position(x, offset, width) for x in (query, key))
    heads = query, _appended(ctx, past_key, key, length), _appended(ctx, past_value, value, length)
    used = ctx.true_size("key", None) if length is None else offset + key.shape[2]
    y = _masked_attention(ctx, heads, mask, bias, offset, used, **options).output()
    return [merge_heads(y), jnp.stack(heads[1:])] if ctx.wants(1) else [merge_heads(y)]


@op("Attention", domain=MICROSOFT, axes=PACKS_SEQUENCES, learns=("weights", "bias"))
@forwards(to=_self_attention)
def attention(
    ctx: Context,
    x: Array,
    weights: PackedFactor,
    bias: Array | None = None,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: Array | None = None,
    **options: Any,
) -> list[Array]:
    projected = products.dense(ctx, x, weights, bias)
    return _self_attention(ctx, projected, mask_index, past, attention_bias, past_sequence_length, **options)


@op("QAttention", domain=MICROSOFT, axes=PACKS_SEQUENCES, learns=("bias",))
@forwards(to=_self_attention)
def quantised_attention(
    ctx: Context,
    x: Codes,
    weights: PackedMatrix,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask_index: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    **options: Any,
) -> list[Array]:
    projected = product(ctx, x, x_zero, weights, weight_zero, joint_scale(x_scale, weight_scale)) + bias
    return _self_attention(ctx, projected.astype(bias.dtype), mask_index, past, **options)


def _unpacked(packed: Array, count: int) -> list[Array]:
    if packed.shape[3] != count:
        raise InvalidInput(f"a packed input must be [batch, sequence, heads, {count}, size]")
    return [x.reshape(*x.shape[:2], -1) for x in jnp.unstack(packed, axis=3)]


def _projections(
    query: Array, key: Array | None, value: Array | None, bias: Array | None, count: int
) -> list[Array]:
    """The heads of the query, key and value, however they are packed, with their biases."""
    if query.ndim not in (3, 4, 5):
        raise InvalidInput(f"the query must have rank 3, 4 or 5, not {query.ndim}")
    if query.ndim == 5:
        query, key, value = _unpacked(query, 3)
    elif key is not None and key.ndim == 5:
        key, value = _unpacked(key, 2)
    if key is None or value is None:
        raise InvalidModel("it needs a key and a value, on their own or packed")
    if bias is not None:
        biases = jnp.split(bias, [query.shape[2], 2 * query.shape[2]])
        query = query + biases[0]
        if key.ndim == 3:  # with heads, they come from a cache and have their bias already
            key, value = key + biases[1], value + biases[2]
    heads = [split_heads(x, count) for x in (query, key, value)]
    if any(x.shape[1] != count for x in heads):
        raise InvalidInput(f"the key and the value must have num_heads={count} heads")
    return heads


def _from_beams(cache: Array, indirection: Array, length: Array | int) -> Array:
    """Each of the first `length` rows of a beam's cache, taken from the beam that wrote it."""
    batch, beams, rows = indirection.shape
    source = jnp.where(jnp.arange(rows) < length, indirection, jnp.arange(beams)[:, None])
    by_beam = cache.reshape(batch, beams, *cache.shape[1:])
    return jnp.take_along_axis(by_beam, source[:, :, None, :, None], 1).reshape(cache.shape)


@op("MultiHeadAttention", domain=MICROSOFT, **_MULTI_HEAD_TRAITS)
@forwards(to=_masked_attention)
def multi_head_attention(
    ctx: Context,
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> list[Array]:
    if (past_key is None) != (past_value is None):
        raise InvalidModel("past_key and past_value go together")
    q, k, v = _projections(query, key, value, bias, num_heads)
    length = None if past_key is None else past_sequence_length
    offset = _past_length(ctx, past_key, length)
    used = ctx.true_size("key", None) if length is None else offset + k.shape[2]
    seen = present = [_appended(ctx, past_key, k, length), _appended(ctx, past_value, v, length)]
    if cache_indirection is not None and length is not None:
        seen = [_from_beams(cache, cache_indirection, offset) for cache in present]
    elif cache_indirection is not None and past_key is not None:
        raise InvalidModel("cache_indirection needs the input past_sequence_length")
    if length is not None and ctx.wants(3):
        raise Unsupported("the output qk is not supported with a cache of fixed size")
    result = _masked_attention(ctx, [q, *seen], key_padding_mask, attention_bias, offset, used, **options)
    outputs = [merge_heads(result.output()), *present]
    if ctx.wants(3):
        outputs.append(jnp.maximum(result.scores().biased, jnp.finfo(query.dtype).min).astype(query.dtype))
    return outputs


@op("DecoderMaskedMultiHeadAttention", domain=MICROSOFT, **_MULTI_HEAD_TRAITS)
def decoder_masked_multi_head_attention(
    ctx: Context,
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    mask_index: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    beam_width: Array | None = None,
    cache_indirection: Array | None = None,
    bias: Array | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
) -> list[Array]:
    """MultiHeadAttention for one token. `beam_width` and `output_qk` repeat what shapes and outputs say."""
    if key is None and value is None:
        query, key, value = jnp.split(query, 3, -1)
    if key is not None and key.ndim == 3 and past_key is not None and not past_present_share_buffer:
        raise Unsupported("a past needs past_present_share_buffer")
    inputs = query, key, value, bias, mask_index, attention_bias, past_key, past_value, past_sequence_length
    options: dict[str, Any] = {"mask_filter_value": mask_filter_value, "scale": scale}
    return multi_head_attention(ctx, *inputs, cache_indirection, num_heads=num_heads, **options)


def rotated_at(
    ctx: Context, heads: Array, positions: Array, cos: Array, sin: Array, interleaved: int
) -> Array:
    """`positions` is `[batch or 1, sequence]`, and picks the rows of the tables."""
    wide = jnp.promote_types(heads.dtype, np.float32)
    cos, sin = (gather(jnp, ctx, table, positions)[:, None].astype(wide) for table in (cos, sin))
    return rotate(heads, cos, sin, interleaved=interleaved)


@op(
    "RotaryEmbedding",
    domain=MICROSOFT,
    ranks={"x": at_least(3), "cos_cache": at_least(2)},
    axes=rotary_axes,
    positions=("position_ids",),
    untrained=("cos_cache", "sin_cache"),
)
def rotary_embedding(
    ctx: Context,
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """ONNX Runtime never reads `scale`, and `is_packed_batching` lifts a limit that we do not have."""
    pairs = rotary_embedding_dim // 2 or cos_cache.shape[1]
    if pairs < 1:
        raise InvalidModel("it rotates nothing: cos_cache is empty, or rotary_embedding_dim is negative")
    heads = split_heads(x, num_heads or (0 if rotary_embedding_dim else x.shape[-1] // (2 * pairs)))
    if not rotary_embedding_dim and heads.shape[3] // 2 != pairs:
        raise InvalidModel(f"heads of size {heads.shape[3]} need rotary_embedding_dim for {pairs} pairs")
    if position_ids.ndim < 2:  # the position of the first item
        position_ids = position_ids.reshape(1, 1) + jnp.arange(heads.shape[2])
    # ONNX Runtime reads a wider table as if its rows had this width.
    cos, sin = (t.ravel()[: len(t) * pairs].reshape(len(t), pairs) for t in (cos_cache, sin_cache))
    y = rotated_at(ctx, heads, position_ids, cos, sin, interleaved)
    return merge_heads(y) if x.ndim == 3 else y


def _multimodal_axes(call: Call) -> Axes:
    x = ["batch", None, "time"] if call.rank("x") == 4 else ["batch", "time"]
    return Axes(labelled(call, x=x, position_ids=[None, "batch", "time"]), [x])


def _position_of_each_pair(sections: Sequence[int], layout: int) -> np.ndarray:
    """0 for a token's time, 1 for its row and 2 for its column. In layout 1 they take turns."""
    if layout == 0:
        return np.repeat(np.arange(3), sections)
    turn, kind = np.divmod(np.arange(sum(sections)), 3)
    return np.where(turn < np.take(sections, kind), kind, 0)


@op(
    "MRotaryEmbedding",
    domain=MICROSOFT,
    upcast=True,
    ranks={"x": at_least(3), "position_ids": 3, "cos_cache": 2, "sin_cache": 2},
    axes=_multimodal_axes,
    positions=("position_ids",),
    untrained=("cos_cache", "sin_cache"),
)
def multimodal_rotary_embedding(
    ctx: Context,
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """Each token has three positions. `is_packed_batching` lifts a limit that we do not have."""
    pairs = cos_cache.shape[1]
    if not pairs or len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != pairs:
        raise InvalidModel(f"mrope_section must divide the {pairs} columns of cos_cache into three parts")
    if mrope_layout not in (0, 1):
        raise InvalidModel(f"there is no mrope_layout {mrope_layout}")
    heads = split_heads(x, num_heads)
    if (rotary_embedding_dim or heads.shape[3]) != 2 * pairs or sin_cache.shape != cos_cache.shape:
        raise InvalidModel("cos_cache and sin_cache must have a column for each pair of features that turns")
    if len(position_ids) != 3:
        raise InvalidInput("position_ids must be [3, batch, sequence]")
    chosen = _position_of_each_pair(mrope_section, mrope_layout)
    cos, sin = (
        scale * jnp.choose(chosen, list(gather(jnp, ctx, table, position_ids)), mode="clip")[:, None]
        for table in (cos_cache, sin_cache)
    )
    y = rotate(heads, cos, sin, interleaved=interleaved)
    return merge_heads(y) if x.ndim == 3 else y
