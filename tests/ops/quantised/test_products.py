"""Without VNNI, ONNX Runtime's uint8 by int8 kernel saturates, so its int8 weights have 7 bits here."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.ops.quantised.support import FEWER, check_node, codes, f32, i8, node, scales, u8
from tests.support import assert_close, graph

TYPES = [(u8, u8), (u8, i8), (i8, i8)]


def weights(dtype, *shape):
    return codes(dtype, *shape, bits=7 if dtype == i8 else 8)


@FEWER
@given(
    types=st.sampled_from(TYPES),
    shapes=st.sampled_from(
        [((3, 9), (9, 4)), ((2, 3, 9), (9, 4)), ((2, 1, 3, 9), (3, 9, 4)), ((9,), (9, 4))]
    ),
    zero=st.sampled_from([None, (), (4,)]),
    fed=st.sampled_from([(0,), (0, 1, 2, 3)]),
)
def test_matmul_integer(types, shapes, zero, fed):
    b_zero = None if zero is None else codes(types[1], *(zero if len(shapes[1]) == 2 else ()))
    a_zero = None if zero is None else codes(types[0], seed=1)
    check_node(
        "MatMulInteger", [codes(types[0], *shapes[0]), weights(types[1], *shapes[1]), a_zero, b_zero], fed=fed
    )


def test_rows_have_zero_points_of_their_own_and_a_vector_multiplies():
    a, b, zero = codes(i8, 3, 5), codes(u8, 5), codes(i8, 3)
    model, feeds = node("MatMulInteger", [a, b, zero, u8(9)])
    want = (a.astype(np.int32) - zero[:, None]) @ (b.astype(np.int32) - 9)
    assert_close(onnx2jax.compile(model)(**feeds), want)


@pytest.mark.parametrize(
    ("kind", "shapes", "group"),
    [
        ("MatMulInteger", ((1, 2001), (2001, 1)), None),
        ("ConvInteger", ((1, 667, 3), (1, 667, 3)), 1),
        ("ConvInteger", ((1, 1334, 3), (2, 667, 3)), 2),
    ],
)
def test_sums_past_the_precision_of_float32_are_exact(kind, shapes, group):
    model, feeds = node(kind, [np.full(shapes[0], 255, u8), np.full(shapes[1], 127, i8)], group=group)
    assert set(np.asarray(onnx2jax.compile(model)(**feeds)).ravel().tolist()) == {2001 * 255 * 127}


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("columns", [(), (6,)])
def test_qlinear_matmul(types, columns):
    a = codes(types[0], 2, 5, 40), scales(), codes(types[0])
    b = weights(types[1], 40, 6), scales(*columns, seed=1), codes(types[1], *columns, bits=4)
    check_node("QLinearMatMul", [*a, *b, f32(0.9), types[0](101)])


@st.composite
def convolutions(draw):
    rank, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))

    def per_axis(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    geometry = {"group": group, "strides": per_axis(1, 2)}
    if draw(st.booleans()):
        geometry |= {"pads": per_axis(0, 2, 2 * rank), "dilations": per_axis(1, 2)}
    else:
        geometry["auto_pad"] = draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    (x_type, w_type), (inputs, outputs) = draw(st.sampled_from(TYPES)), per_axis(1, 2, 2)
    kernel = weights(w_type, group * outputs, inputs, *per_axis(2, 3))
    return codes(x_type, 2, group * inputs, *per_axis(5, 7)), kernel, geometry


@FEWER
@given(convolutions())
def test_conv_integer(case):
    x, w, geometry = case
    check_node("ConvInteger", [x, w, codes(x.dtype), codes(w.dtype, seed=1, bits=4)], **geometry)


@FEWER
@given(convolutions(), st.booleans())
def test_qlinear_conv(case, per_channel):
    x, w, geometry = case
    channels = w.shape[:1] if per_channel else ()
    kernel = w, scales(*channels, seed=1), np.full(channels, 3, w.dtype)
    bias = codes(np.int32, len(w), bits=12)
    check_node(
        "QLinearConv", [x, scales(), codes(x.dtype), *kernel, f32(0.3), x.dtype.type(99), bias], **geometry
    )


def test_microsoft_qlinear_conv_takes_channels_last():
    inputs = [
        codes(u8, 1, 5, 4, 3),
        scales(),
        u8(9),
        codes(u8, 2, 3, 2, 2),
        scales(2),
        u8(120),
        f32(0.3),
        u8(99),
    ]
    check_node("com.microsoft.QLinearConv", inputs, channels_last=1, pads=[1, 0, 0, 1])


def test_an_input_that_does_not_fit_packed_weights_is_described():
    model = onnx2jax.compile(graph("y = MatMulInteger(x, w)", x="uint8[N,K]", w=codes(u8, 40, 40)))
    with pytest.raises(onnx2jax.InvalidInput, match=r"uint8\[40,40\].*cannot multiply"):
        model(codes(u8, 2, 3))
