"""What the command line says about inputs and sizes."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx2jax.errors import InvalidInput

Entries = Sequence[str] | None
_MOST_DIGITS = 18  # a size is an int64


class Given(NamedTuple):
    """The arguments that give inputs, and the options for reading pictures and tables."""

    entries: Sequence[str]
    pixels: str | None
    decimal: str | None


def sizes(option: str, entries: Entries) -> dict[str, tuple[int, ...]]:
    """From `x=1,3,224` or `x=1x3x224`."""
    parsed = {}
    for entry in entries or ():
        name, _, value = entry.rpartition("=")
        parts = [part.strip() for part in value.strip("[]()").replace("x", ",").split(",") if part.strip()]
        if not name or not all(part.isdecimal() and len(part) <= _MOST_DIGITS for part in parts):
            raise InvalidInput(f"{option} takes a name, '=' and whole numbers, not {entry!r}")
        parsed[name] = tuple(map(int, parts))
    return parsed


def size(option: str, entries: Entries) -> dict[str, int]:
    """From `batch=4`."""
    parsed = sizes(option, entries)
    if any(len(value) != 1 for value in parsed.values()):
        raise InvalidInput(f"{option} takes one number for each name")
    return {name: value for name, (value,) in parsed.items()}


def time_axis(entries: Sequence[str]) -> str | dict[str, int]:
    """A dimension's name, or an axis for each of some inputs, as `pulsify` takes them."""
    return entries[0] if len(entries) == 1 and "=" not in entries[0] else size("--axis", entries)
