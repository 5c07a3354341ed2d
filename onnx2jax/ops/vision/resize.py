"""Resize and Upsample: one axis at a time, from tables of source indices and weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core.axes import normalise_all, spread
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.registry import alias, op
from onnx2jax.core.values import Array, Static, is_symbolic
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported
from onnx2jax.ops.vision.sampling import cubic_weight

_F = np.float32  # ONNX Runtime finds positions in float32, and ties fall as its rounding has them
_TIE = 1e-6  # and it counts a position this near to a half as a tie


@dataclass(frozen=True)
class Sampling:
    """How each output item is drawn from the input."""

    mode: str = "nearest"
    coordinates: str = "asymmetric"
    nearest_mode: str = "floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def positions(
        self, length: int, size: int, scale: float, roi: tuple[float, float] = (0, 1)
    ) -> np.ndarray:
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
                return (
                    start * last + at * (end - start) * last / _F(size - 1)
                    if size > 1
                    else at + (start + end) / 2 * last
                )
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
        reach = math.ceil((2 if self.mode == "cubic" else 1) / squeeze)
        indices = np.floor(positions).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
        gap = np.abs(indices - positions[:, None].astype(float)) * squeeze
        weights = (
            cubic_weight(np, gap, self.cubic_coeff_a) if self.mode == "cubic" else np.maximum(1 - gap, 0)
        )
        if self.exclude_outside:
            weights = np.where((indices < 0) | (indices >= length), 0, weights)
        total = weights.sum(1, keepdims=True)
        return np.clip(indices, 0, length - 1), weights / np.where(total == 0, 1, total)

    def along(self, x: Array, axis: int, size: Any, scale: float, roi: tuple[float, float] = (0, 1)) -> Array:
        length = x.shape[axis]
        if is_symbolic(length, size):
            raise Unsupported("an axis of symbolic length cannot be resized")
        limits.enforce(size, limits.FOLDED_ELEMENTS, "the length of a resized axis")
        positions = self.positions(length, size, scale, roi)
        if self.mode == "nearest":
            y = _take(x, np.clip(self.nearest(positions, scale), 0, length - 1).astype(int), axis)
        else:
            indices, weights = self.taps(positions, length, scale)
            terms = zip(indices.T, weights.T.astype(x.dtype), strict=True)
            y = sum(_take(x, index, axis) * spread(weight, axis, x.ndim) for index, weight in terms)
        return y

    def outside(self, length: int, size: int, scale: float, roi: tuple[float, float]) -> np.ndarray:
        positions = self.positions(length, size, scale, roi)
        return (positions < 0) | (positions > length - 1)


def _take(x: Array, indices: np.ndarray, axis: int) -> Array:
    length = x.shape[axis]
    repeats = indices.size // max(length, 1)
    if (
        repeats
        and np.array_equal(indices, np.arange(indices.size) // repeats)
        and repeats * length == indices.size
    ):
        return jnp.repeat(x, repeats, axis)
    return jnp.take(x, indices.astype(np.int32), axis, mode="clip")


def _targets(
    lengths: Sequence[Any], scales: Sequence[float] | None, sizes: Sequence[Any] | None, policy: str
) -> list[tuple[Any, float]]:
    """The new size and the scale of each axis."""
    given = sizes or scales
    if bool(scales) == bool(sizes) or len(given or ()) != len(lengths):
        raise InvalidModel(f"exactly one of scales and sizes must be given, with {len(lengths)} items")
    if scales:
        if min(scales) <= 0:
            raise InvalidInput("scales must be positive")
        return [
            (n if s == 1 or is_symbolic(n) else int(_F(n) * _F(s)), s)
            for n, s in zip(lengths, scales, strict=True)
        ]
    ratios = [
        1.0 if size == n else float(_F(size) / _F(n)) for n, size in zip(lengths, sizes or (), strict=True)
    ]
    if policy == "stretch":
        return list(zip(sizes or (), ratios, strict=True))
    if policy not in ("not_larger", "not_smaller"):
        raise InvalidModel(f"there is no keep_aspect_ratio_policy {policy!r}")
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(_F(ratio) * _F(n) + 0.5), ratio) for n in lengths]


def _resample(
    x: Array,
    axes: Sequence[int],
    targets: Sequence[tuple[Any, float]],
    roi: Sequence[float] | None,
    sampling: Sampling,
) -> Array:
    cropping = sampling.coordinates == "tf_crop_and_resize"
    if roi and cropping and len(roi) != 2 * len(axes):
        raise InvalidInput(f"roi must have {2 * len(axes)} items, not {len(roi)}")
    regions = (
        list(zip(roi[: len(axes)], roi[len(axes) :], strict=True))
        if roi and cropping
        else [(0.0, 1.0)] * len(axes)
    )
    y = x if is_float(x.dtype) or sampling.mode == "nearest" else x.astype(_F)
    same_shape = all(size == x.shape[axis] for axis, (size, _) in zip(axes, targets, strict=True))
    outside: Any = False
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


@op(
    "Resize",
    since=11,
    upcast=True,
    axes="its sizes and scales are for the whole tensor",
    arithmetic="no larger",
)
def resize(
    x: Array,
    roi: Static[list[float]] | None = None,
    scales: Static[list[float]] | None = None,
    sizes: Static[list[int]] | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    chosen = normalise_all(axes or range(x.ndim), x.ndim)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    sampling = Sampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        exclude_outside,
        antialias,
        extrapolation_value,
    )
    return _resample(x, chosen, targets, roi, sampling)


@op("Upsample", upcast=True, axes="its sizes and scales are for the whole tensor", arithmetic="no larger")
def upsample(x: Array, scales: Static[list[float]], *, mode: str = "nearest") -> Array:
    sampling = Sampling(mode, nearest_mode="before_opset_11")
    return _resample(x, range(x.ndim), _targets(x.shape, scales, None, "stretch"), None, sampling)


alias("Resize", upsample)
