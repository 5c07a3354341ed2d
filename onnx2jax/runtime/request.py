"""What a stage is called with, and how its sizes go into a bucketed program and come out of it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from onnx2jax.core import Array, Node
from onnx2jax.core.padded import Measured, PaddedTensor, sized
from onnx2jax.core.placement import aligned_empty, placement_of, to_device
from onnx2jax.core.sizes import Assumptions, Variable, varies
from onnx2jax.runtime.buckets import LARGEST_OPEN, Buckets, Sizing, Slot
from onnx2jax.runtime.known import Known

_MOST_KNOWN_SIZES = 16  # a larger tensor is no shape, and no list of pads

Twins = tuple[tuple[tuple[str, int], tuple[str, int]], ...]
"""Padded axes, by argument and axis, each with an earlier one that has the very same true size."""


@dataclass(frozen=True)
class Request:
    """`pending` is None for all nodes. A stage is traced with the content of what is `known`."""

    pending: tuple[Node, ...] | None
    known: Known
    arguments: Mapping[str, Any]

    @property
    def key(self) -> Hashable:
        """Equal for the requests that one exact program serves. `jax.jit` tells types and devices apart."""
        shapes = tuple(
            (name, getattr(x, "shape", None) if isinstance(x, Array) else _shapes(x))
            for name, x in self.arguments.items()
        )
        return self.pending, self.known, shapes, self.twins

    @cached_property
    def twins(self) -> Twins:
        first: dict[tuple[int, int], tuple[str, int]] = {}
        found = []
        for name, x in self.arguments.items():
            for axis, size in enumerate(x.true_shape if isinstance(x, PaddedTensor) else ()):
                place = name, axis
                if (
                    hasattr(size, "dtype")
                    and (twin := first.setdefault((id(size), x.array.shape[axis]), place)) != place
                ):
                    found.append((place, twin))
        return tuple(found)

    @cached_property
    def tensors(self) -> dict[str, Array]:
        return {
            name: x for name, x in self.arguments.items() if isinstance(x, Array) and name not in self.known
        }

    @cached_property
    def counts(self) -> dict[str, np.ndarray]:
        """The known values that may be sizes."""
        return {name: x for name, x in self.known.items() if name not in self.arguments and _may_be_sizes(x)}

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """A number for each slot."""
        lengths = (size for x in self.tensors.values() for size in x.shape)
        return (*lengths, *(int(item) for x in self.counts.values() for item in x.flat))

    def slots(self, buckets: Buckets) -> list[Slot]:
        axes = [
            Slot(True, buckets.ladders.get((name, i)))
            for name, x in self.tensors.items()
            for i in range(x.ndim)
        ]
        return axes + [Slot(False)] * (len(self.sizes) - len(axes))

    @cached_property
    def form(self) -> dict[str, Hashable]:
        """By name, all that a program depends on but the numbers in the slots."""
        form: dict[str, Hashable] = {
            name: _shapes(x) for name, x in self.arguments.items() if name not in self.tensors
        }
        form |= {name: x.ndim for name, x in self.tensors.items()}
        form |= {name: (x.dtype, x.shape) for name, x in self.counts.items()}
        return form | {
            name: (form.get(name), Known({name: x}))
            for name, x in self.known.items()
            if name not in self.counts
        }

    def padded(self, sizing: Sizing) -> dict[str, Any]:
        """The arguments, padded on the host, as `jnp.pad` would compile for each size."""
        rooms = (n if variable is None else sizing.ranges[variable].high + n for variable, n in sizing.slots)
        return {
            **self.arguments,
            **{name: _padded(x, [next(rooms) for _ in x.shape]) for name, x in self.tensors.items()},
        }

    def formulas(self, sizing: Sizing) -> "Formulas":
        values = sizing.values(self.sizes)
        assert values is not None
        ranks = tuple((name, x.ndim) for name, x in self.tensors.items())
        return Formulas(sizing, values, ranks, tuple(self.counts))


def _shapes(value: object) -> Hashable:
    leaves, tree = jax.tree.flatten(value)
    return tree, tuple(map(np.shape, leaves))


def _may_be_sizes(x: np.ndarray) -> bool:
    if x.size > _MOST_KNOWN_SIZES or x.dtype not in (np.int32, np.int64, np.float32):
        return False
    return x.dtype.kind == "i" or bool(np.all((np.abs(x) <= LARGEST_OPEN) & (x == np.floor(x))))


def _padded(x: Array, rooms: Sequence[int]) -> Array:
    if x.shape == tuple(rooms):
        return x
    padded = aligned_empty(tuple(rooms), x.dtype)
    padded.fill(0)
    padded[tuple(map(slice, x.shape))] = x
    place = placement_of([x])
    return padded if place is None else to_device(padded, place)


@dataclass(frozen=True)
class Formulas:
    """How a bucketed program reads its inputs. `example` has its variables' values in its first call."""

    sizing: Sizing
    example: tuple[int, ...]
    ranks: tuple[tuple[str, int], ...]
    counts: tuple[str, ...]

    def variables(self, values: Array) -> list[Variable]:
        assumptions = Assumptions(self.example)
        return [
            Variable(own.low, own.high, values[index], assumptions, index, own.is_open)
            for index, own in enumerate(self.sizing.ranges)
        ]

    def tagged(
        self, variables: Sequence[Variable], arguments: Mapping[str, Any], known: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments and the known values, with formulas in place of the numbers that vary."""
        sizes = (n if index is None else variables[index].size + n for index, n in self.sizing.slots)
        arguments, known = dict(arguments), dict(known)
        for name, rank in self.ranks:
            arguments[name] = sized(arguments[name], [next(sizes) for _ in range(rank)])
        for name in self.counts:
            x, items = known[name], [next(sizes) for _ in known[name].flat]
            known[name] = Measured(np.array(items, object).reshape(x.shape), x.dtype) if varies(*items) else x
        return arguments, known
