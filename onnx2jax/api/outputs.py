"""How results reach the caller."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array
from onnx2jax.core.tagged import PaddedTensor
from onnx2jax.core.values import fits_32_bits, is_static, is_text, is_wide, traced
from onnx2jax.errors import listed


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


@jax.tree_util.register_pytree_node_class
class Padded:
    """A tensor whose size depends on values, padded to a bound so that it can pass through `jit`."""

    def __init__(self, array: Array, shape: Sequence[int | Array]) -> None:
        self._tensor = PaddedTensor(array, shape)

    @property
    def array(self) -> jax.Array:
        """The tensor at its padded shape, with zeros past the true sizes."""
        return cast(jax.Array, self._tensor.array)

    @property
    def shape(self) -> tuple[int | jax.Array, ...]:
        """The true size of each axis: an integer scalar where it depends on values."""
        return self._tensor.shape

    def trim(self) -> jax.Array:
        """The tensor without its padding. It needs concrete sizes, so call it outside `jit`."""
        return cast(jax.Array, self._tensor.trim())

    def __repr__(self) -> str:
        return f"Padded(array={self.array!r}, shape={self.shape!r})"

    def tree_flatten(self) -> tuple[tuple[object, ...], tuple[int | None, ...]]:
        return self._tensor.tree_flatten()

    @classmethod
    def tree_unflatten(cls, fixed: tuple[int | None, ...], leaves: Sequence[Array]) -> "Padded":
        tensor = PaddedTensor.tree_unflatten(fixed, leaves)
        return cls(tensor.array, tensor.shape)


def one_or_many(names: Sequence[str], values: Sequence[object]) -> Any:
    return values[0] if len(values) == 1 else Outputs(names, values)


def presented(value: Any, *, from_x64: bool = False) -> Any:
    """A result in its public form. `from_x64` says that it was computed with x64 on, and x64 is off."""
    if isinstance(value, tuple):
        return [presented(item, from_x64=from_x64) for item in value]
    if isinstance(value, PaddedTensor):
        return jax.tree.map(lambda leaf: presented(leaf, from_x64=from_x64), Padded(value.array, value.shape))
    if is_text(value):
        return value.astype(object)
    if from_x64 and hasattr(value, "dtype") and is_wide(value.dtype):
        exact = np.asarray(value)
        return traced(exact) if exact.dtype.kind in "iu" and fits_32_bits(exact) else np.array(exact)
    return jnp.array(traced(value)) if is_static(value) else value
