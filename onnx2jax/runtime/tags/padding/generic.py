"""The rule for any operator whose traits say what it does along a padded axis."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import replace

import jax.numpy as jnp

from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import Axes, Labels, axes_of
from onnx2jax.core.tagged import PaddedTensor, Tensor, untagged
from onnx2jax.core.values import NeedsValue, Value, is_static, rank_of
from onnx2jax.runtime.tags.padding.base import (
    Dim,
    NoRule,
    broadcast_dims,
    broadcast_size,
    matched,
    padded_size,
    run_padded,
    sized,
    sizes_of,
    stretched,
    true_size,
    varies,
    with_padding,
)
from onnx2jax.runtime.tags.padding.measures import product


def follow(call: Call) -> list[Value]:
    """A kept axis needs nothing but harmless padding. Along any other, padding must be the neutral item."""
    try:
        axes = axes_of(call)
    except NeedsValue:
        raise NoRule from None
    if axes is None:
        raise NoRule
    sizes = _shared_sizes(call, axes)
    crossed = [size for label, size in sizes.items() if varies(size) and not axes.keeps(label)]
    if crossed and call.op.neutral is None:
        raise NoRule
    args = [_operand(call, axes, sizes, index, bool(crossed)) for index in range(len(call.args))]
    if crossed and call.op.divides:
        reduced = [
            size for i, size in enumerate(sizes_of(call.args[0])) if not axes.keeps(axes.of_input(0, i))
        ]
        call = replace(call, ctx=replace(call.ctx, real_count=true_size(product(reduced))))
    outputs = run_padded(call, *args)
    return [
        y if y is None else sized(y, _by_label(axes.of_output(i), y, sizes)) for i, y in enumerate(outputs)
    ]


def _shared_sizes(call: Call, axes: Axes) -> dict[Hashable, Dim]:
    """For each label that some input has padding along, the size that all inputs must agree on."""
    found: dict[Hashable, list[Dim]] = {}
    for index, x in enumerate(call.args):
        for axis, size in enumerate(sizes_of(x) if rank_of(x) else ()):
            found.setdefault(axes.of_input(index, axis), []).append(size)
    if varies(*found.get(None, ())):
        raise NoRule
    return {label: broadcast_size(sizes) for label, sizes in found.items() if varies(*sizes)}


def _by_label(labels: Labels, x: Tensor, sizes: Mapping[Hashable, Dim]) -> list[Dim]:
    known = itertools.chain(labels, itertools.repeat(None))
    return [sizes.get(label, own) for label, own in zip(known, x.shape, strict=False)]


def _operand(call: Call, axes: Axes, sizes: Mapping[Hashable, Dim], index: int, is_crossed: bool) -> Value:
    x, op, name = call.args[index], call.op, call.op.parameter(index).name
    labels = [axes.of_input(index, axis) for axis in range(rank_of(x))]
    if isinstance(x, PaddedTensor):
        pairs = list(zip(labels, sizes_of(x), strict=True))
        # An axis that is summed over does not broadcast.
        x = matched(
            call, x, [sizes[n] if varies(own) and n not in axes.outputs[0] else own for n, own in pairs]
        )
        x = stretched(call, x, _by_label(labels, x, sizes))
    if op.elementwise and name in op.singular and not is_static(x):
        # Broadcast first: the gradient of a smaller operand sums over the padding too.
        result = broadcast_dims(*(sizes_of(y) for y in call.args if y is not None))
        x = sized(jnp.broadcast_to(untagged(with_padding(x)), list(map(padded_size, result))), result)
    if not isinstance(x, PaddedTensor):
        return x
    if is_crossed and op.neutral is not None:
        return x.filled(op.neutral(x.dtype))
    if (safe := op.safe_item(name, x.dtype)) is not None:
        return x.filled(safe)
    return x.filled(1) if is_float(x.dtype) and name not in op.moves else x.array
