"""Pictures as a model's input. A file seldom records how its pictures were prepared, so a note says how."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnx2jax.cli.terminal import note
from onnx2jax.core import Spec
from onnx2jax.core.dtypes import is_float
from onnx2jax.errors import InvalidInput

if TYPE_CHECKING:
    from PIL.Image import Image

# For each choice of --pixels: what to subtract from a value between 0 and 1, and what to divide it by.
_SCALES: dict[str, tuple[float | list[float], float | list[float]]] = {
    "0..1": (0, 1),
    "0..255": (0, 1 / 255),
    "-1..1": (0.5, 0.5),
    "imagenet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}
# The values of `Image.NominalPixelRange` in a model's metadata.
_RECORDED_SCALES = {"normalized_0_1": "0..1", "nominalrange_0_255": "0..255", "normalized_1_1": "-1..1"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_CURE = "Prepare the array yourself, and give it as a .npy file"


class _Layout(NamedTuple):
    """Where an input has its channels, if it has an axis for them. A size is None where it is free."""

    channel_axis: int | None
    channels: int
    height: int | None
    width: int | None


def read_picture(path: Path, spec: Spec, pixels: str | None, metadata: Mapping[str, str]) -> np.ndarray:
    name, shape, dtype = repr(str(path)), spec.shape or (), spec.dtype or np.dtype("float32")
    if dtype == np.uint8 and len(shape) == 1 and not isinstance(shape[0], int):
        note(f"note: the model takes a list of bytes, so it gets those of {name}, not decoded")
        return np.fromfile(path, np.uint8)
    layout = _layout(shape)
    if layout is None or spec.containers:
        raise InvalidInput(
            f"{name} is a picture, but {spec} does not show where one picture's channels, height and "
            f"width go. {_CURE}"
        )
    steps: list[str] = []
    image = _resized(_decoded(path, _MODES[layout.channels], steps), layout, steps)
    white = 2**16 - 1 if image.mode == "F" else 255
    values = np.atleast_3d(np.asarray(image, np.float64))
    if values.shape[-1] < layout.channels:  # 16-bit grey
        values = np.dstack([values, values, values, np.full_like(values, white)])[..., : layout.channels]
    recorded = {key.lower(): value.lower() for key, value in metadata.items()}
    scale = pixels or _RECORDED_SCALES.get(recorded.get("image.nominalpixelrange", ""))
    if is_float(dtype):
        values, scaling = _scaled(values / white, scale or "0..1"), f"with --pixels {scale or '0..1'}"
        scaling += "" if scale else " (the default, which may not be how the model was trained)"
    elif dtype.kind in "iu" and dtype != np.int8 and pixels in (None, "0..255"):
        top = white if np.iinfo(dtype.name).max >= white and pixels is None else 255
        values, scaling = np.rint(values * (top / white)), f"from 0 to {top}"
    else:
        raise InvalidInput(f"{spec} cannot hold the pixels of {name} as {pixels or '0..255'}. {_CURE}")
    colours = "grey" if layout.channels == 1 else _MODES[layout.channels]
    if layout.channels > 1 and recorded.get("image.bitmappixelformat", "").startswith("bgr"):
        values, colours = values[..., [2, 1, 0, 3][: layout.channels]], colours.replace("RGB", "BGR")
    note(f"note: {name} is {', '.join([*steps, f'read as {colours}'])} {scaling}")
    values = values[..., 0] if layout.channel_axis is None else np.moveaxis(values, -1, layout.channel_axis)
    return values.astype(dtype).reshape((1,) * (len(shape) - values.ndim) + values.shape)


def _layout(shape: tuple[int | str | None, ...]) -> _Layout | None:
    """The channels are the one axis of size 1, 3 or 4, or named for them, before or after the other two."""
    sizes = [size if isinstance(size, int) else None for size in shape]
    ends = (-3, -1) if len(shape) > 2 else ()
    axes = [i for i in ends if sizes[i] in _MODES or re.search("chan|^c$", str(shape[i]), re.IGNORECASE)]
    if axes == [-3, -1] and sizes[-3] == 1 and sizes[-1] == 1:
        axes = [-3]  # both readings give the same array
    if len(axes) == 1:
        height, width = sizes[-2:] if axes == [-3] else sizes[-3:-1]
        layout, batch = _Layout(axes[0], sizes[axes[0]] or 3, height, width), sizes[:-3]
    elif not axes and len(shape) in (2, 3) and all((size or 0) > 1 for size in sizes[-2:]):
        layout, batch = _Layout(None, 1, sizes[-2], sizes[-1]), sizes[:-2]
    else:
        return None
    return layout if all(size in (1, None) for size in batch) and 0 not in sizes else None


def _decoded(path: Path, mode: str, steps: list[str]) -> "Image":
    """Upright, and in Pillow's `mode`; but 16-bit grey, which that would clip, comes as floats."""
    try:
        from PIL import ExifTags, Image, ImageOps
    except ImportError:
        raise InvalidInput("reading a picture needs Pillow: pip install 'onnx2jax[image]'") from None
    try:
        # Given a path, Pillow maps a grey TIFF into memory, and scrambles one that lies on its side.
        with path.open("rb") as stream, Image.open(stream) as file:
            if getattr(file, "is_animated", False):
                steps.append("cut to its first frame")
            if file.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                steps.append("turned upright")
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16") or (image.mode == "I" and file.format != "TIFF"):
            return Image.fromarray(np.asarray(image, np.float32))
        if image.mode in ("I", "F"):
            raise InvalidInput(f"{str(path)!r} has signed or 32-bit pixels, whose range is unknown. {_CURE}")
        if image.has_transparency_data and mode != "RGBA":
            image = image.convert("RGBA")
            if np.asarray(image.getchannel("A")).min() < 255:
                steps.append("laid on white")
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return image.convert(mode)
    except Image.UnidentifiedImageError:
        raise InvalidInput(
            f"the picture {str(path)!r} is damaged, or in a format that Pillow lacks. Save it as PNG or JPEG"
        ) from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidInput(f"cannot read the picture {str(path)!r}: {error}") from None


def _resized(image: "Image", layout: _Layout, steps: list[str]) -> "Image":
    """If the model fixes only one side, the other keeps the proportions."""
    from PIL.Image import Resampling

    height = layout.height or max(round(image.height * (layout.width or image.width) / image.width), 1)
    width = layout.width or max(round(image.width * height / image.height), 1)
    if (width, height) != image.size:
        steps.append(f"resized from {image.width}x{image.height} to {width}x{height}")
    return image.resize((width, height), Resampling.BILINEAR)


def _scaled(values: np.ndarray, scale: str) -> np.ndarray:
    shift, spread = _SCALES[scale]
    if isinstance(shift, list) and values.shape[-1] != len(shift):
        raise InvalidInput(
            f"--pixels {scale} is for {len(shift)} channels; the model takes {values.shape[-1]}"
        )
    return (values - shift) / spread
