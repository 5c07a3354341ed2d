"""Resize and Upsample: one axis at a time, from tables of source indices and weights."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import Array, Call, alias, forwards, normalise_all, op, spread
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.padded import fitted
from onnx2jax.core.rounding import divide_exactly, rounded
from onnx2jax.core.sizes import (
    Dim,
    Size,
    Undecided,
    equal,
    padded_size,
    product,
    same,
    surely,
    true_size,
    varies,
)
from onnx2jax.core.values import Static, is_static, is_symbolic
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

    def positions(self, length: Dim, size: Dim, scale: Size | float, roi: Region = (0, 1)) -> Any:
        """Where each of `size` outputs lies among `length` inputs. It is traced if either is padded."""
        xp, divide = (jnp, _traced_quotient) if varies(length, size, scale) else (np, np.divide)
        count, inputs, ratio = (xp.asarray(true_size(n)).astype(_F) for n in (size, length, scale))
        at, last, steps = xp.arange(padded_size(size), dtype=_F), inputs - 1, xp.maximum(count - 1, 1)
        match self.coordinates:
            case "asymmetric":
                return divide(at, ratio)
            case "half_pixel":
                return divide(at + _F(0.5), ratio) - _F(0.5)
            case "pytorch_half_pixel":
                return xp.where(count > 1, divide(at + _F(0.5), ratio) - _F(0.5), at)
            case "half_pixel_symmetric" if xp is np:
                offset = inputs / 2 * (1 - count / (ratio * inputs))
                return (offset + (at.astype(float) + 0.5) / ratio - 0.5).astype(_F)
            case "half_pixel_symmetric":
                raise Undecided  # it takes float64
            case "tf_half_pixel_for_nn":
                return divide(at + _F(0.5), ratio)
            case "align_corners":
                return divide(at * last, steps)
            case "tf_crop_and_resize":
                start, end = map(_F, roi)
                return xp.where(
                    count > 1, start * last + at * (end - start) * last / steps, (start + end) / 2 * last
                )
        raise InvalidModel(f"there is no coordinate_transformation_mode {self.coordinates!r}")

    def nearest(self, positions: Array, scale: Size | float) -> Array:
        xp = np if is_static(positions) else jnp
        below = xp.floor(positions)
        match self.nearest_mode:
            case "floor":
                return below
            case "ceil":
                return xp.ceil(positions)
            case "round_prefer_floor":
                return below + (positions - below - 0.5 > _TIE)
            case "round_prefer_ceil":
                return below + (positions - below - 0.5 >= -_TIE)
            case "before_opset_11":
                return xp.where(true_size(scale) < 1, xp.ceil(positions), below)
        raise InvalidModel(f"there is no nearest_mode {self.nearest_mode!r}")

    def taps(self, positions: Array, length: Array | int, scale: float) -> tuple[Array, Array]:
        """For each output, the inputs that it blends and their weights."""
        if self.mode not in ("linear", "bilinear", "cubic"):
            raise InvalidModel(f"there is no mode {self.mode!r}")
        xp, squeeze = np if is_static(positions) else jnp, min(scale, 1) if self.antialias else 1
        is_cubic = self.mode == "cubic"
        reach = math.ceil((2 if is_cubic else 1) / squeeze)
        below, offsets = xp.floor(positions)[:, None], np.arange(1 - reach, 1 + reach)
        indices = below.astype(int) + offsets
        gap = xp.abs(offsets - (positions[:, None] - below).astype(float)) * squeeze
        weights = cubic_weight(xp, gap, self.cubic_coeff_a) if is_cubic else xp.maximum(1 - gap, 0)
        if self.exclude_outside:
            weights = xp.where((indices < 0) | (indices >= length), 0, weights)
        total = weights.sum(1, keepdims=True)
        return xp.clip(indices, 0, length - 1), weights / xp.where(total == 0, 1, total)

    def along(
        self, x: Array, axis: int, length: Dim, size: Dim, scale: Size | float, roi: Region = (0, 1)
    ) -> Array:
        if is_symbolic(length, size):
            raise Unsupported("an axis of symbolic length cannot be resized")
        limits.enforce(padded_size(size), limits.FOLDED_ELEMENTS, "the length of a resized axis")
        fixed_scale = 1.0 if isinstance(scale, Size) else scale  # with antialias it never varies
        if self.mode == "nearest" and not varies(scale) and self._repeats(length, size, fixed_scale, roi):
            return jnp.repeat(x, int(fixed_scale), axis)
        positions = self.positions(length, size, scale, roi)
        if self.mode == "nearest":
            return _take(x, self.nearest(positions, scale).astype(int).clip(0, true_size(length) - 1), axis)
        indices, weights = self.taps(positions, true_size(length), fixed_scale)
        terms = zip(indices.T, weights.T.astype(x.dtype), strict=True)
        return jnp.asarray(sum(_take(x, at, axis) * spread(weight, axis, x.ndim) for at, weight in terms))

    def _repeats(self, length: Dim, size: Dim, scale: float, roi: Region) -> bool:
        """Whether each input is the nearest to the same number of outputs, whatever the true length is."""
        if scale % 1 or not same(size, length * int(scale)):
            return False
        if varies(length) and self.coordinates in ("align_corners", "half_pixel_symmetric"):
            return False
        room = padded_size(length)
        nearest = self.nearest(self.positions(room, room * int(scale), scale, roi), scale)
        return np.array_equal(nearest, np.arange(room).repeat(int(scale)))

    def outside(self, length: int, size: int, scale: float, roi: Region) -> np.ndarray:
        positions = self.positions(length, size, scale, roi)
        return (positions < 0) | (positions > length - 1)


def _traced_quotient(a: Array, b: Array) -> Array:
    return rounded(divide_exactly(rounded(a), b))


def _take(x: Array, indices: Array, axis: int) -> Array:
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
    if any(not is_symbolic(size) and size < 0 for size in sizes):
        raise InvalidInput("sizes has a negative size")
    ratios = [1.0 if size == n else float(_F(size) / _F(n)) for n, size in zip(lengths, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    if policy not in ("not_larger", "not_smaller"):
        raise InvalidModel(f"there is no keep_aspect_ratio_policy {policy!r}")
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(_F(ratio) * _F(n) + 0.5), ratio) for n in lengths]


def resample(
    x: Array,
    axes: Sequence[int],
    lengths: Sequence[Any],
    targets: Sequence[tuple[Any, Any]],
    roi: Sequence[float] | None,
    sampling: Sampling,
) -> Array:
    cropping = sampling.coordinates == "tf_crop_and_resize"
    edges = roi if roi and cropping else [0.0] * len(axes) + [1.0] * len(axes)
    if len(edges) != 2 * len(axes):
        raise InvalidInput(f"roi must have {2 * len(axes)} items, not {len(edges)}")
    regions = zip(edges[: len(axes)], edges[len(axes) :], strict=True)
    y = x if is_float(x.dtype) or sampling.mode == "nearest" else x.astype(_F)
    same_shape = product(equal(size, length) for length, (size, _) in zip(lengths, targets, strict=True))
    outside: Array | bool = False
    for axis, length, (size, scale), region in zip(axes, lengths, targets, regions, strict=True):
        # Where a scale is too near 1 to change the size, ONNX Runtime mostly copies.
        copied = equal(size, length) if scale == 1 or sampling.antialias else same_shape
        if surely(copied) and region == (0, 1):
            continue
        resampled = sampling.along(y, axis, length, size, scale, region)
        if varies(copied) or (varies(scale) and scale.low <= 1 <= scale.high):
            is_copied = (true_size(copied) != 0) | (true_size(scale) == 1)
            resampled = jnp.where(is_copied, fitted(y, resampled.shape), resampled)
        y = resampled
        if cropping:
            outside = outside | spread(sampling.outside(length, size, scale, region), axis, x.ndim)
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
    return resample(x, chosen, lengths, targets, roi, sampling)


@op("Upsample", upcast=True, axes=_FOR_THE_WHOLE, arithmetic="no larger")
def upsample(x: Array, scales: Static[list[float]], *, mode: str = "nearest") -> Array:
    sampling = Sampling(mode, nearest_mode="before_opset_11")
    return resample(x, range(x.ndim), x.shape, _targets(x.shape, scales, (), "stretch"), None, sampling)


alias("Resize", upsample)


def sampling_of(call: Call) -> Sampling:
    if call.op.function is upsample:
        return Sampling(call.get("mode"), nearest_mode="before_opset_11")
    names = ("mode", "coordinate_transformation_mode", "nearest_mode")
    options = {own.name: call.get(own.name) for own in fields(Sampling) if own.kw_only}
    return Sampling(*map(call.get, names), **options)
