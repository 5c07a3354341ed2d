"""Turns a float32 graph into a float64 one, for `precision="float64"`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from onnx2jax.core import Graph, Node, Spec, derived, make_node
from onnx2jax.core.dtypes import from_onnx, is_float, is_integer
from onnx2jax.core.placement import aligned_empty
from onnx2jax.errors import Unsupported
from onnx2jax.ops.math.cast import bit_cast, cast, cast_like
from onnx2jax.ops.math.generators import constant_of_shape
from onnx2jax.ops.math.unary import ceil, floor, round_
from onnx2jax.ops.microsoft.low_bit import gather_block_quantized
from onnx2jax.ops.ml.tree_ensemble import tree_ensemble
from onnx2jax.ops.ml.trees import tree_ensemble_classifier, tree_ensemble_regressor
from onnx2jax.ops.quantised.quantisers import dequantize_linear
from onnx2jax.ops.tensor.shape import shape_of, size_of
from onnx2jax.passes.analysis.stored import Stored
from onnx2jax.passes.analysis.uses import is_quantised
from onnx2jax.passes.prepare.prune import prune

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type", "softmax_precision")


def doubled_spec(spec: Spec) -> Spec:
    return replace(spec, dtype=_doubled_type(spec.dtype))


def doubled(graph: Graph, stored: Stored) -> tuple[Graph, Stored]:
    for node in graph.walk():
        only_expands = node.is_a(dequantize_linear, gather_block_quantized)
        if node.is_a(bit_cast) or (is_quantised(node, stored.tensors) and not only_expands):
            raise Unsupported(
                f'{node.label} depends on the bits of float32, so precision="float64" cannot apply to it. '
                "Use the model from before it was quantised, or cut that node away with inputs= and outputs=."
            )
    graph = prune(_Twins(stored).rewritten(graph))
    constants, params, buffers = (
        {name: _doubled_array(x) for name, x in table.items()}
        for table in (stored.constants, stored.params, stored.buffers)
    )
    types = {name: _doubled_type(dtype) for name, dtype in stored.input_types.items()}
    return graph, Stored(types, constants, params, buffers, stored.frozen)


class _Twins:
    """Keeps in float32 the arithmetic that leads from integers to integers, such as `int(size * 0.7)`.

    The file holds 0.7 rounded to float32, so in float64 `10 * 0.7` would fall short of 7. Each node of that
    kind gets a twin with the old types, which is read where it is rounded or cast to integers. Pruning
    removes the other twins.
    """

    def __init__(self, stored: Stored) -> None:
        self._tensors = stored.tensors
        self._whole = {name for name, x in stored.tensors.items() if not is_float(x.dtype)}
        self._whole |= {
            name for name, dtype in stored.input_types.items() if dtype is not None and is_integer(dtype)
        }
        self._twins: dict[str, str] = {}
        types = {*stored.input_types.values(), *(x.dtype for x in stored.tensors.values())}
        self._has_doubles = any(dtype is not None and dtype == np.float64 for dtype in types)

    def rewritten(self, graph: Graph) -> Graph:
        return graph.with_nodes([new for node in graph.nodes for new in self._nodes(node)])

    def _nodes(self, node: Node) -> Iterator[Node]:
        if self._is_float32_forest(node):
            yield from _forest_in_float32(node)
            return
        new = _doubled_node(node.map_subgraphs(self.rewritten))
        to_floats = node.is_a(cast) and is_float(from_onnx(node.get("to")))
        is_simple = node.op.foldable and (node.op.elementwise or node.op.moves or node.op.monoid)
        if node.is_a(cast) and not to_floats:
            self._whole.update(node.outputs)
            new = new.replace(inputs=(self._twins.get(node.inputs[0], node.inputs[0]),))
        elif node.is_a(shape_of, size_of) or (
            is_simple and self._whole.issuperset(node.reads) and not to_floats
        ):
            self._whole.update(node.outputs)
        elif is_simple and all(map(self._is_known, node.reads)):
            yield from self._twin(node)
            if node.is_a(ceil, floor, round_):
                twin = self._twins[node.outputs[0]]
                new = make_node(cast_like, [twin, node.inputs[0]], *node.outputs, name=node.name)
        yield new

    def _is_float32_forest(self, node: Node) -> bool:
        if node.is_a(tree_ensemble):  # its input has the type of its thresholds
            return bool(node.attributes["nodes_splits"].dtype == np.float32)
        return node.is_a(tree_ensemble_classifier, tree_ensemble_regressor) and not self._has_doubles

    def _is_known(self, name: str) -> bool:
        return name in self._whole or name in self._twins or name in self._tensors

    def _twin(self, node: Node) -> Iterator[Node]:
        inputs, stem = [self._twins.get(name, name) for name in node.inputs], next(filter(None, node.outputs))
        for index, name in enumerate(node.inputs):
            if name in self._tensors and self._tensors[name].dtype == np.float32:
                inputs[index] = derived(stem, f"float32 input {index}")
                yield make_node(cast, [name], inputs[index], name=node.name, to=TensorProto.FLOAT)
        outputs = tuple(name and derived(name, "float32") for name in node.outputs)
        self._twins |= {old: new for old, new in zip(node.outputs, outputs, strict=True) if old}
        yield node.replace(inputs=tuple(inputs), outputs=outputs)


def _forest_in_float32(node: Node) -> Iterator[Node]:
    """Thresholds are often values of the data in float32. In float64, such a value can fall either side."""
    stem = next(filter(None, node.outputs))
    rows, scores = derived(stem, "float32 input"), derived(stem, "float32")
    yield make_node(cast, node.inputs, rows, name=node.name, to=TensorProto.FLOAT)
    if node.is_a(tree_ensemble):
        yield node.replace(inputs=(rows,), outputs=(scores,))
        yield make_node(cast, [scores], stem, name=node.name, to=TensorProto.DOUBLE)
    else:  # these give their scores in the model's precision
        yield node.replace(inputs=(rows,))


def _doubled_node(node: Node) -> Node:
    changed: dict[str, object] = {
        key: _doubled_array(x) for key, x in node.attributes.items() if isinstance(x, np.ndarray)
    }
    takes = (key for key in _TYPE_ATTRIBUTES if key in node.op.attributes)
    changed |= {key: TensorProto.DOUBLE for key in takes if node.get(key) == TensorProto.FLOAT}
    if node.is_a(constant_of_shape) and node.get("value") is None:
        changed["value"] = np.zeros((), np.float64)
    if node.subgraphs and "declared" in node.attributes:
        changed["declared"] = tuple((_doubled_type(dtype), dims) for dtype, dims in node.get("declared"))
    return node.replace(attributes={**node.attributes, **changed})


def _doubled_type(dtype: np.dtype | None) -> np.dtype | None:
    return np.dtype(np.float64) if dtype is not None and dtype == np.float32 else dtype


def _doubled_array(x: np.ndarray) -> np.ndarray:
    if x.dtype != np.float32:
        return x
    wide = aligned_empty(x.shape, np.dtype(np.float64))
    wide[...] = x
    wide.flags.writeable = False
    return wide
