"""Removes what does not affect the outputs, and cuts a graph at named tensors."""

from collections.abc import Sequence

from onnx2jax.core import Graph, Node
from onnx2jax.core.names import tensors_of, unknown_tensors
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.tensor.shape import identity


def prune(graph: Graph) -> Graph:
    """Drops dead nodes, and blanks the outputs that nothing reads."""
    live, kept = set(graph.outputs), []
    given = set(graph.inputs)
    for node in reversed(graph.nodes):
        outputs = tuple(name if name in live and name not in given else "" for name in node.outputs)
        if any(outputs):
            node = node.map_subgraphs(prune)
            kept.append(node if outputs == node.outputs else node.replace(outputs=outputs))
            live.update(node.reads)
    return graph.with_nodes(reversed(kept))


def remove_identities(graph: Graph, aliases: dict[str, str] | None = None) -> Graph:
    """Lets readers of an `Identity` read its input, so that later passes see what is adjacent."""
    names = {} if aliases is None else aliases
    nodes: list[Node] = []
    for node in graph.nodes:
        if any(name in names for name in node.inputs):
            node = node.replace(inputs=tuple(names.get(name, name) for name in node.inputs))
        if node.is_a(identity) and node.outputs[0] not in graph.outputs:
            names[node.outputs[0]] = node.inputs[0]
        else:
            nodes.append(node.map_subgraphs(lambda subgraph: remove_identities(subgraph, names)))
    return Graph(graph.inputs, tuple(nodes), tuple(names.get(name, name) for name in graph.outputs))


def cut(graph: Graph, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> Graph:
    """The part between the named tensors. Inputs of the whole graph that it still needs come last."""
    tensors = tensors_of(graph)
    for option, names in (("inputs", inputs), ("outputs", outputs)):
        if unknown := [name for name in names or () if name not in tensors]:
            raise unknown_tensors(option, unknown, graph, tensors)
        if names is not None and len(set(names)) < len(names):
            raise InvalidInput(f"{option}= names a tensor twice")
    if outputs is not None and not outputs:
        raise InvalidInput("outputs= is empty")
    if inputs is None and outputs is None:
        return prune(graph)
    part = prune(Graph(tuple(inputs or ()), graph.nodes, tuple(outputs or graph.outputs)))
    still_needed = (name for name in graph.inputs if name in part.captures)
    return Graph((*part.inputs, *still_needed), part.nodes, part.outputs)
