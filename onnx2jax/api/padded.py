"""A result of bounded size, as the caller sees it."""

from collections.abc import Sequence
from typing import Any

import jax

from onnx2jax.core import tagged


@jax.tree_util.register_pytree_node_class
class Padded:
    """A tensor whose size depends on values, padded to a bound so that it can pass through `jit`."""

    def __init__(self, array: jax.Array, shape: Sequence[Any]) -> None:
        self._tensor = tagged.PaddedTensor(array, shape)

    @property
    def array(self) -> jax.Array:
        """The tensor at its padded shape, with zeros past the true sizes."""
        return self._tensor.array

    @property
    def shape(self) -> tuple[Any, ...]:
        """The true size of each axis: an integer scalar where it depends on values."""
        return self._tensor.shape

    def trim(self) -> jax.Array:
        """The tensor without its padding. It needs concrete sizes, so call it outside `jit`."""
        return self._tensor.trim()

    def __repr__(self) -> str:
        return f"Padded(array={self.array!r}, shape={self.shape!r})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        return self._tensor.tree_flatten()

    @classmethod
    def tree_unflatten(cls, fixed: tuple[int | None, ...], leaves: Sequence[Any]) -> "Padded":
        tensor = tagged.PaddedTensor.tree_unflatten(fixed, leaves)
        return cls(tensor.array, tensor.shape)
