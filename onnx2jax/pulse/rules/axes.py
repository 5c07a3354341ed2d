"""Where each operator puts the axes of its inputs, and so along which of them it works frame by frame."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from onnx2jax.core.axes import normalise, normalise_all
from onnx2jax.core.call import Call
from onnx2jax.core.values import is_static
from onnx2jax.ops.nn.normalisation import is_training
from onnx2jax.pulse.dispatch import ELEMENTWISE, axes_of, setting
from onnx2jax.pulse.framewise import Axes, Labels

REDUCTIONS = [
    f"Reduce{kind}"
    for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
]
CONVOLUTIONS = ["Conv", "ConvInteger", "QLinearConv", "DequantisedConv", "FusedConv"]
POOLS = ["MaxPool", "AveragePool", "LpPool"]
GLOBAL_POOLS = ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]
_NONE = Axes([], [])


def _rank(call: Call, index: int = 0) -> int:
    return len(getattr(call.args[index], "shape", ())) if index < len(call.args) else 0


def _all_but(rank: int, across: Iterable[int]) -> list[int | None]:
    mixed = {normalise(axis, rank) for axis in across}
    return [None if axis in mixed else axis for axis in range(rank)]


def _across(call: Call, across: Iterable[int], inputs: int = 1) -> Axes:
    """It keeps the rank, and works across some axes. Its first `inputs` inputs broadcast together."""
    labels = _all_but(_rank(call), across)
    return Axes([labels[max(len(labels) - _rank(call, i), 0) :] for i in range(inputs)], [labels])


@axes_of(ELEMENTWISE, "BiasGelu", "FastGelu", "QuickGelu")
def broadcast(call: Call) -> Axes:
    ranks = [_rank(call, index) for index in range(len(call.args))]
    return Axes([range(max(ranks) - rank, max(ranks)) for rank in ranks], [range(max(ranks))])


@axes_of("QLinearSigmoid", "QLinearLeakyRelu", "Scaler", "Binarizer")
def first_input(call: Call) -> Axes:
    return _across(call, [-1] if call.op.name == "Scaler" else [])


@axes_of("CastLike")
def cast_like(call: Call) -> Axes:
    return _across(call, [])


@axes_of("QLinearAdd", "QLinearMul")
def quantised_pair(call: Call) -> Axes:
    rank = max(_rank(call, 0), _rank(call, 3))
    return Axes(
        [range(rank - _rank(call, 0), rank), (), (), range(rank - _rank(call, 3), rank)], [range(rank)]
    )


@axes_of("Dropout")
def dropout(call: Call) -> Axes:
    training = call.get("training_mode")
    return _across(call, []) if training is None or (is_static(training) and not training.any()) else _NONE


@axes_of("Transpose")
def transpose(call: Call) -> Axes:
    rank = _rank(call)
    return Axes([range(rank)], [normalise_all(setting(call, "perm") or range(rank)[::-1], rank)])


@axes_of("Squeeze")
def squeeze(call: Call) -> Axes:
    if not (axes := setting(call, "axes")):
        return _NONE
    labels = _all_but(_rank(call), axes)
    return Axes([labels], [[label for label in labels if label is not None]])


@axes_of("Unsqueeze")
def unsqueeze(call: Call) -> Axes:
    axes = setting(call, "axes")
    labels = _all_but(_rank(call) + len(axes), axes)
    return Axes([[label for label in labels if label is not None]], [labels])


@axes_of("Split", "TopK", "LpNormalization", "CumSum", "CumProd", "LogCumSumExp")
def along_one_axis(call: Call) -> Axes:
    return _across(call, [setting(call, "axis")])


@axes_of("Concat")
def concat(call: Call) -> Axes:
    rank = max(_rank(call, index) for index in range(len(call.args)))
    labels = _all_but(rank, [setting(call, "axis")])
    return Axes([labels if 0 not in x.shape else () for x in call.args], [labels])


def softmax_axes(call: Call) -> range:
    """Before opset 13 it flattens everything from `axis` on."""
    axis = normalise(setting(call, "axis"), _rank(call))
    return range(axis, axis + 1 if call.get("opset", call.op.since) >= 13 else _rank(call))


@axes_of("Softmax", "LogSoftmax", "Hardmax", "QLinearSoftmax")
def softmax(call: Call) -> Axes:
    return _across(call, softmax_axes(call))


@axes_of("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def trailing(call: Call) -> Axes:
    return _across(call, range(normalise(setting(call, "axis"), _rank(call)), _rank(call)), inputs=3)


@axes_of("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_normalisation(call: Call) -> Axes:
    return _across(call, [-1], inputs=2)


@axes_of("BatchNormalization")
def batch_normalisation(call: Call) -> Axes:
    if is_training(call.ctx.outputs, call.get("training_mode")):
        return _NONE
    return _across(call, range(1, min(1 + _rank(call, 1), _rank(call))))


@axes_of("LRN")
def across_channels(call: Call) -> Axes:
    return _across(call, [1])


@axes_of("MeanVarianceNormalization")
def mean_variance(call: Call) -> Axes:
    return _across(call, setting(call, "axes"))


@axes_of(*CONVOLUTIONS, "ConvTranspose", "InstanceNormalization", "GroupNormalization", "STFT", "Col2Im")
@axes_of("DepthToSpace", "SpaceToDepth")
def by_batch(call: Call) -> Axes:
    return Axes([[0]], [[0]])


@axes_of(*POOLS, *GLOBAL_POOLS)
def pool(call: Call) -> Axes:
    return _NONE if call.ctx.wants(1) else Axes([[0, 1]], [[0, 1]])  # MaxPool's indices count all frames


def reduced_axes(call: Call) -> set[int]:
    rank = _rank(call)
    if call.op.name in GLOBAL_POOLS:
        return set(range(2, rank))
    if call.op.name.startswith("Arg"):
        return {normalise(setting(call, "axis"), rank)}
    axes = setting(call, "axes") or (() if setting(call, "noop_with_empty_axes") else range(rank))
    return {normalise(axis, rank) for axis in axes}


@axes_of(*REDUCTIONS, "ArgMax", "ArgMin")
def reduction(call: Call) -> Axes:
    labels = _all_but(_rank(call), reduced_axes(call))
    return Axes([labels], [[label for label in labels if label is not None or setting(call, "keepdims")]])


@axes_of("QuantizeLinear", "DequantizeLinear")
def quantiser(call: Call) -> Axes:
    if setting(call, "block_size"):
        return _across(call, [setting(call, "axis")], inputs=3)
    return _across(call, [setting(call, "axis")] if np.prod(call.args[1].shape) > 1 else [])


@axes_of("DFT")
def dft(call: Call) -> Axes:
    axis = setting(call, "axis")
    return _across(call, [-2 if axis is None else axis, -1])


@axes_of("Trilu")
def trilu(call: Call) -> Axes:
    return _across(call, [-2, -1])


@axes_of("Det")
def det(call: Call) -> Axes:
    return Axes([range(_rank(call) - 2)], [range(_rank(call) - 2)])


@axes_of("OneHot")
def one_hot(call: Call) -> Axes:
    labels = _all_but(_rank(call) + 1, [setting(call, "axis")])
    return Axes([[label for label in labels if label is not None]], [labels])


@axes_of("Gather")
def gather(call: Call) -> Axes:
    axis = normalise(setting(call, "axis"), _rank(call))
    data, indices = _all_but(_rank(call), [axis]), [f"index {i}" for i in range(_rank(call, 1))]
    return Axes([data, indices], [[*data[:axis], *indices, *data[axis + 1 :]]])


@axes_of("GatherElements")
def gather_elements(call: Call) -> Axes:
    return Axes([_all_but(_rank(call), [setting(call, "axis")]), range(_rank(call))], [range(_rank(call))])


@axes_of("GatherND")
def gather_nd(call: Call) -> Axes:
    batch, depth = setting(call, "batch_dims"), call.args[1].shape[-1]
    rows = list(range(_rank(call, 1) - 1))
    items = [f"item {axis}" for axis in range(batch + depth, _rank(call))]
    return Axes([[*rows[:batch], *[None] * depth, *items], rows], [[*rows, *items]])


@axes_of("ScatterElements", "Scatter")
def scatter_elements(call: Call) -> Axes:
    return _across(call, [setting(call, "axis")], inputs=3)


def _product_labels(left: int, right: int) -> tuple[Labels, Labels, Labels]:
    """`numpy.matmul` on tensors of these ranks."""
    batch = list(range(max(left, right, 2) - 2))
    rows, columns = ["row"] * (left > 1), ["column"] * (right > 1)
    a, b = (batch[len(batch) - max(rank - 2, 0) :] for rank in (left, right))
    return [*a, *rows, "inner"], [*b, "inner", *columns], [*batch, *rows, *columns]


@axes_of("MatMul", "MatMulInteger", "MatMulIntegerToFloat", "QLinearMatMul")
def matmul(call: Call) -> Axes:
    second = 3 if call.op.name == "QLinearMatMul" else 1
    a, b, result = _product_labels(_rank(call), _rank(call, second))
    return Axes([a, *[()] * (second - 1), b], [result])


@axes_of("QGemm")
def quantised_gemm(call: Call) -> Axes:
    rows = call.get("c") is not None and _rank(call, 6) == 2 and call.args[6].shape[0] > 1
    return (
        _NONE
        if rows
        else Axes([["inner", "row"] if call.get("transA") else ["row", "inner"]], [["row", "column"]])
    )


@axes_of("FusedMatMul")
def fused_matmul(call: Call) -> Axes:
    transposed = any(call.get(name) for name in ("transA", "transBatchA", "transB", "transBatchB"))
    return _NONE if transposed else matmul(call)


@axes_of("QLinearConcat")
def quantised_concat(call: Call) -> Axes:
    labels = _all_but(_rank(call, 2), [call.get("axis")])
    return Axes([labels if index % 3 == 2 else () for index in range(len(call.args))], [labels])


@axes_of("MatMulNBits", "MatMulBnb4", "GemmFastGelu", "BiasSplitGelu")
def by_packed_matrix(call: Call) -> Axes:
    return _across(call, [-1])


@axes_of("Gemm", "FusedGemm")
def gemm(call: Call) -> Axes:
    result = ["row", "column"]
    a = ["inner", "row"] if call.get("transA") else ["row", "inner"]
    b = ["column", "inner"] if call.get("transB") else ["inner", "column"]
    return Axes([a, b, result[2 - _rank(call, 2) :]], [result])


@axes_of("Einsum")
def einsum(call: Call) -> Axes:
    terms, arrow, result = setting(call, "equation").replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in set(terms) if c.isalpha() and terms.count(c) == 1))

    def spelled(term: str, rank: int) -> list[Any]:
        head, dots, tail = term.partition("...")
        return [*head, *range(-(rank - len(head) - len(tail)) if dots else 0, 0), *tail]

    inputs = [spelled(term, _rank(call, index)) for index, term in enumerate(terms.split(","))]
    unnamed = max(sum(isinstance(label, int) for label in labels) for labels in inputs)
    return Axes(inputs, [spelled(result, len(result.replace("...", "")) + unnamed)])


@axes_of("RotaryEmbedding")
def rotary(call: Call) -> Axes:
    x = ["batch", None, "time", None] if _rank(call) == 4 else ["batch", "time", None]
    if call.op.domain:  # its positions can be an offset to count from
        return Axes([x, ["batch", "time"]], [x]) if _rank(call, 1) == 2 else _NONE
    table = ["batch", "time"] if call.get("position_ids") is None else []
    return Axes([x, table, table, ["batch", "time"]], [x])


@axes_of("RNN", "GRU", "LSTM")
def recurrent(call: Call) -> Axes:
    """Time is the batch: the state starts anew for each frame."""
    if call.get("layout"):
        return Axes([[0], (), (), (), [0], [0], [0]], [[0]])
    return Axes([[None, 0], (), (), (), [0], [None, 0], [None, 0]], [[None, None, 0], [None, 0]])
