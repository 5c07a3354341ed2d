import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.quantised.support import check_node, codes, scales, u8
from tests.support import normal

N_BITS, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"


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


@pytest.mark.parametrize("zero_points", [None, codes(u8, 5, 2), 8 + normal(5, 3)])
@pytest.mark.parametrize("groups", [None, (codes(u8, 48) % 3).astype(np.int32)])
def test_float_zero_points_and_reordered_groups(zero_points, groups):
    inputs = [normal(2, 48), codes(u8, 5, 3, 8), scales(5, 3), zero_points, groups]
    check_node(N_BITS, inputs, K=48, N=5, block_size=16)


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
