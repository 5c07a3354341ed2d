"""A graph with its weights and inputs, and what the oracle needs to know about its tensors."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Tensor:
    """A size of None is not known until the graph runs. Patterns ask for the sizes that they need."""

    name: str
    dtype: np.dtype
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.dtype.kind == "f"

    @property
    def size(self):
        return None if None in self.shape else math.prod(self.shape)

    @property
    def element_type(self):
        return helper.np_dtype_to_tensor_dtype(self.dtype)

    def declared(self):
        return helper.make_tensor_value_info(self.name, self.element_type, self.shape)


@dataclass
class Case:
    opset: int
    nodes: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    feeds: list = field(default_factory=lambda: [{}, {}])
    """Two sets of inputs."""
    stored: dict = field(default_factory=dict)
    constant_nodes: set = field(default_factory=set)
    """The stored tensors that are written as `Constant` nodes rather than as initializers."""
    bounds: dict = field(default_factory=dict)
    patterns: list = field(default_factory=list)

    tensors: dict = field(default_factory=dict)
    exact: set = field(default_factory=set)
    """Results that every correct implementation gives to the last bit, or that need no allowance."""
    unbounded: set = field(default_factory=set)
    """Tensors that may be NaN, infinite or huge. Only their own pattern reads them."""
    stand_ins: dict = field(default_factory=dict)
    """For a result whose derivative finite differences cannot see, nodes that have that derivative."""

    def model(self):
        """The ONNX model, without what the outputs do not need."""
        nodes, needed = self.needed()
        stored = [numpy_helper.from_array(x, name) for name, x in self.stored.items() if name in needed]
        constants = [
            helper.make_node("Constant", [], [x.name], value=x)
            for x in stored
            if x.name in self.constant_nodes
        ]
        graph = helper.make_graph(
            [*constants, *nodes],
            "g",
            [self.tensors[name].declared() for name in self.inputs],
            [self.tensors[name].declared() for name in self.outputs],
            [x for x in stored if x.name not in self.constant_nodes],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def needed(self):
        """The nodes that the outputs need, and the names that those read or write."""
        nodes, names = [], set(self.outputs)
        for node in reversed(self.nodes):
            if not names.isdisjoint(node.output):
                nodes.insert(0, node)
                names.update(name for inner in walk([node]) for name in (*inner.input, *inner.output))
        return nodes, names

    def pruned(self):
        nodes, names = self.needed()
        return replace(
            self,
            nodes=nodes,
            inputs=[name for name in self.inputs if name in names],
            feeds=[{name: x for name, x in feed.items() if name in names} for feed in self.feeds],
            bounds={name: bound for name, bound in self.bounds.items() if name in names - set(self.inputs)},
        )

    def text(self):
        """ONNX's text syntax, with the values of large weights left out."""
        model = self.model()
        large = [x for x in model.graph.initializer if math.prod(x.dims) > 16]
        for weight in large:
            model.graph.input.append(self.tensors[weight.name].declared())
            model.graph.initializer.remove(weight)
        weights = ", ".join(x.name for x in large) or "none"
        return f"{onnx.printer.to_text(model)}\n# weights shown as inputs: {weights}; bounds={self.bounds}"


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk(nodes):
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from walk(body.node)
