"""`jax.lax`'s control flow, for use in operators: these forms also work inside `jax.shard_map`.

There, a value's type says along which mesh axes it varies, and a loop's state or the two sides of
a branch must agree on that. A state that starts as zeros does not, until it is cast.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def scan(step: Callable[[Any, Any], Any], state: Any, xs: Any = None, **options: Any) -> Any:
    if not _in_shard_map():
        return jax.lax.scan(step, state, xs, **options)
    blank = jax.tree.map(lambda x: x.sum(0, x.dtype), xs)  # of one row's type, even if there is none
    state = _settled(state, lambda old: step(old, blank)[0])

    def matched(old: Tree, x: object) -> tuple[Tree, object]:
        new, y = step(old, x)
        return _varying_like(new, old), y

    return jax.lax.scan(matched, state, xs, **options)


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    if not _in_shard_map():
        return jax.lax.while_loop(goes_on, step, state)

    # Where the number of trips varies, so does everything that they compute.
    state = _settled(state, lambda old: _all_varying(step(old), _axes(goes_on(old))))
    return jax.lax.while_loop(goes_on, lambda old: _varying_like(step(old), old), state)


def fori_loop(start: int, stop: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if not _in_shard_map():
        return jax.lax.fori_loop(start, stop, step, state)
    state = _settled(state, lambda old: step(jax.numpy.asarray(start), old))
    return jax.lax.fori_loop(start, stop, lambda i, old: _varying_like(step(i, old), old), state)


def cond(chosen: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if not _in_shard_map():
        return jax.lax.cond(chosen, then, otherwise)
    axes = _axes(chosen).union(*_result_axes(then), *_result_axes(otherwise))
    return jax.lax.cond(chosen, lambda: _all_varying(then(), axes), lambda: _all_varying(otherwise(), axes))


def varying_alike(tree: Tree) -> Tree:
    """For the operands of a primitive of our own, which must vary along the same axes."""
    if not _in_shard_map():
        return tree
    return _all_varying(tree, frozenset().union(*map(_axes, jax.tree.leaves(tree))))


def _in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _axes(x: object) -> frozenset[object]:
    return jax.typeof(x).manual_axis_type.varying


def _result_axes(function: Callable[..., object], *args: object) -> list[frozenset[object]]:
    results: list[Any] = jax.make_jaxpr(function)(*args).out_avals
    return [result.manual_axis_type.varying for result in results]


def _varying(x: Tree, axes: frozenset[object]) -> Tree:
    missing = tuple(sorted(axes - _axes(x), key=str))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def _all_varying(tree: Tree, axes: frozenset[object]) -> Tree:
    return jax.tree.map(lambda x: _varying(x, axes), tree)


def _varying_like(tree: Tree, like: object) -> Tree:
    return jax.tree.map(lambda x, other: _varying(x, _axes(other)), tree, like)


def _settled(state: Tree, step: Callable[[Tree], object]) -> Tree:
    """`state`, varying along every axis that it will after any number of steps."""
    while True:
        leaves, tree = jax.tree.flatten(state)
        pairs = list(zip(leaves, _result_axes(step, state), strict=False))
        if all(axes <= _axes(x) for x, axes in pairs) or len(pairs) < len(leaves):
            return state
        state = jax.tree.unflatten(tree, [_varying(x, axes) for x, axes in pairs])
