"""Rules for the primitives that combine items: reductions, running totals, products and windows."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from onnx2jax.core import Array
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.traits import MAXIMUM, MINIMUM, SUM
from onnx2jax.ops.math import linalg, reductions
from onnx2jax.ops.nn.conv import conv
from onnx2jax.pulse.saving.glue import is_prefix, working_type
from onnx2jax.pulse.saving.jaxprs import Translator, expressed, rule, type_of
from onnx2jax.pulse.saving.marking import written
from onnx2jax.pulse.saving.nodes import Edge

_REDUCTIONS = {
    "reduce_sum": reductions.reduce_sum,
    "reduce_prod": reductions.reduce_product,
    **dict.fromkeys(["reduce_max", "reduce_or"], reductions.reduce_max),
    **dict.fromkeys(["reduce_min", "reduce_and"], reductions.reduce_min),
}
_RUNNING = {
    "cumprod": jnp.multiply,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
    "cumlogsumexp": jnp.logaddexp,
}
_WINDOWS = {
    "reduce_window_sum": SUM,
    "reduce_window_max": MAXIMUM,
    "reduce_window_min": MINIMUM,
}


@rule(*_REDUCTIONS)
def _reduce(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge | None:
    name, (shape, dtype) = eqn.primitive.name, type_of(eqn.outvars[0])
    if not x.size or (name in ("reduce_or", "reduce_and") and dtype != np.bool_):
        return None
    if x.size == math.prod(shape):
        return g.reshape(x, shape)
    x, axes = g.cast(x, working_type(dtype)), g.integers(eqn.params["axes"])
    return g.cast(g.one(_REDUCTIONS[name], shape, x.dtype, x, axes, keepdims=0), dtype)


@rule("argmax", "argmin")
def _arg_extreme(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    (shape, dtype), is_max = type_of(eqn.outvars[0]), eqn.primitive.name == "argmax"
    if is_max and x.ndim == 1 and x.dtype == bool and is_prefix(x):
        return g.constant(0, dtype)
    function, x = reductions.arg_max if is_max else reductions.arg_min, g.cast(x, working_type(x.dtype))
    return g.cast(g.one(function, shape, np.int64, x, axis=eqn.params["axes"][0], keepdims=0), dtype)


@rule("cumsum")
def _cumsum(g: Translator, eqn: JaxprEqn, x: Edge) -> Edge:
    y, axis = g.cast(x, working_type(x.dtype)), g.constant(eqn.params["axis"], np.int64)
    return g.cast(
        g.one(reductions.cum_sum, y.shape, y.dtype, y, axis, reverse=int(eqn.params["reverse"])), x.dtype
    )


@expressed(*_RUNNING)
def _running(eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    """Each round doubles the items that a result covers."""
    axis, combine, reach = eqn.params["axis"], _RUNNING[eqn.primitive.name], 1
    x = jnp.flip(x, axis) if eqn.params["reverse"] else x
    while reach < x.shape[axis]:
        done, rest = jnp.split(x, [reach], axis)
        x = jnp.concatenate([done, combine(lax.slice_in_dim(x, 0, -reach, axis=axis), rest)], axis)
        reach *= 2
    return jnp.flip(x, axis) if eqn.params["reverse"] else x


@expressed("dot_general")
def _product(eqn: JaxprEqn, a: jax.Array, b: jax.Array) -> jax.Array:
    (a_summed, b_summed), (a_batch, b_batch) = eqn.params["dimension_numbers"]
    shape, dtype = type_of(eqn.outvars[0])
    if not (a.size and b.size):
        return jnp.zeros(shape, dtype)
    rows = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    columns = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    batch, inner, working = (
        shape[: len(a_batch)],
        math.prod(a.shape[i] for i in a_summed),
        working_type(dtype),
    )
    a = a.transpose(*a_batch, *rows, *a_summed).reshape(*batch, -1, inner).astype(working)
    b = b.transpose(*b_batch, *b_summed, *columns).reshape(*batch, inner, -1).astype(working)
    return written(linalg.matmul, (*a.shape[:-1], b.shape[-1]), working, a, b).reshape(shape).astype(dtype)


@rule("conv_general_dilated")
def _convolve(g: Translator, eqn: JaxprEqn, *inputs: Edge) -> list[Edge] | None:
    params, (shape, dtype) = eqn.params, type_of(eqn.outvars[0])
    if params["batch_group_count"] > 1 or not is_float(dtype) or dtype == np.float64:
        return None

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        x_axes, w_axes, y_axes = params["dimension_numbers"]
        widths = [
            (*pair, apart - 1) for pair, apart in zip(params["padding"], params["lhs_dilation"], strict=True)
        ]
        x = lax.pad(x.transpose(x_axes).astype(np.float32), np.float32(0), [(0, 0, 0), (0, 0, 0), *widths])
        y = written(
            conv,
            [shape[axis] for axis in y_axes],
            np.float32,
            x,
            w.transpose(w_axes).astype(np.float32),
            strides=list(params["window_strides"]),
            dilations=list(params["rhs_dilation"]),
            group=params["feature_group_count"],
        )
        return y.transpose(np.argsort(y_axes)).astype(dtype)

    return g.traced(convolve, *inputs)


@expressed(*_WINDOWS)
def _pool(eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    params, monoid, shape = eqn.params, _WINDOWS[eqn.primitive.name], type_of(eqn.outvars[0])[0]
    widths = [
        (*pair, apart - 1) for pair, apart in zip(params["padding"], params["base_dilation"], strict=True)
    ]
    x = lax.pad(x, monoid.neutral(x.dtype), widths)
    geometry = zip(
        params["window_dimensions"], params["window_strides"], params["window_dilation"], strict=True
    )
    for axis, (width, stride, dilation) in enumerate(geometry):
        starts = range(0, width * dilation, dilation)
        taps = (lax.slice_in_dim(x, at, at + (shape[axis] - 1) * stride + 1, stride, axis) for at in starts)
        x = jnp.asarray(functools.reduce(monoid.combine, list[Array](taps)))
    return x
