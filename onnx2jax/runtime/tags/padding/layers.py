"""Rules for the operators that combine the items along an axis."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from onnx2jax.core.axes import normalise
from onnx2jax.core.call import Call
from onnx2jax.core.dtypes import highest, lowest
from onnx2jax.core.tagged import Padded, Size, untagged
from onnx2jax.core.values import traced
from onnx2jax.ops.nn.normalisation import is_training
from onnx2jax.runtime.tags.padding.base import (
    Dim,
    NoRule,
    affine,
    broadcast_dims,
    dims,
    filled,
    fitted,
    items,
    matched,
    provided,
    room,
    rule,
    run,
    same,
    sized,
    stretched,
    true,
    varies,
)
from onnx2jax.runtime.tags.padding.measures import product

_LOW = ("ReduceMax", "ReduceLogSumExp", "ArgMax", "Softmax", "LogSoftmax", "Hardmax")
_HIGH = ("ReduceMin", "ArgMin")


def _neutral(name: str, dtype: Any) -> Any:
    """The item that an operator does not notice."""
    return lowest(dtype) if name in _LOW else highest(dtype) if name in _HIGH else int(name.endswith("Prod"))


def _without(sizes: list[Dim], axes: set[int], keepdims: int) -> list[Dim]:
    return [1 if axis in axes else size for axis, size in enumerate(sizes) if keepdims or axis not in axes]


@rule("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
@rule("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def _reduce(call: Call) -> list[Any]:
    x = call.args[0]
    given = call.get("axes") or (() if call.get("noop_with_empty_axes") else range(x.ndim))
    axes, array = {normalise(axis, x.ndim) for axis in given}, filled(x, _neutral(call.op.name, x.dtype))
    count = product([dims(x)[axis] for axis in axes])
    if varies(count):
        call = dataclasses.replace(call, ctx=dataclasses.replace(call.ctx, real_count=count.value))
    return [sized(run(call, array)[0], _without(dims(x), axes, call.get("keepdims", 1)))]


@rule("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> list[Any]:
    x = call.args[0]
    axis = normalise(call.get("axis", 0), x.ndim)
    (y,), length = run(call, x.filled(_neutral(call.op.name, x.dtype))), dims(x)[axis]
    if varies(length):  # the padding can tie with the last real item
        y = provided(call, jnp.minimum(y, length.value - 1), length.value > 0, "the axis is empty")
    return [sized(y, _without(dims(x), {axis}, call.get("keepdims", 1)))]


@rule("Softmax", "LogSoftmax", "Hardmax", "CumSum", "CumProd", "LpNormalization")
def _along_an_axis(call: Call) -> list[Any]:
    x = call.args[0]
    return [sized(run(call, filled(x, _neutral(call.op.name, x.dtype)))[0], dims(x))]


@rule("TopK")
def _top_k(call: Call) -> list[Any]:
    """Ties go to the lower index, so a real item beats the padding."""
    x, (k,), sizes = call.args[0], items(call, "k"), dims(call.args[0])
    axis = normalise(call.get("axis", -1), x.ndim)
    array, length = filled(x, (lowest if call.get("largest", 1) else highest)(x.dtype)), sizes[axis]
    if not same(k, length) and (varies(length) or room(k) > length):
        array = provided(call, array, true(k) <= true(length), "k is larger than the axis")
    sizes[axis] = Size(k.value, min(k.bound, room(length))) if varies(k) else k
    array = fitted(array, [*sizes[:axis], max(room(sizes[axis]), room(length)), *sizes[axis + 1 :]])
    return [sized(y, sizes) for y in run(call, array, k=room(sizes[axis]))]


@rule("MatMul")
def _matmul(call: Call) -> list[Any]:
    a, b = call.args
    if not (a.ndim and b.ndim):
        raise NoRule
    rows, columns = dims(a)[-2:-1], dims(b)[-1:] if b.ndim > 1 else []
    inner, batch = dims(b)[-min(b.ndim, 2)], broadcast_dims(dims(a)[:-2], dims(b)[:-2])
    a = stretched(call, matched(call, a, [*dims(a)[:-1], inner]), [*batch, *rows, inner])
    b = stretched(call, b, [*batch, inner, *columns])
    return [sized(run(call, filled(a, 0), filled(b, 0))[0], [*batch, *rows, *columns])]


def _item_by_item(call: Call, free: int) -> list[Any]:
    """For an operator that treats each item of its first `free` axes alone, and keeps those axes."""
    x = call.args[0]
    if varies(*dims(x)[free:]) or not isinstance(x, Padded):
        raise NoRule
    outputs = run(call, x.filled(1))
    return [y if y is None else sized(y, [*dims(x)[:free], *y.shape[free:]]) for y in outputs]


@rule("Gemm")
def _gemm(call: Call) -> list[Any]:
    c = call.get("c")
    if call.get("transA") or (c is not None and c.ndim == 2 and not same(dims(c)[0], 1)):
        raise NoRule
    return _item_by_item(call, 1)


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_normalization(call: Call) -> list[Any]:
    x = call.args[0]
    axis = normalise(call.get("axis", -1), x.ndim)
    if any(other is not None and other.ndim > x.ndim - axis for other in call.args[1:]):
        raise NoRule
    return _item_by_item(call, axis)


@rule("BatchNormalization")
def _batch_normalization(call: Call) -> list[Any]:
    x = call.args[0]
    if is_training(call.ctx.outputs, call.get("training_mode")) or varies(
        *dims(x)[1 : 1 + call.args[1].ndim]
    ):
        raise NoRule
    return [sized(run(call, filled(x, 0))[0], dims(x))]


@rule("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
@rule("InstanceNormalization", "GroupNormalization")
def _per_example(call: Call) -> list[Any]:
    return _item_by_item(call, 1)


@rule("RoiAlign")
def _roi_align(call: Call) -> list[Any]:
    x, regions, batches = call.args
    batches = matched(call, batches, dims(regions)[:1])
    (y,) = run(call, x, filled(regions, 0), filled(batches, 0))
    return [sized(y, [dims(regions)[0], *y.shape[1:]])]


@rule("Conv", "ConvTranspose")
def _convolve(call: Call) -> list[Any]:
    """Padding of zeros is what the operator adds itself, so only the sizes need working out."""
    x, sizes = call.args[0], dims(call.args[0])
    strides = call.get("strides") or [1] * (x.ndim - 2)
    transposed, same_mode = call.op.name == "ConvTranspose", call.get("auto_pad", "").startswith("SAME")
    if varies(*sizes[1:2]) or (varies(*sizes[2:]) and call.get("output_shape")):
        raise NoRule
    y = traced(untagged(run(call, filled(x, 0))[0]))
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
