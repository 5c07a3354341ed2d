"""Carries the true size of a padded axis, so that padding never changes an answer.

A rule fills the padding with what its operator cannot see, runs the operator on the whole array, and
works out the true sizes of the result. Filling is a selection, so no NaN comes back through it in a
gradient. With no rule, the operator needs its input trimmed: the stage ends, or `NotStatic` is raised.
"""

from typing import Any

import jax

from onnx2jax.core.call import Call
from onnx2jax.core.tagged import Measured, Padded, Uncut
from onnx2jax.runtime.tags.padding import (
    indexing,  # noqa: F401
    layers,  # noqa: F401
    measures,
    shapes,  # noqa: F401
)
from onnx2jax.runtime.tags.padding.base import RULES, NoRule, elementwise


def apply(call: Call) -> list[Any] | None:
    if any(isinstance(x, Uncut) for x in call.args):
        return None
    name = call.op.name if call.op.domain in ("", "onnx2jax") else ""
    try:
        if any(isinstance(x, Padded) for x in call.args):
            rule = RULES.get(name, elementwise if call.op.elementwise else None)
        elif name in measures.RULES and _has_no_measured_shape(call):
            rule = measures.RULES[name]
        else:
            rule = RULES.get(name) if name in _SIZED_BY_AN_INPUT else None
        return rule(call) if rule else None
    except (NoRule, jax.errors.InconclusiveDimensionOperation):
        return None


_SIZED_BY_AN_INPUT = ("Reshape", "Expand", "ConstantOfShape", "Range", "Slice", "TopK")


def _has_no_measured_shape(call: Call) -> bool:
    return call.op.name not in _SIZED_BY_AN_INPUT or not any(isinstance(x, Measured) for x in call.args[1:])
