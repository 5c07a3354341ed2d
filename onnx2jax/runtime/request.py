"""What a stage is called with, and how its sizes go into a bucketed program and come out of it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

import jax
import numpy as np

from onnx2jax.core import Array
from onnx2jax.core.padded import Measured, PaddedTensor, sized
from onnx2jax.core.placement import placement_of, private_zeros, to_device
from onnx2jax.core.sizes import Assumptions, Variable, varies
from onnx2jax.runtime.buckets import LARGEST_OPEN, Buckets, SizeSlot, Sizing
from onnx2jax.runtime.known import Known

_MOST_KNOWN_SIZES = 16  # a larger tensor is no shape, and no list of pads

Axis: TypeAlias = tuple[str, int]
"""An argument's name, and one of its axes."""

Twins: TypeAlias = tuple[tuple[Axis, Axis], ...]
"""Axes of `Padded` arguments, each with an earlier one that has the very same true size."""

Form: TypeAlias = dict[str, Hashable]
"""By name, all that a program depends on but the sizes that a bucket can make vary."""


@dataclass(frozen=True)
class Request:
    """A stage is traced with the content of what is `known`, and with the shapes of its `arguments`."""

    known: Known
    arguments: Mapping[str, Any]

    @property
    def key(self) -> Hashable:
        """Equal for the requests that one exact program serves. `jax.jit` tells types and devices apart."""
        shapes = [x.shape if hasattr(x, "itemsize") else _shapes(x) for x in self.arguments.values()]
        return self.known.content(), *self.arguments, *shapes, self.twins

    @property
    def twins(self) -> Twins:
        # The list keeps the sizes alive, so that no two have one id by chance.
        traced = [
            ((name, axis), size, x.array.shape[axis])
            for name, x in self.arguments.items()
            if isinstance(x, PaddedTensor)
            for axis, size in enumerate(x.true_shape)
            if hasattr(size, "dtype")
        ]
        first: dict[tuple[int, int], Axis] = {}
        pairs = [(axis, first.setdefault((id(size), room), axis)) for axis, size, room in traced]
        return tuple((axis, twin) for axis, twin in pairs if twin != axis)

    @cached_property
    def tensors(self) -> dict[str, Array]:
        """The arguments that can be padded."""
        names = sorted(self.arguments.keys() - self.known.keys())
        return {name: x for name in names if isinstance(x := self.arguments[name], Array)}

    @cached_property
    def counts(self) -> dict[str, np.ndarray]:
        """The known values that may be sizes."""
        names = sorted(self.known.keys() - self.arguments.keys())
        return {name: x for name in names if _may_be_sizes(x := self.known[name])}

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number in each slot: the lengths of the `tensors`, then the items of the `counts`."""
        lengths = (size for x in self.tensors.values() for size in x.shape)
        return (*lengths, *(int(item) for x in self.counts.values() for item in x.flat))

    def slots(self, buckets: Buckets) -> list[SizeSlot]:
        axes = [(name, axis) for name, x in self.tensors.items() for axis in range(x.ndim)]
        slots = [SizeSlot(is_axis=True, ladder=buckets.ladders.get(axis)) for axis in axes]
        return slots + [SizeSlot(is_axis=False)] * (len(self.sizes) - len(axes))

    @cached_property
    def form(self) -> Form:
        form: Form = {
            name: x.ndim if name in self.tensors else (_shapes(x), self.twins)
            for name, x in self.arguments.items()
        }
        for name, x in self.known.items():
            form[name] = (x.dtype, x.shape) if name in self.counts else (form.get(name), Known({name: x}))
        return form

    def padded_shapes(self, sizing: Sizing) -> dict[str, tuple[int, ...]]:
        lengths = iter(sizing.largest)
        return {name: tuple(islice(lengths, x.ndim)) for name, x in self.tensors.items()}

    def padded_arguments(self, sizing: Sizing) -> dict[str, object]:
        shapes = self.padded_shapes(sizing)
        return {**self.arguments, **{name: padded(x, shapes[name]) for name, x in self.tensors.items()}}

    def formulas(self, sizing: Sizing) -> "Formulas":
        values = sizing.values(self.sizes)
        assert values is not None
        return Formulas(sizing, values, tuple(self.tensors), tuple(self.counts))


def _shapes(value: object) -> Hashable:
    leaves, tree = jax.tree.flatten(value)
    return tree, tuple(map(np.shape, leaves))


def _may_be_sizes(x: np.ndarray) -> bool:
    if x.size > _MOST_KNOWN_SIZES or x.dtype not in (np.int32, np.int64, np.float32):
        return False
    if x.dtype.kind == "i":
        return True
    is_whole = (x == np.floor(x)) & (np.signbit(x) == (x < 0))  # -0.0 would come back as 0.0
    return bool(np.all(is_whole & (np.abs(x) <= LARGEST_OPEN)))


def padded(x: Array, shape: tuple[int, ...]) -> Array:
    """On the host, as `jnp.pad` would compile for each size."""
    if x.shape == shape:
        return x
    y = private_zeros(shape, x.dtype)
    y[tuple(map(slice, x.shape))] = x
    place = placement_of([x])
    return y if place is None else to_device(y, place)


@dataclass(frozen=True)
class Formulas:
    """How a bucketed program reads its inputs. `example` has its variables' values in its first call."""

    sizing: Sizing
    example: tuple[int, ...]
    tensors: tuple[str, ...]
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
        for name in self.tensors:
            arguments[name] = sized(arguments[name], list(islice(sizes, arguments[name].ndim)))
        for name in self.counts:
            x, items = known[name], list(islice(sizes, known[name].size))
            known[name] = Measured(np.array(items, object).reshape(x.shape), x.dtype) if varies(*items) else x
        return arguments, known
