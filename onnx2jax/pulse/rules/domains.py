"""Keeps frames outside the sequence, and positions outside a table, from doing harm."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import is_float
from onnx2jax.pulse.dispatch import guard, rule, setting
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Signal, Span, is_positional

_LONGEST_PROBE = 2**20


@guard("Log", "Log1p", "Sqrt", "Reciprocal", "Pow", "Exp", "Expm1", "Sinh", "Cosh", "Div", "Mod")
@guard("Acos", "Acosh", "Asin", "Atanh", "ReduceLogSum", "ReduceLogSumExp")
def within_domain(step: Step, call: Call) -> Call:
    """One NaN in a frame that nobody reads would still reach the gradients of the weights."""
    first = call.op.name in ("Div", "Mod")

    def safe(x: Any) -> Any:
        if not isinstance(x, Signal):
            return x
        return step.masked(x, 1.5 if call.op.name == "Acosh" else 0.5 if is_float(x.dtype) else 1)

    return replace(call, args=[*call.args[:first], *map(safe, call.args[first:])])


@guard("Gather", "GatherElements", "GatherND", "RotaryEmbedding")
def within_table(step: Step, call: Call) -> Call:
    rotary = call.op.name == "RotaryEmbedding"
    place = 3 if rotary and not call.op.domain else 1
    indices, table = (*call.args, None)[place], call.args[2 if rotary else 0]
    if isinstance(indices, Signal):
        return replace(call, args=[*call.args[:place], step.masked(indices), *call.args[place + 1 :]])
    if is_positional(indices) and len(indices.lengths) == 1 and call.op.name != "GatherND":
        size = table.shape[0 if rotary else setting(call, "axis")]
        ((axis, length),) = indices.lengths.items()
        count = step.timeline.most_frames(length) or min(8 * size + 64, _LONGEST_PROBE)
        spans = {axis: Span.over(length, np.arange(min(count, _LONGEST_PROBE)))}
        if (
            first := step.recall(lambda: _first_outside(step.content(indices, spans), axis, size))
        ) is not None:
            step.timeline.limit(length, first, f"the table of {call.ctx.label} has {size} rows")
    return call


@rule("After")
def no_wait(step: Step, call: Call) -> Any:
    """It only orders work, to keep the peak memory of a long input low."""
    return call.args[0]


def _first_outside(indices: np.ndarray | None, axis: int, size: int) -> int | None:
    if indices is None:
        return None
    outside = np.nonzero((indices >= size) | (indices < -size))[axis]
    return int(outside.min()) if outside.size else None
