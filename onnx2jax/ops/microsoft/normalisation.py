"""Normalisations fused with the sums and embedding look-ups before them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from onnx2jax.core import MICROSOFT, Array, Context, forwards, op
from onnx2jax.core.labels import across, leading
from onnx2jax.core.sizes import varies
from onnx2jax.core.values import is_symbolic
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.nn.normalisation import group_normalization, layer_normalization, rms_normalization, widened
from onnx2jax.ops.quantised.codes import dequantised
from onnx2jax.ops.tensor.indexing import gather

_EMBEDDING_RANKS = {"input_ids": 2, "position_embedding": 2}
_SKIP_AXES = across(-1, others=["skip"])


def _summed(x: Array, skip: Array, bias: Array | None) -> Array:
    return x + skip if bias is None else x + skip + bias


def _stash_type(ctx: Context) -> int:
    return np_dtype_to_tensor_dtype(ctx.settings.float_type)


@op("SkipLayerNormalization", domain=MICROSOFT, axes=_SKIP_AXES, learns=("gamma", "beta", "bias"))
def skip_layer_normalization(
    ctx: Context,
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Array | None]:
    total = _summed(widened(x), skip, bias)
    y, *statistics = layer_normalization(
        ctx, total, widened(gamma), beta, epsilon=epsilon, stash_type=_stash_type(ctx)
    )
    mean, inverse = statistics if statistics else (None, None)
    return [y.astype(x.dtype), mean, inverse, total.astype(x.dtype)]


@op("SkipSimplifiedLayerNormalization", domain=MICROSOFT, axes=_SKIP_AXES, learns=("gamma", "bias"))
def skip_simplified_layer_normalization(
    ctx: Context, x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> list[Array]:
    total = _summed(widened(x), skip, bias)
    y, inverse = rms_normalization(ctx, total, widened(gamma), epsilon=epsilon, stash_type=_stash_type(ctx))
    return [y.astype(x.dtype), jnp.zeros_like(inverse), inverse, total.astype(x.dtype)]


def _embeddings(
    ctx: Context, tables: Sequence[Array | None], ids: Array, positions: Array | None, segments: Array | None
) -> list[Array]:
    """The rows of the word table, the position table and, if there is one, the segment table."""
    if (segments is None) != (tables[2] is None):
        raise InvalidModel("segment_ids and segment_embedding go together")
    given = [table for table in tables if table is not None]
    if positions is None:
        rows, length = len(given[1]), ctx.true_sizes.get("time", ids.shape[1])
        if not is_symbolic(length):
            ctx.require(length <= rows, f"the model has embeddings for {rows} positions, not {length}")
        positions = jnp.arange(ids.shape[1])
        positions = jnp.minimum(positions, rows - 1) if varies(length) else positions
    indices = [ids, positions] if segments is None else [ids, positions, segments]
    return [gather(jnp, ctx, table, rows) for table, rows in zip(given, indices, strict=True)]


def _mask_index(ids: Array, mask: Array | None) -> Array:
    return jnp.zeros(ids.shape[:1], np.int32) if mask is None else (mask == 1).sum(1, np.int32)


@op(
    "EmbedLayerNormalization",
    domain=MICROSOFT,
    ranks=_EMBEDDING_RANKS,
    axes=leading(1, "segment_ids", "mask", "position_ids"),
    positions=("input_ids", "segment_ids", "position_ids"),
    learns=("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta"),
)
def embed_layer_normalization(
    ctx: Context,
    input_ids: Array,
    segment_ids: Array | None,
    word_embedding: Array,
    position_embedding: Array,
    segment_embedding: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Array]:
    """`mask_index_type` only informs ONNX Runtime's shape inference."""
    tables = word_embedding, position_embedding, segment_embedding
    total = reduce(jnp.add, map(widened, _embeddings(ctx, tables, input_ids, position_ids, segment_ids)))
    y = layer_normalization(ctx, total, widened(gamma), beta, epsilon=epsilon)[0]
    return [y.astype(word_embedding.dtype), _mask_index(input_ids, mask), total.astype(word_embedding.dtype)]


@op(
    "QEmbedLayerNormalization",
    domain=MICROSOFT,
    ranks=_EMBEDDING_RANKS,
    axes=leading(1, "segment_ids", "mask"),
    positions=("input_ids", "segment_ids"),
)
def quantised_embed_layer_normalization(
    ctx: Context,
    input_ids: Array,
    segment_ids: Array | None,
    word_embedding: Array,
    position_embedding: Array,
    segment_embedding: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    *parameters: Array | None,
    epsilon: float = 1e-12,
) -> list[Array]:
    """`parameters` are the scales of the five quantised inputs, and then their zero points."""
    tables = (word_embedding, position_embedding, segment_embedding)
    present = [index for index, x in enumerate((*tables, gamma, beta)) if x is not None]
    scales = [scale for index, scale in enumerate(parameters) if index in present and scale is not None]
    if len(parameters) != 10 or len(scales) != len(present):
        raise InvalidModel("it needs a scale and a zero point for each of its five tables")
    codes = *_embeddings(ctx, tables, input_ids, None, segment_ids), gamma, beta
    *terms, gamma, beta = map(dequantised, codes, scales, (parameters[5 + index] for index in present))
    y = layer_normalization(ctx, reduce(jnp.add, terms), gamma, beta, epsilon=epsilon)[0]
    return [y, _mask_index(input_ids, mask)]


def _moved(ctx: Context, source: int, target: int) -> Context:
    """The context of an input whose channels have moved."""
    return (
        ctx if ctx.real_mask is None else replace(ctx, real_mask=jnp.moveaxis(ctx.real_mask, source, target))
    )


@op("GroupNorm", domain=MICROSOFT, upcast=True, axes=leading(1), learns=("gamma", "beta"))
def group_norm(
    ctx: Context,
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Array:
    if activation not in (0, 1):
        raise InvalidModel(f"activation must be 0 (none) or 1 (SiLU), not {activation}")
    channel = -1 if channels_last else 1
    y = group_normalization(
        _moved(ctx, channel, 1), jnp.moveaxis(x, channel, 1), gamma, beta, num_groups=groups, epsilon=epsilon
    )
    return jnp.moveaxis(jax.nn.silu(y) if activation else y, 1, channel)


@op("SkipGroupNorm", domain=MICROSOFT, upcast=True, axes=leading(1, "skip"), learns=("gamma", "beta", "bias"))
@forwards(to=group_norm)
def skip_group_norm(
    ctx: Context, x: Array, gamma: Array, beta: Array, skip: Array, bias: Array | None = None, **options: Any
) -> list[Array]:
    channel = -1 if options.pop("channels_last", 1) else 1
    skip = skip[:, None, None] if skip.ndim == 2 else jnp.moveaxis(skip, channel, -1)
    total = _summed(jnp.moveaxis(x, channel, -1), skip, bias)
    real = total if ctx.real_mask is None else jnp.where(jnp.moveaxis(ctx.real_mask, channel, -1), total, 0)
    y = group_norm(_moved(ctx, channel, -1), real, gamma, beta, **options)
    return [jnp.moveaxis(y, -1, channel), jnp.moveaxis(total, -1, channel)]
