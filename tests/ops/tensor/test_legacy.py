from tests.ops.drawn import seeded
from tests.support import ints


@seeded
def test_experimental_operators(draw):
    x, pair = draw.tensor([2, 3, 5, 6]), {"alpha": draw.uniform(-2, 2), "beta": draw.uniform(-2, 2)}
    kind, inputs, attributes = draw.one_of(
        ("Affine", [], pair),
        ("ScaledTanh", [], pair),
        ("ParametricSoftplus", [], pair),
        ("Scale", [], {"scale": 0.3}),
        ("ImageScaler", [], {"scale": draw.sometimes(0.3), "bias": [1.0, -2.0, 0.5]}),
        ("Crop", [], {"border": draw.sizes(4, 0, 2), "scale": draw.sometimes(draw.sizes(2))}),
        ("DynamicSlice", [ints(1, -4), ints(9, -1), ints(1, 3)], {}),
    )
    draw.agrees(kind, x, *inputs, opset=9, **attributes)
