"""Images read at computed positions, and Col2Im, which adds patches back into one."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Ints, Namespace, Window, op, spread
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import leading
from onnx2jax.core.traits import at_least
from onnx2jax.core.values import Static
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products
from onnx2jax.kernels.halves import as_factor

Taps = list[tuple[Array, Array | int]]
"""Whole positions along one axis, still as floats, each with its weight."""
Gap = TypeVar("Gap", bound=Array)


def _nearest(position: Array) -> Taps:
    return [(jnp.round(position), 1)]


def _linear(position: Array) -> Taps:
    low = jnp.floor(position)
    return [(low, low + 1 - position), (low + 1, position - low)]


def cubic_weight(xp: Namespace, gap: Gap, a: float = -0.75) -> Gap:
    """Keys's kernel at a distance of `gap`, which is not negative."""
    far = xp.where(gap < 2, ((a * gap - 5 * a) * gap + 8 * a) * gap - 4 * a, 0)
    return xp.where(gap <= 1, ((a + 2) * gap - (a + 3)) * gap * gap + 1, far)


def _cubic(position: Array) -> Taps:
    low = jnp.floor(position)
    gaps = [position - low + 1, position - low, low + 1 - position, low + 2 - position]
    return [(low + step, cubic_weight(jnp, gap)) for step, gap in enumerate(gaps, -1)]


_MODES = {"nearest": _nearest, "linear": _linear, "bilinear": _linear, "cubic": _cubic, "bicubic": _cubic}


def _reflected(index: Array, size: Array | int, align_corners: int) -> Array:
    period = jnp.maximum(2 * size - 2, 1) if align_corners else 2 * size
    index = index % period
    return jnp.where(index < size, index, period - index - (not align_corners))


def _blend(x: jax.Array, taps: Sequence[Taps]) -> Array:
    """Reads `x[batch, *spatial, channels]` at `[batch, *points]`. Outside it there are zeros."""
    sizes, rank = x.shape[1:-1], taps[0][0][0].ndim
    batch, terms = spread(jnp.arange(x.shape[0]), 0, rank), []
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        axes = list(zip(indices, sizes, strict=True))
        inside = functools.reduce(operator.and_, ((i >= 0) & (i < size) for i, size in axes))
        nearest = (jnp.clip(i, 0, size - 1).astype(np.int32) for i, size in axes)
        pixels = x.at[batch, *nearest].get(mode="clip")
        weight = jnp.asarray(math.prod(weights), x.dtype)
        terms.append(jnp.where(inside[..., None], pixels * weight[..., None], 0))
    return sum(terms[1:], terms[0])


@op("GridSample", since=16, upcast=True, axes=leading(1, "grid"))
def grid_sample(
    ctx: Context,
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    if mode not in _MODES or padding_mode not in ("zeros", "border", "reflection"):
        raise InvalidModel(f"there is no mode {mode!r} with padding_mode {padding_mode!r}")
    if x.ndim < 3 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise InvalidInput("the grid must have the image's rank and batch, and one coordinate for each axis")
    taps = []
    for axis, unit in enumerate(jnp.unstack(grid, axis=-1)[::-1]):
        size = ctx.true_size(f"size {axis}", x.shape[2 + axis])
        along = _MODES[mode]((unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2)
        if padding_mode == "border":
            along = [(jnp.clip(index, 0, size - 1), weight) for index, weight in along]
        if padding_mode == "reflection":
            along = [(_reflected(index, size, align_corners), weight) for index, weight in along]
        taps.append(along)
    image = x if is_float(x.dtype) or mode == "nearest" else x.astype(grid.dtype)
    return jnp.moveaxis(_blend(jnp.moveaxis(image, 1, -1), taps), -1, 1).astype(x.dtype)


@op(
    "AffineGrid",
    since=20,
    upcast=True,
    grows=lambda theta, size, **_: [*size[:1], *size[2:]],
    axes="its input of sizes fixes every axis, the batch too",
)
def affine_grid(ctx: Context, theta: Array, size: Static[list[int]], *, align_corners: int = 0) -> Array:
    rank = len(size) - 2
    if theta.shape != (expected := (*size[:1], rank, rank + 1)):
        raise InvalidInput(f"theta must have the shape {list(expected)}")
    columns = theta.reshape(size[0], *[1] * rank, rank, rank + 1)
    grid = columns[..., rank]
    for axis, length in enumerate(size[2:]):
        at, count = jnp.arange(length, dtype=theta.dtype), ctx.true_size(f"size {axis}", length)
        if align_corners:
            unit = 1 - 2 * (count - 1 - at) / jnp.maximum(count - 1, 1)
        else:
            unit = (2 * at + 1) / jnp.maximum(count, 1) - 1
        grid = grid + spread(unit, axis + 1, rank + 2) * columns[..., rank - 1 - axis]
    return grid


def _window_positions(window: Window, counts: Sequence[int]) -> list[Array]:
    """For each spatial axis, where every tap of every window lies, as `[*kernel, *windows]`."""
    rank = len(counts)
    return [
        spread(jnp.arange(window.kernel[axis]) * window.dilations[axis], axis, 2 * rank)
        + spread(jnp.arange(count) * window.strides[axis] - window.pads[axis][0], rank + axis, 2 * rank)
        for axis, count in enumerate(counts)
    ]


@op(
    "DeformConv",
    since=19,
    ranks={"x": at_least(3)},
    positive=("group", "offset_group"),
    axes=leading(1, "offset", "mask"),
    learns=("weight", "bias"),
)
def deform_conv(
    ctx: Context,
    x: Array,
    weight: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[2:]:
        raise InvalidModel(f"kernel_shape is {list(kernel_shape)}, which is not the weight's")
    dtype, working = x.dtype, jnp.promote_types(x.dtype, np.float32)
    x, offset = x.astype(working), offset.astype(working)
    (batch, channels, *sizes), window = x.shape, Window.of(weight.shape[2:], strides, dilations, pads)
    counts, area = window.output_sizes(sizes), math.prod(window.kernel)
    if offset.shape != (expected := (batch, offset_group * area * len(sizes), *counts)):
        raise InvalidInput(f"offset must have the shape {list(expected)}")
    points = (batch * offset_group, *window.kernel, *counts)
    shifts = jnp.unstack(offset.reshape(points[0], area, len(sizes), *counts), axis=2)
    bases = _window_positions(window, counts)
    taps = [_linear(shift.reshape(points) + base) for shift, base in zip(shifts, bases, strict=True)]
    patches = _blend(jnp.moveaxis(x.reshape(points[0], channels // offset_group, *sizes), 1, -1), taps)
    patches = patches if mask is None else patches * mask.reshape(*points, 1)
    patches = jnp.moveaxis(patches, -1, 1).reshape(batch, group, weight.shape[1] * area, math.prod(counts))
    filters = weight.reshape(group, weight.shape[0] // group, weight.shape[1] * area)
    y = products.einsum(ctx, "gok,ngkp->ngop", as_factor(ctx, filters, dtype), as_factor(ctx, patches, dtype))
    y = y.reshape(batch, weight.shape[0], *counts)
    return (y if bias is None else y + spread(bias, 1, y.ndim)).astype(dtype)


@op(
    "Col2Im",
    since=18,
    upcast=True,
    ranks={"x": 3},
    grows=lambda x, image_shape, *_, **__: [x.shape[0], *image_shape],
    axes=leading(1),
)
def col2im(
    x: Array,
    image_shape: Static[list[int]],
    block_shape: Static[list[int]],
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    window, area = Window.of(block_shape, strides, dilations, pads), math.prod(block_shape)
    if len(image_shape) != len(block_shape):
        raise InvalidInput("image_shape and block_shape must be equally long")
    counts = window.output_sizes(image_shape)
    if x.shape[1] % area or x.shape[2] != math.prod(counts):
        raise InvalidInput(f"the input must be [batch, channels * {area}, {math.prod(counts)}]")
    image = jnp.zeros((x.shape[0], x.shape[1] // area, *image_shape), x.dtype)
    patches = x.reshape(*image.shape[:2], *block_shape, *counts)
    places = image.at[:, :, *_window_positions(window, counts)]
    return places.add(patches, mode="drop", wrap_negative_indices=False)
