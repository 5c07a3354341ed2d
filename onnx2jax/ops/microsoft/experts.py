"""Mixtures of experts, with float or integer weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Context, flow, forwards, lacks, op
from onnx2jax.core.dtypes import is_half
from onnx2jax.core.traits import at_least
from onnx2jax.core.values import surely_at_most
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported
from onnx2jax.kernels import products
from onnx2jax.kernels.exponentials import softmax
from onnx2jax.kernels.halves import as_factor
from onnx2jax.ops.quantised.bits import split_words
from onnx2jax.ops.quantised.codes import as_float

_ROUTED = "its router has a row for each token, whatever the axes of its input"
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": jax.nn.gelu,
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class _Layer(NamedTuple):
    """One layer of every expert, with the expert as each tensor's first axis."""

    weights: Array
    bias: Array | None
    scales: Array | None = None
    zero_points: Array | None = None
    bits: int = 0

    def apply(self, ctx: Context, expert: Array, x: Array, dtype: np.dtype) -> Array:
        """`x` is float32, and `dtype` is that of the operator's input."""
        w = self.weights[expert] if self.scales is None else self._dequantised(expert, self.scales[expert])
        y = products.dense(ctx, x, as_factor(ctx, w, dtype if is_half(dtype) else x.dtype).T)
        return y if self.bias is None else y + self.bias[expert]

    def _dequantised(self, expert: Array, scales: Array) -> Array:
        codes, zeros = as_float(jnp, split_words(jnp, self.weights[expert], self.bits)), 2 ** (self.bits - 1)
        if self.zero_points is not None:
            unpacked = split_words(jnp, self.zero_points[expert], self.bits)[..., : scales.shape[-1]]
            zeros = unpacked.reshape(len(codes), -1, 1)
        scales = as_float(jnp, scales).reshape(len(codes), -1, 1)
        return ((codes.reshape(*scales.shape[:2], -1) - zeros) * scales).reshape(codes.shape)


def _mixture(
    ctx: Context,
    x: Array,
    logits: Array,
    first: _Layer,
    second: _Layer,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
) -> Array:
    gated = activation_type == "swiglu" and swiglu_fusion == 1
    if not (gated or activation_type in _ACTIVATIONS):
        raise Unsupported(f"it supports {', '.join(_ACTIVATIONS)} and interleaved swiglu")
    wide = jnp.promote_types(x.dtype, np.float32)
    tokens, count = x.astype(wide).reshape(-1, x.shape[-1]), len(first.weights)
    if logits.shape != (tokens.shape[0], count):
        raise InvalidInput(f"the router must score {count} experts for each token")
    shares, chosen = jax.lax.top_k(softmax(logits.astype(wide)), k)
    shares = shares / shares.sum(1, keepdims=True) if normalize_routing_weights else shares

    def activate(h: Array) -> Array:
        if not gated:
            return _ACTIVATIONS[activation_type](h)
        gate, linear = jnp.minimum(h[:, ::2], swiglu_limit), jnp.clip(h[:, 1::2], -swiglu_limit, swiglu_limit)
        return gate * jax.nn.sigmoid(activation_alpha * gate) * (linear + activation_beta)

    def add_expert(total: Array, expert: Array) -> tuple[Array, None]:
        """Every token goes through it, which keeps shapes static; those that chose it keep the result."""
        hidden = activate(first.apply(ctx, expert, tokens, x.dtype))
        y, mine = second.apply(ctx, expert, hidden, x.dtype), chosen == expert
        share = jnp.where(mine, shares, 0).sum(1, keepdims=True)
        return total + share * jnp.where(mine.any(1, keepdims=True), y, 0), None

    # A step of decoding needs only a few experts. The filling, -1, is nobody's choice.
    few = surely_at_most(chosen.size, count - 1)
    experts = jnp.unique(chosen, size=chosen.size, fill_value=-1) if few else jnp.arange(count)
    y, _ = flow.scan(add_expert, jnp.zeros(tokens.shape, wide), experts)
    return y.reshape(x.shape).astype(x.dtype)


@op("MoE", domain=MICROSOFT, ranks={"x": at_least(1)}, axes=_ROUTED, learns=("w1", "b1", "w2", "b2"))
@lacks("fc3_experts_weights", "fc3_experts_bias", swiglu_limit_after_activation=0, use_sparse_mixer=0)
@forwards(to=_mixture)
def mixture_of_experts(
    ctx: Context,
    x: Array,
    logits: Array,
    w1: Array,
    b1: Array | None,
    w2: Array,
    b2: Array | None = None,
    **attributes: Any,
) -> Array:
    return _mixture(ctx, x, logits, _Layer(w1, b1), _Layer(w2, b2), **attributes)


@op("QMoE", domain=MICROSOFT, ranks={"x": at_least(1)}, axes=_ROUTED, learns=("b1", "b2", "b3"))
@lacks(
    *("fc3_zero_points", "router_weights", "fc1_global_scale", "fc2_global_scale"),
    *("fc1_act_scale", "fc2_act_scale", "fc1_act_block_scale", "fc2_act_block_scale"),
    swiglu_limit_after_activation=0,
    use_sparse_mixer=0,
)
@forwards(to=_mixture)
def quantised_mixture_of_experts(
    ctx: Context,
    x: Array,
    logits: Array,
    w1: Array,
    scales1: Array | None,
    b1: Array | None,
    w2: Array,
    scales2: Array | None = None,
    b2: Array | None = None,
    w3: Array | None = None,
    scales3: Array | None = None,
    b3: Array | None = None,
    zeros1: Array | None = None,
    zeros2: Array | None = None,
    *,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Array:
    """`accuracy_level` is the least accuracy allowed for `x`, which we never lower."""
    bits = expert_weight_bits
    if quant_type != "int" or bits not in (2, 4, 8) or any(z is not None for z in (w3, scales3, b3)):
        raise Unsupported("it supports two layers of integer weights, of 2, 4 or 8 bits")
    if {fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits} - {None, bits}:
        raise Unsupported(f"every layer must have the {bits} bits of expert_weight_bits")
    if weights_prepacked not in (-1, 0):
        raise Unsupported("weights in a kernel's layout are not supported; export with weights_prepacked=0")
    if scales1 is None or scales2 is None:
        raise InvalidModel("integer weights need their scales")
    if scales1.ndim == 3 and scales1.shape[2] > 1 and scales1.shape[2] * block_size != x.shape[-1]:
        raise InvalidModel(f"the scales do not fit blocks of {block_size}")
    layers = _Layer(w1, b1, scales1, zeros1, bits), _Layer(w2, b2, scales2, zeros2, bits)
    attributes["normalize_routing_weights"] = 1  # as ONNX Runtime's CPU provider does, whatever the file says
    return _mixture(ctx, x, logits, *layers, **attributes)
