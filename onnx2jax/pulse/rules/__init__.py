"""The rules, one module for each family. Importing a module registers its rules."""

from onnx2jax.pulse.rules import (
    attention,  # noqa: F401
    axes,  # noqa: F401
    control,  # noqa: F401
    margins,  # noqa: F401
    recurrent,  # noqa: F401
    resampling,  # noqa: F401
    sequences,  # noqa: F401
    shapes,  # noqa: F401
    summaries,  # noqa: F401
    windows,  # noqa: F401
)
from onnx2jax.pulse.rules import domains as guards  # noqa: F401
