import numpy as np
import pytest

import onnx2jax
from tests.ops.drawn import seeded
from tests.support import check, graph, ints, normal


@seeded
def test_dft(draw):
    inverse, onesided = draw.flag(), draw.flag()
    parts = 1 + inverse if onesided else draw.randint(1, 2)
    x = draw.tensor([*draw.sizes(draw.randint(2, 3), 2, 9), parts], ("float32", "float32", "float64"))
    axis = draw.sometimes(draw.randrange(x.ndim - 1) - x.ndim * draw.flag(), 0.7)
    length = draw.sometimes(np.int64(draw.randint(2, 12)))
    if inverse and onesided and length:  # ONNX Runtime needs exactly the bins of that length
        length, axis = np.int64(2 * x.shape[1] - draw.randint(1, 2)), 1
    common = {"inverse": inverse, "onesided": onesided, "atol": 1e-4}
    if draw.flag():
        draw.agrees("DFT", x, length, axis=axis, opset=17, **common)
    else:
        draw.agrees("DFT", x, length, None if axis is None else np.int64(axis), **common)


@seeded
def test_stft(draw):
    length, onesided = draw.randint(2, 12), draw.flag()
    x = draw.tensor([draw.randint(1, 2), length + draw.randint(0, 20), 1 if onesided else draw.randint(1, 2)])
    window = draw.sometimes(draw.tensor([length]))
    stated = np.int64(length) if window is None or draw.flag() else None
    draw.agrees("STFT", x, np.int64(draw.randint(1, 14)), window, stated, onesided=onesided, atol=2e-4)


@seeded
def test_windows(draw):
    kind, size = draw.one_of("HannWindow", "HammingWindow", "BlackmanWindow"), np.int32(draw.randint(1, 20))
    draw.agrees(kind, size, periodic=draw.flag(), output_datatype=draw.one_of(None, 11))


@seeded
def test_mel_weight_matrix(draw):
    rate = draw.one_of(8000, 16000, 22050)
    sizes = ints(draw.randint(1, 40), draw.one_of(16, 33, 256, 400), rate)
    edges = np.float32([draw.one_of(0, 20, 125.5), draw.one_of(3800, rate / 2.1)])
    draw.agrees("MelWeightMatrix", *sizes, *edges)


def test_stft_takes_the_rank_two_signal_that_pytorch_exports():
    check("y = STFT(x, step, w)", {"x": normal(2, 40)}, step=np.int64(5), w=normal(16), atol=1e-4)


def test_a_signal_shorter_than_a_frame_is_refused():
    model = onnx2jax.compile(graph("y = STFT(x, step, w)", x="float[1,T,1]", step=np.int64(2), w=normal(8)))
    with pytest.raises(onnx2jax.InvalidInput, match="shorter than one frame"):
        model(normal(1, 7, 1))
