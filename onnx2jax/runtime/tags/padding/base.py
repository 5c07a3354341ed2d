"""What the rules for padded tensors share."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import along
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import int64
from onnx2jax.core.registry import keyed_by_function
from onnx2jax.core.tagged import Measured, PaddedTensor, Size, Wide, untagged
from onnx2jax.core.values import Array, Value, is_static, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.runtime.tags import wide

Dim = Any
"""A `Size`, or a fixed size."""

RULES: dict[Callable[..., object], Callable[[Call], list[Value]]] = {}
rule = keyed_by_function(RULES)


class NoRule(Exception):
    """This use of an operator cannot respect a true size."""


def varies(*sizes: Dim) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def padded_size(size: Dim) -> Any:
    return size.bound if isinstance(size, Size) else size


def true_size(size: Dim) -> Any:
    return size.value if isinstance(size, Size) else size


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal for every input."""
    return true_size(a) is true_size(b) if varies(a, b) else bool(a == b)


def sizes_of(x: Any) -> list[Dim]:
    if not isinstance(x, PaddedTensor):
        return list(x.shape)
    pairs = zip(x.shape, x.array.shape, strict=True)
    return [Size(size, bound) if isinstance(size, jax.Array) else size for size, bound in pairs]


def sizes_in(call: Call, name: str) -> list[Dim]:
    """An input or attribute that holds sizes."""
    value = call.given(name)
    if isinstance(value, Measured):
        return list(value.items.flat)
    if not (is_static(value) or isinstance(value, int | list | tuple)):
        raise NoRule
    return np.ravel(value).tolist()


def with_padding(x: Any) -> Any:
    """A tensor with its padding."""
    return x.array if isinstance(x, PaddedTensor) else x


def filled(x: Any, fill: Any) -> Any:
    return x.filled(fill) if isinstance(x, PaddedTensor) else x


def fitted(array: Any, sizes: Sequence[Dim]) -> Any:
    """An array with just the room that `sizes` ask for."""
    widths = [(0, padded_size(size) - length, 0) for size, length in zip(sizes, array.shape, strict=True)]
    if all(width[1] == 0 for width in widths):
        return array
    array = traced(untagged(array))
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


def sized(array: Any, sizes: Sequence[Dim]) -> Any:
    """A result: `sizes` has its varying axes, and the array itself knows the rest."""
    if array is None or not varies(*sizes):
        return array
    array = array if isinstance(array, Wide) else traced(untagged(array))
    pairs = zip(sizes, array.shape, strict=True)
    return PaddedTensor(array, [size.value if varies(size) else length for size, length in pairs])


def run_padded(call: Call, *leading: Any, **changed: Any) -> list[Any]:
    """The operator on whole arrays, with some inputs or attributes replaced."""
    inner = call.replaced(*leading, **changed)
    if any(isinstance(x, PaddedTensor) for x in inner.args):
        raise NoRule
    is_wide = inner.ctx.widens or any(isinstance(x, Wide) for x in inner.args)
    return (wide.apply(inner) if is_wide else None) or inner()


def require_at_run_time(call: Call, value: Any, ok: Array, message: str) -> Any:
    """`value`, on a condition that only the run can check. That takes a callback, so it must be allowed."""
    if not (call.ctx.settings.bounded or call.ctx.settings.check):
        raise NoRule
    return call.ctx.guarded(traced(untagged(value)), ok, message)


def matched(call: Call, x: Any, wanted: Sequence[Dim]) -> Any:
    """A tensor whose sizes must be `wanted`, in the room that those have."""
    if x.ndim != len(wanted):
        raise InvalidInput("the ranks of its inputs do not match")
    pairs = [(a, b) for a, b in zip(sizes_of(x), wanted, strict=True) if not same(a, b)]
    if not all(varies(a, b) for a, b in pairs):
        raise InvalidInput("the shapes of its inputs do not match")
    array = fitted(with_padding(x), wanted)
    if pairs:
        ok = jnp.array([true_size(a) == true_size(b) for a, b in pairs])
        array = require_at_run_time(call, array, ok, "the sizes of its inputs do not match")
    return sized(array, wanted)


def _is_one(size: Dim) -> bool:
    return not varies(size) and size == 1


def broadcast_size(sizes: Iterable[Dim]) -> Dim:
    long = [size for size in sizes if not _is_one(size)]
    if fixed := [size for size in long if not varies(size)]:
        return fixed[0]
    if all(same(size, long[0]) for size in long):
        return Size(long[0].value, functools.reduce(jax.core.min_dim, map(padded_size, long))) if long else 1
    value = functools.reduce(lambda a, b: jnp.where(a == 1, b, a), map(true_size, long))
    return Size(value, functools.reduce(jax.core.max_dim, map(padded_size, long)))


def broadcast_dims(*shapes: Sequence[Dim]) -> list[Dim]:
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    return [broadcast_size(column) for column in columns]


def stretched(call: Call, x: Any, wanted: Sequence[Dim]) -> Any:
    """A tensor, ready to broadcast to `wanted`. A varying size that turns out to be 1 broadcasts too."""
    array, sizes = with_padding(x), sizes_of(x)
    for axis, (size, goal) in enumerate(zip(sizes_of(x), wanted[len(wanted) - x.ndim :], strict=True)):
        if _is_one(size) or not varies(size, goal):
            continue
        sizes[axis] = goal
        array = fitted(array, [*array.shape[:axis], goal, *array.shape[axis + 1 :]])
        if not same(size, goal):
            ok = (true_size(size) == true_size(goal)) | (true_size(size) == 1)
            array = require_at_run_time(call, array, ok, "the sizes of its inputs do not broadcast")
            array = jnp.where(true_size(size) == 1, array[along(axis, slice(1))], array)
    return sized(array, sizes)


def affine(size: Dim, scale: int, offset: Any) -> Dim:
    """`size * scale + offset`, and no less than 0."""
    if scale == 1 and offset == 0:
        return size
    bound = jax.core.max_dim(padded_size(size) * scale + offset, 0)
    return Size(jnp.maximum(size.value * scale + offset, 0), bound) if varies(size) else bound


def counted(value: Any, bound: Any) -> Size:
    return Size(jnp.asarray(value).astype(int64()), bound)


def unchecked(call: Call) -> Call:
    settings = dataclasses.replace(call.ctx.settings, check=False)
    return dataclasses.replace(call, ctx=dataclasses.replace(call.ctx, settings=settings))
