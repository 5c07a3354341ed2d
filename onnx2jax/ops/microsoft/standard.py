"""Operators that the standard has too, under the same name or in another layout."""

from typing import Annotated, Any

import jax.numpy as jnp

from onnx2jax.core import MICROSOFT, Array, Context, Namespace, alias, forwards, lacks, op
from onnx2jax.core.labels import across, leading, new_axes
from onnx2jax.core.tagged import channels_first, channels_last
from onnx2jax.core.traits import at_least
from onnx2jax.core.values import PackedBy, Static
from onnx2jax.errors import InvalidInput, Unsupported
from onnx2jax.kernels.windows import Filters
from onnx2jax.ops.math import generators
from onnx2jax.ops.nn import conv, stateful
from onnx2jax.ops.tensor import indexing, shape
from onnx2jax.ops.vision import sampling

alias("GatherND", indexing.gather_nd, MICROSOFT)
alias("GridSample", sampling.grid_sample, MICROSOFT)
alias("Range", generators.range_, MICROSOFT)
alias("Trilu", generators.trilu, MICROSOFT)


@op("ExpandDims", domain=MICROSOFT, axes=lambda call: new_axes(call, [call.get("axis")]), moves=("x",))
def expand_dims(xp: Namespace, x: Array, axis: Static[int]) -> Array:
    return shape.unsqueeze(xp, x, [axis])


@op("Inverse", domain=MICROSOFT, upcast=True, axes=across(-2, -1))
def inverse(x: Array) -> Array:
    return jnp.linalg.inv(x)


@op("LinearAttention", domain=MICROSOFT, axes=leading(1, "key", "value", "past_state", "decay", "beta"))
@lacks(state_window=0)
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
) -> list[Array]:
    """`kv_num_heads` counts the value's heads; the key may have fewer. `chunk_size` is only a hint."""
    # Unlike the standard, ONNX Runtime lets a node give an input that its rule does not read.
    gated, delta = stateful.UPDATE_RULES.get(update_rule, (False, False))
    decay, beta = decay if gated else None, beta if delta else None
    stateful.require_rule(update_rule, decay, beta)
    if query.ndim != 3 or key.ndim != 3 or not query.shape[2]:
        raise InvalidInput("the query and the key must be [batch, time, heads * size]")
    counts = q_num_heads, key.shape[2] * q_num_heads // query.shape[2], kv_num_heads
    return stateful.attend_linearly(ctx, query, key, value, past_state, decay, beta, counts, scale)[:2]


@op("CausalConvWithState", domain=MICROSOFT, **stateful.CAUSAL_CONV_TRAITS)
@lacks(channels_last=0, input_channel_offset=0, input_channels=0, ndim=1)
@lacks(state_channels_last=-1, state_length=0, state_update_capacity=0, state_window=0)
@forwards(to=stateful.causal_conv_with_state)
def causal_conv_with_state(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    **options: Any,
) -> list[Array]:
    if ctx.wants(2):
        raise Unsupported("the output state_update is not supported")
    return stateful.causal_conv_with_state(ctx, x, weight, bias, past_state, **options)


@forwards(to=conv.pack_kernel)
def _pack_channels_last_kernel(xp: Namespace, ctx: Context, w: Array, **geometry: Any) -> Filters:
    return conv.pack_kernel(xp, ctx, xp.moveaxis(w, -1, 1), **geometry)


_NhwcFilters = Annotated[Filters, PackedBy(_pack_channels_last_kernel)]


@op("NhwcConv", domain=MICROSOFT, ranks={"x": at_least(3)}, axes=leading(1), **conv.CONV_TRAITS)
@forwards(to=conv.Geometry)
def nhwc_conv(ctx: Context, x: Array, w: _NhwcFilters, b: Array | None = None, **geometry: Any) -> Array:
    return channels_last(conv.conv(ctx, channels_first(x), w, b, **geometry))
