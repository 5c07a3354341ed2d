"""Expressions to a `GraphProto`: only what the outputs need, each node in the graph where it costs least."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import AttributeProto, helper

from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.schemas import schema_of
from onnx2jax.core.values import is_text
from onnx2jax.errors import plain
from onnx2jax.files.skeleton import stub
from onnx2jax.ops.tensor.shape import identity, split_
from onnx2jax.ops.tensor.slicing import slice_
from onnx2jax.pulse.saving.nodes import Edge, Expression, InnerGraph

Scope = ChainMap[Edge, str]


class Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = dict.fromkeys(taken, 1)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 1
        return name


class Writer:
    """Constants become stubs in the main graph, which all subgraphs share. `arrays` has their contents."""

    def __init__(self, opsets: Mapping[str, int], names: Names) -> None:
        self._opsets, self._names = opsets, names
        self._constants: dict[Edge, str] = {}
        self._read: set[Edge] = set()
        self.arrays: list[np.ndarray] = []
        self.domains = {""}

    def main(self, name: str, inputs: Mapping[str, Edge], outputs: Mapping[str, Edge]) -> onnx.GraphProto:
        self._read = edges_behind(outputs.values())
        graph = self._graph(name, inputs, outputs, ChainMap())
        named = zip(self._constants.values(), self.arrays, strict=True)
        graph.initializer.extend(stub(own, array, slot) for slot, (own, array) in enumerate(named))
        return graph

    def _graph(
        self, name: str, inputs: Mapping[str, Edge], outputs: Mapping[str, Edge], outer: Scope
    ) -> onnx.GraphProto:
        scope = outer.new_child({x: own for own, x in inputs.items()})
        wanted = {y: own for own, y in outputs.items()}
        ordered = sorted(_with_splits(_at_this_level(outputs.values(), scope)), key=lambda node: node.serial)
        nodes = [self._node(node, scope, wanted) for node in ordered]
        for own, y in outputs.items():
            if self._name(y, scope) != own:
                nodes.append(helper.make_node(BY_FUNCTION[identity].name, [self._name(y, scope)], [own]))
        taken, given = ([_declared(*pair) for pair in side.items()] for side in (inputs, outputs))
        return helper.make_graph(nodes, name, taken, given)

    def _name(self, x: Edge, scope: Scope) -> str:
        if x.content is None:
            return scope[x]
        if x not in self._constants:
            self._constants[x] = self._names.fresh(x.name or "constant")
            self.arrays.append(x.content)
        return self._constants[x]

    def _node(self, node: Expression, scope: Scope, wanted: Mapping[Edge, str]) -> onnx.NodeProto:
        op = node.op
        schema = schema_of(op.name, op.domain, self._opsets[op.domain])
        inputs = ["" if x is None else self._name(x, scope) for x in node.inputs]
        attributes = [
            self._attribute(key, value, schema.attributes[key].type if schema else None, scope)
            for key, value in node.attributes.items()
        ]
        required = len(node.outputs) if node.bodies else schema.min_output if schema else 1
        outputs = []
        for index, (y, name) in enumerate(itertools.zip_longest(node.outputs, node.names)):
            is_named, stem = name or index < required or y in self._read, plain(name or op.name.lower())
            outputs.append((wanted.get(y) or self._names.fresh(stem)) if is_named else "")
            scope[y] = outputs[-1]
        while not outputs[-1]:
            outputs.pop()
        self.domains.add(op.domain)
        proto = helper.make_node(op.name, inputs, outputs, outputs[-1], domain=op.domain or None)
        proto.attribute.extend(attributes)
        return proto

    def _attribute(self, key: str, value: object, kind: int | None, scope: Scope) -> AttributeProto:
        if isinstance(value, InnerGraph):
            inputs = {self._names.fresh("carried"): x for x in value.inputs}
            outputs = {self._names.fresh("result"): y for y in value.outputs}
            return helper.make_attribute(key, self._graph(key, inputs, outputs, scope))
        if isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(value.astype(object) if is_text(value) else value)
        elif kind is not None and int(kind) in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            value = np.asarray(value, float).tolist()
        return helper.make_attribute(key, value)


def _declared(name: str, x: Edge) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)


def _reads(node: Expression) -> list[Edge]:
    return [*node.reads, *(y for body in node.bodies for y in body.outputs)]


def edges_behind(outputs: Iterable[Edge]) -> set[Edge]:
    found, pending = set[Edge](), list(outputs)
    while pending:
        if (x := pending.pop()) not in found:
            found.add(x)
            pending += _reads(x.node) if x.node else ()
    return found


def _at_this_level(outputs: Iterable[Edge], scope: Scope) -> set[Expression]:
    """The nodes still to be written. A branch keeps what it alone needs, and a loop what varies in it."""
    nodes, seen = set[Expression](), set[tuple[Expression, frozenset[Edge]]]()
    pending = [(y, frozenset[Edge]()) for y in outputs]
    while pending:
        x, varying = pending.pop()
        if x.bound.isdisjoint(varying):
            varying = frozenset()
        if x in scope or x.node is None or (x.node, varying) in seen:
            continue
        seen.add((x.node, varying))
        nodes.update(() if varying else [x.node])
        pending += ((y, varying) for y in x.node.reads)
        if len(bodies := x.node.bodies) > 1:
            shared = set.intersection(*(_at_this_level(branch.outputs, scope) for branch in bodies))
            pending += ((node.outputs[0], varying) for node in shared)
        else:
            pending += ((y, varying.union(body.inputs)) for body in bodies for y in body.outputs)
    return nodes


def _with_splits(nodes: set[Expression]) -> set[Expression]:
    """Slices that share out a tensor between them, as those of a delay line do, become one Split."""
    pieces: dict[tuple[Edge, int], dict[int, Expression]] = {}
    for node in sorted((node for node in nodes if node.op.function is slice_), key=lambda node: node.serial):
        x, *bounds = node.reads
        starts, _, axes, steps = (np.asarray(y.content).tolist() for y in bounds)
        if steps == [1]:
            pieces.setdefault((x, axes[0]), {})[starts[0]] = node
    for (x, axis), by_start in pieces.items():
        parts, end = list[Expression](), 0
        while end in by_start:
            parts.append(by_start[end])
            end += parts[-1].outputs[0].shape[axis]
        if end == x.shape[axis]:
            outputs = [part.outputs[0] for part in parts]
            sizes = np.array([y.shape[axis] for y in outputs], np.int64)
            inputs, serial = [x, Edge(sizes.shape, sizes.dtype, sizes)], min(part.serial for part in parts)
            nodes = nodes.difference(parts) | {
                Expression(BY_FUNCTION[split_], inputs, {"axis": axis}, (), outputs, serial)
            }
    return nodes
