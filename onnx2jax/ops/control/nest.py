"""Keeps count of the work on bodies that lie inside one another, where each level can multiply it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from onnx2jax import limits
from onnx2jax.core import Context


@dataclass
class History:
    """What has happened to one node since the outermost node around it began to be traced."""

    is_nested: bool
    traces: int = 0
    failures: int = 0
    """How often in a row its body could not be traced as a loop."""
    blocked_by: str | None = None
    """Why it could not be unrolled either, the last time."""

    def count_trace(self) -> None:
        self.traces += 1
        if self.is_nested:
            limits.enforce(self.traces, limits.NESTED_TRACES, "traces of one body inside unrolled loops")


_NEST: ContextVar[dict[tuple[str, ...], History] | None] = ContextVar("nest", default=None)


@contextlib.contextmanager
def in_nest(ctx: Context) -> Iterator[History]:
    """Around the tracing of a node's body. A node that the host runs starts no nest: its trips are real."""
    nest = _NEST.get()
    if nest is not None:
        yield nest.setdefault(tuple(ctx.outputs), History(is_nested=True))
        return
    token = _NEST.set(None if ctx.on_host else {})
    try:
        yield History(is_nested=False)
    finally:
        _NEST.reset(token)
