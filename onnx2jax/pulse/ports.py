"""A stream's inputs and outputs: which have a time axis, and the shape of one step's worth."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import jax
import numpy as np

from onnx2jax.api.signature import convert
from onnx2jax.core import Array, Graph, Namespace, Spec, along
from onnx2jax.core.names import did_you_mean
from onnx2jax.core.values import TEXT, is_static, narrowed
from onnx2jax.errors import InvalidInput, NotStreamable, listed
from onnx2jax.ops.nn import conv, recurrent
from onnx2jax.pulse.timed import resized

Declared = int | str | None  # a dimension, as a file gives it
Shape = tuple[Declared, ...]


@dataclass(frozen=True)
class Fact:
    """Along `axis`, step t holds `size` frames from `t * size - delay`. `shape` is that of one step.

    With no time axis, `axis` and `size` are None.
    """

    axis: int | None
    size: int | None
    delay: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def shape_with(self, frames: int) -> tuple[int, ...]:
        return resized(self.shape, self.axis, frames)

    def length_of(self, x: Array) -> int:
        return x.shape[self.axis or 0]

    def frames(self, x: Array, start: int, stop: int | None) -> Array:
        return x[along(self.axis or 0, slice(start, stop))]

    def zeros(self, xp: Namespace, frames: int | None = None) -> Array:
        """One step's worth by default, in the type that JAX has now."""
        shape = self.shape if frames is None else self.shape_with(frames)
        return xp.zeros(shape, jax.dtypes.canonicalize_dtype(self.dtype))


@dataclass(frozen=True)
class Port:
    """An input before the size of a chunk is chosen. `ratio` is its frames for each of the first's."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axis: int | None = None
    ratio: Fraction = Fraction(1)

    def fact(self, size: int) -> Fact:
        frames = int(size * self.ratio)
        shape = resized(self.shape, self.axis, frames)
        return Fact(self.axis, None if self.axis is None else frames, 0, shape, self.dtype)


def is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


def find_ports(
    specs: Mapping[str, Spec], axis: str | Mapping[str, int], dims: Mapping[str, int]
) -> dict[str, Port]:
    """`specs` must have ranks; see `completed`."""
    shapes = {name: spec.shape or () for name, spec in specs.items()}
    symbols = sorted({size for shape in shapes.values() for size in shape if isinstance(size, str)})
    if unknown := [name for name in dims if name not in symbols]:
        raise InvalidInput(f"dims names {listed(unknown)}, but the symbolic dimensions are {listed(symbols)}")
    if not all(map(is_count, dims.values())):
        raise InvalidInput(f"dims must be positive integers, not {dict(dims)}")
    axes = _named_axes(shapes, axis, symbols) if isinstance(axis, str) else _given_axes(shapes, axis)
    lengths = {name: shapes[name][index] for name, index in axes.items()}
    first = next(iter(lengths.values()))
    ports = {}
    for name, spec in specs.items():
        others = (size for index, size in enumerate(shapes[name]) if index != axes.get(name))
        if any(isinstance(size, str) and size in lengths.values() for size in others):
            raise NotStreamable(
                f"input {name!r}, {spec}, has the stream's length on an axis that is not streamed. "
                "Name every input that has a time axis in axis=; one with two cannot stream."
            )
        shape = tuple(n if isinstance(n, int) else int(dims.get(n or "", 1)) for n in shapes[name])
        ports[name] = Port(shape, np.dtype(spec.dtype), axes.get(name), _ratio(lengths.get(name), first))
    return ports


def _multiple(size: Declared) -> tuple[object, Fraction]:
    """A declared size such as 100, "T", "160*T" or "T//2", as a symbol and its factor."""
    if isinstance(size, int):
        return int, Fraction(size)
    parts = re.fullmatch(r"\(?(?:([1-9]\d*)\*)?(\w+)(?://([1-9]\d*))?\)?", (size or "").replace(" ", ""))
    return (parts[2], Fraction(int(parts[1] or 1), int(parts[3] or 1))) if parts else (size, Fraction(1))


def _ratio(size: Declared, first: Declared) -> Fraction:
    (symbol, factor), (base, unit) = _multiple(size), _multiple(first)
    return factor / unit if symbol == base and factor and unit else Fraction(1)


def _named_axes(shapes: Mapping[str, Shape], axis: str, symbols: list[str]) -> dict[str, int]:
    axes = {
        name: index
        for name, shape in shapes.items()
        for index, size in enumerate(shape)
        if axis in (size, _multiple(size)[0])
    }
    if not axes:
        raise InvalidInput(
            f"no input has a dimension {axis!r}; the symbolic dimensions are {listed(symbols)}. "
            "To stream any other, give axis={input name: index}."
        )
    return axes


def _given_axes(shapes: Mapping[str, Shape], axis: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(axis, Mapping) or not axis:
        raise InvalidInput("axis must be the name of a dimension, or a dict from input names to axes")
    if unknown := [name for name in axis if name not in shapes]:
        hint = did_you_mean(unknown, shapes)
        raise InvalidInput(f"the model has no input {listed(unknown)}; it takes {listed(shapes)}{hint}")
    for name, index in axis.items():
        if not isinstance(index, int | np.integer) or not -len(shapes[name]) <= index < len(shapes[name]):
            raise InvalidInput(f"input {name!r} has rank {len(shapes[name])}, and no axis {index!r}")
    return {name: int(axis[name]) % len(shapes[name]) for name in shapes if name in axis}


def completed(name: str, spec: Spec, graph: Graph, tensors: Mapping[str, Array]) -> Spec:
    """An input's type, with what the file leaves open filled in from the layer that reads it."""
    if spec.containers or spec.dtype == TEXT:
        raise NotStreamable(f"input {name!r} is a {spec}; a stream takes only tensors of numbers")
    needed = _needed_type(name, graph, tensors)
    shape, dtype = needed.shape if spec.shape is None else spec.shape, spec.dtype or needed.dtype
    if shape is None or dtype is None:
        raise InvalidInput(f"the file does not say what type or rank input {name!r} has; declare it there")
    if needed.shape is not None and len(needed.shape) == len(shape):
        shape = tuple(a if isinstance(a, int) else b or a for a, b in zip(shape, needed.shape, strict=True))
    return Spec(dtype, shape)


def _needed_type(name: str, graph: Graph, tensors: Mapping[str, Array]) -> Spec:
    for node in filter(None, graph.readers.get(name, ())):
        w = tensors.get(node.input("w")) if node.inputs[:1] == (name,) else None
        if w is not None and node.is_a(conv.conv, conv.conv_transpose):
            channels = w.shape[1] * node.get("group") if node.is_a(conv.conv) else w.shape[0]
            return Spec(w.dtype, (None, channels, *[None] * (w.ndim - 2)))
        if w is not None and node.is_a(recurrent.rnn, recurrent.gru, recurrent.lstm):
            return Spec(w.dtype, (None, None, w.shape[2]))
        keeps_type = node.op.elementwise and len(node.inputs) == 1 and "to" not in node.attributes
        if keeps_type and (found := _needed_type(node.outputs[0], graph, tensors)).shape is not None:
            return found
    return Spec(None, None)


def by_name(facts: Mapping[str, Fact], given: object, what: str) -> Mapping[str, object]:
    """One array, a tuple in graph order or a dict, as a dict with exactly these names."""
    if type(given) is not dict and not isinstance(given, Mapping):
        several = (tuple, list) if len(facts) > 1 else (tuple,)
        items = given if isinstance(given, several) else () if given is None else (given,)
        if len(items) != len(facts):
            raise InvalidInput(f"{what} takes {listed(facts)}, but got {len(items)} inputs")
        return dict(zip(facts, items, strict=True))
    if given.keys() != facts.keys():
        raise InvalidInput(f"{what} takes {listed(facts)}, but got {listed(given)}")
    return given


def checked(name: str, fact: Fact, value: object, frames: int | None = None) -> Array:
    """An input as an array with this many frames; None allows any number."""
    x = convert(name, Spec(fact.dtype, None), value)
    has_time = fact.axis is not None and x.ndim == len(fact.shape)
    own = fact.shape_with(fact.length_of(x)) if has_time else fact.shape
    wanted = own if frames is None else fact.shape_with(frames)
    if x.shape != wanted:
        short, other = "Pad a short chunk and give valid=, or use open().", "dims= sets symbolic dimensions."
        spec = Spec(fact.dtype, wanted if has_time else resized(fact.shape, fact.axis, frames))
        problem = f"input {name!r} must be {spec}, but has shape {list(x.shape)}"
        raise InvalidInput(f"{problem}. {short if x.shape == own else other}")
    return narrowed(x) if is_static(x) else x
