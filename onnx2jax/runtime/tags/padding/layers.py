"""Rules for the operators that combine the items along an axis."""

import contextlib

import jax.numpy as jnp

from onnx2jax.core import Call, Value, normalise
from onnx2jax.core.dtypes import highest, lowest
from onnx2jax.core.labels import Along, Axes, axes_of, labelled
from onnx2jax.core.padded import PaddedTensor, filled, sized, with_padding
from onnx2jax.core.sizes import Size, least, padded_size, product, true_size, varies
from onnx2jax.core.tagged import Tensor, untagged
from onnx2jax.core.values import rank_of
from onnx2jax.ops.math import reductions
from onnx2jax.ops.microsoft import experts
from onnx2jax.ops.microsoft.integer_products import dynamic_quantize_lstm
from onnx2jax.ops.microsoft.normalisation import (
    embed_layer_normalization,
    group_norm,
    quantised_embed_layer_normalization,
    skip_group_norm,
)
from onnx2jax.ops.nn import normalisation, recurrent, training
from onnx2jax.runtime.tags.padding import base, generic, shapes
from onnx2jax.runtime.tags.padding.base import (
    NoRule,
    knowing,
    listed_sizes,
    require_fixed,
    rule,
    run_padded,
    with_real_mask,
)

_NO_LABEL = -(2**31)


@rule(reductions.arg_max, reductions.arg_min)
def _arg_extreme(call: Call) -> list[Value]:
    (y,), length = generic.follow(call), call.args[0].shape[call.get("axis")]
    if not isinstance(length, Size):
        return [y]
    call.ctx.require(length > 0, "the axis is empty")
    # The padding can tie with the last real item.
    return [sized(jnp.minimum(untagged(with_padding(y)), length.value - 1), y.shape)]


@rule(reductions.top_k)
def _top_k(call: Call) -> list[Value]:
    """Ties go to the lower index, so a real item beats the padding."""
    x, (k,), sizes = call.args[0], listed_sizes(call, "k"), list(call.args[0].shape)
    axis = normalise(call.get("axis"), x.ndim)
    if not varies(k, sizes[axis]):
        raise NoRule
    call.ctx.require((k >= 0) * (k <= sizes[axis]), "k is negative, or larger than the axis")
    worst, length = (lowest if call.get("largest") else highest)(x.dtype), padded_size(sizes[axis])
    sizes[axis] = least(k, length)
    return [sized(y, sizes) for y in run_padded(call, filled(x, worst), k=padded_size(sizes[axis]))]


@rule(
    normalisation.batch_normalization,
    normalisation.instance_normalization,
    normalisation.group_normalization,
    normalisation.mean_variance_normalization,
    normalisation.mean_variance_before_opset_9,
    group_norm,
    skip_group_norm,
)
def _normalise_channels(call: Call) -> list[Value]:
    x, skip = call.args[0], call.given("skip")
    if not isinstance(x, PaddedTensor):
        raise NoRule
    with contextlib.suppress(NoRule):
        return generic.follow(call)
    if call.op.function is normalisation.batch_normalization and call.rank("mean") == 1 and axes_of(call):
        # tf2onnx writes a layer norm so, with a channel for each token.
        labels = [f"axis {axis}" for axis in range(x.ndim)]
        return run_labelled(call, Axes([labels, *[labels[1:2]] * 4], [labels], strict=labels))
    if call.op.learns:  # it has weights for each channel, or with `spatial=0` for each position
        require_fixed(x.shape[-1 if call.get("channels_last") else min(1, x.ndim - 1)])
        require_fixed(*x.shape[1 : 1 + call.rank("mean")])
    changed = {}
    if skip is not None:
        changed["skip"] = filled(
            base.stretched(call, skip, [x.shape[0], *(x if skip.ndim > 2 else skip).shape[1:]]), 0
        )
    array = x.filled(0)
    array = untagged(array) if isinstance(call.op.axes, Along) else array  # else its axes would be renumbered
    y, *others = run_padded(with_real_mask(call, x), array, **changed)
    return [sized(y, x.shape), *(others if skip is None else [sized(own, x.shape) for own in others])]


@rule(normalisation.layer_normalization, normalisation.rms_normalization)
def _normalise_last_axes(call: Call) -> list[Value]:
    x = call.args[0]
    first = normalise(call.get("axis"), x.ndim)
    if not varies(*x.shape[first:]):
        raise NoRule
    for weight in filter(rank_of, call.args[1:]):
        require_fixed(
            *(size for size, own in zip(x.shape[::-1], weight.shape[::-1], strict=False) if own != 1)
        )
    call = knowing(call, {"count": product(x.shape[first:])})
    y, *statistics = run_padded(with_real_mask(call, x), x.filled(0))
    return [sized(y, x.shape), *(sized(own, [*x.shape[:first], *own.shape[first:]]) for own in statistics)]


def run_labelled(call: Call, axes: Axes, **changed: object) -> list[Value]:
    """For an operator that ignores zeros along these axes, or that reads their true sizes by label."""
    sizes = generic.shared_sizes(call, axes)
    outputs = run_padded(knowing(call, sizes), *zero_filled(call, axes, sizes), **changed)
    return generic.results(outputs, axes, sizes)


def zero_filled(call: Call, axes: Axes, sizes: generic.Sizes) -> list[Value]:
    def operand(index: int, x: Tensor) -> Tensor:
        wanted = generic.by_label([axes.of_input(index, axis) for axis in range(x.ndim)], x, sizes)
        return filled(base.stretched(call, x, wanted), 0)

    return [operand(index, x) if isinstance(x, PaddedTensor) else x for index, x in enumerate(call.args)]


@rule(recurrent.rnn, recurrent.gru, recurrent.lstm, dynamic_quantize_lstm)
def _recur(call: Call) -> list[Value]:
    """The state holds still in the padding, so a backward pass starts at the last real frame."""
    x, lengths = call.args[0], call.given("sequence_lens")
    if x.ndim != 3:
        raise NoRule
    is_batch_first = call.get("layout")
    frames, state = (["batch", "time"], ["batch"]) if is_batch_first else (["time", "batch"], [None, "batch"])
    inputs = labelled(call, x=frames, sequence_lens=["batch"], initial_h=state, initial_c=state)
    axes = Axes(inputs, [frames if is_batch_first else ["time", None, "batch"], state])
    sizes = dict(zip(frames, x.shape, strict=False)) | generic.shared_sizes(call, axes)
    time, batch = sizes["time"], sizes["batch"]
    if lengths is None:
        real = sized(jnp.ones(list(map(padded_size, (time, batch))), bool), [time, batch])
        return run_labelled(call, axes, sequence_lens=filled(real, False))
    if varies(time):
        call.ctx.require(
            untagged(filled(lengths, 0)) <= true_size(time), "a length exceeds that of the input"
        )
    return run_labelled(call, axes)


@rule(embed_layer_normalization, quantised_embed_layer_normalization)
def _embed(call: Call) -> list[Value]:
    tokens = ["batch", "time"]
    inputs = labelled(call, input_ids=tokens, segment_ids=tokens, mask=tokens, position_ids=tokens)
    return run_labelled(call, Axes(inputs, [tokens, ["batch"], tokens]))


@rule(training.negative_log_likelihood, training.softmax_cross_entropy)
def _loss(call: Call) -> list[Value]:
    """The labels in the padding are ignored ones."""
    scores, labels = call.args[:2]
    if scores.ndim < 2:
        raise NoRule
    require_fixed(scores.shape[1])
    sizes = [scores.shape[0], *scores.shape[2:]]
    ignored = _NO_LABEL if call.get("ignore_index") is None else call.get("ignore_index")
    labels = filled(base.matched(call, labels, sizes), ignored)
    loss, *logs = run_padded(call, filled(scores, 0), labels, ignore_index=ignored)
    return [sized(loss, sizes) if loss.ndim else loss, *(sized(y, scores.shape) for y in logs)]


@rule(experts.mixture_of_experts, experts.quantised_mixture_of_experts)
def _route(call: Call) -> list[Value]:
    x, logits = call.args[:2]
    require_fixed(x.shape[-1], logits.shape[-1])
    tokens = product(x.shape[:-1])
    rows = shapes.reshaped(x, [tokens, x.shape[-1]])
    scores = base.matched(call, logits, [tokens, logits.shape[-1]])
    (y,) = run_padded(call, filled(rows, 0), filled(scores, 0))
    return [shapes.reshaped(sized(y, rows.shape), x.shape)]
