import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax.core import flow
from tests.support import assert_close, normal

ZERO = np.zeros(3, np.float32)


def relayed(x):
    """The second state comes to vary only through the first."""
    return flow.scan(lambda s, row: ((s[0] + row, s[0]), s[1]), (ZERO, ZERO), x)[1].sum(0)


def reset(x):
    return flow.scan(lambda s, _: (ZERO, s), x[0], length=2)[1].sum(0)


def counted(x):
    return flow.while_loop(lambda s: s.sum() < 9 * jnp.abs(x).sum(), lambda s: s + 1, ZERO)


def summed(x):
    return flow.fori_loop(0, 4, lambda i, s: s + x[i], ZERO)


def branched(x):
    return flow.cond(x[0, 0] > 0, lambda: x[1], lambda: ZERO)


@pytest.mark.parametrize("function", [relayed, reset, counted, summed, branched])
def test_control_flow_gives_the_same_inside_shard_map(function):
    x = normal(2, 4, 3)
    x[:, 0, 0] = [1, -1]
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    mapped = jax.shard_map(
        lambda x: function(x[0])[None], mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
    )
    assert_close(jax.jit(mapped)(x), jnp.stack([function(jnp.asarray(part)) for part in x]))
