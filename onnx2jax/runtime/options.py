"""The options of `compile`, as one value."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar, cast

import jax
import numpy as np

from onnx2jax.core import Settings
from onnx2jax.errors import InvalidInput, listed

_PLATFORMS = ("cpu", "cuda", "tpu")
_PRECISIONS = ("float32", "tf32", "bfloat16", "float64")

Names = tuple[str, ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """Equal for calls of `compile` that mean the same. The graph's passes check names and sizes."""

    settings: Settings = field(default_factory=Settings)
    inputs: Names | None = None
    outputs: Names | None = None
    bounds: tuple[tuple[str, int], ...] = ()
    buckets: bool | tuple[tuple[str, object], ...] = True
    params: Names | Literal["learnt"] | None = None
    given_platform: str | None = field(default=None, compare=False)
    """A pickle keeps this one, so that a model that had none suits the machine that loads it."""

    @classmethod
    def of(
        cls,
        *,
        inputs: object,
        outputs: object,
        params: object,
        precision: str,
        platform: str | None,
        bounds: Mapping[str, int] | None,
        check: object,
        buckets: object,
    ) -> "Options":
        """From the keywords of `compile`. It keeps nothing that the caller can change."""
        chosen = platform or {"cpu": "cpu", "tpu": "tpu"}.get(jax.default_backend(), "cuda")
        for option, value, choices in (
            ("platform", chosen, _PLATFORMS),
            ("precision", precision, _PRECISIONS),
        ):
            if value not in choices:
                raise InvalidInput(f"{option} must be one of {listed(choices)}, not {value!r}")
        if bounds and not isinstance(bounds, Mapping):
            raise InvalidInput(f"bounds must be a dict from names to sizes, not {type(bounds).__name__}")
        return cls(
            Settings(chosen, precision, bool(check)),
            _names(inputs),
            _names(outputs),
            _pairs(bounds or {}),
            _buckets(buckets),
            _params(params),
            platform,
        )

    def keywords(self) -> dict[str, object]:
        """What `of` takes, in Python's own types."""
        return vars(self.settings) | {
            "platform": self.given_platform,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "params": self.params,
            "bounds": dict(self.bounds),
            "buckets": self.buckets if isinstance(self.buckets, bool) else dict(self.buckets),
        }

    @property
    def is_cut(self) -> bool:
        return self.inputs is not None or self.outputs is not None


def _names(given: object) -> Names | None:
    if given is None:
        return None
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    return cast(Names, names)  # the cut says what is wrong with anything else


def _params(given: object) -> Names | Literal["learnt"] | None:
    if isinstance(given, str):
        if given != "learnt":
            raise InvalidInput(f'params must be "learnt" or a list of names, not {given!r}')
        return "learnt"
    if isinstance(given, Mapping):  # its values would be dropped without a word
        raise InvalidInput("params= takes a list of names. To set their values, use model.with_params")
    names = _names(given)
    if strange := [name for name in names or () if not isinstance(name, str)]:
        raise InvalidInput(f"params= takes names of tensors, not {type(strange[0]).__name__}")
    return None if names is None else tuple(sorted(set(names)))


def _buckets(given: object) -> bool | tuple[tuple[str, object], ...]:
    if isinstance(given, bool):
        return given
    if not isinstance(given, Mapping):
        raise InvalidInput(f"buckets must be True, False or a dict of sizes by dimension, not {given!r}")
    return _pairs({name: tuple(sizes) if np.iterable(sizes) else sizes for name, sizes in given.items()})


def _pairs(given: Mapping[str, T]) -> tuple[tuple[str, T], ...]:
    return tuple(sorted(given.items(), key=lambda pair: str(pair[0])))
