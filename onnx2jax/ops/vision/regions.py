"""Pooling over regions of interest. Each region is handled alone, and each of its axes apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Call, Context, op
from onnx2jax.core.labels import Axes, labelled
from onnx2jax.core.rounding import divide_exactly, rounded
from onnx2jax.core.values import AsIs, Static
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels.products import unfused
from onnx2jax.ops.tensor.indexing import checked


@dataclass(frozen=True)
class _Samples:
    """For each bin along one axis, the pixels that its samples read, all as `[bins, reads]`."""

    indices: Array
    weights: Array
    made: jax.Array  # false where a row is longer than the bin needs
    count: Array


def _by_region(call: Call) -> Axes:
    return Axes(labelled(call, rois=["region"], batch_indices=["region"]), [["region"]])


def _samples(start: Array, span: Array, bins: int, ratio: int, room: int, size: Array | int) -> _Samples:
    """The axis has `room` pixels, of which the first `size` are real."""
    width = divide_exactly(span, jnp.asarray(bins, span.dtype))
    count = jnp.asarray(ratio, span.dtype) if ratio > 0 else jnp.ceil(width)
    gap, begins = divide_exactly(width, jnp.maximum(count, 1)), start + width * jnp.arange(bins)[:, None]
    if ratio > 0:
        order = jnp.arange(ratio, dtype=span.dtype)
    else:
        # Samples are over half a pixel apart, so these reach from before the image to after it.
        skipped = jnp.floor((-2 - begins) / jnp.maximum(gap, 0.5)) - 1
        order = jnp.clip(skipped, 0, jnp.maximum(count - 1, 0)) + jnp.arange(2 * room + 12)
    position = begins + (order + 0.5) * gap
    made = jnp.broadcast_to(order < count, position.shape)
    inside, position = made & (position >= -1) & (position <= size), jnp.clip(position, 0, size - 1)
    low = jnp.floor(position)
    indices = jnp.concatenate([low, jnp.minimum(low + 1, size - 1)], 1).astype(np.int32)
    weights = jnp.concatenate([inside * (low + 1 - position), inside * (position - low)], 1)
    return _Samples(indices, weights, jnp.tile(made, 2), jnp.maximum(count, 1))


def _mean_of_few(x: Array, image: Array, rows: _Samples, columns: _Samples) -> Array:
    pixels = x[image, rows.indices[:, :, None, None], columns.indices]
    weights = rows.weights[:, :, None, None] * columns.weights
    return (pixels * weights[..., None]).sum((1, 3)) / (rows.count * columns.count)


def _mean_of_many(x: Array, image: Array, rows: _Samples, columns: _Samples) -> Array:
    def matrix(samples: _Samples, size: int) -> Array:
        bins = jnp.arange(len(samples.indices))[:, None]
        shares = samples.weights / samples.count
        return jnp.zeros((len(bins), size), x.dtype).at[bins, samples.indices].add(shares)

    factors = matrix(rows, x.shape[1]), x[image], matrix(columns, x.shape[2])
    return unfused(partial(jnp.einsum, "ih,hwc,jw->ijc"), *factors)


def _largest_term(x: Array, image: Array, rows: _Samples, columns: _Samples) -> Array:
    """The standard takes the maximum of the weighted corners, and not of the interpolated samples."""
    y = x[image]
    for samples in (rows, columns):
        terms = y[samples.indices] * samples.weights[..., None, None]
        y = jnp.where(samples.made[..., None, None], terms, -np.inf).max(1)
        y = jnp.where(samples.made.any(1)[:, None, None], y, 0).swapaxes(0, 1)
    return y


def _each_region(ctx: Context, pool: Callable[..., Array], x: Array, images: Array, boxes: Array) -> Array:
    """`pool(x, image, box)` works channels last. A region of no image gives NaN."""
    if x.ndim != 4 or boxes.ndim != 2 or boxes.shape != (*images.shape, 4):
        raise InvalidInput("the input must have rank 4, and each region one image and four coordinates")
    images, x = checked(jnp, ctx, images, x.shape[0]), x.transpose(0, 2, 3, 1)
    y = jax.lax.map(lambda region: pool(x, *region), (images, boxes)).transpose(0, 3, 1, 2)
    return jnp.where(((images >= 0) & (images < x.shape[0]))[:, None, None, None], y, np.nan)


def _register_roi_align(since: int, default_coordinates: str) -> Callable[..., Array]:
    @op("RoiAlign", since=since, upcast=True, axes=_by_region, positions=("batch_indices",))
    def roi_align(
        ctx: Context,
        x: Array,
        rois: Array,
        batch_indices: AsIs[Array],
        *,
        coordinate_transformation_mode: str = default_coordinates,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> Array:
        coordinates, mode = coordinate_transformation_mode.lower(), mode.lower()
        if mode not in ("avg", "max") or coordinates not in ("half_pixel", "output_half_pixel"):
            raise InvalidModel(f"there is no mode {mode!r} with coordinates {coordinates!r}")
        combine = _largest_term if mode == "max" else _mean_of_few if sampling_ratio > 0 else _mean_of_many

        def pool(x: Array, image: Array, box: Array) -> Array:
            corners = box * spatial_scale - (0.5 if coordinates == "half_pixel" else 0)
            spans = corners[2:] - corners[:2]
            spans = spans if coordinates == "half_pixel" else jnp.maximum(spans, 1)
            height, width = ctx.true_size("height", x.shape[1]), ctx.true_size("width", x.shape[2])
            rows = _samples(corners[1], spans[1], output_height, sampling_ratio, x.shape[1], height)
            columns = _samples(corners[0], spans[0], output_width, sampling_ratio, x.shape[2], width)
            return combine(x, image, rows, columns)

        return _each_region(ctx, pool, x, batch_indices, rois)

    return roi_align


ROI_ALIGN = _register_roi_align(10, "output_half_pixel"), _register_roi_align(16, "half_pixel")


def _bin_masks(first: Array, last: Array, bins: int, size: int) -> jax.Array:
    """Which pixels each bin covers, as `[bins, size]`."""
    width = divide_exactly(jnp.maximum(last - first + 1, 1), jnp.asarray(bins, first.dtype))
    edges, pixels = jnp.arange(bins + 1)[:, None] * width, jnp.arange(size) - first
    return (pixels >= jnp.floor(edges[:-1])) & (pixels < jnp.ceil(edges[1:]))


@op("MaxRoiPool", upcast=True, axes=_by_region, positions=("rois",))
def max_roi_pool(
    ctx: Context, x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    if len(pooled_shape) != 2:
        raise InvalidModel("pooled_shape must be a height and a width")
    height, width = pooled_shape

    def pool(x: Array, image: Array, box: Array) -> Array:
        left, top, right, bottom = jax.lax.round(jax.lax.stop_gradient(box) * spatial_scale)
        rows = _bin_masks(top, bottom, height, x.shape[1])
        columns = _bin_masks(left, right, width, x.shape[2])
        y = jnp.where(rows[:, :, None, None], x[image], -np.inf).max(1)
        y = jnp.where(columns[:, :, None], y[:, None], -np.inf).max(2)
        return jnp.where((rows.any(1)[:, None] & columns.any(1))[..., None], y, 0)

    return _each_region(ctx, pool, x, rois[..., 0].astype(np.int32), rois[..., 1:])


def _crop_positions(start: Array, end: Array, count: int, last_pixel: Array | int) -> Array:
    """Rounded step by step as in ONNX Runtime: the last bit decides whether one is still in the image."""
    extent = jnp.asarray(last_pixel, start.dtype)
    if count == 1:
        return rounded(rounded(0.5 * (start + end)) * extent)[None]
    first, last = rounded(start * extent), rounded(end * extent)
    gap = rounded(divide_exactly(rounded((end - start) * extent), count - 1))
    between = first + rounded(jnp.arange(1, count - 1, dtype=start.dtype) * gap)
    return jnp.concatenate([first[None], between, last[None]])


def _bilinear_crop(x: Array, image: Array, rows: Array, columns: Array) -> Array:
    def between(read: Callable[[Array], Array], position: Array) -> Array:
        low, high = read(jnp.floor(position).astype(np.int32)), read(jnp.ceil(position).astype(np.int32))
        return low + (high - low) * (position - jnp.floor(position))[..., None]

    return between(lambda row: between(lambda column: x[image, row, column], columns), rows[:, None])


def _nearest_crop(x: Array, image: Array, rows: Array, columns: Array) -> Array:
    row, column = (jax.lax.round(position).astype(np.int32) for position in (rows, columns))  # halves go up
    return x[image, row[:, None], column]


_CROPS = {"bilinear": _bilinear_crop, "nearest": _nearest_crop}


def _cropped_shape(
    x: Array, rois: Array, batch_indices: Array, crop_size: list[int], **_: object
) -> list[int]:
    return [rois.shape[0], x.shape[1], *crop_size]


@op(
    "CropAndResize",
    domain=MICROSOFT,
    upcast=True,
    axes=_by_region,
    steps=True,
    positions=("batch_indices",),
    ranks={"x": 4, "rois": 2},
    grows=_cropped_shape,
)
def crop_and_resize(
    ctx: Context,
    x: Array,
    rois: Array,
    batch_indices: AsIs[Array],
    crop_size: Static[list[int]],
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Array:
    """A box is top, left, bottom and right, where 0 is an axis's first pixel and 1 its last."""
    if mode.lower() not in _CROPS:
        raise InvalidModel(f"there is no mode {mode!r}")
    if len(crop_size) != 2 or min(crop_size) < 1:
        raise InvalidInput(f"crop_size must be a positive height and width, not {crop_size}")
    if 0 in x.shape[2:]:
        raise InvalidInput("the image has no pixels")
    last_row, last_column = ctx.true_size("height", x.shape[2]) - 1, ctx.true_size("width", x.shape[3]) - 1

    def crop(x: Array, image: Array, box: Array) -> Array:
        rows = _crop_positions(box[0], box[2], crop_size[0], last_row)
        columns = _crop_positions(box[1], box[3], crop_size[1], last_column)
        has_row, has_column = (rows >= 0) & (rows <= last_row), (columns >= 0) & (columns <= last_column)
        y = _CROPS[mode.lower()](x, image, jnp.where(has_row, rows, 0), jnp.where(has_column, columns, 0))
        return jnp.where((has_row[:, None] & has_column)[..., None], y, extrapolation_value)

    return _each_region(ctx, crop, x, batch_indices, rois)
