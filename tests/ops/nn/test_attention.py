import jax
import numpy as np

import onnx2jax
from tests.ops.drawn import seeded
from tests.support import assert_close, check, graph, normal, reference


@seeded
def test_attention(draw):
    batch, groups, share, queries, keys, size, value_size = draw.sizes(7)
    dtype, past = draw.one_of("float32", "float32", "float16"), draw.randint(0, 2)
    shapes = [(groups * share, queries, size), (groups, keys, size), (groups, keys, value_size)]
    q, k, v = (draw.tensor([batch, *shape], dtype) / 2 for shape in shapes)
    caches = [draw.tensor([batch, groups, past, n], dtype) / 2 if past else None for n in (size, value_size)]
    rows = draw.one_of([], [1, 1], [batch, 1], [batch, groups * share])
    mask = draw.sometimes(draw.tensor([*rows, queries, past + keys], (dtype, "bool")), 0.7)
    heads = draw.sometimes({"q_num_heads": groups * share, "kv_num_heads": groups}) or {}
    if heads:
        q, k, v = (x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in (q, k, v))
    attributes = {"is_causal": draw.flag(), "scale": draw.sometimes(0.3), "softcap": draw.sometimes(1.5)}
    draw.agrees(
        "Attention", q, k, v, mask, *caches, outputs=3 if past else 1, opset=23, **attributes, **heads
    )


@seeded
def test_rotary_embedding(draw):
    batch, heads, length, pairs = draw.sizes(4)
    size, flat = 2 * (pairs + draw.flag()), draw.flag()
    x = draw.tensor([batch, length, heads * size] if flat else [batch, heads, length, size])
    positions = draw.sometimes(draw.between(0, 5, [batch, length]))
    cos, sin = (draw.tensor([batch, length, pairs] if positions is None else [5, pairs]) for _ in range(2))
    attributes = {"interleaved": draw.flag(), "rotary_embedding_dim": 2 * pairs, "num_heads": heads}
    draw.agrees("RotaryEmbedding", x, cos, sin, positions, opset=23, **attributes)


def test_a_query_that_sees_no_key_gives_zeros_and_a_finite_gradient():
    mask = np.array([[True, False], [False, False]])
    model = onnx2jax.compile(graph("y = Attention(x, x, x, mask)", x="float[1,1,2,3]", mask=mask, opset=23))
    x = normal(1, 1, 2, 3)
    assert_close(model(x)[0, 0], np.stack([x[0, 0, 0], np.zeros(3, np.float32)]))
    assert np.isfinite(jax.grad(lambda x: model(x).sum())(x)).all()


def test_the_lowest_float_in_a_mask_hides_a_key():
    mask = np.float32([[0, 1], [1, 1]]) * np.finfo(np.float32).min
    check("y = Attention(x, x, x, mask)", {"x": normal(1, 1, 2, 3), "mask": mask}, opset=23)


def test_a_flex_attention_modifier_captures_outer_weights():
    modifier = "score_mod = g (float[?,?,?,?] s) => (float[?,?,?,?] t) { t = Add(s, bias) }"
    x, values = normal(1, 2, 3, 4), {"x": "float[1,2,3,4]", "bias": normal(3, 3), "opset": 23}
    flex = onnx2jax.compile(graph(f"y = ai.onnx.preview.FlexAttention<{modifier}>(x, x, x)", **values))
    assert_close([flex(x)], reference(graph("y = Attention(x, x, x, bias)", **values), {"x": x}))
