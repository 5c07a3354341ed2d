import numpy as np

import onnx2jax
from tests.ops.drawn import seeded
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
