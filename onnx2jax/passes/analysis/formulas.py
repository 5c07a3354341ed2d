"""Tells values that a person or a formula made from those that training leaves."""

import ml_dtypes
import numpy as np

_INSPECTED_ITEMS = 2**20  # enough to tell a mask, and a large mapped file stays unread
_GLANCE = 256
_HIDING = -30  # added to a score, this leaves no weight to speak of


def is_literal(x: np.ndarray) -> bool:
    """An epsilon, a fill value, or a number so short that a person must have typed it."""
    value, digits = float(x.item()), max(ml_dtypes.finfo(x.dtype).precision - 2, 1)
    return not 1e-4 < abs(value) < 1e4 or np.array(float(f"{value:.{digits}g}"), x.dtype) == x.item()


def is_mask(x: np.ndarray) -> bool:
    """One step of training would turn -inf into NaN, or let a causal model see ahead."""
    items = x.reshape(-1)[:_INSPECTED_ITEMS]
    items = items if items.dtype == np.float32 else items.astype(np.float64)
    if items.size and not -1e30 < float(items.min()) <= float(items.max()) < 1e30:
        return True  # infinite, NaN, or the type's limit
    for part in (items[:_GLANCE], items):  # a glance rules out most weights
        filled = part[part != 0]
        if np.any(filled != filled[:1]):
            return False
    if not filled.size:
        return False
    if filled[0] != 1 or x.ndim < 2 or min(x.shape[-2:]) < 2:
        return bool(filled[0] <= -1e4)
    lower, kept = np.tri(x.shape[-2], x.shape[-1]) != 0, x != 0
    return any(np.all(kept == triangle) for triangle in (lower, ~lower))


def looks_drawn(x: np.ndarray) -> bool:
    """Whether its first items nearly all differ, and have more digits than a person would type."""
    items = x.reshape(-1)[:_GLANCE].astype(np.float64)
    typed = items.round(3).astype(x.dtype) == items
    return 2 * np.unique(items).size > items.size and not typed.all()


def is_table(x: np.ndarray, *, multiplies: bool) -> bool:
    """Whether it is a mask, a window, a bank of filters, or sinusoids or powers of positions."""
    x = x.squeeze()
    if _is_window(x) or any(map(_recurs, _runs(x))):
        return True
    if looks_drawn(x) and np.all(np.abs(x.reshape(-1)[:_GLANCE].astype(np.float64)) < 1e30):
        return False
    items = x.reshape(-1)[:_INSPECTED_ITEMS].astype(np.float64)
    filled = items[items != 0]
    if 0 < filled.size < items.size and np.all(filled == filled[0]):
        # A vector of zeros and ones that is added may be an LSTM's first bias, and a matrix an identity.
        selects = filled[0] == 1 and (multiplies or x.ndim > 1) and not _is_identity(x)
        if selects or filled[0] <= _HIDING:
            return True
    is_sparse = x.ndim == 2 and 0 < 2 * filled.size < items.size and filled.min() > 0 and not _is_identity(x)
    return (is_sparse and _has_a_pattern(x != 0)) or is_mask(x)


def _has_a_pattern(filled: np.ndarray) -> bool:
    """Filters fill one band each, and a graph's edges go both ways. Weights clamped at zero do neither."""
    is_banded = any(np.diff(filled, axis=axis, prepend=False).sum(axis).max() <= 2 for axis in (0, 1))
    return is_banded or np.array_equal(filled, filled.T)


def _is_identity(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.shape[0] == x.shape[1] == np.count_nonzero(x) == np.count_nonzero(x.diagonal())


def _is_window(x: np.ndarray) -> bool:
    if x.ndim != 1 or not 8 <= x.size <= _INSPECTED_ITEMS:
        return False
    items = x.astype(np.float64)
    if not np.isfinite(items).all() or np.ptp(items) < 0.5 * np.abs(items).max() or not items.any():
        return False
    return any(np.abs(part - part[::-1]).max() < 1e-4 * np.ptp(items) for part in (items, items[1:]))


def _runs(x: np.ndarray) -> list[np.ndarray]:
    """A few steps along each axis that may count positions, as `[steps, columns]`."""
    if x.ndim == 1:
        return [x[:12, None]] if x.size >= 8 else []
    if x.ndim == 2:  # the first two rows may be for padding or a class token
        return [rows[2:10, :_GLANCE] for rows in (x, x.T) if len(rows) >= 8]
    return []


def _recurs(run: np.ndarray) -> bool:
    """Whether each column's differences obey `d[n - 1] + d[n + 1] = c * d[n]`, as sinusoids and powers do."""
    with np.errstate(all="ignore"):
        steps = np.diff(run.astype(np.float64), axis=0)
        middle, around, tolerance = steps[1:-1], steps[:-2] + steps[2:], 0.01 * np.abs(steps).max()
        factors = np.nan_to_num((middle * around).sum(0) / np.square(middle).sum(0)).clip(-2, 20)
        is_curved = np.abs(np.diff(steps, axis=0)).max() > tolerance  # a ramp is a common first value
        return bool(is_curved and np.abs(around - factors * middle).max() <= tolerance)
