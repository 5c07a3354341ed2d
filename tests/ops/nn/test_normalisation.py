import jax
import numpy as np
import pytest

import onnx2jax
from tests.ops.drawn import FLOATS, seeded
from tests.support import assert_close, check, graph, normal, reference


def epsilon(draw):
    return draw.sometimes(draw.one_of(1e-3, 0.1))


@seeded
def test_batch_normalization(draw):
    x, training = draw.tensor(draw.shape(2, empty=0), FLOATS), draw.flag()
    scale, bias, mean, variance = (draw.tensor([x.shape[1]], x.dtype) for _ in range(4))
    mode = (
        {"training_mode": 1, "momentum": 0.7, "outputs": 3} if training else {"opset": draw.one_of(7, 9, 15)}
    )
    if not training and mode["opset"] < 14 and draw.flag():
        mode["outputs"] = 5
    terms = (scale, bias, mean, np.abs(variance))
    draw.agrees("BatchNormalization", x, *terms, epsilon=epsilon(draw), atol=2e-4, **mode)


@seeded
def test_layer_and_rms_normalization(draw):
    x = draw.tensor(draw.shape(1, empty=0), FLOATS)
    axis = draw.axis(x.ndim)
    scale, bias = (draw.tensor(x.shape[axis:], x.dtype) for _ in range(2))
    common = {"axis": axis, "epsilon": epsilon(draw), "atol": 2e-4}
    if draw.flag():
        draw.agrees("LayerNormalization", x, scale, draw.sometimes(bias), outputs=draw.one_of(1, 3), **common)
    else:
        draw.agrees("RMSNormalization", x, scale, opset=23, **common)


@seeded
def test_instance_and_group_normalization(draw):
    groups, kind = draw.randint(1, 3), draw.one_of("InstanceNormalization", "GroupNormalization")
    shape = [draw.randint(1, 2), groups * draw.randint(1, 2), *draw.sizes(draw.randint(1, 3), 3, 4)]
    x = draw.tensor(shape, ("float32", "float16"))
    scale, bias = (draw.tensor([x.shape[1]], x.dtype) for _ in range(2))
    groups = groups if kind == "GroupNormalization" else None
    draw.agrees(kind, x, scale, bias, num_groups=groups, epsilon=epsilon(draw), atol=2e-4)


@seeded
def test_normalizations_without_weights(draw):
    x = draw.tensor(draw.sizes(4, 2, 5))
    kind, attributes = draw.one_of(
        ("LpNormalization", {"axis": draw.axis(4), "p": draw.randint(1, 2)}),
        ("LRN", {"size": draw.one_of(1, 3, 5), "alpha": 0.3, "beta": draw.sometimes(0.5), "bias": 2.0}),
        ("MeanVarianceNormalization", {"axes": draw.sometimes(draw.axes(4, 2))}),
        (
            "MeanVarianceNormalization",
            {"across_channels": draw.flag(), "normalize_variance": draw.flag(), "opset": 8},
        ),
    )
    draw.agrees(kind, x, **attributes)


def test_a_large_mean_does_not_swamp_the_variance():
    x = np.float32(2**14 + np.arange(8)).reshape(1, 1, 8)
    body = "y = LayerNormalization(x, g) z = InstanceNormalization(x, one, one)"
    y, z = onnx2jax.compile(graph(body, "y, z", x="float[1,1,8]", g=np.ones(8, "f"), one=np.ones(1, "f")))(x)
    want = (x - x.mean()) / x.std()
    assert_close([y, z], [want, want + 1])


def test_float16_squares_do_not_overflow():
    x, scale = np.float16([[300, -500, 700]]), np.ones(3, np.float16)
    body = "y = RMSNormalization(x, g) z = LayerNormalization(x, g)"
    check(body, {"x": x}, "y, z", g=scale, opset=23, rtol=2e-3)


STATISTICS = {
    "scale": normal(4),
    "shift": normal(4, seed=1),
    "mean": normal(4, seed=2),
    "var": 1 + normal(4) ** 2,
}
FROM_THE_BATCH = "y, m, v, sm, sv = BatchNormalization({}, scale, shift, mean, var)"


@pytest.mark.parametrize("shape", [(2, 4, 4, 4), (2, 4, 3), (3, 4)])
def test_one_statistic_for_each_channel_is_spatial_whatever_the_attribute_says(shape):
    body, x = "y = BatchNormalization<spatial={}>(x, scale, shift, mean, var)", normal(*shape)
    declared, meant = (graph(body.format(flag), x="float[]", opset=8, **STATISTICS) for flag in (0, 1))
    assert_close([onnx2jax.compile(declared)(x)], reference(meant, {"x": x}))


def test_statistics_of_the_batch_never_count_padding():
    body = "kept = Compress<axis=0>(x, keep) " + FROM_THE_BATCH.format("kept")
    proto = graph(body, x="float[5,4]", keep="bool[5]", opset=12, **STATISTICS)
    feeds = {"x": normal(5, 4), "keep": np.arange(5) < 3}
    y = jax.jit(onnx2jax.compile(proto, bounds={"kept": 5}))(**feeds)
    assert_close([y.trim()], reference(proto, feeds))


def test_statistics_of_the_batch_do_not_stream():
    model = onnx2jax.compile(graph(FROM_THE_BATCH.format("x"), x="float[1,4,T]", opset=12, **STATISTICS))
    with pytest.raises(onnx2jax.NotStreamable, match="whole sequence"):
        onnx2jax.pulsify(model, axis="T", size=4)
