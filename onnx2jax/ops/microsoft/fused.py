"""Standard operators with a bias, a scale or an activation fused in."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import INTERNAL, MICROSOFT, Array, Call, Context, Namespace, Node, alias, forwards, op
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.labels import Axes, across, labelled, leading, product_axes
from onnx2jax.core.tagged import Permutable, Tensor
from onnx2jax.core.values import PackedBy
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported, listed
from onnx2jax.kernels import products, windows
from onnx2jax.kernels.finishing import Activation, Curve, KnownActivation, finished
from onnx2jax.ops.math import activations, linalg
from onnx2jax.ops.math.arithmetic import clip, root
from onnx2jax.ops.nn import conv
from onnx2jax.ops.quantised.conv import conv_integer, dequantised_conv, qlinear_conv


def _clip(x: Array, *, low: float, high: float) -> Array:
    return clip(jnp, x, jnp.asarray(low, x.dtype), jnp.asarray(high, x.dtype))


def _gelu(x: Array) -> Array:
    return activations.gelu(x)


def _gelu_by_tanh(x: Array) -> Array:
    return activations.gelu(x, approximate="tanh")


_ACTIVATIONS: dict[str, Callable[..., Array]] = activations.BY_NAME | {
    "Clip": _clip,
    "FastGelu": _gelu_by_tanh,
    "Gelu": _gelu,
    "HardSwish": activations.hard_swish,
    "ParametricSoftplus": activations.parametric_softplus,
    "Selu": activations.selu,
    "Swish": activations.swish,
}

# The curve that equals an activation, and the values that it gets before the activation's own parameters.
_CURVES: dict[str, tuple[Curve, tuple[float, ...]]] = {
    "Clip": (Curve.CLIP, ()),
    "FastGelu": (Curve.GELU_BY_TANH, ()),
    "Gelu": (Curve.GELU, ()),
    "HardSwish": (Curve.HARD_SWISH, (1 / 6, 0.5)),
    "LeakyRelu": (Curve.LEAKY, ()),
    "Relu": (Curve.CLIP, (0.0, math.inf)),
    "Swish": (Curve.SWISH, ()),
}


def _activation(name: str, *in_order: float, **by_name: float | None) -> Activation | None:
    if not name:
        return None
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the fused activation {name!r} is not supported")
    parameters = activations.parameters_of(_ACTIVATIONS[name])
    parameters |= dict(zip(parameters, in_order, strict=False))
    parameters |= {key: value for key, value in by_name.items() if key in parameters and value is not None}
    given = {key: value for key, value in parameters.items() if value is not None}
    if missing := [key for key in parameters if key not in given]:
        raise InvalidModel(f"the fused activation {name!r} lacks its {listed(missing)}")
    if name not in _CURVES:
        return partial(_ACTIVATIONS[name], **given)
    curve, fixed = _CURVES[name]
    function, keeps_slope = _ACTIVATIONS[name], name == "Relu"
    return KnownActivation(
        function, tuple(given.items()), curve, *fixed, *given.values(), keeps_slope=keeps_slope
    )


def fused_activation_of(node: Node, constants: Mapping[str, np.ndarray]) -> dict[str, object] | None:
    """The attributes that make a fused operator do what this node does, if a kernel has its curve."""
    if node.is_a(clip):
        limit = float(np.finfo(np.float32).max)
        bounds = [
            constants.get(node.input(name)) if node.input(name) else node.attributes.get(name, omitted)
            for name, omitted in (("min", -limit), ("max", limit))
        ]
        numbers = [float(np.ravel(x)[0]) for x in bounds if x is not None and np.size(x) == 1]
        return {"activation": "Clip", "activation_params": numbers} if len(numbers) == 2 else None
    if node.is_a(activations.gelu):
        name = {"none": "Gelu", "tanh": "FastGelu"}.get(node.get("approximate"))
    else:
        name = next((name for name in _CURVES if node.is_a(_ACTIVATIONS[name])), None)
    if name is None:
        return None
    return {
        "activation": name,
        "activation_params": list(map(node.get, activations.parameters_of(_ACTIVATIONS[name]))),
    }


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


def _pack_b(xp: Namespace, ctx: Context, b: Array, *, transB: int = 0, transBatchB: int = 0) -> Tensor:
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


def _dense_axes(call: Call) -> Axes:
    leading_axes = range(max(map(call.rank, ("a", "bias", "residual"))) - 1)
    result, matrix = [*leading_axes, "column"], ["inner", "column"][:: -1 if call.get("transB") else 1]
    inputs = labelled(call, a=[*leading_axes, "inner"], b=matrix, bias=result, residual=result)
    return Axes(inputs, [result], strict=["inner"])


@op("Dense", domain=INTERNAL, **linalg.MATMUL_TRAITS | {"axes": _dense_axes})
def dense_layer(
    ctx: Context,
    a: Array,
    b: linalg.GemmFactor,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Array:
    """A product with a stored matrix, and the sums and the activation that followed it in the graph."""
    require_same_type(products.factor(jnp, ctx, a), b)
    require_same_type(a, *(term for term in (bias, residual) if term is not None))
    return products.dense(ctx, a, b, bias, _activation(activation, *activation_params), residual)


@op("Finish", domain=INTERNAL, elementwise=True)
def finish(y: Array, z: Array, *, activation: str = "", activation_params: Sequence[float] = ()) -> Array:
    """What `fused_conv` does after its convolution."""
    require_same_type(y, z)
    return finished(y, None, _activation(activation, *activation_params), z)


def _fused_conv_axes(call: Call) -> Axes | None:
    if call.rank("z") > call.rank("x"):
        return None
    return leading(1, *["z"] * (call.rank("z") == call.rank("x")))(call)


@op("FusedConv", domain=MICROSOFT, axes=_fused_conv_axes, **conv.CONV_TRAITS)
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
    if z is not None:
        require_same_type(x, z)
    own = conv.Geometry(**geometry)
    window, activate = own.window(x.shape, w.shape), _activation(activation, *activation_params)
    return windows.convolve(ctx, x, w, b, window, own.group, activate, z)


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
