"""Rewrites that trade run-time work for work on the weights, which packing then does once."""

from collections.abc import Mapping

import numpy as np

from onnx2jax.core.graph import Graph, Node, derived, make_node
from onnx2jax.core.registry import INTERNAL
from onnx2jax.ops.nn.normalisation import is_training


def fold_batch_norms(graph: Graph, weights: Mapping[str, np.ndarray]) -> Graph:
    """Conv -> BatchNormalization becomes one Conv, whose kernel and bias are functions of both."""
    replaced: dict[Node, list[Node]] = {}
    for norm in graph.nodes:
        conv = graph.producers.get(norm.inputs[0]) if norm.kind == "BatchNormalization" else None
        if conv is None or conv.kind != "Conv" or graph.readers.get(norm.inputs[0]) != [norm]:
            continue
        kernel, bias = (*conv.inputs, "")[1:3]
        inference = not is_training(norm.outputs, norm.attributes.get("training_mode"))
        local = conv in graph.readers.get(kernel, ())
        if not (
            inference and local and all(name in weights for name in (*conv.inputs[1:], *norm.inputs[1:]))
        ):
            continue
        if any(weights[name].shape != weights[kernel].shape[:1] for name in norm.inputs[1:]):
            continue
        folded = derived(norm.outputs[0], "kernel"), derived(norm.outputs[0], "bias")
        epsilon = norm.attributes.get("epsilon", 1e-5)
        operands = (kernel, *norm.inputs[1:], bias)
        replaced[conv] = []
        replaced[norm] = [
            make_node("FoldBatchNorm", operands, *folded, name=norm.name, domain=INTERNAL, epsilon=epsilon),
            conv.replace(inputs=(conv.inputs[0], *folded), outputs=norm.outputs[:1]),
        ]
    nodes = (new for node in graph.nodes for new in replaced.get(node, [node]))
    return graph.with_nodes(node.map_subgraphs(lambda g: fold_batch_norms(g, weights)) for node in nodes)


def fuse_projections(graph: Graph, weights: Mapping[str, np.ndarray]) -> Graph:
    """Matrices that multiply the same input, such as query, key and value, become one."""
    groups: dict[tuple[object, ...], list[Node]] = {}
    for node in graph.nodes:
        matrix = weights.get(node.inputs[1]) if node.kind == "MatMul" else None
        if matrix is not None and matrix.ndim == 2 and node.inputs[0] not in weights:
            groups.setdefault((node.inputs[0], matrix.shape[0], matrix.dtype), []).append(node)
    replaced: dict[Node, list[Node]] = {}
    for first, *others in groups.values():
        if others:
            matrices = [node.inputs[1] for node in (first, *others)]
            joined, product = derived(first.outputs[0], "matrices"), derived(first.outputs[0], "products")
            outputs = [node.outputs[0] for node in (first, *others)]
            widths = [weights[name].shape[1] for name in matrices]
            replaced |= {node: [] for node in others}
            replaced[first] = [
                make_node("Concat", matrices, joined, name=first.name, axis=1),
                first.replace(inputs=(first.inputs[0], joined), outputs=(product,)),
                make_node("Split", [product], *outputs, name=first.name, axis=-1, split=widths),
            ]
    nodes = (new for node in graph.nodes for new in replaced.get(node, [node]))
    return graph.with_nodes(node.map_subgraphs(lambda g: fuse_projections(g, weights)) for node in nodes)
