"""A model's own functions, and the bodies by which the standard defines some operators."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from onnx2jax import limits
from onnx2jax.files.opsets import domain_of


class LocalFunctions:
    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._functions = {(domain_of(f), f.name, f.overload): f for f in functions}
        self._sizes: dict[tuple[str, str, str], Counter[str]] = {}

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get(_key(node))

    def expanded_size(self, nodes: Iterable[onnx.NodeProto], calls: int = 0, depth: int = 0) -> Counter[str]:
        """Counted without expanding, so that a file whose functions multiply is refused quickly.

        The count of nodes is under "". A name counts the uses of the graph passed as that attribute.
        """
        limits.enforce(calls, limits.FUNCTION_DEPTH, "function nesting (functions may not be recursive)")
        limits.enforce(depth, limits.SUBGRAPH_DEPTH, "subgraph nesting")
        size: Counter[str] = Counter()
        for node in nodes:
            key = _key(node)
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = self.expanded_size(self._functions[key].node, calls + 1, depth)
            called = self._sizes.get(key)
            size[""] += 1 + (called[""] if called else 0)
            for attribute in (a for a in node.attribute if a.type == a.GRAPH):
                uses = 1 if called is None else called[attribute.name]
                inner = Counter([attribute.ref_attr_name])
                if not attribute.ref_attr_name:
                    inner = self.expanded_size(attribute.g.node, calls, depth + 1)
                size.update({name: count * uses for name, count in inner.items()})
        return size


def _key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload


def standard_function(
    schema: Any,
    node: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    types: Sequence[onnx.TypeProto],
) -> onnx.FunctionProto | None:
    """`attributes` are the node's own, with references to a caller's resolved."""
    if schema.has_function:
        body = schema.function_body
    elif schema.has_context_dependent_function:
        call = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        try:
            described = [t.SerializeToString() for t in types]
            content = schema.get_context_dependent_function(call.SerializeToString(), described)
        except (RuntimeError, IndexError, TypeError, ValueError):
            return None
        body = onnx.FunctionProto.FromString(content)
    else:
        return None
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return body if body.node else None
