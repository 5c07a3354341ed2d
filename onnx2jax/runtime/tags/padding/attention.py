"""Rules for attention and the other mixers of a sequence, with a padded batch, sequence or cache."""

from collections.abc import Callable, Hashable

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Value
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import Axes, Labels, axes_of, labelled
from onnx2jax.core.padded import PaddedTensor, buffer_for, filled, fitted, sized, with_padding
from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.core.sizes import Dim, greatest, padded_size, same, true_size, varies
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import is_empty, is_tracer, rank_of, traced
from onnx2jax.ops.internal import dot_product_attention
from onnx2jax.ops.math import activations
from onnx2jax.ops.math.arithmetic import add, multiply
from onnx2jax.ops.math.linalg import matmul
from onnx2jax.ops.microsoft import attention as fused
from onnx2jax.ops.microsoft import standard
from onnx2jax.ops.microsoft.group_query import group_query_attention
from onnx2jax.ops.microsoft.sparse_attention import sparse_attention
from onnx2jax.ops.nn import stateful
from onnx2jax.ops.nn.attention import attention, rotary_embedding
from onnx2jax.runtime.tags.padding import base, caches, generic, layers
from onnx2jax.runtime.tags.padding.base import NoRule, knowing, listed_sizes, require_fixed, rule, run_padded

_SCORES = ["batch", None, "query", "key"]
_PAST, _PRESENT = ["batch", None, "past"], ["batch", None, "key"]


@rule(dot_product_attention)
def _recovered(call: Call) -> list[Value]:
    if axes_of(call) is None:
        return [_by_steps(call)]
    keys = base.broadcast_size([call.given("k").shape[-1], call.given("v").shape[-2]])
    if varies(keys):
        call = call.replaced(real_keys=sized(jnp.ones(padded_size(keys), bool), [keys]))
    return generic.follow(caches.read_in_place(call))


def _by_steps(call: Call) -> Tensor:
    """The rewrite cannot see ranks, so an operand may be a vector, as where attention pools some rows."""

    def step(function: Callable[..., object], *args: Value, **attributes: int) -> Tensor:
        return generic.follow(Call(BY_FUNCTION[function], args, attributes, call.ctx))[0]

    q, k, v, bias = map(call.given, ("q", "k", "v", "bias"))
    if call.get("zeroes_nan") or q.dtype != v.dtype:
        raise NoRule
    scores = step(multiply, step(matmul, q, k), np.array(call.get("scale"), q.dtype))
    softmax = activations.softmax_before_opset_13 if call.get("flattens") else activations.softmax
    weights = step(softmax, scores if bias is None else step(add, scores, bias), axis=call.get("axis"))
    return step(matmul, weights, v)


def _tokens(call: Call, name: str, label: str) -> Labels:
    """Only a tensor of rank 4 has its heads before its sequence."""
    return ["batch", None, label] if call.rank(name) == 4 else ["batch", label]


def _size_along(call: Call, axes: Axes, label: str) -> Dim | None:
    found = (x.shape[own.index(label)] for x, own in zip(call.args, axes.inputs, strict=True) if label in own)
    return next(found, None)


def _all_sizes(call: Call, axes: Axes) -> dict[Hashable, Dim]:
    """With the fixed ones too. The new keys are as many as the queries, unless some input says otherwise."""
    found = {label: _size_along(call, axes, label) for label in ("query", "new", "past")}
    sizes = {label: size for label, size in found.items() if size is not None} | generic.shared_sizes(
        call, axes
    )
    return {"new": sizes["query"], "past": 0} | sizes


def _buffers(call: Call, sizes: dict[Hashable, Dim]) -> dict[str, Array]:
    """Those of the cached keys and values, if the operator can write the new ones into both."""
    names = [name for name in ("past_key", "past_value") if call.op.places([name], len(call.args))]
    if not names or varies(sizes["new"], sizes["query"]) or any(call.rank(name) != 4 for name in names):
        return {}
    pasts = {name: call.given(name) for name in names if call.given(name).shape[2] is sizes["past"]}
    found = {name: buffer_for(x, 2, sizes["past"] + sizes["new"]) for name, x in pasts.items()}
    buffers: dict[str, Array] = {name: buffer for name, buffer in found.items() if buffer is not None}
    return buffers if len(buffers) == 2 else {}


def _attend(call: Call, axes: Axes) -> list[Value]:
    """The operator puts the new keys after the real ones of the past, and hides the rest."""
    sizes = _all_sizes(call, axes)
    sizes["key"] = sizes["past"] + sizes["new"]
    room = padded_size(sizes["past"]) + padded_size(sizes["new"])
    args = []
    for x, labels in zip(call.args, axes.inputs, strict=True):
        if rank_of(x) and (isinstance(x, PaddedTensor) or varies(*map(sizes.get, labels))):
            x = filled(base.stretched(call, x, generic.by_label(labels, x, sizes)), 0)
            if labels[-1:] == ["key"] and x.shape[-1] != 1:
                x = fitted(x, [*x.shape[:-1], room])
        args.append(x)
    told = {label: size for label, size in sizes.items() if varies(size)}
    if varies(sizes["past"], sizes["new"]):  # even if their sum is fixed
        told["key"] = sizes["key"]
    buffers = _buffers(call, sizes)
    inner = caches.using_buffer(knowing(call, told), bool(buffers))
    return _results(inner, run_padded(inner, *args, **buffers), axes, sizes)


def _results(call: Call, outputs: list[Tensor | None], axes: Axes, sizes: generic.Sizes) -> list[Value]:
    def result(y: Tensor, labels: Labels) -> Tensor:
        is_buffer = call.ctx.uses_buffer and list(labels) == _PRESENT
        return sized(y, generic.by_label(labels, y, sizes), is_cleared=is_buffer)

    return [y if y is None else result(y, axes.of_output(index)) for index, y in enumerate(outputs)]


@rule(attention)
def _standard(call: Call) -> list[Value]:
    q, mask = _tokens(call, "q", "query"), call.given("attn_mask")
    new = {name: _tokens(call, name, "new") for name in ("k", "v")}
    inputs = labelled(
        call, q=q, **new, attn_mask=_SCORES, past_key=_PAST, past_value=_PAST, nonpad_kv_seqlen=["batch"]
    )
    axes = Axes(inputs, [q, _PRESENT, _PRESENT, _SCORES])
    if rank_of(mask):  # the keys past the end of a short mask are hidden
        sizes = _all_sizes(call, axes)
        keys, hidden = sizes["past"] + sizes["new"], False if mask.dtype == np.bool_ else -np.inf
        if not same(mask.shape[-1], keys) and varies(mask.shape[-1], keys):
            call.ctx.require(mask.shape[-1] <= keys, "attn_mask has more columns than there are keys")
            array = untagged(with_padding(mask))
            array = array if array.dtype == np.bool_ or is_float(array.dtype) else array.astype(np.float32)
            wider = [*mask.shape[:-1], keys]
            call = call.replaced(
                attn_mask=sized(fitted(filled(sized(array, mask.shape), hidden), wider, hidden), wider)
            )
            return _standard(call)
    return _attend(call, axes)


def _mask_labels(call: Call, name: str, batch: Dim) -> Labels:
    """A vector holds lengths, in one of several ways. Of rank 4, a mask is square and of its own size."""
    rank = call.rank(name)
    if rank == 1:
        return ["batch"] if varies(batch) else [None]
    return {2: ["batch", "key"], 3: ["batch", "query", "key"]}.get(rank, [None] * rank)


def _refuse_fixed_cache(call: Call) -> None:
    """Its rows past the length in use go out as they came in, which padding would overwrite."""
    if (
        call.given("past_sequence_length") is not None
        or call.rank("mask_index") + call.rank("key_padding_mask") == 4
    ):
        raise NoRule


@rule(fused.attention, fused.quantised_attention)
def _with_projection(call: Call) -> list[Value]:
    tokens, mask = ["batch", "query"], _mask_labels(call, "mask_index", call.args[0].shape[0])
    inputs = labelled(call, x=tokens, mask_index=mask, past=[None, *_PAST], attention_bias=_SCORES)
    axes = Axes(inputs, [tokens, [None, *_PRESENT]])
    _refuse_fixed_cache(call)
    return _attend(call, axes)


@rule(fused.multi_head_attention)
def _multi_head(call: Call) -> list[Value]:
    query, new = (
        _tokens(call, "query", "query"),
        {name: _tokens(call, name, "new") for name in ("key", "value")},
    )
    mask = _mask_labels(call, "key_padding_mask", call.args[0].shape[0])
    inputs = labelled(
        call,
        query=query,
        **new,
        key_padding_mask=mask,
        attention_bias=_SCORES,
        past_key=_PAST,
        past_value=_PAST,
    )
    axes = Axes(inputs, [["batch", "query"], _PRESENT, _PRESENT, _SCORES])
    _refuse_fixed_cache(call)
    return _attend(call, axes)


@rule(group_query_attention)
def _group_query(call: Call) -> list[Value]:
    """It hides the keys past each sequence's own length already."""
    if call.get("sliding_window_cache") or call.ctx.wants(3):
        raise NoRule
    query, new, batch = ["batch", "query"], ["batch", "new"], ["batch", None][: call.rank("seqlens_k")]
    inputs = labelled(
        call,
        query=query,
        key=new,
        value=new,
        past_key=_PAST,
        past_value=_PAST,
        seqlens_k=batch,
        position_ids=query,
        attention_bias=["batch", None, "query", "column"],
        query_seqlens=["batch"],
    )
    axes, total = Axes(inputs, [query, _PRESENT]), call.given("total_sequence_length")
    sizes = _all_sizes(call, axes)
    buffers = _buffers(call, sizes)
    is_computed = bool(buffers) and is_tracer(total)  # a shared buffer needs no size from it
    (longest,) = total.ravel() if is_computed else listed_sizes(call, "total_sequence_length")
    sizes["key"] = sizes["past"] + sizes["new"] if buffers else greatest(sizes["past"], longest)
    if (bias := call.given("attention_bias")) is not None:
        columns = true_size(bias.shape[-1]) if is_computed else bias.shape[-1]
        call.ctx.require(columns >= longest, "attention_bias has too few columns")
    args = layers.zero_filled(call, axes, sizes)
    told = {label: size for label, size in sizes.items() if varies(size)} | {"longest": longest}
    room = padded_size(sizes["key"] if buffers else longest)
    inner = caches.using_buffer(knowing(call, told), bool(buffers))
    return _results(inner, run_padded(inner, *args, **buffers, total_sequence_length=room), axes, sizes)


@rule(sparse_attention)
def _sparse(call: Call) -> list[Value]:
    """Its cache keeps its size, but for a cell's, whose true size is the part of the buffer in use."""
    tokens = ["batch", "query"]
    inputs = labelled(
        call,
        **dict.fromkeys(("query", "key", "value"), tokens),
        past_key=_PAST,
        past_value=_PAST,
        key_total_sequence_lengths=["batch"],
    )
    axes = Axes(inputs, [tokens, _PRESENT], strict=["batch", "query", "past"])
    sizes = _all_sizes(call, axes)
    buffers = _buffers(call, sizes)
    grows = buffers or is_empty(call.given("past_key"))
    sizes["key"] = sizes["past"] + sizes["new"] if grows else sizes["past"]
    told = {label: size for label, size in sizes.items() if varies(size)}
    inner = caches.using_buffer(knowing(call, told), bool(buffers))
    return _results(inner, run_padded(inner, *layers.zero_filled(call, axes, sizes), **buffers), axes, sizes)


@rule(rotary_embedding, fused.rotary_embedding)
def _rotate(call: Call) -> list[Value]:
    x, positions = call.args[0], call.given("position_ids")
    if positions is None:
        raise NoRule
    is_offset = call.op.function is fused.rotary_embedding and positions.ndim < 2
    if is_offset and not isinstance(positions, PaddedTensor):
        length = x.shape[2 if x.ndim == 4 else 1]
        positions = traced(untagged(positions)).reshape(1, 1) + jnp.arange(padded_size(length))
        positions = sized(positions, [1, length])
    tables = {name: _table(call, call.given(name), positions) for name in ("cos_cache", "sin_cache")}
    return generic.follow(call.replaced(position_ids=positions, **tables))


def _table(call: Call, table: Tensor, positions: Tensor) -> Tensor:
    """Exporters cut the table of angles to the length of the sequence."""
    if not isinstance(table, PaddedTensor):
        return table
    require_fixed(*table.shape[1:])
    rows = untagged(filled(positions, 0))
    call.ctx.require((rows >= 0) & (rows < true_size(table.shape[0])), "a position is outside its table")
    return table.filled(0)


@rule(stateful.linear_attention, standard.linear_attention)
def _linear(call: Call) -> list[Value]:
    """A token of zeros neither decays the state nor adds to it."""
    tokens = ["batch", "time"]
    inputs = labelled(
        call, **dict.fromkeys(("query", "key", "value", "decay", "beta"), tokens), past_state=["batch"]
    )
    return layers.run_labelled(call, Axes(inputs, [tokens, ["batch"], tokens]))


@rule(stateful.causal_conv_with_state, standard.causal_conv_with_state)
def _causal_conv(call: Call) -> list[Value]:
    frames = ["batch", None, "time"]
    return layers.run_labelled(
        call, Axes(labelled(call, x=frames, past_state=["batch"]), [frames, ["batch"]])
    )
