"""Finds values in a list of keys: numbers in the program, text on the host."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.dtypes import is_float
from onnx2jax.core.values import TEXT, Array, describe, is_text, traced
from onnx2jax.errors import InvalidInput
from onnx2jax.ops.ml.tables import OnHost, fixed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Keys:
    """Numbers are sorted, beside their `positions` in the original list. Text is a dict of positions."""

    keys: Any
    positions: Array = None
    count: int = fixed()

    def find(self, x: Array) -> Array:
        """The position of each item, or `count` where it has none. NaN matches NaN."""
        if is_text(x) != isinstance(self.keys, OnHost):
            raise InvalidInput(f"its keys are {'numbers' if is_text(x) else 'text'}, unlike {describe(x)}")
        if is_text(x):
            found = [self.keys.value.get(item, self.count) for item in x.ravel().tolist()]
            return np.array(found, np.int32).reshape(x.shape)
        x, keys = jax.lax.stop_gradient(traced(x)), traced(self.keys)
        if is_float(x.dtype) != is_float(keys.dtype):
            raise InvalidInput(f"its keys are {keys.dtype}, unlike {describe(x)}")
        return _search(keys, traced(self.positions), x, self.count)


@jax.jit
def _search(keys: Array, positions: Array, x: Array, absent: int) -> Array:
    nearest = jnp.searchsorted(keys, x).clip(max=len(keys) - 1)
    same = (keys[nearest] == x) | (jnp.isnan(keys[nearest]) & jnp.isnan(x))
    return jnp.where(same, positions[nearest], absent)


def index_keys(keys: np.ndarray) -> Keys:
    """Of a repeated key, the last counts."""
    if keys.dtype == TEXT:
        return Keys(OnHost({key: position for position, key in enumerate(keys.tolist())}), None, len(keys))
    ordered, from_end = np.unique(keys[::-1], return_index=True)
    return Keys(ordered, (len(keys) - 1 - from_end).astype(np.int32), len(keys))
