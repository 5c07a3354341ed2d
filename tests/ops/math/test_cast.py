import numpy as np
import onnx
import pytest

import onnx2jax
from tests.ops.drawn import TYPES, seeded
from tests.support import check, graph, normal


def code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@seeded
def test_cast_between_ordinary_types(draw):
    target = np.dtype(draw.choice(TYPES))
    x = draw.tensor([3, 5], TYPES, special=0.7 if target.kind in "fb" else 0)
    if x.dtype.kind == "f":
        x = (np.abs(x) if target.kind == "u" else x) * x.dtype.type(draw.one_of(1, 40))
    elif x.dtype.kind != "b" and (target.kind != "u" or target.itemsize < 4):
        x = x * x.dtype.type(draw.one_of(1, 100))
    if draw.flag():
        draw.agrees("Cast", x, to=code(target))
    else:
        draw.agrees("CastLike", x, np.zeros(2, target))


@pytest.mark.parametrize("saturate", [0, 1])
def test_float8_overflow_follows_saturate(saturate):
    x = np.float32([0.07, -3.3, 5e5, -np.inf, np.nan])
    body = " ".join(
        f"n{to} = Cast<to={to}, saturate={saturate}>(x) y{to} = Cast<to=1>(n{to})" for to in (17, 19)
    )
    check(body, {"x": x}, "y17, y19")


def test_a_round_trip_through_a_half_type_rounds():
    body = "a = Cast<to=10>(x) y = Cast<to=1>(a) b = Cast<to=16>(x) z = Cast<to=1>(b)"
    check(body, {"x": normal(8)}, "y, z", rtol=0, atol=0)


def test_floats_round_to_four_bit_integers():
    check("a = Cast<to=22>(x) y = Cast<to=1>(a)", {"x": np.float32([-7.6, -2.5, -0.4, 0.5, 1.7, 7.2])})


def test_numbers_survive_a_trip_through_text():
    x = np.float32([0.25, -1e-7, 3e12, np.inf, np.nan])
    check("a = Cast<to=8>(x) y = Cast<to=1>(a)", {"x": x})


def test_a_64_bit_pattern_is_never_narrowed():
    model = onnx2jax.compile(graph("y = BitCast<to=13>(x)", x="int64[1]", opset=26))
    with pytest.raises(onnx2jax.Unsupported, match="jax_enable_x64"):
        model([-1])


def test_bit_cast_sees_a_correctly_rounded_quotient():
    x, divisor = np.arange(1, 65, dtype=np.float32), np.float32(41)
    model = graph("q = Div(x, d) y = BitCast<to=6>(q)", x="float[64]", d=divisor, opset=26)
    np.testing.assert_array_equal(onnx2jax.compile(model)(x), (x / divisor).view(np.int32))
