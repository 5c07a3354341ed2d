"""ImageDecoder, through Pillow."""

import io

import numpy as np

from onnx2jax.core import Array, op
from onnx2jax.core.labels import ON_THE_HOST
from onnx2jax.core.values import describe
from onnx2jax.errors import InvalidInput, Unsupported
from onnx2jax.ops.ml.tables import choice

# Only the formats that the standard names: for some others Pillow starts an external program.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}


@op("ImageDecoder", host=True, axes=ON_THE_HOST)
def image_decoder(encoded: Array, *, pixel_format: str = "RGB") -> Array:
    """[height, width, channels]; for what cannot be decoded, the standard asks for an empty image."""
    try:
        from PIL import Image
    except ImportError:
        raise Unsupported("decoding images needs Pillow: pip install 'onnx2jax[image]'") from None
    if encoded.dtype != np.uint8:
        raise InvalidInput(f"it takes a file's bytes as uint8, not {describe(encoded)}")
    mode = choice("pixel_format", pixel_format, _MODES)
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = np.atleast_3d(np.array(image.convert(mode)))
    except (OSError, SyntaxError, ValueError):
        return np.zeros((0, 0, len(mode)), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
