"""A portable function, and the variants that stand in for it on one platform."""

from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from onnx2jax.core import Context
from onnx2jax.kernels.native.library import chosen_library

NATIVE = "native"
"""In place of a platform: the CPU, with native kernels. These variants come before the CPU's others."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Kernel(Generic[Arguments, Result]):
    """Decorates the portable form. A variant has its parameters, and the same result up to rounding."""

    def __init__(self, portable: Callable[Concatenate[Context, Arguments], Result]) -> None:
        self.portable = portable
        self.variants: list[tuple[str, Callable[..., object], Callable[..., Result]]] = []

    def variant(
        self, platform: str, when: Callable[..., object] = lambda *_, **__: True
    ) -> Callable[[Callable[Concatenate[Context, Arguments], Result]], Callable[..., Result]]:
        """`when` gets the arguments after the context. The first variant that applies is taken."""

        def register(function: Callable[..., Result]) -> Callable[..., Result]:
            self.variants.append((platform, when, function))
            return function

        return register

    def __call__(self, ctx: Context, /, *args: Arguments.args, **options: Arguments.kwargs) -> Result:
        for wanted in _platforms(ctx):
            for platform, applies, function in self.variants:
                if platform == wanted and applies(*args, **options):
                    return function(ctx, *args, **options)
        return self.portable(ctx, *args, **options)


def _platforms(ctx: Context) -> tuple[str, ...]:
    if ctx.settings.platform == "cpu" and not ctx.is_portable and chosen_library():
        return NATIVE, "cpu"
    return (ctx.settings.platform,)
