"""Derivative rules of our own."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from onnx2jax.core.values import Array

Rule = TypeVar("Rule", bound=Callable[..., Any])


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Broadcasting and weak types as operators are written for, whatever the caller's options are."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def jvp_of(function: jax.custom_jvp[Any], *, symbolic_zeros: bool = False) -> Callable[[Rule], Rule]:
    """`function.defjvp`. JAX runs a rule long after the model was traced, under the caller's options."""

    def define(rule: Rule) -> Rule:
        @functools.wraps(rule)
        def with_our_options(*args: object) -> Any:
            with standard_promotion():
                return rule(*args)

        function.defjvp(with_our_options, symbolic_zeros=symbolic_zeros)
        return rule

    return define


@jax.custom_jvp
def straight_through(smooth: Array, value: Array) -> Array:
    """`value`, with the derivative of `smooth`."""
    return value


@jvp_of(straight_through)
def _straight_through_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return straight_through(*primals), tangents[0]


def differentiated_as(exact: Callable[..., Array], smooth: Callable[..., Array], *args: object) -> Array:
    """`exact(*args)` with the derivative of `smooth`, which is traced only for a derivative.

    Neither function may close over a traced value.
    """
    function = jax.custom_jvp(exact)

    @jvp_of(function)
    def jvp(primals: tuple[object, ...], tangents: tuple[object, ...]) -> tuple[Array, Array]:
        return function(*primals), jax.jvp(smooth, primals, tangents)[1]

    return function(*args)
