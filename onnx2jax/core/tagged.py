"""Tensors that carry a trace-time fact from node to node.

`runtime.tags` has the rules that keep each fact. An operator with no rule gets `plain()`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onnx2jax.core.axes import spread
from onnx2jax.core.values import Array, Holds, NeedsValue, Value, concrete, is_symbolic, warn_narrowed
from onnx2jax.errors import NotStatic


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


@dataclass(frozen=True, eq=False)
class Trips:
    """Stands for one loop, which runs at most `count` times."""

    count: int


@dataclass(frozen=True, eq=False)
class Pinned(Tagged):
    """A float that sets a shape while it is being differentiated: both traced and known."""

    content: np.ndarray


@dataclass(frozen=True, eq=False)
class Size:
    """A size that depends on values: a traced integer between 0 and `bound`."""

    value: Array
    bound: int


@dataclass(frozen=True, eq=False)
class Measured(Tagged):
    """A shape, or a part of one, whose `items` are each an integer or a `Size`."""

    items: np.ndarray
    onnx_type: np.dtype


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


@jax.tree_util.register_pytree_node_class
class PaddedTensor(Tagged):
    """A tensor padded to a bound, whose `shape` has the true sizes. Callers get `onnx2jax.Padded`."""

    def __init__(self, array: Tensor, shape: Sequence[int | Array]) -> None:
        object.__setattr__(self, "array", array)
        object.__setattr__(self, "_shape", tuple(shape))

    _shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def is_concrete(self) -> bool:
        """Whether the true sizes are those of one result, and known."""
        sizes = [concrete(size) for size in self.shape if not _is_fixed(size)]
        return all(size is not None and not size.ndim for size in sizes)

    def trim(self) -> Array:
        """The tensor without its padding. It needs concrete sizes, so call it outside `jit`."""
        if not self.is_concrete:
            raise NotStatic(
                "trim() needs the sizes of one result: call it outside jit, on one item of a vmap"
            )
        stops = (None if _is_fixed(size) else int(np.asarray(concrete(size))) for size in self.shape)
        return self.array[tuple(map(slice, stops))]

    def mask(self) -> Array:
        """True at the real items, in a shape that broadcasts to that of `array`."""
        real = jnp.ones((1,) * self.ndim, bool)
        for axis, size in enumerate(self.shape):
            if not _is_fixed(size):
                real &= spread(jnp.arange(self.array.shape[axis]) < size, axis, self.ndim)
        return real

    def filled(self, fill: ArrayLike) -> Array:
        """`array`, with `fill` past the true sizes."""
        array = untagged(self.array)
        if isinstance(fill, np.ndarray):
            fill = fill.item()
        if array.dtype.kind in "iu" and isinstance(fill, int):  # the extremes of int64, once it is narrowed
            fill = min(max(fill, np.iinfo(array.dtype).min), np.iinfo(array.dtype).max)
        return jnp.where(self.mask(), array, jnp.asarray(fill, array.dtype).reshape(()))

    def cleared(self) -> "PaddedTensor":
        return type(self)(self.filled(0), self.shape)

    def plain(self) -> Array:
        raise NeedsValue(self, "it cannot take an input whose size depends on values")

    def tree_flatten(self) -> tuple[tuple[Array | int, ...], tuple[int | None, ...]]:
        fixed = tuple(size if _is_fixed(size) else None for size in self.shape)
        return (self.array, *(size for size in self.shape if not _is_fixed(size))), fixed

    @classmethod
    def tree_unflatten(cls, fixed: tuple[int | None, ...], leaves: Sequence[Array]) -> "PaddedTensor":
        sizes = iter(leaves[1:])
        return cls(leaves[0], [next(sizes) if size is None else size for size in fixed])


def _is_fixed(size: object) -> bool:
    return type(size) is int or is_symbolic(size)


@jax.tree_util.register_pytree_node_class
class Uncut(PaddedTensor):
    """A padded result that no `bounds=` covers: its stage ends, and the host trims it."""
