"""The options of `compile`, as one value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx2jax.core import Settings


@dataclass(frozen=True)
class Options:
    settings: Settings = field(default_factory=Settings)
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    bounds: Mapping[str, int] = field(default_factory=dict)
    buckets: object = True
