"""Hands each of the user's `bounds=` to the nodes that it limits."""

from collections.abc import Container, Iterable, Mapping
from numbers import Integral

from onnx2jax.core import Graph, Node, derived, make_node
from onnx2jax.core.names import did_you_mean, tensors_of
from onnx2jax.core.values import Role
from onnx2jax.errors import InvalidInput, listed
from onnx2jax.ops.tensor.selection import at_most, compress
from onnx2jax.ops.tensor.slicing import slice_
from onnx2jax.passes.analysis.static import Origin, find_static


def assign_bounds(graph: Graph, bounds: Mapping[str, int]) -> Graph:
    """A name is that of a node, of its result, of a tensor that holds a size, or of a tensor further on."""
    if not isinstance(bounds, Mapping):
        raise InvalidInput(f"bounds must be a dict from names to sizes, not {type(bounds).__name__}")
    if not bounds:
        return graph
    origins = find_static(graph, graph.captures).origins
    varying = {node for node in graph.walk() if _varies(node, origins)}
    direct: dict[Node, int] = {}
    inherited: dict[Node, int] = {}
    sizes: dict[str, int] = {}
    for name, bound in bounds.items():
        if not isinstance(bound, Integral) or isinstance(bound, bool) or not 0 < int(bound) < 2**31:
            raise InvalidInput(f"the bound for {name!r} must be a positive integer, not {bound!r}")
        meant = [node for node in graph.walk() if name and name in (node.name, *node.outputs)]
        counted = [node for node in graph.walk() if name and name in _counts(node)]
        if named := [node for node in (*meant, *counted) if node.op.bounded]:
            direct |= dict.fromkeys(named, int(bound))
            if counted:  # the count may size other tensors too
                sizes |= dict.fromkeys(_size_tensors(graph, name, [], origins, counted), int(bound))
        elif upstream := _nearest(graph, meant, varying):
            inherited |= {node: max(int(bound), inherited.get(node, 0)) for node in upstream}
        elif held := _size_tensors(graph, name, meant, origins):
            sizes |= dict.fromkeys(held, int(bound))
        else:
            raise _nothing_to_bound(name, graph, varying)
    graph = graph.with_replaced({node: [node.replace(bound=n)] for node, n in (inherited | direct).items()})
    return _limit_sizes(graph, sizes) if sizes else graph


def _nothing_to_bound(name: str, graph: Graph, varying: Container[Node]) -> InvalidInput:
    names = [*tensors_of(graph), *graph.producers, *(node.name for node in graph.walk())]
    known = listed(node.name for node in graph.walk() if node in varying)
    if name in names:
        return InvalidInput(f"bounds= names {name!r}, which has no size to bound; these nodes do: {known}")
    return InvalidInput(
        f"bounds= names {name!r}, but the graph has no such node or tensor; these nodes have a size to "
        f"bound: {known}{did_you_mean([name], names)}"
    )


def provable_bounds(graph: Graph, hidden: Container[str]) -> frozenset[Node]:
    """The nodes with no bound whose result cannot outgrow their input, and depends on `hidden` values."""
    origins = find_static(graph, graph.captures).origins
    return frozenset(
        node
        for node in graph.walk()
        if node.bound is None
        and not (node.pads or node.subgraphs or node.op.sized_by)
        and _varies(node, origins)
        if node not in graph.members or any(name in hidden for name in node.outputs)
    )


def padded_to_the_most(graph: Graph, nodes: Iterable[Node]) -> Graph:
    return graph.with_replaced({node: [node.replace(pads=True)] for node in nodes})


def _counts(node: Node) -> tuple[str, ...]:
    return (node.input("trips"), node.input(node.op.sized_by)) if node.op.bounded else ()


def _varies(node: Node, origins: Mapping[str, Origin]) -> bool:
    """Whether the size of its result, or its trip count, can depend on values."""
    if not node.op.bounded or node.subgraphs:
        return node.op.bounded
    deciding = node.inputs[1:3] if node.is_a(slice_, compress) else node.inputs
    return any(name and origins[name].is_computed for name in deciding)


def _nearest(graph: Graph, nodes: list[Node], varying: set[Node]) -> set[Node]:
    results = [name for node in nodes for name in node.outputs]
    return graph.ancestors(results, lambda node: node not in varying) & varying


def _size_tensors(
    graph: Graph, name: str, meant: list[Node], origins: Mapping[str, Origin], besides: Container[Node] = ()
) -> list[str]:
    """The computed sizes that a name stands for: itself, or the input that sizes the node of that name."""
    held = [node.input(node.op.sized_by) for node in meant]
    shapes = [node.input(node.op.sized_by) for node in graph.walk() if node not in besides]
    on_the_way = graph.ancestors(shapes, _moves_sizes)
    if (name and name in shapes) or any(name in node.inputs for node in on_the_way if _moves_sizes(node)):
        held = [name]
    return [tensor for tensor in held if tensor and origins[tensor].is_computed]


def _moves_sizes(node: Node) -> bool:
    return node.op.foldable and not any(parameter.role is Role.SHAPED for parameter in node.op.inputs)


def _limit_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Has each reader of a bounded size read it through `AtMost`."""
    nodes, added = [], set()
    for node in graph.nodes:
        for name in dict.fromkeys(node.inputs):
            if name in sizes and name not in added:
                added.add(name)
                limit = make_node(at_most, [name], _limited(graph, name), name=name)
                nodes.append(limit.replace(bound=sizes[name]))
        inputs = tuple(_limited(graph, name) if name in sizes else name for name in node.inputs)
        node = node.replace(inputs=inputs)
        nodes.append(node.map_subgraphs(lambda subgraph: _limit_sizes(subgraph, sizes)))
    return graph.with_nodes(nodes)


def _limited(graph: Graph, name: str) -> str:
    return derived(name, f"bounded for {next(filter(None, graph.nodes[0].outputs))}")
