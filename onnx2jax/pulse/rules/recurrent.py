"""RNN, GRU and LSTM along time."""

import jax.numpy as jnp

from onnx2jax.core import Call
from onnx2jax.core.tagged import untagged
from onnx2jax.core.values import traced
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.nn.recurrent import gru, lstm, rnn
from onnx2jax.pulse.dispatch import mixing
from onnx2jax.pulse.step import Step, select
from onnx2jax.pulse.timed import Running, Signal, Sizes


@mixing(rnn, gru, lstm)
def recurrent(step: Step, call: Call, x: Signal) -> list[Signal | Running] | None:
    layout = call.get("layout")
    if x.axis != layout:
        return None
    if call.get("direction") != "forward":
        raise NotStreamable("it runs backward along time, so its first result needs the last frame")
    step.prime(x)
    batch = x.shape[1 - layout]
    names = ["initial_h", "initial_c"] if call.op.function is lstm else ["initial_h"]
    hidden = step.recall("hidden size", lambda: call.given("r").shape[2])
    zeros = jnp.zeros((batch, 1, hidden) if layout else (1, batch, hidden), x.dtype)
    states = [step.slot(name, zeros if (given := call.given(name)) is None else given) for name in names]
    active, lengths = step.real(x.span)[:, None], call.given("sequence_lens")
    if isinstance(lengths, Sizes):
        if not step.timeline.holds(lengths.values == x.length.values):
            raise NotStreamable(
                "there is no rule for sequence_lens that follow from the length and differ from it"
            )
    elif lengths is not None:
        step.counted.add(x.length)
        active &= step.offsets(x.span)[:, None] < traced(untagged(lengths))
    current = {name: state.value for name, state in zip(names, states, strict=True)}
    y, *finals = call(x.array, sequence_lens=active, **current)
    for state, final in zip(states, finals, strict=True):
        state.value = final
    if lengths is not None and not isinstance(lengths, Sizes):
        y = jnp.where(active.T[..., None, None] if layout else active[:, None, :, None], y, 0)
        finals = [select(traced(untagged(lengths)) > 0, 1 - layout, final, 0) for final in finals]
    return [step.signal(y, layout, x.length, x.delay), *(Running(final, call.ctx.label) for final in finals)]
