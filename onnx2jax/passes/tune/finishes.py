"""Fuses the sums and the activation after a layer into it, so that a kernel applies them as it writes."""

import numpy as np

from onnx2jax.core import Node, make_node
from onnx2jax.ops.internal import fold_batch_norm
from onnx2jax.ops.math import activations
from onnx2jax.ops.math.arithmetic import add, clip
from onnx2jax.ops.math.linalg import gemm, matmul
from onnx2jax.ops.microsoft.fused import dense_layer, fused_activation_of, fused_conv
from onnx2jax.ops.nn.conv import conv
from onnx2jax.passes.rewrite import Builder, Match, Op, Pattern, Terms, rewrite


def _is_open(node: Node, match: Match) -> bool:
    """Whether it is a layer that has no activation yet."""
    source = match.graph.producers.get(node.inputs[1])
    kernel = source.inputs[0] if source and source.is_a(fold_batch_norm) else node.inputs[1]
    weights, bias = (match.stored.tensors.get(name) for name in (kernel, node.input("c")))
    if weights is None or weights.dtype != np.float32:
        return False
    if node.is_a(gemm):
        is_unscaled = node.get("alpha") == node.get("beta") == 1 and not node.get("transA")
        if not is_unscaled or (node.input("c") and (bias is None or bias.ndim != 1 or bias.size == 1)):
            return False
    return not node.get("activation") and (node.is_a(conv, fused_conv) or weights.ndim == 2)


_LAYER = Op((conv, fused_conv, matmul, gemm, dense_layer), where=_is_open)
_ADDEND = Pattern()


def _build_fused(layer: Node, build: Builder, inputs: tuple[str, ...], **finish: object) -> None:
    if layer.is_a(conv, fused_conv):
        fused = make_node(fused_conv, (), name=layer.name, **{**layer.attributes, **finish})
    else:
        fused = make_node(dense_layer, (), name=layer.name, transB=layer.get("transB") or 0, **finish)
    build.like(fused.replace(written_as=layer.written_as or layer.op.name), *inputs)


@rewrite(Terms(add, _LAYER, _ADDEND))
def fuse_addends(match: Match, build: Builder) -> None:
    """A fused layer takes two addends, a bias and a residual. Only a product's bias may have any shape."""
    layer = match.node(_LAYER)
    x, w, first, second = (*layer.inputs, "", "")[:4]
    if second or build.root.exact or match[_ADDEND] == match[_LAYER]:
        return
    if first or layer.is_a(conv, fused_conv):
        _build_fused(layer, build, (x, w, first, match[_ADDEND]))
    else:
        _build_fused(layer, build, (x, w, match[_ADDEND]))


_CURVED = (
    activations.relu,
    activations.leaky_relu,
    activations.gelu,
    activations.swish,
    activations.hard_swish,
)


@rewrite(Op((*_CURVED, clip), _LAYER))
def fuse_activations(match: Match, build: Builder) -> None:
    layer, activation = match.node(_LAYER), fused_activation_of(build.root, match.stored.constants)
    if activation and not build.root.exact:
        _build_fused(layer, build, layer.inputs, **activation)
