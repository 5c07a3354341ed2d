"""Reductions, running totals and selections of the largest items."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import along, normalise
from onnx2jax.core.context import Context
from onnx2jax.core.dtypes import highest, int64, is_float, is_integer, lowest
from onnx2jax.core.registry import op
from onnx2jax.core.rounding import operand, quotient
from onnx2jax.core.values import Array, Namespace, Static, is_symbolic, to_namespace
from onnx2jax.errors import InvalidInput
from onnx2jax.kernels.exponentials import log_sum_exp
from onnx2jax.ops.math.arithmetic import root

Axes = tuple[int, ...]
Reducer = Callable[[Namespace, Array, Axes], Array]


def _chosen(x: Array, axes: list[int] | None, noop_with_empty_axes: int) -> Axes:
    given = axes or (() if noop_with_empty_axes else range(x.ndim))
    return tuple(sorted({normalise(axis, x.ndim) for axis in given}))


def _reduction(name: str) -> Callable[[Reducer], Reducer]:
    """Registers a reducer, which keeps the reduced axes, with the arguments that all reductions share."""

    def decorate(reducer: Reducer) -> Reducer:
        @op(name, upcast=True)
        def reduce(
            xp: Namespace,
            ctx: Context,
            x: Array,
            axes: Static[list[int]] | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Array:
            chosen = _chosen(x, axes, noop_with_empty_axes)
            y = xp.asarray(reducer(xp, operand(ctx, x), chosen)).astype(x.dtype)
            return y if keepdims else y.squeeze(chosen)

        return reducer

    return decorate


@_reduction("ReduceSum")
def _sum(xp: Namespace, x: Array, axes: Axes) -> Array:
    return xp.sum(x, axes, keepdims=True)


@_reduction("ReduceProd")
def _product(xp: Namespace, x: Array, axes: Axes) -> Array:
    return xp.prod(x, axes, keepdims=True)


@op("ReduceMean", upcast=True)
def reduce_mean(
    xp: Namespace,
    ctx: Context,
    x: Array,
    axes: Static[list[int]] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    chosen = _chosen(x, axes, noop_with_empty_axes)
    y = xp.asarray(mean_over(xp, ctx, x, chosen)).astype(x.dtype)
    return y if keepdims else y.squeeze(chosen)


def mean_over(xp: Namespace, ctx: Context, x: Array, axes: Axes) -> Array:
    """It keeps the reduced axes. Where they are padded with zeros, it counts `ctx.real_count` items."""
    if ctx.real_count is None:
        count = jax.core.max_dim(math.prod(x.shape[axis] for axis in axes), 1)
    else:
        count = jnp.maximum(ctx.real_count, 1).astype(x.dtype)
    if not is_integer(x.dtype):
        return quotient(ctx, _sum(xp, operand(ctx, x), axes), count)
    if x.dtype == object or is_symbolic(count):
        total = _sum(xp, x, axes)
        return xp.sign(total) * (xp.abs(total) // count)
    # Dividing first keeps the sum from overflowing.
    remainders = xp.fmod(x, count)
    rest = _sum(xp, remainders, axes)
    floor = _sum(xp, (x - remainders) // count, axes) + rest // count
    return floor + ((floor < 0) & (rest % count != 0))


def _initial(xp: Namespace, x: Array, identity: Callable[[Any], np.ndarray]) -> dict[str, Any]:
    return {} if x.size else {"initial": to_namespace(xp, identity(x.dtype))}


@_reduction("ReduceMax")
def _max(xp: Namespace, x: Array, axes: Axes) -> Array:
    return xp.max(x, axes, keepdims=True, **_initial(xp, x, lowest))


@_reduction("ReduceMin")
def _min(xp: Namespace, x: Array, axes: Axes) -> Array:
    return xp.min(x, axes, keepdims=True, **_initial(xp, x, highest))


@_reduction("ReduceL1")
def _l1(xp: Namespace, x: Array, axes: Axes) -> Array:
    return _sum(xp, xp.abs(x), axes)


@_reduction("ReduceSumSquare")
def _sum_square(xp: Namespace, x: Array, axes: Axes) -> Array:
    return _sum(xp, x * x, axes)


@_reduction("ReduceL2")
def _l2(xp: Namespace, x: Array, axes: Axes) -> Array:
    squares = _sum_square(xp, x if is_float(x.dtype) else x.astype(float), axes)
    return np.sqrt(squares) if xp is np else root(squares)


@_reduction("ReduceLogSum")
def _log_sum(xp: Namespace, x: Array, axes: Axes) -> Array:
    return xp.log(_sum(xp, x, axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(xp: Namespace, x: Array, axes: Axes) -> Array:
    return log_sum_exp(xp, x if is_float(x.dtype) else x.astype(float), axes)


def _arg_extreme(name: str) -> None:
    @op(name)
    def arg_extreme(
        xp: Namespace, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        axis, find = normalise(axis, x.ndim), getattr(xp, name.lower())
        if select_last_index:
            return x.shape[axis] - 1 - find(xp.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))


_arg_extreme("ArgMax")
_arg_extreme("ArgMin")


def _running(name: str, identity: int) -> None:
    @op(name, upcast=True)
    def running(xp: Namespace, x: Array, axis: Static[int], *, exclusive: int = 0, reverse: int = 0) -> Array:
        axis = normalise(axis, x.ndim)
        x = xp.flip(x, axis) if reverse else x
        if exclusive and x.size:
            first = xp.full_like(x[along(axis, slice(1))], identity)
            x = xp.concatenate([first, x[along(axis, slice(-1))]], axis)
        y = getattr(xp, name.lower())(x, axis, dtype=x.dtype)
        return xp.flip(y, axis) if reverse else y


_running("CumSum", 0)
_running("CumProd", 1)


@op("LogCumSumExp", upcast=True)
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return jax.lax.cumlogsumexp(x, normalise(axis, x.ndim))


@op("TopK")
def top_k(x: Array, k: Static[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    """The result is always sorted, which also satisfies `sorted=0`."""
    axis = normalise(axis, x.ndim)
    if not is_symbolic(k, x.shape[axis]) and not 0 <= k <= x.shape[axis]:
        raise InvalidInput(f"k is {k}, but the axis has {x.shape[axis]} items")
    keys = jax.lax.stop_gradient(jnp.moveaxis(x, axis, -1))
    keys = keys if largest else -keys if is_float(x.dtype) else ~keys
    keys = jnp.where(keys == 0, jnp.zeros_like(keys), keys)  # lax.top_k puts 0.0 above -0.0
    indices = jnp.moveaxis(jax.lax.top_k(keys, k)[1], -1, axis).astype(int64())
    return [jnp.take_along_axis(x, indices, axis), indices]
