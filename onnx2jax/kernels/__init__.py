"""How heavy work runs, and the only package that chooses by platform.

Each kernel is a portable function in jax.numpy, which defines its result and its derivative. The modules
under `cpu/` add faster variants.
"""

import onnx2jax.kernels.cpu.products
import onnx2jax.kernels.cpu.windows  # noqa: F401 (they register the variants)
