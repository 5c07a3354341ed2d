"""Finds the operator that a node means at its opset version."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnx2jax.errors import InvalidModel, Unsupported, plain
from onnx2jax.ops.registry import ML, Operator, define, find
from onnx2jax.ops.values import AsIs

OLDEST = 7
NEWEST = {"": 29, ML: 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}


def read_opsets(imports: Mapping[str, int]) -> dict[str, int]:
    opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in imports.items()}
    if not opsets:
        raise InvalidModel("the model names no opset, so it is probably truncated. Download it again.")
    return opsets


def resolve(name: str, domain: str, opsets: Mapping[str, int]) -> Operator | None:
    version = opsets.get(domain)
    if domain in NEWEST and version is not None and version > NEWEST[domain]:
        raise Unsupported(
            f"the model uses opset {version} of {plain(domain or 'ai.onnx')}, and the newest that onnx2jax "
            f"knows is {NEWEST[domain]}. Upgrade onnx2jax, or export the model at an older opset."
        )
    if not domain and version is None:
        raise InvalidModel(f"the model uses {name!r}, but names no opset of ai.onnx; it may be truncated")
    if (
        not domain
        and version is not None
        and version < OLDEST
        and _since(name, version) != _since(name, OLDEST)
    ):
        raise Unsupported(
            f"{name!r} at opset {version} is older than opset {OLDEST}, the oldest supported. "
            "Convert the model with onnx.version_converter."
        )
    return find(name, domain, version)


def missing(name: str, domain: str) -> Operator:
    """Stands for an operator that we lack, which is no error if the node is cut away."""
    return define(name, not_implemented, domain=domain)


def not_implemented(*inputs: AsIs, **attributes: Any) -> None:
    raise NotImplementedError("the operator is not supported")


def standard_function(node: ir.Node, version: int, types: Sequence[onnx.TypeProto]) -> ir.Function | None:
    """The body by which the standard defines the node's operator, if it has one."""
    try:
        schema: Any = onnx.defs.get_schema(node.op_type, version, node.domain)
        if schema.has_function:
            body = schema.function_body
        elif schema.has_context_dependent_function:
            described = [t.SerializeToString() for t in types]
            content = schema.get_context_dependent_function(ir.to_proto(node).SerializeToString(), described)
            body = onnx.FunctionProto.FromString(content)
        else:
            return None
    except (onnx.defs.SchemaError, RuntimeError, TypeError, ValueError):
        return None
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return ir.serde.deserialize_function(body) if body.node else None


@functools.cache
def _since(name: str, version: int) -> int | None:
    try:
        return onnx.defs.get_schema(name, version).since_version
    except (onnx.defs.SchemaError, TypeError):
        return None
