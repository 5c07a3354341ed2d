import io
import sys

import numpy as np
import pytest
from PIL import Image

import onnx2jax
from tests.support import assert_close, graph

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10


def decoded(content, pixel_format="RGB"):
    model = onnx2jax.compile(graph(f'y = ImageDecoder<pixel_format="{pixel_format}">(x)', x="uint8[N]"))
    return model(np.frombuffer(content, np.uint8))


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "PPM"])
def test_lossless_formats(kind):
    assert_close(decoded(encoded(PIXELS, kind)), PIXELS)


def test_the_channels_follow_pixel_format_and_not_the_file():
    grey = PIXELS[..., :1]
    assert_close(decoded(encoded(PIXELS), "BGR"), PIXELS[..., ::-1])
    assert_close(decoded(encoded(np.dstack([PIXELS, grey]))), PIXELS)
    assert_close(decoded(encoded(grey[..., 0])), grey.repeat(3, 2))
    assert_close(decoded(encoded(grey[..., 0].astype(np.uint16) * 257), "Grayscale"), grey)


@pytest.mark.parametrize("content", [b"no image", encoded(PIXELS)[:45]])
def test_what_cannot_be_decoded_is_an_empty_image(content):
    assert decoded(content).shape == (0, 0, 3)


def test_without_pillow_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(onnx2jax.Unsupported, match=r"onnx2jax\[image\]"):
        decoded(b"")
