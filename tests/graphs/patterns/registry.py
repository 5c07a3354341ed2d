"""A pattern takes a `Builder`, adds nodes, and returns one finite result of moderate size, or a list."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Pattern:
    write: Callable
    since: int
    frequency: int


PATTERNS = []


def pattern(*, since=9, frequency=1):
    def register(write):
        PATTERNS.append(Pattern(write, since, frequency))
        return write

    return register
