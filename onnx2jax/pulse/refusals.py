"""Refusals with the facts that the search for a chunk size and for the inputs' rates needs."""

from dataclasses import dataclass, field, replace

from onnx2jax.core import Operator
from onnx2jax.errors import NotStreamable
from onnx2jax.ops.math import activations, signal
from onnx2jax.ops.nn import normalisation
from onnx2jax.ops.quantised.quantisers import dynamic_quantize_linear

BAKED = "it has the length baked in. Export the model with a dynamic time axis"

# Each result of these depends on every item along the axes that they work across.
_NEED_ALL_FRAMES = (
    activations.softmax,
    activations.softmax_before_opset_13,
    activations.log_softmax,
    activations.log_softmax_before_opset_13,
    activations.hardmax,
    normalisation.batch_normalization,
    normalisation.instance_normalization,
    normalisation.layer_normalization,
    normalisation.rms_normalization,
    normalisation.group_normalization,
    normalisation.mean_variance_normalization,
    normalisation.mean_variance_before_opset_9,
    normalisation.lp_normalization,
    signal.dft,
    signal.dft_before_opset_20,
    dynamic_quantize_linear,
)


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


def across_time(operator: Operator, *, in_first_input: bool) -> NotStreamable:
    """For a use of time that no rule takes: whether it cannot stream at all, or only lacks a rule."""
    if in_first_input and operator.function in _NEED_ALL_FRAMES:
        return NotStreamable("it works across the time axis, so each result needs the whole sequence")
    if isinstance(operator.axes, str) and not operator.elementwise:
        return NotStreamable(f"there is no rule to stream this use of the operator: {operator.axes}")
    return NotStreamable("there is no rule to stream this use of the operator across the time axis")


def reworded(refusal: NotStreamable, message: str, nodes_passed: int = 0) -> Refusal:
    facts = refusal if isinstance(refusal, Refusal) else Refusal(message)
    return replace(facts, message=message, nodes_passed=nodes_passed)
