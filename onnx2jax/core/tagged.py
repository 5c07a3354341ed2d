"""Tensors that carry a trace-time fact from node to node.

`runtime.tags` has the rules that keep each fact. An operator with no rule gets `plain()`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core.sizes import Dim
from onnx2jax.core.values import Array, Holds, Value, warn_narrowed


@dataclass(frozen=True, eq=False)
class Holder:
    """Has the shape and the type of the tensor that it holds."""

    array: "Tensor"

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


@dataclass(frozen=True, eq=False)
class Tagged(Holder):
    array: Array

    def plain(self) -> Array:
        """The ordinary tensor that this stands for."""
        return self.array


Tensor: TypeAlias = Array | Tagged


@overload
def untagged(value: Tensor) -> Array: ...
@overload
def untagged(value: Tensor | None) -> Array | None: ...
@overload
def untagged(value: Value) -> Value: ...
def untagged(value: Value) -> Value:
    return value.plain() if isinstance(value, Tagged) else value


@dataclass(frozen=True, eq=False)
class Permuted(Tagged):
    """`array.transpose(axes)`, put off so that convolutions can stay channels-last."""

    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in self.axes)

    def plain(self) -> Array:
        return self.array.transpose(self.axes)

    def as_result(self) -> Array:
        """With the axes that stay neighbours merged. XLA copies a result twice if a transposition ends it."""
        starts = sorted(axis for before, axis in pairwise((-2, *self.axes)) if axis != before + 1)
        sizes = [math.prod(self.array.shape[start:end]) for start, end in pairwise([*starts, self.ndim])]
        order = [starts.index(axis) for axis in self.axes if axis in starts]
        return self.array.reshape(sizes).transpose(order).reshape(self.shape)


Permutable: TypeAlias = Array | Permuted
PermutableCodes: TypeAlias = Annotated[Permutable, Holds.CODES]


def permuted(x: Permutable, axes: Sequence[int]) -> Permutable:
    """A transposition that costs nothing until some operator needs it done."""
    if isinstance(x, Permuted):
        axes, x = [x.axes[axis] for axis in axes], x.array
    return x if list(axes) == list(range(x.ndim)) else Permuted(x, tuple(axes))


def as_stored(x: Permutable) -> tuple[Array, tuple[int, ...]]:
    """A tensor as it lies in memory, and where each of its axes is there; `permuted` undoes this."""
    return (x.array, x.axes) if isinstance(x, Permuted) else (x, tuple(range(x.ndim)))


def channels_last(x: Permutable) -> Array:
    return untagged(permuted(x, (0, *range(2, x.ndim), 1)))


def channels_first(x: Permutable) -> Permutable:
    return permuted(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


@dataclass(frozen=True, eq=False)
class LoopIndex(Tagged):
    """An affine function of a loop's counter, with its values in the first and the last iteration."""

    first: np.ndarray
    last: np.ndarray
    loop: "Trips"

    @property
    def true_last(self) -> list[Dim]:
        """Its items in the last trip that really runs, where the trip count is padded."""
        paces = ((self.last - self.first) // max(self.loop.count - 1, 1)).ravel().tolist()
        firsts = self.first.ravel().tolist()
        return [first + pace * (self.loop.true_count - 1) for first, pace in zip(firsts, paces, strict=True)]


@dataclass(frozen=True, eq=False)
class Trips:
    """Stands for one loop, which runs at most `count` times. If that is padded, `true_count` is less."""

    count: int
    true_count: Dim


@dataclass(frozen=True, eq=False)
class Pinned(Tagged):
    """A float that sets a shape while it is being differentiated: both traced and known."""

    content: np.ndarray


@partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["bits", "is_sum"])
@dataclass(frozen=True, eq=False)
class Wide(Tagged):
    """A true int64 tensor while x64 is off, with an estimate of the bits that its values need.

    The estimate leaves out the growth of a sum of run-time values; `is_sum` says that there is some.
    """

    bits: float
    is_sum: bool = False

    def saturated(self) -> Array:
        limits = np.iinfo(np.uint32 if self.dtype.kind == "u" else np.int32)
        with jax.enable_x64(True):
            return jnp.clip(self.array, limits.min, limits.max).astype(limits.dtype)

    def plain(self) -> Array:
        if self.bits > (32 if self.dtype.kind == "u" else 31):
            warn_narrowed("the result of int64 arithmetic")
        return self.saturated()
