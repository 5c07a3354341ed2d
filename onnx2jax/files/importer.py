"""Turns a model's proto into our graph: names made unique, functions inlined, stored tensors set aside."""

import hashlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import AttributeProto

from onnx2jax import limits
from onnx2jax.core import Graph, Node, Spec, make_node
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.schemas import schema_of
from onnx2jax.core.values import TEXT
from onnx2jax.errors import InvalidModel, plain
from onnx2jax.files import opsets
from onnx2jax.files.declared import inferred_types, read_spec
from onnx2jax.files.functions import LocalFunctions, standard_function
from onnx2jax.files.order import defined_names, in_order
from onnx2jax.files.skeleton import NOT_AN_INPUT, Skeleton, is_marked_trained, slot_of
from onnx2jax.files.tensors import decode, text
from onnx2jax.ops.control.loop import loop
from onnx2jax.ops.control.scan import batched_scan, scan
from onnx2jax.ops.tensor.shape import identity

_LITERALS: dict[str, DTypeLike] = {"value_int": np.int64, "value_float": np.float32, "value_string": TEXT}
_WHOLE_FLOATS = {(AttributeProto.INT, AttributeProto.FLOAT), (AttributeProto.INTS, AttributeProto.FLOATS)}
_LONGEST_INLINED_NAME = 1024

T = TypeVar("T")
_Attributes: TypeAlias = Mapping[str, "_Attribute"]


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
    scalars: dict[str, onnx.TensorProto | AttributeProto] = field(default_factory=dict)
    """Where the skeleton holds each of the float tensors that have no slot."""
    trained: set[str] = field(default_factory=set)
    """What `save` marked as weights, because their values would not pass for such."""
    written_opsets: dict[str, int] = field(default_factory=dict)
    """The file's own, which `load` notes before it upgrades the skeleton."""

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
    attributes: _Attributes = field(default_factory=dict)
    prefix: str = ""
    calls: int = 0
    depth: int = 0
    nodes: list[Node] = field(default_factory=list)  # of the graph that is being read


@dataclass(frozen=True)
class _Attribute:
    """A graph passed to a function still reads the names of the scope in which it was written."""

    proto: AttributeProto
    scope: _Scope


class Importer:
    def __init__(self, skeleton: Skeleton) -> None:
        self.loaded = Loaded(skeleton)
        self.functions = LocalFunctions(skeleton.proto.functions)
        # The main graph's names are the user's, so they are claimed before any subgraph's.
        self.taken = dict.fromkeys(map(escaped, defined_names(skeleton.proto.graph)), 1)
        self.node_count = self.inlined_bytes = 0
        self.decoded: dict[Hashable, tuple[object, Any]] = {}

    def run(self) -> Loaded:
        model = self.loaded.skeleton.proto
        if not model.opset_import:
            raise InvalidModel("the model names no opset, so it is probably truncated. Download it again.")
        if not model.graph.output:
            raise InvalidModel("the graph has no outputs")
        self._count(self.functions.expanded_size(model.graph.node)[""])
        scope = _Scope(ChainMap(), opsets.read_opsets(model.opset_import))
        self.loaded.graph = self._graph(model.graph, scope)
        names = (escaped(value.name) for value in model.graph.input if value.doc_string != NOT_AN_INPUT)
        self.loaded.optional_inputs = [name for name in names if name in self.loaded.initializers]
        return self.loaded

    def _count(self, nodes: int) -> None:
        limits.enforce(nodes, limits.EXPANDED_NODES, "nodes after function expansion")

    def _once(self, proto: object, what: Hashable, read: Callable[[], T]) -> T:
        """What is read from a function's body is shared by all of its calls."""
        key = id(proto), what
        if key not in self.decoded:
            self.decoded[key] = proto, read()  # the proto is kept, so that its id stays its own
        return self.decoded[key][1]

    def _count_bytes(self, size: int) -> None:
        self.inlined_bytes += size
        what = "the bytes of names and attributes after function expansion"
        limits.enforce(self.inlined_bytes, limits.EXPANDED_BYTES, what)

    def _qualified(self, name: str, scope: _Scope) -> str:
        if not scope.calls:
            return text(name)
        self._count_bytes(len(scope.prefix) + len(name))
        return _shortened(scope.prefix + text(name))

    def _define(self, name: str, scope: _Scope) -> str:
        if not name:
            return ""
        if name in scope.names.maps[0]:
            raise InvalidModel(f"the name {name!r} is defined twice")
        unique = stem = escaped(self._qualified(name, scope))
        if scope.depth or scope.calls:
            while unique in self.taken:
                self.taken[stem] += 1
                unique = f"{stem}#{self.taken[stem]}"
            self.taken[unique] = 1
        scope.names[name] = unique
        return unique

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> Graph:
        limits.enforce(scope.depth, limits.SUBGRAPH_DEPTH, "subgraph nesting")
        stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name}
        for name, tensor in stored.items():
            scope.names[name] = self._store(self._define(name, scope), tensor)
            self.loaded.initializers.add(scope.names[name])
        inputs = tuple(self._define(value.name, scope) for value in graph.input if value.name not in stored)
        if not all(inputs):
            raise InvalidModel("an input of the graph has no name")
        for node in in_order(graph.node):
            self._node(node, scope)
        outputs = tuple(_produced(value.name, scope) for value in graph.output)
        for value in (*graph.input, *graph.output):
            self.loaded.specs.setdefault(scope.names[value.name], self._spec(value))
        return Graph(inputs, tuple(scope.nodes), outputs)

    def _spec(self, value: onnx.ValueInfoProto) -> Spec:
        return self._once(value, "spec", lambda: read_spec(value.type))

    def _node(self, node: onnx.NodeProto, scope: _Scope) -> None:
        self.node_count += 1
        self._count(self.node_count)
        name = self._qualified(node.name or next(filter(None, node.output), node.op_type), scope)
        if undefined := [value for value in node.input if value and value not in scope.names]:
            raise InvalidModel(f"node {name!r} reads {undefined[0]!r}, which nothing defines")
        inputs = [scope.names[value] if value else "" for value in node.input]
        attributes = self._resolved(node, scope)
        kind, domain = self._once(node, "kind", lambda: (text(node.op_type), opsets.domain_of(node)))
        if scope.calls:
            protos = (attribute.proto for attribute in attributes.values())
            sizes = (self._once(a, "size", a.ByteSize) for a in protos if a.type != a.GRAPH)
            self._count_bytes(sum(sizes) + sum(map(len, (kind, domain, *node.input, *attributes))))
        function = self.functions.called_by(node)
        operator = None if function else opsets.resolve(kind, domain, scope.opsets)
        if function is None and operator is None and (domain, kind) != ("", "Constant"):
            function = self._standard_function(node, inputs, attributes, scope)
        if function is not None:
            results = self._inline(function, name, inputs, attributes, scope)
            if len(node.output) > len(results):
                raise InvalidModel(f"node {name!r} has more outputs than the function that it calls")
            for output, result in zip(node.output, results, strict=False):
                if output:
                    scope.nodes.append(make_node(identity, [result], self._define(output, scope), name=name))
            return
        values = self._values(f"node {name!r} ({plain(kind)})", node, attributes, scope)
        outputs = tuple(self._define(value, scope) for value in node.output)
        if (domain, kind) == ("", "Constant"):
            scope.nodes.extend(self._constant(name, outputs, attributes, values))
            return
        operator = operator or opsets.missing(kind, domain)
        if operator.function in (loop, scan, batched_scan):
            body = attributes["body"].proto.g if "body" in attributes else onnx.GraphProto()
            values["declared"] = tuple((spec.dtype, spec.shape) for spec in map(self._spec, body.output))
            if operator.function is loop and _counts_in_a_vector(body):
                values["counter_rank"] = 1
        if operator.hashes:  # the types inside subgraphs and functions go by other names
            is_known = inputs and not (scope.depth or scope.calls)
            values["key_type"] = self.loaded.spec(inputs[0]).dtype if is_known else None
        while inputs and not inputs[-1]:
            inputs.pop()
        scope.nodes.append(Node(name, operator, tuple(inputs), outputs, values))

    def _resolved(self, node: onnx.NodeProto, scope: _Scope) -> dict[str, _Attribute]:
        """A node's attributes. One that refers to an attribute which the caller left out is left out too."""
        written = self._once(node, "attributes", lambda: {text(a.name): a for a in node.attribute})
        found = {
            name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else _Attribute(a, scope)
            for name, a in written.items()
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def _standard_function(
        self, node: onnx.NodeProto, inputs: list[str], attributes: _Attributes, scope: _Scope
    ) -> onnx.FunctionProto | None:
        domain = opsets.domain_of(node)
        schema = schema_of(node.op_type, domain, scope.opsets.get(domain))
        if schema is None or not schema.min_input <= len(node.input) <= schema.max_input:
            return None
        types = [self.loaded.inferred.get(name, onnx.TypeProto()) for name in inputs]
        protos = {key: attribute.proto for key, attribute in attributes.items()}
        return standard_function(schema, node, protos, types)

    def _inline(
        self, function: onnx.FunctionProto, name: str, inputs: list[str], given: _Attributes, scope: _Scope
    ) -> list[str]:
        limits.enforce(scope.calls + 1, limits.FUNCTION_DEPTH, "function nesting")
        if len(inputs) > len(function.input):
            raise InvalidModel(f"node {name!r} has more inputs than the function that it calls")
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        versions = {**scope.opsets, **opsets.read_opsets(function.opset_import)}
        inner = _Scope(ChainMap(names), versions, {}, f"{_shortened(name)}/", scope.calls + 1, scope.depth)
        defaults = {default.name: _Attribute(default, inner) for default in function.attribute_proto}
        inner = replace(inner, attributes=defaults | dict(given), nodes=scope.nodes)
        for node in self._once(function, "order", lambda: in_order(function.node)):
            self._node(node, inner)
        return [_produced(output, inner) for output in function.output]

    def _values(
        self, label: str, node: onnx.NodeProto, attributes: _Attributes, scope: _Scope
    ) -> dict[str, object]:
        domain = opsets.domain_of(node)
        types = opsets.attribute_types(node.op_type, domain, scope.opsets.get(domain))
        values = {}
        for key, attribute in attributes.items():
            try:
                read = partial(self._value, attribute.proto, types.get(key))
                values[key] = value = self._once(attribute.proto, types.get(key), read)
            except InvalidModel as error:
                raise InvalidModel(f"{label}: attribute {key!r} {error}") from None
            if isinstance(value, onnx.GraphProto):
                names = attribute.scope.names.new_child()
                inner = replace(attribute.scope, names=names, calls=scope.calls, depth=scope.depth + 1)
                values[key] = self._graph(value, replace(inner, nodes=[]))
        return values

    def _value(self, attribute: AttributeProto, expected: int | None) -> object:
        """`expected` is the type that the standard gives it, if any. A graph stays a proto."""
        if attribute.type == attribute.UNDEFINED:
            raise InvalidModel("has no type")
        if attribute.ref_attr_name:
            raise InvalidModel("has a default that refers to another attribute")
        value = onnx.helper.get_attribute_value(attribute)
        if (attribute.type, expected) in _WHOLE_FLOATS:
            return list(map(float, value)) if isinstance(value, list) else float(value)
        if expected is not None and attribute.type != expected:
            wanted, given = map(AttributeProto.AttributeType.Name, (expected, attribute.type))
            raise InvalidModel(f"must be of type {wanted}, not {given}")
        match attribute.type:
            case attribute.STRING:
                return text(value)
            case attribute.TENSOR:
                return self._array(value)
            case attribute.STRINGS:
                return list(map(text, value))
            case attribute.TENSORS:
                return list(map(self._array, value))
        return value

    def _constant(
        self, name: str, outputs: tuple[str, ...], attributes: _Attributes, values: Mapping[str, object]
    ) -> list[Node]:
        kind = next(iter(values), "")
        literal = _LITERALS.get(kind.removesuffix("s"))
        if len(values) != 1 or len(outputs) != 1 or (kind != "value" and literal is None):
            raise InvalidModel(f"node {name!r} (Constant) must have one value and one output")
        if literal is not None:
            array = self._once(attributes[kind].proto, kind, lambda: np.array(values[kind], literal))
            self.loaded.tensors[outputs[0]] = array
            if kind == attributes[kind].proto.name == "value_float":  # and no attribute of a caller
                self.loaded.scalars[outputs[0]] = attributes[kind].proto
        elif (stored := self._store(outputs[0], attributes[kind].proto.t)) != outputs[0]:
            return [make_node(identity, [stored], outputs[0], name=name)]
        return []

    def _store(self, name: str, tensor: onnx.TensorProto) -> str:
        """The tensor's name in the table. A function's weight is one weight, however many calls it has."""
        if name and (slot := slot_of(tensor)) is not None:
            name = self.loaded.slots.setdefault(slot, name)
        self.loaded.tensors[name] = array = self._array(tensor)
        if slot_of(tensor) is None and is_float(array.dtype):
            self.loaded.scalars[name] = tensor
        if is_marked_trained(tensor):
            self.loaded.trained.add(name)
        return name

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        slot = slot_of(tensor)
        if slot is not None:
            return self.loaded.skeleton.arrays[slot]
        return self._once(tensor, "array", lambda: decode(tensor))


def _counts_in_a_vector(body: onnx.GraphProto) -> bool:
    """ONNX Runtime gives a loop's body its counter in the rank that the body declares."""
    return bool(body.input) and len(body.input[0].type.tensor_type.shape.dim) == 1


def _shortened(name: str) -> str:
    """Every name inside a function repeats those of the calls around it, so a huge one is cut short."""
    if len(name) <= _LONGEST_INLINED_NAME:
        return name
    return f"{name[:64]}...{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def escaped(name: str) -> str:
    """Without the separator that `graph.derived` keeps for the passes."""
    return text(name).replace("\x1f", "\\x1f")


def _produced(name: str, scope: _Scope) -> str:
    if not scope.names.get(name):
        raise InvalidModel(f"nothing produces the output {name!r}")
    return scope.names[name]
