"""Axis arguments, checked against a rank."""

from collections.abc import Iterable
from typing import Any

from onnx2jax.core.values import Array
from onnx2jax.errors import InvalidModel


def normalise(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidModel(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalise_all(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    given = list(axes)
    normalised = tuple(normalise(axis, rank) for axis in given)
    if len(set(normalised)) < len(normalised):
        raise InvalidModel(f"the axes {given} repeat")
    return normalised


def along(axis: int, index: object) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def spread(vector: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return vector.reshape([vector.size if other == axis else 1 for other in range(rank)])
