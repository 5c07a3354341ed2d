"""A portable function, and the variants that stand in for it on one platform."""

from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from onnx2jax.core import Context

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
        for platform, applies, function in self.variants:
            if platform == ctx.settings.platform and applies(*args, **options):
                return function(ctx, *args, **options)
        return self.portable(ctx, *args, **options)
