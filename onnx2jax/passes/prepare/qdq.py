"""Layers whose weights come through DequantizeLinear, which would otherwise expand them on every call."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnx2jax.core.graph import Graph, Node, derived, make_node
from onnx2jax.core.registry import INTERNAL, MICROSOFT
from onnx2jax.ops.quantised.matmul import is_byte
from onnx2jax.passes.prepare.prune import prune

# int32 holds a sum of this many products of centred codes.
_LONGEST_SUM = 2**31 // 255**2


def fuse_dequantisers(graph: Graph, tensors: Mapping[str, np.ndarray]) -> Graph:
    """A layer between 8-bit tensors becomes an integer product; any other expands its weights late."""
    dequantisers = {node.outputs[0]: node for node in graph.walk() if node.op.name == "DequantizeLinear"}
    return prune(_Fusing(dequantisers, tensors).rewrite(graph)) if dequantisers else graph


@dataclass(frozen=True)
class _Fusing:
    dequantisers: Mapping[str, Node]
    tensors: Mapping[str, np.ndarray]

    def rewrite(self, level: Graph) -> Graph:
        nodes: list[Node] = []
        for node in level.nodes:
            weights = (
                self.dequantisers.get(node.inputs[1]) if node.kind in ("Conv", "Gemm", "MatMul") else None
            )
            if weights is None or not all(name in self.tensors for name in weights.inputs):
                nodes.append(node.map_subgraphs(self.rewrite))
            else:
                nodes += self._as_integers(node, weights) or self._expanding_late(node, weights)
        return level.with_nodes(nodes)

    def _as_integers(self, layer: Node, weights: Node) -> list[Node] | None:
        source, w = self.dequantisers.get(layer.inputs[0]), self.tensors[weights.inputs[0]]
        channel = 0 if layer.kind == "Conv" or layer.attributes.get("transB") else 1
        if source is None or not (
            self._is_per_tensor_bytes(source) and self._is_per_channel(weights, channel)
        ):
            return None
        if w.size > _LONGEST_SUM * w.shape[channel] or (layer.kind != "Conv" and w.ndim != 2):
            return None
        (x, x_scale, x_zero), (codes, w_scale, w_zero) = source.inputs, (*weights.inputs, "")[:3]
        operands, bias = (x, x_scale, x_zero, codes, w_scale, w_zero), (*layer.inputs, "")[2]
        name, (y,), attributes = layer.name, layer.outputs, dict(layer.attributes)
        if layer.kind == "Conv":
            return [
                make_node("DequantisedConv", (*operands, bias), y, name=name, domain=INTERNAL, **attributes)
            ]
        if layer.kind == "MatMul":
            operands = (x, codes, x_scale, w_scale, x_zero, w_zero)
            return [make_node("MatMulIntegerToFloat", operands, y, name=name, domain=MICROSOFT)]
        if attributes.pop("beta", 1) != 1:
            return None
        product = derived(y, "product") if bias else y
        gemm = make_node("QGemm", operands, product, name=name, domain=MICROSOFT, **attributes)
        return [gemm, make_node("Add", (product, bias), y, name=name)] if bias else [gemm]

    def _has_plain_scale(self, dequantiser: Node) -> bool:
        scale = self.tensors.get(dequantiser.inputs[1])
        special = dequantiser.attributes.get("block_size") or dequantiser.attributes.get("output_dtype")
        return scale is not None and scale.dtype == np.float32 and scale.ndim <= 1 and not special

    def _is_per_tensor_bytes(self, source: Node) -> bool:
        zero = self.tensors.get((*source.inputs, "")[2])
        single = self._has_plain_scale(source) and self.tensors[source.inputs[1]].size == 1
        return single and zero is not None and zero.size == 1 and is_byte(zero)

    def _is_per_channel(self, weights: Node, channel: int) -> bool:
        w, *parameters = (self.tensors[name] for name in weights.inputs)
        if not (is_byte(w) and w.ndim >= 2 and self._has_plain_scale(weights)):
            return False
        on_channels = weights.attributes.get("axis", 1) in (channel, channel - w.ndim)
        return all(x.size == 1 or (on_channels and x.shape == (w.shape[channel],)) for x in parameters)

    def _expanding_late(self, layer: Node, weights: Node) -> list[Node]:
        codes, scale, *zero = weights.inputs
        if self.tensors[scale].dtype.itemsize == 1:  # float8e8m0 has no zero to add
            return [layer]
        late, expanded = derived(layer.outputs[0], "late scale"), derived(layer.outputs[0], "expanded")
        return [
            make_node("After", (scale, layer.inputs[0]), late, name=weights.name, domain=INTERNAL),
            weights.replace(inputs=(codes, late, *zero), outputs=(expanded,)),
            layer.replace(inputs=(layer.inputs[0], expanded, *layer.inputs[2:])),
        ]
