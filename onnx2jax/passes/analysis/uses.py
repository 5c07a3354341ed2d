"""Follows each stored tensor to where it meets the model's data, and says what it does there."""

import enum
from collections.abc import Mapping

import numpy as np

from onnx2jax.core import MICROSOFT, Graph, Node
from onnx2jax.core.dtypes import is_float, is_integer
from onnx2jax.core.values import Holds
from onnx2jax.files.importer import Loaded
from onnx2jax.ops.control.branch import if_
from onnx2jax.ops.math import unary
from onnx2jax.ops.math.arithmetic import add, div, multiply, subtract, total
from onnx2jax.ops.math.cast import cast, cast_like
from onnx2jax.ops.math.generators import one_hot, range_
from onnx2jax.ops.nn import normalisation
from onnx2jax.ops.tensor.shape import concat, identity

_NORMS = (
    normalisation.instance_normalization,
    normalisation.layer_normalization,
    normalisation.rms_normalization,
)


class Use(enum.Flag):
    """What a tensor does to data. One that does none of these is never learnt."""

    LAYER = enum.auto()  # an operator `learns` it
    BIAS = enum.auto()  # it is added to a layer's product
    TERM = enum.auto()  # it is added to data, or joined to it
    FACTOR = enum.auto()
    DIVISOR = enum.auto()
    LOGARITHM = enum.auto()  # its exponential is one of the three above
    CALIBRATION = enum.auto()  # it scales positions, or standardises data. Such a vector is never learnt
    OTHER = enum.auto()  # such as a first state, or the gain of a norm that has another after it


NO_USE = Use(0)


class Content(enum.IntEnum):
    """The most that a value depends on."""

    STORED = enum.auto()
    POSITIONS = enum.auto()  # counts and integer inputs
    INPUTS = enum.auto()  # float inputs, before any layer
    FEATURES = enum.auto()


def is_quantised(node: Node, tensors: Mapping[str, np.ndarray]) -> bool:
    """Whether it makes or takes the integers of a quantised tensor."""
    op, holds = node.op, (node.op.parameter(index).holds for index in range(len(node.inputs)))
    packed = op.domain == MICROSOFT and any(_is_codes(tensors[x]) for x in node.inputs if x in tensors)
    return op.gives_codes or Holds.CODES in holds or packed


def _is_codes(x: np.ndarray) -> bool:
    return x.dtype.itemsize == 1 and (is_integer(x.dtype) or is_float(x.dtype))


class Uses:
    """One walk forwards finds what each value holds, and one backwards what becomes of it."""

    def __init__(self, graph: Graph, loaded: Loaded) -> None:
        self._loaded, self._producers = loaded, graph.producers
        self._contents: dict[str, Content] = dict.fromkeys(graph.captures, Content.STORED)
        self._codes = {name for name in graph.captures if _is_codes(loaded.tensors[name])}
        self._readers: dict[str, list[Node | None]] = {}
        for level in graph.levels():
            for name in level.outputs:
                self._readers.setdefault(name, []).append(None)
        self._angles: set[str] = set()  # only sines and cosines are taken of these
        self._rescaled: set[str] = set()  # these are only multiplied, by a gain or by features
        self._divided: set[str] = set()  # and these only divided, by something stored
        self.of_tensor: dict[str, Use] = dict.fromkeys(graph.outputs, Use.TERM)
        self.of_read: dict[tuple[Node, int], Use] = {}
        self._forwards(graph, Content.INPUTS)
        self._backwards(graph)

    def _forwards(self, graph: Graph, floats: Content) -> None:
        for name in graph.inputs:
            dtype = getattr(self._loaded.specs.get(name), "dtype", None)
            self._contents[name] = floats if dtype is None or is_float(dtype) else Content.POSITIONS
        for node in graph.nodes:
            for body in node.subgraphs.values():
                self._forwards(body, Content.FEATURES)
            for name in node.inputs:
                self._readers.setdefault(name, []).append(node)
            self._contents |= dict.fromkeys(node.outputs, self._content(node))
            keeps_codes = _only_moves(node) or node.is_a(subtract)
            if node.op.gives_codes or (keeps_codes and not self._codes.isdisjoint(node.inputs[:1])):
                self._codes.update(filter(None, node.outputs))

    def _content(self, node: Node) -> Content:
        if node.subgraphs:
            return Content.FEATURES
        operands = _operands(node)
        indices = [node.inputs[index] for index in node.op.places(node.op.positions, len(node.inputs))]
        least = (
            Content.INPUTS if node.op.random else Content.POSITIONS if node.is_a(range_) else Content.STORED
        )
        content = max([least, *(self._contents[name] for name in (*operands, *indices) if name)])
        is_stored = [self._contents[name] is Content.STORED for name in operands]
        is_layer = (node.op.learns or node.op.is_product) and any(is_stored)
        is_lookup = any(indices) and is_stored == [True] and not self._holds_integers(operands[0])
        return Content.FEATURES if content > Content.STORED and (is_layer or is_lookup) else content

    def _holds_integers(self, name: str) -> bool:
        x = self._loaded.tensors.get(name)
        return x is not None and not is_float(x.dtype) and not _is_codes(x)

    def _backwards(self, graph: Graph) -> None:
        for node in reversed(graph.nodes):
            after = NO_USE
            for name in filter(None, node.outputs):
                after |= self.of_tensor.get(name, NO_USE)
                self._note_ends(name)
            for body in node.subgraphs.values():
                for name, result in zip(body.outputs, node.outputs, strict=False) if node.is_a(if_) else ():
                    self._add(name, self.of_tensor.get(result, NO_USE))
                for name in () if node.is_a(if_) else set(body.outputs).difference(body.inputs):
                    self._add(name, Use.OTHER)
                self._backwards(body)
            for index in node.op.data_places(len(node.inputs)):
                if node.inputs[index]:
                    self.of_read[node, index] = use = self._use(node, index, after)
                    self._add(node.inputs[index], use)

    def _add(self, name: str, use: Use) -> None:
        self.of_tensor[name] = self.of_tensor.get(name, NO_USE) | use

    def _note_ends(self, name: str) -> None:
        readers = self._readers.get(name, [])
        nodes = [node for node in readers if node is not None and name in _operands(node)]
        if None in readers or not nodes:
            return

        def passes(node: Node, known: set[str]) -> bool:
            others = [self._loaded.tensors.get(x) for x in _operands(node) if x != name]
            by_number = node.is_a(multiply, div) and all(x is not None and x.size == 1 for x in others)
            return (_only_moves(node) or by_number) and known.issuperset(filter(None, node.outputs))

        def is_gain(other: str) -> bool:
            x = self._loaded.tensors.get(other)
            return (
                other != name and self._contents[other] is not Content.POSITIONS and (x is None or x.size > 1)
            )

        if all(n.is_a(unary.sin, unary.cos) or passes(n, self._angles) for n in nodes):
            self._angles.add(name)
        if all(
            (n.is_a(multiply) and any(map(is_gain, n.inputs))) or passes(n, self._rescaled) for n in nodes
        ):
            self._rescaled.add(name)
        if all(n.is_a(div) and self._contents[n.inputs[1]] is Content.STORED for n in nodes):
            self._divided.add(name)

    def _use(self, node: Node, index: int, after: Use) -> Use:
        """What an input does, if the node's results do `after`."""
        op, parameter, result = node.op, node.op.parameter(index), next(filter(None, node.outputs))
        others = [node.inputs[i] for i in op.data_places(len(node.inputs)) if i != index and node.inputs[i]]
        met = max((self._contents[name] for name in others), default=Content.STORED)
        if node.subgraphs:
            return self._use_as_state(node, index)
        if parameter.name in op.untrained or parameter.holds is Holds.ONE_ITEM or node.is_a(one_hot):
            return NO_USE
        if is_quantised(node, self._loaded.tensors) and parameter.name not in op.learns:
            return NO_USE if index else after  # a scale; or float weights, which are trained through it
        if node.is_a(multiply, subtract) and not self._codes.isdisjoint(others):
            return NO_USE  # a scale or a zero point, spelled out
        if _only_moves(node) and not (others and node.is_a(concat)):
            return after
        if op.steps or node.is_a(unary.sin, unary.cos):
            return NO_USE if self._contents[result] <= Content.POSITIONS or op.steps else after
        if self._contents[result] is Content.STORED or not (others or op.learns):
            return _through_arithmetic(node, index, after)
        if result in self._angles and (
            met is Content.POSITIONS or (met is Content.INPUTS and op.elementwise)
        ):
            return Use.CALIBRATION
        if parameter.name in op.learns:
            return Use.OTHER if self._normalises(node) and result in self._rescaled else Use.LAYER
        if op.is_product:
            return Use.LAYER
        if node.is_a(div) and index:
            return Use.DIVISOR
        if node.is_a(multiply, div):
            is_deviation = node.inputs[index] in self._loaded.tensors and self._is_centred_input(others[0])
            return Use.CALIBRATION if met is Content.POSITIONS or is_deviation else Use.FACTOR
        if node.is_a(subtract) and index and (met < Content.FEATURES or result in self._divided):
            return Use.CALIBRATION
        if node.is_a(add):
            return self._use_as_term(others[0])
        return Use.TERM if node.is_a(subtract, total, concat) or not (index or op.moves) else Use.OTHER

    def _normalises(self, node: Node) -> bool:
        """Whether it is a norm by the data's own statistics. tf2onnx writes a layer norm as a batch norm."""
        if node.is_a(normalisation.batch_normalization):
            return self._contents[node.input("mean")] is not Content.STORED
        return node.is_a(*_NORMS)

    def _is_centred_input(self, name: str) -> bool:
        node = self._producers.get(name)
        if node is None or not node.is_a(subtract):
            return False
        return [self._contents[x] for x in node.inputs] == [Content.INPUTS, Content.STORED]

    def _use_as_term(self, other: str) -> Use:
        layer = self._producers.get(other)
        weights = self._loaded.tensors.get(layer.inputs[1]) if layer and layer.inputs[1:] else None
        if layer is None or weights is None or not layer.op.is_product:
            return Use.TERM
        # Where a dense layer has one output, its bias is one item.
        return Use.BIAS | (Use.LAYER if weights.shape[1:] in ((), (1,)) else Use.TERM)

    def _use_as_state(self, node: Node, index: int) -> Use:
        """Some exporters pass a loop its weights as state that it hands on unchanged."""
        use = NO_USE
        for body in node.subgraphs.values():
            place = index - len(node.inputs)
            if -place <= len(body.inputs):
                name = body.inputs[place]
                handed_on = (n for n in body.nodes if n.is_a(identity) and n.outputs[0] in body.outputs)
                is_unchanged = name in body.outputs or any(n.inputs == (name,) for n in handed_on)
                use |= self.of_tensor.get(name, NO_USE) & ~Use.OTHER if is_unchanged else Use.OTHER
        return use


def _operands(node: Node) -> list[str]:
    return [node.inputs[index] for index in node.op.data_places(len(node.inputs)) if node.inputs[index]]


def _only_moves(node: Node) -> bool:
    is_choice = node.op.elementwise and len(_operands(node)) > 1
    return (bool(node.op.moves) and not is_choice) or node.is_a(cast, cast_like, identity)


def _through_arithmetic(node: Node, index: int, after: Use) -> Use:
    """The use of what a weight is computed from. It is no longer a layer's own, whatever its size."""
    if after & (Use.LAYER | Use.BIAS):
        after = after & ~(Use.LAYER | Use.BIAS) | Use.TERM
    if after and (node.is_a(unary.reciprocal) or (node.is_a(div) and index)):
        return Use.DIVISOR
    if node.is_a(unary.exp) and after & (Use.TERM | Use.FACTOR | Use.DIVISOR):
        return after | Use.LOGARITHM
    return after & ~Use.LOGARITHM | (Use.FACTOR if node.is_a(multiply) and Use.TERM in after else NO_USE)
