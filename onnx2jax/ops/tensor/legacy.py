"""Experimental operators that left the standard at opset 10, and that ONNX Runtime still runs."""

from collections.abc import Sequence

import jax.numpy as jnp

from onnx2jax.core import Array, alias, op, spread
from onnx2jax.core.labels import across, leading
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.tensor.shape import identity
from onnx2jax.ops.tensor.slicing import slice_

alias("DynamicSlice", slice_)
alias("MemcpyFromHost", identity)
alias("MemcpyToHost", identity)


@op("Scale", elementwise=True)
def scale_(x: Array, *, scale: float = 1.0) -> Array:
    return scale * x


@op("ImageScaler", axes=across(1))
def image_scaler(x: Array, *, bias: Sequence[float] = (0.0,), scale: float = 1.0) -> Array:
    return scale * x + spread(jnp.array(bias, x.dtype), 1, x.ndim)


@op("Crop", ranks={"x": 4}, axes=leading(2), moves=("x",))
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] | None = None) -> Array:
    """`border` is left, top, right and bottom; `scale` is the height and width to keep."""
    if len(border) != 4 or (scale and len(scale) != 2):
        raise InvalidModel("border must have 4 items, and scale 2")
    (_, _, height, width), (left, top, right, bottom) = x.shape, border
    rows, columns = scale or (height - top - bottom, width - left - right)
    if min(*border, rows, columns) < 0 or top + rows > height or left + columns > width:
        raise InvalidInput("the crop does not fit the image")
    return x[:, :, top : top + rows, left : left + columns]
