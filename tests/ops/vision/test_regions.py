import numpy as np
import pytest

import onnx2jax
from tests.ops.drawn import seeded
from tests.ops.quantised.support import check_node, node
from tests.support import assert_close, graph, normal, reference


def boxes(draw, count):
    """Mostly on an image of 8 by 8, but some overhang it, dwarf it or are inside out."""
    corners = draw.between(-3, 7, [count, 2], "float32")
    spans = draw.between(-1, draw.one_of(6, 6, 60), [count, 2], "float32")
    return np.concatenate([corners, corners + spans], 1)


@seeded
def test_roi_align(draw):
    x, count, opset = draw.tensor([2, 2, *draw.sizes(2, 1, 8)]), draw.randint(0, 4), draw.one_of(10, 16)
    draw.agrees(
        "RoiAlign",
        x,
        boxes(draw, count),
        draw.between(0, 2, [count]),
        mode=draw.one_of("avg", "avg", "max"),
        output_height=draw.randint(1, 3),
        output_width=draw.randint(1, 3),
        sampling_ratio=draw.one_of(0, 0, 1, 2),
        spatial_scale=draw.sometimes(0.5),
        coordinate_transformation_mode=draw.sometimes("output_half_pixel") if opset == 16 else None,
        opset=opset,
        atol=5e-5,
    )


@seeded
def test_max_roi_pool(draw):
    x, count = draw.tensor([2, 2, *draw.sizes(2, 1, 8)]), draw.randint(1, 4)
    rois = np.concatenate([draw.between(0, 2, [count, 1]), boxes(draw, count).round()], 1, dtype="float32")
    draw.agrees("MaxRoiPool", x, rois, pooled_shape=draw.sizes(2, 1, 7), spatial_scale=draw.sometimes(0.5))


def test_a_region_of_no_image_gives_nan():
    model = graph("y = RoiAlign(x, r, i)", x="float[1,1,3,3]", i="int64[2]", r=np.float32([[0, 0, 2, 2]] * 2))
    y = onnx2jax.compile(model)(normal(1, 1, 3, 3), [0, 1])
    assert np.isnan(y).ravel().tolist() == [False, True]


def test_the_padding_after_the_last_region_names_no_missing_image():
    body = "rois = Compress<axis=0>(all, kept) y = MaxRoiPool<pooled_shape=[2,2]>(x, rois)"
    model = graph(body, all="float[2,5]", kept="bool[2]", x=normal(1, 2, 6, 6))
    feeds = {"all": np.float32([[0, 0, 0, 3, 3], [0, 1, 1, 4, 4]]), "kept": np.array([False, True])}
    y = onnx2jax.compile(model, bounds={"rois": 2}, check=True)(**feeds)
    assert_close([y.trim()], reference(model, feeds))


CROP = "com.microsoft.CropAndResize"
# Whole, mirrored, a point, partly outside and undefined; then on a grid, where samples meet edges and halves.
CROP_BOXES = np.concatenate(
    [
        [[0, 0, 1, 1], [1, 1, 0, 0], [0.3, 0.3, 0.3, 0.3], [-0.5, 0.2, 1.5, 2], [np.nan, 0, 1, np.inf]],
        np.random.default_rng(0).integers(-6, 27, (400, 4)) / 20,
    ]
).astype(np.float32)


@pytest.mark.optimised
@pytest.mark.parametrize(("mode", "size"), [("bilinear", (7, 2)), ("nearest", (11, 1))])
def test_crops_agree_at_the_edges_of_the_image_and_between_pixels(mode, size):
    inputs = [normal(2, 3, 11, 6), CROP_BOXES, np.int32(np.arange(len(CROP_BOXES)) % 2), np.int32(size)]
    check_node(CROP, inputs, fed=range(3), mode=mode, extrapolation_value=9.0)


@pytest.mark.parametrize(("shape", "count"), [((1, 2, 1, 1), 5), ((1, 2, 4, 4), 0)])
def test_crops_of_one_pixel_and_of_no_box(shape, count):
    check_node(
        CROP, [normal(*shape), CROP_BOXES[:count], np.zeros(count, np.int32), np.int32([2, 3])], fed=range(4)
    )


@pytest.mark.parametrize(
    ("size", "mode", "reason"), [([2, 0], "nearest", "positive height"), ([2, 2], "cubic", "no mode 'cubic'")]
)
def test_a_crop_that_cannot_be_made_is_refused(size, mode, reason):
    model, feeds = node(CROP, [normal(1, 1, 2, 2), CROP_BOXES[:1], np.int32([0]), np.int32(size)], mode=mode)
    with pytest.raises(onnx2jax.Error, match=reason):
        onnx2jax.compile(model)(**feeds)
