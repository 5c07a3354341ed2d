"""A loop with an early exit that can be differentiated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from onnx2jax.core import Array, Value, flow
from onnx2jax.errors import NotStatic

Values: TypeAlias = list[Value]
LoopState: TypeAlias = tuple[Array, Array, Values, list[Array | None]]
"""The number of trips done, the last condition, the state, and the buffers of the scan outputs."""


@dataclass(frozen=True)
class TracedBody:
    """A traced body, `(index, live, state) -> (more, state, rows)`, with its captured values apart."""

    jaxpr: Jaxpr
    captured: list[Array]
    tree: jax.tree_util.PyTreeDef

    @classmethod
    def of(cls, function: Callable[..., object], *example: Array | Values) -> tuple["TracedBody", Values]:
        """The step, and the shapes of its rows."""
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
        return cls(closed.jaxpr, list(closed.consts), jax.tree.structure(shapes)), shapes[2]

    def __call__(self, index: Array, live: Array, state: Values) -> tuple[Array, Values, Values]:
        results = jax.core.eval_jaxpr(self.jaxpr, self.captured, index, live, *jax.tree.leaves(state))
        return jax.tree.unflatten(self.tree, results)


def while_loop(
    step: TracedBody, state: Values, go: Array, limit: Array, capacity: int | None, rows: Values, label: str
) -> LoopState:
    """Runs at most `limit` trips, and at most `capacity`, which also sizes the buffers for `rows`."""

    def is_live(done: Array, more: Array, limit: Array) -> Array:
        return more & (done < (limit if capacity is None else jnp.minimum(limit, capacity)))

    def by_while(captured: list[Array], state: Values, go: Array, limit: Array) -> LoopState:
        def trip(carry: LoopState) -> LoopState:
            done, more, old, buffers = carry
            more, new, row = replace(step, captured=captured)(done, is_live(done, more, limit), old)
            return done + 1, more, new, jax.tree.map(lambda buffer, y: buffer.at[done].set(y), buffers, row)

        buffers = jax.tree.map(lambda y: jnp.zeros((capacity, *y.shape), y.dtype), rows)
        start = jnp.zeros((), limit.dtype), go, state, buffers
        return start if capacity == 0 else flow.while_loop(lambda c: is_live(c[0], c[1], limit), trip, start)

    def by_scan(captured: list[Array], state: Values, go: Array, limit: Array) -> LoopState:
        # A skipped trip is a branch not taken: masking its result would let its NaN into the gradient.
        @jax.checkpoint
        def trip(carry: tuple[Array, Array, Values], _: None) -> tuple[tuple[Array, Array, Values], Values]:
            done, more, old = carry
            live = is_live(done, more, limit)
            blank = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), rows)
            body = replace(step, captured=captured)
            more, new, row = flow.cond(live, lambda: body(done, live, old), lambda: (more, old, blank))
            return (done + live, more, new), row

        carry, buffers = flow.scan(trip, (jnp.zeros((), limit.dtype), go, state), length=capacity)
        return *carry, buffers

    run = jax.custom_jvp(by_while)

    @run.defjvp
    def differentiate(primals: Sequence[object], tangents: Sequence[object]) -> tuple[LoopState, LoopState]:
        if capacity is not None:
            return jax.jvp(by_scan, primals, tangents)
        results, slopes = jax.jvp(by_while, primals, tangents)
        return results, jax.tree.map(
            lambda t: t if t.dtype == jax.float0 else _forward_only.bind(t, label=label), slopes
        )

    return run(step.captured, state, go, limit)


def _refuse_reverse_mode(cotangent: Array, value: object, *, label: str) -> NoReturn:
    raise NotStatic(
        f"{label} has no static limit on its trips, so it has no reverse-mode gradient. "
        "Give it one with compile(..., bounds={name: trips}), or use forward mode."
    )


# The identity on a tangent. JAX's own error for a reversed while_loop would not say what to do.
_forward_only = Primitive("onnx2jax_forward_only")
_forward_only.def_impl(lambda x, *, label: x)
_forward_only.def_abstract_eval(lambda x, *, label: x)
ad.deflinear2(_forward_only, _refuse_reverse_mode)
batching.defvectorized(_forward_only)
mlir.register_lowering(_forward_only, lambda _, x, *, label: [x])
