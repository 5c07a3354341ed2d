"""How results reach the caller."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.placement import private_copy, to_device
from onnx2jax.core.values import (
    concrete,
    fits_32_bits,
    is_static,
    is_symbolic,
    is_text,
    is_top_level,
    is_wide,
    traced,
    x64_enabled,
)
from onnx2jax.errors import InvalidInput, NotStatic, listed


@jax.tree_util.register_pytree_with_keys_class
class Outputs(tuple[Any, ...]):
    """Several outputs: a tuple and a pytree that also indexes by name."""

    _names: tuple[str, ...]

    def __new__(cls, names: Iterable[str], values: Iterable[object]) -> "Outputs":
        outputs = super().__new__(cls, values)
        outputs._names = tuple(names)
        return outputs

    def __getnewargs__(self) -> tuple[object, ...]:
        return self._names, tuple(self)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self._names:
            raise KeyError(f"no output {key!r}; there are {listed(self._names)}")
        return super().__getitem__(self._names.index(key))

    def keys(self) -> tuple[str, ...]:
        """The names, in order; `dict(outputs)` uses them."""
        return self._names

    def __repr__(self) -> str:
        return f"Outputs({dict(self)!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], tuple[str, ...]]:
        return list(zip(map(jax.tree_util.DictKey, self._names), self, strict=True)), self._names

    def tree_flatten(self) -> tuple[tuple[object, ...], tuple[str, ...]]:
        return tuple(self), self._names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[object]) -> "Outputs":
        return cls(names, values)


jax.export.register_pytree_node_serialization(
    Outputs,
    serialized_name="onnx2jax.Outputs",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=lambda data: tuple(json.loads(data)),
)


@dataclass(frozen=True)
class _Structure:
    """The static part of a `Padded`. A result can take an input's place in the carry of a `scan`."""

    fixed: tuple[Any, ...]
    is_result: bool = field(compare=False, repr=False)


@jax.tree_util.register_pytree_node_class
class Padded:
    """A tensor with padding past its true sizes, which may be traced: an input of ragged data, or a result.

    Args:
        array: The tensor at its padded shape. A model ignores what lies past the true sizes.
        shape: The true size of each axis, as an integer or an integer scalar. For `vmap` or `scan`, the
            array and those sizes that differ have a leading axis more.
    """

    def __init__(self, array: Array, shape: Sequence[int | Array]) -> None:
        if not np.iterable(shape):
            raise InvalidInput(f"Padded takes a true size for each axis, not {shape!r}")
        sizes, lengths = list[Any](shape), np.shape(array)
        for axis in range(-min(len(sizes), len(lengths)), 0):
            if type(sizes[axis]) is int and sizes[axis] != lengths[axis]:  # so that `jit` traces it
                sizes[axis] = np.int32(min(max(sizes[axis], -1), 2**31 - 1))
        self._array: Any = array
        self._shape: tuple[Any, ...] = tuple(sizes)
        self._is_result = False

    @property
    def array(self) -> jax.Array:
        """The tensor at its padded shape. A result has zeros past the true sizes."""
        return cast(jax.Array, self._array)

    @property
    def shape(self) -> tuple[int | jax.Array, ...]:
        """The true size of each axis: an integer scalar where it is padded."""
        return cast(tuple[int | jax.Array, ...], self._shape)

    def trim(self) -> jax.Array:
        """The tensor without its padding. It needs concrete sizes, so call it outside `jit`."""
        tensor = PaddedTensor(self._array, self._shape)
        if not tensor.is_concrete:
            raise NotStatic(
                "trim() needs the sizes of one result: call it outside jit, on one item of a vmap"
            )
        sizes, lengths = self._shape, np.shape(self._array)
        if len(sizes) != len(lengths) or not all(map(_fits, sizes, lengths)):
            raise InvalidInput(f"the true sizes of a Padded must fit its array of shape {list(lengths)}")
        return cast(jax.Array, tensor.trim())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """NumPy gets the trimmed tensor."""
        return np.array(self.trim(), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Padded(array={self.array!r}, shape={self.shape!r})"

    def tree_flatten(self) -> tuple[tuple[object, ...], _Structure]:
        leaves, fixed = PaddedTensor(self._array, self._shape).tree_flatten()
        return leaves, _Structure(fixed, self._is_result)

    @classmethod
    def tree_unflatten(cls, structure: _Structure, leaves: Sequence[Array]) -> "Padded":
        padded, sizes = cls.__new__(cls), iter(leaves[1:])
        padded._array, padded._is_result = leaves[0], structure.is_result
        padded._shape = tuple(next(sizes) if size is None else size for size in structure.fixed)
        return padded


def _fits(size: object, length: int) -> bool:
    return is_symbolic(size, length) or 0 <= int(np.asarray(concrete(size))) <= length


def stays_padded(value: Padded) -> bool:
    """As an input, a result whose sizes are concrete is simply trimmed."""
    return not (value._is_result and PaddedTensor(value.array, value.shape).is_concrete)


def one_or_many(names: Sequence[str], values: Sequence[object]) -> Any:
    return values[0] if len(values) == 1 else Outputs(names, values)


def presented(value: Any, *, from_x64: bool = False) -> Any:
    """A result in its public form. `from_x64` says that it was computed with x64 on, and x64 is off."""
    if isinstance(value, tuple):
        return [item if type(item) is dict else presented(item, from_x64=from_x64) for item in value]
    if not from_x64 and isinstance(value, jax.Array):
        return value
    if isinstance(value, PaddedTensor):
        padded = Padded(value.array, value.true_shape)
        padded._is_result = True
        return jax.tree.map(lambda leaf: presented(leaf, from_x64=from_x64), padded)
    if is_text(value):
        return value.astype(object)
    if from_x64 and hasattr(value, "dtype") and is_wide(value.dtype):
        exact = np.asarray(value)
        return traced(exact) if _narrows_exactly(exact) else np.array(exact)
    return _as_result(value) if is_static(value) else value


def _narrows_exactly(value: np.ndarray) -> bool:
    return value.dtype.kind in "iu" and fits_32_bits(value)


def _as_result(value: np.ndarray) -> Array:
    """A folded result, which a plain call gives exactly."""
    if value.dtype == object or not is_top_level():
        return jnp.array(traced(value))
    if is_wide(value.dtype) and not (x64_enabled() or _narrows_exactly(value)):
        return np.array(value)
    return to_device(private_copy(value))  # `jnp.array` would compile a copy for each shape
