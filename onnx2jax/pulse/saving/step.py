"""A plan's step as expressions, on a state that starts as zeros."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from onnx2jax.core import Array
from onnx2jax.core.call import intercepted
from onnx2jax.core.derivatives import standard_promotion
from onnx2jax.pulse.plan import Plan, State
from onnx2jax.pulse.saving import elementwise, layout, sums  # noqa: F401 (they register their rules)
from onnx2jax.pulse.saving.glue import content_of, unbroadcast
from onnx2jax.pulse.saving.jaxprs import Translator
from onnx2jax.pulse.saving.nodes import Edge, placeholder
from onnx2jax.pulse.saving.spellings import Speller
from onnx2jax.pulse.saving.writing import edges_behind

VALID = "valid"


@dataclass(frozen=True)
class SavedStep:
    """`real` has the masks by output. `state` has each part's name, its input and its next value."""

    inputs: dict[str, Edge]
    valid: Edge
    outputs: dict[str, Edge]
    real: dict[str, Edge]
    state: list[tuple[str, Edge, Edge]]


def trace_step(plan: Plan, weights: Mapping[str, np.ndarray], opsets: Mapping[str, int]) -> SavedStep:
    """With x64 on, every tensor has the type that the file gives it."""
    with jax.enable_x64(True), standard_promotion():
        return _Tracing(plan.untuned(), weights, opsets).step()


class _Tracing:
    def __init__(self, plan: Plan, weights: Mapping[str, np.ndarray], opsets: Mapping[str, int]) -> None:
        self.plan, self.g = plan, Translator()
        self.speller = Speller(opsets, plan.source.program)
        self.weights = {name: Edge(x.shape, x.dtype, x, name=name) for name, x in weights.items()}
        self.inputs = {name: placeholder(x.shape, x.dtype) for name, x in plan.inputs.items()}
        self.fixed = {name: self.inputs[name] for name, x in plan.inputs.items() if x.axis is None}
        self.started = placeholder((), bool)

    def step(self) -> SavedStep:
        plan, valid = self.plan, placeholder((), np.int64)
        paths, structure = jax.tree.flatten_with_path(self._first_state())
        stored = [placeholder(x.shape, x.dtype) for _, x in paths]
        initial = [x for _, x in paths]
        state = jax.tree.unflatten(structure, self._resumed(stored, initial))
        chunk = {name: x for name, x in self.inputs.items() if name not in self.fixed}
        share = Fraction(plan.size, plan.first_size)

        def step(weights: dict[str, Array], state: State, chunk: dict[str, Array], valid: Array) -> object:
            if share != 1:
                valid = jnp.clip(valid, 0, plan.first_size) * share.numerator // share.denominator
            state, outputs = plan.next_state(weights, state, chunk, valid)
            return {"state": _without_fixed(state), "outputs": outputs, "real": plan.real_frames(state)}

        _, result = self._translated(step, self.weights, state | {"fixed": self.fixed}, chunk, valid)
        after, outputs, real = result["state"], result["outputs"], result["real"]
        names, kept = plan.source.program.graph.outputs, []
        for (path, first), old, new in zip(paths, stored, jax.tree.leaves(after), strict=True):
            if old.size:
                kept.append((_state_name(path), old, self._offset(new, first) if _is_offset(first) else new))
        results = [*outputs, *filter(None, real), *(new for _, _, new in kept)]
        if any(self.started in y.bound for y in results):
            kept.append(("started", self.started, self.g.constant(True)))
        masks = {name: mask for name, mask in zip(names, real, strict=True) if mask is not None}
        return SavedStep(self.inputs, valid, dict(zip(names, outputs, strict=True)), masks, kept)

    def _translated(self, function: Callable[..., object], *args: object) -> tuple[ClosedJaxpr, State]:
        """The arguments and the result are pytrees of edges, the latter a dict."""
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        with intercepted(self.speller):
            jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*types)
        return jaxpr, jax.tree.unflatten(jax.tree.structure(result), self.g.run(jaxpr, jax.tree.leaves(args)))

    def _first_state(self) -> State:
        """What does not depend on the fixed inputs is computed now."""
        args = self.weights, self.fixed
        jaxpr, state = self._translated(lambda *given: _without_fixed(self.plan.first_state(*given)), *args)
        leaves, structure = jax.tree.flatten(state)
        if places := [index for index, x in enumerate(leaves) if not x.bound and content_of(x) is None]:
            edges = jax.tree.leaves(args)
            given = [np.zeros(x.shape, x.dtype) if x.content is None else x.content for x in edges]
            compute = jax.jit(lambda *xs: [y for i, y in enumerate(jaxpr_as_fun(jaxpr)(*xs)) if i in places])
            for index, y in zip(places, compute(*given), strict=True):
                leaves[index] = self.g.constant(y)
        return jax.tree.unflatten(structure, leaves)

    def _resumed(self, stored: Sequence[Edge], initial: Sequence[Edge]) -> list[Edge]:
        """The plan's state from the file's. Priming, which is a loop, runs in the first step alone."""
        g, state, primed = self.g, list(stored), []
        for index, (x, first) in enumerate(zip(stored, initial, strict=True)):
            if not x.size:
                state[index] = first
            elif _is_offset(first):
                state[index] = self._offset(x, first)
            elif any(y.node and y.node.bodies for y in edges_behind([first])):
                primed.append(index)
            elif not unbroadcast(first).is_all(0):
                state[index] = g.where(self.started, x, first)
        chosen = g.choose(self.started, [stored[i] for i in primed], [initial[i] for i in primed])
        for index, x in zip(primed, chosen, strict=True):
            state[index] = x
        return state

    def _offset(self, x: Edge, first: Edge) -> Edge:
        """An exclusive or with the first value is its own inverse, and cannot overflow."""
        return x if unbroadcast(first).is_all(0) else elementwise.plain(self.g, "xor", x, first)


def _is_offset(first: Edge) -> bool:
    """Counters need no flag, so most steps have none."""
    return first.dtype.kind in "ib" and content_of(first) is not None


def _without_fixed(state: State) -> State:
    return {key: value for key, value in state.items() if key != "fixed"}


def _state_name(path: Sequence[object]) -> str:
    words = re.findall(r"[A-Za-z0-9]+", jax.tree_util.keystr(tuple(path)))
    return "_".join(words[words[:1] == ["buffers"] :]) or "part"
