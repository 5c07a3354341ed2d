import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

from onnx2jax import InvalidInput
from onnx2jax.cli.pictures import read_picture
from onnx2jax.core import Spec
from tests.support import assert_close, graph

RGB = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
UNIT = RGB / np.float32(255)
LUMA = UNIT @ np.float32([0.299, 0.587, 0.114])


@pytest.fixture
def read(tmp_path):
    def read(shape, image=None, dtype=np.float32, pixels=None, metadata=None, name="p.png", **saving):
        (image or Image.fromarray(RGB)).save(tmp_path / name, **saving)
        return read_picture(tmp_path / name, Spec(np.dtype(dtype), shape), pixels, metadata or {})

    return read


@pytest.mark.parametrize(
    ("shape", "want"),
    [
        (("N", 3, "H", "W"), UNIT.transpose(2, 0, 1)[None]),
        (("batch", "num_channels", "height", "width"), UNIT.transpose(2, 0, 1)[None]),
        ((1, None, None, 3), UNIT[None]),
        ((5, 6, 3), UNIT),
        ((1, 1, 5, 6), LUMA[None, None]),
        (("N", 5, 6), LUMA[None]),
        ((1, 5, 6, 4), np.dstack([UNIT, np.ones((5, 6), np.float32)])[None]),
    ],
)
def test_the_layout_follows_the_input(read, shape, want):
    assert_close(read(shape), want, atol=0.003)


@pytest.mark.parametrize("shape", [None, (None,) * 4, (1, 3, 8, 3), ("N", 784), (8, 3, 5, 6), (1, 2, 5, 6)])
def test_a_layout_is_not_guessed(read, shape):
    with pytest.raises(InvalidInput, match="does not show where"):
        read(shape)


def test_scaling(read, capsys):
    shape = (5, 6, 3)
    read(shape)
    assert "--pixels 0..1 (the default" in capsys.readouterr().err
    assert_close(read(shape, dtype=np.uint8), RGB)
    assert_close(read(shape, pixels="-1..1"), 2 * UNIT - 1)
    assert_close(read(shape, pixels="imagenet")[..., 1], (UNIT[..., 1] - 0.456) / 0.224)
    recorded = {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"}
    assert_close(read(shape, metadata=recorded), RGB[..., ::-1].astype(np.float32))
    with pytest.raises(InvalidInput, match="cannot hold"):
        read(shape, dtype=np.uint8, pixels="0..1")


def test_a_fixed_size_resizes_and_says_so(read, capsys):
    want = np.asarray(Image.fromarray(RGB).resize((12, 10), Image.Resampling.BILINEAR))
    for shape in [(10, 12, 3), (10, "W", 3), ("H", 12, 3)]:
        assert_close(read(shape, dtype=np.uint8), want)
        assert "resized from 6x5 to 12x10" in capsys.readouterr().err


def test_a_photo_is_turned_upright(read):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert_close(read(("H", "W", 3), exif=exif), np.rot90(UNIT, -1))


@pytest.mark.parametrize("name", ["p.png", "p.tif"])
@pytest.mark.parametrize("mode", ["L", "RGBA"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_every_kind_of_picture_is_turned_alike(read, name, mode, orientation, turns):
    exif, image = Image.Exif(), Image.fromarray(RGB).convert(mode)
    exif[ExifTags.Base.Orientation] = orientation
    upright = read(("H", "W", 3), image, np.uint8, name=name, exif=exif)
    assert_close(upright, np.rot90(np.asarray(image.convert("RGB")), turns))


def test_palettes_and_transparency(read):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([255, 0, 0, 0, 0, 255])
    assert read(("H", "W", 3), image, transparency=1).tolist() == [[[1, 0, 0], [1, 1, 1]]]
    assert read(("H", "W", 4), image, transparency=1).tolist() == [[[1, 0, 0, 1], [0, 0, 1, 0]]]


@pytest.mark.parametrize("name", ["p.png", "p.tif", "p.pgm"])
def test_sixteen_bits_are_not_clipped(read, name):
    deep = np.uint16([[0, 300], [40_000, 65_535]])
    assert_close(read((3, 2, 2), Image.fromarray(deep), name=name), np.float32([deep / 65_535] * 3))
    assert_close(read((2, 2), Image.fromarray(deep), np.uint16, name=name), deep)
    assert read((2, 2), Image.fromarray(deep), np.uint8, name=name).tolist() == [[0, 1], [156, 255]]


def test_from_the_command(cli, tmp_path, monkeypatch):
    Image.fromarray(RGB).save("photo", "BMP")
    cli("run m.onnx photo --pixels 0..255 -o y.npy", graph("y = Neg(x)", x="float[1,H,W,3]"))
    assert_close(np.load("y.npy"), -RGB[None].astype(np.float32))
    (tmp_path / "cut").write_bytes((tmp_path / "photo").read_bytes()[:-20])
    assert "cannot read the picture 'cut'" in cli("run m.onnx cut", code=2).stderr
    cli("run m.onnx photo -o y.npy", graph("y = ImageDecoder(x)", x="uint8[N]"))
    assert_close(np.load("y.npy"), RGB)
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "onnx2jax[image]" in cli("run m.onnx photo", graph("y = Neg(x)", x="float[5,6]"), code=2).stderr
