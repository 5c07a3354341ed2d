"""What the control-flow operators share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Subgraph, Value
from onnx2jax.core.hosting import joined
from onnx2jax.core.padded import PaddedTensor, padded_in, sized, with_padding
from onnx2jax.core.sizes import Dim, assumed, equal, is_hosted, limits_of, variables_of
from onnx2jax.core.tagged import Tagged, Tensor, Wide, untagged
from onnx2jax.core.values import (
    NeedsHost,
    NeedsValue,
    concrete,
    describe,
    is_empty,
    is_static,
    traced,
    warn_narrowed,
)
from onnx2jax.errors import Error, InvalidModel, NotStatic

Declared: TypeAlias = Sequence[tuple[np.dtype | None, Sequence[int | str | None] | None]]
"""The type and sizes that a body declares for each of its outputs, as far as it does."""

T = TypeVar("T")

Shapes: TypeAlias = list[tuple[Dim, ...] | None]
"""For each tensor among some values, its true sizes if it is padded."""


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


def first_verdict(ctx: Context) -> Array | None:
    """Whether all checks have passed, for a bucketed program to carry through a loop or out of a branch.

    It must test there what an exact program would test while it is traced. Other programs carry None.
    """
    return jnp.asarray(True) if ctx.checks and ctx.is_bucketed and ctx.checks.are_at_hand else None


def with_verdict(ctx: Context, verdict: Array | None, run: Callable[[], T]) -> tuple[T, Array | None]:
    if verdict is None or ctx.checks is None:
        return run(), None
    with ctx.checks.apart() as flags:
        return run(), functools.reduce(jnp.logical_and, flags, verdict)


def require_verdict(ctx: Context, verdict: Any) -> None:
    if verdict is not None:
        ctx.require(verdict, "a check inside it failed")


def next_state(
    ctx: Context, results: Sequence[Value], old: Sequence[Value], shapes: Shapes, newest: int
) -> list[Value]:
    """`carriable`, for a loop's state, which must keep its layout and its true sizes."""
    if any(isinstance(x, Wide) and x.is_sum for x in map(with_padding, results)):
        warn_narrowed("an int64 sum over the trips of a loop")
    arrays, new_shapes = without_sizes(results)
    if len(new_shapes) == len(shapes) and not any(_is_sized_in_body(x, newest) for x in results):
        pairs = zip(shapes, new_shapes, strict=True)
        # Sizes that come from another state may well differ, as where two states swap.
        new_shapes = [a if b not in shapes and _stays(ctx, a, b) else b for a, b in pairs]
    if layout_of(new := carriable(arrays)) != layout_of(old) or new_shapes != shapes:
        before, after = (", ".join(map(describe, values)) for values in (with_sizes(old, shapes), results))
        raise Irregular(f"from ({before}) to ({after})")
    return new


def _stays(ctx: Context, old: Sequence[Dim] | None, new: Sequence[Dim] | None) -> bool:
    """Whether a state keeps its true sizes. Two inputs' sizes may be equal without that being provable."""
    if old is None or new is None or list(map(limits_of, old)) != list(map(limits_of, new)):
        return False
    if is_hosted(*old, *new):
        return all(map(assumed, map(equal, old, new)))
    for before, after in zip(old, new, strict=True):
        ctx.require(equal(before, after), "the true sizes of its state change from trip to trip")
    return True


def without_sizes(values: Sequence[Value]) -> tuple[list[Value], Shapes]:
    """Padded tensors as whole arrays, so that their sizes stay what they are outside a traced loop."""
    leaves, tree = jax.tree.flatten(values, _is_padded)
    shapes = [x.shape if _is_padded(x) else None for x in leaves]
    return list(jax.tree.unflatten(tree, [untagged(x.array) if _is_padded(x) else x for x in leaves])), shapes


def with_sizes(arrays: Sequence[Value], shapes: Shapes) -> list[Value]:
    leaves, tree = jax.tree.flatten(arrays)
    pairs = zip(leaves, shapes, strict=True)
    return list(
        jax.tree.unflatten(tree, [x if shape is None else PaddedTensor(x, shape) for x, shape in pairs])
    )


def stacked_with_sizes(buffers: Sequence[Array | None], count: Dim, shapes: Shapes) -> list[Value]:
    """Scan outputs of `count` rows, from the shapes that `without_sizes` gave for one."""
    own = iter(shapes)
    return [None if y is None else sized(y, [count, *(next(own) or y.shape[1:])]) for y in buffers]


def rows_without_sizes(rows: Sequence[Value], newest: int) -> tuple[list[Any], Shapes]:
    for row in rows:
        if _is_sized_in_body(row, newest):
            raise NeedsValue(row, "the size of a scan output depends on values")
    arrays, shapes = without_sizes(rows)
    return carriable(arrays), shapes


def _is_sized_in_body(value: Value, newest: int) -> bool:
    """A size that is made after the serial number `newest` may differ from trip to trip."""
    sizes = [size for x in padded_in(value) for size in x.shape]
    return any(variable.serial > newest for variable in variables_of(sizes))


def _is_padded(value: object) -> TypeGuard[PaddedTensor]:
    return isinstance(value, PaddedTensor)


def by_itself(value: Tensor) -> Tensor:
    """A result of an iteration that ran by itself. It is still padded if its sizes are traced."""
    if not isinstance(value, PaddedTensor):
        return untagged(value)
    return value.trim() if value.is_concrete else value


def layout_of(values: Sequence[Value]) -> object:
    """What must be equal of the results of two branches, or of two trips."""
    leaves, tree = jax.tree.flatten(values)
    return tree, [(x.shape, x.dtype) for x in leaves]


def stacked(ctx: Context, rows: Sequence[Any], index: int) -> Any:
    """One scan output, from iterations that ran one by one."""
    rows = [by_itself(row) for row in rows]
    if all(_is_padded(row) and row.shape == rows[0].shape for row in rows):
        return sized(jnp.stack([untagged(row.array) for row in rows]), [len(rows), *rows[0].shape])
    rows = list(map(untagged, rows))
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
        None if y is None else _as_declared(_without_rows(untagged(stacked(ctx, [y], index))), shape)
        for index, (y, (_, shape)) in enumerate(zip(rows, declared, strict=True))
    ]


def _without_rows(one_row: Array) -> Array:
    """An empty row has been read from past the end of an input, and says nothing but its rank."""
    return np.zeros((0,) * one_row.ndim, one_row.dtype) if is_empty(one_row) else one_row[:0]


def _as_declared(empty: Array, shape: Sequence[int | str | None] | None) -> Array:
    if shape is None or 1 + len(shape) != empty.ndim:
        return empty
    pairs = zip(shape, empty.shape[1:], strict=True)
    return empty.reshape(0, *(size if isinstance(size, int) else found for size, found in pairs))
