"""Puts a graph's nodes in an order in which they can run."""

from collections.abc import Iterator, Sequence

import onnx

from onnx2jax.errors import InvalidModel


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def defined_names(graph: onnx.GraphProto) -> set[str]:
    given = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    return {*given, *(name for node in graph.node for name in node.output)}


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The file's order, but that a node waits for what it reads."""
    nodes = list(nodes)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    done: dict[int, None] = {}
    for start in range(len(nodes)):
        path = {} if start in done else {start: reads(nodes[start])}
        while path:
            index = next(reversed(path))
            name = next((n for n in path[index] if n in producers and producers[n] not in done), None)
            if name is None:
                done[path.popitem()[0]] = None
            elif producers[name] in path:
                raise InvalidModel(f"the graph has a cycle: {name!r} depends on itself")
            else:
                path[producers[name]] = reads(nodes[producers[name]])
    return [nodes[index] for index in done]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        own = defined_names(graph)
        yield from (name for inner in graph.node for name in reads(inner) if name not in own)
        yield from (value.name for value in graph.output if value.name not in own)
