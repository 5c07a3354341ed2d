"""Products with weights of a few bits, which have a scale and a zero point for each block of rows."""

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.context import Context
from onnx2jax.core.values import Array
from onnx2jax.kernels.products import dense
from onnx2jax.kernels.variants import Kernel


def split_rows(packed: Array, bits: int) -> Array:
    """The codes in each row of bytes as rows of their own, in float32."""
    shifts = np.arange(0, 8, bits, dtype=np.int32)[:, None]
    codes = (jnp.asarray(packed, np.int32)[:, None] >> shifts) & (2**bits - 1)
    return codes.astype(np.float32).reshape(-1, packed.shape[1])


@Kernel
def blockwise_product(ctx: Context, a: Array, packed: Array, scales: Array, zeros: Array, bits: int) -> Array:
    """`packed` is `[blocks, bytes of a block, features]`, and `a` is float32 with whole blocks."""
    _, width, features = packed.shape
    codes = split_rows(packed.reshape(-1, features), bits).reshape(-1, width * 8 // bits, features)
    return dense(ctx, a, ((codes - zeros[:, None]) * scales[:, None]).reshape(-1, features))
