"""Resize and Upsample: one axis at a time, from tables of source indices and weights."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import Array, alias, forwards, normalise_all, op, spread
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.values import Static, is_symbolic
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported
from onnx2jax.ops.vision.sampling import cubic_weight

_F = np.float32  # ONNX Runtime finds positions in float32, and ties fall as its rounding has them
_TIE = 1e-6  # and it counts a position this near to a half as a tie
_FOR_THE_WHOLE = "its sizes and scales are for the whole tensor"

Region: TypeAlias = tuple[float, float]
"""Where the result starts and ends along an axis, in fractions of the input's length."""


@dataclass(frozen=True)
class Sampling:
    """How each output item is drawn from the input."""

    mode: str = "nearest"
    coordinates: str = "asymmetric"
    nearest_mode: str = "floor"
    _: KW_ONLY
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def positions(self, length: int, size: int, scale: float, roi: Region = (0, 1)) -> np.ndarray:
        """Where each of `size` outputs lies among `length` inputs."""
        at, ratio, last = np.arange(size, dtype=_F), _F(scale), _F(length - 1)
        match self.coordinates:
            case "asymmetric":
                return at / ratio
            case "half_pixel":
                return (at + _F(0.5)) / ratio - _F(0.5)
            case "pytorch_half_pixel":
                return (at + _F(0.5)) / ratio - _F(0.5) if size > 1 else at
            case "half_pixel_symmetric":
                offset = _F(length) / 2 * (1 - _F(size) / (ratio * _F(length)))
                return (offset + (at.astype(float) + 0.5) / ratio - 0.5).astype(_F)
            case "tf_half_pixel_for_nn":
                return (at + _F(0.5)) / ratio
            case "align_corners":
                return at * last / _F(size - 1) if size > 1 else at
            case "tf_crop_and_resize":
                start, end = map(_F, roi)
                if size > 1:
                    return start * last + at * (end - start) * last / _F(size - 1)
                return at + (start + end) / 2 * last
        raise InvalidModel(f"there is no coordinate_transformation_mode {self.coordinates!r}")

    def nearest(self, positions: np.ndarray, scale: float) -> np.ndarray:
        match self.nearest_mode:
            case "floor":
                return np.floor(positions)
            case "ceil":
                return np.ceil(positions)
            case "round_prefer_floor":
                return np.ceil(positions.astype(float) - 0.5 - _TIE)
            case "round_prefer_ceil":
                return np.floor(positions.astype(float) + 0.5 + _TIE)
            case "before_opset_11":
                return np.ceil(positions) if scale < 1 else np.floor(positions)
        raise InvalidModel(f"there is no nearest_mode {self.nearest_mode!r}")

    def taps(self, positions: np.ndarray, length: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """For each output, the inputs that it blends and their weights."""
        if self.mode not in ("linear", "bilinear", "cubic"):
            raise InvalidModel(f"there is no mode {self.mode!r}")
        squeeze = min(scale, 1) if self.antialias else 1
        is_cubic = self.mode == "cubic"
        reach = math.ceil((2 if is_cubic else 1) / squeeze)
        indices = np.floor(positions).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
        gap = np.abs(indices - positions[:, None].astype(float)) * squeeze
        weights = cubic_weight(np, gap, self.cubic_coeff_a) if is_cubic else np.maximum(1 - gap, 0)
        if self.exclude_outside:
            weights = np.where((indices < 0) | (indices >= length), 0, weights)
        total = weights.sum(1, keepdims=True)
        return np.clip(indices, 0, length - 1), weights / np.where(total == 0, 1, total)

    def along(self, x: Array, axis: int, size: int, scale: float, roi: Region = (0, 1)) -> Array:
        length = x.shape[axis]
        if is_symbolic(length, size):
            raise Unsupported("an axis of symbolic length cannot be resized")
        limits.enforce(size, limits.FOLDED_ELEMENTS, "the length of a resized axis")
        positions = self.positions(length, size, scale, roi)
        if self.mode == "nearest":
            return _take(x, np.clip(self.nearest(positions, scale), 0, length - 1).astype(int), axis)
        indices, weights = self.taps(positions, length, scale)
        terms = zip(indices.T, weights.T.astype(x.dtype), strict=True)
        return jnp.asarray(sum(_take(x, at, axis) * spread(weight, axis, x.ndim) for at, weight in terms))

    def outside(self, length: int, size: int, scale: float, roi: Region) -> np.ndarray:
        positions = self.positions(length, size, scale, roi)
        return (positions < 0) | (positions > length - 1)


def _take(x: Array, indices: np.ndarray, axis: int) -> Array:
    repeats = indices.size // max(x.shape[axis], 1)
    if repeats and np.array_equal(indices, np.arange(x.shape[axis]).repeat(repeats)):
        return jnp.repeat(x, repeats, axis)
    return jnp.take(x, indices.astype(np.int32), axis, mode="clip")


def _targets(
    lengths: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> list[tuple[int, float]]:
    """The new size and the scale of each axis."""
    if bool(scales) == bool(sizes) or len(sizes or scales) != len(lengths):
        raise InvalidModel(f"exactly one of scales and sizes must be given, with {len(lengths)} items")
    if scales:
        if min(scales) <= 0:
            raise InvalidInput("scales must be positive")
        pairs = zip(lengths, scales, strict=True)
        return [(n if scale == 1 or is_symbolic(n) else int(_F(n) * _F(scale)), scale) for n, scale in pairs]
    ratios = [1.0 if size == n else float(_F(size) / _F(n)) for n, size in zip(lengths, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    if policy not in ("not_larger", "not_smaller"):
        raise InvalidModel(f"there is no keep_aspect_ratio_policy {policy!r}")
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(_F(ratio) * _F(n) + 0.5), ratio) for n in lengths]


def _resample(
    x: Array,
    axes: Sequence[int],
    targets: Sequence[tuple[int, float]],
    roi: Sequence[float] | None,
    sampling: Sampling,
) -> Array:
    cropping = sampling.coordinates == "tf_crop_and_resize"
    edges = roi if roi and cropping else [0.0] * len(axes) + [1.0] * len(axes)
    if len(edges) != 2 * len(axes):
        raise InvalidInput(f"roi must have {2 * len(axes)} items, not {len(edges)}")
    regions = zip(edges[: len(axes)], edges[len(axes) :], strict=True)
    y = x if is_float(x.dtype) or sampling.mode == "nearest" else x.astype(_F)
    same_shape = all(size == x.shape[axis] for axis, (size, _) in zip(axes, targets, strict=True))
    outside: Array | bool = False
    for axis, (size, scale), region in zip(axes, targets, regions, strict=True):
        # Where a scale is too near 1 to change the size, ONNX Runtime mostly copies.
        copied = size == x.shape[axis] and (scale == 1 or same_shape or sampling.antialias)
        if not copied or region != (0, 1):
            y = sampling.along(y, axis, size, scale, region)
            if cropping:
                outside = outside | spread(sampling.outside(x.shape[axis], size, scale, region), axis, x.ndim)
    if cropping:
        y = jnp.where(outside, np.array(sampling.extrapolation_value).astype(y.dtype), y)
    return y if y.dtype == x.dtype else _as_integers(y, x.dtype, sampling)


def _as_integers(y: Array, dtype: np.dtype, sampling: Sampling) -> Array:
    """Plain linear blends truncate, but rounding error must not turn a flat 255 into 254."""
    nearest, span = jnp.round(y), jnp.iinfo(dtype)
    if not sampling.antialias and sampling.mode != "cubic":
        nearest = jnp.where(jnp.abs(y - nearest) < 1e-4, nearest, y)
    return jnp.clip(nearest, float(span.min), float(span.max)).astype(dtype)


@op("Resize", since=11, upcast=True, axes=_FOR_THE_WHOLE, arithmetic="no larger")
@forwards(Sampling)
def resize(
    x: Array,
    roi: Static[list[float]] | None = None,
    scales: Static[list[float]] | None = None,
    sizes: Static[list[int]] | None = None,
    *,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    **attributes: Any,
) -> Array:
    chosen = normalise_all(axes or range(x.ndim), x.ndim)
    lengths = [x.shape[axis] for axis in chosen]
    targets = _targets(lengths, scales or (), sizes or (), keep_aspect_ratio_policy)
    sampling = Sampling(mode, coordinate_transformation_mode, nearest_mode, **attributes)
    return _resample(x, chosen, targets, roi, sampling)


@op("Upsample", upcast=True, axes=_FOR_THE_WHOLE, arithmetic="no larger")
def upsample(x: Array, scales: Static[list[float]], *, mode: str = "nearest") -> Array:
    sampling = Sampling(mode, nearest_mode="before_opset_11")
    return _resample(x, range(x.ndim), _targets(x.shape, scales, (), "stretch"), None, sampling)


alias("Resize", upsample)
