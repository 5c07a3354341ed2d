"""Finds the operator that a node means at its opset version."""

import functools
from collections.abc import Iterable, Mapping

import onnx

import onnx2jax.ops  # noqa: F401 (registers the operators)
from onnx2jax.core import ML, Operator
from onnx2jax.core.registry import custom_name, define, find
from onnx2jax.core.schemas import schema_of
from onnx2jax.core.values import AsIs
from onnx2jax.errors import InvalidModel, Unsupported, plain
from onnx2jax.files.tensors import text

OLDEST = 7  # that the operators implement; an older model is upgraded to it
NEWEST = {"": 29, ML: 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}


def domain_of(proto: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else text(proto.domain)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def resolve(name: str, domain: str, opsets: Mapping[str, int]) -> Operator | None:
    version = opsets.get(domain)
    if domain in NEWEST and version is not None and version > NEWEST[domain]:
        raise Unsupported(
            f"the model uses opset {version} of {plain(domain or 'ai.onnx')}, and the newest that onnx2jax "
            f"knows is {NEWEST[domain]}. Upgrade onnx2jax, or export the model at an older opset."
        )
    if not domain and version is None:
        raise InvalidModel(f"the model uses {name!r}, but names no opset of ai.onnx; it may be truncated")
    if not domain and version is not None and version < OLDEST and has_changed(name, version):
        raise Unsupported(
            f"{name!r} at opset {version} is supported only outside functions, and from opset 1 on. "
            f"Export the model at opset {OLDEST} or newer."
        )
    return find(custom_name(name), domain, version) or find(name, domain, version)


def missing(name: str, domain: str) -> Operator:
    """Stands for an operator that we lack, which is no error if the node is cut away."""
    return define(name, not_implemented, domain=domain, axes="onnx2jax lacks it")


def not_implemented(*inputs: AsIs[object], **attributes: object) -> None:
    raise NotImplementedError("the operator is not supported")


@functools.lru_cache(maxsize=1024)
def attribute_types(name: str, domain: str, version: int | None) -> dict[str, int]:
    schema = schema_of(name, domain, version)
    return {key: int(attribute.type) for key, attribute in schema.attributes.items()} if schema else {}


def has_changed(name: str, version: int) -> bool:
    """Whether an operator of `ai.onnx` is defined otherwise at this opset than at `OLDEST`."""
    return _since(name, version) != _since(name, OLDEST)


def _since(name: str, version: int | None) -> int | None:
    return getattr(schema_of(name, "", version), "since_version", None)
