"""Rules for the operators that combine the items along an axis."""

from typing import Any

import jax.numpy as jnp

from onnx2jax.core.axes import normalise
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import highest, lowest
from onnx2jax.core.tagged import Size, untagged
from onnx2jax.core.values import Value, traced
from onnx2jax.ops.internal import dot_product_attention
from onnx2jax.ops.math import reductions
from onnx2jax.ops.nn.conv import conv, conv_transpose
from onnx2jax.ops.nn.pooling import max_pool
from onnx2jax.runtime.tags.padding import generic
from onnx2jax.runtime.tags.padding.base import (
    NoRule,
    affine,
    broadcast_size,
    filled,
    fitted,
    padded_size,
    require_at_run_time,
    rule,
    run_padded,
    same,
    sized,
    sizes_in,
    sizes_of,
    true_size,
    varies,
    with_padding,
)


@rule(reductions.arg_max, reductions.arg_min)
def _arg_extreme(call: Call) -> list[Value]:
    (y,), length = generic.follow(call), sizes_of(call.args[0])[call.get("axis")]
    if not varies(length):
        return [y]
    inside = jnp.minimum(with_padding(y), length.value - 1)  # the padding can tie with the last real item
    return [sized(require_at_run_time(call, inside, length.value > 0, "the axis is empty"), sizes_of(y))]


@rule(dot_product_attention)
def _attention(call: Call) -> list[Value]:
    sizes = sizes_of(call.given("k"))[-1], sizes_of(call.given("v"))[-min(call.rank("v"), 2)]
    keys = broadcast_size(sizes)
    return generic.follow(
        call.replaced(real_keys=sized(jnp.ones(padded_size(keys), bool), [keys])) if varies(keys) else call
    )


@rule(max_pool)
def _max_pool(call: Call) -> list[Value]:
    """Padding at the end of the batch changes no flat index."""
    batch, *others = sizes_of(call.args[0])
    if varies(*others):
        raise NoRule
    return [
        y if y is None else sized(y, [batch, *y.shape[1:]]) for y in run_padded(call, call.args[0].filled(1))
    ]


@rule(reductions.top_k)
def _top_k(call: Call) -> list[Any]:
    """Ties go to the lower index, so a real item beats the padding."""
    x, (k,), sizes = call.args[0], sizes_in(call, "k"), sizes_of(call.args[0])
    axis = normalise(call.get("axis"), x.ndim)
    array, length = filled(x, (lowest if call.get("largest") else highest)(x.dtype)), sizes[axis]
    if not same(k, length) and (varies(length) or padded_size(k) > length):
        array = require_at_run_time(
            call, array, true_size(k) <= true_size(length), "k is larger than the axis"
        )
    sizes[axis] = Size(k.value, min(k.bound, padded_size(length))) if varies(k) else k
    array = fitted(
        array, [*sizes[:axis], max(padded_size(sizes[axis]), padded_size(length)), *sizes[axis + 1 :]]
    )
    return [sized(y, sizes) for y in run_padded(call, array, k=padded_size(sizes[axis]))]


@rule(conv, conv_transpose)
def _convolve(call: Call) -> list[Any]:
    """Padding of zeros is what the operator adds itself, so only the sizes need working out."""
    x, sizes = call.args[0], sizes_of(call.args[0])
    strides = call.get("strides") or [1] * (x.ndim - 2)
    transposed, same_mode = call.op.function is conv_transpose, call.get("auto_pad").startswith("SAME")
    if varies(*sizes[1:2]) or (varies(*sizes[2:]) and call.get("output_shape")):
        raise NoRule
    y = traced(untagged(run_padded(call, filled(x, 0))[0]))
    for axis, stride in enumerate(strides, 2):
        size = sizes[axis]
        if varies(size) and (transposed or stride == 1):
            sizes[axis] = affine(size, stride, y.shape[axis] - size.bound * stride)
        elif varies(size):
            if same_mode:
                raise NoRule  # how its padding is split depends on the size
            sizes[axis] = Size(
                affine(size, 1, _slack(call, axis - 2) + stride).value // stride, y.shape[axis]
            )
    return [sized(y, sizes)]


def _slack(call: Call, index: int) -> int:
    """A convolution's own padding along a spatial axis, less the extent of its kernel."""
    kernel = call.args[1].shape[2:]
    pads = call.get("pads") if call.get("auto_pad") != "VALID" else None
    gap = (call.get("dilations") or [1] * len(kernel))[index]
    return sum((pads or [])[index :: len(kernel)]) - ((kernel[index] - 1) * gap + 1)
