"""Gives a trip count to a loop that compares a counter with a length, so that it becomes a `lax.scan`.

A length that depends on values is left to the loop's condition: as a count, each would compile anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from onnx2jax.core import Graph, Node, derived
from onnx2jax.ops.math.arithmetic import add, div, maximum, minimum, multiply, subtract
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.generators import constant_of_shape
from onnx2jax.ops.tensor.shape import shape_of, size_of, squeeze
from onnx2jax.passes.analysis.affine import ONE, Sum, Sums, fixed_values, is_number, plus
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.loops import Loop, State, has_loops, rewrite_loops, source
from onnx2jax.passes.rewrite import Builder

_ENDLESS = 2**31 - 1


def count_trips(graph: Graph, stored: Stored) -> Graph:
    if not has_loops(graph):
        return graph
    fixed = fixed_values(graph, stored.constants)

    def counted(loop: Loop) -> Sequence[Node]:
        # With a bound, the caller expects padded results.
        if loop.node.bound is not None or (loop.trips and loop.trips not in fixed):
            return []
        steps = {state: step for state, step in _steps(loop, stored) if state.initial in fixed}
        counters = {state.old: (state.initial, step.item()) for state, step in steps.items()}
        sums = Sums(graph, stored.constants, fixed, loop.iteration, loop.going, counters)
        return _counted(loop, sums, steps)

    return rewrite_loops(graph, counted)


def _steps(loop: Loop, stored: Stored) -> Iterator[tuple[State, np.ndarray]]:
    """The carried integers that each trip adds a constant to, with that constant."""
    for state in loop.states:
        node = loop.body.producers.get(source(loop.body, state.new))
        if node and node.is_a(add, subtract) and state.old in node.inputs[: 2 if node.is_a(add) else 1]:
            step = stored.constants.get(node.inputs[-1] if node.inputs[0] == state.old else node.inputs[0])
            least_rank = getattr(stored.constants.get(state.initial), "ndim", 0)
            is_step = step is not None and step.size == 1 and step.dtype in (np.int32, np.int64)
            if step is not None and is_step and step.ndim <= least_rank:  # or else the rank would grow
                yield state, step if node.is_a(add) else -step


def _counted(loop: Loop, sums: Sums, steps: dict[State, np.ndarray]) -> list[Node]:
    gaps = sums.gaps(loop.more)
    if gaps is None or not (gaps or steps) or any(gap.get(loop.iteration, 0) >= 0 for gap in gaps):
        return []
    # What the body works out of the length goes before the loop, if it cannot fail after zero trips.
    moved = loop.body.behind([name for gap in gaps for name in gap if name not in (ONE, loop.iteration)])
    is_safe = all(node.op.moves or node.is_a(shape_of, size_of, cast) for node in moved.nodes)
    if not is_safe or not set(moved.captures).isdisjoint(loop.body.inputs):
        return []
    before = Builder(loop.node.replace(outputs=(loop.iteration,)), "trips")
    trips, covers_condition = _trips(before, loop, sums, gaps)
    if not trips:
        return []

    inside = Builder(before.root, "counters")
    states = [_followed(inside, loop, s, steps[s]) if s in steps else s for s in loop.states]
    more = _constant(inside, np.array(True))
    body = loop.body.with_nodes([*inside.nodes, *(n for n in loop.body.nodes if n not in moved.members)])
    new = replace(loop, trips=trips, more=more, body=body, states=list(filter(None, states)))
    reads_going = loop.going in new.built().subgraphs["body"].readers  # it has the condition's shape
    condition = "" if covers_condition and not reads_going else loop.condition
    return [*moved.nodes, *before.nodes, replace(new, condition=condition).built()]


def _trips(build: Builder, loop: Loop, sums: Sums, gaps: list[Sum]) -> tuple[str, bool]:
    """The trip count, or an empty name; and whether it is 0 or less where the first condition is false."""
    first_gaps = sums.gaps(loop.condition) if loop.condition else []
    counts, distances = [], []
    for gap in gaps:
        # Trip i is followed by another while the gap is positive, so the first trip passes no such test.
        step = -gap[loop.iteration]
        distances.append(distance := plus(gap, {loop.iteration: step, ONE: step}))
        if abs(distance.get(ONE, 0)) >= _ENDLESS and not is_number(distance):
            return "", False
        if distance.get(ONE, 0) < _ENDLESS * step:
            counts.append(_count(build, distance, step, at_least_one=distance not in (first_gaps or [])))
    if loop.trips and (sums.of(loop.trips) or {}).get(ONE, 0) < _ENDLESS:
        counts.append(loop.trips)
    trips = build(minimum, *counts) if len(counts) > 1 else "".join(counts)
    return trips, first_gaps is not None and all(gap in distances for gap in first_gaps)


def _count(build: Builder, distance: Sum, step: int, *, at_least_one: bool) -> str:
    """`distance / step`, rounded up. A count below 0 means no trips."""
    if is_number(distance):
        return _constant(build, np.array(max(-(-distance.get(ONE, 0) // step), int(at_least_one))))
    count = ""
    for name, factor in sorted(plus(distance, {ONE: step - 1}).items(), key=lambda term: term[1] < 0):
        term = build(cast, name, to=TensorProto.INT64) if name else _constant(build, np.array(abs(factor)))
        if name and abs(factor) != 1:
            term = build(multiply, term, _constant(build, np.array(abs(factor))))
        if factor < 0:
            count = build(subtract, count or _constant(build, np.array(0)), term)
        else:
            count = build(add, count, term) if count else term
    if step != 1:
        count = build(div, count, _constant(build, np.array(step)))
    return build(maximum, count, _constant(build, np.array(1))) if at_least_one else count


def _followed(build: Builder, loop: Loop, state: State, step: np.ndarray) -> State | None:
    """Computes a counter from the iteration. It is still carried if its last value is read."""
    moved = build(squeeze, loop.iteration) if loop.node.get("counter_rank") else loop.iteration
    moved = build(cast, moved, to=helper.np_dtype_to_tensor_dtype(step.dtype))
    if step.item() != 1:
        moved = build(multiply, moved, _constant(build, step))
    build(add, state.initial, moved)
    build.nodes[-1] = build.nodes[-1].replace(outputs=(state.old,))
    return state._replace(old=derived(state.old, "unread")) if state.final else None


def _constant(build: Builder, value: np.ndarray) -> str:
    return build(constant_of_shape, shape=[], value=value)
