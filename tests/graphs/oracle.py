"""ONNX Runtime's answer, and for each item how far another correct implementation may be from it.

That distance is measured, by Monte Carlo arithmetic. A twin of the graph adds to the result of every
operator that rounds a random error of the size that rounding can have there. An item is allowed a few
times the most that it moves in the twin. It is judged only if it keeps half of its digits, so an item
behind a cancellation, or behind a Floor or a comparison that is close to a tie, is left out.
"""

import copy
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

from tests.graphs.case import subgraphs
from tests.support import reference

_SHAKEN_RUNS = 24  # a near tie falls either way in each, so all miss it once in 16 million times
_ERROR_IN_EPSILONS = 2
HEADROOM = 4

_NEVER_ROUND = frozenset(
    {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Tile", "Concat", "Split", "Pad"}
    | {"Slice", "Gather", "GatherND", "ScatterND", "Compress", "ConstantOfShape", "If", "Loop", "Scan"}
    | {"Where", "Min", "Max", "Clip", "Relu", "Abs", "Neg", "Floor", "Ceil"}
    | {"ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool"}
)
# The error of a sum is in proportion to the sum of the magnitudes of its terms.
_SUMS = frozenset(
    {"Add", "Sub", "MatMul", "Gemm", "Conv", "ConvTranspose", "CumSum"}
    | {"ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool"}
)
_RELATIVE_ERROR = frozenset(
    {"Mul", "Div", "Reciprocal", "Sqrt", "Pow", "Exp", "Cast", "LeakyRelu", "ReduceL2", "DequantizeLinear"}
)
# Any other operator is an approximation or a formula, whose error does not vanish with its result.


@dataclass(frozen=True)
class Expected:
    value: np.ndarray
    noise: np.ndarray
    """How far rounding moved each item."""
    judged: np.ndarray
    """Which items are well-conditioned."""
    has_sure_shape: bool
    surely_infinite: np.ndarray | bool = False


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def intermediates(case, feed):
    """The value of every result in the main graph, by name."""
    names = [name for node in case.nodes for name in node.output]
    return dict(zip(names, reference(replace(case, outputs=names).model(), feed), strict=True))


def typical_size(x):
    finite = x[np.isfinite(x)].astype(np.float64)
    return np.sqrt(np.mean(finite**2)) if finite.any() else 1.0


def expect(case, feed):
    """An `Expected` for each output, by name."""
    twin = session(_shaken(case))
    runs = [twin.run(None, feed) for _ in range(_SHAKEN_RUNS)]
    coarsest = max(np.finfo(x.dtype).eps for x in case.tensors.values() if x.is_float)
    values = reference(case.model(), feed)
    return {
        name: _expected(value, [run[index] for run in runs], coarsest)
        for index, (name, value) in enumerate(zip(case.outputs, values, strict=True))
    }


def _expected(value, shaken, epsilon):
    if any(other.shape != value.shape for other in shaken):
        return Expected(value, np.full(value.shape, np.inf), np.zeros(value.shape, bool), False)
    if value.dtype.kind != "f":
        return Expected(value, np.zeros(value.shape), np.all(np.stack(shaken) == value, axis=0), True)
    with np.errstate(invalid="ignore"):
        noise = np.abs(np.stack(shaken).astype(np.float64) - value).max(axis=0)
        judged = noise <= np.sqrt(float(epsilon)) * (np.abs(value) + typical_size(value))
    surely_infinite = np.isinf(value) & np.all(np.stack(shaken) == value, axis=0)
    return Expected(value, noise, judged & np.isfinite(value), True, surely_infinite)


def disagreement(got, expected):
    """How `got` differs from what is expected, or None."""
    got, want = np.asarray(got), expected.value
    may_narrow = want.dtype == np.int64 and got.dtype == np.int32
    if got.dtype != want.dtype and not may_narrow:
        return f"has type {got.dtype}, not {want.dtype}"
    if got.shape != want.shape:
        return f"has shape {got.shape}, not {want.shape}" if expected.has_sure_shape else None
    if want.dtype.kind == "f":
        # A quotient has to be exact only on its way to a rounding, and XLA flushes subnormals.
        last_bit = np.finfo(want.dtype).eps * np.abs(want) + np.finfo(want.dtype).tiny
        allowed = HEADROOM * expected.noise + last_bit
        with np.errstate(invalid="ignore"):
            wrong = expected.judged & ~(np.abs(got.astype(np.float64) - want) <= allowed)
        wrong |= expected.surely_infinite & (got != want)
    else:
        wrong = expected.judged & (got != want)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"is wrong in {wrong.sum()} of {wrong.size} items: at {first} it is {got[first]!s}, "
        f"not {want[first]!s} within {HEADROOM * expected.noise[first]:.1e}"
    )


def _shaken(case):
    model = case.model()
    _shake(model.graph, case)
    return model


def _shake(graph, case):
    nodes = []
    for node in copy.deepcopy(list(graph.node)):
        for body in subgraphs(node):
            _shake(body, case)
        nodes.append(node)
        result = case.tensors[node.output[0]]
        is_exact = node.op_type in _NEVER_ROUND or node.op_type == "Constant" or result.name in case.exact
        if result.is_float and not is_exact and not _is_exact_cast(node, case):
            nodes += _error_after(node, result, case)
    del graph.node[:]
    graph.node.extend(nodes)


def _is_exact_cast(node, case):
    """Patterns cast only small integers to floats."""
    return node.op_type == "Cast" and not case.tensors[node.input[0]].is_float


def _error_after(node, result, case):
    """Renames the result of `node`, and returns nodes that give it its name back with an error added."""
    nodes = []

    def add(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"{result.name}_error{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def number(value):
        return add("Constant", value=helper.make_tensor("", TensorProto.FLOAT, [], [value]))

    node.output[0] = f"{result.name}_unshaken"
    value = add("Cast", node.output[0], to=TensorProto.FLOAT)
    if node.op_type in _SUMS:
        terms = [add("Abs", name) if case.tensors[name].is_float else name for name in node.input]
        total = add("Add" if node.op_type == "Sub" else node.op_type, *terms)
        nodes[-1].attribute.extend(node.attribute)
        magnitude = add("Cast", total, to=TensorProto.FLOAT)
    elif node.op_type in _RELATIVE_ERROR:
        magnitude = add("Abs", value)
    else:
        magnitude = add("Add", add("Abs", value), number(1))
    if node.op_type == "BatchNormalization":  # folded into a convolution, it is a sum with its offsets
        magnitude = add("Add", magnitude, add("Abs", add("Cast", node.input[0], to=TensorProto.FLOAT)))
    magnitude = add("Where", add("Less", magnitude, number(np.inf)), magnitude, number(0))

    reach = _ERROR_IN_EPSILONS * float(np.finfo(result.dtype).eps)
    seed = float(list(case.tensors).index(result.name))
    share = add("RandomUniformLike", value, low=-reach, high=reach, seed=seed * 7919)
    add("Cast", add("Add", value, add("Mul", share, magnitude)), to=result.element_type)
    nodes[-1].output[0] = result.name
    return nodes
