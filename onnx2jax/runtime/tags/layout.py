"""Carries a deferred transposition through operators, so that a network stays channels-last."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx2jax.core.axes import normalise, normalise_all
from onnx2jax.core.call import Call
from onnx2jax.core.tagged import Permuted, Tagged, permuted, untagged
from onnx2jax.core.values import is_static

Rule = Callable[[Call, Permuted], list[Any] | None]
_RULES: dict[str, Rule] = {}


def apply(call: Call) -> list[Any] | None:
    if any(isinstance(x, Tagged) and not isinstance(x, Permuted) for x in call.args):
        return None
    if call.op.elementwise:
        return _elementwise(call)
    lead = call.args[0] if call.op.name != "Concat" else next(x for x in call.args if isinstance(x, Permuted))
    rule = None if call.op.domain else _RULES.get(call.op.name)
    return rule(call, lead) if rule and isinstance(lead, Permuted) else None


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def decorate(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return decorate


def _stored_like(x: Any, lead: Permuted) -> Any:
    """`x`, broadcast to the rank of `lead` and arranged as `lead` is in memory."""
    if x is None or not x.ndim:
        return x
    if x.ndim < lead.ndim:
        x = untagged(x)
        x = x.reshape((1,) * (lead.ndim - x.ndim) + x.shape)
    return untagged(permuted(x, np.argsort(lead.axes).tolist()))


def _stored_axes(x: Permuted, axes: Sequence[int]) -> list[int]:
    return [x.axes[axis] for axis in normalise_all(axes, x.ndim)]


def _like(x: Permuted, outputs: list[Any]) -> list[Any]:
    return [y if y is None or (is_static(y) and not y.ndim) else permuted(y, x.axes) for y in outputs]


def _elementwise(call: Call) -> list[Any] | None:
    rank = max(x.ndim for x in call.args if x is not None)
    lead = next((x for x in call.args if isinstance(x, Permuted) and x.ndim == rank), None)
    if lead is None or call.op.name == "CastLike":
        return None
    return _like(lead, call(*(_stored_like(x, lead) for x in call.args)))


@_rule("Identity")
def _identity(call: Call, x: Permuted) -> list[Any]:
    return [x]


@_rule("Transpose")
def _transpose(call: Call, x: Permuted) -> list[Any] | None:
    axes = normalise_all(call.get("perm", range(x.ndim)[::-1]), x.ndim)
    return [permuted(x, axes)] if len(axes) == x.ndim else None


@_rule("Concat")
def _concat(call: Call, x: Permuted) -> list[Any] | None:
    if any(other.ndim != x.ndim for other in call.args):
        return None
    (axis,) = _stored_axes(x, [call.get("axis")])
    return _like(x, call(*(_stored_like(other, x) for other in call.args), axis=axis))


@_rule("Split")
def _split(call: Call, x: Permuted) -> list[Any]:
    return _like(x, call(x.array, axis=x.axes[normalise(call.get("axis", 0), x.ndim)]))


@_rule("Slice")
def _slice(call: Call, x: Permuted) -> list[Any] | None:
    starts = call.get("starts")
    if not (isinstance(starts, list) or is_static(starts)):
        return None
    return _like(x, call(x.array, axes=_stored_axes(x, call.get("axes") or range(np.size(starts)))))


@_rule("Pad")
def _pad(call: Call, x: Permuted) -> list[Any]:
    return _like(x, call(x.array, axes=_stored_axes(x, call.get("axes") or range(x.ndim))))


@_rule("Resize", "Upsample")
def _resize(call: Call, x: Permuted) -> list[Any] | None:
    if "axes" not in call.op.attributes:
        return None
    return _like(x, call(x.array, axes=_stored_axes(x, call.get("axes") or range(x.ndim))))


@_rule("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")
def _reduce(call: Call, x: Permuted) -> list[Any] | None:
    if not call.get("axes"):
        return None
    stored = _stored_axes(x, call.get("axes"))
    outputs = call(x.array, axes=stored)
    if call.get("keepdims", 1):
        return _like(x, outputs)
    kept = [axis for axis in x.axes if axis not in stored]
    return [permuted(outputs[0], [sorted(kept).index(axis) for axis in kept])]
