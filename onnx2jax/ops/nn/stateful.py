"""Sequence mixers whose state has a fixed size: linear attention and causal convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, flow, op
from onnx2jax.core.labels import leading
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels import products

# Whether each rule takes (decay, beta).
UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
CAUSAL_CONV_TRAITS = {"upcast": True, "axes": leading(1, "past_state"), "learns": ("weight", "bias")}


def require_rule(name: str, decay: Array | None, beta: Array | None) -> None:
    if UPDATE_RULES.get(name) != (decay is not None, beta is not None):
        raise InvalidModel(f"the update_rule {name!r} does not fit the decay and beta that are given")


def _by_token(x: Array, heads: int, dtype: np.dtype) -> Array:
    """`[batch, time, heads * size]` as `[time, batch, heads, size]`."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise InvalidInput(f"a tensor of shape {list(x.shape)} does not split into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(0, 1).astype(dtype)


@op("LinearAttention", since=27, axes=leading(1, "key", "value", "past_state", "decay", "beta"))
def linear_attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Array]:
    """`chunk_size` is a hint that does not change the result."""
    heads = v_num_heads or kv_num_heads
    if kv_num_heads < 1 or q_num_heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise InvalidModel("q_num_heads or v_num_heads, not both, may be a multiple of kv_num_heads")
    require_rule(update_rule, decay, beta)
    counts = q_num_heads, kv_num_heads, heads
    return attend_linearly(ctx, query, key, value, past_state, decay, beta, counts, scale)


def attend_linearly(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None,
    decay: Array | None,
    beta: Array | None,
    counts: tuple[int, int, int],
    scale: float,
) -> list[Array]:
    """`counts` are the heads of the query, key and value. Each value head has a state of its own."""
    working = jnp.promote_types(query.dtype, np.float32)
    q, k, v = (_by_token(x, count, working) for x, count in zip((query, key, value), counts, strict=True))
    (query_heads, key_heads, heads), (length, batch, _, width) = counts, k.shape
    if heads % key_heads or (query_heads % heads and heads % query_heads):
        raise InvalidModel(f"{list(counts)} query, key and value heads do not group evenly")
    if not width or q.shape[3] != width:
        raise InvalidInput("the heads of the query and the key must have the same size, of 1 or more")
    readers = max(query_heads, heads)
    q, k = jnp.repeat(q, readers // query_heads, 2), jnp.repeat(k, heads // key_heads, 2)
    q = q.reshape(length, batch, heads, readers // heads, width) * (scale or width**-0.5)
    gates = None if decay is None else jnp.exp(_by_token(decay, heads, working))
    rates = None if beta is None else _by_token(beta, 1 if beta.shape[-1:] == (1,) else heads, working)
    shape = (batch, heads, width, v.shape[3])
    initial = jnp.zeros(shape, query.dtype) if past_state is None else past_state
    if initial.shape != shape:
        raise InvalidInput(f"past_state must have the shape {list(shape)}")

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array | None]]:
        q, k, v, gate, rate = token
        state = state if gate is None else state * gate[..., None]
        v = v if rate is None else rate * (v - products.einsum(ctx, "bhk,bhkv->bhv", k, state))
        state = state + k[..., None] * v[..., None, :]
        return state, (products.dense(ctx, q, state), state.astype(initial.dtype) if ctx.wants(2) else None)

    final, (y, states) = flow.scan(step, initial.astype(working), (q, k, v, gates, rates))
    y = y.swapaxes(0, 1).reshape(batch, length, heads * y.shape[3] * y.shape[4])
    outputs = [y.astype(query.dtype), final.astype(initial.dtype)]
    return [*outputs, states.swapaxes(0, 1)] if ctx.wants(2) else outputs


@op("CausalConvWithState", since=27, **CAUSAL_CONV_TRAITS)
def causal_conv_with_state(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Array]:
    if activation not in ("none", "silu", "swish") or dilation < 1:
        raise InvalidModel("activation must be none, silu or swish, and dilation must be positive")
    if x.ndim != 3 or weight.ndim != 3 or weight.shape[:2] != (x.shape[1], 1) or not weight.shape[2]:
        raise InvalidInput("the input must be [batch, channels, length], and the weight [channels, 1, size]")
    length, size = x.shape[2], weight.shape[2]
    shape = (*x.shape[:2], (size - 1) * dilation)
    if past_state is not None and past_state.shape != shape:
        raise InvalidInput(f"past_state must have the shape {list(shape)}")
    whole = jnp.concatenate([jnp.zeros(shape, x.dtype) if past_state is None else past_state, x], 2)
    taps = (whole[:, :, tap * dilation : tap * dilation + length] * weight[:, :, tap] for tap in range(size))
    y = functools.reduce(jnp.add, taps)
    y = y if bias is None else y + bias[:, None]
    state = jax.lax.dynamic_slice_in_dim(whole, ctx.true_size("time", length), shape[2], 2)
    return [y if activation == "none" else jax.nn.silu(y), state]
