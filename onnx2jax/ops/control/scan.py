"""Scan."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import flow
from onnx2jax.core.axes import normalise
from onnx2jax.core.context import Context, Subgraph
from onnx2jax.core.labels import RUNS_A_GRAPH
from onnx2jax.core.registry import op
from onnx2jax.core.values import Array, Static, describe, is_static
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.control.common import (
    Declared,
    InvalidControlFlow,
    carriable,
    carried,
    layout_of,
    no_rows,
    stacked,
)
from onnx2jax.ops.control.nest import in_nest

Ints = Sequence[int] | None


@op("Scan", since=9, axes=RUNS_A_GRAPH)
def scan(
    ctx: Context,
    *inputs: Array,
    body: Subgraph,
    declared: Declared,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> list[Any]:
    count = len(inputs) - num_scan_inputs
    if num_scan_inputs < 1 or count < 0:
        raise InvalidControlFlow(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs")
    if body.input_count != len(inputs) or not count <= body.output_count == len(ctx.outputs):
        raise InvalidControlFlow(
            f"its body has {body.input_count} inputs and {body.output_count} outputs, "
            f"but needs {len(inputs)} and {max(len(ctx.outputs), count)}"
        )
    layout = zip(
        inputs[count:], *_geometry(scan_input_axes, scan_input_directions, num_scan_inputs), strict=True
    )
    frames = [jnp.moveaxis(x, normalise(axis, x.ndim), 0)[:: -1 if back else 1] for x, axis, back in layout]
    if any(x.shape[0] != frames[0].shape[0] for x in frames):
        raise InvalidInput("the scanned inputs differ in length")
    state = list(inputs[:count])
    if frames[0].shape[0] == 0:
        blanks = [jnp.zeros(x.shape[1:], x.dtype) for x in frames]
        rows = no_rows(ctx, lambda: body(*state, *blanks, step=0)[count:], declared[count:])
    elif ctx.on_host:
        state, rows = _one_by_one(ctx, body, state, frames)
    else:
        state, rows = _traced(body, state, frames)
    layout = zip(rows, *_geometry(scan_output_axes, scan_output_directions, len(rows)), strict=True)
    return [
        *state,
        *(_placed(y[:: -1 if back else 1], axis) for y, axis, back in layout),
    ]


def _placed(rows: Array, axis: int) -> Array:
    return (np if is_static(rows) else jnp).moveaxis(rows, 0, normalise(axis, rows.ndim))


def _geometry(axes: Ints, directions: Ints, count: int) -> list[Sequence[int]]:
    given = [values or [0] * count for values in (axes, directions)]
    if any(len(values) != count for values in given):
        raise InvalidControlFlow(f"the lists of axes and directions must have {count} items")
    return given


def _traced(body: Subgraph, state: list[Any], frames: list[Array]) -> tuple[list[Any], list[Array]]:
    def step(old: list[Any], inputs: tuple[Array, list[Array]]) -> tuple[list[Any], list[Array]]:
        index, frame = inputs
        results = body(*old, *frame, step=index)
        if layout_of(new := carried(results[: len(old)])) != layout_of(old):
            before, after = (", ".join(map(describe, values)) for values in (old, new))
            raise InvalidControlFlow(
                f"its body changes the shape or type of the state, from ({before}) to ({after})"
            )
        return new, carriable(results[len(old) :])

    return flow.scan(step, carriable(state), (jnp.arange(frames[0].shape[0]), frames))


def _one_by_one(
    ctx: Context, body: Subgraph, state: list[Any], frames: list[Array]
) -> tuple[list[Any], list[Array]]:
    rows = []
    for index in range(frames[0].shape[0]):
        results = body(*state, *(x[index] for x in frames), step=index)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state, [stacked(ctx, column, index) for index, column in enumerate(zip(*rows, strict=True))]


@op("Scan", axes=RUNS_A_GRAPH)
def batched_scan(
    ctx: Context,
    lengths: Static[list[int]] | None = None,
    *inputs: Array,
    body: Subgraph,
    declared: Declared,
    num_scan_inputs: int,
    directions: Ints = None,
) -> list[Array]:
    """Opset 8: every tensor has a batch axis first, and each sequence may have a length of its own."""
    count, longest = len(inputs) - num_scan_inputs, inputs[-1].shape[1]

    def one(*item: Array) -> list[Any]:
        return scan(
            ctx,
            *item,
            body=body,
            declared=declared,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )

    if lengths is None and not ctx.on_host:
        return jax.vmap(one)(*inputs)
    items = []
    with in_nest(ctx) as history:
        for index, length in enumerate(lengths or [longest] * inputs[0].shape[0]):
            history.count_trace()
            results = one(*(x[index] for x in inputs[:count]), *(x[index, :length] for x in inputs[count:]))
            filled = (jnp.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[count:])
            items.append([*results[:count], *filled])
    return [jnp.stack(column) for column in zip(*items, strict=True)]
