"""ONNX nodes as one pool of typed expressions. Equal ones are one object, and constant ones are folded."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnx2jax.core import Call, Context, Operator, Settings
from onnx2jax.core.call import SMALL
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.errors import Error

Function = Callable[..., object]
Shape = tuple[int, ...]
Type = tuple[Shape, np.dtype]

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Edge:
    """A tensor: a constant with its `content`, a result of a `node`, or else an input of some graph.

    `bound` has the inputs that it is computed from.
    """

    shape: Shape
    dtype: np.dtype
    content: np.ndarray | None = None
    node: "Expression | None" = None
    name: str = ""
    bound: frozenset["Edge"] = frozenset()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def operands(self, function: Function) -> list["Edge"]:
        """The inputs of the node that makes it, if that is this operator."""
        return self.node.reads if self.node and self.node.op.function is function else []

    def is_all(self, value: float) -> bool:
        return self.content is not None and bool(np.all(self.content == value))


@dataclass(frozen=True, eq=False)
class InnerGraph:
    """A subgraph. Which nodes lie inside it is decided when it is written."""

    inputs: Sequence[Edge]
    outputs: Sequence[Edge]


@dataclass(eq=False)
class Expression:
    """An output that has one of the `names` is written even if nothing reads it."""

    op: Operator
    inputs: Sequence[Edge | None]
    attributes: Mapping[str, object]
    names: Sequence[str] = ()
    outputs: list[Edge] = field(default_factory=list)
    serial: int = field(default_factory=_serials.__next__)  # a node is younger than all that it reads

    @property
    def reads(self) -> list[Edge]:
        return [x for x in self.inputs if x is not None]

    @property
    def bodies(self) -> list[InnerGraph]:
        return [x for x in self.attributes.values() if isinstance(x, InnerGraph)]


def placeholder(shape: Sequence[int], dtype: DTypeLike, name: str = "") -> Edge:
    """An input of a graph or a body."""
    edge = Edge(tuple(shape), np.dtype(dtype), name=name)
    object.__setattr__(edge, "bound", frozenset([edge]))
    return edge


def frozen(value: object) -> Hashable:
    """An attribute or an array as a key that stands for its content."""
    if isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.kind in "OT" else value.tobytes()
        return value.shape, value.dtype, hashlib.sha256(content).digest()
    if isinstance(value, Mapping):
        return tuple((key, frozen(value[key])) for key in sorted(value))
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


class Pool:
    def __init__(self) -> None:
        self._made: dict[Hashable, list[Edge]] = {}

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Edge:
        array = np.asarray(value, dtype)
        return self._made.setdefault(frozen(array), [Edge(array.shape, array.dtype, array)])[0]

    def integers(self, values: Sequence[int]) -> Edge:
        return self.constant(values, np.int64)

    def one(
        self, function: Function, shape: Shape, dtype: DTypeLike, /, *inputs: Edge, **attributes: object
    ) -> Edge:
        return self.node(BY_FUNCTION[function], inputs, attributes, [(shape, np.dtype(dtype))])[0]

    def node(
        self,
        op: Operator,
        inputs: Sequence[Edge | None],
        attributes: Mapping[str, object],
        types: Sequence[Type],
        names: Sequence[str] = (),
    ) -> list[Edge]:
        key = op.name, op.domain, tuple(inputs), frozen(attributes), tuple(types)
        if key not in self._made:
            node = Expression(op, inputs, attributes, names)
            self._made[key] = self._folded(node, types) or self._results(node, types)
        return self._made[key]

    def _results(self, node: Expression, types: Sequence[Type]) -> list[Edge]:
        inner = (y.bound.difference(body.inputs) for body in node.bodies for y in body.outputs)
        bound = frozenset[Edge]().union(*(x.bound for x in node.reads), *inner)
        node.outputs = [Edge(shape, dtype, node=node, bound=bound) for shape, dtype in types]
        return [y if y.size else self.constant(np.zeros(y.shape, y.dtype)) for y in node.outputs]

    def _folded(self, node: Expression, types: Sequence[Type]) -> list[Edge] | None:
        """A large result that outgrows its inputs, such as dequantised weights, stays out of the file."""
        if not node.op.foldable or node.bodies or any(x.content is None for x in node.reads):
            return None
        shape, dtype = types[0]
        if math.prod(shape) > max(SMALL, sum(x.size * x.dtype.itemsize for x in node.reads) / dtype.itemsize):
            return None
        contents = [x and x.content for x in node.inputs]
        call = Call(node.op, contents, node.attributes, Context(Settings(), outputs="y" * len(types)), True)
        with contextlib.suppress(Error):  # no fault in a branch that does not run
            pairs = zip(call(), types, strict=True)
            return [self.constant(np.reshape(y, shape), dtype) for y, (shape, dtype) in pairs]
        return None
