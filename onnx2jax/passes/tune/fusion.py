"""Rewrites that trade run-time work for work on the weights, which packing then does once."""

from onnx2jax.core import Graph, Node, make_node
from onnx2jax.ops.internal import after, fold_batch_norm
from onnx2jax.ops.math.linalg import gemm, matmul
from onnx2jax.ops.nn.conv import conv
from onnx2jax.ops.nn.normalisation import batch_normalization, is_training
from onnx2jax.ops.tensor.shape import concat, split_
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.prepare.qdq import DEQUANTISED_WEIGHTS
from onnx2jax.passes.rewrite import Builder, Match, Op, Pattern, Weight, rewrite

_KERNEL, _STATISTICS = Weight(), [Weight() for _ in range(4)]
_CONV = Op(conv, Pattern(), _KERNEL)


@rewrite(Op(batch_normalization, _CONV, *_STATISTICS))
def fold_batch_norms(match: Match, build: Builder) -> None:
    """Conv -> BatchNormalization becomes one Conv, whose kernel and bias are functions of both."""
    layer, norm = match.node(_CONV), build.root
    weights = (match[_KERNEL], *norm.inputs[1:], *layer.inputs[2:])
    by_channel = all(match.tensor(term).shape == match.tensor(_KERNEL).shape[:1] for term in _STATISTICS)
    is_fixed = not is_training(norm.outputs, norm.get("training_mode"))
    # A trained gain inside a frozen kernel would cost that kernel's whole gradient.
    trained, (_, gain, _, _, variance) = match.stored.params, norm.inputs
    unfreezes = match[_KERNEL] not in trained and (gain in trained or variance in trained)
    if by_channel and is_fixed and not unfreezes and match.stored.weights.keys() >= set(weights):
        fold = make_node(fold_batch_norm, (), name=norm.name, epsilon=norm.get("epsilon"))
        build.like(layer, layer.inputs[0], *build.like(fold, *weights, outputs=2))


def fuse_projections(graph: Graph, stored: Stored) -> Graph:
    """Matrices that multiply the same input, such as query, key and value, become one."""
    groups: dict[tuple[object, ...], list[Node]] = {}
    for level in graph.levels():
        for node in level.nodes:
            matrix = stored.weights.get(node.inputs[1]) if node.is_a(matmul) else None
            if matrix is not None and matrix.ndim == 2 and node.inputs[0] not in stored.weights:
                # Joined to a trained matrix, a frozen one would cost a gradient.
                key = level, node.inputs[0], len(matrix), matrix.dtype, node.inputs[1] in stored.params
                groups.setdefault(key, []).append(node)
    replaced: dict[Node, list[Node]] = {}
    for first, *others in (group for group in groups.values() if len(group) > 1):
        matrices, build = [node.inputs[1] for node in (first, *others)], Builder(first, "projections")
        (product,) = build.like(first, first.inputs[0], build(concat, *matrices, axis=1))
        outputs = [node.outputs[0] for node in (first, *others)]
        widths = [stored.weights[name].shape[1] for name in matrices]
        parts = make_node(split_, [product], *outputs, name=first.name, axis=-1, split=widths)
        replaced |= {node: [] for node in others} | {first: [*build.nodes, parts]}
    return graph.with_replaced(replaced)


@rewrite(Op((conv, gemm, matmul), Pattern(), DEQUANTISED_WEIGHTS))
def expand_weights_late(match: Match, build: Builder) -> None:
    """Quantised weights become floats only once their layer's input is there, and so one at a time."""
    layer, weights = build.root, match.node(DEQUANTISED_WEIGHTS)
    codes, scale, *zero = weights.inputs
    if match.stored.tensors[scale].dtype.itemsize > 1:  # float8e8m0 has no zero to add
        (expanded,) = build.like(weights, codes, build(after, scale, layer.inputs[0]), *zero)
        build.like(layer, layer.inputs[0], expanded, *layer.inputs[2:])
