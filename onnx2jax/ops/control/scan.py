"""Scan."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Ints, Subgraph, Value, flow, normalise, op
from onnx2jax.core.dtypes import int64
from onnx2jax.core.labels import RUNS_A_GRAPH
from onnx2jax.core.padded import PaddedTensor, sized, sizes_in, taken, with_padding
from onnx2jax.core.sizes import Size, equal, next_serial, same, varies
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import NeedsHost, Static
from onnx2jax.ops.control import common
from onnx2jax.ops.control.common import Declared, InvalidControlFlow, Irregular, carriable
from onnx2jax.ops.control.nest import in_nest
from onnx2jax.ops.control.while_loop import TracedBody, while_loop

_StateAndRows = tuple[list[Value], list[Any]]


@op("Scan", since=9, axes=RUNS_A_GRAPH)
def scan(
    ctx: Context,
    *inputs: Array | PaddedTensor,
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
    frames = [_reversed(_moved(x, normalise(axis, x.ndim), 0), back) for x, axis, back in layout]
    length = next((x.shape[0] for x in frames if not varies(x.shape[0])), frames[0].shape[0])
    for x in frames:
        ctx.require(equal(x.shape[0], length), "the scanned inputs differ in length")
    frames = [sized(with_padding(x), [length, *x.shape[1:]]) for x in frames]
    state: list[Value] = list(inputs[:count])
    if same(length, 0):
        blanks = [sized(jnp.zeros(with_padding(x).shape[1:], x.dtype), x.shape[1:]) for x in frames]
        rows = common.no_rows(ctx, lambda: body(*state, *blanks, step=0)[count:], declared[count:])
    elif ctx.on_host:
        state, rows = _one_by_one(ctx, body, state, frames)
    else:
        state, rows = _traced(ctx, body, state, frames)
    layout = _with_layout(rows, scan_output_axes, scan_output_directions)
    return [*state, *(_moved(_reversed(y, back), 0, normalise(axis, y.ndim)) for y, axis, back in layout)]


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return sized(untagged(with_padding(x)).transpose(order), [x.shape[axis] for axis in order])


def _reversed(x: Any, is_backward: int) -> Any:
    if not is_backward:
        return x
    array, length = with_padding(x), x.shape[0]
    return sized(
        taken(array, 0, length.value - 1 - jnp.arange(len(array))) if varies(length) else array[::-1], x.shape
    )


def _with_layout(tensors: Sequence[Any], axes: Ints, directions: Ints) -> Iterator[tuple[Any, int, int]]:
    """Each tensor with the axis that is scanned, and whether that goes backward."""
    axes, directions = (given or [0] * len(tensors) for given in (axes, directions))
    if not len(axes) == len(directions) == len(tensors):
        raise InvalidControlFlow(f"the lists of axes and directions must have {len(tensors)} items")
    return zip(tensors, axes, directions, strict=True)


def _traced(ctx: Context, body: Subgraph, state: list[Value], frames: Sequence[Tensor]) -> _StateAndRows:
    length, arrays, newest = frames[0].shape[0], list(map(with_padding, frames)), next_serial()
    state, shapes = common.without_sizes(state)
    state, row_shapes = [*carriable(state), common.first_verdict(ctx)], list[Any]()
    rows: list[Any]

    def run_body(index: Array, live: Array | None, old: list[Value], frame: list[Array]) -> _StateAndRows:
        nonlocal row_shapes
        own = (sized(item, x.shape[1:]) for item, x in zip(frame, frames, strict=True))
        results = body(*common.with_sizes(old, shapes), *own, step=index, live=live)
        try:
            new = common.next_state(ctx, results[: len(old)], old, shapes, newest)
        except Irregular as change:
            if any(shapes) or any(map(sizes_in, results)):
                raise NeedsHost("the true sizes of its state may change") from None
            raise InvalidControlFlow(f"its body changes the shape or type of the state, {change}") from None
        rows, row_shapes = common.rows_without_sizes(results[len(old) :], newest)
        return new, rows

    def step(index: Array, live: Array | None, carried: list[Any], frame: list[Array]) -> _StateAndRows:
        *old, verdict = carried
        (new, rows), verdict = common.with_verdict(ctx, verdict, lambda: run_body(index, live, old, frame))
        return [*new, verdict], rows

    def trip(index: Array, live: Array, old: list[Value]) -> tuple[object, ...]:
        return True, *step(index, live, old, [x[index] for x in arrays])

    if isinstance(length, Size):  # it stops where the padding starts
        traced_trip, rows = TracedBody.of(trip, jnp.zeros((), int64()), np.array(True), state)
        _, _, state, rows = while_loop(
            traced_trip, state, np.array(True), length.value, len(arrays[0]), rows, ctx.label
        )
    else:
        state, rows = flow.scan(
            lambda old, x: step(x[0], None, old, x[1]), state, (jnp.arange(length), arrays)
        )
    *state, verdict = state
    common.require_verdict(ctx, verdict)
    return common.with_sizes(state, shapes), common.stacked_with_sizes(rows, length, row_shapes)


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
    forward: Callable[..., list[Any]] = partial(
        scan, ctx, body=body, declared=declared, num_scan_inputs=num_scan_inputs
    )

    def one(*tensors: Array) -> list[Any]:
        return list(map(untagged, forward(*tensors, scan_input_directions=directions)))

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
