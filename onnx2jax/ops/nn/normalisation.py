"""Normalisations."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Context, alias, normalise, normalise_all, op, spread
from onnx2jax.core.dtypes import from_onnx
from onnx2jax.core.labels import Along, Axes, across, from_axis_on, leading, working_across
from onnx2jax.core.tagged import Permutable, as_stored, permuted, untagged
from onnx2jax.core.traits import at_least, zero
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels.normalisation import moments, normalise_layer
from onnx2jax.ops.math.arithmetic import root


def _stored_mask(ctx: Context, axes: Sequence[int]) -> Array | None:
    return None if ctx.real_mask is None else ctx.real_mask.transpose(np.argsort(axes))


def widened(x: Array) -> Array:
    """For an operator that cannot have the `upcast` trait, as its statistics go out in float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _stashed(stash_type: int) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(from_onnx(stash_type))


def _trailing(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(normalise(axis, x.ndim), x.ndim))


def is_training(outputs: Sequence[str], training_mode: int | None) -> bool:
    """Whether a batch normalisation takes its statistics from its input.

    Before opset 14, further outputs ask for that, even if nothing reads them.
    """
    return bool(training_mode) or len(outputs) > 1


def _batch_normalization_axes(call: Call) -> Axes | None:
    if is_training(call.ctx.outputs, call.get("training_mode")):
        return None
    return working_across(call, range(1, min(1 + call.rank("scale"), call.rank("x"))))


@op(
    "BatchNormalization",
    upcast=True,
    axes=_batch_normalization_axes,
    learns=("scale", "bias"),
    untrained=("mean", "variance"),
)
def batch_normalization(
    ctx: Context,
    x: Permutable,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Permutable]:
    """With `spatial=0` each position has its own statistics; but MXNet writes that with one for a channel."""
    spatial = spatial or scale.ndim == 1
    expected = (x.shape[1:2] or (1,)) if spatial else x.shape[1:]
    if any(term.shape != expected for term in (scale, bias, mean, variance)):
        raise InvalidInput(f"its scale, bias, mean and variance must have the shape {list(expected)}")
    stored, axes = as_stored(x if spatial else untagged(x))
    channel, running = axes[1] if x.ndim > 1 else 0, []
    if is_training(ctx.outputs, training_mode):
        over = [axis for axis in axes if axis != channel] if spatial else [0]
        batch = [m.reshape(mean.shape) for m in moments(stored, over, _stored_mask(ctx, axes))]
        pairs = zip((mean, variance), batch, strict=True)
        running = [old * momentum + new * (1 - momentum) for old, new in pairs]
        mean, variance = batch
        running += [mean, jax.lax.rsqrt(variance + epsilon)]
    terms = [term.astype(x.dtype) for term in (scale, bias, mean, variance)]
    scale, bias, mean, variance = (spread(term, channel, x.ndim) if spatial else term for term in terms)
    return [permuted((stored - mean) * (scale * jax.lax.rsqrt(variance + epsilon)) + bias, axes), *running]


@op("InstanceNormalization", upcast=True, ranks={"x": at_least(2)}, axes=leading(1), learns=("scale", "bias"))
def instance_normalization(
    ctx: Context, x: Permutable, scale: Array, bias: Array, *, epsilon: float = 1e-5
) -> Permutable:
    stored, axes = as_stored(x)
    mean, variance = moments(stored, axes[2:], _stored_mask(ctx, axes))
    gain = spread(scale, axes[1], x.ndim) * jax.lax.rsqrt(variance + epsilon)
    return permuted((stored - mean) * gain + spread(bias, axes[1], x.ndim), axes)


@op("LayerNormalization", axes=from_axis_on("scale", "bias"), learns=("scale", "bias"))
def layer_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Array]:
    """Statistics are worked out in float32 or wider, and only given out in `stash_type`."""
    wide, axes = widened(x), _trailing(x, axis)
    y = normalise_layer(ctx, wide, axes, scale, bias, epsilon).astype(x.dtype)
    if not (ctx.wants(1) or ctx.wants(2)):
        return [y]
    mean, variance = moments(wide, axes, ctx.real_mask)
    return [y, *(term.astype(_stashed(stash_type)) for term in (mean, jax.lax.rsqrt(variance + epsilon)))]


@op("RMSNormalization", axes=from_axis_on("scale"), learns=("scale",))
def rms_normalization(
    ctx: Context, x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Array]:
    wide = widened(x)
    axes = _trailing(x, axis)
    count = ctx.true_size("count", math.prod(x.shape[axis] for axis in axes))
    inverse = jax.lax.rsqrt(jnp.square(wide).sum(axes, keepdims=True) / jnp.maximum(count, 1) + epsilon)
    return [(wide * inverse * scale).astype(scale.dtype), inverse.astype(_stashed(stash_type))]


alias("SimplifiedLayerNormalization", rms_normalization)


@op("GroupNormalization", upcast=True, ranks={"x": at_least(2)}, axes=leading(1), learns=("scale", "bias"))
def group_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    """Opset 18 has a scale and bias for each group, and opset 21 for each channel."""
    batch, channels = x.shape[:2]
    if num_groups < 1 or channels % num_groups or scale.size not in (channels, num_groups):
        raise InvalidInput(f"{channels} channels and {scale.size} scales do not fit {num_groups} groups")
    if not scale.size or not bias.size:
        raise InvalidInput("the scale or the bias is empty")
    groups = x.reshape(batch, num_groups, channels // num_groups, *x.shape[2:])
    real = None if ctx.real_mask is None else ctx.real_mask[:, None]
    mean, variance = moments(groups, range(2, groups.ndim), real)
    scale, bias = (spread(jnp.repeat(term, channels // term.size), 1, x.ndim) for term in (scale, bias))
    return ((groups - mean) * jax.lax.rsqrt(variance + epsilon)).reshape(x.shape) * scale + bias


@op("MeanVarianceNormalization", since=9, upcast=True, axes=Along("axes"))
def mean_variance_normalization(
    ctx: Context, x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    mean, variance = moments(x, normalise_all(axes or range(x.ndim), x.ndim), ctx.real_mask)
    return (x - mean) / (root(variance) + epsilon)


@op("MeanVarianceNormalization", upcast=True, axes="its statistics are those of the whole batch")
def mean_variance_before_opset_9(
    ctx: Context, x: Array, *, across_channels: int = 0, normalize_variance: int = 1
) -> Array:
    axes = [axis for axis in range(x.ndim) if axis != 1 or across_channels]
    if normalize_variance:
        return mean_variance_normalization(ctx, x, axes=axes)
    return x - moments(x, axes, ctx.real_mask)[0]


@op("LpNormalization", upcast=True, axes=Along(), ignores=zero)
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    if p not in (1, 2):
        raise InvalidModel(f"p must be 1 or 2, not {p}")
    total = (jnp.abs(x) ** p).sum(normalise(axis, x.ndim), keepdims=True)
    return jnp.where(total == 0, 0, x / jnp.where(total == 0, 1, total) ** (1 / p))


@op("LRN", upcast=True, ranks={"x": at_least(2)}, positive=("size",), axes=across(1))
def local_response_normalization(
    x: Permutable, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Permutable:
    stored, axes = as_stored(x)
    extents = [size if axis == axes[1] else 1 for axis in range(x.ndim)]
    pads = [((extent - 1) // 2, extent // 2) for extent in extents]
    squares = jax.lax.reduce_window(stored * stored, 0.0, jax.lax.add, extents, [1] * x.ndim, pads)
    return permuted(stored / (bias + alpha / size * squares) ** beta, axes)
