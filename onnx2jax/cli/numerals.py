"""The cells of a table as numbers, whichever way its author's country writes them."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from onnx2jax.cli.terminal import note
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.values import TEXT
from onnx2jax.errors import InvalidInput

_MARKS = {"point": ".", "comma": ","}
_OTHER_MARK = {".": ",", ",": "."}
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "?"}
_WORDS = {"true": "1", "false": "0", "nan": "nan"} | {
    sign + word: f"{sign}inf" for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
# By decimal mark. The digits before it may stand in groups of three.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d?\d?([{other}{_SPACERS}])\d{{3}}(\2\d{{3}})*)([{mark}]\d*)?(e[+-]?\d{{1,4}})?"
    )
    for mark, other in _OTHER_MARK.items()
}
_TO_PYTHON = {mark: str.maketrans(mark, ".", other + _SPACERS) for mark, other in _OTHER_MARK.items()}
_NO_LETTERS = re.compile(r"\W*\d[\W\d]*(e[+-]?\d+)?", re.IGNORECASE)
_FRACTION_OR_THOUSANDS = re.compile(r"[+\-\N{MINUS SIGN}]?[1-9]\d?\d?[.,]\d{3}")


class Cells(NamedTuple):
    """Some columns of a table, row by row. An object for each cell would cost more than reading it."""

    texts: list[str]
    lines: Sequence[int]
    columns: Sequence[int]

    def describe(self, index: int) -> str:
        row, column = divmod(index, len(self.columns))
        return f"{self.texts[index]!r} in line {self.lines[row]}, column {self.columns[column] + 1}"


def looks_like_a_number(text: str) -> bool:
    """Well or badly written, as against a word of a title or header."""
    return bool(_NO_LETTERS.fullmatch(text))


def looks_like_data(cells: Sequence[str]) -> bool:
    """A word such as NA or TRUE is data only among its like: beside other words, Na is sodium."""
    words = (text.lower() in _MISSING or text.lower() in _WORDS for text in cells)
    return any(map(looks_like_a_number, cells)) or all(words)


def decimal_mark(cells: Cells, choice: str | None, usual: str | None) -> str:
    """The user's choice, or the mark that the numbers show. `1,234` and `1.234` alone show none."""
    if choice:
        return _MARKS[choice]
    point, comma = (_first_to_show(mark, cells.texts) for mark in ".,")
    if point is not None and comma is not None:
        raise InvalidInput(
            f"{cells.describe(point)} has a decimal point, but {cells.describe(comma)} has a decimal comma. "
            "Use one of them"
        )
    mark = "." if point is not None else "," if comma is not None else usual
    unclear = [text for text in filter(_FRACTION_OR_THOUSANDS.fullmatch, cells.texts) if text[-4] != mark]
    if unclear and (mark is None or not any(_shows_thousands(mark, text) for text in cells.texts)):
        raise InvalidInput(
            f"{cells.describe(cells.texts.index(unclear[0]))} may be a fraction or thousands. Say which is "
            "the decimal mark, with --decimal point or --decimal comma"
        )
    return mark or "."


def _first_to_show(mark: str, texts: Sequence[str]) -> int | None:
    other = _OTHER_MARK[mark]
    marked = (index for index, text in enumerate(texts) if mark in text or text.count(other) > 1)
    return next((index for index in marked if _needs(mark, texts[index])), None)


def _shows_thousands(mark: str, text: str) -> bool:
    return _OTHER_MARK[mark] in text and _needs(mark, text)


def _needs(mark: str, text: str) -> bool:
    """Whether the text is a number with this decimal mark, and not with the other."""
    spelling = _spelling(text)
    return bool(_NUMBER[mark].fullmatch(spelling)) and not _NUMBER[_OTHER_MARK[mark]].fullmatch(spelling)


def as_values(cells: Cells, dtype: np.dtype, mark: str) -> np.ndarray:
    if dtype == TEXT:
        return np.array(cells.texts, TEXT)
    numerals = _numerals(cells, mark)
    if not is_float(dtype):
        return _whole_numbers(cells, numerals, dtype)
    with np.errstate(over="ignore"):
        values = np.array(numerals, np.float64).astype(dtype)
    not_finite = np.flatnonzero(~np.isfinite(values)).tolist()
    if too_large := [index for index in not_finite if numerals[index] not in _WORDS.values()]:
        raise InvalidInput(f"{cells.describe(too_large[0])} is too large for {dtype}")
    if missing := [index for index in not_finite if cells.texts[index].lower() in _MISSING]:
        others = f", like {len(missing) - 1:,} more" if len(missing) > 1 else ""
        note(
            f"warning: {cells.describe(missing[0])} is a missing value, and is read as NaN{others}. "
            "Fill it in, unless the model takes missing values"
        )
    return values


def _whole_numbers(cells: Cells, numerals: Sequence[str], dtype: np.dtype) -> np.ndarray:
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    numbers = []
    for index, number in enumerate(map(Decimal, numerals)):
        if not number.is_finite() or not least <= number <= most or number != int(number):
            raise InvalidInput(
                f"{cells.describe(index)} is not a whole number that fits {dtype}. Put one there, or delete "
                "the row"
            )
        numbers.append(int(number))
    return np.array(numbers, dtype)


def _numerals(cells: Cells, mark: str) -> list[str]:
    """Each cell as Python writes a number."""
    is_plain = re.compile(rf"-?\d+(?:[{mark}]\d+)?(?:e[+-]\d\d)?").fullmatch
    return [
        text.replace(mark, ".") if is_plain(text) else _rewritten(cells, index, mark)
        for index, text in enumerate(cells.texts)
    ]


def _rewritten(cells: Cells, index: int, mark: str) -> str:
    spelling = _spelling(cells.texts[index])
    if _NUMBER[mark].fullmatch(spelling):
        return spelling.translate(_TO_PYTHON[mark])
    if spelling in _MISSING or spelling in _WORDS:
        return _WORDS.get(spelling, "nan")
    raise InvalidInput(
        f"{cells.describe(index)} is not a number. Write it like -1234{mark}5, or delete its row or column"
    )


def _spelling(text: str) -> str:
    return text.lower().replace("\N{MINUS SIGN}", "-")
