"""Turns onnx-ir's graph into ours: names made unique, functions inlined, stored tensors set aside."""

import contextvars
import logging
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx2jax import limits
from onnx2jax.errors import Error, InvalidModel, plain
from onnx2jax.graph import Graph, Node, make_node
from onnx2jax.loading import opsets
from onnx2jax.loading.declared import inferred_types, read_spec
from onnx2jax.loading.skeleton import Skeleton
from onnx2jax.loading.tensors import decode, text
from onnx2jax.ops.values import TEXT
from onnx2jax.signature import Spec

_LITERALS: dict[str, Any] = {"value_int": np.int64, "value_float": np.float32, "value_string": TEXT}

# onnx-ir logs the faults that we go on to report as errors.
_importing = contextvars.ContextVar("importing", default=False)
logging.getLogger("onnx_ir.serde").addFilter(lambda _: not _importing.get())


@dataclass(eq=False)
class Loaded:
    skeleton: Skeleton
    graph: Graph = field(init=False)
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    """Initializers and the values of Constant nodes, from every level."""
    initializers: set[str] = field(default_factory=set)
    slots: dict[int, str] = field(default_factory=dict)
    """The name of each of the skeleton's arrays."""
    specs: dict[str, Spec] = field(default_factory=dict)
    """What is declared of the inputs and outputs of every graph."""
    optional_inputs: list[str] = field(default_factory=list)

    @property
    def metadata(self) -> dict[str, str]:
        return {text(entry.key): text(entry.value) for entry in self.skeleton.proto.metadata_props}

    @cached_property
    def inferred(self) -> dict[str, onnx.TypeProto]:
        return inferred_types(self.skeleton.proto)

    def spec(self, name: str) -> Spec:
        return self.specs.get(name) or read_spec(self.inferred.get(name, onnx.TypeProto()))


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    calls: int = 0
    depth: int = 0


def import_model(skeleton: Skeleton) -> Loaded:
    token = _importing.set(True)
    try:
        return _Importer(skeleton).run()
    except Error:
        raise
    except (ir.serde.SerdeError, ValueError, TypeError, AttributeError, KeyError, AssertionError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InvalidModel(f"the model is malformed: {plain(str(cause))[:300]}") from error
    finally:
        _importing.reset(token)


class _Importer:
    def __init__(self, skeleton: Skeleton) -> None:
        self.model = ir.serde.deserialize_model(skeleton.proto)
        self.loaded = Loaded(skeleton)
        self.taken: dict[str, int] = {}
        self.node_count = 0
        self.sizes: dict[ir.Function, int] = {}

    def run(self) -> Loaded:
        main = self.model.graph
        scope = _Scope(ChainMap(), opsets.read_opsets(self.model.opset_imports))
        _sort(main)
        for function in self.model.functions.values():
            _sort(function)
        limits.enforce(self._expanded_size(main, 0), limits.EXPANDED_NODES, "nodes after function expansion")
        # The main graph's names are the user's, so they are claimed before any subgraph's.
        values = (*main.inputs, *main.initializers.values(), *(v for node in main for v in node.outputs))
        self.taken = {value.name: 1 for value in values if value.name}
        if not main.outputs:
            raise InvalidModel("the graph has no outputs")
        self.loaded.graph = self._graph(main, scope)
        self.loaded.optional_inputs = [v.name for v in main.inputs if v.name in main.initializers and v.name]
        return self.loaded

    def _expanded_size(self, graph: ir.Graph | ir.Function, calls: int) -> int:
        """Counted without expanding, so that a file whose functions multiply is refused quickly."""
        limits.enforce(calls, limits.FUNCTION_DEPTH, "function nesting (functions may not be recursive)")
        size = 0
        for node in ir.traversal.RecursiveGraphIterator(graph):
            function = self.model.functions.get(node.op_identifier())
            if function is not None and function not in self.sizes:
                self.sizes[function] = self._expanded_size(function, calls + 1)
            size += 1 if function is None else 1 + self.sizes[function]
        return size

    def _define(self, name: str | None, scope: _Scope) -> str:
        if not name:
            return ""
        if name in scope.names.maps[0]:
            raise InvalidModel(f"the name {name!r} is defined twice")
        unique = (scope.prefix + name).replace("\x1f", "\\x1f")
        if scope.depth or scope.calls:
            stem = unique
            while unique in self.taken:
                self.taken[stem] += 1
                unique = f"{stem}#{self.taken[stem]}"
            self.taken[unique] = 1
        scope.names[name] = unique
        return unique

    def _graph(self, graph: ir.Graph, scope: _Scope) -> Graph:
        for name, value in graph.initializers.items():
            self.loaded.initializers.add(self._store(self._define(name, scope), value.const_value))
        required = [value for value in graph.inputs if value.name not in graph.initializers]
        inputs = tuple(self._define(value.name, scope) for value in required)
        nodes: list[Node] = []
        for node in graph:
            self._node(node, scope, nodes)
        for value in graph.outputs:
            if value.name not in scope.names:
                raise InvalidModel(f"nothing produces the output {value.name!r}")
        if not all(inputs):
            raise InvalidModel("an input of the graph has no name")
        for value in (*graph.inputs, *graph.outputs):
            declared = ir.serde.serialize_value(value).type
            self.loaded.specs.setdefault(scope.names[value.name or ""], read_spec(declared))
        return Graph(inputs, tuple(nodes), tuple(scope.names[value.name or ""] for value in graph.outputs))

    def _node(self, node: ir.Node, scope: _Scope, nodes: list[Node]) -> None:
        self.node_count += 1
        limits.enforce(self.node_count, limits.EXPANDED_NODES, "nodes after function expansion")
        name = scope.prefix + text(node.name or next((v.name for v in node.outputs if v.name), node.op_type))
        for value in node.inputs:
            if value is not None and value.name not in scope.names:
                raise InvalidModel(f"node {name!r} reads {value.name!r}, which nothing defines")
        inputs = [scope.names[value.name or ""] if value is not None else "" for value in node.inputs]
        given = {
            k: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a
            for k, a in node.attributes.items()
        }
        attributes = {key: attribute for key, attribute in given.items() if attribute is not None}
        function = self.model.functions.get(node.op_identifier())
        operator = None if function else opsets.resolve(node.op_type, node.domain, scope.opsets)
        if function is None and (node.domain, node.op_type) == ("", "Constant"):
            return self._constant(name, node, attributes, scope, nodes)
        if function is None and operator is None and node.domain in opsets.NEWEST:
            types = [self._type(value) for value in inputs]
            function = opsets.standard_function(node, scope.opsets.get(node.domain, 1), types)
        if function is not None:
            results = self._inline(function, name, inputs, attributes, scope, nodes)
            if len(node.outputs) > len(results):
                raise InvalidModel(f"node {name!r} has more outputs than the function that it calls")
            for output, result in zip(node.outputs, results, strict=False):
                if output.name:
                    nodes.append(make_node("Identity", [result], self._define(output.name, scope), name=name))
            return None
        values = {key: self._attribute(attribute, scope) for key, attribute in attributes.items()}
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = tuple(self._define(value.name, scope) for value in node.outputs)
        operator = operator or opsets.missing(node.op_type, node.domain)
        return nodes.append(Node(name, operator, tuple(inputs), outputs, values))

    def _inline(
        self,
        function: ir.Function,
        name: str,
        inputs: list[str],
        attributes: Mapping[str, Any],
        scope: _Scope,
        nodes: list[Node],
    ) -> list[str]:
        limits.enforce(scope.calls + 1, limits.FUNCTION_DEPTH, "function nesting")
        if len(inputs) > len(function.inputs):
            raise InvalidModel(f"node {name!r} has more inputs than the function that it calls")
        bound = {
            value.name or "": (*inputs, *[""] * len(function.inputs))[i]
            for i, value in enumerate(function.inputs)
        }
        defaults = {
            key: attribute for key, attribute in function.attributes.items() if attribute.value is not None
        }
        # A graph passed as an attribute captures the caller's names, so it is converted out here.
        passed = {k: self._attribute(a, scope) if _is_graph(a) else a for k, a in attributes.items()}
        versions = {
            **scope.opsets,
            **(opsets.read_opsets(function.opset_imports) if function.opset_imports else {}),
        }
        inner = _Scope(ChainMap(bound), versions, defaults | passed, f"{name}/", scope.calls + 1, scope.depth)
        for node in function:
            self._node(node, inner, nodes)
        return [inner.names[value.name or ""] for value in function.outputs]

    def _constant(
        self, name: str, node: ir.Node, attributes: Mapping[str, ir.Attr], scope: _Scope, nodes: list[Node]
    ) -> None:
        if len(attributes) != 1 or len(node.outputs) != 1:
            raise InvalidModel(f"node {name!r} (Constant) must have one attribute and one output")
        ((kind, attribute),) = attributes.items()
        output = self._define(node.outputs[0].name, scope)
        if kind != "value":
            self.loaded.tensors[output] = np.array(
                self._attribute(attribute, scope), _LITERALS[kind.rstrip("s")]
            )
        elif (stored := self._store(output, attribute.as_tensor())) != output:
            nodes.append(make_node("Identity", [stored], output, name=name))

    def _store(self, name: str, tensor: Any) -> str:
        """The tensor's name in the table. A function's weight is one weight, however many calls it has."""
        if isinstance(tensor, ir.ExternalTensor):
            name = self.loaded.slots.setdefault(int(str(tensor.location)), name)
        self.loaded.tensors[name] = self._array(tensor)
        return name

    def _array(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, ir.ExternalTensor):
            return self.loaded.skeleton.arrays[int(str(tensor.location))]
        return decode(
            tensor.raw if isinstance(tensor.raw, onnx.TensorProto) else ir.serde.serialize_tensor(tensor)
        )

    def _attribute(self, attribute: ir.Attr | Graph, scope: _Scope) -> Any:
        if isinstance(attribute, Graph):
            return attribute
        if _is_graph(attribute):
            limits.enforce(scope.depth + 1, limits.SUBGRAPH_DEPTH, "subgraph nesting")
            inner = _Scope(
                scope.names.new_child(),
                scope.opsets,
                scope.attributes,
                scope.prefix,
                scope.calls,
                scope.depth + 1,
            )
            return self._graph(attribute.as_graph(), inner)
        if isinstance(attribute.value, list | tuple):
            return [self._item(item) for item in attribute.value]
        return self._item(attribute.value)

    def _item(self, value: Any) -> Any:
        if isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            return text(value)
        return self._array(value) if hasattr(value, "numpy") else value

    def _type(self, name: str) -> onnx.TypeProto:
        return self.loaded.inferred.get(name, onnx.TypeProto())


def _is_graph(attribute: Any) -> bool:
    return isinstance(attribute, ir.Attr) and attribute.type == ir.AttributeType.GRAPH


def _sort(graph: ir.Graph | ir.Function) -> None:
    try:
        graph.sort()
    except ValueError:
        raise InvalidModel(f"graph {graph.name!r} has a cycle: a node depends on its own output") from None
