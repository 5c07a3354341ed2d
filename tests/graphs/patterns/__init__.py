"""The pieces that graphs are made of: what passes rewrite, and what tagged tensors pass through."""

from tests.graphs.patterns import control, exactness, layers, plain, selection, sizes, transformer
from tests.graphs.patterns.registry import PATTERNS

__all__ = ["PATTERNS", "control", "exactness", "layers", "plain", "selection", "sizes", "transformer"]
