"""Rules for the operators that make or rearrange a padded axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Value, normalise, normalise_all, spread
from onnx2jax.core.dtypes import int64, require_same_type
from onnx2jax.core.tagged import Measured, PaddedTensor, Size, Tensor, untagged
from onnx2jax.core.values import is_static, is_symbolic, sizes_array, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.math import generators, randomness
from onnx2jax.ops.tensor import shape, slicing
from onnx2jax.runtime.tags.padding import base, dims
from onnx2jax.runtime.tags.padding.base import NoRule, rule, run_padded, sized, sizes_of, with_padding
from onnx2jax.runtime.tags.padding.dims import Dim, padded_size, product, same, true_size, varies


@rule(shape.squeeze)
def _squeeze(call: Call) -> list[Value]:
    x = call.args[0]
    if not call.get("axes"):
        raise NoRule  # the rank would depend on the true size
    axes = {normalise(axis, x.ndim) for axis in call.get("axes")}
    x = base.matched(call, x, [1 if axis in axes else size for axis, size in enumerate(sizes_of(x))])
    kept = [size for axis, size in enumerate(sizes_of(x)) if axis not in axes]
    return [sized(run_padded(call, with_padding(x))[0], kept)]


@rule(shape.flatten)
def _flatten(call: Call) -> list[Value]:
    x, axis = call.args[0], call.get("axis")
    axis = axis if axis == x.ndim else normalise(axis, x.ndim)
    return [_reshaped(x, [product(sizes_of(x)[:axis]), product(sizes_of(x)[axis:])])]


@rule(shape.reshape)
def _reshape(call: Call) -> list[Value]:
    x, wanted = call.args[0], base.sizes_in(call, "shape")
    if not call.get("allowzero"):
        wanted = [sizes_of(x)[axis] if same(size, 0) else size for axis, size in enumerate(wanted)]
    open_axes = [axis for axis, size in enumerate(wanted) if same(size, -1)]
    have, need = _cancelled(sizes_of(x), [size for size in wanted if not same(size, -1)])
    fixed, divisor = (math.prod(n for n in sizes if not isinstance(n, Size)) for sizes in (have, need))
    if len(open_axes) > 1 or any(not isinstance(size, Size) and size < 0 for size in need):
        raise InvalidInput("the shape has a negative size")
    if open_axes:
        if varies(*need) or divisor == 0:
            raise NoRule
        if fixed % divisor == 0:
            wanted[open_axes[0]] = product([*filter(varies, have), fixed // divisor])
            return [_reshaped(x, wanted)]
        n = product(have)
        wanted[open_axes[0]] = Size(n.value // divisor, n.bound // divisor) if isinstance(n, Size) else 0
    elif not varies(*have, *need) and fixed == divisor:
        return [_reshaped(x, wanted)]
    y, ok = with_padding(_reshaped(x, wanted)), true_size(product(sizes_of(x))) == true_size(product(wanted))
    y = base.require_at_run_time(call, y, ok, "the shape does not fit the size of its input")
    return [sized(y, wanted)]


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


def _reshaped(x: Tensor, wanted: list[Dim]) -> Tensor:
    array, rooms = traced(untagged(with_padding(x))), list(map(padded_size, wanted))
    old, new = ([size for size in sizes if not same(size, 1)] for sizes in (sizes_of(x), wanted))
    if len(old) == len(new) and all(map(same, old, new)):
        return sized(base.fitted(array.reshape(list(map(padded_size, old))), new).reshape(rooms), wanted)
    if not varies(*old[1:], *new[1:]) or not array.size:  # the padding is at the end of both
        return sized(base.fitted(array.ravel(), [math.prod(rooms)]).reshape(rooms), wanted)
    place: Array = jnp.zeros(rooms, int)
    for axis, size in enumerate(wanted):
        place = place * true_size(size) + spread(jnp.arange(padded_size(size)), axis, len(wanted))
    index = []
    for size in reversed(sizes_of(x)):
        place, coordinate = jnp.divmod(place, jnp.maximum(true_size(size), 1))
        index.append(coordinate)
    return sized(array[tuple(index[::-1])], wanted)


@rule(shape.expand)
def _expand(call: Call) -> list[Value]:
    x, wanted = call.args[0], base.sizes_in(call, "shape")
    sizes = dims.broadcast_dims(sizes_of(x), wanted)
    pairs = zip(wanted, sizes[len(sizes) - len(wanted) :], strict=True)
    unsure = [(true_size(a), true_size(b)) for a, b in pairs if not (same(a, b) or same(a, 1))]
    (y,) = run_padded(call, with_padding(base.stretched(call, x, sizes)), shape=list(map(padded_size, sizes)))
    if unsure:
        ok = jnp.array([(a == b) | (a == 1) for a, b in unsure])
        y = base.require_at_run_time(call, y, ok, "its input does not broadcast to the shape")
    return [sized(y, sizes)]


@rule(generators.constant_of_shape)
def _constant_of_shape(call: Call) -> list[Value]:
    sizes = base.sizes_in(call, "shape")
    return [sized(run_padded(call, shape=list(map(padded_size, sizes)))[0], sizes)]


@rule(randomness.random_normal_like, randomness.random_uniform_like)
def _same_shape(call: Call) -> list[Value]:
    return [sized(run_padded(call, with_padding(call.args[0]))[0], sizes_of(call.args[0]))]


@rule(generators.range_)
def _range(call: Call) -> list[Value]:
    (start,), (limit,), (delta,) = (base.sizes_in(call, name) for name in ("start", "limit", "delta"))
    if isinstance(start, Size) or isinstance(delta, Size) or call.ctx.bound is not None:
        raise NoRule
    if delta <= 0 or start % 1 or delta % 1:
        raise NoRule
    start, delta = (int(x) if isinstance(x, float) else x for x in (start, delta))
    most = padded_size(limit)
    (y,) = run_padded(call, limit=np.array(most, call.args[0].dtype) if type(most) is int else most)
    span = dims.affine(limit, 1, delta - 1 - start)
    return [sized(y, [span if delta == 1 else _counted(true_size(span) // delta, y.shape[0])])]


def _counted(value: int | Array, bound: int) -> Size:
    return Size(jnp.asarray(value).astype(int64()), bound)


@rule(shape.concat)
def _concat(call: Call) -> list[Value]:
    parts = [x for x in call.args if not any(same(size, 0) for size in sizes_of(x))] or list(call.args)
    axis, sizes = normalise(call.get("axis"), parts[0].ndim), sizes_of(parts[0])
    before, after = sizes[:axis], sizes[axis + 1 :]
    parts = [base.matched(call, x, [*before, *sizes_of(x)[axis : axis + 1], *after]) for x in parts]
    lengths = [sizes_of(x)[axis] for x in parts]
    if varies(*lengths):
        sizes[axis] = _counted(sum(map(true_size, lengths)), sum(map(padded_size, lengths)))
    if not varies(*lengths[:-1]) and len(parts) == len(call.args):
        return [sized(run_padded(call, *map(with_padding, parts))[0], sizes)]
    arrays = [traced(untagged(with_padding(x))) for x in parts]
    require_same_type(*arrays)
    y = jnp.concatenate(arrays, axis)
    offset: int | Array = 0
    for array, length in zip(arrays, lengths, strict=True):  # each part covers the padding of the last
        y = jax.lax.dynamic_update_slice_in_dim(y, array, offset, axis)
        offset = offset + true_size(length)
    return [sized(y, sizes)]


@rule(slicing.pad)
def _pad(call: Call) -> list[Value]:
    x, pads, sizes = call.args[0], call.get("pads"), sizes_of(call.args[0])
    if not isinstance(x, PaddedTensor):
        raise NoRule
    axes = normalise_all(call.get("axes") or range(x.ndim), x.ndim)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if varies(sizes[axis]) and (before or after):
            if call.get("mode") != "constant":
                raise NoRule
            sizes[axis] = dims.affine(sizes[axis], 1, before + after)
    value = call.get("value")
    fill = 0 if value is None or not np.prod(np.shape(value)) else traced(untagged(value))
    return [sized(run_padded(call, x.filled(fill))[0], sizes)]


@rule(slicing.slice_)
def _slice(call: Call) -> list[Value]:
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
            window = {"starts": sizes_array([start]), "ends": sizes_array([end])}
            (y,) = run_padded(call, y, axes=[axis], steps=[step], **window)
            sizes[axis] = y.shape[axis]
        elif not is_computed and same(start, 0) and step == 1 and (kept := _prefix(end, length)):
            sizes[axis] = kept
            y = base.fitted(y, sizes)
        elif varies(length) or varies(end) or call.ctx.bound is not None:
            bound = _longest(start, end, step, padded_size(length))
            first, last, real = map(true_size, (start, end, length))
            y, count = slicing.traced_window(traced(untagged(y)), axis, first, last, step, real, bound)
            if is_computed and call.ctx.bound is not None:
                limited = call.ctx.padded(y, count, axis)
                y, count = limited.array, jnp.asarray(limited.shape[axis])
            sizes[axis] = _counted(count, y.shape[axis])
        else:
            raise NoRule
    return [sized(y, sizes)]


def _positions(call: Call, name: str) -> list[Any]:
    """Each is a fixed number, a `Size` or a traced scalar."""
    value = call.get(name)
    if isinstance(value, list | Measured) or is_static(value):
        return base.sizes_in(call, name)
    return list(untagged(value).ravel())


def _prefix(end: Dim, length: Dim) -> Size | None:
    """The size of `x[:end]`, where it is provably one of the two."""
    room = padded_size(length)
    if same(end, length) or (not isinstance(end, Size) and end >= (2**31 - 1 if is_symbolic(room) else room)):
        return length if isinstance(length, Size) else None
    return end if isinstance(end, Size) and not varies(length) and end.bound <= room else None


def _longest(start: Dim, end: Dim, step: int, length: int) -> int:
    if step > 0 and type(start) is int and not is_symbolic(length):
        last = padded_size(end) if type(padded_size(end)) is int and padded_size(end) >= 0 else length
        length = min(-start, length) if start < 0 else max(min(last, length) - start, 0)
    return -(-length // abs(step))
