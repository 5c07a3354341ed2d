"""A layer between dequantised 8-bit tensors becomes an exact integer product, as in ONNX Runtime.

This is no tuning: a last bit can move a code, so a stream must round as the whole model does.
"""

from collections.abc import Mapping

import numpy as np

from onnx2jax.core import Node
from onnx2jax.kernels.integer import is_byte
from onnx2jax.ops.math.arithmetic import add
from onnx2jax.ops.math.linalg import gemm, matmul
from onnx2jax.ops.microsoft.integer_products import matmul_integer_to_float, quantised_gemm
from onnx2jax.ops.nn.conv import conv
from onnx2jax.ops.quantised.conv import dequantised_conv
from onnx2jax.ops.quantised.quantisers import dequantize_linear
from onnx2jax.passes.rewrite import Builder, Match, Op, Pattern, Weight, rewrite

# int32 holds a sum of this many products of centred codes.
_LONGEST_SUM = 2**31 // 255**2

DEQUANTISED_WEIGHTS = Op(
    dequantize_linear, where=lambda node, match: match.stored.tensors.keys() >= set(node.inputs), shared=True
)
_SCALE, _ZERO = Weight(lambda x: x.size == 1), Weight(lambda x: x.size == 1 and is_byte(x))
_INPUT = Op(dequantize_linear, Pattern(), _SCALE, _ZERO, shared=True)


@rewrite(Op((conv, gemm, matmul), _INPUT, DEQUANTISED_WEIGHTS))
def recover_integer_products(match: Match, build: Builder) -> None:
    layer, source, weights = build.root, match.node(_INPUT), match.node(DEQUANTISED_WEIGHTS)
    tensors = match.stored.tensors
    is_plain = _has_plain_scale(source, tensors) and _has_plain_scale(weights, tensors)
    if not (is_plain and _fits(layer, weights, tensors)):
        return
    x, x_scale, x_zero = source.inputs
    w, w_scale, w_zero = map(weights.input, ("x", "scale", "zero_point"))
    if layer.is_a(conv):
        build(dequantised_conv, x, x_scale, x_zero, w, w_scale, w_zero, layer.input("b"), **layer.attributes)
    elif layer.is_a(matmul):
        build(matmul_integer_to_float, x, w, x_scale, w_scale, x_zero, w_zero)
    elif layer.get("beta") == 1:
        attributes = {name: value for name, value in layer.attributes.items() if name != "beta"}
        y = build(quantised_gemm, x, x_scale, x_zero, w, w_scale, w_zero, **attributes)
        if layer.input("c"):
            build(add, y, layer.input("c"))


def _has_plain_scale(dequantiser: Node, tensors: Mapping[str, np.ndarray]) -> bool:
    scale = tensors[dequantiser.input("scale")]
    is_special = dequantiser.get("block_size") or dequantiser.get("output_dtype")
    return scale.dtype == np.float32 and scale.ndim <= 1 and not is_special


def _fits(layer: Node, weights: Node, tensors: Mapping[str, np.ndarray]) -> bool:
    """Whether the weights are bytes, scaled by output channel at most, and few enough to sum."""
    w, *parameters = (tensors[name] for name in weights.inputs)
    channel = 0 if layer.is_a(conv) or layer.get("transB") else 1
    if not is_byte(w) or w.ndim < 2 or (w.ndim > 2 and not layer.is_a(conv)):
        return False
    on_channels = weights.get("axis") in (channel, channel - w.ndim)
    per_channel = all(x.size == 1 or (on_channels and x.shape == (w.shape[channel],)) for x in parameters)
    return per_channel and w.size <= _LONGEST_SUM * w.shape[channel]
