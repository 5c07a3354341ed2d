"""What tracing a stage found out."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from onnx2jax.core import Node, Value
from onnx2jax.core.padded import CannotPad, Measured
from onnx2jax.core.sizes import Size
from onnx2jax.runtime.interpreter import Blocked
from onnx2jax.runtime.known import Known


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Progress:
    """The static result of a stage, which `jax.jit` keeps with its program.

    Attributes:
        obstacles: These were never raised: a traceback would keep tracers alive.
        measured: The results that the host works out from a bucket's true sizes.
        held: The results that only the host can hold.
        read: What the pending nodes read.
        messages: One for each of the stage's flags.
        assumed: The conditions on a bucket's true sizes that the program relies on, each with its truth and
            with the node that asked.
    """

    pending: tuple[Node, ...]
    obstacles: tuple[Blocked, ...]
    known: Known
    measured: dict[str, Measured]
    held: dict[str, Value]
    read: frozenset[str]
    messages: tuple[str, ...]
    assumed: tuple[tuple[Size, bool, str], ...]

    def objection(self, values: Sequence[int]) -> CannotPad | None:
        """Why the program cannot serve these values of its variables, if it cannot."""
        for condition, truth, label in self.assumed:
            if bool(condition.at(values)) != truth:
                return CannotPad(condition.variables, label)
        return None
