"""The rule for any operator whose traits say what it does along a padded axis."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from onnx2jax.core import Call, Value, is_custom
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import Axes, Labels, axes_of
from onnx2jax.core.tagged import PaddedTensor, Tensor, untagged
from onnx2jax.core.values import NeedsValue, is_static, rank_of
from onnx2jax.runtime.tags.padding import base, dims
from onnx2jax.runtime.tags.padding.base import NoRule, run_padded, sized, sizes_of
from onnx2jax.runtime.tags.padding.dims import Dim, padded_size, varies


def follow(call: Call) -> list[Any]:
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
        own = enumerate(sizes_of(call.args[0]))
        count = dims.product([size for axis, size in own if not axes.keeps(axes.of_input(0, axis))])
        call = replace(call, ctx=replace(call.ctx, real_count=jnp.asarray(dims.true_size(count))))
    outputs = run_padded(call, *args)
    return [y if y is None else _result(y, axes.of_output(i), sizes) for i, y in enumerate(outputs)]


def _result(y: Tensor, labels: Labels, sizes: Mapping[Hashable, Dim]) -> Tensor:
    wanted = _by_label(labels, y, sizes)
    if any(varies(size) and padded_size(size) != room for size, room in zip(wanted, y.shape, strict=True)):
        raise NoRule  # an input with one item on this axis did not broadcast, as indices do not
    return sized(y, wanted)


def _shared_sizes(call: Call, axes: Axes) -> dict[Hashable, Dim]:
    """For each label that some input has padding along, the size that all inputs must agree on."""
    found: dict[Hashable, list[Dim]] = {}
    for index, x in enumerate(call.args):
        for axis, size in enumerate(sizes_of(x) if rank_of(x) else ()):
            found.setdefault(axes.of_input(index, axis), []).append(size)
    if varies(*found.get(None, ())):
        raise NoRule
    return {label: dims.broadcast_size(sizes) for label, sizes in found.items() if varies(*sizes)}


def _by_label(labels: Labels, x: Tensor, sizes: Mapping[Hashable, Dim]) -> list[Dim]:
    known = itertools.chain(labels, itertools.repeat(None))
    return [sizes.get(label, own) for label, own in zip(known, x.shape, strict=False)]


def _operand(call: Call, axes: Axes, sizes: Mapping[Hashable, Dim], index: int, is_crossed: bool) -> Value:
    x, op, name = call.args[index], call.op, call.op.parameter(index).name
    labels = [axes.of_input(index, axis) for axis in range(rank_of(x))]
    if isinstance(x, PaddedTensor):
        # An axis that is summed over does not broadcast.
        pairs = zip(labels, sizes_of(x), strict=True)
        exact = [
            sizes[label] if varies(own) and label not in axes.outputs[0] else own for label, own in pairs
        ]
        x = base.matched(call, x, exact)
        x = base.stretched(call, x, _by_label(labels, x, sizes))
    if op.elementwise and (name in op.singular or is_custom(op)) and not (x is None or is_static(x)):
        # Broadcast first: the gradient of a smaller operand sums over the padding too.
        result = dims.broadcast_dims(*(sizes_of(y) for y in call.args if y is not None))
        x = sized(jnp.broadcast_to(untagged(base.with_padding(x)), list(map(padded_size, result))), result)
    if not isinstance(x, PaddedTensor):
        return x
    if is_crossed and op.neutral is not None:
        return x.filled(op.neutral(x.dtype))
    if (safe := op.safe_item(name, x.dtype)) is not None:
        return x.filled(safe)
    return x.filled(1) if is_float(x.dtype) and name not in op.moves else x.array
