"""Softmax and log-sum-exp, which take their exponentials of scores less the largest."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Namespace
from onnx2jax.core.derivatives import straight_through

Dimensions = int | tuple[int, ...]


def peak_of(xp: Namespace, x: Array, axes: Dimensions) -> Array:
    """The largest item, with no derivative: a shift changes no softmax."""
    return xp.max(x if xp is np else jax.lax.stop_gradient(x), axes, keepdims=True, initial=-np.inf)


def shifted(xp: Namespace, x: Array, peak: Array, by: Array | None = None) -> Array:
    """`x - by`, or `x - peak`, which is exactly 0 at the peak.

    If `x` is a product, XLA would fuse it into the subtraction unrounded, and leave 1e30 of a masked score.
    The minimum changes no value, but stands between the two.
    """
    held = x if xp is np else straight_through(x, jnp.minimum(jax.lax.stop_gradient(x), peak))
    return held - (peak if by is None else by)


def softmax(x: Array, axis: int = -1) -> Array:
    powers = jnp.exp(shifted(jnp, x, peak_of(jnp, x, axis)))
    return powers / powers.sum(axis, keepdims=True)


def masked_softmax(scores: Array, *, any_undefined: bool = False) -> Array:
    """Along the last axis. A row with nothing but -inf gives zeros, and a gradient of zero.

    With `any_undefined`, so does a row that holds NaN or +inf.
    """
    peak = peak_of(jnp, scores, -1)
    below_peak = shifted(jnp, scores, peak, by=jnp.where(peak == -np.inf, 0, peak))
    if any_undefined:  # XLA's maximum of a row may pass over a NaN
        is_defined = jnp.isfinite(peak) & ~jnp.isnan(scores).any(-1, keepdims=True)
        below_peak = jnp.where(is_defined, below_peak, -np.inf)
    powers = jnp.exp(below_peak)
    total = powers.sum(-1, keepdims=True)
    return powers / jnp.where(total == 0, 1, total)


def log_softmax(x: Array, axis: int) -> Array:
    below_peak = shifted(jnp, x, peak_of(jnp, x, axis))
    return below_peak - _log_sum_exp_from_peak(jnp, below_peak, axis)


def log_sum_exp(xp: Namespace, x: Array, axes: Dimensions) -> Array:
    """It keeps the reduced axes."""
    peak = peak_of(xp, x, axes)
    shift = xp.where(xp.isfinite(peak), peak, 0)
    return _log_sum_exp_from_peak(xp, shifted(xp, x, peak, by=shift), axes) + shift


def _log_sum_exp_from_peak(xp: Namespace, x: Array, axes: Dimensions) -> Array:
    """For `x` whose largest item is 0. Leaving out that item's 1 keeps the tiny loss of a confident score."""
    powers = xp.exp(x)
    total = xp.sum(powers, axes, keepdims=True)
    rest = xp.sum(xp.where(x > -1, powers - 1, powers), axes, keepdims=True)
    confident = xp.abs(total - 1) < 0.25  # then only the peak is above -1
    return xp.where(confident, xp.log1p(xp.where(confident, rest, 0)), xp.log(total))
