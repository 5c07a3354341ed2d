import numpy as np

import onnx2jax
from tests.ops.drawn import FLOATS, seeded
from tests.support import assert_close, check, graph, ints, normal, reference


def pool(draw, types=("float32", "float32", "float16")):
    """An input, and the attributes that all pools share."""
    rank = draw.one_of(1, 1, 2, 2, 3)
    kernel = draw.sizes(rank, 1, {1: 5, 2: draw.one_of(3, 7), 3: 2}[rank])
    auto_pad = draw.one_of(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    dilations, strides = draw.sometimes(draw.sizes(rank, 1, 2), 0.4), draw.sizes(rank)
    if "SAME" in str(auto_pad):  # ONNX Runtime leaves dilations out of this padding, and lets it go negative
        dilations, strides = None, list(map(min, strides, kernel))
    sizes = [(k - 1) * d + draw.randint(1, 5) for k, d in zip(kernel, dilations or [1] * rank, strict=True)]
    return draw.tensor([*draw.sizes(2, 1, 2), *sizes], types), {
        "kernel_shape": kernel,
        "strides": draw.sometimes(strides, 0.8),
        "dilations": dilations,
        "auto_pad": auto_pad,
        "pads": None if auto_pad else [draw.randrange(size) for size in kernel * 2],
        "ceil_mode": draw.flag(),
        "opset": draw.one_of(19, 22),
    }


@seeded
def test_max_pool_and_its_indices(draw):
    x, attributes = pool(draw, (*FLOATS, "int8", "uint8"))
    draw.agrees("MaxPool", x.round(), outputs=draw.randint(1, 2), storage_order=draw.flag(), **attributes)


@seeded
def test_average_pool(draw):
    x, attributes = pool(draw)
    draw.agrees("AveragePool", x, count_include_pad=draw.flag(), **attributes)


@seeded
def test_lp_pool(draw):
    x, attributes = pool(draw)
    draw.agrees("LpPool", x, p=draw.randint(1, 3), **attributes)


@seeded
def test_global_pools(draw):
    kind = draw.one_of("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    p = draw.randint(1, 3) if kind == "GlobalLpPool" else None
    draw.agrees(kind, draw.tensor(draw.shape(3, 5, empty=0), ("float32", "float16")), p=p)


@seeded
def test_max_unpool(draw):
    rank = draw.randint(1, 2)
    x, kernel = draw.tensor(draw.sizes(rank + 2)), draw.sizes(rank, 2)
    shape = [*x.shape[:2], *(np.multiply(x.shape[2:], kernel).tolist())]
    indices = ints(*draw.sample(range(np.prod(shape)), x.size)).reshape(x.shape)
    larger = draw.sometimes(ints(*shape[:2], *(size + draw.flag() for size in shape[2:])))
    draw.agrees("MaxUnpool", x, indices, larger, kernel_shape=kernel, strides=kernel)


def test_a_partial_window_that_starts_in_the_padding_is_dropped():
    window = "kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1"
    body = f"y = MaxPool<{window}>(x) z = AveragePool<{window}, count_include_pad=1>(x)"
    check(body, {"x": -np.abs(normal(1, 2, 5))}, "y, z", opset=22)


def test_an_input_a_little_smaller_than_the_window_gives_one_item():
    window = "kernel_shape=[4, 2], strides=[3, 1], pads=[1, 0, 0, 0]"
    body = f"y = MaxPool<{window}>(x) z = AveragePool<{window}>(x) l = LpPool<{window}>(x)"
    check(body, {"x": normal(1, 2, 2, 3)}, "y, z, l")


def test_same_padding_covers_a_dilated_window():
    x, window = normal(1, 1, 6), "kernel_shape=[3], dilations=[2]"
    same = onnx2jax.compile(graph(f'y = MaxPool<{window}, auto_pad="SAME_UPPER">(x)', x="float[1,1,6]"))
    explicit = graph(f"y = MaxPool<{window}, pads=[2, 2]>(x)", x="float[1,1,6]")
    assert_close([same(x)], reference(explicit, {"x": x}))


def test_pools_follow_a_convolution_in_its_layout():
    body = """c = Conv(x, w) y, i = MaxPool<kernel_shape=[2, 3], strides=[2, 1]>(c)
        z = AveragePool<kernel_shape=[3, 2], pads=[1, 0, 0, 1]>(c) g = GlobalLpPool(c)"""
    check(body, {"x": normal(2, 3, 7, 6)}, "y, i, z, g", w=normal(4, 3, 2, 2))
