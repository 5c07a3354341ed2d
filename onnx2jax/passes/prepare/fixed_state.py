"""Lets a loop's body capture what it would carry unchanged, as TensorFlow's loops do with weights."""

from dataclasses import replace

from onnx2jax.core import Graph, Node, make_node
from onnx2jax.ops.tensor.shape import identity
from onnx2jax.passes.analysis.static import Origin, find_static
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.loops import Loop, has_loops, rewrite_loops, source, values_for_shapes
from onnx2jax.passes.prepare.prune import remove_identities


def capture_fixed_state(graph: Graph, stored: Stored) -> Graph:
    if not has_loops(graph):
        return graph
    origins = find_static(graph, stored.constants).origins

    def captured(loop: Loop) -> list[Node]:
        fixed = [state for state in loop.states if source(loop.body, state.new) in (state.old, state.initial)]
        # Captured, an input that steers the body would be static, and each of its values compile anew.
        steering = values_for_shapes(loop.body, conditions=True)
        fixed = [s for s in fixed if s.old not in steering or Origin.INPUT not in origins[s.initial]]
        aliases = [
            make_node(identity, [state.initial], name, name=loop.node.name)
            for state in fixed
            for name in (state.old, state.final)
        ]
        return [
            *aliases,
            replace(loop, states=[state for state in loop.states if state not in fixed]).built(),
        ]

    return remove_identities(rewrite_loops(graph, captured))
