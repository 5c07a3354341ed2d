"""How heavy work runs, and the only package that chooses by platform.

Each kernel is a portable function in jax.numpy, which defines its result and its derivative. The modules
under `cpu/` and `cuda/` add faster variants in jax.numpy, and those under `native/` variants in C++.
"""

import onnx2jax.kernels.cpu.attention
import onnx2jax.kernels.cpu.products
import onnx2jax.kernels.cpu.windows
import onnx2jax.kernels.cuda.attention
import onnx2jax.kernels.cuda.products
import onnx2jax.kernels.native.attention
import onnx2jax.kernels.native.normalisation
import onnx2jax.kernels.native.products
import onnx2jax.kernels.native.recurrent
import onnx2jax.kernels.native.windows  # noqa: F401 (they register the variants)
