import numpy as np

import onnx2jax
from tests.ops.drawn import seeded
from tests.support import assert_close, graph, ints


@seeded
def test_grid_sample(draw):
    rank, opset = draw.one_of((2, 16), (2, 20), (2, 22), (3, 20))
    mode = draw.choice(["nearest", "linear", "cubic"][: 5 - rank])
    x = draw.tensor([*draw.sizes(2, 1, 2), *draw.sizes(rank, 1, 5)])
    reach = draw.one_of(1, 1.5, 6)
    draw.agrees(
        "GridSample",
        x,
        draw.between(-reach, reach, [len(x), *draw.sizes(rank), rank], "float32"),
        mode=f"bi{mode}" if opset == 16 and mode != "nearest" else mode,
        padding_mode=draw.one_of("zeros", "border", "reflection"),
        align_corners=draw.flag(),
        opset=opset,
        atol=5e-5,
    )


@seeded
def test_affine_grid(draw):
    rank, batch = draw.randint(2, 3), draw.randint(1, 2)
    theta, size = draw.tensor([batch, rank, rank + 1]), ints(batch, 3, *draw.sizes(rank, 1, 4))
    draw.agrees("AffineGrid", theta, size, align_corners=draw.flag())


def sliding(draw, rank):
    """A kernel, an image size, the count of windows and the attributes that place them."""
    # At other ranks, ONNX Runtime's Col2Im reads the wrong columns for a dilated block.
    kernel, strides, dilations = (np.array(draw.sizes(rank, 1, n)) for n in (3, 2, 2 if rank == 2 else 1))
    pads, slack = np.array(draw.sizes(2 * rank, 0, 2)), np.array(draw.sizes(rank, 0))
    counts = (slack + pads[:rank] + pads[rank:]) // strides + 1
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    return kernel, (kernel - 1) * dilations + 1 + slack, counts, attributes


@seeded
def test_col2im(draw):
    kernel, image, counts, attributes = sliding(draw, draw.randint(1, 3))
    x = draw.tensor([draw.randint(1, 2), draw.randint(1, 2) * kernel.prod(), counts.prod()])
    draw.agrees("Col2Im", x, image, kernel, **attributes)


@seeded
def test_deform_conv(draw):
    kernel, image, counts, attributes = sliding(draw, 2)
    batch, group, offset_group = draw.sizes(3, 1, 2)
    x, weight = draw.tensor([batch, 4, *image]), draw.tensor([2, 4 // group, *kernel])
    offset, mask = (draw.tensor([batch, offset_group * kernel.prod() * n, *counts]) for n in (2, 1))
    optional = draw.sometimes(draw.tensor([2])), draw.sometimes(mask)
    attributes |= {"group": group, "offset_group": offset_group, "atol": 1e-4}
    draw.agrees("DeformConv", x, weight, offset, *optional, **attributes)


def test_col2im_drops_the_padding_of_each_channel():
    model = graph("y = Col2Im<pads=[1, 1]>(x, size, block)", x="float[1,6,3]", size=ints(3), block=ints(3))
    x = np.ones((1, 6, 3), np.float32) * np.float32([1, 1, 1, 10, 10, 10])[:, None]
    assert_close(onnx2jax.compile(model)(x), np.float32([[[2, 3, 2], [20, 30, 20]]]))


def test_a_grid_far_outside_reads_zeros_and_not_nan():
    x, grid = np.full((1, 1, 2, 2), np.inf, np.float32), np.float32([[[[3e20, 0], [0, -40]]]])
    model = onnx2jax.compile(graph("y = GridSample(x, grid)", x="float[1,1,2,2]", grid="float[1,1,2,2]"))
    assert not np.any(model(x, grid))
