"""What the control-flow operators share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Subgraph, Value
from onnx2jax.core.hosting import joined
from onnx2jax.core.tagged import PaddedTensor, Tagged, Tensor, Wide, untagged
from onnx2jax.core.values import NeedsHost, concrete, describe, is_static, traced, warn_narrowed
from onnx2jax.errors import Error, InvalidModel, NotStatic

Declared: TypeAlias = Sequence[tuple[np.dtype | None, Sequence[int | str | None] | None]]
"""The type and sizes that a body declares for each of its outputs, as far as it does."""


class Irregular(Exception):
    """The values that a body hands back differ in shape or type from those that it took."""


class InvalidControlFlow(InvalidModel):
    """A fault of the graph itself, where other errors may only mean that a dead branch does not fit."""


def require_fitting_body(ctx: Context, body: Subgraph, inputs: int, states: int, extra: int = 0) -> None:
    outputs = extra + max(len(ctx.outputs), states)
    if (body.input_count, body.output_count) != (inputs, outputs) or len(ctx.outputs) < states:
        raise InvalidControlFlow(
            f"its body has {body.input_count} inputs and {body.output_count} outputs, "
            f"but needs {inputs} and {outputs}"
        )


def single_boolean(condition: Value) -> Array:
    if isinstance(condition, Tagged):
        condition = condition.plain()
    if isinstance(condition, tuple | dict | None) or condition.dtype != np.bool_ or condition.size != 1:
        raise InvalidControlFlow(f"the condition must be a single boolean, not {describe(condition)}")
    return condition.reshape(())


def decided(condition: Value) -> bool:
    """A condition on the host, between two runs of a body."""
    value = concrete(single_boolean(condition))
    if value is None:
        raise NotStatic(
            "its shapes change from one iteration to the next, or depend on values, so the host must see "
            "its condition. Call the model outside jit and vmap; bounds= helps if only the trips vary."
        )
    return bool(value)


def carriable(values: Sequence[Value]) -> list[Any]:
    """A subgraph's results in the form that `lax.cond` and `lax.scan` can hand on."""
    arrays = [traced(untagged(x)) for x in values]
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, x.dtype), arrays)  # none is weakly typed


def carriable_state(values: Sequence[Value]) -> list[Value]:
    """`carriable`, for a loop's state, where a sum keeps growing."""
    if any(isinstance(x, Wide) and x.is_sum for x in values):
        warn_narrowed("an int64 sum over the trips of a loop")
    return carriable(values)


def trimmed(value: Tensor) -> Array:
    """An ordinary tensor from an iteration that ran by itself."""
    return value.trim() if isinstance(value, PaddedTensor) and value.is_concrete else untagged(value)


def layout_of(values: Sequence[Value]) -> object:
    """What must be equal of the results of two branches, or of two trips."""
    leaves, tree = jax.tree.flatten(values)
    return tree, [(x.shape, x.dtype) for x in leaves]


def stacked(ctx: Context, rows: Sequence[Any], index: int) -> Array:
    """One scan output, from iterations that ran one by one."""
    rows = [trimmed(row) for row in rows]
    if not all(map(is_static, rows)):
        rows = list(traced(tuple(rows)))
    if not any(isinstance(row, jax.core.Tracer | tuple) or row is None for row in rows):
        rows = list(map(np.asarray, rows))  # XLA would compile a program with one argument for each
    for row in rows:
        if not hasattr(row, "shape"):
            raise InvalidControlFlow(f"scan output {index} must be a tensor, not {describe(row)}")
        if describe(row) != describe(rows[0]):
            raise InvalidControlFlow(
                f"scan output {index} differs in shape or type between iterations: "
                f"{describe(rows[0])}, then {describe(row)}"
            )
    return joined(ctx, np.stack, rows) if is_static(rows[0]) else jnp.stack(rows)


def no_rows(ctx: Context, first_trip: Callable[[], Sequence[Value]], declared: Declared) -> list[Any]:
    """The scan outputs of zero trips. `first_trip` gives the rows of a trip that never runs.

    As in ONNX Runtime, a declared size counts. Any other is that of the trip, or 0 if there is none.
    """
    try:
        rows = first_trip()
    except InvalidControlFlow:
        raise
    except (Error, NeedsHost) as obstacle:  # the body need not fit inputs that it never sees
        is_declared = all(s is not None and all(isinstance(size, int) for size in s) for _, s in declared)
        if isinstance(obstacle, NeedsHost) and not is_declared:
            raise
        return [_as_declared(np.zeros((0,) * (1 + len(s or ())), t or np.float32), s) for t, s in declared]
    return [
        None if y is None else _as_declared(stacked(ctx, [y], index)[:0], shape)
        for index, (y, (_, shape)) in enumerate(zip(rows, declared, strict=True))
    ]


def _as_declared(empty: Array, shape: Sequence[int | str | None] | None) -> Array:
    if shape is None or 1 + len(shape) != empty.ndim:
        return empty
    pairs = zip(shape, empty.shape[1:], strict=True)
    return empty.reshape(0, *(size if isinstance(size, int) else found for size, found in pairs))
