"""The rule for any operator whose traits say what it does along a padded axis."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from onnx2jax.core import Array, Call, Value, is_custom
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import Axes, Labels, axes_of
from onnx2jax.core.padded import PaddedTensor, filled, padded_in, sized, with_padding
from onnx2jax.core.sizes import Dim, padded_size, product, varies
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import NeedsValue, is_static, rank_of
from onnx2jax.ops.math.linalg import matmul
from onnx2jax.runtime.tags.padding import base, caches
from onnx2jax.runtime.tags.padding.base import NoRule, harmless, knowing, require_fixed, run_padded

Sizes = Mapping[Hashable, Dim]
"""For each label that some input has padding along, the size that all inputs must agree on."""


def follow(call: Call, neutral: Array | int | None = None) -> list[Any]:
    """A kept axis needs nothing but harmless padding. Along any other, padding must be the neutral item.

    `neutral` is for an operator whose traits cannot name that item, as one of its inputs decides it.
    """
    try:
        axes = axes_of(call)
    except NeedsValue:
        raise NoRule from None
    if axes is None or any(isinstance(x, tuple) and any(padded_in(x)) for x in call.args):
        raise NoRule
    sizes = shared_sizes(call, axes)
    crossed = [size for label, size in sizes.items() if varies(size) and not axes.keeps(label)]
    if neutral is None and call.op.neutral is None:
        require_fixed(*crossed)
    args = [_fitted_operand(call, axes, sizes, index) for index in range(len(call.args))]
    if not crossed:
        args = [_made_safe(call, index, x) for index, x in enumerate(args)]
    elif neutral is not None:
        args = [filled(x, neutral) for x in args]
    elif call.op.neutral is not None:
        args = [x.filled(call.op.neutral(x.dtype)) if isinstance(x, PaddedTensor) else x for x in args]
    if crossed and call.op.divides:
        reduced = (n for axis, n in enumerate(call.args[0].shape) if not axes.keeps(axes.of_input(0, axis)))
        call = knowing(call, {"count": product(reduced)})
    if call.op.function is matmul and call.rank("a") > 1 and caches.are_cached_keys(call.args[1]):
        call = caches.using_buffer(call, True)
    return results(run_padded(call, *args), axes, sizes)


def shared_sizes(call: Call, axes: Axes) -> dict[Hashable, Dim]:
    found: dict[Hashable, list[Dim]] = {}
    for index, x in enumerate(call.args):
        for axis, size in enumerate(x.shape if rank_of(x) else ()):
            found.setdefault(axes.of_input(index, axis), []).append(size)
    require_fixed(*found.get(None, ()))
    return {
        label: base.common_size(sizes) if label in axes.strict else base.broadcast_size(sizes)
        for label, sizes in found.items()
        if varies(*sizes)
    }


def by_label(labels: Labels, x: Tensor, sizes: Sizes) -> list[Dim]:
    known = itertools.chain(labels, itertools.repeat(None))
    return [sizes.get(label, own) for label, own in zip(known, x.shape, strict=False)]


def results(outputs: Sequence[Tensor | None], axes: Axes, sizes: Sizes) -> list[Value]:
    """Along a label that some input fixes, nothing was padded, and the operator may have changed the size."""
    varying = {label: size for label, size in sizes.items() if varies(size)}
    return [y if y is None else _result(y, axes.of_output(i), varying) for i, y in enumerate(outputs)]


def _result(y: Tensor, labels: Labels, sizes: Sizes) -> Tensor:
    wanted = by_label(labels, y, sizes)
    if any(varies(size) and padded_size(size) != room for size, room in zip(wanted, y.shape, strict=True)):
        raise NoRule  # an input with one item on this axis did not broadcast, as indices do not
    return sized(y, wanted)


def _fitted_operand(call: Call, axes: Axes, sizes: Sizes, index: int) -> Value:
    """An input at the sizes that it shares with others. An axis that is summed over does not broadcast."""
    x = call.args[index]
    if not isinstance(x, PaddedTensor):
        return x
    labels = [axes.of_input(index, axis) for axis in range(x.ndim)]
    pairs = zip(labels, x.shape, strict=True)
    exact = [sizes[label] if varies(own) and label not in axes.outputs[0] else own for label, own in pairs]
    x = base.matched(call, x, exact)
    return base.stretched(call, x, by_label(labels, x, sizes))


def _made_safe(call: Call, index: int, x: Any) -> Value:
    """The whole array, with padding that fails no check and puts no NaN into a gradient."""
    op, name = call.op, call.op.parameter(index).name
    may_blow_up = op.elementwise and (name in op.singular or is_custom(op)) and not call.ctx.is_bucketed
    if may_blow_up and not (x is None or is_static(x)):
        # Broadcast first: the gradient of a smaller operand sums over the padding too.
        result = base.broadcast_dims(*(y.shape for y in call.args if y is not None))
        x = sized(jnp.broadcast_to(untagged(with_padding(x)), list(map(padded_size, result))), result)
    if not isinstance(x, PaddedTensor):
        return x
    safe = op.safe_item(name, x.dtype)
    if safe is not None and (name in op.positions or not is_float(x.dtype)):
        return x.filled(safe)  # these may be checked
    if name in op.moves or (x.is_cleared and op.function is matmul):
        return x.array
    return harmless(call, x, 1 if safe is None else safe)
