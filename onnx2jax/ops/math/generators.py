"""Operators that make a tensor from a few numbers."""

import math
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import Array, Context, Namespace, flow, normalise, op, spread, values
from onnx2jax.core.dtypes import available, int64, is_half, is_integer, require_same_type
from onnx2jax.core.labels import FROM_SIZES, across, new_axes
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.rounding import divide_exactly
from onnx2jax.core.tagged import Pinned, untagged
from onnx2jax.core.traits import at_least, zero
from onnx2jax.core.values import PreferStatic, Static, is_static, is_symbolic, traced
from onnx2jax.errors import InvalidInput, InvalidModel

_LONGEST_RANGE = 2**31 - 1

Delta = TypeVar("Delta")


@op("ConstantOfShape", grows=lambda shape, **_: shape, axes=FROM_SIZES, sized_by="shape")
def constant_of_shape(xp: Namespace, shape: Static[list[int]], *, value: np.ndarray | None = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return xp.broadcast_to(values.to_namespace(xp, fill), shape)


def _content(x: Array | Pinned) -> Array:
    return x.content if isinstance(x, Pinned) else x


def _narrow(dtype: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64 if dtype.kind == "O" else dtype)


def delta_or_one(delta: Delta | None, dtype: np.dtype) -> Delta | np.ndarray:
    """The Range of com.microsoft may omit its step. Symbolic sizes are objects, and stand for int64."""
    return np.ones((), np.int64 if dtype.kind == "O" else dtype) if delta is None else delta


def _range_length(
    start: Array | Pinned, limit: Array | Pinned, delta: Array | Pinned | None = None, **_: object
) -> list[int]:
    start, limit, delta = map(_content, (start, limit, delta_or_one(delta, start.dtype)))
    # With x64 off, an int64 that has been through a stage is an int32, even once it is known.
    require_same_type(*(np.empty(0, _narrow(x.dtype)) for x in (start, limit, delta)))
    if any(x.size != 1 for x in (start, limit, delta)):
        raise InvalidModel("start, limit and delta must be scalars")
    if is_static(delta) and delta.item() == 0:
        raise InvalidInput("delta is zero")
    if not all(map(is_static, (start, limit, delta))):
        return []
    first, last, step = (x.item() for x in (start, limit, delta))
    if is_integer(start.dtype):
        return [jax.core.max_dim(-((first - last) // step), 0)]
    count = (float(last) - float(first)) / float(step)  # in float64, as ONNX Runtime counts
    if math.isnan(count) or count == math.inf:
        raise InvalidInput(f"a range from {first} to {last} has no length")
    return [math.ceil(max(count, 0))]


@op(
    "Range",
    grows=_range_length,
    bounded=True,
    axes=FROM_SIZES,
    steps=True,
    sized_by="limit",
    needs=("delta",),
)
def range_(
    xp: Namespace,
    ctx: Context,
    start: PreferStatic[Array | Pinned],
    limit: PreferStatic[Array | Pinned],
    delta: PreferStatic[Array | Pinned] | None = None,
    *,
    stash_type: int = 1,
) -> Array | PaddedTensor:
    delta = delta_or_one(delta, start.dtype)
    known = [_content(x) for x in (start, limit, delta)]
    summed = available(np, stash_type) if is_half(start.dtype) else start.dtype
    if ctx.bound is not None and not all(map(is_static, known)):
        first, last, step = (traced(untagged(x)).reshape(()) for x in (start, limit, delta))
        items = _traced_range(first, step, ctx.bound, summed)
        return ctx.padded(items, _traced_length(ctx, first, last, step), _LONGEST_RANGE)
    (count,) = _range_length(*map(values.static, known))
    if is_symbolic(count) or not all(is_static(x) and x.dtype != object for x in (start, delta)):
        first, step = (traced(untagged(x)).reshape(()) for x in (start, delta))
        return _traced_range(first, step, count, summed)
    origin, stride = known[0].item(), known[2].item()
    if is_integer(start.dtype):
        # Converting the last item too warns if it needs 64 bits.
        ends = [origin, stride * (count > 1), origin + max(count - 1, 0) * stride]
        first, step, _ = values.to_namespace(xp, np.array(ends, start.dtype))
        return first + xp.arange(count).astype(first.dtype) * step
    limits.enforce(count, limits.FOLDED_ELEMENTS, "the items of a constant folded on the host")
    steps = np.full(count, stride, summed)
    steps[:1] = origin
    return values.to_namespace(xp, np.add.accumulate(steps).astype(start.dtype))


def _traced_range(start: Array, delta: Array, count: int, summed: np.dtype) -> Array:
    if is_integer(start.dtype):
        return start + jnp.arange(count).astype(start.dtype) * delta
    # ONNX Runtime adds delta again and again, and long ranges drift visibly from start + i * delta.
    first, step = (x.astype(available(jnp, summed)) for x in (start, delta))
    return flow.scan(lambda item, _: (item + step, item), first, length=count)[1].astype(start.dtype)


def _traced_length(ctx: Context, start: Array, limit: Array, delta: Array) -> Array:
    index_type = int64()
    with jax.enable_x64(True):
        wide = np.int64 if is_integer(start.dtype) else np.float64
        first, last, step = (jax.lax.stop_gradient(x).astype(wide) for x in (start, limit, delta))
        if wide is np.int64:
            count = -jnp.floor_divide(first - last, step)
        else:
            count = jnp.ceil(divide_exactly(last - first, step))
        ok, count = (step != 0) & ~jnp.isnan(count), jnp.clip(count, 0, _LONGEST_RANGE).astype(index_type)
    ctx.require(ok, "delta is zero, or an input is NaN")
    return count


@op("EyeLike", ranks={"x": 2}, grows=lambda x, **_: x.shape, axes=FROM_SIZES)
def eye_like(xp: Namespace, x: values.Shaped[Array], *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return xp.eye(rows, columns, k, dtype=available(xp, dtype or x.dtype))


@op("Trilu", ranks={"x": at_least(2)}, axes=across(-2, -1), ignores=zero, moves=("x",), positions=("k",))
def trilu(xp: Namespace, x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    rows, columns = x.shape[-2:]
    offset, diagonal = xp.arange(columns) - xp.arange(rows)[:, None], 0 if k is None else k.reshape(())
    return xp.where(offset >= diagonal if upper else offset <= diagonal, x, xp.zeros((), x.dtype))


def _classes(depth: float) -> int:
    """OneHot's depth may have any numeric type."""
    return cast(int, depth) if is_symbolic(depth) else int(np.nan_to_num(depth))


@op(
    "OneHot",
    grows=lambda indices, depth, values, **_: (*indices.shape, _classes(depth)),
    axes=lambda call: new_axes(call, [call.get("axis")]),
    steps=True,
    positions=("indices",),
)
def one_hot(xp: Namespace, indices: Array, depth: Static[float], values: Array, *, axis: int = -1) -> Array:
    depth = _classes(depth)
    if depth < 1 or values.size != 2:
        raise InvalidInput("depth must be positive, and values must have two items")
    axis = normalise(axis, indices.ndim + 1)
    indices = xp.expand_dims(indices.astype(int64(xp)), axis)
    hot = xp.where(indices < 0, indices + depth, indices) == spread(xp.arange(depth), axis, indices.ndim)
    return xp.where(hot, values.ravel()[1:], values.ravel()[:1])
