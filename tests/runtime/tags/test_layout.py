import re

import jax
import numpy as np
import pytest

from tests.support import check, ints, normal

# Every axis has the same size, so that a mixed-up axis gives wrong values and not an error.
X = normal(3, 3, 3, 3)
TENSORS = {
    "k": normal(3, 3, 3, 3, seed=1) / 4,
    "row": normal(3),
    "plane": normal(3, 3),
    "channels": normal(3, 1, 1),
    "whole": normal(3, 3, 3, 3, seed=2),
    "wider": normal(2, 3, 1, 3, 1),
    "positive": np.abs(normal(3)) + 1,
    "one": ints(1),
    "three": ints(3),
    "inner": ints(1, 2),
    "margins": ints(0, 1, 2, 0, 0, 0, 1, 3),
    "scales": np.float32([1, 1, 2, 3]),
    "low": np.float32(-0.5),
}
KEPT = [
    "y = Add(c, row)",
    "y = Mul(plane, c)",
    "y = PRelu(c, channels)",
    "y = Sub(whole, c)",
    "y = Clip(c, low)",
    "m = Less(c, row) y = Where(m, c, channels)",
    "y = Concat<axis=1>(c, whole, c)",
    "y = Concat<axis=-1>(whole, c)",
    "a, y = Split<axis=1>(c, inner)",
    "y = Slice(c, one, three, one)",
    "y = Slice(c, one, three)",
    "y = Pad(c, margins)",
    'y = Pad<mode="edge">(c, margins)',
    'y = Resize<mode="linear">(c, "", scales)',
    "y = ReduceMean(c, inner)",
    "y = MaxPool<kernel_shape=[2,1]>(c)",
    "y = AveragePool<kernel_shape=[1,2], pads=[0,1,0,0]>(c)",
    "g = GlobalAveragePool(c) y = Mul(c, g)",
    "y = InstanceNormalization(c, row, positive)",
    "r = Relu(c) y = BatchNormalization(r, row, row, row, positive)",
]
LEFT = [
    "y = Add(c, wider)",
    "y = ReduceMax<keepdims=0>(c, one)",
    "r = ReduceSum<keepdims=0>(c, three) y = Add(c, r)",
    "t = Transpose<perm=[0,1,3,2]>(c) y = Add(t, c)",
    "t = Transpose(c) y = Concat<axis=2>(t, c)",
    "y = Softmax<axis=1>(c)",
    "y = Flatten<axis=2>(c)",
    "y = MatMul(c, plane)",
    "s = Shape(c) y = Reshape(c, s)",
]


def after_conv(body):
    used = {name: x for name, x in TENSORS.items() if name in re.findall(r"\w+", f"k {body}")}
    return check(f"c = Conv<pads=[1,1,1,1]>(x, k) {body}", {"x": X}, atol=1e-4, **used)


@pytest.mark.parametrize("body", LEFT)
def test_other_operators_see_the_onnx_layout(body):
    after_conv(body)


@pytest.mark.parametrize("body", KEPT)
def test_the_layout_is_carried_to_the_output(body):
    program = str(jax.make_jaxpr(after_conv(body))(X))

    # The one transposition is the result's own, in which the spatial axes are merged.
    assert re.findall(r"permutation=\((0, 3, 1, 2|0, 2, 1)\)", program) == ["0, 2, 1"]


@pytest.mark.parametrize(
    "regrouping",
    ["Reshape(c, same)", "Reshape(c, wider)", "Reshape(c, other)", "Unsqueeze(c, two)", "Squeeze(c, first)"],
)
def test_a_result_with_channels_last_can_be_regrouped(regrouping):
    shapes = {"same": ints(0, 4, -1), "wider": ints(4, 1, 6, 1), "other": ints(1, 6, 4)}
    body = f"c = Conv(x, w) r = {regrouping} y = Softmax<axis=0>(r)"
    check(body, {"x": normal(1, 3, 6)}, "y, r", w=normal(4, 3, 1), two=ints(2), first=ints(0), **shapes)
