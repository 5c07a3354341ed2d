"""Rules for the operators that combine the items along an axis."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Call, Value, normalise
from onnx2jax.core.dtypes import highest, lowest
from onnx2jax.core.labels import axes_of
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.tagged import Size, Tensor, untagged
from onnx2jax.core.values import traced
from onnx2jax.ops.internal import dot_product_attention
from onnx2jax.ops.math import activations, reductions
from onnx2jax.ops.math.arithmetic import add, multiply
from onnx2jax.ops.math.linalg import matmul
from onnx2jax.ops.nn.conv import conv, conv_transpose
from onnx2jax.ops.nn.pooling import max_pool
from onnx2jax.runtime.tags.padding import base, dims, generic
from onnx2jax.runtime.tags.padding.base import NoRule, filled, rule, run_padded, sized, sizes_of
from onnx2jax.runtime.tags.padding.dims import padded_size, same, true_size, varies


@rule(reductions.arg_max, reductions.arg_min)
def _arg_extreme(call: Call) -> list[Value]:
    (y,), length = generic.follow(call), sizes_of(call.args[0])[call.get("axis")]
    if not isinstance(length, Size):
        return [y]
    # The padding can tie with the last real item.
    inside = jnp.minimum(base.with_padding(y), length.value - 1)
    return [sized(base.require_at_run_time(call, inside, length.value > 0, "the axis is empty"), sizes_of(y))]


@rule(dot_product_attention)
def _attention(call: Call) -> list[Value]:
    if axes_of(call) is None:
        return [_attention_by_steps(call)]
    keys = dims.broadcast_size([sizes_of(call.given("k"))[-1], sizes_of(call.given("v"))[-2]])
    if varies(keys):
        call = call.replaced(real_keys=sized(jnp.ones(padded_size(keys), bool), [keys]))
    return generic.follow(call)


def _attention_by_steps(call: Call) -> Tensor:
    """The rewrite cannot see ranks, so an operand may be a vector, as where attention pools some rows."""

    def step(function: Callable[..., object], *args: Tensor, **attributes: int) -> Tensor:
        return generic.follow(Call(BY_FUNCTION[function], args, attributes, call.ctx))[0]

    q, k, v, bias = map(call.given, ("q", "k", "v", "bias"))
    if call.get("zeroes_nan") or q.dtype != v.dtype:
        raise NoRule
    scores = step(multiply, step(matmul, q, k), np.array(call.get("scale"), q.dtype))
    softmax = activations.softmax_before_opset_13 if call.get("flattens") else activations.softmax
    weights = step(softmax, scores if bias is None else step(add, scores, bias), axis=call.get("axis"))
    return step(matmul, weights, v)


@rule(max_pool)
def _max_pool(call: Call) -> list[Value]:
    """Padding at the end of the batch changes no flat index."""
    batch, *others = sizes_of(call.args[0])
    if varies(*others):
        raise NoRule
    outputs = run_padded(call, call.args[0].filled(1))
    return [y if y is None else sized(y, [batch, *y.shape[1:]]) for y in outputs]


@rule(reductions.top_k)
def _top_k(call: Call) -> list[Value]:
    """Ties go to the lower index, so a real item beats the padding."""
    x, (k,), sizes = call.args[0], base.sizes_in(call, "k"), sizes_of(call.args[0])
    axis = normalise(call.get("axis"), x.ndim)
    array, length = filled(x, (lowest if call.get("largest") else highest)(x.dtype)), sizes[axis]
    if not same(k, length) and (varies(length) or padded_size(k) > padded_size(length)):
        ok = true_size(k) <= true_size(length)
        array = base.require_at_run_time(call, array, ok, "k is larger than the axis")
    sizes[axis] = Size(k.value, min(k.bound, padded_size(length))) if isinstance(k, Size) else k
    room = max(padded_size(sizes[axis]), padded_size(length))
    array = base.fitted(base.with_padding(array), [*sizes[:axis], room, *sizes[axis + 1 :]])
    return [sized(y, sizes) for y in run_padded(call, array, k=padded_size(sizes[axis]))]


@rule(conv, conv_transpose)
def _convolve(call: Call) -> list[Value]:
    """Padding of zeros is what the operator adds itself, so only the sizes need working out."""
    x, sizes = call.args[0], sizes_of(call.args[0])
    strides = call.get("strides") or [1] * (x.ndim - 2)
    transposed, same_mode = call.op.function is conv_transpose, call.get("auto_pad").startswith("SAME")
    if varies(*sizes[1:2]) or (varies(*sizes[2:]) and call.get("output_shape")):
        raise NoRule
    y = traced(untagged(run_padded(call, filled(x, 0))[0]))
    for axis, stride in enumerate(strides, 2):
        size = sizes[axis]
        if isinstance(size, Size) and (transposed or stride == 1):
            sizes[axis] = dims.affine(size, stride, y.shape[axis] - size.bound * stride)
        elif isinstance(size, Size):
            if same_mode:
                raise NoRule  # how its padding is split depends on the size
            span = dims.affine(size, 1, _slack(call, axis - 2) + stride)
            sizes[axis] = Size(true_size(span) // stride, y.shape[axis])
    return [sized(y, sizes)]


def _slack(call: Call, index: int) -> int:
    """A convolution's own padding along a spatial axis, less the extent of its kernel."""
    kernel = call.args[1].shape[2:]
    pads = call.get("pads") if call.get("auto_pad") != "VALID" else None
    gap = (call.get("dilations") or [1] * len(kernel))[index]
    return sum((pads or [])[index :: len(kernel)]) - ((kernel[index] - 1) * gap + 1)
