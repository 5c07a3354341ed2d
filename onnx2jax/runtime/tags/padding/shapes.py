"""Rules for the operators that make or rearrange a padded axis."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import Array, Call, Value, normalise, spread
from onnx2jax.core.dtypes import available, int64, is_float, require_same_type
from onnx2jax.core.padded import changed_as_stored, filled, fitted, sized, taken, with_padding
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.sizes import (
    Dim,
    Size,
    assumed,
    chosen,
    equal,
    greatest,
    is_hosted,
    limits_of,
    padded_size,
    product,
    same,
    true_size,
    varies,
)
from onnx2jax.core.tagged import Tensor, Wide, untagged
from onnx2jax.core.values import is_empty, is_symbolic, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.math import generators
from onnx2jax.ops.tensor import shape
from onnx2jax.runtime.tags.padding import base, caches, measures
from onnx2jax.runtime.tags.padding.base import (
    NoRule,
    given_sizes,
    listed_sizes,
    require_fixed,
    rule,
    run_padded,
)


@rule(shape.squeeze)
def _squeeze(call: Call) -> list[Value]:
    x = call.args[0]
    if call.get("axes"):
        axes = {normalise(axis, x.ndim) for axis in listed_sizes(call, "axes")}
    else:
        axes = {axis for axis, size in enumerate(x.shape) if equal(size, 1)}
    x = base.matched(call, x, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return [sized(run_padded(call, with_padding(x), axes=sorted(axes))[0], kept) if axes else x]


@rule(shape.flatten)
def _flatten(call: Call) -> list[Value]:
    x, axis = call.args[0], call.get("axis")
    axis = axis if axis == x.ndim else normalise(axis, x.ndim)
    return [reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])]


@rule(shape.reshape)
def _reshape(call: Call) -> list[Value]:
    x, wanted = call.args[0], listed_sizes(call, "shape")
    for axis, size in enumerate(wanted):
        if varies(size) and not assumed(size > 0):
            if is_hosted(size):
                raise NoRule(size)
            call.ctx.require(size >= 0, "the shape has a negative size")
        elif same(size, 0) and not call.get("allowzero"):
            wanted[axis] = x.shape[normalise(axis, x.ndim)]
    open_axes = [axis for axis, size in enumerate(wanted) if not varies(size) and size == -1]
    if len(open_axes) > 1 or any(not varies(size) and not is_symbolic(size) and size < -1 for size in wanted):
        raise InvalidInput("the shape has a negative size")
    for axis in open_axes:
        wanted[axis] = _quotient(x.shape, [*wanted[:axis], *wanted[axis + 1 :]])
    call.ctx.require(equal(product(x.shape), product(wanted)), "the shape does not fit the size of its input")
    return [reshaped(x, wanted)]


def _quotient(have: Sequence[Dim], others: Sequence[Dim]) -> Dim:
    """The size that is left for the open axis. The sizes that both shapes have cancel first."""
    left, divisors = list(have), []
    for size in others:
        twins = (index for index, own in enumerate(left) if varies(own) and assumed(equal(own, size)))
        if varies(size) and (twin := next(twins, None)) is not None:
            del left[twin]
        else:
            divisors.append(size)
    divisor = product(divisors)
    if same(divisor, 0) or (is_hosted(*others) and not assumed(product(others) > 0)):
        raise NoRule
    return product(left) // divisor


def reshaped(x: Tensor, wanted: Sequence[Dim]) -> Tensor:
    """`x` has as many items as `wanted`. They move only where padding lies inside a group of axes."""
    groups = list(_groups(*([size for size in sizes if not same(size, 1)] for sizes in (x.shape, wanted))))
    y = _with_shape(with_padding(x), [math.prod(map(padded_size, old)) for old, _ in groups])
    for axis, (old, new) in enumerate(groups):
        if varies(*old[1:], *new[1:]):
            y = _regrouped(y, axis, old, new)
    y = fitted(y, [math.prod(map(padded_size, new)) for _, new in groups])
    return sized(_with_shape(y, list(map(padded_size, wanted))), wanted)


def _with_shape(x: Tensor, lengths: Sequence[int]) -> Tensor:
    if not isinstance(x, Wide):
        return traced(untagged(x)).reshape(lengths)
    with jax.enable_x64(True):
        return Wide(x.array.reshape(lengths), x.bits, x.is_sum)


def _groups(old: list[Dim], new: list[Dim]) -> Iterator[tuple[list[Dim], list[Dim]]]:
    """The shortest runs of axes that hold the same items in both shapes."""
    while old and new:
        ends = itertools.product(range(1, len(old)), range(1, len(new)))
        splits = (end for end in ends if assumed(equal(product(old[: end[0]]), product(new[: end[1]]))))
        stop, other = next(splits, (len(old), len(new)))
        yield old[:stop], new[:other]
        old, new = old[stop:], new[other:]
    if old or new:
        yield old, new


def _regrouped(x: Tensor, axis: int, old: list[Dim], new: list[Dim]) -> Tensor:
    """Along `axis`, `x` has the items of `old` with their padding. The result has those of `new`."""
    old, new = _with_fixed_end(old), _with_fixed_end(new)
    block = math.gcd(old[-1], new[-1])  # type: ignore[arg-type]
    old[-1], new[-1] = old[-1] // block, new[-1] // block
    place: Any = 0
    for index, size in enumerate(new):
        place = place * true_size(size) + spread(jnp.arange(padded_size(size)), index, len(new))
    rows = padded_places(place.ravel(), old)
    blocks = _with_shape(x, [*x.shape[:axis], x.shape[axis] // max(block, 1), block, *x.shape[axis + 1 :]])
    return _with_shape(taken(blocks, axis, rows), [*x.shape[:axis], rows.size * block, *x.shape[axis + 1 :]])


def _with_fixed_end(sizes: list[Dim]) -> list[Dim]:
    """The fixed axes at the end, as one."""
    count = max(
        (index + 1 for index, size in enumerate(sizes) if varies(size) or is_symbolic(size)), default=0
    )
    return [*sizes[:count], product(sizes[count:])]


def padded_places(places: Array, sizes: Sequence[Dim]) -> Array:
    """Positions among the real items of a tensor, as positions among all the items of its array."""
    return converted_places(places, list(map(true_size, sizes)), list(map(padded_size, sizes)))


def converted_places(places: Array, old: Sequence[int | Array], new: Sequence[int | Array]) -> Array:
    """Flat positions in a tensor of the shape `old`, as those of the same coordinates in one of `new`."""
    result: Array = jnp.zeros_like(places)
    stride: int | Array = 1
    for length, other in zip(old[:0:-1], new[:0:-1], strict=True):
        length = jnp.maximum(length, 1).astype(places.dtype)
        result, places = result + jax.lax.rem(places, length) * stride, jax.lax.div(places, length)
        stride = stride * other
    return result + places * stride


@rule(shape.expand)
def _expand(call: Call) -> list[Value]:
    x, wanted = call.args[0], given_sizes(call, "shape")
    sizes = base.broadcast_dims(x.shape, wanted)
    for size, goal in zip(wanted, sizes[len(sizes) - len(wanted) :], strict=True):
        call.ctx.require(equal(size, goal) + equal(size, 1), "its input does not broadcast to the shape")
    array = with_padding(base.stretched(call, x, sizes))
    return [sized(run_padded(call, array, shape=list(map(padded_size, sizes)))[0], sizes)]


@rule(shape.tile)
def _tile(call: Call) -> list[Value]:
    x, repeats = call.args[0], given_sizes(call, "repeats")
    if len(repeats) != x.ndim:
        raise InvalidInput(f"repeats must have one item for each axis, not {len(repeats)}")
    (y,) = run_padded(call, with_padding(x), repeats=list(map(padded_size, repeats)))
    apart = [size for pair in zip(repeats, x.shape, strict=True) for size in pair]
    y = sized(_with_shape(y, list(map(padded_size, apart))), apart)
    return [reshaped(y, [count * size for count, size in zip(repeats, x.shape, strict=True)])]


@rule(generators.constant_of_shape)
def _constant_of_shape(call: Call) -> list[Value]:
    sizes = given_sizes(call, "shape")
    return [sized(run_padded(call, shape=list(map(padded_size, sizes)))[0], sizes)]


@rule(generators.eye_like)
def _eye_like(call: Call) -> list[Value]:
    return [sized(run_padded(call, with_padding(call.args[0]))[0], call.args[0].shape)]


@rule(generators.one_hot)
def _one_hot(call: Call) -> list[Value]:
    indices, (depth,) = call.args[0], listed_sizes(call, "depth")
    if not isinstance(depth, Size) or not measures.is_whole(depth):
        raise NoRule
    call.ctx.require(depth > 0, "depth must be positive")
    places = traced(untagged(filled(indices, 0))).astype(int64())
    room, sizes = padded_size(depth), list(indices.shape)
    places = jnp.where(places < -depth.value, room, jnp.where(places < 0, places + depth.value, places))
    sizes.insert(normalise(call.get("axis"), indices.ndim + 1), depth)
    return [sized(run_padded(call, places, depth=room)[0], sizes)]


@rule(generators.range_)
def _range(call: Call) -> list[Value]:
    """Of floats, only where no sum rounds: whole numbers, and small fractions such as halves."""
    call = call.replaced(delta=generators.delta_or_one(call.given("delta"), call.args[0].dtype))
    (start,), (limit,), (delta,) = (listed_sizes(call, name) for name in ("start", "limit", "delta"))
    require_same_type(*call.args)
    dtype = np.dtype(np.int64) if call.args[0].dtype == object else call.args[0].dtype
    is_asked = call.ctx.bound is not None and not is_hosted(start, limit, delta)
    if is_asked or not all(measures.is_whole(x) for x in (start, limit, delta) if varies(x)):
        raise NoRule
    unit = math.lcm(*(Fraction(x).denominator for x in (start, limit, delta) if isinstance(x, float)))
    first, last, step = (int(x * unit) if isinstance(x, float) else x * unit for x in (start, limit, delta))
    if is_float(dtype) and max(abs(end) for x in (first, last, step) for end in limits_of(x)) > 2**23:
        raise NoRule
    if not (assumed(step > 0) or (not varies(step) and step)):
        raise NoRule
    count = greatest(-((first - last) // step), 0)
    limits.enforce(
        padded_size(count) if not is_symbolic(padded_size(count)) else 0,
        limits.TENSOR_ELEMENTS,
        "the items of one tensor",
    )
    if (
        max(abs(end) for x in (first, last) for end in limits_of(x) if not is_symbolic(end))
        > np.iinfo(int64()).max
    ):
        raise NoRule
    items = true_size(first) + jnp.arange(padded_size(count), dtype=int64()) * true_size(step)
    return [sized((items if unit == 1 else items * (1 / unit)).astype(available(jnp, dtype)), [count])]


@rule(shape.depth_to_space, shape.space_to_depth)
def _by_blocks(call: Call) -> list[Value]:
    x, block = call.args[0], call.get("blocksize")
    batch, channels, *spatial = x.shape
    require_fixed(channels)
    if call.op.function is shape.depth_to_space:
        array, sizes = with_padding(x), [size * block for size in spatial]
    else:
        sizes = [size // block for size in spatial]
        array = with_padding(base.matched(call, x, [batch, channels, *(size * block for size in sizes)]))
    (y,) = run_padded(call, array)
    return [sized(y, [batch, y.shape[1], *sizes])]


@rule(shape.concat)
def _concat(call: Call) -> list[Value]:
    return [joined_along(call, call.args, call.get("axis"))]


def joined_along(call: Call, tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = [x for x in tensors if not is_empty(x)] or list(tensors)
    axis = normalise(axis, parts[0].ndim)
    if any(x.ndim != parts[0].ndim for x in parts):
        raise InvalidInput("the ranks of its inputs do not match")
    if len(parts) == 1 and getattr(parts[0], "is_cleared", False):  # as transformers fills its cache
        return parts[0]
    if len(parts) == 2 and (grown := caches.grown_in_place(parts[0], parts[1], axis)) is not None:
        return grown
    sizes = _sizes_of_a_full_part(parts, axis)
    parts = [_as_part(call, x, sizes, axis) for x in parts]
    lengths = [x.shape[axis] for x in parts]
    sizes[axis] = sum(lengths)
    arrays = list(map(with_padding, parts))
    (y,) = run_padded(Call(BY_FUNCTION[shape.concat], arrays, {"axis": axis}, call.ctx))
    for index, array in enumerate(arrays):
        if varies(*lengths[:index]):  # it covers the padding of the parts before, even if their sum is fixed
            offset = true_size(sum(lengths[:index]))
            y = _overwritten(y, array, offset, axis)
    return sized(y, sizes)


def _sizes_of_a_full_part(parts: Sequence[Tensor], axis: int) -> list[Dim]:
    """An empty part is skipped whatever its other sizes are, so those of one with items count."""
    sizes = list(parts[-1].shape)
    for x in parts[-2::-1]:
        has_items = product(x.shape) > 0 if varies(*x.shape) else 1
        pairs = enumerate(zip(x.shape, sizes, strict=True))
        sizes = [
            own if at == axis or same(own, other) else chosen(has_items, own, other)
            for at, (own, other) in pairs
        ]
    full = next((x for x in parts if not varies(*x.shape)), None)
    return sizes if full is None else list(full.shape)


def _as_part(call: Call, x: Tensor, sizes: Sequence[Dim], axis: int) -> Tensor:
    wanted = [*sizes[:axis], x.shape[axis], *sizes[axis + 1 :]]
    fits = product(map(equal, x.shape, wanted))
    if not assumed(fits):
        call.ctx.require(fits + equal(product(x.shape), 0), "the sizes of its inputs do not match")
        wanted[axis] = chosen(fits, wanted[axis], 0)
    return sized(with_padding(x), wanted)


def _overwritten(whole: Tensor, part: Tensor, offset: int | Array, axis: int) -> Tensor:
    def write(array: Array, places: Sequence[int]) -> Array:
        own = part.array if isinstance(part, Wide) else traced(untagged(part))
        own = own.astype(array.dtype).transpose(np.argsort(places))
        return jax.lax.dynamic_update_slice_in_dim(array, own, offset, places[axis])

    return changed_as_stored(whole, write)
