"""Prepares the two operators that need to see the graph around them: Gradient and Dropout."""

from collections.abc import Mapping

import numpy as np

from onnx2jax.errors import InvalidModel, listed
from onnx2jax.graph import Graph, Node, derived, make_node
from onnx2jax.ops.randomness import dropout
from onnx2jax.ops.registry import find
from onnx2jax.ops.training import gradient
from onnx2jax.passes.prune import prune


def attach_gradient_bodies(graph: Graph) -> Graph:
    """Gives each Gradient node a copy of the nodes that it differentiates."""
    for node in graph.nodes:
        if node.op.function is gradient:
            # One at a time, so that a later Gradient can differentiate an earlier one.
            attached = node.replace(attributes={**node.attributes, "body": _body(graph, node)})
            graph = graph.with_nodes(attached if other is node else other for other in graph.nodes)
    return graph


def _body(graph: Graph, node: Node) -> Graph:
    inputs = (*node.attributes.get("xs", ()), *node.attributes.get("zs", ()))
    target = node.attributes.get("y", "")
    known = {*graph.inputs, *graph.captures, *graph.producers}
    if unknown := [name for name in (*inputs, target) if name not in known]:
        raise InvalidModel(f"{node.label}: the graph has no tensor {listed(unknown)}")
    body = prune(Graph(inputs, graph.nodes, (target,)))
    defined = {
        *inputs,
        *body.producers,
        *(n for x in body.walk() for g in x.subgraphs.values() for n in g.inputs),
    }
    return _renamed(body, {name: derived(name, next(filter(None, node.outputs), "")) for name in defined})


def _renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    def rename(old: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    nodes = (
        node.replace(inputs=rename(node.inputs), outputs=rename(node.outputs)).map_subgraphs(
            lambda subgraph: _renamed(subgraph, names)
        )
        for node in graph.nodes
    )
    return Graph(rename(graph.inputs), tuple(nodes), rename(graph.outputs))


def settle_dropouts(graph: Graph, constants: Mapping[str, np.ndarray]) -> Graph:
    """A Dropout that cannot be in training mode draws nothing, and needs no key."""

    def settle(node: Node) -> Node:
        mode = node.inputs[2] if len(node.inputs) > 2 else ""
        if node.op.function is not dropout or (mode and (mode not in constants or constants[mode].any())):
            return node
        if any(node.outputs[1:]):
            return node.replace(op=find("Dropout", version=10), inputs=node.inputs[:1], attributes={})
        return make_node("Identity", node.inputs[:1], node.outputs[0], name=node.name)

    return graph.map_nodes(settle)
