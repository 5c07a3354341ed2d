"""Rules for the operators that make or rearrange a padded axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import normalise, normalise_all, spread
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.tagged import Measured, PaddedTensor, Size, untagged
from onnx2jax.core.values import Array, is_static, is_symbolic, sizes_array, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.math import generators, randomness
from onnx2jax.ops.tensor import shape, slicing
from onnx2jax.ops.tensor.slicing import traced_window
from onnx2jax.runtime.tags.padding.base import (
    Dim,
    NoRule,
    affine,
    broadcast_dims,
    counted,
    fitted,
    matched,
    padded_size,
    require_at_run_time,
    rule,
    run_padded,
    same,
    sized,
    sizes_in,
    sizes_of,
    stretched,
    true_size,
    varies,
    with_padding,
)
from onnx2jax.runtime.tags.padding.measures import product


@rule(shape.squeeze)
def _squeeze(call: Call) -> list[Any]:
    x = call.args[0]
    if not call.get("axes"):
        raise NoRule  # the rank would depend on the true size
    axes = {normalise(axis, x.ndim) for axis in call.get("axes")}
    x = matched(call, x, [1 if axis in axes else size for axis, size in enumerate(sizes_of(x))])
    return [
        sized(
            run_padded(call, with_padding(x))[0],
            [size for axis, size in enumerate(sizes_of(x)) if axis not in axes],
        )
    ]


@rule(shape.flatten)
def _flatten(call: Call) -> list[Any]:
    x, axis = call.args[0], call.get("axis")
    axis = axis if axis == x.ndim else normalise(axis, x.ndim)
    return [_reshaped(x, [product(sizes_of(x)[:axis]), product(sizes_of(x)[axis:])])]


@rule(shape.reshape)
def _reshape(call: Call) -> list[Any]:
    x, wanted = call.args[0], sizes_in(call, "shape")
    if not call.get("allowzero"):
        wanted = [sizes_of(x)[axis] if same(size, 0) else size for axis, size in enumerate(wanted)]
    open_axes = [axis for axis, size in enumerate(wanted) if same(size, -1)]
    have, need = _cancelled(sizes_of(x), [size for size in wanted if not same(size, -1)])
    if len(open_axes) > 1 or any(not varies(size) and size < 0 for size in need):
        raise InvalidInput("the shape has a negative size")
    if open_axes:
        if varies(*need) or math.prod(need) == 0:
            raise NoRule
        fixed, divisor = math.prod(size for size in have if not varies(size)), math.prod(need)
        if fixed % divisor == 0:
            wanted[open_axes[0]] = product([*filter(varies, have), fixed // divisor])
            return [_reshaped(x, wanted)]
        total = product(have)
        wanted[open_axes[0]] = Size(total.value // divisor, total.bound // divisor) if varies(total) else 0
    elif not varies(*have, *need) and math.prod(have) == math.prod(need):
        return [_reshaped(x, wanted)]
    y, ok = _reshaped(x, wanted), true_size(product(sizes_of(x))) == true_size(product(wanted))
    return [
        sized(
            require_at_run_time(call, with_padding(y), ok, "the shape does not fit the size of its input"),
            wanted,
        )
    ]


def _cancelled(first: list[Dim], second: list[Dim]) -> tuple[list[Dim], list[Dim]]:
    """Two shapes without the varying sizes that they share."""
    left, right = [], list(second)
    for size in first:
        twin = next((i for i, other in enumerate(right) if varies(size) and same(size, other)), None)
        if twin is None:
            left.append(size)
        else:
            del right[twin]
    return left, right


def _reshaped(x: Any, wanted: list[Dim]) -> Any:
    array, rooms = traced(untagged(with_padding(x))), list(map(padded_size, wanted))
    old, new = ([size for size in sizes if not same(size, 1)] for sizes in (sizes_of(x), wanted))
    if len(old) == len(new) and all(map(same, old, new)):
        return sized(fitted(array.reshape(list(map(padded_size, old))), new).reshape(rooms), wanted)
    if not varies(*old[1:], *new[1:]) or not array.size:  # the padding is at the end of both
        return sized(fitted(array.ravel(), [math.prod(rooms)]).reshape(rooms), wanted)
    place: Array = jnp.zeros(rooms, int)
    for axis, size in enumerate(wanted):
        place = place * true_size(size) + spread(jnp.arange(padded_size(size)), axis, len(wanted))
    index = []
    for size in reversed(sizes_of(x)):
        place, coordinate = jnp.divmod(place, jnp.maximum(true_size(size), 1))
        index.append(coordinate)
    return sized(array[tuple(index[::-1])], wanted)


@rule(shape.expand)
def _expand(call: Call) -> list[Any]:
    x, wanted = call.args[0], sizes_in(call, "shape")
    sizes = broadcast_dims(sizes_of(x), wanted)
    pairs = zip(wanted, sizes[len(sizes) - len(wanted) :], strict=True)
    unsure = [
        (true_size(a) == true_size(b)) | (true_size(a) == 1)
        for a, b in pairs
        if not (same(a, b) or same(a, 1))
    ]
    (y,) = run_padded(call, with_padding(stretched(call, x, sizes)), shape=list(map(padded_size, sizes)))
    y = (
        require_at_run_time(call, y, jnp.array(unsure), "its input does not broadcast to the shape")
        if unsure
        else y
    )
    return [sized(y, sizes)]


@rule(generators.constant_of_shape)
def _constant_of_shape(call: Call) -> list[Any]:
    sizes = sizes_in(call, "shape")
    return [sized(run_padded(call, shape=list(map(padded_size, sizes)))[0], sizes)]


@rule(randomness.random_normal_like, randomness.random_uniform_like)
def _same_shape(call: Call) -> list[Any]:
    return [sized(run_padded(call, with_padding(call.args[0]))[0], sizes_of(call.args[0]))]


@rule(generators.range_)
def _range(call: Call) -> list[Any]:
    (start,), (limit,), (delta,) = (sizes_in(call, name) for name in ("start", "limit", "delta"))
    if varies(start, delta) or delta <= 0 or start % 1 or delta % 1 or call.ctx.bound is not None:
        raise NoRule
    start, delta = (int(x) if isinstance(x, float) else x for x in (start, delta))
    (y,) = run_padded(
        call,
        limit=np.array(padded_size(limit), call.args[0].dtype)
        if type(padded_size(limit)) is int
        else padded_size(limit),
    )
    span = affine(limit, 1, delta - 1 - start)
    return [sized(y, [span if delta == 1 else Size(span.value // delta, y.shape[0])])]


@rule(shape.concat)
def _concat(call: Call) -> list[Any]:
    parts = [x for x in call.args if not any(same(size, 0) for size in sizes_of(x))] or list(call.args)
    axis, sizes = normalise(call.get("axis"), parts[0].ndim), sizes_of(parts[0])
    parts = [
        matched(call, x, [*sizes[:axis], *sizes_of(x)[axis : axis + 1], *sizes[axis + 1 :]]) for x in parts
    ]
    lengths = [sizes_of(x)[axis] for x in parts]
    if varies(*lengths):
        sizes[axis] = counted(sum(map(true_size, lengths)), sum(map(padded_size, lengths)))
    if not varies(*lengths[:-1]) and len(parts) == len(call.args):
        return [sized(run_padded(call, *map(with_padding, parts))[0], sizes)]
    arrays = [traced(untagged(with_padding(x))) for x in parts]
    require_same_type(*arrays)
    y, offset = jnp.concatenate(arrays, axis), 0
    for array, length in zip(arrays, lengths, strict=True):  # each part covers the padding of the last
        y = jax.lax.dynamic_update_slice_in_dim(y, array, offset, axis)
        offset = offset + true_size(length)
    return [sized(y, sizes)]


@rule(slicing.pad)
def _pad(call: Call) -> list[Any]:
    x, pads, sizes = call.args[0], call.get("pads"), sizes_of(call.args[0])
    if not isinstance(x, PaddedTensor):
        raise NoRule
    axes = normalise_all(call.get("axes") or range(x.ndim), x.ndim)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if varies(sizes[axis]) and (before or after):
            if call.get("mode") != "constant":
                raise NoRule
            sizes[axis] = affine(sizes[axis], 1, before + after)
    value = call.get("value")
    fill = 0 if value is None or not np.prod(np.shape(value)) else traced(untagged(value))
    return [sized(run_padded(call, x.filled(fill))[0], sizes)]


@rule(slicing.slice_)
def _slice(call: Call) -> list[Any]:
    x, sizes = call.args[0], sizes_of(call.args[0])
    starts, ends = (_positions(call, name) for name in ("starts", "ends"))
    axes = normalise_all(call.get("axes") or range(len(starts)), x.ndim)
    steps = call.get("steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise NoRule
    y = with_padding(x)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length, is_computed = sizes[axis], any(isinstance(at, jax.Array) for at in (start, end))
        if not (varies(start, end, length) or is_computed):
            (y,) = run_padded(
                call, y, starts=sizes_array([start]), ends=sizes_array([end]), axes=[axis], steps=[step]
            )
            sizes[axis] = y.shape[axis]
        elif not is_computed and same(start, 0) and step == 1 and (kept := _prefix(end, length)):
            sizes[axis] = kept
            y = fitted(y, sizes)
        elif varies(length) or varies(end) or call.ctx.bound is not None:
            bound = _longest(start, end, step, padded_size(length))
            y, count = traced_window(
                traced(untagged(y)), axis, true_size(start), true_size(end), step, true_size(length), bound
            )
            if is_computed and call.ctx.bound is not None:
                limited = call.ctx.padded(y, count, axis)
                y, count = limited.array, limited.shape[axis]
            sizes[axis] = counted(count, y.shape[axis])
        else:
            raise NoRule
    return [sized(y, sizes)]


def _positions(call: Call, name: str) -> list[Any]:
    value = call.get(name)
    if isinstance(value, list | Measured) or is_static(value):
        return sizes_in(call, name)
    return list(untagged(value).ravel())


def _prefix(end: Dim, length: Dim) -> Size | None:
    """The size of `x[:end]`, where it is provably one of the two."""
    if same(end, length) or (
        not varies(end) and end >= (2**31 - 1 if is_symbolic(padded_size(length)) else padded_size(length))
    ):
        return length if varies(length) else None
    return end if varies(end) and not varies(length) and end.bound <= length else None


def _longest(start: Any, end: Any, step: int, length: Any) -> Any:
    if step > 0 and type(start) is int and not is_symbolic(length):
        last = padded_size(end) if type(padded_size(end)) is int and padded_size(end) >= 0 else length
        length = min(-start, length) if start < 0 else max(min(last, length) - start, 0)
    return -(-length // abs(step))
