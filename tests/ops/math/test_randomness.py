import jax
import numpy as np
import pytest

import onnx2jax
from tests.support import assert_close, check, graph, normal


@pytest.mark.parametrize(
    ("node", "dtype", "mean", "deviation"),
    [
        ("RandomNormal<shape=[4000], mean=3.0, scale=2.0>()", np.float32, 3, 2),
        ("RandomUniformLike<low=-1.0, high=5.0, dtype=10>(x)", np.float16, 2, 3**0.5),
        ("Bernoulli<dtype=6>(x)", np.int32, 0.2, 0.4),
        ("Multinomial<sample_size=4000>(logits)", np.int32, 0.2, 0.6),
        ("Dropout(x, ratio, training)", np.float32, 0.2, 0.2 * 3**0.5),
    ],
)
def test_draws_have_the_stated_distribution(node, dtype, mean, deviation):
    stored = {"logits": np.float32([[np.log(9), -np.inf, 0]]), "ratio": np.float32(0.75), "training": True}
    y = onnx2jax.compile(graph(f"y = {node}", x="float[4000]", **stored))(np.full(4000, 0.2))
    assert y.dtype == dtype
    np.testing.assert_allclose([np.mean(y), np.std(np.float32(y))], [mean, deviation], atol=0.06 * deviation)


def test_draws_depend_on_the_key_and_on_the_seed_or_else_the_node():
    seeds = {"a": "", "b": "", "c": ", seed=1.0", "d": ", seed=1.0", "e": ", seed=1.5"}
    body = " ".join(f"{name} = RandomUniform<shape=[3]{seed}>()" for name, seed in seeds.items())
    model = onnx2jax.compile(graph(body, ", ".join(seeds)))
    a, b, c, d, e = first = np.array(model(rng=jax.random.key(1)))

    assert (c == d).all() and (a != b).all() and (c != e).all()
    assert (first == np.array(model(rng=jax.random.key(1)))).all()
    assert (first != np.array(model(rng=jax.random.key(2)))).all()


def test_dropout_at_inference_passes_everything():
    check("y, mask = Dropout(x, ratio)", {"x": normal(5)}, "y, mask", ratio=np.float32(0.9))
    check("y = Dropout<ratio=0.9>(x)", {"x": normal(5)}, opset=9)


def test_the_training_mode_of_dropout_can_be_traced():
    model = jax.jit(onnx2jax.compile(graph('y, m = Dropout(x, "", t)', "y, m", x="float[50]", t="bool")))
    x = normal(50)
    y, mask = model(x, True)

    assert 10 < mask.sum() < 40
    assert_close([y, model(x, False)[0]], [2 * x * np.asarray(mask), x])
