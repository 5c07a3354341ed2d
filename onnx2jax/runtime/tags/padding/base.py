"""What the rules for padded tensors share."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Value, along
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.padded import Measured, PaddedTensor, filled, fitted, sized, sizes_in, with_padding
from onnx2jax.core.registry import keyed_by_function
from onnx2jax.core.sizes import Dim, assumed, chosen, equal, is_hosted, product, same, true_size, varies
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import Role, is_static, is_symbolic
from onnx2jax.errors import InvalidInput
from onnx2jax.runtime.tags import unpadded

RULES: dict[Callable[..., object], Callable[[Call], list[Value]]] = {}
rule = keyed_by_function(RULES)


class NoRule(Exception):
    """This use of an operator cannot respect a true size. Its arguments, if any, are the sizes at fault."""


def require_fixed(*sizes: Dim) -> None:
    if varies(*sizes):
        raise NoRule(*filter(varies, sizes))


def listed_sizes(call: Call, name: str) -> list[Any]:
    """An input or attribute that holds sizes."""
    value = call.given(name)
    if isinstance(value, Measured):
        return list(value.items.flat)
    if not (is_static(value) or isinstance(value, int | list | tuple)):
        raise NoRule
    return np.ravel(value).tolist()


def given_sizes(call: Call, name: str) -> list[Dim]:
    """As `listed_sizes`, for those of a result."""
    sizes = listed_sizes(call, name)
    for size in sizes:
        call.ctx.require(is_symbolic(size) or size >= 0, f"{name} has a negative size")
    return sizes


def harmless(call: Call, x: Any, fill: float = 1) -> Any:
    """The whole array, for an operator that keeps the padding apart. Only a gradient could mix it in."""
    return with_padding(x) if call.ctx.is_bucketed or not is_float(x.dtype) else filled(x, fill)


def knowing(call: Call, true_sizes: Mapping[Any, Dim | Array]) -> Call:
    """The call whose operator can read these with `ctx.true_size`."""
    return replace(call, ctx=replace(call.ctx, true_sizes=true_sizes))


def with_real_mask(call: Call, x: PaddedTensor) -> Call:
    return replace(call, ctx=replace(call.ctx, real_mask=x.mask()))


def code_of_zero(call: Call, name: str) -> Array | int:
    """The zero point of this name, which must be one for the whole tensor."""
    zero_point = call.given(name)
    if zero_point is not None and not same(product(zero_point.shape), 1):
        raise NoRule
    return 0 if zero_point is None else untagged(zero_point).reshape(())


def is_needed_now(call: Call, index: int) -> bool:
    """Whether the operator reads this input at trace time."""
    return call.op.parameter(index).role in (Role.STATIC, Role.PREFER_STATIC)


def run_padded(call: Call, *leading: object, **changed: object) -> list[Any]:
    """The operator on whole arrays, with some inputs or attributes replaced."""
    inner = call.replaced(*leading, **changed)
    for index, x in enumerate(inner.args):
        if not isinstance(x, Measured) or is_needed_now(call, index):
            require_fixed(*sizes_in(x))
    args = [x.plain() if isinstance(x, Measured) else x for x in inner.args]
    return unpadded.apply(replace(inner, args=args, must_fold=False))


def common_size(sizes: Sequence[Dim]) -> Dim:
    """Of sizes that must be equal, the one that says most."""
    return next((size for size in sizes if not varies(size)), sizes[0] if sizes else 1)


def broadcast_size(sizes: Iterable[Dim]) -> Dim:
    long = list(dict.fromkeys(size for size in sizes if not same(size, 1)))
    if len(long) > 1:
        long = [size for size in long if not assumed(equal(size, 1))]
    if not all(map(varies, long)) or is_hosted(*long):
        return common_size(long)
    return functools.reduce(lambda a, b: a if same(a, b) else chosen(equal(a, 1), b, a), long)


def broadcast_dims(*shapes: Sequence[Dim]) -> list[Dim]:
    rank = max(map(len, shapes))
    columns = zip(*([*[1] * (rank - len(shape)), *shape] for shape in shapes), strict=True)
    return [broadcast_size(column) for column in columns]


def matched(call: Call, x: Tensor, wanted: Sequence[Dim]) -> Any:
    """A tensor whose sizes must be `wanted`, in the room that those have."""
    if x.ndim != len(wanted):
        raise InvalidInput("the ranks of its inputs do not match")
    for size, goal in zip(x.shape, wanted, strict=True):
        call.ctx.require(size is goal or equal(size, goal), "the sizes of its inputs do not match")
    stays_cleared = isinstance(x, PaddedTensor) and x.is_cleared and x.shape == tuple(wanted)
    return x if stays_cleared else sized(with_padding(x), wanted)


def stretched(call: Call, x: Tensor, wanted: Sequence[Dim]) -> Any:
    """A tensor, ready to broadcast to `wanted`. A varying size that turns out to be 1 broadcasts too."""
    array, sizes = with_padding(x), list(x.shape)
    for axis, (size, goal) in enumerate(zip(x.shape, wanted[len(wanted) - x.ndim :], strict=True)):
        if size is goal or same(size, 1) or not varies(size, goal):
            continue
        sizes[axis] = goal
        if assumed(equal(size, goal)):
            continue
        is_single = equal(size, 1)
        if assumed(is_single):
            sizes[axis] = 1
            continue
        call.ctx.require(equal(size, goal) + is_single, "the sizes of its inputs do not broadcast")
        array = untagged(fitted(array, [*array.shape[:axis], goal, *array.shape[axis + 1 :]]))
        array = jnp.where(true_size(is_single), array[along(axis, slice(1))], array)
    return x if tuple(sizes) == x.shape else sized(array, sizes)
