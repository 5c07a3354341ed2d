import numpy as np
import pytest

from onnx2jax.ops.math.chirp import dft_matrix
from tests.support import graph, reference


@pytest.mark.parametrize("length", [3, 12, 20, 31])
def test_the_matrix_is_a_fourier_transform_that_rounds_like_onnx_runtime(length):
    impulses = np.eye(length, dtype=np.float32)
    (theirs,) = reference(graph("y = DFT(x)", x=f"float[{length},{length},1]"), {"x": impulses[..., None]})
    exact = np.fft.fft(impulses.astype(float))

    np.testing.assert_allclose(dft_matrix(length), theirs, atol=5e-7, rtol=0)
    np.testing.assert_allclose(dft_matrix(length), np.stack([exact.real, exact.imag], -1), atol=2e-5, rtol=0)
