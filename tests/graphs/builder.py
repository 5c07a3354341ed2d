"""Writes a graph node by node, spelling each operator for the graph's opset."""

import contextlib
import math
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.graphs.case import Case, Tensor

_LARGEST_OPERAND = 1500  # items


class Builder:
    """Its choices depend on the seed and on shapes, never on computed floats, so every machine agrees."""

    def __init__(self, case: Case, seed, float_type=np.float32):
        self.case, self.opset, self.float_type = case, case.opset, np.dtype(float_type)
        self.random = random.Random(seed)
        self.data = np.random.RandomState(self.random.getrandbits(32))  # its stream is frozen
        self.uses_constant_nodes = self.chance(0.5)
        self.results = []
        self._nodes, self._weights, self._marks = case.nodes, [], []

    def chance(self, probability):
        return self.random.random() < probability

    def choice(self, *options):
        return self.random.choice(options)

    def usually(self, value, *near_misses):
        return value if self.chance(0.8) else self.choice(*near_misses)

    def axis(self, x):
        """Any axis of `x`, counted from the end half of the time if the opset allows that."""
        axis = self.random.randrange(x.rank)
        return axis - x.rank if self.opset >= 11 and self.chance(0.5) else axis

    def tensor(self, prefix, dtype, shape):
        tensor = Tensor(f"{prefix}{len(self.case.tensors)}", np.dtype(dtype), tuple(shape))
        self.case.tensors[tensor.name] = tensor
        for marked in self._marks:
            marked.add(tensor.name)
        return tensor

    def input(self, shape, dtype=None):
        """Floats are normal, with some exact zeros; integers are from 0 to 999."""
        tensor = self.tensor("x", dtype or self.float_type, shape)
        self.case.inputs.append(tensor.name)
        for feed in self.case.feeds:
            if tensor.is_float:
                values = np.where(self.data.random_sample(shape) < 0.05, 0, self.data.standard_normal(shape))
            else:
                values = self.data.randint(2 if tensor.dtype == bool else 1000, size=shape, dtype=np.int64)
            feed[tensor.name] = np.asarray(values, tensor.dtype)
        return tensor

    def stored(self, values, dtype=None, prefix="w"):
        values = np.asarray(values, dtype or self.float_type)
        tensor = self.tensor(prefix, values.dtype, values.shape)
        self.case.stored[tensor.name] = values
        return tensor

    def literal(self, values, dtype=None):
        tensor = self.stored(values, dtype, "c")
        if self.uses_constant_nodes:
            self.case.constant_nodes.add(tensor.name)
        return tensor

    def ints(self, *values):
        return self.literal(values, np.int64)

    def weight(self, *shape, terms=1, positive=False):
        """A weight that keeps a sum of `terms` products near 1. It may be one that another node reads."""
        wanted = shape, positive, self.float_type
        alike = [tensor for kind, tensor in self._weights if kind == wanted]
        if alike and self.chance(0.4):
            return self.choice(*alike)
        values = self.data.uniform(0.5, 1.5, shape) if positive else self.data.standard_normal(shape)
        self._weights.append((wanted, self.stored(values / math.sqrt(terms))))
        return self._weights[-1][1]

    def op(self, kind, *operands, shape=None, count=1, **attributes):
        """Adds a node, and returns its result, or a list of `count` results.

        A Python number takes the type of the last tensor among the operands. An attribute that is an
        input at this opset becomes one. `shape` is for where ONNX's inference cannot tell the rank.
        """
        schema = onnx.defs.get_schema(kind, self.opset)
        number_type = [x for x in operands if isinstance(x, Tensor)][-1].dtype
        operands = [x if isinstance(x, Tensor) else self.literal(x, number_type) for x in operands]
        attributes = {name: value for name, value in attributes.items() if value is not None}
        names = [x.name for x in operands]
        for formal in schema.inputs[len(operands) :]:
            value = attributes.pop(formal.name, None)
            dtype = np.int64 if isinstance(value, list) else number_type
            names.append("" if value is None else self.literal(value, dtype).name)
        while not names[-1]:
            names.pop()
        node = helper.make_node(kind, names, [f"result{index}" for index in range(count)], **attributes)
        results = []
        for inferred in self._infer(schema, node):
            sizes = [size.dim_value if size.HasField("dim_value") else None for size in inferred.shape.dim]
            assert shape is not None or inferred.HasField("shape"), f"give the shape of {kind}"
            dtype = helper.tensor_dtype_to_np_dtype(inferred.elem_type)
            results.append(self.tensor("t", dtype, sizes if shape is None else shape))
        node.output[:] = [result.name for result in results]
        self._nodes.append(node)
        return results[0] if count == 1 else results

    def _infer(self, schema, node):
        names = list(filter(None, node.input))
        types = {name: self.case.tensors[name].declared().type for name in names}
        stored = self.case.stored
        known = {name: numpy_helper.from_array(stored[name], name) for name in names if name in stored}
        opsets = [helper.make_opsetid("", self.opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, known, opset_imports=opsets)
        return [inferred[name].tensor_type for name in node.output]

    def commuted(self, kind, left, right):
        return self.op(kind, left, right) if self.chance(0.6) else self.op(kind, right, left)

    def cast(self, x, dtype=None):
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.float_type)))

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.ints(*shape))

    def shape_of(self, x):
        return self.op("Shape", x, shape=[x.rank])

    def filled(self, sizes, value, shape, dtype=None):
        fill = numpy_helper.from_array(np.array([value], dtype or self.float_type))
        return self.op("ConstantOfShape", sizes, value=fill, shape=shape)

    def control(self, kind, operands, results, **attributes):
        """Adds an If, Loop or Scan. `results` has the type and shape of each of its outputs."""
        results = [self.tensor("t", dtype, shape) for dtype, shape in results]
        names = [x.name if x else "" for x in operands]
        self._nodes.append(helper.make_node(kind, names, [y.name for y in results], **attributes))
        return results

    def subgraph(self, write, *formals):
        """The graph of the nodes that `write` adds. `formals` has the type and shape of each input."""
        inputs = [self.tensor("s", dtype, shape) for dtype, shape in formals]
        with self._scope() as nodes:
            outputs = write(*inputs)
        return helper.make_graph(
            nodes, "body", [x.declared() for x in inputs], [y.declared() for y in outputs]
        )

    def stand_in(self, result, write):
        """`write()` has the derivative that `result` should have. It may read `anchor`s."""
        with self._scope() as nodes:
            last = write()
        self.case.stand_ins[result.name] = [*nodes, helper.make_node("Identity", [last.name], [result.name])]

    def anchor(self, x):
        """`x` at the point where a derivative is taken: it stays put while the inputs move."""
        return self.case.tensors.setdefault(f"{x.name}_anchor", Tensor(f"{x.name}_anchor", x.dtype, x.shape))

    @contextlib.contextmanager
    def _scope(self):
        outer, self._nodes = self._nodes, []
        yield self._nodes
        self._nodes = outer

    @contextlib.contextmanager
    def floats(self, dtype):
        """Within it, new weights and literals have another type than the graph's."""
        usual, self.float_type = self.float_type, np.dtype(dtype)
        yield
        self.float_type = usual

    def exact(self):
        return self._marking(self.case.exact)

    def unbounded(self):
        return self._marking(self.case.unbounded)

    @contextlib.contextmanager
    def _marking(self, marked):
        self._marks.append(marked)
        yield
        self._marks.pop()

    def intermediates(self):
        """The results in the main graph that anything may read."""
        names = [node.output[0] for node in self.case.nodes]
        return [self.case.tensors[name] for name in names if name not in self.case.unbounded]

    def operand(self, *, ranks=(1, 2, 3, 4), known=slice(None)):
        """A float tensor of one of `ranks`, with known sizes along the axes that `known` selects.

        It is mostly the last pattern's result, and sometimes an earlier one or the inside of a pattern.
        """
        earlier = self.intermediates() if self.chance(0.15) else self.results
        usable = [x for x in earlier if x.dtype == self.float_type and x.rank and x.size != 0]
        usable = [x for x in usable if (x.size or 0) <= _LARGEST_OPERAND]
        usable = [x for x in usable if x.size or (x.rank in ranks and None not in x.shape[known])]
        if not usable:
            self.results.append(self.input(self._input_shape(self.choice(*ranks))))
            return self.results[-1]
        x = usable[-1] if self.chance(0.75) else self.choice(*usable)
        return x if x.rank in ranks else self._with_rank(x, min(ranks, key=lambda rank: abs(rank - x.rank)))

    def _input_shape(self, rank):
        batch = [self.choice(1, 2, 3)] if rank > 1 else []
        return [*batch, *(self.choice(2, 3, 4, 4, 6, 6, 7, 8) for _ in range(rank - len(batch)))]

    def _with_rank(self, x, rank):
        if x.rank > rank:
            merged = x.rank - rank + 1
            return self.reshape(x, -1, *x.shape[merged:])
        return self.op("Unsqueeze", x, axes=list(range(rank - x.rank)))

    def partner(self, x):
        """Another tensor that broadcasts to the shape of `x`."""
        if x.size is None:
            return self.op("Sin", x)
        alike = [y for y in self.intermediates() if (y.dtype, y.shape) == (x.dtype, x.shape) and y != x]
        if alike and self.chance(0.6):
            return self.choice(*alike)
        shape = [size if self.chance(0.7) else 1 for size in x.shape[self.random.randrange(x.rank) :]]
        return self.input(shape) if self.chance(0.4) else self.weight(*shape)

    def mask(self, x):
        """Booleans in the shape of `x`: from its values, from an input, stored, or from a weight."""
        source = "values" if x.size is None else self.choice("values", "values", "input", "stored", "weight")
        if source == "input":
            return self.input(x.shape, bool)
        if source == "stored":
            return self.stored(self.data.random_sample(x.shape) < 0.5, bool)
        compared = x if source == "values" else self.weight(*x.shape)
        return self.op(self.choice("Greater", "Less"), compared, self.choice(0, 0.3, -0.2))
