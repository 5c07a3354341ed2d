import numpy as np
import pytest

import onnx2jax
from tests.ops.quantised.support import check_node, codes, f32, i8, scales, u8
from tests.support import graph, normal


def tensor(dtype, *shape, seed=0):
    return codes(dtype, *shape, seed=seed), scales(seed=seed), codes(dtype, seed=seed + 9)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Sigmoid", {}),
        ("LeakyRelu", {"alpha": 0.2}),
        ("GlobalAveragePool", {}),
        ("GlobalAveragePool", {"channels_last": 1}),
        ("AveragePool", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1}),
        ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1}),
    ],
)
def test_unary(kind, attributes):
    dtype = i8 if attributes.keys() & {"alpha", "channels_last"} else u8
    inputs = [*tensor(dtype, 2, 5, 5, 4), f32(0.0313), dtype(71)]
    check_node(f"com.microsoft.QLinear{kind}", inputs, **attributes)


@pytest.mark.parametrize(("dtype", "opset"), [(u8, 11), (u8, 13), (i8, 13)])
def test_softmax(dtype, opset):
    inputs = [*tensor(dtype, 4, 5, 6), f32(1 / 256), dtype(np.iinfo(dtype).min)]
    model_kind = f"com.microsoft.QLinearSoftmax<axis=1, opset={opset}>"
    check_node(model_kind, inputs)


@pytest.mark.parametrize("dtype", [u8, i8])
@pytest.mark.parametrize("kind", ["Add", "Mul"])
def test_binary(kind, dtype):
    inputs = [*tensor(dtype, 9, 64), *tensor(dtype, 64, seed=1), f32(0.171), dtype(77)]
    check_node(f"com.microsoft.QLinear{kind}", inputs, fed=(0, 3))


@pytest.mark.parametrize("kind", ["Add", "Mul"])
def test_exact_halves_round_after_the_zero_point_is_added(kind):
    inputs = [
        codes(u8, 64, bits=3),
        f32(1),
        u8(0),
        codes(u8, 64, seed=1, bits=3),
        f32(1),
        u8(0),
        f32(2),
        u8(3),
    ]
    check_node(f"com.microsoft.QLinear{kind}", inputs)


def test_concat():
    inputs = [f32(0.03), u8(100), *tensor(u8, 2, 30), *tensor(u8, 2, 40, seed=1)]
    check_node("com.microsoft.QLinearConcat", inputs, fed=(2, 5), axis=-1)


def test_where():
    inputs = [normal(30) > 0, *tensor(i8, 2, 30), *tensor(i8, 30, seed=1), f32(0.03), i8(5)]
    check_node("com.microsoft.QLinearWhere", inputs)


def test_max_pool():
    check_node("com.microsoft.NhwcMaxPool", [codes(i8, 1, 5, 5, 3)], kernel_shape=[2, 3], pads=[1, 1, 0, 0])


@pytest.mark.parametrize("output", [[], [f32(0.7), u8(111)]])
def test_gemm(output):
    b = codes(i8, 6, 20, bits=7), scales(6), codes(i8, 6, bits=3)
    inputs = [*tensor(u8, 20, 3), *b, codes(np.int32, 6, bits=12), *output]
    check_node("com.microsoft.QGemm", inputs, alpha=0.7, transA=1, transB=1)


@pytest.mark.parametrize("columns", [(), (6,)])
def test_products_with_float_results(columns):
    b, scale, zero = codes(u8, 20, 6), scales(*columns), codes(u8, *columns)
    check_node("com.microsoft.DynamicQuantizeMatMul", [normal(2, 3, 20), b, scale, zero, normal(6)])
    check_node(
        "com.microsoft.MatMulIntegerToFloat", [codes(u8, 3, 20), b, f32(0.1), scale, u8(7), zero, normal(6)]
    )


def test_products_of_16_bits():
    check_node("com.microsoft.MatMulInteger16", [codes(np.int16, 2, 3, bits=14), codes(np.int16, 3, 2)])


@pytest.mark.parametrize(("direction", "columns"), [("forward", ()), ("bidirectional", (16,))])
def test_lstm(direction, columns):
    count = 2 if direction == "bidirectional" else 1
    weights = [codes(i8, count, rows, 16, bits=7) for rows in (5, 4)]
    state = [normal(count, 32), None, normal(count, 2, 4), normal(count, 2, 4, seed=1), None]
    parameters = [scales(count, *columns) / 3, np.zeros((count, *columns), i8)] * 2
    inputs = [normal(3, 2, 5), *weights, *state, *parameters]
    check_node("com.microsoft.DynamicQuantizeLSTM", inputs, "y, h, c", hidden_size=4, direction=direction)


def test_codes_whose_type_no_zero_point_tells_are_refused():
    body = 'q = QuantizeLinear(x, s) y = com.microsoft.QLinearSigmoid(q, s, "", s)'
    with pytest.raises(onnx2jax.Unsupported, match="zero point"):
        onnx2jax.compile(graph(body, x="float[3]", s=scales()))(normal(3))
