"""JAX's primitives as ONNX nodes: ONNX Runtime against JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

from onnx2jax.files import saving
from onnx2jax.files.skeleton import Skeleton
from onnx2jax.pulse.saving.jaxprs import Translator
from onnx2jax.pulse.saving.nodes import placeholder
from onnx2jax.pulse.saving.writing import Names, Writer
from tests.support import assert_close, normal, reference

FEEDS = {"x": normal(3, 4, 5), "i": np.array([2, -7, 0, 9, 2, -1], np.int32)}


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


@jax.jit
def remainder(a, b):
    """Not JAX's function of this name."""
    return a - b


def nested(carry, row):
    inner = lax.scan(lambda c, item: (c + item * carry.sum(), c), jnp.zeros(5, row.dtype), row)[0]
    return lax.cond(row[0, 0] > 0, lambda: jnp.tanh(inner), lambda: carry), inner


CASES = {
    "floats": lambda x, i: [
        *(
            f(x)
            for f in (jnp.exp2, jnp.expm1, jnp.cbrt, jnp.round, lax.round, lax.erfc, jnp.square, lax.logistic)
        ),
        *(jnp.log1p(x * x * 1e-6) * 1e6, lax.rsqrt(x * x), x**-2, x**7, x % 0.3, jnp.arctan2(x, x[::-1])),
        *(jnp.isfinite(x / (x > 0)), lax.clamp(x[0, 0, 0], x, x * x), lax.reduce_precision(x, 5, 10)),
    ],
    "integers": lambda x, i: [
        *(
            i // 4,
            i % 4,
            i // -4,
            i % -4,
            lax.rem(i, np.int32(4)),
            remainder(i, np.int32(4)),
            ~i,
            (i ^ 5) | 8,
        ),
        *(
            i << 29,
            i >> 1,
            lax.shift_right_logical(i, np.int32(3)),
            (i - 3) + 5,
            (i * 4) // 4,
            jnp.clip(i, 3, 1),
        ),
        lax.select_n(i % 3, i, -i, 2 * i),
    ],
    "narrow types": lambda x, i: [
        jnp.where(i > 0, own[::-1], jnp.pad(own, (1, 0))[:-1]).max(keepdims=True) + jnp.tile(own, 2)
        for own in (i > 1, *map(i.astype, (np.int8, np.uint16, np.uint32, np.float16)))
    ],
    "shapes": lambda x, i: [
        *(x.T.swapaxes(0, 1)[::-1], lax.reshape(x, (20, 3), (2, 1, 0)), jnp.stack(jnp.unstack(x, axis=1), 2)),
        *(*jnp.split(x, [1, 3], 2), lax.pad(x, np.float32(7), [(1, -1, 0), (-1, 2, 1), (0, 0, 2)])),
        *(
            jnp.concatenate([x, -x])[4:0:-2],
            jnp.concatenate([x, -x])[3:],
            x + lax.broadcasted_iota(x.dtype, x.shape, 1),
        ),
        *(
            jnp.broadcast_to(x[:, :1], (2, 3, 4, 5)),
            lax.broadcast_in_dim(x[:, :3, 0], (3, 2, 3), (2, 0)),
            jnp.concatenate([x[:0], x]),
            jnp.broadcast_to(i[0], (3, 2)).ravel(),
        ),
    ],
    "gathers": lambda x, i: [
        *(
            jnp.take(x, i, 1, mode="clip"),
            jnp.take(x, i.reshape(2, 3), 2),
            x.at[i, :, i[::-1]].get(mode="fill"),
        ),
        *(
            jnp.take_along_axis(x, i[:3].reshape(3, 1, 1), 1),
            lax.dynamic_slice(x, (i[0], i[1], i[3]), (2, 4, 3)),
        ),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, (at, at), (2, 3)))(x, i[:3]),
    ],
    "scatters": lambda x, i: [
        *(
            x.at[:, i].add(1.5),
            x.at[i, 1:3, i].max(0.5),
            x.at[i[:4]].set(0),
            x.at[..., i].multiply(2, mode="clip"),
        ),
        *(lax.dynamic_update_slice(x, -x[:2, :, :2], (i[0], i[1], i[3])), x.at[1:, 2].set(3)),
        jax.vmap(lambda row, at: row.at[at].min(0))(x, i[:3]),
    ],
    "sums": lambda x, i: [
        *(
            x.sum((0, 2)),
            x.prod(1),
            x.min(),
            (x > 0).all(0),
            (x > 1).any(2),
            x.argmax(1),
            (i > 3).argmax(),
            i.argmin(),
        ),
        *(lax.cumsum(x, 1, reverse=True), lax.cummax(x, 2), lax.cumprod(x, 1, reverse=True), i @ i),
        *(
            jnp.einsum("abc,dbc->bad", x, x),
            lax.reduce_window(x, -np.inf, lax.max, (1, 2, 3), (1, 1, 2), "SAME"),
        ),
        lax.conv_general_dilated(x, x[:2, :, :], (2,), [(2, -1)], (2,), (2,), ("NWC", "OWI", "NWC")),
    ],
    "calls": lambda x, i: [
        *(doubled(x), jax.nn.relu(x), jax.checkpoint(jnp.sin)(x), lax.optimization_barrier(x)),
        lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin),
    ],
    "control flow": lambda x, i: [
        *(*lax.scan(nested, x[0, 0], x, reverse=True), *lax.scan(nested, x[0, 0], x[:1])),
        *lax.while_loop(lambda s: s[0] < i[3], lambda s: (s[0] + 2, s[1] + jnp.sin(x)), (i[0], x)),
        *(lax.switch(at, [jnp.sin, jnp.cos, lambda x: x], x) for at in (i[0], i[1], i[0] - 1)),
    ],
}


def translated(function):
    inputs = {name: placeholder(x.shape, x.dtype) for name, x in FEEDS.items()}
    outputs = {f"y{index}": y for index, y in enumerate(Translator().traced(function, *inputs.values()))}
    writer = Writer({"": 18}, Names([*inputs, *outputs]))
    opsets = [onnx.helper.make_opsetid("", 18)]
    proto = onnx.helper.make_model(writer.main("g", inputs, outputs), opset_imports=opsets, ir_version=8)
    return saving.inline(Skeleton(proto, writer.arrays))


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_primitives_mean_what_they_do_in_jax(function):
    with jax.enable_x64(True):
        model, want = translated(function), jax.jit(function)(*FEEDS.values())
    onnx.checker.check_model(model, full_check=True)
    assert_close(reference(model, FEEDS), list(want))


def test_a_loop_holds_only_what_varies_and_a_branch_what_it_alone_needs():
    def function(x, i):
        shared, own = jnp.sin(x), jnp.cos(x)
        chosen = lax.cond(i[0] > 0, lambda: shared + own, lambda: -shared)
        return lax.scan(lambda c, _: (c * jnp.exp(x), None), chosen, length=2)[0]

    with jax.enable_x64(True):
        kinds = {node.op_type for node in translated(function).graph.node}
    assert {"Sin", "Exp"} <= kinds and not {"Cos", "Mul"} & kinds
