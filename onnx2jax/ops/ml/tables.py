"""Tables that a node holds in its attributes: built once, and passed to the program as buffers."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar, dataclass_transform

import jax
import numpy as np

from onnx2jax.core import Array, Context, Namespace, forwards
from onnx2jax.core.values import TEXT, NeedsHost, NeedsValue, PackedBy, concrete, traced
from onnx2jax.errors import InvalidModel, listed

Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Strings: TypeAlias = Sequence[str]
T = TypeVar("T")


def from_attributes(build: Callable[..., object]) -> PackedBy:
    """Marks a last parameter that is no input of the node, but `build(**attributes)`."""

    @forwards(build)
    def pack(xp: Namespace, surplus: object = None, **attributes: object) -> object:
        if surplus is not None:
            raise InvalidModel("it has too many inputs")
        return build(**attributes)

    return PackedBy(pack)


@dataclass_transform(frozen_default=True)
def table(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that is a pytree."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


def fixed(default: object = None) -> Any:
    """A field of a table that shapes the program, where the others are its arguments."""
    return field(default=default, metadata={"static": True})


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class OnHost(Generic[T]):
    """Carries what XLA cannot hold, such as text, past `jit`."""

    value: T


Items: TypeAlias = Array | OnHost[np.ndarray]
"""Numbers or text, in the form in which a table can hold them."""


def as_items(items: np.ndarray) -> Items:
    return OnHost(items) if items.dtype == TEXT else items


def take(ctx: Context, items: Items, index: Array) -> Array:
    if not isinstance(items, OnHost):
        return at_precision(ctx, items)[index]
    reason = "it gives text, which XLA cannot hold"
    if not ctx.on_host:
        raise NeedsHost(reason)
    if (known := concrete(index)) is None:
        raise NeedsValue(index, reason)
    return items.value[known.ravel()].reshape(known.shape)


def on_device(arrays: T) -> T:
    """A table has NumPy arrays when it was built during tracing, and not ahead of it."""
    return jax.tree.map(traced, arrays)


def at_precision(ctx: Context, arrays: T) -> T:
    """`on_device`, with the floats of attributes in the type that the model computes in."""
    floats = ctx.settings.float_type
    return jax.tree.map(lambda x: x.astype(floats) if x.dtype == np.float32 else x, on_device(arrays))


def one_of(**alternatives: Ints | Floats | Strings | np.ndarray | None) -> np.ndarray:
    """The one attribute given of several that differ in type, which is read off the end of its name."""
    given = {name: value for name, value in alternatives.items() if value is not None and np.size(value)}
    if len(given) != 1:
        raise InvalidModel(f"it needs exactly one of the attributes {listed(alternatives)}")
    ((name, value),) = given.items()
    if isinstance(value, np.ndarray):
        return value.ravel()
    return np.array(value, TEXT if "string" in name else np.int64 if "int" in name else np.float32)


def floats(values: Floats | np.ndarray, tensor: np.ndarray | None = None) -> np.ndarray:
    """A list attribute, or the tensor that newer opsets allow in its place."""
    return np.array(values, np.float32) if tensor is None else tensor.ravel()


def require_same_length(**columns: Sized) -> None:
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise InvalidModel(f"these attributes must have one length, but {lengths}")


def choice(name: str, value: object, choices: Mapping[Any, T]) -> T:
    if value not in choices:
        raise InvalidModel(f"{name} must be one of {listed(choices)}, not {value!r}")
    return choices[value]


def as_rows(x: Array) -> Array:
    """A batch of feature vectors; a lone vector is a batch of one."""
    if x.ndim not in (1, 2):
        raise InvalidModel(f"the input must be [features] or [batch, features], not of rank {x.ndim}")
    return x[None] if x.ndim == 1 else x
