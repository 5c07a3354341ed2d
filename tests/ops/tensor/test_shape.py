import pytest

import onnx2jax
from tests.ops.drawn import FLOATS, TYPES, seeded
from tests.support import check, graph, ints, normal


@seeded
def test_reshape_with_zeros_and_minus_one(draw):
    x, allowzero = draw.tensor(draw.shape(empty=0.3), TYPES), draw.flag()
    shape = [*draw.sample(x.shape, x.ndim), *[1] * draw.flag()] if allowzero or x.size else list(x.shape)
    if not allowzero:
        shape = [0 if x.shape[i : i + 1] == (size,) and draw.flag() else size for i, size in enumerate(shape)]
    if shape and x.size and draw.flag():
        shape[draw.randrange(len(shape))] = -1
    draw.agrees("Reshape", x, ints(*shape), allowzero=allowzero)


@seeded
def test_squeeze_and_unsqueeze_in_both_forms(draw):
    x, kind = draw.tensor(draw.shape(most=2), TYPES), draw.one_of("Squeeze", "Unsqueeze")
    if kind == "Squeeze":
        axes = [a - x.ndim * draw.flag() for a in range(x.ndim) if x.shape[a] == 1 and draw.flag()] or None
    else:
        rank = x.ndim + (added := draw.randint(1, 3))
        axes = [axis - rank * draw.flag() for axis in draw.sample(range(rank), added)]
    if draw.flag():
        draw.agrees(kind, x, axes=axes, opset=11)
    else:
        draw.agrees(kind, x, *([ints(*axes)] if axes else []))


@seeded
def test_flatten_transpose_and_shape(draw):
    x, kind = draw.tensor(draw.shape(1), TYPES), draw.one_of("Flatten", "Transpose", "Shape", "Size")
    attributes = {
        "Flatten": {"axis": draw.randint(-x.ndim, x.ndim)},
        "Transpose": {"perm": draw.sometimes(draw.sample(range(x.ndim), x.ndim))},
        "Shape": {"start": draw.sometimes(draw.randint(-6, 6)), "end": draw.sometimes(draw.randint(-6, 6))},
    }
    draw.agrees(kind, x, **attributes.get(kind, {}))


@seeded
def test_expand_and_tile(draw):
    shape = draw.shape()
    x = draw.tensor(draw.broadcast_from(shape), TYPES)
    if draw.flag():
        draw.agrees("Expand", x, ints(*draw.broadcast_from(shape)))
    else:
        draw.agrees("Tile", x, ints(*draw.sizes(x.ndim, 0, 3)))


@seeded
def test_concat_with_empty_parts(draw):
    shape, dtype = draw.shape(1), draw.choice(TYPES)
    axis = draw.axis(len(shape))
    parts = []
    for shape[axis] in draw.sizes(draw.randint(1, 4), 0):
        parts.append(draw.tensor(shape, dtype))
    draw.agrees("Concat", *parts, axis=axis)


@seeded
def test_split_in_every_form(draw):
    shape, parts = draw.shape(1), draw.sizes(draw.randint(1, 4), 0)
    axis, form = draw.axis(len(shape)), draw.one_of("attribute", "input", "equal", "uneven")
    even = len(parts) * draw.randint(3, 5)
    shape[axis] = {"equal": even, "uneven": even - draw.randrange(min(len(parts), 3))}.get(form, sum(parts))
    x, common = draw.tensor(shape, TYPES), {"axis": axis, "outputs": len(parts)}
    if form == "input":
        draw.agrees("Split", x, ints(*parts), **common)
    elif form == "uneven":
        draw.agrees("Split", x, num_outputs=len(parts), **common)
    else:
        draw.agrees("Split", x, split=parts if form == "attribute" else None, opset=11, **common)


@seeded
def test_depth_and_space(draw):
    block, (batch, channels, height, width) = draw.randint(1, 3), draw.sizes(4)
    if draw.flag():
        x = draw.tensor([batch, channels * block**2, height, width], FLOATS)
        draw.agrees("DepthToSpace", x, blocksize=block, mode=draw.one_of("DCR", "CRD", None))
    else:
        x = draw.tensor([batch, channels, height * block, width * block], FLOATS)
        draw.agrees("SpaceToDepth", x, blocksize=block)


def test_a_zero_in_reshape_copies_unless_allowzero_is_set():
    feeds = {"x": normal(4, 3, 2), "e": normal(0, 5)}
    check("y = Reshape(x, s) z = Reshape<allowzero=1>(e, t)", feeds, "y, z", s=ints(-1, 0), t=ints(2, 0))


@pytest.mark.parametrize(
    ("node", "values", "message"),
    [
        ("y = Reshape(x, s)", ints(4, -2), "negative size"),
        ("y = Tile(x, s)", ints(2), "one item for each axis"),
        ("y, z = Split(x, s)", ints(1, 2), "do not add up"),
        ("y = Unsqueeze(x, s)", ints(1, -3), "repeat"),
        ("y = Squeeze(x, s)", ints(2), "out of range"),
    ],
)
def test_a_shape_that_does_not_fit_is_named(node, values, message):
    with pytest.raises(onnx2jax.Error, match=message):
        onnx2jax.compile(graph(node, x="float[2,4]", s=values))(normal(2, 4))
