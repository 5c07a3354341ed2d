"""Rules for random operators, which draw the same numbers as on the trimmed tensor."""

import jax

from onnx2jax.core import Call, Value
from onnx2jax.core.labels import axes_of
from onnx2jax.core.padded import sized
from onnx2jax.core.sizes import product
from onnx2jax.ops.math import randomness
from onnx2jax.runtime.tags.padding import shapes
from onnx2jax.runtime.tags.padding.base import NoRule, harmless, rule, run_padded


@rule(randomness.random_normal_like, randomness.random_uniform_like, randomness.bernoulli, randomness.dropout)
def _draw(call: Call) -> list[Value]:
    """With partitionable threefry, the first items of a flat draw do not depend on its length."""
    x = call.args[0]
    if call.op.function is randomness.dropout and axes_of(call) is not None:
        raise NoRule  # it draws nothing
    is_stable = jax.threefry_partitionable.value and jax.random.key_impl(call.ctx.key(None)) == "threefry2x32"
    if not is_stable and call.ctx.is_bucketed:
        raise NoRule
    flat = shapes.reshaped(x, [product(x.shape)])
    return [shapes.reshaped(sized(y, flat.shape), x.shape) for y in run_padded(call, harmless(call, flat))]
