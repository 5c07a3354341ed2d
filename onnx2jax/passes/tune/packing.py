"""Moves the work that depends on weights alone into a graph of its own, which runs once.

XLA would repeat that work on every call, and in every iteration of a loop.
"""

from onnx2jax.core import Graph, Node, derived
from onnx2jax.core.values import Holds, Role, is_text
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.prune import prune


def split_packing(graph: Graph, stored: Stored) -> tuple[Graph, Graph]:
    """The packing graph, whose outputs are the weights that the second graph captures."""
    weights, constants = {*stored.params, *stored.buffers}, stored.constants
    small = stored.buffers.keys() - stored.frozen
    hoisted: list[Node] = []
    packed_once: dict[tuple[object, ...], str] = {}

    def is_ahead(node: Node) -> bool:
        changes_size = node.op.grows or node.op.bounded
        if not node.op.foldable or changes_size or weights.isdisjoint(node.inputs):
            return False
        converts = node.op.gives_codes or node.op.parameter(0).holds is Holds.CODES
        if (node.op.elementwise or converts) and not small.isdisjoint(node.inputs):
            return False  # quantised weights stay small
        return all(
            not name
            or (name in constants and not is_text(constants[name]))
            or (name in weights and node.op.parameter(index).role in (Role.ARRAY, Role.AS_IS))
            for index, name in enumerate(node.inputs)
        )

    def with_packers_ahead(node: Node) -> Node:
        inputs = [*node.inputs, *[""] * (len(node.op.inputs) - len(node.inputs))]
        for index, parameter in enumerate(node.op.inputs):
            source, packer = inputs[index], parameter.packer
            if packer is None or (source and source not in weights):
                continue
            attributes = packer.own(node.attributes)
            key = (packer.function, source, repr(attributes) if source else node.outputs)
            if key not in packed_once:
                packed_once[key] = derived(next(filter(None, node.outputs)), parameter.name)
                hoisted.append(Node(node.name, packer, (source,), (packed_once[key],), attributes))
            inputs[index] = packed_once[key]
            node = node.replace(op=node.op.prepacked(index), inputs=tuple(inputs))
        # A packed weight is transposed already, so nothing may take it for one that is not.
        return node.replace(attributes={k: v for k, v in node.attributes.items() if node.op.takes(k)})

    def rewrite(level: Graph) -> Graph:
        nodes = []
        for node in level.nodes:
            # What fails ahead of time is reported by its reader, so it needs one.
            if is_ahead(node) and set(level.outputs).isdisjoint(node.outputs):
                hoisted.append(node)
                weights.update(filter(None, node.outputs))
                if not small.isdisjoint(node.inputs):
                    small.update(filter(None, node.outputs))
            else:
                nodes.append(with_packers_ahead(node.map_subgraphs(rewrite)))
        return level.with_nodes(nodes)

    main = rewrite(graph)
    outputs = tuple(name for name in main.captures if name not in constants)
    return prune(Graph((), tuple(hoisted), outputs)), main
