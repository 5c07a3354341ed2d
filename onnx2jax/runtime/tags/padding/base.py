"""What the rules for padded tensors share, and the rule for elementwise operators."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.axes import along
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import int64, is_float
from onnx2jax.core.tagged import Measured, Padded, Size, Wide, untagged
from onnx2jax.core.values import Array, is_static, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.runtime.tags import wide

Dim = Any
"""A `Size`, or a fixed size."""

Rule = Callable[[Call], list[Any]]
RULES: dict[str, Rule] = {}


class NoRule(Exception):
    """This use of an operator cannot respect a true size."""


def rule(*names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def decorate(function: Rule) -> Rule:
        table.update(dict.fromkeys(names, function))
        return function

    return decorate


def varies(*sizes: Dim) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def room(size: Dim) -> Any:
    return size.bound if isinstance(size, Size) else size


def true(size: Dim) -> Any:
    return size.value if isinstance(size, Size) else size


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal for every input."""
    return true(a) is true(b) if varies(a, b) else bool(a == b)


def dims(x: Any) -> list[Dim]:
    if not isinstance(x, Padded):
        return list(x.shape)
    pairs = zip(x.shape, x.array.shape, strict=True)
    return [Size(size, bound) if isinstance(size, jax.Array) else size for size, bound in pairs]


def items(call: Call, name: str) -> list[Dim]:
    """An input or attribute that holds sizes."""
    index = [parameter.name for parameter in call.op.inputs].index(name)
    value = call.args[index] if index < len(call.args) else None
    value = call.attributes[name] if value is None else value
    if isinstance(value, Measured):
        return list(value.items.flat)
    if not (is_static(value) or isinstance(value, int | list | tuple)):
        raise NoRule
    return np.ravel(value).tolist()


def whole(x: Any) -> Any:
    """A tensor with its padding."""
    return x.array if isinstance(x, Padded) else x


def filled(x: Any, fill: Any) -> Any:
    return x.filled(fill) if isinstance(x, Padded) else x


def fitted(array: Any, sizes: Sequence[Dim]) -> Any:
    """An array with just the room that `sizes` ask for."""
    widths = [(0, room(size) - length, 0) for size, length in zip(sizes, array.shape, strict=True)]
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
    return Padded(array, [size.value if varies(size) else length for size, length in pairs])


def run(call: Call, *leading: Any, **changed: Any) -> list[Any]:
    """The operator on whole arrays, with some inputs or attributes replaced."""
    inner = call.replaced(*leading, **changed)
    if any(isinstance(x, Padded) for x in inner.args):
        raise NoRule
    is_wide = inner.op.widens or any(isinstance(x, Wide) for x in inner.args)
    return (wide.apply(inner) if is_wide else None) or inner()


def provided(call: Call, value: Any, ok: Array, message: str) -> Any:
    """`value`, on a condition that only the run can check. That takes a callback, so it must be allowed."""
    if not (call.ctx.settings.bounded or call.ctx.settings.check):
        raise NoRule
    return call.ctx.guarded(traced(untagged(value)), ok, message)


def matched(call: Call, x: Any, wanted: Sequence[Dim]) -> Any:
    """A tensor whose sizes must be `wanted`, in the room that those have."""
    if x.ndim != len(wanted):
        raise InvalidInput("the ranks of its inputs do not match")
    pairs = [(a, b) for a, b in zip(dims(x), wanted, strict=True) if not same(a, b)]
    if not all(varies(a, b) for a, b in pairs):
        raise InvalidInput("the shapes of its inputs do not match")
    array = fitted(whole(x), wanted)
    if pairs:
        ok = jnp.array([true(a) == true(b) for a, b in pairs])
        array = provided(call, array, ok, "the sizes of its inputs do not match")
    return sized(array, wanted)


def _is_one(size: Dim) -> bool:
    return not varies(size) and size == 1


def broadcast_size(sizes: Iterable[Dim]) -> Dim:
    long = [size for size in sizes if not _is_one(size)]
    if fixed := [size for size in long if not varies(size)]:
        return fixed[0]
    if all(same(size, long[0]) for size in long):
        return Size(long[0].value, functools.reduce(jax.core.min_dim, map(room, long))) if long else 1
    value = functools.reduce(lambda a, b: jnp.where(a == 1, b, a), map(true, long))
    return Size(value, functools.reduce(jax.core.max_dim, map(room, long)))


def broadcast_dims(*shapes: Sequence[Dim]) -> list[Dim]:
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    return [broadcast_size(column) for column in columns]


def stretched(call: Call, x: Any, wanted: Sequence[Dim]) -> Any:
    """A tensor, ready to broadcast to `wanted`. A varying size that turns out to be 1 broadcasts too."""
    array, sizes = whole(x), dims(x)
    for axis, (size, goal) in enumerate(zip(dims(x), wanted[len(wanted) - x.ndim :], strict=True)):
        if _is_one(size) or not varies(size, goal):
            continue
        sizes[axis] = goal
        array = fitted(array, [*array.shape[:axis], goal, *array.shape[axis + 1 :]])
        if not same(size, goal):
            ok = (true(size) == true(goal)) | (true(size) == 1)
            array = provided(call, array, ok, "the sizes of its inputs do not broadcast")
            array = jnp.where(true(size) == 1, array[along(axis, slice(1))], array)
    return sized(array, sizes)


def elementwise(call: Call) -> list[Any]:
    if call.op.name == "CastLike":
        return [sized(run(call, *map(whole, call.args))[0], dims(call.args[0]))]
    sizes = broadcast_dims(*(dims(x) for x in call.args if x is not None))

    def operand(index: int, x: Any) -> Any:
        if x is None:
            return None
        array = whole(stretched(call, x, sizes))
        is_divisor = index == 1 and call.op.name in ("Div", "Mod")
        if is_static(array) or not varies(*sizes) or not (is_float(x.dtype) or is_divisor):
            return array
        if call.op.name == "Clip" and index:
            return array
        # Broadcast first: the gradient of a smaller operand sums over the padding too.
        return sized(jnp.broadcast_to(untagged(array), list(map(room, sizes))), sizes).filled(1)

    return [sized(y, sizes) for y in run(call, *(operand(i, x) for i, x in enumerate(call.args)))]


def affine(size: Dim, scale: int, offset: Any) -> Dim:
    """`size * scale + offset`, and no less than 0."""
    if scale == 1 and offset == 0:
        return size
    bound = jax.core.max_dim(room(size) * scale + offset, 0)
    return Size(jnp.maximum(size.value * scale + offset, 0), bound) if varies(size) else bound


def counted(value: Any, bound: Any) -> Size:
    return Size(jnp.asarray(value).astype(int64()), bound)


def unchecked(call: Call) -> Call:
    settings = dataclasses.replace(call.ctx.settings, check=False)
    return dataclasses.replace(call, ctx=dataclasses.replace(call.ctx, settings=settings))
