"""Checks a caller's weights, and turns them into the leaves of a `Model`."""

from collections.abc import Container, Mapping

import jax
import numpy as np

from onnx2jax.api.signature import as_array, without_stale_width
from onnx2jax.core import Array
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.names import did_you_mean
from onnx2jax.core.placement import to_device
from onnx2jax.core.values import is_static, is_wide, x64_enabled
from onnx2jax.errors import InvalidInput, listed


def checked_leaves(
    params: Mapping[str, object], stored: Mapping[str, np.ndarray], ignored: Container[str] = ()
) -> list[Array]:
    """`params` in the order and types of `stored`. The error lists everything that does not fit."""
    if not isinstance(params, Mapping):
        raise InvalidInput(f"params must be a dict by name, like model.params, not {type(params).__name__}")
    values = {name: x for name in stored if name in params and (x := _floats(params[name])) is not None}
    faults = {
        "missing": [name for name in stored if name not in params],
        "unknown": [name for name in params if name not in stored and name not in ignored],
        "not arrays of floats": [name for name in stored if name in params and name not in values],
        "of the wrong shape": [
            f"{name}: {list(x.shape)}, expected {list(stored[name].shape)}"
            for name, x in values.items()
            if x.shape != stored[name].shape
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{fault}: {listed(names)}" for fault, names in faults.items() if names)
        hint = ". To change only some, pass model.params | changed" if faults["missing"] else ""
        if faults["unknown"] and not hint:
            hint = ". It takes the names in model.params, which compile(..., params=) chooses"
        near = did_you_mean(faults["unknown"], stored)
        raise InvalidInput(f"the params do not fit the model. {found}{near or hint}")
    return [as_leaf(_cast(values[name], x.dtype)) for name, x in stored.items()]


def as_leaf(value: Array) -> Array:
    """A JAX array; but float64 stays on the host while x64 is off, where it keeps its bits."""
    value = without_stale_width(value)
    if is_static(value) and is_wide(value.dtype) and not x64_enabled():
        value.flags.writeable = False
        return value
    return to_device(value)


def is_frozen(leaf: object) -> bool:
    """Whether a leaf is concrete and cannot change, so that what is computed from it may be kept."""
    if is_static(leaf):
        return not leaf.flags.writeable
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _floats(value: object) -> Array | None:
    try:
        array = value if isinstance(value, jax.Array) else as_array(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if is_float(array.dtype) else None


def _cast(value: Array, dtype: np.dtype) -> Array:
    if value.dtype == dtype:
        return value
    return value.astype(dtype if is_static(value) else jax.dtypes.canonicalize_dtype(dtype))
