"""Reductions, running totals and selections of the largest items."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Namespace, along, normalise, op
from onnx2jax.core.dtypes import highest, int64, is_float, is_integer, lowest
from onnx2jax.core.labels import Along
from onnx2jax.core.rounding import operand, quotient
from onnx2jax.core.traits import MAXIMUM, MINIMUM, PRODUCT, SUM, Monoid, zero
from onnx2jax.core.values import Static, is_symbolic, to_namespace
from onnx2jax.errors import InvalidInput
from onnx2jax.kernels.exponentials import log_sum_exp
from onnx2jax.ops.math.arithmetic import root

Reducer = Callable[[Namespace, Context, Array, tuple[int, ...]], Array]


def _reduction(name: str, reducer: Reducer, **traits: object) -> Callable[..., Array]:
    """Registers a reducer, which keeps the reduced axes, with the arguments that all reductions share."""

    @op(name, axes=Along("axes", reduces=True), upcast=True, **traits)
    def reduce(
        xp: Namespace,
        ctx: Context,
        x: Array,
        axes: Static[list[int]] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Array:
        given = axes or (() if noop_with_empty_axes else range(x.ndim))
        chosen = tuple(sorted({normalise(axis, x.ndim) for axis in given}))
        y = xp.asarray(reducer(xp, ctx, x, chosen)).astype(x.dtype)
        return y if keepdims else y.squeeze(chosen)

    return reduce


def _sum(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return xp.sum(operand(ctx, x), axes, keepdims=True)


def mean_over(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    """It keeps the reduced axes. Where they are padded with zeros, its rule tells it the count."""
    count = ctx.true_size("count", math.prod(x.shape[axis] for axis in axes))
    count = (
        jnp.maximum(count, 1).astype(x.dtype) if isinstance(count, jax.Array) else jax.core.max_dim(count, 1)
    )
    if not is_integer(x.dtype):
        return quotient(ctx, _sum(xp, ctx, x, axes), count)
    if x.dtype == object or is_symbolic(count):
        total = _sum(xp, ctx, x, axes)
        return xp.sign(total) * (xp.abs(total) // count)
    # Dividing first keeps the sum from overflowing.
    remainders = xp.fmod(x, count)
    rest = _sum(xp, ctx, remainders, axes)
    floor = _sum(xp, ctx, (x - remainders) // count, axes) + rest // count
    return floor + ((floor < 0) & (rest % count != 0))


def _extreme(name: str, monoid: Monoid) -> Callable[..., Array]:
    def extreme(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
        initial = {} if x.size else {"initial": to_namespace(xp, monoid.neutral(x.dtype))}
        return getattr(xp, name.lower())(x, axes, keepdims=True, **initial)

    return _reduction(f"Reduce{name}", extreme, monoid=monoid, selects=("x",))


def _product(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return xp.prod(x, axes, keepdims=True)


def _l1(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return _sum(xp, ctx, xp.abs(x), axes)


def _sum_square(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return _sum(xp, ctx, x * x, axes)


def _l2(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    squares = _sum_square(xp, ctx, x if is_float(x.dtype) else x.astype(float), axes)
    return np.sqrt(squares) if xp is np else root(squares)


def _log_sum(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return xp.log(_sum(xp, ctx, x, axes))


def _log_sum_exp(xp: Namespace, ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return log_sum_exp(xp, x if is_float(x.dtype) else x.astype(float), axes)


reduce_sum = _reduction("ReduceSum", _sum, monoid=SUM, arithmetic="adds")
reduce_mean = _reduction("ReduceMean", mean_over, monoid=SUM, arithmetic="adds", divides=True)
reduce_product = _reduction("ReduceProd", _product, monoid=PRODUCT, arithmetic="multiplies")
reduce_max = _extreme("Max", MAXIMUM)
reduce_min = _extreme("Min", MINIMUM)
_reduction("ReduceL1", _l1, monoid=SUM, arithmetic="adds")
_reduction("ReduceSumSquare", _sum_square, monoid=SUM, arithmetic="multiplies")
reduce_l2 = _reduction("ReduceL2", _l2, ignores=zero, arithmetic="multiplies")
_reduction("ReduceLogSum", _log_sum, ignores=zero, singular={"x": 0.5})
reduce_log_sum_exp = _reduction("ReduceLogSumExp", _log_sum_exp, ignores=lowest, singular={"x": 0.5})


def _arg_extreme(name: str, ignores: Callable[[np.dtype], np.ndarray]) -> Callable[..., Array]:
    @op(name, axes=Along(reduces=True), ignores=ignores, steps=True)
    def arg_extreme(
        xp: Namespace, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        axis, find = normalise(axis, x.ndim), getattr(xp, name.lower())
        if select_last_index:
            return x.shape[axis] - 1 - find(xp.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    return arg_extreme


arg_max, arg_min = _arg_extreme("ArgMax", lowest), _arg_extreme("ArgMin", highest)


def _running(name: str, monoid: Monoid, arithmetic: str) -> Callable[..., Array]:
    @op(name, axes=Along(), monoid=monoid, arithmetic=arithmetic, upcast=True)
    def running(xp: Namespace, x: Array, axis: Static[int], *, exclusive: int = 0, reverse: int = 0) -> Array:
        axis = normalise(axis, x.ndim)
        x = xp.flip(x, axis) if reverse else x
        if exclusive and x.size:
            first = xp.full_like(x[along(axis, slice(1))], monoid.neutral(x.dtype).item())
            x = xp.concatenate([first, x[along(axis, slice(-1))]], axis)
        y = getattr(xp, name.lower())(x, axis, dtype=x.dtype)
        return xp.flip(y, axis) if reverse else y

    return running


cum_sum, cum_prod = _running("CumSum", SUM, "adds"), _running("CumProd", PRODUCT, "multiplies")


@op("LogCumSumExp", upcast=True, axes=Along(), ignores=lowest)
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return jax.lax.cumlogsumexp(jnp.asarray(x), normalise(axis, x.ndim))


@op("TopK", axes=Along(), selects=("x",), steps=True, sized_by="k")
def top_k(x: Array, k: Static[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    """The result is always sorted, which also satisfies `sorted=0`."""
    axis = normalise(axis, x.ndim)
    if not is_symbolic(k, x.shape[axis]) and not 0 <= k <= x.shape[axis]:
        raise InvalidInput(f"k is {k}, but the axis has {x.shape[axis]} items")
    keys = jax.lax.stop_gradient(jnp.moveaxis(x, axis, -1))
    keys = keys if largest else -keys if is_float(x.dtype) else ~keys
    keys = jnp.where(keys == 0, jnp.zeros_like(keys), keys)  # lax.top_k puts 0.0 above -0.0
    if is_float(x.dtype):  # and a negative NaN below -inf, where padding would beat it
        keys = jnp.where(jnp.isnan(keys) & jnp.signbit(keys), -np.inf, keys)
    indices = jnp.moveaxis(jax.lax.top_k(keys, k)[1], -1, axis).astype(int64())
    return [jnp.take_along_axis(x, indices, axis), indices]
