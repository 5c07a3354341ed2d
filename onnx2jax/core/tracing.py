"""Tells a plain call from one under a JAX transformation."""

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_top_level() -> bool:
    return bool(get_opaque_trace_state() == _TOP_LEVEL)
