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


class TableCell(NamedTuple):
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{self.text!r} in line {self.line}, column {self.column}"

    @property
    def spelling(self) -> str:
        return self.text.lower().replace("\N{MINUS SIGN}", "-")


def looks_like_data(text: str) -> bool:
    """A number, well or badly written, as against a word of a title or header."""
    has_no_letters = re.fullmatch(r"[\W\d]*\d[\W\d]*(e[+-]?\d+)?", text, re.IGNORECASE)
    return bool(has_no_letters or (text and text.lower() in _MISSING) or text.lower() in _WORDS)


def decimal_mark(cells: Sequence[TableCell], choice: str | None, usual: str | None) -> str:
    """The user's choice, or the mark that the numbers show. `1,234` and `1.234` alone show none."""
    if choice:
        return _MARKS[choice]
    shown: dict[str, list[TableCell]] = {}
    unclear = []
    for cell in cells:
        if "." in cell.text or "," in cell.text:
            marks = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell.spelling)]
            if len(marks) == 1:
                shown.setdefault(marks[0], []).append(cell)
            elif marks:
                unclear.append(cell)
    if len(shown) > 1:
        raise InvalidInput(
            f"{shown['.'][0]} has a decimal point, but {shown[','][0]} has a decimal comma. Use one of them"
        )
    mark = next(iter(shown), usual)
    has_thousands = any(_OTHER_MARK[own] in cell.text for own, found in shown.items() for cell in found)
    for cell in unclear:
        if mark is None or (mark not in cell.text and not has_thousands):
            raise InvalidInput(
                f"{cell} may be a fraction or thousands. Say which is the decimal mark, with "
                "--decimal point or --decimal comma"
            )
    return mark or "."


def as_values(cells: Sequence[TableCell], dtype: np.dtype, mark: str) -> np.ndarray:
    if dtype == TEXT:
        return np.array([cell.text for cell in cells], TEXT)
    if not is_float(dtype):
        return np.array([_whole_number(cell, dtype, mark) for cell in cells], dtype)
    exact = np.array([float(_for_python(cell, mark)) for cell in cells])
    with np.errstate(over="ignore"):
        values = exact.astype(dtype)
    for index in np.flatnonzero(np.isfinite(exact) & ~np.isfinite(values)).tolist():
        raise InvalidInput(f"{cells[index]} is too large for {dtype}")
    if missing := [cell for cell in cells if cell.spelling in _MISSING]:
        others = f", like {len(missing) - 1:,} more" if len(missing) > 1 else ""
        note(
            f"warning: {missing[0]} is read as NaN{others}. Fill it in, unless the model takes missing values"
        )
    return values


def _whole_number(cell: TableCell, dtype: np.dtype, mark: str) -> int:
    number = Decimal(_for_python(cell, mark))
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    if not number.is_finite() or not least <= number <= most or number != int(number):
        raise InvalidInput(
            f"{cell} is not a whole number that fits {dtype}. Put one there, or delete the row"
        )
    return int(number)


def _for_python(cell: TableCell, mark: str) -> str:
    spelling = cell.spelling
    if _NUMBER[mark].fullmatch(spelling):
        return spelling.translate(_TO_PYTHON[mark])
    if spelling in _MISSING or spelling in _WORDS:
        return _WORDS.get(spelling, "nan")
    raise InvalidInput(f"{cell} is not a number. Write it like -1234{mark}5, or delete its row or column")
