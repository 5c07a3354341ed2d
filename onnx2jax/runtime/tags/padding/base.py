"""What the rules for padded tensors share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Value, along
from onnx2jax.core.registry import keyed_by_function
from onnx2jax.core.tagged import Measured, PaddedTensor, Size, Tensor, Wide, untagged
from onnx2jax.core.values import is_static, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.runtime.tags import wide
from onnx2jax.runtime.tags.padding.dims import Dim, padded_size, same, true_size, varies

RULES: dict[Callable[..., object], Callable[[Call], list[Value]]] = {}
rule = keyed_by_function(RULES)


class NoRule(Exception):
    """This use of an operator cannot respect a true size."""


def sizes_of(x: Tensor) -> list[Dim]:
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


def with_padding(x: Tensor) -> Any:
    """The whole array, which keeps any other tag that it has."""
    return x.array if isinstance(x, PaddedTensor) else x


def filled(x: Tensor, fill: Array | float) -> Tensor:
    return x.filled(fill) if isinstance(x, PaddedTensor) else x


def fitted(array: Array, sizes: Sequence[Dim]) -> Array:
    """An array with just the room that `sizes` ask for."""
    widths = [(0, padded_size(size) - length, 0) for size, length in zip(sizes, array.shape, strict=True)]
    if all(width[1] == 0 for width in widths):
        return array
    array = traced(untagged(array))
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


def sized(array: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """A result: `sizes` has its varying axes, and the array itself knows the rest."""
    if array is None or not varies(*sizes):
        return array
    array = array if isinstance(array, Wide) else traced(untagged(array))
    pairs = zip(sizes, array.shape, strict=True)
    return PaddedTensor(array, [size.value if isinstance(size, Size) else length for size, length in pairs])


def run_padded(call: Call, *leading: object, **changed: object) -> list[Any]:
    """The operator on whole arrays, with some inputs or attributes replaced."""
    inner = call.replaced(*leading, **changed)
    if any(isinstance(x, PaddedTensor) for x in inner.args):
        raise NoRule
    is_wide = inner.ctx.widens or any(isinstance(x, Wide) for x in inner.args)
    return (wide.apply(inner) if is_wide else None) or inner()


def require_at_run_time(call: Call, value: Tensor, ok: Array | bool, message: str) -> Array:
    """`value`, on a condition that only the run can check. That takes a callback, so it must be allowed."""
    if not (call.ctx.settings.bounded or call.ctx.settings.check):
        raise NoRule
    return call.ctx.guarded(traced(untagged(value)), ok, message)


def matched(call: Call, x: Tensor, wanted: Sequence[Dim]) -> Tensor:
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


def stretched(call: Call, x: Tensor, wanted: Sequence[Dim]) -> Tensor:
    """A tensor, ready to broadcast to `wanted`. A varying size that turns out to be 1 broadcasts too."""
    array, sizes = with_padding(x), sizes_of(x)
    for axis, (size, goal) in enumerate(zip(sizes_of(x), wanted[len(wanted) - x.ndim :], strict=True)):
        if same(size, 1) or not varies(size, goal):
            continue
        sizes[axis] = goal
        array = fitted(array, [*array.shape[:axis], goal, *array.shape[axis + 1 :]])
        if not same(size, goal):
            ok = (true_size(size) == true_size(goal)) | (true_size(size) == 1)
            array = require_at_run_time(call, array, ok, "the sizes of its inputs do not broadcast")
            array = jnp.where(true_size(size) == 1, array[along(axis, slice(1))], array)
    return sized(array, sizes)
