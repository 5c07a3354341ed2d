"""ONNX Runtime lacks these operators, so the standard's reference is the oracle."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnx2jax
from onnx2jax.ops.quantised.gguf import _FORMATS
from tests.ops.quantised.support import codes, node, u8
from tests.support import assert_close


def check_against_the_standard(kind, inputs, **attributes):
    model, feeds = node(kind, inputs, opset=29, **attributes)
    (want,) = ReferenceEvaluator(model).run(None, feeds)
    assert_close(onnx2jax.compile(model)(**feeds), want, rtol=1e-5, atol=1e-30)
    return want


@pytest.mark.parametrize(
    ("spelling", "output_type"),
    [
        ({"bits": 3}, 12),
        ({"bits": 4}, 2),
        ({"radix": 3, "group_size": 5}, 2),
        ({"radix": 200, "group_size": 5}, 12),
    ],
)
def test_unpack_undoes_pack(spelling, output_type):
    x = codes(u8, 11, 2) % spelling.get("radix", 8)
    packed = check_against_the_standard("Pack", [x], axis=0, output_type=output_type, **spelling)
    assert_close(check_against_the_standard("Unpack", [packed, np.int64(11)], axis=0, **spelling), x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes make infinite scales
@pytest.mark.parametrize("name", _FORMATS)
def test_every_block_format(name):
    items, size, _ = _FORMATS[name]
    check_against_the_standard("DequantizePacked", [codes(u8, 8 * size)], format=name, shape=[4, 2 * items])


def test_a_format_with_a_codebook_is_refused():
    model, feeds = node("DequantizePacked", [codes(u8, 66)], opset=29, format="gguf:iq2_xxs", shape=[256])
    with pytest.raises(onnx2jax.Unsupported, match="iq2_xxs"):
        onnx2jax.compile(model).run(feeds)
