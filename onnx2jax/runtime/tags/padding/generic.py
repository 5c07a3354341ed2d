"""The rule for any operator whose traits say what it does along a padded axis."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from onnx2jax.core import Call, is_custom
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import Axes, Labels, axes_of
from onnx2jax.core.padded import PaddedTensor, sized, with_padding
from onnx2jax.core.sizes import Dim, padded_size, product, varies
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import NeedsValue, is_static, rank_of
from onnx2jax.runtime.tags.padding import base
from onnx2jax.runtime.tags.padding.base import NoRule, harmless, knowing, require_fixed, run_padded

Sizes = Mapping[Hashable, Dim]
"""For each label that some input has padding along, the size that all inputs must agree on."""


def follow(call: Call) -> list[Any]:
    """A kept axis needs nothing but harmless padding. Along any other, padding must be the neutral item."""
    try:
        axes = axes_of(call)
    except NeedsValue:
        raise NoRule from None
    if axes is None or any(isinstance(x, tuple) for x in call.args):
        raise NoRule
    sizes = shared_sizes(call, axes)
    crossed = [size for label, size in sizes.items() if varies(size) and not axes.keeps(label)]
    if call.op.neutral is None:
        require_fixed(*crossed)
    args = [_operand(call, axes, sizes, index, bool(crossed)) for index in range(len(call.args))]
    if crossed and call.op.divides:
        own = enumerate(call.args[0].shape)
        call = knowing(
            call, count=product(size for axis, size in own if not axes.keeps(axes.of_input(0, axis)))
        )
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


def results(outputs: Sequence[Any], axes: Axes, sizes: Sizes) -> list[Any]:
    return [y if y is None else _result(y, axes.of_output(i), sizes) for i, y in enumerate(outputs)]


def _result(y: Tensor, labels: Labels, sizes: Sizes) -> Tensor:
    wanted = by_label(labels, y, sizes)
    if any(varies(size) and padded_size(size) != room for size, room in zip(wanted, y.shape, strict=True)):
        raise NoRule  # an input with one item on this axis did not broadcast, as indices do not
    return sized(y, wanted)


def _operand(call: Call, axes: Axes, sizes: Sizes, index: int, is_crossed: bool) -> Any:
    x, op, name = call.args[index], call.op, call.op.parameter(index).name
    labels = [axes.of_input(index, axis) for axis in range(rank_of(x))]
    if isinstance(x, PaddedTensor):
        # An axis that is summed over does not broadcast.
        pairs = zip(labels, x.shape, strict=True)
        exact = [
            sizes[label] if varies(own) and label not in axes.outputs[0] else own for label, own in pairs
        ]
        x = base.matched(call, x, exact)
        x = base.stretched(call, x, by_label(labels, x, sizes))
    may_blow_up = op.elementwise and (name in op.singular or is_custom(op)) and not call.ctx.is_bucketed
    if may_blow_up and not (x is None or is_static(x)):
        # Broadcast first: the gradient of a smaller operand sums over the padding too.
        result = base.broadcast_dims(*(y.shape for y in call.args if y is not None))
        x = sized(jnp.broadcast_to(untagged(with_padding(x)), list(map(padded_size, result))), result)
    if not isinstance(x, PaddedTensor):
        return x
    if is_crossed and op.neutral is not None:
        return x.filled(op.neutral(x.dtype))
    safe = op.safe_item(name, x.dtype)
    if safe is not None and (name in op.positions or not is_float(x.dtype)):
        return x.filled(safe)  # these may be checked
    return x.array if name in op.moves else harmless(call, x, 1 if safe is None else safe)
