"""JSON as a model's input, from the command line or from a file."""

import json
from collections import Counter

import numpy as np

from onnx2jax.core import Spec
from onnx2jax.core.dtypes import is_integer
from onnx2jax.core.values import TEXT
from onnx2jax.errors import InvalidInput, listed

_DEEPEST = 64  # NumPy's limit on the axes of an array
_ITEMS: dict[str, tuple[type, ...]] = {"text": (str,), "a whole number": (int,), "a number": (int, float)}


def parse_json(text: str | bytes, subject: str) -> object:
    """`subject` names the text in a message. What is not JSON raises `ValueError`."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InvalidInput(f"{subject} has the key {listed(repeated)} twice. Keep one")
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=without_repeats)
        if not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise InvalidInput(f"{subject} is JSON nested more than {_DEEPEST} deep, which no input is")


def as_tensor(name: str, value: object, spec: Spec) -> object:
    """Nested lists whose items all suit the input. JSON does not tell 2.0 from 2."""
    if spec.dtype is None:
        return value
    items = np.array(value, object)
    flat = items.ravel().tolist()
    wanted = "text" if spec.dtype == TEXT else "a whole number" if is_integer(spec.dtype) else "a number"

    def where(index: int) -> str:
        return name + "".join(f"[{i}]" for i in np.unravel_index(index, items.shape))

    for index, item in enumerate(flat):
        if wanted == "a whole number" and isinstance(item, float) and item.is_integer():
            flat[index] = item = int(item)
        if isinstance(item, list):
            raise InvalidInput(f"input {name!r} must be an array, {spec}, but its lists differ in length")
        if not isinstance(item, _ITEMS[wanted]):
            cure = ". Write NaN for a missing number" if item is None and wanted == "a number" else ""
            raise InvalidInput(f"{where(index)} is {json.dumps(item)}, but {spec} needs {wanted}{cure}")
        if isinstance(item, int) and not -(2**63) <= item < 2**64:
            raise InvalidInput(f"{where(index)} is a whole number of more than 64 bits, which no input holds")
    return np.array(flat, object).reshape(items.shape).tolist() if flat else value


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_DEEPEST + 1):
        level = [
            item
            for outer in level
            if isinstance(outer, list | dict)
            for item in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return bool(level)
