"""Turns a list that a loop only appends to into a scan output, so that what it carries keeps its shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx2jax.core import Graph, Node, derived, make_node
from onnx2jax.ops.tensor import sequences, stacked_rows
from onnx2jax.ops.tensor.shape import identity
from onnx2jax.passes.analysis.affine import Sums, fixed_values
from onnx2jax.passes.analysis.static import content_inputs
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.loops import Loop, Row, State, has_loops, rewrite_loops, values_for_shapes
from onnx2jax.passes.rewrite import Builder, Function, Match, Op, Pattern, rewrite


def scan_appended_lists(graph: Graph, stored: Stored) -> Graph:
    if not has_loops(graph):
        return graph
    fixed, for_shapes = fixed_values(graph, stored.constants), values_for_shapes(graph)

    def scanned(loop: Loop) -> Sequence[Node]:
        items = {state: item for state in loop.states if (item := _appended_item(loop, state))}
        sums = Sums(graph, stored.constants, fixed, loop.iteration, loop.going, {})
        # Under jit, only an unrolled loop gives a shape, or a list whose length depends on an early exit.
        if not items or sums.gaps(loop.more) != [] or not for_shapes.isdisjoint(loop.node.outputs):
            return []
        # Unrolled, it refuses a position past the end. A scan can do so only if the position is affine.
        reads = list(_moving_reads(loop))
        if any(sums.of(read.inputs[1]) is None for read in reads):
            return []
        return _scanned(replace(loop, body=loop.body.with_replaced({r: _checked(r) for r in reads})), items)

    return _read_rows(rewrite_loops(graph, scanned), stored)


def _appended_item(loop: Loop, state: State) -> str:
    """What each trip adds to the end of a list that it does nothing else with; or an empty name."""
    name, readers = state.old, loop.body.readers
    chain: list[Node] = []
    while len(readers.get(name, ())) == 1 and (node := readers[name][0]) and node.inputs[:1] == (name,):
        chain.append(node)
        name = node.outputs[0]
    changes = [node for node in chain if not node.is_a(identity)]
    if name != state.new or readers[name] != [None] or loop.body.outputs.count(name) > 1 or len(changes) != 1:
        return ""
    (insert,) = changes
    is_append = insert.is_a(sequences.sequence_insert) and not (insert.input("position") or insert.attributes)
    return insert.input("tensor") if is_append else ""


def _moving_reads(loop: Loop) -> Iterator[Node]:
    """The SequenceAt nodes whose position changes from trip to trip."""
    for read in loop.body.walk():
        if read.is_a(sequences.sequence_at):
            steps = loop.body.ancestors(read.inputs[1:], lambda node: bool(content_inputs(node)))
            sources = {*read.inputs[1:], *(name for node in steps for name in content_inputs(node))}
            if not sources.isdisjoint(loop.body.inputs):
                yield read


def _checked(read: Node) -> list[Node]:
    (items, position), build = read.inputs, Builder(read, "checked")
    position = build(stacked_rows.position_within, position, build(sequences.sequence_length, items))
    return [*build.nodes, read.replace(inputs=(items, position))]


def _scanned(loop: Loop, items: dict[State, str]) -> list[Node]:
    wanted = [state for state in items if state.final]
    rows = [Row(items[state], derived(state.final, "rows")) for state in wanted]
    lists = [
        make_node(stacked_rows.appended, [row.final, state.initial], state.final, name=loop.node.name)
        for state, row in zip(wanted, rows, strict=True)
    ]
    states = [state for state in loop.states if state not in items]
    return [replace(loop, states=states, rows=[*loop.rows, *rows]).built(lists=len(rows)), *lists]


_ROWS = Pattern()
_NEW_LIST = Op(stacked_rows.appended, _ROWS, Op(sequences.sequence_empty, shared=True), shared=True)


_ON_ROWS: dict[Function, Function] = {
    sequences.concat_from_sequence: stacked_rows.join_rows,
    sequences.sequence_at: stacked_rows.row_at,
    sequences.sequence_length: stacked_rows.row_count,
}


@rewrite(Op(tuple(_ON_ROWS), _NEW_LIST))
def _read_rows(match: Match, build: Builder) -> None:
    """Readers take the scan output itself: to cut it into a list would grow the program with each trip."""
    root = build.root
    build(_ON_ROWS[root.op.function], match[_ROWS], *root.inputs[1:], **root.attributes)
