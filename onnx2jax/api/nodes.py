"""`Model.nodes`: the file's nodes, each with the module of the exporting framework that it came from."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx

from onnx2jax.errors import InvalidInput
from onnx2jax.files import Loaded
from onnx2jax.files.importer import escaped
from onnx2jax.files.tensors import text

_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"
_WEIGHT = re.compile(r"(.+)(?:\.weight|\.bias|/kernel:0|/bias:0)")
_TENSORFLOW_RESULT = re.compile(r"[^/].*:\d+")
# TensorFlow's own scopes: around a saved model's call, and inside a layer.
_CALL = re.compile(r"(?:Stateful)?PartitionedCall(?:_\d+)?")
_INSIDE_LAYER = re.compile(r"(?:Tensordot|batchnorm|moments|einsum|Gelu|Conv[123]D|MatMul|BiasAdd)(?:_\d+)?")


@dataclass(frozen=True)
class FileNode:
    """A node of the main graph. `module` is a dotted path, or empty if the file does not say."""

    name: str
    op: str
    module: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def find_nodes(loaded: Loaded, pattern: str, op: str | Iterable[str] | None) -> list[FileNode]:
    if not isinstance(pattern, str):
        raise InvalidInput(f"pattern must be a glob such as '*.attention.*', not {type(pattern).__name__}")
    kinds = list(op) if isinstance(op, Iterable) and not isinstance(op, str) else [op]
    if op is not None and not all(isinstance(kind, str) for kind in kinds):
        raise InvalidInput(f"op must be the name of an operator, or several, not {op!r}")
    nodes = (
        _described(node, loaded.initializers)
        for node in loaded.skeleton.proto.graph.node
        if op is None or text(node.op_type) in kinds or f"{text(node.domain)}.{text(node.op_type)}" in kinds
    )
    return [node for node in nodes if _matches(node.name, pattern) or _matches(node.module, pattern)]


def _matches(name: str, pattern: str) -> bool:
    """A name with brackets is no glob for itself."""
    return name == pattern or fnmatchcase(name, pattern)


def _described(node: onnx.NodeProto, weights: Container[str]) -> FileNode:
    name = text(node.name or next(filter(None, node.output), node.op_type))  # as errors and `bounds=` have it
    inputs, outputs = tuple(map(escaped, node.input)), tuple(map(escaped, node.output))
    module = (
        _from_metadata(node) or _from_name(name) or _from_results(outputs) or _from_weights(inputs, weights)
    )
    return FileNode(name, text(node.op_type), module, inputs, outputs)


def _from_metadata(node: onnx.NodeProto) -> str:
    """Dynamo lists the root, the path of each module on the way, and the operation."""
    listing = next((text(entry.value) for entry in node.metadata_props if entry.key == _DYNAMO_SCOPES), "")
    scopes = re.findall(r"'([^']*)'", listing)
    return scopes[-2] if len(scopes) > 1 and not scopes[-2].startswith("_empty_nn_module_stack") else ""


def _from_name(name: str) -> str:
    """TorchScript writes "/encoder/layer.0/MatMul", and tf2onnx "model/dense/MatMul"."""
    scopes = name.partition(";")[0].split("/")[:-1]  # TensorFlow Lite joins the names of fused nodes
    if not name.startswith("/"):
        scopes = [scope for scope in scopes if not _CALL.fullmatch(scope)]
        while len(scopes) > 1 and _INSIDE_LAYER.fullmatch(scopes[-1]):
            scopes.pop()
        return ".".join(scopes)
    path: list[str] = []
    for scope in scopes[1:]:
        # An item of a Sequential repeats its parent's name: "/layer1/layer1.0/conv1".
        if path and re.match(rf"{re.escape(path[-1])}\.\d", scope):
            path.pop()
        path.append(scope)
    return ".".join(path)


def _from_results(outputs: Iterable[str]) -> str:
    """keras2onnx names a node "Relu6", but keeps "model/conv2d/Relu:0" for its result."""
    return _from_name(next(filter(_TENSORFLOW_RESULT.fullmatch, outputs), ""))


def _from_weights(inputs: Iterable[str], weights: Container[str]) -> str:
    """A node that has lost its scopes may still read "layer1.0.conv1.weight" or "conv2d/kernel:0"."""
    found = (_WEIGHT.fullmatch(name) for name in inputs if name in weights)
    return next((match[1].replace("/", ".") for match in found if match), "")
