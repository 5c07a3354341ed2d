"""Refusals with the facts that the search for a chunk size and for the inputs' rates needs."""

from dataclasses import dataclass, field, replace

from onnx2jax.errors import NotStreamable

BAKED = "it has the length baked in. Export the model with a dynamic time axis"


@dataclass(eq=False)
class Refusal(NotStreamable):
    """`nodes_passed` says how far into the graph the walk got."""

    message: str
    nodes_passed: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__init__(self.message)


@dataclass(eq=False)
class Misfit(Refusal):
    """The graph would stream with chunks `factor` times as long."""

    factor: int = 1


@dataclass(eq=False)
class Uneven(Refusal):
    """Two tensors meet that have these frames in a step."""

    rates: tuple[int, int] = (1, 1)


def reworded(refusal: NotStreamable, message: str, nodes_passed: int = 0) -> Refusal:
    facts = refusal if isinstance(refusal, Refusal) else Refusal(message)
    return replace(facts, message=message, nodes_passed=nodes_passed)
