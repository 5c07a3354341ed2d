"""The gates around linear attention and shared experts, as ONNX Runtime GenAI fuses them."""

import jax

from onnx2jax.core import MICROSOFT, Array, Context, op
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.labels import across
from onnx2jax.core.traits import at_least
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products
from onnx2jax.ops.nn.normalisation import rms_normalization, widened

_GATE_ACTIVATIONS = {"silu": jax.nn.silu, "swish": jax.nn.silu, "sigmoid": jax.nn.sigmoid}


def _require_shape(shape: tuple[int, ...], **inputs: Array) -> None:
    """These operators do not broadcast."""
    for name, x in inputs.items():
        if x.shape != shape:
            raise InvalidInput(f"{name} must have the shape {list(shape)}, not {list(x.shape)}")


@op(
    "GatedAdd",
    domain=MICROSOFT,
    ranks={"x": at_least(1), "gate": at_least(1)},
    axes=across(-1, others=["y", "gate"]),
    learns=("gate_weight",),
)
def gated_add(ctx: Context, x: Array, y: Array, gate: Array, gate_weight: Array | None = None) -> Array:
    require_same_type(x, y, gate)
    _require_shape(x.shape, y=y)
    if gate_weight is not None:
        _require_shape((gate.shape[-1], 1), gate_weight=gate_weight)
        gate = jax.nn.sigmoid(widened(products.dense(ctx, gate, gate_weight))).astype(x.dtype)
    _require_shape((*x.shape[:-1], 1), gate=gate)
    return x + y * gate


@op(
    "GatedRMSNorm",
    domain=MICROSOFT,
    upcast=True,
    ranks={"x": at_least(1), "scale": 1},
    axes=across(-1, others=["gate"]),
    learns=("scale",),
)
def gated_rms_norm(
    ctx: Context, x: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = 1e-5
) -> Array:
    """The last axis holds several heads, each as long as `scale` and normalised alone."""
    if activation not in _GATE_ACTIVATIONS:
        raise InvalidModel(f"there is no activation {activation!r}")
    if not scale.size or x.shape[-1] % scale.size:
        raise InvalidInput(f"a last axis of {x.shape[-1]} does not split into heads of {scale.size}")
    _require_shape(x.shape, gate=gate)
    heads = x.reshape(*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    y, _ = rms_normalization(ctx, heads, scale, epsilon=epsilon)
    return y.reshape(x.shape) * _GATE_ACTIVATIONS[activation](gate)


@op(
    "LinearAttentionGate",
    domain=MICROSOFT,
    upcast=True,
    ranks={"a": at_least(1)},
    axes=across(-1, others=["b"]),
    learns=("dt_bias", "decay_scale"),
)
def linear_attention_gate(
    ctx: Context, a: Array, dt_bias: Array, decay_scale: Array, b: Array | None = None
) -> list[Array]:
    """The inputs `decay` and `beta` of LinearAttention."""
    _require_shape(a.shape[-1:], dt_bias=dt_bias, decay_scale=decay_scale)
    decay = decay_scale * jax.nn.softplus(a + dt_bias)
    if not ctx.wants(1):
        return [decay]
    if b is None:
        raise InvalidModel("the output beta needs the input b")
    _require_shape(a.shape, b=b)
    return [decay, jax.nn.sigmoid(b)]
