"""Prepares the two operators that need to see the graph around them: Gradient and Dropout."""

import zlib
from collections.abc import Mapping

import numpy as np

from onnx2jax import limits
from onnx2jax.core import Graph, Node, derived, make_node
from onnx2jax.errors import InvalidModel, listed
from onnx2jax.ops.math.randomness import dropout, dropout_at_inference
from onnx2jax.ops.nn.training import gradient
from onnx2jax.ops.tensor.shape import identity
from onnx2jax.passes.prepare.prune import prune


def attach_gradient_bodies(graph: Graph) -> Graph:
    """Gives each Gradient node a copy of the nodes that it differentiates."""
    if not any(node.is_a(gradient) for node in graph.nodes):
        return graph
    graph = graph.map_nodes(_seeded)
    attached: dict[Node, Node] = {}
    # In order, so that a later Gradient can differentiate an earlier one.
    for index, (node, part) in enumerate(_differentiated(graph).items()):
        nodes = tuple(attached.get(other, other) for other in part.nodes)
        body = _copied(prune(part.with_nodes(nodes)), f"gradient {index}")
        attached[node] = node.replace(attributes={**node.attributes, "body": body})
    return graph.with_nodes(attached.get(node, node) for node in graph.nodes)


def _seeded(node: Node) -> Node:
    """A random node takes its key from its names, but its copy must draw the same numbers."""
    if not node.op.random or "seed" in node.attributes:
        return node
    return node.replace(attributes={**node.attributes, "seed": zlib.crc32(repr(node.outputs).encode())})


def _differentiated(graph: Graph) -> dict[Node, Graph]:
    """The part of the graph behind each Gradient node. The copies are counted before any is made."""
    places = {name: place for place, node in enumerate(graph.nodes) for name in node.outputs if name}
    known = {*graph.inputs, *graph.captures, *places}
    sizes = {node: sum(1 for _ in graph.with_nodes([node]).walk()) for node in graph.nodes}
    orders: dict[Node, int] = {}
    parts, total = {}, 0
    for node in (node for node in graph.nodes if node.is_a(gradient)):
        inputs = (*node.attributes.get("xs", ()), *node.attributes.get("zs", ()))
        target = node.attributes.get("y", "")
        if unknown := [name for name in (*inputs, target) if name not in known]:
            raise InvalidModel(f"{node.label}: the graph has no tensor {listed(unknown)}")
        found, pending, given = set(), [target], set(inputs)
        while pending:
            name = pending.pop()
            if name in places and name not in given and places[name] not in found:
                found.add(places[name])
                pending += graph.nodes[places[name]].reads
        nodes = tuple(graph.nodes[place] for place in sorted(found))
        orders[node] = 1 + max((orders.get(other, 0) for other in nodes), default=0)
        limits.enforce(orders[node], limits.GRADIENT_ORDER, "Gradient nodes that differentiate one another")
        sizes[node] += sum(sizes[other] for other in nodes)
        total += sizes[node]
        limits.enforce(total, limits.DIFFERENTIATED_NODES, "nodes that Gradient nodes differentiate")
        parts[node] = Graph(inputs, nodes, (target,))
    return parts


def _copied(body: Graph, purpose: str) -> Graph:
    """With new names, which are numbers so that copies do not multiply long ones."""
    inner = (name for node in body.walk() for graph in node.subgraphs.values() for name in graph.inputs)
    defined = (*body.inputs, *body.producers, *inner)
    return _renamed(body, {name: derived(str(number), purpose) for number, name in enumerate(defined)})


def _renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    def rename(old: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    nodes = (node.replace(inputs=rename(node.inputs), outputs=rename(node.outputs)) for node in graph.nodes)
    nodes = (node.map_subgraphs(lambda subgraph: _renamed(subgraph, names)) for node in nodes)
    return Graph(rename(graph.inputs), tuple(nodes), rename(graph.outputs))


def settle_dropouts(graph: Graph, constants: Mapping[str, np.ndarray]) -> Graph:
    """A Dropout that cannot be in training mode draws nothing, and needs no key."""

    def settle(node: Node) -> Node:
        mode = node.input("training_mode")
        if not node.is_a(dropout) or (mode and (mode not in constants or constants[mode].any())):
            return node
        if any(node.outputs[1:]):
            return make_node(dropout_at_inference, node.inputs[:1], *node.outputs, name=node.name)
        return make_node(identity, node.inputs[:1], node.outputs[0], name=node.name)

    return graph.map_nodes(settle)
