"""Standard operators with a bias, a scale or an activation fused in."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp

from onnx2jax.core import MICROSOFT, Array, Call, Context, Namespace, alias, forwards, op
from onnx2jax.core.labels import Axes, across, leading, product_axes
from onnx2jax.core.tagged import Permutable, as_stored, permuted, untagged
from onnx2jax.core.values import PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported, listed
from onnx2jax.kernels import products
from onnx2jax.ops.math import activations, linalg
from onnx2jax.ops.math.arithmetic import root
from onnx2jax.ops.nn import conv
from onnx2jax.ops.quantised.conv import conv_integer, dequantised_conv, qlinear_conv

_ACTIVATIONS: dict[str, Callable[..., Array]] = activations.BY_NAME | {
    "": lambda x: x,
    "Clip": lambda x, *, low, high: jnp.where(x < low, low, jnp.where(x > high, high, x)),
    "HardSwish": activations.hard_swish,
    "ParametricSoftplus": activations.parametric_softplus,
    "Selu": activations.selu,
}


def _activation(name: str, *in_order: float, **by_name: float | None) -> products.Activation:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the fused activation {name!r} is not supported")
    parameters = activations.parameters_of(_ACTIVATIONS[name])
    parameters |= dict(zip(parameters, in_order, strict=False))
    parameters |= {key: value for key, value in by_name.items() if key in parameters and value is not None}
    if missing := [key for key, value in parameters.items() if value is None]:
        raise InvalidModel(f"the fused activation {name!r} lacks its {listed(missing)}")
    return partial(_ACTIVATIONS[name], **parameters)


@op("BiasGelu", domain=MICROSOFT, elementwise=True, upcast=True, learns=("bias",))
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(x if bias is None else x + bias)


alias("Gelu", bias_gelu, MICROSOFT)


@op("FastGelu", domain=MICROSOFT, elementwise=True, upcast=True, learns=("bias",))
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(x if bias is None else x + bias, approximate="tanh")


@op("QuickGelu", domain=MICROSOFT, elementwise=True, upcast=True)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return activations.swish(x, alpha=alpha)


@op("BiasSplitGelu", domain=MICROSOFT, upcast=True, axes=across(-1), learns=("bias",))
def bias_split_gelu(x: Array, bias: Array) -> Array:
    value, gate = jnp.split(x + bias, 2, -1)
    return value * activations.gelu(gate)


@op("BiasAdd", domain=MICROSOFT, elementwise=True, learns=("bias",))
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return x + bias + skip


@op("GemmFastGelu", domain=MICROSOFT, axes=product_axes("bias"), learns=("b", "bias"))
def gemm_fast_gelu(
    ctx: Context, a: Array, b: Annotated[Array, PackedBy(products.factor)], bias: Array | None = None
) -> Array:
    return products.dense(ctx, a, b, bias, fast_gelu)


def _arranged(xp: Namespace, x: Array, transposed: int, batch_second: int) -> Array:
    """With `batch_second`, the first axis holds a matrix's rows, and the batch axes follow it."""
    if batch_second and x.ndim < 3:
        raise InvalidInput("transBatchA and transBatchB need inputs of rank 3 or more")
    x = xp.moveaxis(x, 0, -2) if batch_second else x
    return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x


def _pack_b(xp: Namespace, ctx: Context, b: Array, *, transB: int = 0, transBatchB: int = 0) -> Permutable:
    return products.pack_matrix(xp, ctx, _arranged(xp, b, transB, transBatchB))


@op("FusedMatMul", domain=MICROSOFT, **linalg.MATMUL_TRAITS)
def fused_matmul(
    ctx: Context,
    a: Array,
    b: Annotated[Array, PackedBy(_pack_b)],
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transBatchA: int = 0,
) -> Array:
    return alpha * products.dense(ctx, _arranged(jnp, a, transA, transBatchA), b)


alias("TransposeMatMul", fused_matmul, MICROSOFT)


@op("FusedGemm", domain=MICROSOFT, **linalg.GEMM_TRAITS)
@forwards(to=linalg.activated_gemm)
def fused_gemm(
    ctx: Context,
    a: Array,
    b: linalg.GemmFactor,
    c: Array | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **scaling: Any,
) -> Array:
    activate = _activation(activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)
    return linalg.activated_gemm(ctx, a, b, c, activate, **scaling)


@op("FusedConv", domain=MICROSOFT, axes=leading(1, "z"), **conv.CONV_TRAITS)
@forwards(to=conv.Geometry)
def fused_conv(
    ctx: Context,
    x: Permutable,
    w: conv.PackedFilters,
    b: Array | None = None,
    z: Permutable | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Permutable:
    y, axes = as_stored(conv.conv(ctx, x, w, b, **geometry))
    if z is not None:
        y = y + untagged(permuted(z, [axes.index(axis) for axis in range(y.ndim)]))
    return permuted(_activation(activation, *activation_params)(y), axes)


CONVOLUTIONS = (conv.conv, conv_integer, qlinear_conv, dequantised_conv, fused_conv)
"""Those whose weights have ONNX's usual layout."""


def _pair_axes(call: Call) -> Axes:
    return Axes([["row"], ["column"]], [["row", "column"]])


@op("CDist", domain=MICROSOFT, axes=_pair_axes)
def distances(ctx: Context, a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    if metric not in ("sqeuclidean", "euclidean"):
        raise Unsupported(f"the metric {metric!r} is not supported")
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidModel("A and B must be matrices")
    squares = jnp.abs((a * a).sum(1)[:, None] - 2 * products.dense(ctx, a, b.T) + (b * b).sum(1))
    return root(squares) if metric == "euclidean" else squares
