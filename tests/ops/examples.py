"""A small model of each registered operator, with inputs that fit it."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from tests.ops.derivative_cases import ML, WRITTEN, M, call, codes, int32
from tests.support import normal

SCALE, ZERO = np.float32(0.1), np.uint8(3)
ROWS, MATRIX, IMAGE = ((codes(*shape), SCALE, ZERO) for shape in [(3, 4), (4, 4), (1, 2, 4, 4)])
RESULT, IDS = (SCALE, ZERO), int32(0, 1)[None]
GATES, GATE_CODING = codes(1, 2, 8), (SCALE[None], ZERO[None])
STUMP = """nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], nodes_featureids=[1, 0, 0],
    nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[0.0, 0.0, 0.0],
    nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0]"""
LEAVES = "@_treeids=[0, 0], @_nodeids=[1, 2], @_ids=[0, 0], @_weights=[0.25, 0.75]"

# Operators that neither the node suite nor the cases for derivatives have.
OTHERS = [
    call(f"{M}QAttention<num_heads=2>", codes(1, 3, 4), codes(4, 12), (12,), SCALE, SCALE),
    call(f"{M}DynamicQuantizeMatMul", (3, 4), *MATRIX),
    call(f"{M}DynamicQuantizeLSTM<hidden_size=2>", (3, 1, 2), GATES, GATES, *[None] * 5, *GATE_CODING * 2),
    call(f"{M}QGemm<transB=1>", *ROWS, *MATRIX, int32(1, 2, 3, 4), *RESULT),
    call(f"{M}MatMulInteger16", codes(3, 4, dtype=np.int16), codes(4, 2, dtype=np.int16)),
    call(f"{M}QuantizeLinear", (3, 4), *RESULT),
    call(
        f"{M}QEmbedLayerNormalization",
        *(IDS, IDS, *[codes(3, 4)] * 3, codes(4), codes(4), IDS, *[SCALE] * 5, *[ZERO] * 5),
    ),
    call(f"{M}QLinearAdd", *ROWS, *ROWS, *RESULT),
    call(f"{M}QLinearMul", *ROWS, *ROWS, *RESULT),
    call(f"{M}QLinearSigmoid", *ROWS, *RESULT),
    call(f"{M}QLinearLeakyRelu", *ROWS, *RESULT),
    call(f"{M}QLinearWhere", normal(3, 4) > 0, *ROWS, *ROWS, *RESULT),
    call(f"{M}QLinearConcat<axis=0>", *RESULT, *ROWS, *MATRIX),
    call(f"{M}QLinearSoftmax<opset=13, axis=1>", *ROWS, *RESULT),
    call(f"{M}QLinearAveragePool<kernel_shape=[2, 2], channels_last=1>", *IMAGE, *RESULT),
    call(f"{M}QLinearReduceMean<axes=[1], keepdims=1>", *ROWS, *RESULT),
    call(f"{M}QLinearGlobalAveragePool<channels_last=1>", *IMAGE, *RESULT),
    call(f"{M}QLinearConv<channels_last=1, group=1>", *IMAGE, codes(2, 4, 2, 2), SCALE, ZERO, *RESULT),
    call(f"{M}NhwcMaxPool<kernel_shape=[2, 2]>", IMAGE[0]),
    call(f"{ML}OneHotEncoder<cats_int64s=[1, 2], zeros=1>", IDS),
    call(f"{ML}ZipMap<classlabels_int64s=[1, 2]>", (3, 2)),
    call(f"{ML}TreeEnsembleRegressor<{STUMP}, n_targets=1, {LEAVES.replace('@', 'target')}>", (3, 2)),
    call(
        f"{ML}TreeEnsembleClassifier<{STUMP}, classlabels_int64s=[0, 1], {LEAVES.replace('@', 'class')}>",
        (3, 2),
        outputs="label, y",
    ),
    call(f"{ML}LabelEncoder<keys_int64s=[1], values_floats=[0.5]>", IDS),
    call(f"{M}RotaryEmbedding", (2, 3, 4), np.arange(6).reshape(2, 3), (6, 2), (6, 2)),
    call("Attention", (2, 2, 3, 4), (2, 1, 5, 4), (2, 1, 5, 4), (3, 5), opset=23),
    call(f"{M}MurmurHash3<seed=3>", int32([1, -2], [3, 4])),
    call(f"{M}Range", int32(1), int32(5)),
    call("RandomNormal<shape=[2, 3], seed=1.0>"),
    call("RandomUniformLike<dtype=1, seed=1.0>", (2, 3)),
    call("Multinomial<sample_size=2, seed=1.0>", (2, 3)),
]


def qualified(domain, name):
    return f"{domain}.{name}" if domain else name


@functools.cache
def examples():
    """By operator, the written cases that end in it, and then the node suite's, smallest first."""
    with warnings.catch_warnings(action="ignore"):
        suite = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    standard = [
        (
            case.model,
            dict(zip((value.name for value in case.model.graph.input), case.data_sets[0][0], strict=False)),
        )
        for case in suite
        if len(case.model.graph.node) == 1
        and all(isinstance(x, np.ndarray | np.generic) for x in case.data_sets[0][0])
    ]
    standard.sort(key=lambda case: (-len(case[1]), sum(x.size for x in case[1].values())))
    found = {}
    for proto, feeds in (*WRITTEN, *OTHERS, *standard):
        last = proto.graph.node[-1]
        found.setdefault(qualified(last.domain, last.op_type), []).append((proto, feeds))
    return found


def with_inputs_for_all(proto, feeds):
    """The model with its initializers as inputs too, none of them declared; and all their values."""
    feeds = feeds | {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    for field in ("initializer", "input"):
        proto.graph.ClearField(field)
    proto.graph.input.extend(map(onnx.helper.make_empty_tensor_value_info, feeds))
    return proto, {name: np.asarray(x) for name, x in feeds.items()}
