"""The graph behind `Model.tap`.

A tensor that is read is an output, and one that is patched goes through a node. So every rewrite gives
way where it would hide one, and nowhere else. No node's output is renamed, as random keys and the names
of packed weights follow from those.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from onnx2jax.core import Graph, Node, derived, make_node
from onnx2jax.ops.internal import patch

FUNCTIONS = derived("", "patches")
"""The input that holds a call's functions. What they give depends on it, so it is never a constant."""


def in_file_order(whole: Graph, read: Iterable[str], patched: Container[str]) -> list[str]:
    """Inputs and stored tensors come first. Of tensors that are there at once, the patched ones come last."""
    places = {name: place for place, node in enumerate(whole.nodes) for name in node.outputs}
    places |= dict.fromkeys(whole.inputs, -1)  # those of a cut are results too
    return sorted(read, key=lambda name: (places.get(name, -1), name in patched, name))


def with_patches(
    graph: Graph, order: Sequence[str], read: Sequence[str], patched: Container[str], sizes: Container[str]
) -> Graph:
    """`order` has all the tapped names, and `sizes` those that are needed at trace time.

    The last output is no tensor. It keeps alive the patches that nothing reads.
    """
    renamed = {name: derived(name, "patched") for name in order if name in patched}
    if not renamed:
        return graph
    after: dict[Node | None, list[Node]] = {}
    seen, previous = list[str](), ""
    for name in order:
        if name in patched:
            values = (renamed.get(other, other) for other in seen)
            inputs = (name, FUNCTIONS, previous, name if name in sizes else "", *values)
            previous = derived(name, "done")
            node = make_node(patch, inputs, renamed[name], previous, name=name, tensor=name, names=(*seen,))
            after.setdefault(graph.producers.get(name), []).append(node)
        if name in read:
            seen.append(name)

    def nodes() -> Iterator[Node]:
        yield from after.get(None, ())
        for node in graph.nodes:
            yield _reading(node, renamed)
            yield from after.get(node, ())

    outputs = (*_renamed(graph.outputs, renamed), previous)
    return Graph((*graph.inputs, FUNCTIONS), tuple(nodes()), outputs)


def _reading(node: Node, names: Mapping[str, str]) -> Node:
    def inside(graph: Graph) -> Graph:
        nodes = tuple(_reading(inner, names) for inner in graph.nodes)
        return Graph(graph.inputs, nodes, _renamed(graph.outputs, names))

    return node.replace(inputs=_renamed(node.inputs, names)).map_subgraphs(inside)


def _renamed(old: Iterable[str], names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(names.get(name, name) for name in old)


def drawing_as(graph: Graph, plain: Graph) -> Graph:
    """A random node's key follows from the outputs that are read, and a tap may read one more."""

    def seeded(node: Node) -> Node:
        twin = next((plain.producers[name] for name in node.outputs if name in plain.producers), node)
        if not twin.op.random or "seed" in node.attributes or twin.outputs == node.outputs:
            return node
        return node.replace(attributes={**node.attributes, "seed": twin.outputs})

    return graph.with_nodes(map(seeded, graph.nodes))
