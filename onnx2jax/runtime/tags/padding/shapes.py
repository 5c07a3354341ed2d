"""Rules for the operators that make or rearrange a padded axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import normalise, normalise_all, spread
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.tagged import Measured, Padded, Size, untagged
from onnx2jax.core.values import Array, is_static, is_symbolic, sizes_array, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.tensor.slicing import traced_window
from onnx2jax.runtime.tags.padding.base import (
    Dim,
    NoRule,
    affine,
    broadcast_dims,
    counted,
    dims,
    fitted,
    items,
    matched,
    provided,
    room,
    rule,
    run,
    same,
    sized,
    stretched,
    true,
    varies,
    whole,
)
from onnx2jax.runtime.tags.padding.measures import product


@rule("Identity")
def _identity(call: Call) -> list[Any]:
    return [call.args[0]]


@rule("Transpose")
def _transpose(call: Call) -> list[Any]:
    x = call.args[0]
    (y,) = run(call, whole(x))
    return [sized(y, [dims(x)[axis] for axis in call.get("perm", range(x.ndim)[::-1])])]


@rule("Unsqueeze")
def _unsqueeze(call: Call) -> list[Any]:
    (y,) = run(call, whole(call.args[0]))
    added, sizes = normalise_all(call.get("axes"), y.ndim), iter(dims(call.args[0]))
    return [sized(y, [1 if axis in added else next(sizes) for axis in range(y.ndim)])]


@rule("Squeeze")
def _squeeze(call: Call) -> list[Any]:
    x = call.args[0]
    if not call.get("axes"):
        raise NoRule  # the rank would depend on the true size
    axes = {normalise(axis, x.ndim) for axis in call.get("axes")}
    x = matched(call, x, [1 if axis in axes else size for axis, size in enumerate(dims(x))])
    return [sized(run(call, whole(x))[0], [size for axis, size in enumerate(dims(x)) if axis not in axes])]


@rule("Flatten")
def _flatten(call: Call) -> list[Any]:
    x, axis = call.args[0], call.get("axis", 1)
    axis = axis if axis == x.ndim else normalise(axis, x.ndim)
    return [_reshaped(x, [product(dims(x)[:axis]), product(dims(x)[axis:])])]


@rule("Reshape")
def _reshape(call: Call) -> list[Any]:
    x, wanted = call.args[0], items(call, "shape")
    if not call.get("allowzero"):
        wanted = [dims(x)[axis] if same(size, 0) else size for axis, size in enumerate(wanted)]
    open_axes = [axis for axis, size in enumerate(wanted) if same(size, -1)]
    have, need = _cancelled(dims(x), [size for size in wanted if not same(size, -1)])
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
    y, ok = _reshaped(x, wanted), true(product(dims(x))) == true(product(wanted))
    return [sized(provided(call, whole(y), ok, "the shape does not fit the size of its input"), wanted)]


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
    array, rooms = traced(untagged(whole(x))), list(map(room, wanted))
    old, new = ([size for size in sizes if not same(size, 1)] for sizes in (dims(x), wanted))
    if len(old) == len(new) and all(map(same, old, new)):
        return sized(fitted(array.reshape(list(map(room, old))), new).reshape(rooms), wanted)
    if not varies(*old[1:], *new[1:]) or not array.size:  # the padding is at the end of both
        return sized(fitted(array.ravel(), [math.prod(rooms)]).reshape(rooms), wanted)
    place: Array = jnp.zeros(rooms, int)
    for axis, size in enumerate(wanted):
        place = place * true(size) + spread(jnp.arange(room(size)), axis, len(wanted))
    index = []
    for size in reversed(dims(x)):
        place, coordinate = jnp.divmod(place, jnp.maximum(true(size), 1))
        index.append(coordinate)
    return sized(array[tuple(index[::-1])], wanted)


@rule("Expand")
def _expand(call: Call) -> list[Any]:
    x, wanted = call.args[0], items(call, "shape")
    sizes = broadcast_dims(dims(x), wanted)
    pairs = zip(wanted, sizes[len(sizes) - len(wanted) :], strict=True)
    unsure = [(true(a) == true(b)) | (true(a) == 1) for a, b in pairs if not (same(a, b) or same(a, 1))]
    (y,) = run(call, whole(stretched(call, x, sizes)), shape=list(map(room, sizes)))
    y = provided(call, y, jnp.array(unsure), "its input does not broadcast to the shape") if unsure else y
    return [sized(y, sizes)]


@rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> list[Any]:
    sizes = items(call, "shape")
    return [sized(run(call, shape=list(map(room, sizes)))[0], sizes)]


@rule("RandomNormalLike", "RandomUniformLike", "Trilu")
def _same_shape(call: Call) -> list[Any]:
    return [sized(run(call, whole(call.args[0]))[0], dims(call.args[0]))]


@rule("Range")
def _range(call: Call) -> list[Any]:
    (start,), (limit,), (delta,) = (items(call, name) for name in ("start", "limit", "delta"))
    if varies(start, delta) or delta <= 0 or start % 1 or delta % 1 or call.ctx.bound is not None:
        raise NoRule
    start, delta = (int(x) if isinstance(x, float) else x for x in (start, delta))
    (y,) = run(
        call, limit=np.array(room(limit), call.args[0].dtype) if type(room(limit)) is int else room(limit)
    )
    span = affine(limit, 1, delta - 1 - start)
    return [sized(y, [span if delta == 1 else Size(span.value // delta, y.shape[0])])]


@rule("Tile")
def _tile(call: Call) -> list[Any]:
    x = call.args[0]
    (y,) = run(call, whole(x))
    if any(varies(size) and count != 1 for size, count in zip(dims(x), call.get("repeats"), strict=True)):
        raise NoRule
    return [sized(y, dims(x))]


@rule("Split")
def _split(call: Call) -> list[Any]:
    x = call.args[0]
    if varies(dims(x)[normalise(call.get("axis", 0), x.ndim)]):
        raise NoRule
    return [sized(y, dims(x)) for y in run(call, whole(x))]


@rule("Concat")
def _concat(call: Call) -> list[Any]:
    parts = [x for x in call.args if not any(same(size, 0) for size in dims(x))] or list(call.args)
    axis, sizes = normalise(call.get("axis"), parts[0].ndim), dims(parts[0])
    parts = [matched(call, x, [*sizes[:axis], *dims(x)[axis : axis + 1], *sizes[axis + 1 :]]) for x in parts]
    lengths = [dims(x)[axis] for x in parts]
    if varies(*lengths):
        sizes[axis] = counted(sum(map(true, lengths)), sum(map(room, lengths)))
    if not varies(*lengths[:-1]) and len(parts) == len(call.args):
        return [sized(run(call, *map(whole, parts))[0], sizes)]
    arrays = [traced(untagged(whole(x))) for x in parts]
    require_same_type(*arrays)
    y, offset = jnp.concatenate(arrays, axis), 0
    for array, length in zip(arrays, lengths, strict=True):  # each part covers the padding of the last
        y = jax.lax.dynamic_update_slice_in_dim(y, array, offset, axis)
        offset = offset + true(length)
    return [sized(y, sizes)]


@rule("Pad")
def _pad(call: Call) -> list[Any]:
    x, pads, sizes = call.args[0], call.get("pads"), dims(call.args[0])
    if not isinstance(x, Padded):
        raise NoRule
    axes = normalise_all(call.get("axes") or range(x.ndim), x.ndim)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if varies(sizes[axis]) and (before or after):
            if call.get("mode", "constant") != "constant":
                raise NoRule
            sizes[axis] = affine(sizes[axis], 1, before + after)
    value = call.get("value")
    fill = 0 if value is None or not np.prod(np.shape(value)) else traced(untagged(value))
    return [sized(run(call, x.filled(fill))[0], sizes)]


@rule("Slice")
def _slice(call: Call) -> list[Any]:
    x, sizes = call.args[0], dims(call.args[0])
    starts, ends = (_positions(call, name) for name in ("starts", "ends"))
    axes = normalise_all(call.get("axes") or range(len(starts)), x.ndim)
    steps = call.get("steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise NoRule
    y = whole(x)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length, is_computed = sizes[axis], any(isinstance(at, jax.Array) for at in (start, end))
        if not (varies(start, end, length) or is_computed):
            (y,) = run(
                call, y, starts=sizes_array([start]), ends=sizes_array([end]), axes=[axis], steps=[step]
            )
            sizes[axis] = y.shape[axis]
        elif not is_computed and same(start, 0) and step == 1 and (kept := _prefix(end, length)):
            sizes[axis] = kept
            y = fitted(y, sizes)
        elif varies(length) or varies(end) or call.ctx.bound is not None:
            bound = _longest(start, end, step, room(length))
            y, count = traced_window(
                traced(untagged(y)), axis, true(start), true(end), step, true(length), bound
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
        return items(call, name)
    return list(untagged(value).ravel())


def _prefix(end: Dim, length: Dim) -> Size | None:
    """The size of `x[:end]`, where it is provably one of the two."""
    if same(end, length) or (
        not varies(end) and end >= (2**31 - 1 if is_symbolic(room(length)) else room(length))
    ):
        return length if varies(length) else None
    return end if varies(end) and not varies(length) and end.bound <= length else None


def _longest(start: Any, end: Any, step: int, length: Any) -> Any:
    if step > 0 and type(start) is int and not is_symbolic(length):
        last = room(end) if type(room(end)) is int and room(end) >= 0 else length
        length = min(-start, length) if start < 0 else max(min(last, length) - start, 0)
    return -(-length // abs(step))
