"""Rewrites a model of an opset below 7 as one of opset 7.

`onnx.version_converter` cannot do this for us. It lacks comparisons, logic, RNNs, Cast, Pad and others,
needs fixed shapes for arithmetic, and silently puts the slopes of a PRelu on the wrong axis.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, helper

from onnx2jax.errors import InvalidModel, Unsupported, plain
from onnx2jax.files.declared import inferred_types, read_spec
from onnx2jax.files.opsets import OLDEST, domain_of, has_changed, read_opsets
from onnx2jax.files.order import defined_names, subgraphs
from onnx2jax.files.skeleton import NOT_AN_INPUT
from onnx2jax.files.tensors import text

_TO_THE_END = 2**31 - 1
_Shapes: TypeAlias = Mapping[str, tuple[int | str | None, ...] | None]


def upgrade(proto: onnx.ModelProto) -> bool:
    """Changes `proto` if it is old, and says whether it was. Its tensors keep their names and shapes."""
    version = read_opsets(proto.opset_import).get("", OLDEST)
    if not 1 <= version < OLDEST:
        return False
    graphs = list(_inner_first(proto.graph))
    taken = {name for graph in graphs for name in defined_names(graph)}
    levels = [[_OldNode(node, version, proto, taken) for node in graph.node] for graph in graphs]
    for old in (old for level in levels for old in level):
        if not domain_of(old.node) and has_changed(old.node.op_type, version):
            _rewrite(old)
    for function in proto.functions:
        if "" not in read_opsets(function.opset_import):  # it would take the model's new opset for its own
            function.opset_import.add(domain="", version=version)
    for entry in proto.opset_import:
        if not domain_of(entry):
            entry.version = OLDEST
    for graph, level in zip(graphs, levels, strict=True):
        if misaligned := [(old, old.axis) for old in level if old.axis is not None]:
            shapes = _sure_shapes(proto, level) if graph is graphs[-1] else {}
            for old, axis in misaligned:
                _align_second_input(old, axis, shapes)
            nodes = [node for old in level for node in (*old.before, old.node)]
            del graph.node[:]
            graph.node.extend(nodes)
    return True


def _inner_first(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _inner_first(inner)
    yield graph


class _OldNode:
    """A node that is being rewritten, and the new nodes that go before it."""

    def __init__(self, node: NodeProto, version: int, model: onnx.ModelProto, taken: set[str]) -> None:
        self.node, self.version, self._model, self._taken = node, version, model, taken
        self.label = text(node.name or next(filter(None, node.output), node.op_type))
        self.before: list[NodeProto] = []
        self.axis: int | None = None  # of the first input, at which the axes of the second begin

    def __str__(self) -> str:
        return f"node {self.label!r} ({plain(self.node.op_type)} of opset {self.version})"

    def take(self, name: str, *types: int) -> AttributeProto | None:
        """Removes an attribute, which must be of one of these types."""
        found = None
        for index in reversed(range(len(self.node.attribute))):
            if self.node.attribute[index].name == name:
                attribute = self.node.attribute.pop(index)
                found = found or attribute
        if found is not None and found.type not in types:
            wanted, given = map(AttributeProto.AttributeType.Name, (types[0], found.type))
            raise InvalidModel(f"attribute {name!r} must be of type {wanted}, not {given}")
        return found

    def take_int(self, name: str) -> int | None:
        found = self.take(name, AttributeProto.INT)
        return None if found is None else found.i

    def take_float(self, name: str) -> float | None:
        found = self.take(name, AttributeProto.FLOAT, AttributeProto.INT)
        return None if found is None else float(helper.get_attribute_value(found))

    def default(self, name: str, value: int | float | list[float]) -> None:
        """Sets an attribute, unless the node has it."""
        if all(attribute.name != name for attribute in self.node.attribute):
            self.node.attribute.append(helper.make_attribute(name, value))

    def add(self, kind: str, *inputs: str, **attributes: list[int] | int) -> str:
        result, node = self._fresh(kind), NodeProto(op_type=kind, input=inputs)
        node.output.append(result)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self.before.append(node)
        return result

    def integers(self, values: Sequence[int]) -> str:
        """An initializer of the main graph, since a Constant of opset 7 may hold only floats."""
        tensor = onnx.numpy_helper.from_array(np.array(values, np.int64), self._fresh("sizes"))
        self._model.graph.initializer.append(tensor)
        if self._model.ir_version < 4:  # until then, every initializer is an input too
            declared = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims, NOT_AN_INPUT)
            self._model.graph.input.append(declared)
        return tensor.name

    def _fresh(self, purpose: str) -> str:
        name = stem = f"{self.label}/{purpose}"
        while name in self._taken:
            name = f"{stem}_{len(self._taken)}" if name == stem else f"{name}_"
        self._taken.add(name)
        return name


def _rewrite(old: _OldNode) -> None:
    try:
        old.take("consumed_inputs", AttributeProto.INTS)  # a hint for the reuse of memory
        if rewrite := _REWRITES.get(old.node.op_type):
            rewrite(old)
    except (InvalidModel, Unsupported) as error:
        raise type(error)(f"{old}: {error}") from None


def _sure_shapes(proto: onnx.ModelProto, level: Sequence[_OldNode]) -> _Shapes:
    """Those that follow from the main graph's inputs and weights. What else a file declares may be stale."""
    probe = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=proto.opset_import)
    stored = {tensor.name for tensor in proto.graph.initializer}
    # Exporters also write the shape of a scalar for an input of any rank.
    probe.graph.input.extend(x for x in proto.graph.input if x.name not in stored and read_spec(x.type).shape)
    for tensor in proto.graph.initializer:
        if tensor.data_type == tensor.INT64:  # it may be a shape
            probe.graph.initializer.append(tensor)
        else:
            probe.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    for old in level:
        if old.axis is not None:  # its result has the shape of its first input
            probe.graph.node.add(op_type="Identity", input=old.node.input[:1], output=old.node.output[:1])
        elif not any(subgraphs(old.node)):
            probe.graph.node.append(old.node)
    return {name: read_spec(found).shape for name, found in inferred_types(probe).items()}


def _align_second_input(old: _OldNode, axis: int, known: _Shapes) -> None:
    """Appends axes of size 1 to it, so that its first axis meets `axis` of the first input."""
    first, second = old.node.input
    whole, part = known.get(first), known.get(second)
    if whole is not None and part is not None:
        is_one_item = not any(isinstance(size, int) and size > 1 for size in part)
        overruns = axis + len(part) > len(whole) and old.node.op_type != "PRelu"  # slopes may be whole
        if len(part) > len(whole) or (overruns and not is_one_item):
            raise InvalidModel(f"{old}: the shape {list(part)} does not fit {list(whole)} from axis {axis}")
        if new_axes := list(range(len(part), len(whole) - axis)):
            old.node.input[1] = old.add("Unsqueeze", second, axes=new_axes)
        return
    # The graph counts the axes itself. It reads the first input twice, so a layer before it is not fused.
    shapes = [old.add("Shape", name) for name in (first, second)]
    missing_axes = old.add("Sub", *(old.add("Shape", shape) for shape in shapes))
    ones = old.add("Tile", old.integers([1]), missing_axes)
    trailing = old.add("Slice", ones, starts=[axis], ends=[_TO_THE_END])
    old.node.input[1] = old.add("Reshape", second, old.add("Concat", shapes[1], trailing, axis=0))


def _broadcast_from(old: _OldNode, axis: int) -> None:
    names = [*old.node.input, *old.node.output]
    if len(old.node.input) != 2 or not all(isinstance(name, str) for name in names) or not all(names[:2]):
        raise InvalidModel("it must have two inputs, and its tensors' names must be UTF-8")
    old.axis = axis


def _binary(old: _OldNode) -> None:
    """With no axis, the last axes meet, as they do in NumPy."""
    broadcast, axis = old.take_int("broadcast"), old.take_int("axis")
    if axis is not None and axis >= 0:  # equal shapes, which need no `broadcast`, stay as they are
        _broadcast_from(old, axis)
    elif axis is not None and broadcast:
        raise Unsupported("that opset does not say what a negative axis means. Export the model again.")


def _prelu(old: _OldNode) -> None:
    """There is one slope, or one for each channel."""
    _broadcast_from(old, 1)


def _gemm(old: _OldNode) -> None:
    old.take_int("broadcast")


def _recurrent(old: _OldNode) -> None:
    old.take_int("output_sequence")  # it says only whether the first output may be left out


def _require_inference(is_training: bool) -> None:
    if is_training:
        raise Unsupported("it is in training mode (is_test=0). Export the model for inference.")


def _dropout(old: _OldNode) -> None:
    """A file without `is_test` is for inference, as it is to ONNX's own converter."""
    drops_nothing = any(a.name == "ratio" and a.type == a.FLOAT and not a.f for a in old.node.attribute)
    _require_inference(old.take_int("is_test") == 0 and not drops_nothing)


def _batch_normalization(old: _OldNode) -> None:
    """From opset 7 on, the outputs say the mode, and `spatial` the shape of the statistics."""
    is_test = old.take_int("is_test")
    _require_inference(any(old.node.output[1:]) if is_test is None else not is_test)
    old.take_int("spatial")
    del old.node.output[1:]


def _cast(old: _OldNode) -> None:
    to = old.take("to", AttributeProto.STRING, AttributeProto.INT)
    if to is None:
        return
    name = text(to.s).upper()
    if to.type == to.STRING and name not in onnx.TensorProto.DataType.keys():  # noqa: SIM118 (no mapping)
        raise InvalidModel(f"{name!r} is not an ONNX element type")
    old.default("to", to.i if to.type == to.INT else onnx.TensorProto.DataType.Value(name))


def _concat(old: _OldNode) -> None:
    old.default("axis", 1)


def _lp_pool(old: _OldNode) -> None:
    if (p := old.take_float("p")) is not None:
        if not p.is_integer() or abs(p) > _TO_THE_END:
            raise Unsupported(f"p is {p}, and later opsets have only whole powers")
        old.default("p", int(p))


def _pad(old: _OldNode) -> None:
    for attribute in old.node.attribute:
        if attribute.name == "paddings":
            attribute.name = "pads"


def _reshape(old: _OldNode) -> None:
    if (shape := old.take("shape", AttributeProto.INTS)) is not None:
        old.node.input.append(old.integers(shape.ints))


def _selu(old: _OldNode) -> None:
    """The defaults had fewer digits."""
    old.default("alpha", 1.6732)
    old.default("gamma", 1.0507)


def _split(old: _OldNode) -> None:
    if any(old.node.input[1:]):
        raise Unsupported("its lengths are an input, which opset 7 cannot say. Export the model again.")
    del old.node.input[1:]


def _tile(old: _OldNode) -> None:
    """Exporters wrote the later form, with a count for each axis, before it was in the standard."""
    if len(old.node.input) > 2:
        raise Unsupported("its axis is an input, which opset 7 cannot say. Export the model again.")


def _upsample(old: _OldNode) -> None:
    height, width = old.take_float("height_scale"), old.take_float("width_scale")
    if height is not None and width is not None:
        old.default("scales", [1.0, 1.0, height, width])
    for attribute in old.node.attribute:
        if (attribute.name, attribute.s) == ("mode", b"bilinear"):
            attribute.s = b"linear"


# Any other operator has only lost `consumed_inputs`, or gained types and optional attributes.
_REWRITES: dict[str, Callable[[_OldNode], None]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), _binary),
    **dict.fromkeys(("Equal", "Greater", "Less", "And", "Or", "Xor"), _binary),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    **dict.fromkeys(("LpPool", "GlobalLpPool"), _lp_pool),
    "BatchNormalization": _batch_normalization,
    "Cast": _cast,
    "Concat": _concat,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "Pad": _pad,
    "PRelu": _prelu,
    "Reshape": _reshape,
    "Selu": _selu,
    "Split": _split,
    "Tile": _tile,
    "Upsample": _upsample,
}
