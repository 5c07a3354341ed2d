"""Scan."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Ints, Subgraph, Value, flow, normalise, op
from onnx2jax.core.labels import RUNS_A_GRAPH
from onnx2jax.core.values import Static, describe, is_static
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.control import common
from onnx2jax.ops.control.common import Declared, InvalidControlFlow, carriable, layout_of
from onnx2jax.ops.control.nest import in_nest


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
) -> list[Value]:
    count = len(inputs) - num_scan_inputs
    if num_scan_inputs < 1 or count < 0:
        raise InvalidControlFlow(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs")
    common.require_fitting_body(ctx, body, len(inputs), count)
    layout = _with_layout(inputs[count:], scan_input_axes, scan_input_directions)
    frames = [jnp.moveaxis(x, normalise(axis, x.ndim), 0)[:: -1 if back else 1] for x, axis, back in layout]
    if any(x.shape[0] != frames[0].shape[0] for x in frames):
        raise InvalidInput("the scanned inputs differ in length")
    state: list[Value] = list(inputs[:count])
    if frames[0].shape[0] == 0:
        blanks = [jnp.zeros(x.shape[1:], x.dtype) for x in frames]
        rows = common.no_rows(ctx, lambda: body(*state, *blanks, step=0)[count:], declared[count:])
    elif ctx.on_host:
        state, rows = _one_by_one(ctx, body, state, frames)
    else:
        state, rows = _traced(body, state, frames)
    layout = _with_layout(rows, scan_output_axes, scan_output_directions)
    return [*state, *(_placed(y[:: -1 if back else 1], axis) for y, axis, back in layout)]


def _placed(rows: Array, axis: int) -> Array:
    return (np if is_static(rows) else jnp).moveaxis(rows, 0, normalise(axis, rows.ndim))


def _with_layout(tensors: Sequence[Array], axes: Ints, directions: Ints) -> Iterator[tuple[Array, int, int]]:
    """Each tensor with the axis that is scanned, and whether that goes backward."""
    axes, directions = (given or [0] * len(tensors) for given in (axes, directions))
    if not len(axes) == len(directions) == len(tensors):
        raise InvalidControlFlow(f"the lists of axes and directions must have {len(tensors)} items")
    return zip(tensors, axes, directions, strict=True)


def _traced(body: Subgraph, state: list[Value], frames: Sequence[Array]) -> tuple[list[Value], list[Array]]:
    def step(old: list[Value], inputs: tuple[Array, list[Array]]) -> tuple[list[Value], list[Value]]:
        index, frame = inputs
        results = body(*old, *frame, step=index)
        if layout_of(new := common.carriable_state(results[: len(old)])) != layout_of(old):
            before, after = (", ".join(map(describe, values)) for values in (old, new))
            raise InvalidControlFlow(
                f"its body changes the shape or type of the state, from ({before}) to ({after})"
            )
        return new, carriable(results[len(old) :])

    return flow.scan(step, carriable(state), (jnp.arange(frames[0].shape[0]), frames))


def _one_by_one(
    ctx: Context, body: Subgraph, state: list[Value], frames: Sequence[Array]
) -> tuple[list[Value], list[Array]]:
    rows = []
    for index in range(frames[0].shape[0]):
        results = body(*state, *(x[index] for x in frames), step=index)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state, [common.stacked(ctx, column, index) for index, column in enumerate(zip(*rows, strict=True))]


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
    forward = partial(scan, ctx, body=body, declared=declared, num_scan_inputs=num_scan_inputs)
    one: Callable[..., list[Any]] = partial(forward, scan_input_directions=directions)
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
