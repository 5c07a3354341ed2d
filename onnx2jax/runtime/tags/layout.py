"""Carries a deferred transposition through operators, so that a network stays channels-last."""

from collections.abc import Callable, Sequence

import numpy as np

from onnx2jax.core import Array, Call, Value, normalise_all
from onnx2jax.core.labels import Along, axes_of
from onnx2jax.core.registry import keyed_by_function
from onnx2jax.core.tagged import Permutable, Permuted, Tagged, permuted, untagged
from onnx2jax.core.values import is_static
from onnx2jax.ops.tensor import shape, slicing
from onnx2jax.ops.vision.resize import resize

_RULES: dict[Callable[..., object], Callable[[Call, Permuted], list[Value] | None]] = {}
_rule = keyed_by_function(_RULES)


def apply(call: Call) -> list[Value] | None:
    if any(isinstance(x, Tagged) and not isinstance(x, Permuted) for x in call.args):
        return None
    if call.op.function in _RULES:
        lead = next(x for x in call.args if isinstance(x, Permuted))
        return _RULES[call.op.function](call, lead) if lead is call.args[0] or call.op.variadic else None
    return _by_traits(call) if call.op.elementwise or isinstance(call.op.axes, Along) else None


def _by_traits(call: Call) -> list[Value] | None:
    """Runs the operator on its inputs as they lie in memory, with the axes that it names renumbered."""
    if (axes := axes_of(call)) is None:
        return None
    rank, along = max(map(len, axes.inputs)), call.op.axes
    lead = next((x for x in call.args if isinstance(x, Permuted) and x.ndim == rank), None)
    if lead is None:
        return None
    args = [_stored_like(x, lead) if own else x for x, own in zip(call.args, axes.inputs, strict=True)]
    if not isinstance(along, Along):
        return _like(lead, call(*args))
    stored = _stored_axes(lead, sorted(along.chosen(call)))
    is_single = isinstance(call.get(along.parameter), int)
    outputs = call(*args, **{along.parameter: stored[0] if is_single else stored})
    left = [axis for axis in lead.axes if axis not in stored or len(axes.outputs[0]) == rank]
    return [y if y is None else permuted(y, [sorted(left).index(axis) for axis in left]) for y in outputs]


def _stored_like(x: Permutable | None, lead: Permuted) -> Permutable | None:
    """`x`, broadcast to the rank of `lead` and arranged as `lead` is in memory."""
    if x is None or not x.ndim:
        return x
    if x.ndim < lead.ndim:
        x = untagged(x)
        x = x.reshape((1,) * (lead.ndim - x.ndim) + x.shape)
    return untagged(permuted(x, np.argsort(lead.axes).tolist()))


def _stored_axes(x: Permuted, axes: Sequence[int]) -> list[int]:
    return [x.axes[axis] for axis in normalise_all(axes, x.ndim)]


def _like(x: Permuted, outputs: list[Array | None]) -> list[Value]:
    return [y if y is None or (is_static(y) and not y.ndim) else permuted(y, x.axes) for y in outputs]


@_rule(shape.identity)
def _identity(call: Call, x: Permuted) -> list[Value]:
    return [x]


@_rule(shape.transpose)
def _transpose(call: Call, x: Permuted) -> list[Value] | None:
    axes = normalise_all(call.get("perm") or range(x.ndim)[::-1], x.ndim)
    return [permuted(x, axes)] if len(axes) == x.ndim else None


@_rule(shape.reshape, shape.squeeze, shape.unsqueeze)
def _regroup(call: Call, x: Permuted) -> list[Value]:
    """Axes of one item may come and go without moving any."""
    (y,) = call(x.plain())
    if y.shape == x.shape:
        return [x]
    old, new = ([axis for axis, size in enumerate(z.shape) if size != 1] for z in (x, y))
    if [x.shape[axis] for axis in old] != [y.shape[axis] for axis in new]:
        return [y]
    places = {axis: x.axes[source] for axis, source in zip(new, old, strict=True)}
    order = sorted(range(y.ndim), key=lambda axis: places.get(axis, -1))
    return [permuted(x.array.reshape([y.shape[axis] for axis in order]), np.argsort(order).tolist())]


@_rule(shape.concat)
def _concat(call: Call, x: Permuted) -> list[Value] | None:
    if any(other.ndim != x.ndim for other in call.args):
        return None
    (axis,) = _stored_axes(x, [call.get("axis")])
    return _like(x, call(*(_stored_like(other, x) for other in call.args), axis=axis))


@_rule(slicing.slice_)
def _slice(call: Call, x: Permuted) -> list[Value] | None:
    if not all(isinstance(at, list) or is_static(at) for at in map(call.get, ("starts", "ends"))):
        return None
    return _like(x, call(x.array, axes=_stored_axes(x, slicing.sliced_axes(call))))


@_rule(slicing.pad, resize)
def _on_all_axes_by_default(call: Call, x: Permuted) -> list[Value]:
    return _like(x, call(x.array, axes=_stored_axes(x, call.get("axes") or range(x.ndim))))
