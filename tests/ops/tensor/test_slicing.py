import numpy as np

from tests.ops.drawn import FLOATS, TYPES, seeded
from tests.support import ints


@seeded
def test_slice_clamps_any_bounds(draw):
    x = draw.tensor(draw.shape(1, most=6), TYPES)
    axes, dtype = draw.axes(x.ndim), draw.one_of(np.int32, np.int64)
    extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max, -(2**31) + 1]
    starts, ends = ([draw.choice([*range(-7, 8), *extremes]) for _ in axes] for _ in range(2))
    if draw.random() < 0.2:
        draw.agrees("Slice", x, starts=starts, ends=ends, axes=[a % x.ndim for a in axes], opset=9)
        return
    steps = [draw.one_of(1, 1, 2, 3, -1, -1, -2, 9) for _ in axes]
    optional = (draw.sometimes(np.array(items, dtype), 0.8) for items in (axes, steps))
    draw.agrees("Slice", x, np.array(starts, dtype), np.array(ends, dtype), *optional)


@seeded
def test_pad_in_every_mode(draw):
    mode = draw.one_of("constant", "constant", "edge", "reflect", "wrap")
    x = draw.tensor(draw.sizes(draw.randint(1, 3), 4, 6), (*FLOATS, "int32", "int64", "uint8"))
    axes = draw.sometimes(draw.axes(x.ndim))
    pads = draw.sizes(2 * len(axes or x.shape), -1, 2 if mode == "reflect" else 5)
    if axes is None and mode != "wrap" and x.dtype.kind == "f" and draw.flag():
        draw.agrees("Pad", x, pads=pads, mode=mode, value=draw.sometimes(1.5), opset=10)
    else:
        fill = draw.sometimes(draw.tensor([], x.dtype))
        draw.agrees("Pad", x, ints(*pads), fill, axes and ints(*axes), mode=mode)


@seeded
def test_center_crop_pad(draw):
    x = draw.tensor(draw.shape(1, empty=0, most=6))
    axes = draw.sometimes(draw.axes(x.ndim))
    draw.agrees("CenterCropPad", x, ints(*draw.sizes(len(axes or x.shape), 1, 7)), axes=axes)
