import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.ops.quantised.support import FEWER, check_node, codes, f32, i8, node, scales, u8
from tests.support import check, normal


@FEWER
@given(
    dtype=st.sampled_from([u8, i8, np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint4]),
    axis=st.integers(-3, 2),
    granularity=st.sampled_from(["tensor", "axis", 2, 3, 8]),
)
def test_a_round_trip_matches_at_every_granularity(dtype, axis, granularity):
    x, shape = normal(2, 5, 6), [2, 5, 6]
    block = granularity if isinstance(granularity, int) else 0
    if block:
        shape[axis] = -(-shape[axis] // block)
    else:
        shape = [shape[axis]] if granularity == "axis" else []
    form = f"<axis={axis}, block_size={block}>"
    body = f"q = QuantizeLinear{form}(x, s, z) y = DequantizeLinear{form}(q, s, z) i = Cast<to=6>(q)"
    check(body, {"x": x}, "y, i", rtol=0, atol=0, s=scales(*shape), z=codes(dtype, *shape))


def test_values_near_a_half_are_divided_and_not_multiplied():
    scale = f32(0.0235)
    check_node("QuantizeLinear", [(np.arange(200, dtype=f32) + 0.5) * scale, scale, u8(1)])


def test_infinities_saturate_and_nan_takes_the_lowest_code():
    check_node("QuantizeLinear", [f32([np.inf, -np.inf, np.nan, 1e30] * 4), f32(0.5), i8(3)])


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_saturates(dtype):
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    check(body, {"x": f32([0.3, -7.7, 1e6, -1e6])}, s=f32(0.5), z=np.zeros((), dtype))


def test_float16_is_divided_in_float32():
    check_node("QuantizeLinear", [normal(500).astype(np.float16), np.float16(0.0131), i8(0)])


def test_each_channel_keeps_its_scale_after_a_convolution():
    body = "c = Conv(x, w) q = QuantizeLinear(c, s, z) y = DequantizeLinear(q, s, z)"
    check(body, {"x": normal(1, 3, 3, 3)}, w=normal(3, 3, 1, 1), s=scales(3), z=codes(i8, 3))


def test_an_int32_bias_is_dequantised():
    check_node("DequantizeLinear", [codes(np.int32, 4), scales(4)], axis=0)


@pytest.mark.parametrize("x", [normal(40), np.abs(normal(40)), -np.abs(normal(40)), np.zeros(40, f32)])
def test_dynamic_quantisation_always_spans_zero(x):
    check_node("DynamicQuantizeLinear", [x], "y, scale, zero", tolerance=0)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([codes(u8, 2, 3), scales(2)], {}, "does not fit axis 1"),
        ([codes(u8, 2, 8), scales(2, 3)], {"block_size": 4}, "not 3 blocks of 4"),
        ([codes(u8, 2, 3), scales(), i8(0)], {}, "zero point must be uint8"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(inputs, attributes, message):
    model, feeds = node("DequantizeLinear", inputs, **attributes)
    with pytest.raises(onnx2jax.InvalidModel, match=message):
        onnx2jax.compile(model).run(feeds)
