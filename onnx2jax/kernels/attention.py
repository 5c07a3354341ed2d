"""Softmax attention on `[..., heads, sequence, size]`, with the keys transposed."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context
from onnx2jax.kernels.exponentials import masked_softmax, softmax
from onnx2jax.kernels.products import against_keys, dense
from onnx2jax.kernels.variants import Kernel


class ZeroRows(enum.Enum):
    """Which queries give zeros, where a softmax gives NaN."""

    NONE = enum.auto()
    HIDDEN = enum.auto()  # those that see no key
    UNDEFINED = enum.auto()  # all of them


@dataclass(frozen=True)
class Band:
    """Query `i` sees keys `offset + i - left` to `offset + i + right`.

    A negative reach has no limit, so `right=0` is causal. `offset` is one number, or one for each item
    of the batch.
    """

    offset: Array | int = 0
    left: int = -1
    right: int = -1

    def mask(self, queries: int, keys: int) -> Array:
        offset = jnp.asarray(self.offset).reshape(-1, 1, 1, 1)
        ahead = jnp.arange(keys) - jnp.arange(queries)[:, None] - offset
        return ((ahead >= -self.left) | (self.left < 0)) & ((ahead <= self.right) | (self.right < 0))


@dataclass(frozen=True)
class Scoring:
    """How products of queries and keys become weights. Tensors broadcast against `[..., queries, keys]`.

    Attributes:
        scale: By default, one over the root of a head's size.
        mask: True where a query sees a key.
        lengths: For each item of the batch, how many keys are real.
        sink: For each head, one more score in the softmax's denominator.
        softmax_type: The least precision of the softmax.
    """

    scale: float | None
    softcap: float = 0.0
    bias: Array | None = None
    mask: Array | None = None
    band: Band | None = None
    lengths: Array | None = None
    sink: Array | None = None
    softmax_type: DTypeLike = np.float32
    zero_rows: ZeroRows = ZeroRows.HIDDEN


class Scores(NamedTuple):
    scaled: Array
    capped: Array
    biased: Array
    weights: Array


def grouped_product(ctx: Context, a: Array, b: Array, product: Callable[..., Array] = dense) -> Array:
    """`a @ b`, where neighbouring heads of `a` may share one of `b`, which is not copied."""
    if a.ndim != 4 or b.ndim != 4 or a.shape[1] in (1, b.shape[1]):
        return product(ctx, a, b)
    (batch, heads, rows, inner), groups = a.shape, b.shape[1]
    y = product(ctx, a.reshape(batch, groups, heads // groups * rows, inner), b)
    return y.reshape(y.shape[0], heads, rows, b.shape[3])


def visible_keys(scoring: Scoring, queries: int, keys: int) -> Array | None:
    """The mask, the band and the lengths as one mask, if there is any."""
    masks = [] if scoring.mask is None else [scoring.mask]
    if scoring.band is not None:
        masks.append(scoring.band.mask(queries, keys))
    if scoring.lengths is not None:
        masks.append(jnp.arange(keys) < scoring.lengths.reshape(-1, 1, 1, 1))
    return functools.reduce(jnp.logical_and, masks) if masks else None


def scores_of(ctx: Context, query: Array, key: Array, scoring: Scoring) -> Scores:
    """Each stage on the way to the weights, for an operator that gives one out."""
    scale = query.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    scaled = grouped_product(ctx, query, key, against_keys) * scale
    capped = scoring.softcap * jnp.tanh(scaled / scoring.softcap) if scoring.softcap > 0 else scaled
    biased = capped if scoring.bias is None else capped + scoring.bias.astype(capped.dtype)
    visible = visible_keys(scoring, *biased.shape[-2:])
    if visible is not None:
        biased = jnp.where(jnp.broadcast_to(visible, biased.shape), biased, -np.inf)
    weights = _weights(biased.astype(jnp.promote_types(biased.dtype, scoring.softmax_type)), visible, scoring)
    return Scores(scaled, capped, biased, weights.astype(biased.dtype))


def _weights(scores: Array, visible: Array | None, scoring: Scoring) -> Array:
    if scoring.sink is not None:
        sink = jnp.broadcast_to(scoring.sink.astype(scores.dtype).reshape(-1, 1, 1), (*scores.shape[:-1], 1))
        return masked_softmax(jnp.concatenate([scores, sink], -1))[..., :-1]
    if scoring.zero_rows is ZeroRows.NONE:
        return softmax(scores) if visible is None else jnp.where(visible, softmax(scores), 0)
    return masked_softmax(scores, any_undefined=scoring.zero_rows is ZeroRows.UNDEFINED)


@Kernel
def attend(ctx: Context, query: Array, key: Array, value: Array, scoring: Scoring) -> Array:
    return grouped_product(ctx, scores_of(ctx, query, key, scoring).weights.astype(value.dtype), value)
