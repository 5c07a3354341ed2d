"""Conditions that only a running program can test."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from onnx2jax.core import flow
from onnx2jax.core.values import Array, concrete, is_tracer
from onnx2jax.errors import InvalidInput

FAILED_CHECK = "onnx2jax check failed: "


@dataclass(eq=False)
class Checks:
    """Collects the conditions of a stage, which gives them out with its results.

    `is_bucketed` says that the stage runs in a plain call, in place of an exact program. It then has no
    derivative, and if a condition fails, the exact program runs after all.
    """

    is_bucketed: bool = False
    messages: list[str] = field(default_factory=list)
    flags: list[Array] = field(default_factory=list)
    trace: object = field(default_factory=get_opaque_trace_state)

    @property
    def are_at_hand(self) -> bool:
        """False in a traced loop or branch, which no value can leave on the side."""
        return bool(get_opaque_trace_state() == self.trace)

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Array]]:
        """Collects the flags of a traced loop or branch, which must hand them out with its results."""
        outer = self.messages, self.flags, self.trace
        self.messages, self.flags, self.trace = [], [], get_opaque_trace_state()
        try:
            yield self.flags
        finally:
            self.messages, self.flags, self.trace = outer


def enforce(flags: Array, messages: Sequence[str]) -> None:
    """Raises the message of the first false flag: at once if they are concrete, else as the program runs."""
    if is_tracer(flags):
        flags = _for_all_items(flags)
    if (content := concrete(flags)) is not None:
        if not content.all():
            raise InvalidInput(messages[int(content.argmin())])
        return
    # JAX logs a callback's traceback and then raises it too. For a failed check, once is enough.
    logging.getLogger(jax.debug.callback.__module__).addFilter(_is_news)
    # To raise is a side effect, which a debug callback may have and a pure one may not.
    fail = partial(_fail, tuple(messages))
    flow.cond(flags.all(), lambda: None, lambda: jax.debug.callback(fail, flags))


@jax.custom_batching.custom_vmap
def _for_all_items(flags: Array) -> Array:
    """Under `vmap` too there is one set of flags, so the callback stays in a branch that does not run."""
    return flags


@_for_all_items.def_vmap
def _across_the_batch(axis_size: int, is_batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return _for_all_items(jnp.all(flags, 0)), False


def _fail(messages: Sequence[str], flags: Array) -> None:
    if not np.all(flags):
        raise InvalidInput(FAILED_CHECK + messages[int(np.argmin(flags))])


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and FAILED_CHECK in str(record.exc_info[1]))
