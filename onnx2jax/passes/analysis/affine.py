"""Reads a loop's integer arithmetic as sums, and its condition as sums that must be positive."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from onnx2jax.core import Graph
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.math.arithmetic import add, greater, greater_equal, less, less_equal, multiply, subtract
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.math.generators import constant_of_shape
from onnx2jax.ops.math.reductions import reduce_product
from onnx2jax.ops.tensor.sequences import sequence_length
from onnx2jax.ops.tensor.shape import identity, reshape, shape_of, size_of, squeeze, unsqueeze
from onnx2jax.passes.analysis.static import content_inputs, find_static

Sum: TypeAlias = dict[str, int]
"""The factor of each value, where `ONE` names the number 1. No factor is 0."""

ONE = ""
_EXACT_IN_FLOAT = 2**24
_LARGEST_FLOAT_STEP = 8
_DEEPEST = 12
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_RESHAPING = (identity, squeeze, unsqueeze, reshape)
_KEEP_TYPE = (add, subtract, multiply, arithmetic.div, arithmetic.minimum, arithmetic.maximum, reduce_product)


def plus(a: Sum, b: Sum, times: int = 1) -> Sum:
    factors = {name: a.get(name, 0) + times * b.get(name, 0) for name in a | b}
    return {name: factor for name, factor in factors.items() if factor}


def is_number(total: Sum) -> bool:
    return total.keys() <= {ONE}


def fixed_values(graph: Graph, constants: Container[str]) -> set[str]:
    """The values that follow from shapes and constants."""
    return {name for name, origin in find_static(graph, constants).origins.items() if not origin.is_computed}


@dataclass(frozen=True)
class Sums:
    """For one loop. Each term of a sum is its `iteration`, or an int32 or int64 in `fixed`.

    `counters` has the start and the step of each carried counter.
    """

    graph: Graph
    constants: Mapping[str, np.ndarray]
    fixed: Container[str]
    iteration: str
    going: str
    counters: Mapping[str, tuple[str, int]]

    def gaps(self, name: str, depth: int = 0) -> list[Sum] | None:
        """Sums that are all positive exactly when a condition holds; None if it is not of that kind."""
        known, node = self._constant(name), self.graph.producers.get(name)
        if name == self.going or (known is not None and known.dtype == bool and known.item()):
            return []
        if node is None or depth > _DEEPEST:
            return None
        if node.is_a(*_RESHAPING) or (node.is_a(cast) and node.get("to") == TensorProto.BOOL):
            return self.gaps(node.inputs[0], depth + 1)
        if node.is_a(arithmetic.logical_and) and len(node.inputs) == 2:
            first, second = (self.gaps(side, depth + 1) for side in node.inputs)
            return None if first is None or second is None else first + second
        if not node.is_a(less, less_equal, greater, greater_equal) or len(node.inputs) != 2:
            return None
        gap = self._difference(*(node.inputs[::-1] if node.is_a(less, less_equal) else node.inputs))
        return None if gap is None else [plus(gap, {ONE: int(node.is_a(less_equal, greater_equal))})]

    def _difference(self, high: str, low: str) -> Sum | None:
        a, b = self.of(high), self.of(low)
        if a is None and b is None:  # tf2onnx compares integers as floats
            a, b = self._of_float(high), self._of_float(low)
            if a is None or b is None or not (self._stays_exact(a, b) or self._stays_exact(b, a)):
                return None
        return None if a is None or b is None else plus(a, b, -1)

    def _stays_exact(self, side: Sum, other: Sum) -> bool:
        """Whether a float holds one side of a comparison exactly: always, or for a million trips."""
        start, step = side.get(ONE, 0), side.get(self.iteration, 0)
        counts = self.iteration not in other and abs(step) <= _LARGEST_FLOAT_STEP
        return (
            side.keys() <= {ONE, self.iteration} and abs(start) < _EXACT_IN_FLOAT / 2 and (counts or not step)
        )

    def _of_float(self, name: str) -> Sum | None:
        while (node := self.graph.producers.get(name)) and node.is_a(*_RESHAPING):
            name = node.inputs[0]
        if node and node.is_a(cast) and node.get("to") in (TensorProto.FLOAT, TensorProto.DOUBLE):
            return self.of(node.inputs[0])
        known = self._constant(name)
        if known is None or known.dtype not in (np.float32, np.float64):
            return None
        return plus({}, {ONE: int(known.item())}) if known.item().is_integer() else None

    def of(self, name: str, depth: int = 0) -> Sum | None:
        """An int32 or int64 of one item; None if it is anything else, or might overflow."""
        if name == self.iteration:
            return {name: 1}
        if (known := self._constant(name)) is not None:
            return plus({}, {ONE: known.item()}) if known.dtype in (np.int32, np.int64) else None
        if depth < _DEEPEST and (total := self._of_parts(name, depth + 1)) is not None:
            return total
        return {name: 1} if name in self.fixed and self._is_size(name) else None

    def _of_parts(self, name: str, depth: int) -> Sum | None:
        node = self.graph.producers.get(name)
        if name in self.counters:
            start, step = self.counters[name]
            first = self.of(start, depth)
            return None if first is None else _if_small(plus(first, {self.iteration: step}))
        if node and node.is_a(*_RESHAPING):
            return self.of(node.inputs[0], depth)
        if node and node.is_a(cast) and node.get("to") in _INTEGERS:
            total = self.of(node.inputs[0], depth)
            return (
                None
                if total is None
                else _if_small(total, 2**31 if node.get("to") == _INTEGERS[0] else 2**63)
            )
        if node is None or not node.is_a(add, subtract, multiply) or len(node.inputs) != 2:
            return None
        a, b = (self.of(term, depth) for term in node.inputs)
        if a is None or b is None:
            return None
        if not node.is_a(multiply):
            return _if_small(plus(a, b, 1 if node.is_a(add) else -1))
        a, b = sorted((a, b), key=is_number)
        return _if_small(plus({}, a, b.get(ONE, 0))) if is_number(b) else None

    def _constant(self, name: str) -> np.ndarray | None:
        """One item that is stored, or that a pass has made."""
        node = self.graph.producers.get(name)
        is_made = node and node.is_a(constant_of_shape) and node.get("shape") == []
        known = node.get("value") if node and is_made else self.constants.get(name)
        return known if known is not None and known.size == 1 else None

    def _is_size(self, name: str) -> bool:
        """Whether it is an int32 or int64 for certain, and no huge constant goes into it."""
        for step in self.graph.ancestors([name], lambda node: bool(content_inputs(node))):
            operands = (self.constants.get(step.inputs[i]) for i in step.op.data_places(len(step.inputs)))
            if any(x is not None and x.dtype.kind in "iuf" and np.any(abs(x / 2**30) >= 1) for x in operands):
                return False
        while (node := self.graph.producers.get(name)) and (node.op.moves or node.is_a(*_KEEP_TYPE)):
            name = node.input(node.op.moves[0]) if node.op.moves else node.inputs[0]
        if node is None:
            return name in self.constants and self.constants[name].dtype in (np.int32, np.int64)
        return node.is_a(shape_of, size_of, sequence_length) or (
            node.is_a(cast) and node.get("to") in _INTEGERS
        )


def _if_small(total: Sum, limit: int = _EXACT_IN_FLOAT) -> Sum | None:
    return total if all(abs(factor) < limit for factor in total.values()) else None
