"""Normalisations fused with the sums and embedding look-ups before them."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.context import Context
from onnx2jax.core.labels import across, leading
from onnx2jax.core.registry import MICROSOFT, op
from onnx2jax.core.values import Array
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.nn.normalisation import group_normalization, layer_normalization, rms_normalization
from onnx2jax.ops.quantised.codes import dequantised
from onnx2jax.ops.tensor.indexing import gather

_EMBEDDING_RANKS = {"input_ids": 2, "position_embedding": 2}


def _summed(x: Array, skip: Array, bias: Array | None) -> Array:
    return x + skip if bias is None else x + skip + bias


def _widened(*tensors: Array | None) -> list[Array]:
    """Not the `upcast` trait: the statistics stay in float32."""
    return [x if x is None else x.astype(jnp.promote_types(x.dtype, np.float32)) for x in tensors]


@op(
    "SkipLayerNormalization",
    domain=MICROSOFT,
    axes=across(-1, others=["skip"]),
    learns=("gamma", "beta", "bias"),
)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Array]:
    total = _summed(*_widened(x, skip, bias))
    y, mean, inverse = layer_normalization(total, *_widened(gamma, beta), epsilon=epsilon)
    return [y.astype(x.dtype), mean, inverse, total.astype(x.dtype)]


@op(
    "SkipSimplifiedLayerNormalization",
    domain=MICROSOFT,
    axes=across(-1, others=["skip"]),
    learns=("gamma", "bias"),
)
def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> list[Array]:
    total = _summed(*_widened(x, skip, bias))
    y, inverse = rms_normalization(total, *_widened(gamma), epsilon=epsilon)
    return [y.astype(x.dtype), jnp.zeros_like(inverse), inverse, total.astype(x.dtype)]


def _look_ups(
    ids: Array, positions: Array | None, segments: Array | None, segment_table: Array | None
) -> list[Array | None]:
    """The indices into the word, position and segment tables."""
    if (segments is None) != (segment_table is None):
        raise InvalidModel("segment_ids and segment_embedding go together")
    return [ids, jnp.arange(ids.shape[1]) if positions is None else positions, segments]


def _require_positions(ids: Array, table: Array) -> None:
    if isinstance(ids.shape[1], int) and ids.shape[1] > table.shape[0]:
        raise InvalidInput(f"the model has embeddings for {table.shape[0]} positions, not {ids.shape[1]}")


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
    indices = _look_ups(input_ids, position_ids, segment_ids, segment_embedding)
    if position_ids is None:
        _require_positions(input_ids, position_embedding)
    tables = (word_embedding, position_embedding, segment_embedding)
    rows = [
        gather(jnp, ctx, table, ids) for table, ids in zip(tables, indices, strict=True) if ids is not None
    ]
    total: Array = sum(_widened(*rows))
    y = layer_normalization(total, *_widened(gamma, beta), epsilon=epsilon)[0]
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
    scaled = zip((*tables, gamma, beta), parameters, strict=False)
    if len(parameters) != 10 or any(x is not None and scale is None for x, scale in scaled):
        raise InvalidModel("it needs a scale and a zero point for each of its five tables")
    indices = _look_ups(input_ids, None, segment_ids, segment_embedding)
    _require_positions(input_ids, position_embedding)
    rows = [None if ids is None else gather(jnp, ctx, x, ids) for x, ids in zip(tables, indices, strict=True)]
    quantised = zip([*rows, gamma, beta], parameters[:5], parameters[5:], strict=True)
    *terms, gamma, beta = (dequantised(x, scale, zero) for x, scale, zero in quantised if x is not None)
    return [layer_normalization(sum(terms), gamma, beta, epsilon=epsilon)[0], _mask_index(input_ids, mask)]


@op("GroupNorm", domain=MICROSOFT, upcast=True, axes=leading(1), learns=("gamma", "beta"))
def group_norm(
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
    y = group_normalization(jnp.moveaxis(x, channel, 1), gamma, beta, num_groups=groups, epsilon=epsilon)
    return jnp.moveaxis(jax.nn.silu(y) if activation else y, 1, channel)


@op("SkipGroupNorm", domain=MICROSOFT, upcast=True, axes=leading(1, "skip"), learns=("gamma", "beta", "bias"))
def skip_group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    skip: Array,
    bias: Array | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Array]:
    channel = -1 if channels_last else 1
    skip = skip[:, None, None] if skip.ndim == 2 else jnp.moveaxis(skip, channel, -1)
    total = _summed(jnp.moveaxis(x, channel, -1), skip, bias)
    y = group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon)
    return [jnp.moveaxis(y, -1, channel), jnp.moveaxis(total, -1, channel)]
