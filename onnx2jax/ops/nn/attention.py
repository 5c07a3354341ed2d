"""Softmax attention and rotary embeddings. Tensors with heads are `[batch, heads, sequence, size]`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Context, Subgraph, op
from onnx2jax.core.dtypes import available, is_float
from onnx2jax.core.labels import RUNS_A_GRAPH, Axes, labelled
from onnx2jax.core.padded import written
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import AsIs, is_symbolic, traced
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels.attention import Band, Scores, Scoring, attend, grouped_product, scores_of
from onnx2jax.kernels.exponentials import masked_softmax
from onnx2jax.kernels.halves import as_factor
from onnx2jax.ops.tensor.indexing import gather


def split_heads(x: Array, heads: int | None) -> Array:
    """From `[batch, sequence, heads * size]`; a tensor that has heads already is left alone."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise InvalidInput(f"a tensor of shape {list(x.shape)} does not split into {heads or 0} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * size)


def appended(ctx: Context, past: Array, new: Array, length: Array | int) -> Array:
    """`new` after the first `length` rows of `past`, whose other rows are padding."""
    if ctx.uses_buffer:
        return written(past, new, length, 2)
    joined = jnp.concatenate([past, new], 2)
    return (
        jax.lax.dynamic_update_slice_in_dim(joined, new, length, 2)
        if isinstance(length, jax.Array)
        else joined
    )


class Heads:
    """Attention by heads, with scores in float32 or wider. Query heads may share a key and a value."""

    def __init__(self, ctx: Context, query: Array, key: Array, value: Array, scoring: Scoring) -> None:
        if query.shape[3] == 0 and scoring.scale is None:
            raise InvalidInput("the heads are empty")
        heads, shared = query.shape[1], key.shape[1]
        if any(not x.shape[1] or heads % x.shape[1] for x in (key, value)):
            raise InvalidInput(f"{heads} query heads do not share {shared} key and value heads evenly")
        if scoring.bias is not None:
            scoring = replace(scoring, bias=jnp.broadcast_to(scoring.bias, (*query.shape[:3], key.shape[2])))
        self.ctx, self.dtype, self.scoring = ctx, query.dtype, scoring
        self.query = query.astype(jnp.promote_types(query.dtype, np.float32))
        shared_type = query.dtype if key.dtype == value.dtype == query.dtype else self.query.dtype
        self.key, self.value = (as_factor(ctx, x, shared_type) for x in (key.mT, value))

    def output(self) -> Array:
        return attend(self.ctx, self.query, self.key, self.value, self.scoring).astype(self.dtype)

    def scores(self) -> Scores:
        return scores_of(self.ctx, self.query, self.key, self.scoring)


def _bias_and_mask(given: Array | None, keys: int) -> tuple[Array | None, Array | None]:
    """Keys past the end of a short `attn_mask` are hidden."""
    if given is None:
        return None, None
    given = jnp.atleast_1d(given)
    is_mask, missing = given.dtype == np.bool_, keys - given.shape[-1]
    given = given if is_mask or is_float(given.dtype) else given.astype(np.float32)
    if is_symbolic(missing) or missing > 0:
        widths = [(0, 0)] * (given.ndim - 1) + [(0, missing)]
        given = jnp.pad(given, widths, constant_values=False if is_mask else -np.inf)
    if is_mask:
        return None, given
    # ONNX Runtime takes the lowest float, which exporters write for -inf, to hide a key outright.
    return given, (given != jnp.finfo(given.dtype).min) & (given != -np.inf)


def attention_axes(call: Call, key: str | None = None) -> Axes | None:
    """The keys and values have the label `key` along their sequence."""
    if any(call.ctx.outputs[1:]) or any(x is not None for x in call.args[4:]):
        return None
    sequences = zip(call.args, ("query", key, key), strict=False)
    q, k, v = (["batch", None, label] if x.ndim == 4 else ["batch", label] for x, label in sequences)
    has_band = call.get("is_causal") or max(call.get("left_window_size"), call.get("right_window_size")) >= 0
    inputs = labelled(call, q=q, k=k, v=v, attn_mask=["batch", None, "query", key])
    return Axes(inputs, [q], {"query"} if has_band else ())


@op("Attention", since=23, axes=attention_axes)
def attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad_kv_seqlen: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> list[Array | None]:
    if (past_key is None) != (past_value is None) or (past_key is not None and nonpad_kv_seqlen is not None):
        raise InvalidModel("past_key and past_value go together, and not with nonpad_kv_seqlen")
    if qk_matmul_output_mode not in range(4):
        raise InvalidModel(f"there is no qk_matmul_output_mode {qk_matmul_output_mode}")
    query, key, value = split_heads(q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    offset = 0
    if past_key is not None and past_value is not None:
        offset = ctx.true_size("past", past_key.shape[2])
        key, value = appended(ctx, past_key, key, offset), appended(ctx, past_value, value, offset)
    bias, mask = _bias_and_mask(attn_mask, key.shape[2])
    start = offset if nonpad_kv_seqlen is None else nonpad_kv_seqlen - ctx.true_size("query", query.shape[2])
    left, right = left_window_size, 0 if is_causal else right_window_size
    band = Band(start, left, right) if max(left, right) >= 0 else None
    least = available(jnp, softmax_precision or np.float32)  # it can only widen
    lengths = nonpad_kv_seqlen
    if (keys := ctx.true_size("key", None)) is not None:
        lengths = jnp.asarray(keys if lengths is None else jnp.minimum(lengths, keys))
    scoring = Scoring(scale, softcap, bias, mask, band, lengths=lengths, softmax_type=least)
    heads = Heads(ctx, query, key, value, scoring)
    scores = heads.scores()[qk_matmul_output_mode].astype(q.dtype) if ctx.wants(3) else None
    return [merge_heads(heads.output()) if q.ndim == 3 else heads.output(), key, value, scores]


def rotate(x: Array, cos: Array, sin: Array, *, interleaved: int = 0) -> Array:
    """Turns the first `2 * cos.shape[-1]` features of `x` in pairs, and keeps the rest.

    `cos` and `sin` broadcast against `x` on the other axes: `[batch, 1, sequence, pairs]` for heads.
    """
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise InvalidInput(f"{pairs} rotations do not fit a head of {x.shape[-1]} features")
    turned, kept = x[..., : 2 * pairs], x[..., 2 * pairs :]
    axis = -1 if interleaved else -2
    a, b = jnp.unstack(turned.reshape(*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs))), axis=axis)
    turned = jnp.stack([cos * a - sin * b, sin * a + cos * b], axis).reshape(turned.shape)
    return jnp.concatenate([turned.astype(x.dtype), kept], -1)


def rotary_axes(call: Call) -> Axes | None:
    """With no positions, the tables have a row for each token. One position alone is that of the first."""
    tokens = ["batch", "time"]
    x = ["batch", None, "time"] if call.rank("x") == 4 else tokens
    if call.given("position_ids") is None:
        return Axes(labelled(call, x=x, cos_cache=tokens, sin_cache=tokens), [x])
    return Axes(labelled(call, x=x, position_ids=tokens), [x]) if call.rank("position_ids") == 2 else None


@op(
    "RotaryEmbedding",
    since=23,
    upcast=True,
    axes=rotary_axes,
    positions=("position_ids",),
    untrained=("cos_cache", "sin_cache"),
)
def rotary_embedding(
    ctx: Context,
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: AsIs[Array] | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads, tables = split_heads(x, num_heads), [cos_cache, sin_cache]
    if position_ids is not None:
        tables = [gather(jnp, ctx, table, position_ids) for table in tables]
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if any(table.ndim != 3 or table.shape[2] != pairs for table in tables):
        raise InvalidInput(f"the caches must give {pairs} angles for each position in the batch")
    y = rotate(heads, tables[0][:, None], tables[1][:, None], interleaved=interleaved)
    return merge_heads(y) if x.ndim == 3 else y


def _modified(scores: Array, modifier: Subgraph | None) -> Array:
    if modifier is None:
        return scores
    results = [traced(untagged(y)) for y in modifier(scores)]
    if [(y.shape, y.dtype) for y in results] != [(scores.shape, scores.dtype)]:
        raise InvalidModel("score_mod and prob_mod must give one tensor of their input's shape and type")
    return results[0]


@op("FlexAttention", domain="ai.onnx.preview", ranks={"q": 4, "k": 4, "v": 4}, axes=RUNS_A_GRAPH)
def flex_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Array:
    heads = Heads(ctx, q, k, v, Scoring(scale))
    scores = heads.scores().scaled
    stated = _modified(scores.astype(available(jnp, softmax_precision or scores.dtype)), score_mod)
    weights = masked_softmax(stated.astype(jnp.promote_types(stated.dtype, scores.dtype)))
    weights = _modified(weights.astype(stated.dtype), prob_mod)
    return grouped_product(ctx, weights.astype(scores.dtype), heads.value).astype(q.dtype)
