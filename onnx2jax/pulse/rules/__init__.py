"""The rules, one module for each family. Importing a module registers its rules."""

from onnx2jax.pulse.rules import (  # noqa: F401
    attention,
    axes,
    control,
    guards,
    margins,
    recurrent,
    resampling,
    sequences,
    shapes,
    summaries,
    windows,
)
