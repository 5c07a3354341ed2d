"""Operators on strings, which live on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx2jax import limits
from onnx2jax.core import MICROSOFT, Array, op
from onnx2jax.core.labels import ON_THE_HOST
from onnx2jax.core.values import TEXT, describe, is_text
from onnx2jax.errors import InvalidInput, InvalidModel, Unsupported
from onnx2jax.ops.ml.tables import Strings, choice

_CASES = {"NONE": None, "LOWER": str.lower, "UPPER": str.upper}
_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _items(x: Array) -> list[str]:
    if not is_text(x):
        raise InvalidInput(f"it takes strings, not {describe(x)}")
    return x.ravel().tolist()


def _padded(rows: Sequence[list[str]], shape: tuple[int, ...], pad: str) -> np.ndarray:
    width = max(map(len, rows), default=0)
    most = limits.FOLDED_ELEMENTS + limits.FOLDED_GROWTH * sum(map(len, rows))
    limits.enforce(len(rows) * width, most, "the items of a tensor made on the host")
    return np.array([row + [pad] * (width - len(row)) for row in rows], TEXT).reshape(*shape, width)


def _regex(pattern: str, *, longest: bool = False) -> Any:
    """ONNX's patterns are RE2's, whose syntax and character classes are not Python's."""
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors = longest, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidModel(f"the pattern {pattern!r} is not valid RE2: {error}") from None


@op("StringConcat", host=True, grows=lambda x, y: np.broadcast_shapes(x.shape, y.shape), axes=ON_THE_HOST)
def string_concat(x: Array, y: Array) -> Array:
    x, y = np.broadcast_arrays(x, y)
    return np.array([a + b for a, b in zip(_items(x), _items(y), strict=True)], TEXT).reshape(x.shape)


@op("StringSplit", host=True, axes=ON_THE_HOST)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> list[Array]:
    rows = [_split(item, delimiter, maxsplit) for item in _items(x)]
    return [_padded(rows, x.shape, ""), np.array(list(map(len, rows)), np.int64).reshape(x.shape)]


def _split(text: str, delimiter: str, maxsplit: int) -> list[str]:
    """As in ONNX Runtime, only spaces count as white space, and an empty string has no parts."""
    if delimiter:
        return text.split(delimiter, maxsplit) if text else []
    parts: list[str] = []
    rest = text.strip(" ")
    while rest and len(parts) != maxsplit:
        part, _, rest = rest.partition(" ")
        parts.append(part)
        rest = rest.lstrip(" ")
    return [*parts, rest] if rest else parts


@op("RegexFullMatch", host=True, axes=ON_THE_HOST)
def regex_full_match(x: Array, *, pattern: str) -> Array:
    regex = _regex(pattern)
    return np.array([regex.fullmatch(item) is not None for item in _items(x)], bool).reshape(x.shape)


@op("StringNormalizer", host=True, axes=ON_THE_HOST)
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Strings = (),
    locale: str = "",
) -> Array:
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise InvalidInput(f"the input must be [C] or [1, C], not {list(x.shape)}")
    if locale[:2] in ("tr", "az"):
        raise Unsupported(f"the locale {locale!r} has rules of its own for case, which are not supported")
    change = choice("case_change_action", case_change_action, _CASES)
    compared = None if is_case_sensitive else str.lower
    stopped = {_recased(word, compared) for word in stopwords}
    kept = [_recased(item, change) for item in _items(x) if _recased(item, compared) not in stopped]
    return np.array(kept or [""], TEXT).reshape(*x.shape[:-1], -1)


def _recased(text: str, change: Callable[[str], str] | None) -> str:
    """Letter for letter, as in C: Python would make two letters of some, and look at their neighbours."""
    if change is None or text.isascii():
        return change(text) if change else text
    return "".join(c if len(change(c)) > 1 and change is str.upper else change(c)[0] for c in text)


@op("Tokenizer", domain=MICROSOFT, host=True, axes=ON_THE_HOST)
def tokenizer(
    x: Array, *, mark: int, mincharnum: int, pad_value: str, separators: Strings = (), tokenexp: str = ""
) -> Array:
    if x.ndim not in (1, 2):
        raise InvalidInput(f"the input must be [C] or [N, C], not {list(x.shape)}")
    if mincharnum < 1 or not (separators or tokenexp):
        raise InvalidModel("it needs a positive mincharnum, and separators or tokenexp")
    if separators and list(separators) != [""]:
        rows = [[item] for item in _items(x)]
        for separator in (_regex(pattern, longest=True) for pattern in separators):
            rows = [[t for part in row for t in _between(separator, part, mincharnum)] for row in rows]
    else:
        regex = _regex("(?s)." if separators or tokenexp == "." else tokenexp, longest=True)
        rows = [_matches(regex, item, mincharnum) for item in _items(x)]
    if mark and any(rows):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    return _padded(rows, x.shape, pad_value)


def _between(separator: Any, text: str, shortest: int) -> list[str]:
    parts, start = [], 0
    for match in separator.finditer(text):
        parts.append(text[start : match.start()])
        start = max(match.end(), match.start() + 1)
    return [part for part in (*parts, text[start:]) if len(part) >= shortest]


def _matches(regex: Any, text: str, shortest: int) -> list[str]:
    """After a match that is too short the search goes on inside it. Bytes make each restart cheap."""
    data, tokens, start = text.encode(), [], 0
    while start < len(data) and (match := regex.search(data, start)):
        token = match[0].decode()
        if len(token) >= shortest:
            tokens.append(token)
            start = match.end()
        else:
            start = match.start() + max(len(token[:1].encode()), 1)
    return tokens
