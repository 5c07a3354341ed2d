"""Products in operators that take half-precision tensors, and do their other work in float32."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context
from onnx2jax.kernels.variants import Kernel


@Kernel
def as_factor(ctx: Context, x: Array, dtype: DTypeLike) -> Array:
    """A factor for an operator whose tensors have `dtype`, in the type that is quickest to multiply in.

    Give it to `dense` on the right of a float32 tensor, and the result is float32 either way.
    """
    return x.astype(jnp.promote_types(dtype, np.float32))
