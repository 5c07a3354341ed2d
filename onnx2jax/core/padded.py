"""Tensors with padding past their true sizes, and tensors that hold such sizes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onnx2jax.core.axes import spread
from onnx2jax.core.placement import placement_of, to_device
from onnx2jax.core.sizes import Dim, Size, Undecided, Variable, is_hosted, limits_of, padded_size, varies
from onnx2jax.core.tagged import Permuted, Tagged, Tensor, Wide, as_stored, permuted, untagged
from onnx2jax.core.values import Array, NeedsValue, concrete, is_static, is_symbolic, is_tracer, traced


class CannotPad(Exception):
    """A bucketed program cannot go on while these variables vary. The interpreter adds the node."""

    def __init__(self, variables: Sequence[Variable], label: str = "") -> None:
        super().__init__(label)
        self.variables, self.label = variables, label


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Measured(Tagged):
    """A shape, or what is computed from one: each of its `items` is a number or a `Size`."""

    items: np.ndarray
    onnx_type: np.dtype

    def __init__(self, items: np.ndarray, onnx_type: np.dtype) -> None:
        object.__setattr__(self, "items", items)
        object.__setattr__(self, "onnx_type", onnx_type)

    @property
    def dtype(self) -> np.dtype:
        return self.onnx_type

    @property
    def ndim(self) -> int:
        return self.items.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.shape

    @property
    def is_hosted(self) -> bool:
        return is_hosted(*self.items.flat)

    def at(self, values: Sequence[int]) -> np.ndarray:
        """The tensor, for these values of hosted variables."""
        items = [size.at(values) if isinstance(size, Size) else size for size in self.items.flat]
        return np.array(items, self.dtype).reshape(self.shape)

    def plain(self) -> Array:
        """Most are only read by rules, so the program computes one on demand."""
        narrow = jax.dtypes.canonicalize_dtype(self.dtype)

        def item(size: Dim) -> Array:
            if isinstance(size, Size):
                return size.value.astype(narrow)
            return traced(np.array(size, object if is_symbolic(size) else self.dtype)).astype(narrow)

        try:
            return jnp.stack(list(map(item, self.items.flat))).reshape(self.shape)
        except Undecided:
            if self.is_hosted:
                raise CannotPad([x for size in sizes_in(self) for x in size.variables]) from None
            raise NeedsValue(self, "a size may not fit 32 bits") from None


@jax.tree_util.register_pytree_node_class
class PaddedTensor(Tagged):
    """`shape` has the true sizes, and `array` is as long as each can get. Callers get `onnx2jax.Padded`.

    A size may be given as a traced or concrete scalar, which then becomes a variable of its own.
    The attributes below only save copies, so a rule may drop them.

    Attributes:
        is_cleared: The padding holds zeros.
        buffer: `array` with more zeros at the end of one axis, into which a cache can grow in place.
        origin: How it follows from a cache, for the rules that can read that instead.
    """

    array: Any
    is_cleared: bool
    buffer: jax.Array | None
    origin: object

    def __init__(
        self,
        array: Tensor,
        shape: Sequence[Dim | Array],
        *,
        is_cleared: bool = False,
        buffer: jax.Array | None = None,
        origin: object = None,
    ) -> None:
        object.__setattr__(self, "array", array)
        object.__setattr__(self, "_given", tuple(shape))
        object.__setattr__(self, "is_cleared", is_cleared)
        object.__setattr__(self, "buffer", buffer)
        object.__setattr__(self, "origin", origin)

    _given: tuple[Any, ...]

    @cached_property
    def shape(self) -> tuple[Any, ...]:
        pairs = zip(self._given, self.array.shape, strict=True)
        return tuple(size if _is_formula(size) else Variable(0, room, size).size for size, room in pairs)

    @property
    def true_shape(self) -> tuple[Any, ...]:
        """Each size as an integer or an integer scalar."""
        return tuple(size.value if isinstance(size, Size) else size for size in self._given)

    @property
    def is_hosted(self) -> bool:
        return is_hosted(*self.shape)

    @property
    def is_concrete(self) -> bool:
        """Whether the true sizes are those of one result, and known."""
        sizes = [concrete(size) for size in self.true_shape if not _is_formula(size)]
        return all(size is not None and not size.ndim for size in sizes)

    def trim(self) -> Array:
        """The tensor without its padding, if it `is_concrete`."""
        stops = [size if _is_formula(size) else int(np.asarray(concrete(size))) for size in self.true_shape]
        return cut(untagged(self.array), stops)

    def at(self, values: Sequence[int]) -> "Array | PaddedTensor":
        """A stage's result without the padding of its hosted sizes, for these values of their variables."""
        sizes = [int(size.at(values)) if isinstance(size, Size) else size for size in self._given]
        pairs = zip(sizes, self.array.shape, strict=True)
        array = cut(self.array, [size if _is_formula(size) else room for size, room in pairs])
        return array if all(map(_is_formula, sizes)) else type(self)(array, sizes)

    def mask(self) -> Array:
        """True at the real items, in a shape that broadcasts to that of `array`."""
        return self._mask(range(self.ndim))

    def _mask(self, places: Sequence[int]) -> Array:
        masks = [
            spread(jnp.arange(room) < size.value, place, self.ndim)
            for size, room, place in zip(self.shape, self.array.shape, places, strict=True)
            if isinstance(size, Size)
        ]
        return functools.reduce(jnp.logical_and, masks) if masks else jnp.ones((1,) * self.ndim, bool)

    def filled(self, fill: ArrayLike) -> Any:
        """`array`, with `fill` past the true sizes. It keeps its tag."""
        if self.is_cleared and isinstance(fill, int | float | np.ndarray) and fill == 0:
            return self.array

        def fill_in(array: Array, places: Sequence[int]) -> Array:
            item = fill.item() if isinstance(fill, np.ndarray) else fill
            if array.dtype.kind in "iu" and isinstance(
                item, int
            ):  # the extremes of int64, once it is narrowed
                item = min(max(item, np.iinfo(array.dtype).min), np.iinfo(array.dtype).max)
            return jnp.where(self._mask(places), array, jnp.asarray(item, array.dtype).reshape(()))

        return changed_as_stored(self.array, fill_in)

    def cleared(self) -> "PaddedTensor":
        return type(self)(untagged(self.filled(0)), self.shape)

    def plain(self) -> Array:
        raise NeedsValue(self, "it cannot take an input whose size depends on values")

    def tree_flatten(self) -> tuple[tuple[object, ...], tuple[Dim | None, ...]]:
        """A hosted size is the same wherever the tensor goes. Any other travels with it."""
        kept = tuple(size if _is_formula(size) and is_hosted(size) else None for size in self._given)
        moving = (size for size, own in zip(self._given, kept, strict=True) if own is None)
        return (self.array, *(size.value if isinstance(size, Size) else size for size in moving)), kept

    @classmethod
    def tree_unflatten(cls, kept: tuple[Dim | None, ...], leaves: Sequence[Array]) -> "PaddedTensor":
        sizes = iter(leaves[1:])
        return cls(leaves[0], [next(sizes) if size is None else size for size in kept])


@jax.tree_util.register_pytree_node_class
class Uncut(PaddedTensor):
    """A padded result that no `bounds=` covers: its stage ends, and the host trims it."""


def _is_formula(size: object) -> bool:
    return type(size) is int or isinstance(size, Size) or is_symbolic(size)


def padded_in(value: object) -> Iterator[PaddedTensor]:
    """A padded tensor itself, or those in a sequence."""
    return (x for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, PaddedTensor))


def sizes_in(value: object) -> list[Size]:
    """The sizes that vary in a value's shape, or in its items."""
    sizes = (
        value.items.flat if isinstance(value, Measured) else (n for x in padded_in(value) for n in x.shape)
    )
    return [size for size in sizes if isinstance(size, Size)]


def with_padding(x: Any) -> Any:
    """The whole array, which keeps any other tag that it has."""
    return x.array if isinstance(x, PaddedTensor) else x


def filled(x: Any, fill: ArrayLike) -> Any:
    return x.filled(fill) if isinstance(x, PaddedTensor) else x


def changed_as_stored(x: Tensor, change: Callable[[Array, Sequence[int]], Array]) -> Tensor:
    """`change` gets the array as it is stored, and where each axis lies. Layout and 64 bits are kept."""
    if isinstance(x, Wide):
        with jax.enable_x64(True):
            return replace(x, array=change(x.array, range(x.ndim)))
    array, places = as_stored(x if isinstance(x, Permuted) else traced(untagged(x)))
    return permuted(change(array, places), places)


def written(buffer: Array, new: Array, start: Array | int, axis: int) -> Array:
    """`buffer` with `new` from `start` on, which may differ along the axes before `axis`.

    It is a scatter, which XLA does in place. It would repeat one plain update for each reader, on a copy.
    """
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
    for _ in range(axis):
        write = jax.vmap(write)
    return write(buffer, new, jnp.broadcast_to(start, buffer.shape[:axis]))


def fitted(x: Tensor, sizes: Sequence[Dim], fill: ArrayLike = 0) -> Any:
    """An array with just the room that `sizes` ask for, cut or lengthened at the end of each axis."""
    extra = [padded_size(size) - length for size, length in zip(sizes, x.shape, strict=True)]
    if all(amount == 0 for amount in extra):
        return x

    def pad(array: Array, places: Sequence[int]) -> Array:
        widths = [(0, extra[places.index(place)], 0) for place in range(x.ndim)]
        return jax.lax.pad(array, jnp.asarray(fill, array.dtype), widths)

    return changed_as_stored(x, pad)


def sized(x: Any, sizes: Sequence[Dim], *, is_cleared: bool = False) -> Any:
    """A result with these true sizes. Its array may have too much room, or too little."""
    if x is None:
        return None
    x = fitted(x, sizes)
    if not varies(*sizes):
        return x
    array = x if isinstance(x, Wide | Permuted) else traced(untagged(x))
    return PaddedTensor(array, sizes, is_cleared=is_cleared)


def buffer_for(x: object, axis: int, size: Dim) -> jax.Array | None:
    """The buffer of a cache, if it has just the room for growing to `size` along `axis`."""
    if not isinstance(x, PaddedTensor) or x.buffer is None or not varies(x.shape[axis]):
        return None
    return x.buffer if x.buffer.shape[axis] == padded_size(size) else None


def moved_by(x: Tensor, axis: int, start: Dim, room: int, fill: ArrayLike = 0) -> Tensor:
    """`room` items along an axis from `start` on, with `fill` wherever that is outside the array."""
    (low, high), length = limits_of(start), x.shape[axis]
    if isinstance(start, Size):  # further out, all of it is `fill` anyway
        low, high = max(low, -room), min(high, length)
    offset = jnp.maximum(start.value - low, 0) if isinstance(start, Size) else None

    def move(array: Array, places: Sequence[int]) -> Array:
        widths = [
            (-low, high + room - length, 0) if at == places[axis] else (0, 0, 0) for at in range(x.ndim)
        ]
        array = jax.lax.pad(array, jnp.asarray(fill, array.dtype), widths)
        return array if offset is None else jax.lax.dynamic_slice_in_dim(array, offset, room, places[axis])

    return changed_as_stored(x, move)


def taken(x: Tensor, axis: int, positions: Array) -> Tensor:
    """The items at `positions` along an axis; for one outside it, the nearest."""
    if not x.shape[axis]:
        return fitted(x, [*x.shape[:axis], len(positions), *x.shape[axis + 1 :]])
    return changed_as_stored(x, lambda array, places: jnp.take(array, positions, places[axis], mode="clip"))


def cut(array: Array, stops: Sequence[int]) -> Array:
    """The start of each axis. A concrete array goes through the host, as a slice would compile each time."""
    if tuple(stops) == array.shape:
        return array
    index = tuple(map(slice, stops))
    if is_static(array) or is_tracer(array) or not array.is_fully_addressable:  # type: ignore[union-attr]
        return array[index]
    return to_device(np.asarray(array)[index], placement_of([array]))
