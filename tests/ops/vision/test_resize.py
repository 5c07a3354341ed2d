import numpy as np
import pytest

import onnx2jax
from tests.ops.drawn import seeded
from tests.support import attributes, check, graph, ints, normal, reference

_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_SCALES = (0.5, 0.6, 0.75, 1, 1.1, 1.5, 2, 2.3, 3)


def resize_agrees(draw, types, **attributes):
    x = draw.tensor([*draw.sizes(2, 1, 2), *draw.sizes(2, 2, 7)], types)
    axes, coordinates = draw.sometimes(draw.one_of([2, 3], [3, 2], [3])), draw.choice(_COORDINATES)
    kept, count = (0, len(axes)) if axes else (2, 2)
    roi = scales = sizes = None
    if coordinates == "tf_crop_and_resize":
        starts, ends = draw.choices((-0.2, 0, 0.3), k=count), draw.choices((0.6, 1, 1.3), k=count)
        x = np.pad(x, [(0, 0)] * 2 + [(0, 9)] * 2, "wrap")  # ONNX Runtime ignores the region at an equal size
        roi = np.float32([0] * kept + starts + [1] * kept + ends)
        attributes["extrapolation_value"] = draw.sometimes(7.0)
    if draw.flag():
        scales = np.float32([1] * kept + draw.choices([s for s in _SCALES if s != 1 or roi is None], k=count))
    else:
        sizes = ints(*x.shape[:kept], *draw.sizes(count, 1, 9))
        attributes["keep_aspect_ratio_policy"] = axes and draw.one_of("stretch", "not_larger", "not_smaller")
    draw.agrees(
        "Resize", x, roi, scales, sizes, axes=axes, coordinate_transformation_mode=coordinates, **attributes
    )


@seeded
def test_nearest_resize(draw):
    rounding = draw.one_of(None, "round_prefer_ceil", "floor", "ceil")
    resize_agrees(draw, ("float32", "float16", "uint8", "int32"), nearest_mode=rounding)


@seeded
def test_linear_resize(draw):
    resize_agrees(draw, ("float32", "float32", "float16"), mode="linear", antialias=draw.flag())


@seeded
def test_cubic_resize(draw):
    attributes = {"cubic_coeff_a": draw.sometimes(-0.5), "exclude_outside": draw.flag()}
    resize_agrees(draw, "float32", mode="cubic", antialias=draw.flag(), **attributes)


@seeded
def test_upsample_and_the_first_resize(draw):
    x, opset = draw.tensor([*draw.sizes(2, 1, 2), *draw.sizes(2, 2, 6)]), draw.one_of(7, 9, 10)
    scales = np.float32([1, 1, *draw.choices([s for s in _SCALES if s >= 1 or opset == 10], k=2)])
    mode = draw.one_of("nearest", "linear")
    if opset == 7:
        draw.agrees("Upsample", x, scales=scales.tolist(), mode=mode, opset=7)
    else:
        draw.agrees("Upsample" if opset == 9 else "Resize", x, scales, mode=mode, opset=opset)


@pytest.mark.parametrize(
    ("coordinates", "rounding", "length", "size"),
    [
        ("half_pixel", "round_prefer_floor", 14, 19),
        ("asymmetric", "round_prefer_ceil", 7, 4),
        ("half_pixel_symmetric", "floor", 3, 11),
    ],
)
def test_rounding_error_does_not_move_the_nearest_pixel(coordinates, rounding, length, size):
    modes = attributes(coordinate_transformation_mode=coordinates, nearest_mode=rounding)
    check(f'y = Resize{modes}(x, "", "", s)', {"x": normal(length)}, s=ints(size))


def test_a_scale_too_small_to_change_the_size_copies():
    check('y = Resize<mode="linear">(x, "", s)', {"x": normal(1, 1, 3, 4)}, s=np.float32([1, 1, 1.1, 1.2]))


@pytest.mark.parametrize("antialias", [0, 1])
def test_blended_integers_are_within_one_and_flat_areas_stay_flat(antialias):
    x = np.random.default_rng(0).integers(0, 256, (1, 2, 7, 9), np.uint8)
    x[:, 1] = 255
    body = f'y = Resize<mode="linear", antialias={antialias}>(x, "", "", s)'
    model = graph(body, x="uint8[1,2,7,9]", s=ints(1, 2, 11, 5))
    y = np.asarray(onnx2jax.compile(model)(x), int)
    assert np.abs(y - reference(model, {"x": x})[0]).max() <= 1
    assert (y[:, 1] == 255).all()
