"""Carries the true size of a padded axis, so that padding never changes an answer.

A rule fills the padding with what its operator cannot see, runs the operator on the whole array, and
works out the true sizes of the result. Filling is a selection, so no NaN comes back through it in a
gradient. With no rule, the operator needs its input trimmed: a bucket gives way to an exact program, and
any other padding ends the stage.
"""

import contextlib
from dataclasses import replace
from typing import Any

import jax

from onnx2jax.core import Call, Value
from onnx2jax.core.padded import CannotPad, Measured, PaddedTensor, Uncut, padded_in, sizes_in
from onnx2jax.core.sizes import Size, Undecided, is_hosted, variables_of
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import InconclusiveDimensionOperation, NeedsValue
from onnx2jax.runtime.tags import unpadded
from onnx2jax.runtime.tags.padding import (  # noqa: F401
    attention,
    caches,
    draws,
    generic,
    indexing,
    layers,
    measures,
    quantised,
    resampling,
    sequences,
    shapes,
    slices,
    windows,
)
from onnx2jax.runtime.tags.padding.base import RULES, NoRule, is_needed_now


def apply(call: Call) -> list[Value]:
    for uncut in (x for x in call.args if isinstance(x, Uncut)):
        uncut.plain()
    is_padded = any(any(padded_in(x)) for x in call.args)
    own = RULES.get(call.op.function)
    rules = [own, generic.follow] if is_padded else [measures.follow, own]
    culprits: list[Size] = []
    for rule in filter(None, rules):
        try:
            return caches.with_origins(call, rule(call))
        except NoRule as refusal:
            culprits = list(refusal.args)
        except (Undecided, InconclusiveDimensionOperation):
            pass
    return _with_no_rule(call, culprits)


def _with_no_rule(call: Call, culprits: list[Size]) -> list[Value]:
    """Sizes that are only data go in as plain tensors. So does whatever the operator takes as it is."""
    refused = [x for index, x in enumerate(call.args) if sizes_in(x) and not _is_welcome(call, index)]
    for x in refused:
        if not (is_hosted(*sizes_in(x)) or isinstance(x, Measured)):
            raise NeedsValue(x, "it cannot take an input whose size depends on values")
    refused = [x for x in refused if is_hosted(*sizes_in(x))]
    if not refused:
        with contextlib.suppress(Undecided):
            return _on_plain_sizes(call)
        refused = list(call.args)
    for x in call.args:
        if not is_hosted(*sizes_in(x)):
            raise NeedsValue(x, "it cannot take an input whose size depends on values")
    if not any(map(callable, call.attributes.values())):
        _raise_what_an_exact_program_would(call)
    raise CannotPad(variables_of(culprits or [size for x in refused for size in sizes_in(x)]))


def _is_welcome(call: Call, index: int) -> bool:
    x, parameter = call.args[index], call.op.parameter(index)
    if isinstance(x, Measured):
        return Measured in parameter.accepts or not is_needed_now(call, index)
    return PaddedTensor in parameter.accepts


def _on_plain_sizes(call: Call) -> list[Value]:
    kept = (
        not isinstance(x, Measured) or Measured in call.op.parameter(i).accepts
        for i, x in enumerate(call.args)
    )
    args = [x if is_kept else x.plain() for x, is_kept in zip(call.args, kept, strict=True)]
    with call.standing_in(args):
        inner = replace(call, args=args)
        return inner() if any(map(sizes_in, args)) else unpadded.apply(inner)


def _raise_what_an_exact_program_would(call: Call) -> None:
    """If the node ends its stage at any size, the host trims its inputs, and padding is no obstacle."""

    def run() -> None:
        args = list(map(_as_in_example, call.args))
        with call.standing_in(args):
            replace(call, args=args, ctx=replace(call.ctx, checks=None))()

    jax.eval_shape(run)


def _as_in_example(x: Any) -> Value:
    if isinstance(x, tuple):
        return tuple(map(_as_in_example, x))
    if not (sizes := sizes_in(x)):
        return x
    assumptions = sizes[0].variables[0].assumptions
    assert assumptions is not None
    return (x if isinstance(x, Measured) else PaddedTensor(untagged(x.array), x.shape)).at(
        assumptions.example
    )
