"""Runs a program on the thread that calls it.

XLA hands all but the tiniest CPU programs to another thread. Waking that one, and then the caller, takes
longer than a small model does. JAX asks for no hand-over if a program holds a host callback, so these
programs hold one, which they never call.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from onnx2jax.core.values import surely_at_most

T = TypeVar("T")

_SMALL_INPUTS, _SMALL_WEIGHTS = 2**16, 2**20  # items
_CACHES_CALLBACKS = jax.__version_info__ >= (0, 12)


def is_small(inputs: object, weights: object) -> bool:
    """Whether a call is likely to be so short that the caller gains nothing by going on meanwhile."""
    return surely_at_most(_items(inputs), _SMALL_INPUTS) and surely_at_most(_items(weights), _SMALL_WEIGHTS)


def _items(tree: object) -> int:
    return sum(getattr(x, "size", 1) for x in jax.tree.leaves(tree))


def inline(function: Callable[..., T]) -> Callable[..., T]:
    """The function, to be jitted as a program of its own. No transformation can pass through it."""

    def stage(*arguments: object) -> T:
        leaves, structure = jax.tree.flatten(function(*arguments))
        return jax.tree.unflatten(structure, [*map(_inline_p.bind, leaves[:1]), *leaves[1:]])

    return stage


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, x: ir.Value) -> Sequence[ir.Value]:
    # An older JAX would leave the program out of its persistent cache, which saves more.
    is_cached = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    is_alone = getattr(ctx.module_context.axis_context, "num_devices", None) == 1
    if is_alone and (_CACHES_CALLBACKS or not is_cached):
        ctx.module_context.add_host_callback(lambda: None)
    return [x]


_inline_p = Primitive("onnx2jax_inline")
_inline_p.def_impl(lambda x: x)
_inline_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_inline_p, lambda ctx, x: [x])
mlir.register_lowering(_inline_p, _lower_for_cpu, platform="cpu")
