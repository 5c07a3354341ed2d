"""Reflected starts, at the least delay.

A reflection puts later frames before the first, so its layer must wait for them. A plain plan keeps that
delay for ever, and the delays of several layers add up. Instead, the first few chunks can be taken as one
long step, in which nothing waits. Its state then passes to a plan that has no such delay.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from onnx2jax.core import Array, Namespace
from onnx2jax.core.values import Weights
from onnx2jax.errors import Error
from onnx2jax.pulse.plan import Arrays, Plan, State, StepResult, layout_mark, zeros_of
from onnx2jax.pulse.ports import Fact


@dataclass(frozen=True)
class Phases:
    """`opening` takes the first `steps` chunks at once, and `steady` all the others."""

    opening: Plan
    steady: Plan
    steps: int


def phases_of(plan: Plan) -> Phases:
    """With no reflected start, or a state that cannot be passed on, both phases are the plan itself."""
    alone = Phases(plan, plan, 1)
    if plan.opening_steps == 1:
        return alone
    try:
        steady = plan.with_chunks(1, under_way=True)
        opening = plan.with_chunks(steady.opening_steps, under_way=True)
    except Error:  # the longer chunk is past some limit of the model
        return alone
    if opening.opening_steps > 1 or opening.state_types["layout"] != steady.state_types["layout"]:
        return alone
    return Phases(opening, steady, steady.opening_steps)


def at_least_delay(plan: Plan, phases: Phases) -> Plan:
    """The plan for `step`, whose delay is fixed. Phases make it larger, so they must gain something."""
    if phases.steps == 1:
        return plan
    phased = PhasedPlan(phases)
    gains = [plan.outputs[name].delay - fact.delay for name, fact in phased.outputs.items()]
    return phased if min(gains) >= 0 < max(gains) else plan


class PhasedPlan(Plan):
    """Holds the first chunks back for the opening step, and gives out its frames a step's worth at a time."""

    def __init__(self, phases: Phases) -> None:
        steady, self._phases = phases.steady, phases
        vars(self).update(vars(steady))  # its facts are the steady plan's, but for the delays
        vars(self).pop("state_types")
        self.outputs, self.delays = dict(steady.outputs), dict(steady.delays)
        for (name, fact), length in zip(steady.outputs.items(), steady.lengths, strict=True):
            if length is not None:
                self.outputs[name] = replace(fact, delay=max(fact.delay, (phases.steps - 1) * length.rate))
                self.delays[length] = max(self.delays[length], self.outputs[name].delay)
        inputs = self.input_lengths[self.fastest]
        self.delays[inputs] = max(self.delays[inputs], (phases.steps - 1) * self.size)
        self.state_bytes += sum(x.nbytes for x in jax.tree.leaves(self._empty_queues(np)))
        self._make_programs()

    def untuned(self) -> Plan:
        plan, phases = copy.copy(self), self._phases
        plan._phases = Phases(phases.opening.untuned(), phases.steady.untuned(), phases.steps)
        plan.counter = plan._phases.steady.counter
        return plan

    def _empty_queues(self, xp: Namespace) -> dict[str, dict[str, Array]]:
        steady, held_chunks = self._phases.steady, self._phases.steps - 1
        lags = {name: x.delay - steady.outputs[name].delay for name, x in self.outputs.items() if x.size}
        return {
            "inputs": {
                name: x.zeros(xp, held_chunks * self.sizes[name]) for name, x in self.streamed.items()
            },
            "outputs": {name: self.outputs[name].zeros(xp, lag) for name, lag in lags.items()},
        }

    def first_state(self, weights: Weights, fixed: Arrays) -> State:
        steady, queues = self._phases.steady, self._empty_queues(jnp)
        state = steady.first_state(weights, fixed)
        if not steady._tuned:  # a saved step has 64 bits where the plan's facts may have 32
            _, frames = jax.eval_shape(steady.next_state, weights, state, zeros_of(self.streamed), 0)
            types = {name: y.dtype for name, y in zip(self.outputs, frames, strict=True)}
            queues["outputs"] = {name: x.astype(types[name]) for name, x in queues["outputs"].items()}
        return state | {"queues": queues, "layout": layout_mark(state["layout"], self.size)}

    def next_state(self, weights: Weights, state: State, chunk: Arrays, valid: Array) -> StepResult:
        opening, steady, last = self._phases.opening, self._phases.steady, self._phases.steps - 1
        clock, count = self.counter.tick(state["clock"], valid)
        queues = state["queues"]
        inputs = {name: _joined(x, queues["inputs"][name], chunk[name]) for name, x in self.streamed.items()}

        # Until its phase begins, the steady plan sees an empty stream, so it computes nothing harmful.
        idle = state | {"clock": jnp.where(clock.index > last, state["clock"], 0)}
        stepped, frames = steady.next_state(weights, idle, chunk, valid)
        lines = {
            name: _joined(fact, queues["outputs"][name], jnp.where(clock.index > last, y, jnp.zeros_like(y)))
            if fact.size
            else y
            for (name, fact), y in zip(self.outputs.items(), frames, strict=True)
        }
        usual = stepped["buffers"], lines

        def open_up() -> tuple[Arrays, Arrays]:
            first = steady.first_state(weights, state["fixed"])
            opened, frames = opening.next_state(weights, first, inputs, clock.total)
            own = {
                name: fact.frames(y, -fact.length_of(lines[name]), None) if fact.size else y
                for (name, fact), y in zip(self.outputs.items(), frames, strict=True)
            }
            choose = partial(jnp.where, clock.index == last)
            return jax.tree.map(choose, (opened["buffers"], own), usual)

        buffers, ready = jax.lax.cond(_in_any_row(clock.index == last), open_up, lambda: usual)
        queues = {
            "inputs": {
                name: x.frames(inputs[name], self.sizes[name], None) for name, x in self.streamed.items()
            },
            "outputs": {
                name: x.frames(ready[name], x.size, None) for name, x in self.outputs.items() if x.size
            },
        }
        outputs = [
            x.frames(ready[name], 0, x.size) if x.size else ready[name] for name, x in self.outputs.items()
        ]
        state = state | {"clock": count, "buffers": buffers, "queues": queues}
        return state, steady.if_sound(clock, outputs)


def _joined(fact: Fact, earlier: Array, later: Array) -> Array:
    return jnp.concatenate([earlier, later], fact.axis or 0)


@custom_vmap
def _in_any_row(truth: Array) -> Array:
    """Under `vmap`, a condition that differs between rows would run both branches in every step."""
    return truth


@_in_any_row.def_vmap
def _any_of_rows(rows: int, batched: Sequence[bool], truths: Array) -> tuple[Array, bool]:
    return _in_any_row(truths.any()), False
