"""Attention through `jax.nn.dot_product_attention`, wherever that can mean the same."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context
from onnx2jax.core.derivatives import straight_through
from onnx2jax.core.dtypes import is_half
from onnx2jax.core.values import is_empty, rank_of
from onnx2jax.kernels.attention import Scoring, ZeroRows, attend, visible_keys
from onnx2jax.kernels.products import product_type

_VERY_LOW = -np.float32(2**126)
"""It absorbs any score that is added to it, and is still above the one that JAX gives a hidden key."""


def _with_four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape


def _is_plain(query: Array, key: Array, value: Array, scoring: Scoring) -> bool:
    """JAX has no cap and no sink, takes its softmax in float32, and broadcasts only the bias and the mask."""
    if scoring.softcap > 0 or scoring.sink is not None or np.dtype(scoring.softmax_type).itemsize > 4:
        return False
    if not (key.dtype == np.float32 or is_half(key.dtype)) or query.dtype not in (key.dtype, np.float32):
        return False
    extras = [x for x in (scoring.bias, scoring.mask) if x is not None]
    if not 2 <= query.ndim == key.ndim == value.ndim <= 4 or any(rank_of(x) > query.ndim for x in extras):
        return False
    batch, heads, queries, size = _with_four_axes(query.shape)
    _, groups, keys, _ = shape = _with_four_axes(value.shape)
    scores = batch, heads, queries, keys
    return (
        not (is_empty(query) or is_empty(value))
        and value.dtype == key.dtype
        and shape == (batch, groups, keys, size)
        and _with_four_axes(key.shape) == (batch, groups, size, keys)
        and (heads == groups or (type(heads) is type(groups) is int and heads % groups == 0))
        and all(
            n in (1, full) for x in extras for n, full in zip(_with_four_axes(x.shape), scores, strict=True)
        )
    )


@attend.variant("cuda", when=_is_plain)
def _by_jax(ctx: Context, query: Array, key: Array, value: Array, scoring: Scoring) -> Array:
    # A cache is read in place, and `precision="bfloat16"` keeps its sums in float32.
    if ctx.uses_buffer or product_type(ctx, key.dtype) != key.dtype:
        return attend.portable(ctx, query, key, value, scoring)
    q, k, v = (x.reshape(_with_four_axes(x.shape)).swapaxes(1, 2) for x in (query, key.mT, value))
    scale = q.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    if k.dtype == np.float32:  # XLA would fuse a later product into the softmax unrounded; see `shifted`
        q, scale = q * scale, 1.0
    bias, mask, factor = _bias_and_mask(scoring, q.shape[1], k.shape[1])
    y = _on_any_device(q.astype(k.dtype), k, v, bias, mask, scale).swapaxes(1, 2)
    y = y if factor is None else y * factor.astype(y.dtype)
    if mask is not None:  # JAX's score for a hidden key is finite, so it would beat visible ones of -inf
        y = y * jnp.where(_sees_only_infinities(q, k, mask), _undefined(scoring), 1).astype(y.dtype)
    if scoring.zero_rows is ZeroRows.UNDEFINED:  # weights of zero, which still pass on a NaN among the values
        of_zeros = jax.lax.stop_gradient(0 * v).sum(1)[:, :, None]
        y = jnp.where(jnp.isnan(y), jnp.repeat(of_zeros, y.shape[1] // v.shape[2], 1), y)
    return y.reshape(query.shape)


def _undefined(scoring: Scoring) -> float:
    """The factor for a query that sees keys, and has no score above -inf."""
    return np.nan if scoring.zero_rows is ZeroRows.NONE else 0


def _sees_only_infinities(q: Array, k: Array, mask: Array) -> Array:
    """By head and query: whether it sees keys, and has a finite product with none of them."""
    queries, keys = (jnp.isfinite(x).all(-1).mT for x in (q, k))
    keys = jnp.repeat(keys, q.shape[2] // k.shape[2], 1)
    finite = mask & queries[..., None] & keys[..., None, :]
    return jnp.logical_and(mask.any(-1, keepdims=True), ~finite.any(-1, keepdims=True))


def _on_any_device(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None, scale: float
) -> Array:
    """For half precision JAX names an algorithm of the product, which other devices may refuse."""

    def in_type(dtype: DTypeLike) -> Array:
        query, key, value = (x.astype(dtype) for x in (q, k, v))
        return jax.nn.dot_product_attention(query, key, value, bias, mask, scale=scale).astype(q.dtype)

    if q.dtype == np.float32:
        return in_type(np.float32)
    return jax.lax.platform_dependent(cuda=lambda: in_type(q.dtype), default=lambda: in_type(np.float32))


def _bias_and_mask(
    scoring: Scoring, queries: int, keys: int
) -> tuple[Array | None, Array | None, Array | None]:
    """Also a factor for each query's result, since JAX spreads one that sees no key over all of them."""
    mask, bias = (
        None if x is None else jnp.asarray(x).reshape(_with_four_axes(x.shape))
        for x in (visible_keys(scoring, queries, keys), scoring.bias)
    )
    sees_any = None if mask is None else mask.any(-1, keepdims=True)
    if bias is None or (mask is None and scoring.zero_rows is ZeroRows.NONE):
        return bias, mask, sees_any
    bias = bias.astype(np.float32)
    seen = jax.lax.stop_gradient(bias if mask is None else jnp.where(mask, bias, -np.inf))
    peak = seen.max(-1, keepdims=True)
    is_dead = ~jnp.isfinite(peak) if scoring.zero_rows is ZeroRows.UNDEFINED else peak == -np.inf
    if mask is not None:  # hidden keys must not outscore those with the lowest float for a bias
        raised = straight_through(*jnp.broadcast_arrays(bias, jnp.where(seen == peak, _VERY_LOW, -np.inf)))
        bias = jnp.where(peak < _VERY_LOW, raised, bias)
    of_dead = 0 if sees_any is None else jnp.where(sees_any, _undefined(scoring), 0)
    return jnp.where(is_dead, 0, bias), mask, jnp.where(is_dead, of_dead, 1)
