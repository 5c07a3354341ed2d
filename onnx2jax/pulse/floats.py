"""Lengths that pass through floats, as in `ceil(160 * T / 441)`.

Floats round such a formula wrongly at some long inputs, in no steady pattern. So it is worked out in exact
arithmetic too, with a bound on how far the floats stray, and a stream may not end where that could show.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Call
from onnx2jax.core.dtypes import is_float
from onnx2jax.ops.math.cast import cast, cast_like
from onnx2jax.pulse.step import Step
from onnx2jax.pulse.timed import Sizes

Formula = Callable[..., np.ndarray]

_GRID = 1024  # multiples of its inverse are told from numbers that no float holds
_LARGEST_DENOMINATOR = 4096
_LEAST_ERROR = 2.0**-40  # relative; a smaller one would get lost in the float64 that follows it
_SCALES = 2.0 ** np.arange(-8, 12, 0.5)  # of the far probes, up to the longest stream


class _Floats(Sizes):
    """`facts` is `[..., 4, probes]`.

    It has the exact value, a bound on the float's error, the length up to which the float is never too low,
    and that up to which it is never too high.
    """

    def __init__(self, values: np.ndarray, facts: np.ndarray) -> None:
        super().__init__(values)
        self.facts = facts


def elementwise(step: Step, call: Call) -> Sizes | np.ndarray:
    """An operator on sizes, with what is known of its rounding."""
    given = [x if x is None else _values(x) for x in call.args]
    (y,) = call(*given)
    is_cast = call.op.function in (cast, cast_like)
    if is_cast and y.dtype == call.args[0].dtype:
        return call.args[0]
    places = [0] if is_cast else [i for i, x in enumerate(call.args) if x is not None and is_float(x.dtype)]
    operands = [call.args[index] for index in places]
    if not is_float(y.dtype) and not any(is_float(x.dtype) for x in operands):
        return step.as_sizes(y)

    def formula(*floats: np.ndarray) -> np.ndarray:
        changed = dict(zip(places, floats, strict=True))
        args = [changed.get(index, x) for index, x in enumerate(given)]
        return floats[0] if is_cast and is_float(y.dtype) else call(*args)[0]

    if not is_float(y.dtype):
        return step.as_sizes(rounded(step, call, formula, *operands))
    if call.op.steps and not is_cast:
        whole = rounded(step, call, formula, *operands)
        return _sizes(step, whole.astype(y.dtype), _without_error(whole))
    return _sizes(step, y, _facts_of_result(step, formula, operands, y.dtype))


def _facts_of_result(
    step: Step, formula: Formula, operands: Sequence[Sizes | np.ndarray], dtype: np.dtype
) -> np.ndarray:
    """Rounding never passes a number that a float holds, so an error on one side of it stays on that side."""
    exact, errors, not_low, not_high = _facts_of_all(operands)
    value = formula(*exact)
    snapped, held = _held_exactly(step, value, dtype)
    error, low, high = np.abs(value) * max(_half_ulp(dtype), _LEAST_ERROR), held, held
    for i, own in enumerate(errors):
        down, up = (formula(*exact[:i], exact[i] + side, *exact[i + 1 :]) - value for side in (-own, own))
        error = error + np.maximum(np.abs(down), np.abs(up))
        directions = [(down < 0) & (up > 0), (down > 0) & (up < 0)]
        neither = np.minimum(not_low[i], not_high[i])
        low = np.minimum(low, np.select(directions, [not_low[i], not_high[i]], neither))
        high = np.minimum(high, np.select(directions, [not_high[i], not_low[i]], neither))
    return _stacked(snapped, error, low, high)


def moved(step: Step, call: Call, outputs: Sequence[np.ndarray]) -> list[Sizes | np.ndarray]:
    """The same for the outputs of an operator that only moves items."""
    if not is_float(outputs[0].dtype):
        return [step.as_sizes(y) for y in outputs]
    each = 4, len(step.timeline.probes)
    facts = call.moved(lambda x: np.broadcast_to(_facts(x), (*x.shape, *each)).reshape(-1, *each)) or []
    return [_sizes(step, y, own) for y, own in zip(outputs, facts, strict=True)]


def rounded(step: Step, call: Call, formula: Formula, *operands: Sizes | np.ndarray) -> np.ndarray:
    """A formula whose result jumps, in exact arithmetic. It limits where the stream may end."""
    exact, errors, not_low, not_high = _facts_of_all(operands)
    y, far, probes = formula(*exact), step.timeline.far, step.timeline.probes
    if not any(isinstance(x, Sizes) and is_float(x.dtype) for x in operands):
        return y
    proven: np.ndarray = np.full(y[..., far].shape, np.inf)
    for sign in (-1, 1):
        signs = [sign * (-1) ** i for i in range(len(exact))]  # the two sides of a comparison stray apart
        # An error grows in line with the length. How far can it grow before the result jumps?
        scales, steady = np.zeros(proven.shape), np.ones(proven.shape, bool)
        for scale in _SCALES:
            strays = (scale * (error[..., far] + error[..., :1]) + error[..., :1] for error in errors)
            ends = (x[..., far] + side * stray for x, side, stray in zip(exact, signs, strays, strict=True))
            steady &= formula(*ends) == y[..., far]
            scales[steady] = scale
        limits = ((not_low if side < 0 else not_high)[i][..., far] for i, side in enumerate(signs))
        proven = np.minimum(proven, np.maximum(scales * probes[far], functools.reduce(np.minimum, limits)))
    agrees = formula(*(_values(x).astype(np.float64) for x in operands)) == y
    proven, agrees = (x.reshape(-1, x.shape[-1]).min(0) for x in (proven, agrees))
    step.timeline.limit_ends(proven, agrees, call.ctx.label)
    return y


def _values(x: Sizes | np.ndarray) -> np.ndarray:
    return x.values if isinstance(x, Sizes) else x[..., None]


def _sizes(step: Step, values: np.ndarray, facts: np.ndarray) -> Sizes | np.ndarray:
    y = step.as_sizes(values)
    return _Floats(values, facts) if isinstance(y, Sizes) else y


def _stacked(*facts: np.ndarray | float) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*facts), -2).astype(np.float64)


def _without_error(values: np.ndarray) -> np.ndarray:
    return _stacked(values, 0, np.inf, np.inf)


def _facts_of_all(operands: Sequence[Sizes | np.ndarray]) -> list[list[np.ndarray]]:
    facts = [_facts(x) for x in operands]
    return [[own[..., kind, :] for own in facts] for kind in range(4)]


def _facts(x: Sizes | np.ndarray) -> np.ndarray:
    if isinstance(x, _Floats):
        return x.facts
    values = _values(x)
    if not is_float(x.dtype):
        return _without_error(values)
    if isinstance(x, Sizes):  # a reduction, of at most a few sizes
        return _stacked(values, np.abs(values) * 64 * max(_half_ulp(x.dtype), _LEAST_ERROR), 0, 0)
    return np.reshape([_facts_of_constant(float(item), x.dtype) for item in x.flat], (*x.shape, 4, 1))


def _facts_of_constant(constant: float, dtype: np.dtype) -> tuple[float, float, float, float]:
    """Its exact value is the fraction that it stands for, such as 160 / 441."""
    if np.isfinite(constant):
        meant = Fraction(constant).limit_denominator(_LARGEST_DENOMINATOR)
        excess, half_ulp = Fraction(constant) - meant, abs(meant) * Fraction(_half_ulp(dtype))
        if 0 < abs(excess) <= half_ulp:
            # A product with a constant this close rounds to the exact one, wherever a float holds that.
            is_close = abs(excess) <= half_ulp / 2
            not_low, not_high = (np.inf if is_close or side * excess > 0 else 0 for side in (1, -1))
            return float(meant), max(float(abs(excess)), abs(constant) * _LEAST_ERROR), not_low, not_high
    return constant, 0.0, np.inf, np.inf


def _half_ulp(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps) / 2


def _held_exactly(step: Step, value: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """`value` without float64's own error, and the length up to which `dtype` holds such values; or 0."""
    with np.errstate(all="ignore"):
        ticks = np.round(value * _GRID)
        on_grid = np.abs(ticks / _GRID - value) <= 1e-9 + np.abs(value) * 2.0**-50
        bits = np.bitwise_or.reduce(np.where(on_grid, ticks, 0).astype(np.int64), -1, keepdims=True)
        largest = np.maximum(bits & -bits, 1) / _GRID / _half_ulp(dtype)
        start = np.abs(value[..., :1])
        limit = step.timeline.probes * (largest - start) / (np.abs(value) + start)
    return np.where(on_grid, ticks / _GRID, value), np.where(on_grid, limit, 0)
