"""The operators that passes add."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import INTERNAL, Array, Call, Context, Namespace, op, spread
from onnx2jax.core.dtypes import require_same_type
from onnx2jax.core.labels import Axes, labelled
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.tagged import Permutable
from onnx2jax.core.traits import zero
from onnx2jax.core.values import AsIs, NeedsHost, PreferStatic, Value, rank_of
from onnx2jax.errors import Unsupported
from onnx2jax.kernels import products
from onnx2jax.kernels.attention import Scoring, ZeroRows, attend
from onnx2jax.ops.math.activations import softmax, softmax_before_opset_13
from onnx2jax.ops.quantised.codes import as_float, stepped


@op("Carry", domain=INTERNAL, elementwise=True)
def carry(xp: Namespace, exact: Array, smooth: Array) -> Array:
    """The values of `exact` as floats, with the derivative of `smooth`."""
    exact = exact if exact.dtype == np.float64 else as_float(xp, exact)
    return stepped(xp, smooth.astype(exact.dtype), exact)


@op("RefuseGradient", domain=INTERNAL, elementwise=True)
def refuse_gradient(xp: Namespace, codes: Array, carrier: Array, *, reader: str) -> Array:
    """`codes`, unless a derivative of their carrier is asked for."""
    if xp is np:
        return codes
    unchanged = jax.custom_jvp(lambda codes, carrier: codes)

    @unchanged.defjvp
    def refuse(primals: object, tangents: object) -> NoReturn:
        raise Unsupported(
            f"{reader} passes on quantised integers, and no gradient can follow them. Dequantise "
            "before that node, or cut the model after it with compile(..., inputs=)."
        )

    return unchanged(codes, carrier)


@op("Guard", domain=INTERNAL, elementwise=True, moves=("x",))
def guard(xp: Namespace, x: Array, condition: Array, *, when: int) -> Array:
    """`x`, broadcast against `condition`, with a derivative only where that equals `when`."""
    return xp.where(condition == bool(when), x, x if xp is np else jax.lax.stop_gradient(x))


@op("IsFinite", domain=INTERNAL, elementwise=True)
def is_finite(xp: Namespace, x: Array) -> Array:
    return xp.isfinite(x)


@op("Patch", domain=INTERNAL, axes="it runs a caller's function")
def patch(
    x: AsIs[Value],
    functions: AsIs[Value],
    previous: AsIs[Value] = None,
    size: PreferStatic[Array] | None = None,
    *seen: AsIs[Value],
    tensor: str,
    names: tuple[str, ...],
) -> NoReturn:
    """The place of a function given to `Model.tap`, which `runtime.patches` applies.

    Its second output is the `previous` of the next one, which keeps them in order. `size` is `x` again
    if a shape or a branch depends on it. `names` are the file's for `seen`.
    """
    raise NeedsHost("it runs a caller's function")


@op("FoldBatchNorm", domain=INTERNAL, upcast=True, axes="it works on weights")
def fold_batch_norm(
    xp: Namespace,
    w: Array,
    scale: Array,
    shift: Array,
    mean: Array,
    variance: Array,
    b: Array | None = None,
    *,
    epsilon: float,
) -> list[Array]:
    """The kernel and bias of a convolution with the batch normalisation after it."""
    gain = scale / xp.sqrt(variance + np.asarray(epsilon, variance.dtype))
    bias = shift + gain * (-mean if b is None else b - mean)
    return [xp.asarray(w * spread(gain, 0, w.ndim), w.dtype), bias.astype(w.dtype)]


@op("After", domain=INTERNAL, axes="it only orders work")
def after(ctx: Context, scale: Array, activation: AsIs[Permutable | PaddedTensor]) -> Array:
    return products.ordered_after(ctx, scale, activation)


def _attention_axes(call: Call) -> Axes | None:
    ranks = [call.rank(name) for name in ("q", "k", "v", "bias")]
    if min(ranks[:3]) < 2 or call.get("axis") not in (-1, max(ranks[0], ranks[1], ranks[3]) - 1):
        return None
    batch = range(max(ranks) - 2)
    q, k, v = [*batch, "query", "size"], [*batch, "size", "key"], [*batch, "key", "feature"]
    inputs = labelled(call, q=q, k=k, v=v, bias=[*batch, "query", "key"], real_keys=["key"])
    return Axes(inputs, [[*batch, "query", "feature"]], strict=["size"])


@op("DotProductAttention", domain=INTERNAL, axes=_attention_axes, ignores=zero)
def dot_product_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    real_keys: Array | None = None,
    *,
    axis: int,
    flattens: bool,
    scale: float,
    zeroes_nan: bool,
) -> Array:
    """`Softmax(q @ k * scale + bias) @ v`. A padded tensor has some keys that are not real."""
    require_same_type(q, k, q if bias is None else bias)
    if not ctx.uses_buffer:  # refuses heads that `attend` would group
        jnp.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    last_axis = max(q.ndim, k.ndim, rank_of(bias)) - 1
    if min(q.ndim, k.ndim) < 2 or axis not in (-1, last_axis):  # the pattern was no attention after all
        scores = products.dense(ctx, q, k) * scale + (0 if bias is None else bias)
        weights = (softmax_before_opset_13 if flattens else softmax)(scores, axis=axis)
        return products.dense(ctx, (jnp.nan_to_num(weights) if zeroes_nan else weights).astype(v.dtype), v)
    zero_rows = ZeroRows.UNDEFINED if zeroes_nan else ZeroRows.NONE
    return attend(ctx, q, k, v, Scoring(scale, bias=bias, mask=real_keys, zero_rows=zero_rows))
