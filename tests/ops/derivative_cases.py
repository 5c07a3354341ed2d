"""Inputs for the operators that ONNX's node suite lacks, and the operators that have no derivative."""

import numpy as np

from tests.support import graph, ints, normal

M, ML = "com.microsoft.", "ai.onnx.ml."

NOT_DIFFERENTIABLE = {
    "it gives no floats": """Less LessOrEqual Greater GreaterOrEqual Equal IsNaN IsInf Shape Size ArgMax
        ArgMin NonZero NonMaxSuppression SequenceLength OptionalHasElement com.microsoft.MurmurHash3""",
    "it takes no floats": f"""And Or Xor Not BitwiseAnd BitwiseOr BitwiseXor BitwiseNot BitShift ImageDecoder
        StringConcat StringSplit RegexFullMatch StringNormalizer TfIdfVectorizer MatMulInteger ConvInteger
        {M}Tokenizer {M}MatMulInteger16 {M}NhwcMaxPool {ML}CategoryMapper""",
    "its inputs only set sizes": """ConstantOfShape EyeLike Range HannWindow HammingWindow BlackmanWindow
        MelWeightMatrix SequenceEmpty com.microsoft.Range""",
    "it reinterprets bits": "BitCast Pack Unpack DequantizePacked",
    "it draws random numbers": """RandomNormal RandomUniform RandomNormalLike RandomUniformLike Bernoulli
        Multinomial""",
    "it is a step function, by lookup or decision tree": f"""{ML}LabelEncoder {ML}OneHotEncoder
        {ML}TreeEnsemble {ML}TreeEnsembleRegressor {ML}TreeEnsembleClassifier""",
    "it takes or gives Python dicts": f"{ML}ZipMap {ML}DictVectorizer {ML}CastMap",
    "it rounds, so its straight-through gradient is not its slope": f"""QuantizeLinear DynamicQuantizeLinear
        QLinearMatMul QLinearConv {M}QuantizeLinear {M}QLinearConv {M}QGemm {M}QAttention {M}QLinearAdd
        {M}QLinearMul {M}QLinearSigmoid {M}QLinearLeakyRelu {M}QLinearWhere {M}QLinearConcat {M}QLinearSoftmax
        {M}QLinearAveragePool {M}QLinearReduceMean {M}QLinearGlobalAveragePool {M}DynamicQuantizeMatMul
        {M}DynamicQuantizeLSTM {M}QEmbedLayerNormalization""",
}


def call(head, *args, outputs="y", opset=21):
    """A model of one node, and its inputs. A tuple stands for a random input of that shape."""
    values = {f"v{index}": x for index, x in enumerate(args) if x is not None}
    names = ", ".join("" if x is None else f"v{index}" for index, x in enumerate(args))
    return program(f"{outputs} = {head}({names})", outputs, opset=opset, **values)


def program(body, outputs="y", opset=21, **values):
    feeds = {name: normal(*x, seed=name) for name, x in values.items() if isinstance(x, tuple)}
    types = {name: f"float[{','.join(map(str, x.shape))}]".replace("[]", "") for name, x in feeds.items()}
    return graph(body, outputs, opset=opset, **values | types), feeds


def codes(*shape, dtype=np.uint8):
    return (np.arange(np.prod(shape)) * 37 % 101).reshape(shape).astype(dtype)


def int32(*values):
    return np.array(values, np.int32)


ROWS, IMAGE, TOKENS, ONE = (3, 4), (1, 2, 4, 4), (2, 3, 8), np.int64(1)
MACHINE = """kernel_type="RBF", kernel_params=[0.3, 0.0, 3.0], rho=[0.1], coefficients=[0.7, -0.9],
    support_vectors=[1.0, 0.0, -1.0, 0.5, 0.2, 0.3, 0.1, -1.0]"""
LINEAR = (
    'coefficients=[1.0, 0.0, -1.0, 0.5, 0.2, 0.3, 0.1, -1.0], intercepts=[0.1, 0.2], post_transform="SOFTMAX"'
)

WRITTEN = [
    call("Cast<to=1>", ROWS),
    call("CastLike", ROWS, np.float32(1)),
    call("CumSum<exclusive=1, reverse=1>", ROWS, ONE),
    call("CumProd", ROWS, ONE, opset=26),
    call('Einsum<equation="ij,kj->ik">', ROWS, ROWS),
    call("ReduceLogSumExp", ROWS, ints(1)),
    call("Trilu", ROWS),
    program("t = Tanh(x) y = Tan(t)", x=ROWS),
    program("e = Exp(x) y = Pow(e, p)", x=ROWS, p=ROWS),
    call("MemcpyFromHost", ROWS),
    call("MemcpyToHost", ROWS),
    call("Affine<alpha=2.0, beta=1.0>", ROWS, opset=9),
    call("Scale<scale=2.0>", ROWS, opset=9),
    call("ScaledTanh<alpha=2.0, beta=0.5>", ROWS, opset=9),
    call("ParametricSoftplus<alpha=2.0, beta=0.5>", ROWS, opset=9),
    call("ImageScaler<scale=2.0, bias=[1.0, 2.0]>", IMAGE, opset=9),
    call("Crop<border=[1, 1, 1, 0]>", IMAGE, opset=9),
    call("DynamicSlice", ROWS, ints(1), ints(3), opset=9),
    call("SimplifiedLayerNormalization", ROWS, (4,)),
    call("MaxRoiPool<pooled_shape=[2, 2]>", IMAGE, np.float32([[0, 0, 0, 3, 3]])),
    call("OneHot", ints(0, 2), ints(3), (2,)),
    call("Compress<axis=0>", ROWS, np.array([True, False, True])),
    call("DequantizeLinear", codes(3, 4), (4,)),
    call("Dropout", ROWS, np.float32(0.5), np.array(True)),
    program(
        """s = SequenceConstruct(a, b) t = SequenceInsert(s, a) u = SequenceErase(t, one)
        y = ConcatFromSequence<axis=0>(u) parts = SplitToSequence(b) z = SequenceAt(parts, one)""",
        "y, z",
        a=ROWS,
        b=ROWS,
        one=ONE,
    ),
    program(
        """s = SplitToSequence(x) t = SequenceMap<body = g (float[1,4] a) => (float[1,4] b) { b = Sin(a) }>(s)
        y = ConcatFromSequence<axis=0>(t)""",
        x=ROWS,
    ),
    program("o = Optional(x) y = OptionalGetElement(o)", x=ROWS),
    program(
        """s = ReduceSum<keepdims=0>(x) c = Less(s, big) y = If(c) <
            then_branch = a () => (float[3,4] p) { p = Sin(x) },
            else_branch = b () => (float[3,4] q) { q = Neg(x) }>""",
        x=ROWS,
        big=np.float32(99),
    ),
    program(
        """t = Mul(x, w) u = Sin(t) total = ReduceSum<keepdims=0>(u)
        y = ai.onnx.preview.training.Gradient<xs=["x"], zs=["w"], y="total">(x, w)""",
        x=ROWS,
        w=ROWS,
    ),
    call(f"{M}Attention<num_heads=2>", TOKENS, (8, 12), (12,), int32(3, 2)),
    call(f"{M}MultiHeadAttention<num_heads=2>", TOKENS, TOKENS, TOKENS, (24,)),
    call(
        f"{M}GroupQueryAttention<num_heads=2, kv_num_heads=1>",
        *((1, 3, 16), (1, 3, 8), (1, 3, 8), None, None, int32(2), np.int32(3)),
        outputs="y, k, v",
    ),
    call(
        f"{M}SparseAttention<num_heads=2, kv_num_heads=1, sparse_block_size=2>",
        *((1, 2, 16), (1, 2, 8), (1, 2, 8), (1, 1, 4, 8), (1, 1, 4, 8)),
        *(int32([0, 1, 2]), int32([0, 1]), np.int32(4), int32(4)),
        outputs="y, k, v",
    ),
    call(f"{M}GatedAdd", TOKENS, TOKENS, (2, 3, 1)),
    call(f"{M}GatedAdd", TOKENS, TOKENS, (2, 3, 4), (4, 1)),
    call(f"{M}GatedRMSNorm", TOKENS, (4,), TOKENS),
    call(f"{M}LinearAttentionGate", TOKENS, (8,), (8,), TOKENS, outputs="y, beta"),
    call(f"{M}CropAndResize", IMAGE, np.float32([[0.1, 0.2, 0.9, 1.2]]), int32(0), int32(2, 3)),
    call(
        f"{M}MRotaryEmbedding<mrope_section=[2, 1, 1], num_heads=1>",
        TOKENS,
        codes(3, 2, 3, dtype=int) % 5,
        (5, 4),
        (5, 4),
    ),
    call(f"{M}DecoderMaskedMultiHeadAttention<num_heads=2>", (1, 1, 8), (1, 2, 3, 4), (1, 2, 3, 4)),
    call(f'{M}MoE<k=2, activation_type="gelu">', ROWS, (3, 3), (3, 2, 4), (3, 2), (3, 4, 2), (3, 4)),
    call(
        f'{M}QMoE<k=2, activation_type="gelu", expert_weight_bits=8>',
        *(ROWS, (3, 3), codes(3, 2, 4) + 80, np.full((3, 2), 0.02, np.float32), None, codes(3, 4, 2), (3, 4)),
    ),
    call(f"{M}RotaryEmbedding<num_heads=2>", TOKENS, ints(0), (3, 2), (3, 2)),
    call(f"{M}BiasGelu", ROWS, (4,)),
    call(f"{M}Gelu", ROWS),
    call(f"{M}FastGelu", ROWS, (4,)),
    call(f"{M}QuickGelu", ROWS),
    call(f"{M}BiasSplitGelu", TOKENS, (8,)),
    call(f"{M}BiasAdd", TOKENS, (8,), TOKENS),
    call(f"{M}GemmFastGelu", ROWS, (4, 2), (2,)),
    call(f"{M}TransposeMatMul<transB=1>", ROWS, ROWS),
    call(f"{M}FusedMatMul<transA=1, alpha=0.5>", ROWS, ROWS),
    call(f'{M}FusedGemm<activation="Tanh">', ROWS, (4, 2), (2,)),
    call(f'{M}FusedConv<activation="Sigmoid">', IMAGE, (2, 2, 1, 1), (2,), IMAGE),
    call(f"{M}NhwcConv", (1, 4, 4, 2), (3, 2, 2, 2), (3,)),
    call(f'{M}CDist<metric="euclidean">', ROWS, (2, 4)),
    call(f"{M}MatMulIntegerToFloat", codes(3, 4), codes(4, 2), (1,), (2,), None, None, (2,)),
    call(f"{M}DequantizeLinear<axis=1>", codes(3, 4), (4,)),
    call(f"{M}MatMulNBits<K=16, N=2, block_size=16, bits=4>", (3, 16), codes(2, 1, 8), (2,)),
    call(f"{M}MatMulBnb4<K=16, N=2, block_size=16, quant_type=1>", (3, 16), codes(16), (2,)),
    call(f"{M}GatherBlockQuantized<block_size=16, bits=4>", codes(3, 8), ints(2, 0), (3, 1)),
    call(f"{M}SkipLayerNormalization", TOKENS, TOKENS, (8,), (8,), (8,)),
    call(f"{M}SkipSimplifiedLayerNormalization", TOKENS, TOKENS, (8,), (8,)),
    call(f"{M}EmbedLayerNormalization", int32([2, 0]), int32([0, 1]), ROWS, ROWS, ROWS, (4,), (4,)),
    call(f"{M}GroupNorm<activation=1, groups=2>", IMAGE, (4,), (4,)),
    call(f"{M}SkipGroupNorm<activation=0, groups=2>", IMAGE, (4,), (4,), IMAGE, (4,)),
    call(f"{M}GatherND", ROWS, ints([1], [0])),
    call(f"{M}GridSample", IMAGE, (1, 2, 2, 2)),
    call(f'{M}LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">', *[TOKENS] * 3),
    call(f"{M}CausalConvWithState", TOKENS, (3, 1, 2), (3,)),
    call(f"{M}Trilu", ROWS),
    call(f"{M}ExpandDims", ROWS, np.int32(1)),
    program(f"t = Add(x, eye) y = {M}Inverse(t)", x=(3, 3), eye=4 * np.eye(3, dtype=np.float32)),
    call(f"{ML}LinearRegressor<{LINEAR}, targets=2>", ROWS),
    call(f"{ML}LinearClassifier<{LINEAR}, classlabels_ints=[0, 1]>", ROWS, outputs="label, y"),
    call(f"{ML}SVMRegressor<{MACHINE}, n_supports=2>", ROWS),
    call(
        f"{ML}SVMClassifier<{MACHINE}, vectors_per_class=[1, 1], classlabels_ints=[0, 1]>",
        ROWS,
        outputs="label, y",
    ),
    call(f"{ML}Scaler<offset=[1.0], scale=[2.0]>", ROWS),
    call(f'{ML}Normalizer<norm="L2">', ROWS),
    call(f"{ML}Imputer<imputed_value_floats=[1.0], replaced_value_float=9.0>", ROWS),
    call(f"{ML}FeatureVectorizer<inputdimensions=[4, 2]>", ROWS, (3, 2)),
]
