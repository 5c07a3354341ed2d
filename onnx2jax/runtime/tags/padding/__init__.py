"""Carries the true size of a padded axis, so that padding never changes an answer.

A rule fills the padding with what its operator cannot see, runs the operator on the whole array, and
works out the true sizes of the result. Filling is a selection, so no NaN comes back through it in a
gradient. With no rule, the operator needs its input trimmed: the stage ends, or `NotStatic` is raised.
"""

import contextlib

import jax

from onnx2jax.core import Call, Value
from onnx2jax.core.tagged import PaddedTensor, Uncut
from onnx2jax.ops.tensor.slicing import slice_
from onnx2jax.runtime.tags.padding import generic, indexing, layers, measures, shapes  # noqa: F401
from onnx2jax.runtime.tags.padding.base import RULES, NoRule


def apply(call: Call) -> list[Value] | None:
    if any(isinstance(x, Uncut) for x in call.args):
        return None
    function = call.op.function
    if any(isinstance(x, PaddedTensor) for x in call.args):
        rules = [RULES.get(function), generic.follow]
    else:
        rules = [measures.follow, RULES.get(function) if call.op.sized_by or function is slice_ else None]
    for rule in filter(None, rules):
        with contextlib.suppress(NoRule, jax.errors.InconclusiveDimensionOperation):
            return rule(call)
    return None
