import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.ops.quantised.support import FEWER, check_node, codes, node, scales, u8
from tests.support import assert_close, normal, reference

N_BITS, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"


@FEWER
@given(
    bits=st.sampled_from([2, 4, 8]),
    depth=st.sampled_from([16, 40, 96]),
    block=st.sampled_from([16, 32]),
    zeros=st.booleans(),
    rows=st.sampled_from([(1,), (2, 3)]),
)
def test_matmul_n_bits(bits, depth, block, zeros, rows):
    blocks = -(-depth // block)
    zero_points = codes(u8, 5 * -(-blocks * bits // 8)) if zeros else None
    inputs = [normal(*rows, depth), codes(u8, 5, blocks, block * bits // 8), scales(5 * blocks), zero_points]
    check_node(N_BITS, [*inputs, None, normal(5)], K=depth, N=5, bits=bits, block_size=block, tolerance=1e-4)


@pytest.mark.parametrize("zero_points", [None, 8 + normal(5, 3)])
@pytest.mark.parametrize("groups", [None, (codes(u8, 48) % 3).astype(np.int32)])
def test_float_zero_points_and_reordered_groups(zero_points, groups):
    inputs = [normal(2, 48), codes(u8, 5, 3, 8), scales(5, 3), zero_points, groups]
    check_node(N_BITS, inputs, K=48, N=5, block_size=16)


def test_packed_zero_points_follow_their_groups():
    """ONNX Runtime drops them beside g_idx, so it gets the same values as floats."""
    zeros, groups = codes(u8, 5, 2, bits=4), (codes(u8, 32) % 2).astype(np.int32)
    inputs, sizes = [normal(2, 32), codes(u8, 5, 2, 8), scales(5, 2)], {"K": 32, "N": 5, "block_size": 16}
    model, feeds = node(N_BITS, [*inputs, zeros[:, 0] | zeros[:, 1] << 4, groups], **sizes)
    (want,) = reference(*node(N_BITS, [*inputs, zeros.astype(np.float32), groups], **sizes))
    assert_close(onnx2jax.compile(model)(**feeds), want)


def test_one_row_goes_through_a_large_matrix_in_pieces(portable):
    inputs = [normal(1, 1, 1000), codes(u8, 1024, 8, 64), scales(1024, 8), codes(u8, 1024, 4)]
    model = check_node(N_BITS, inputs, K=1000, N=1024, block_size=128, tolerance=1e-4)
    assert "scan" in str(jax.make_jaxpr(model)(inputs[0]))


def test_float16_activations():
    inputs = [normal(2, 32).astype(np.float16), codes(u8, 5, 1, 16), scales(5).astype(np.float16)]
    check_node(N_BITS, inputs, K=32, N=5, block_size=32, tolerance=3e-3)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes(quant_type):
    inputs = [normal(2, 27), codes(u8, 68), 1 + scales(9)]
    check_node("com.microsoft.MatMulBnb4", inputs, K=27, N=5, block_size=16, quant_type=quant_type)


@pytest.mark.parametrize(("gathered", "blocked"), [(0, 1), (1, 1), (-1, 0)])
def test_gather_of_four_bit_integers(gathered, blocked):
    shape = (2, 40) if blocked == 0 else (20, 3)
    zeros = codes(ml_dtypes.int4, *shape)
    inputs = [codes(ml_dtypes.int4, 20, 40), np.int64([[3, -1], [17, 0]]), scales(*shape), zeros]
    check_node(GATHER, inputs, fed=(1,), block_size=16, gather_axis=gathered, quantize_axis=blocked)


@pytest.mark.parametrize(("bits", "zeros"), [(2, True), (4, True), (4, False), (8, True)])
def test_gather_of_packed_bytes(bits, zeros):
    zero_points = codes(u8, 6, -(-3 * bits // 8)) if zeros else None
    inputs = [codes(u8, 6, 6 * bits), np.int32([5, 0, -2]), scales(6, 3), zero_points]
    check_node(GATHER, inputs, fed=(1,), bits=bits, block_size=16)
