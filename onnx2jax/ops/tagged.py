"""Tensors that carry a trace-time fact from node to node.

`onnx2jax.propagation` has the rules that keep each fact. An operator with no rule gets `plain()`.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import NotStatic
from onnx2jax.ops.values import Array, NeedsValue, concrete, warn_narrowed


@dataclass(frozen=True, eq=False)
class Tagged(abc.ABC):
    array: Array

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.array.shape

    @abc.abstractmethod
    def plain(self) -> Array:
        """The ordinary tensor that this stands for."""


def untagged(value: Any) -> Any:
    return value.plain() if isinstance(value, Tagged) else value


@dataclass(frozen=True, eq=False)
class Permuted(Tagged):
    """`array.transpose(axes)`, put off so that convolutions can stay channels-last."""

    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.array.shape[axis] for axis in self.axes)

    def plain(self) -> Array:
        return self.array.transpose(self.axes)


def permuted(x: Array, axes: Sequence[int]) -> Array:
    """A transposition that costs nothing until some operator needs it done."""
    if isinstance(x, Permuted):
        x, axes = x.array, [x.axes[axis] for axis in axes]
    return x if list(axes) == list(range(x.ndim)) else Permuted(x, tuple(axes))


def as_stored(x: Array) -> tuple[Array, tuple[int, ...]]:
    """A tensor as it lies in memory, and where each of its axes is there; `permuted` undoes this."""
    return (x.array, x.axes) if isinstance(x, Permuted) else (x, tuple(range(x.ndim)))


def channels_last(x: Array) -> Array:
    return untagged(permuted(x, (0, *range(2, x.ndim), 1)))


def channels_first(x: Array) -> Array:
    return permuted(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


@dataclass(frozen=True, eq=False)
class Swept(Tagged):
    """An affine function of a loop's counter, with its values in the first and the last iteration."""

    first: np.ndarray
    last: np.ndarray
    loop: object

    def plain(self) -> Array:
        return self.array


@dataclass(frozen=True, eq=False)
class Wide(Tagged):
    """A true int64 tensor while x64 is off, with an estimate of the bits that its values need."""

    bits: float

    def saturated(self) -> Array:
        with jax.enable_x64(True):
            return jnp.clip(self.array, -(2**31), 2**31 - 1).astype(jnp.int32)

    def plain(self) -> Array:
        if self.bits > 31:
            warn_narrowed("the result of int64 arithmetic")
        return self.saturated()


@jax.tree_util.register_pytree_node_class
class Padded(Tagged):
    """A tensor whose size depends on values, padded to a bound so that it can pass through `jit`.

    `array` has the padded shape. `shape` has the true size of each axis, as an integer scalar where
    that depends on values. What lies past the true sizes is unspecified.
    """

    def __init__(self, array: Array, shape: Sequence[Any]) -> None:
        object.__setattr__(self, "array", array)
        object.__setattr__(self, "_shape", tuple(shape))

    _shape: tuple[Any, ...]

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._shape

    def trim(self) -> Array:
        """The tensor without its padding. It needs concrete sizes, so call it outside `jit`."""
        sizes = [concrete(size) for size in self.shape]
        if any(size is None or size.ndim for size in sizes):
            raise NotStatic(
                "trim() needs the sizes of one result: call it outside jit, on one item of a vmap"
            )
        return self.array[tuple(slice(int(size)) for size in sizes if size is not None)]

    def plain(self) -> Array:
        raise NeedsValue(self, "the size of its input depends on computed values")

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        fixed = tuple(size if type(size) is int else None for size in self.shape)
        return (self.array, *(size for size in self.shape if type(size) is not int)), fixed

    @classmethod
    def tree_unflatten(cls, fixed: tuple[int | None, ...], leaves: Sequence[Any]) -> "Padded":
        sizes = iter(leaves[1:])
        return cls(leaves[0], [next(sizes) if size is None else size for size in fixed])

    def __repr__(self) -> str:
        return f"Padded(array={self.array!r}, shape={self.shape!r})"


class Uncut(Padded):
    """A padded result that no `bounds=` covers: its stage ends, and the host trims it."""


jax.tree_util.register_pytree_node_class(Uncut)
