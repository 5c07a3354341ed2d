"""CSV tables as a model's inputs: one input for each named column, or all columns as one matrix."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx2jax.cli.numerals import Cells, as_values, decimal_mark, looks_like_a_number, looks_like_data
from onnx2jax.cli.terminal import note
from onnx2jax.core import Spec
from onnx2jax.core.values import TEXT
from onnx2jax.errors import InvalidInput, listed

_SEPARATORS = "\t;|,"  # a comma is last, since it also stands inside numbers
_ROWS_SAMPLED = 50
_EARLIEST_YEAR = 1900
_FEWEST_IN_A_SUM = 5  # cells; a column of 1, 2, 3 adds up by chance
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]


class Table:
    """`decimal` is the user's choice of a decimal mark, if there is one."""

    def __init__(self, path: Path, decimal: str | None) -> None:
        self._name, self._decimal = repr(str(path)), decimal
        try:
            self._text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InvalidInput(f"line {line} of {self._name} is not UTF-8. Save it as 'CSV UTF-8'") from None
        self._separators = _SEPARATORS
        if declared := re.match(r'"?sep=(.)"?\1*$', self._text, re.MULTILINE | re.IGNORECASE):
            self._separators, self._text = declared[1], self._text[declared.end() :]

    def named_columns(self, specs: Mapping[str, Spec]) -> dict[str, np.ndarray]:
        """The inputs that the header names, if it names any."""
        with self._naming_the_file():
            headers = [
                (_columns_of(row, specs), separator, row)
                for separator in reversed(self._separators)  # if any of them will do, it is a comma
                for row in _possible_headers(self._sample(separator))
            ]
            columns, separator, header = max(
                headers, key=lambda found: (len(found[0]), len(found[2].cells)), default=({}, "", _Row(0, []))
            )
            if not columns:
                return {}
            if absent := [name for name in specs if name not in columns]:
                note(f"note: line {header.line} of {self._name} names no column for {listed(absent)}")
            rows = [row for row in self._rows(separator) if row.line > header.line]
            _require_rectangle(header, rows)
            return self._tensors(rows, columns, specs, separator)

    def matrix(self, name: str, spec: Spec) -> np.ndarray:
        """All of the table as the input `name`, unless the header picks its columns."""
        if named := self.named_columns({name: spec}):
            return named[name]
        with self._naming_the_file():
            if spec.containers:
                raise InvalidInput(f"a table cannot give the input {name!r}, which is {spec}. Use JSON")
            if spec.dtype == TEXT:  # nothing else tells a header from a row of text
                raise InvalidInput(f"it needs a header, with {_titles(name, spec)} in its first line")
            separator = self._separator(spec)
            header, rows = _split_header(list(self._rows(separator)))
            _require_rectangle(header, rows)
            indices = self._data_columns(header, rows)
            if _shape(spec, len(rows), len(indices)) is None:
                titles = f" ({listed(header.cells[i] for i in indices)})" if header else ""
                raise InvalidInput(
                    f"its {len(rows):,} row(s) of {len(indices):,} column(s){titles} do not fit the input "
                    f"{name!r}, which is {spec}. Keep only the columns that the model takes, in its order, "
                    "or name the model's inputs in a header"
                )
            tensor = self._tensors(rows, {name: indices}, {name: spec}, separator)[name]
        source = f"note: {name!r} gets {self._name} from line {rows[0].line} on"
        if header is None:
            note(f"{source}, with no header. If that line names the columns, delete it")
        else:
            order = ". Check that the model was trained on this order" * (len(indices) > 1)
            note(f"{source}, with the column(s) {listed((header.cells[i] for i in indices), 6)}{order}")
        return tensor

    def _tensors(
        self,
        rows: Sequence[_Row],
        columns: Mapping[str, Sequence[int]],
        specs: Mapping[str, Spec],
        separator: str,
    ) -> dict[str, np.ndarray]:
        numeric = [name for name in columns if specs[name].dtype != TEXT]
        if numeric:
            _require_no_summary(rows)
        numbers = _cells(rows, [index for name in numeric for index in columns[name]])
        # Where commas are decimal, a spreadsheet separates cells with something else.
        mark = decimal_mark(numbers, self._decimal, usual="." if separator in ", " else None)
        tensors = {name: _tensor(_cells(rows, columns[name]), specs[name], mark) for name in columns}
        if _ends_in_sums([tensors[name].reshape(len(rows), -1) for name in numeric]):
            note(
                f"warning: line {rows[-1].line} of {self._name} is the sum of the rows above. Delete it, "
                "unless it is data"
            )
        gaps = (above.line + 1 for above, below in itertools.pairwise(rows) if below.line > above.line + 1)
        if numeric and len(rows[0].cells) == 1 and (empty := next(gaps, None)):
            note(
                f"warning: line {empty} of {self._name} is empty, so it is left out. For a missing value, "
                "write NaN"
            )
        return tensors

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InvalidInput as error:
            raise InvalidInput(f"{self._name}: {error}") from None

    def _rows(self, separator: str, *, strict: bool = True) -> Iterator[_Row]:
        """Those that are not empty."""
        reader = csv.reader(
            io.StringIO(self._text), delimiter=separator, skipinitialspace=True, strict=strict
        )
        line = 1
        try:
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]):
                    yield _Row(line, stripped)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InvalidInput(f"line {line} has a stray quote or a very long cell ({error})") from None

    def _sample(self, separator: str) -> list[_Row]:
        return list(itertools.islice(self._rows(separator, strict=False), _ROWS_SAMPLED))

    def _separator(self, spec: Spec) -> str:
        """The first that splits most rows of numbers. Only a model of several columns makes a space one."""
        splits = {
            separator: sum(
                len(row.cells) > 1 and looks_like_data(row.cells) for row in self._sample(separator)
            )
            for separator in self._separators + " " * ((_row_size(spec) or 1) > 1)
        }
        if not any(splits.values()):
            return self._separators[-1]
        return next(separator for separator, count in splits.items() if 2 * count >= max(splits.values()))

    def _data_columns(self, header: _Row | None, rows: Sequence[_Row]) -> list[int]:
        """Without the empty ones, and without the untitled first one in which pandas numbers its rows."""
        filled = sorted({i for row in (header, *rows) if row for i, cell in enumerate(row.cells) if cell})
        if header is None:
            return list(range(filled[0], filled[-1] + 1))
        if not header.cells[filled[0]]:
            note(f"note: column {filled[0] + 1} of {self._name} has no title, so it is left out as an index")
            return filled[1:]
        return filled


def _width(row: _Row) -> int:
    return sum(map(bool, row.cells))


def _possible_headers(rows: Sequence[_Row]) -> Iterator[_Row]:
    """Only titles, which are narrower, stand above a header. Else a word in the data could pass for one."""
    widest = 0
    for row in rows:
        if _width(row) > widest:
            widest = _width(row)
            yield row


def _split_header(rows: list[_Row]) -> tuple[_Row | None, list[_Row]]:
    """Rows of words at the top are titles, and the widest is the header unless the numbers are wider."""
    start = next((i for i, row in enumerate(rows) if looks_like_data(row.cells)), None)
    if start is None:
        example = f"; line {rows[-1].line} has {listed(rows[-1].cells, 3)}" if rows else ""
        raise InvalidInput(f"it has no row of numbers{example}")
    first, *below = rows[start:]
    if start:
        header = max(rows[:start], key=_width)
        is_title = _width(header) == 1 and _width(first) > (1 if header.cells[0] else 2)
        if not is_title:
            return header, rows[rows.index(header) + 1 :]
    if below and _numbers_the_columns(first, below):
        if not first.cells[0] and all(row.cells[0] for row in below):  # the corner above an index
            return first, below
        raise InvalidInput(
            f"line {first.line} counts from {next(filter(None, first.cells))}, so it may be a header or "
            "data. Delete it if it is a header. If it is data, put a header of words above it"
        )
    return None, rows[start:]


def _numbers_the_columns(first: _Row, below: Sequence[_Row]) -> bool:
    """As pandas' 0, 1, 2 or a run of years does. A few other numbers in a row are likely to be data."""

    def counts_up(row: _Row) -> bool:
        cells = list(filter(None, row.cells))
        is_whole = all(re.fullmatch(r"\d{1,4}", cell) for cell in cells)
        return is_whole and all(int(b) == int(a) + 1 for a, b in itertools.pairwise(cells))

    if not counts_up(first) or all(map(counts_up, below)):
        return False
    lowest = int(next(filter(None, first.cells)))
    return lowest == 0 or (lowest >= _EARLIEST_YEAR and _width(first) > 1) or _width(first) > 3


def _require_no_summary(rows: Sequence[_Row]) -> None:
    """A label that other rows have too is a category."""
    *above, last = rows
    label = next(filter(None, last.cells))
    if above and _SUMMARY.fullmatch(label) and not any(label in row.cells for row in above):
        raise InvalidInput(
            f"line {last.line} says {label!r}, so it seems to sum up the rows above. Delete it, or move it "
            "up if it is data"
        )


def _ends_in_sums(blocks: Sequence[np.ndarray]) -> bool:
    """A row of totals can have no label, or one in any language."""
    if not blocks or len(blocks[0]) < 3:
        return False
    values = np.hstack([block.astype(np.float64) for block in blocks])
    if values.size < _FEWEST_IN_A_SUM or not np.isfinite(values).all() or not values[-1].any():
        return False
    return np.allclose(values[:-1].sum(axis=0), values[-1], rtol=1e-4, atol=0)


def _row_size(spec: Spec) -> int | None:
    """The items in each row of an input, if the model fixes that."""
    sizes = [size for size in (spec.shape or ())[1:] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len((spec.shape or ())[1:]) else None


def _titles(name: str, spec: Spec) -> str:
    size = _row_size(spec) or 1
    return repr(name) if size == 1 else f"{f'{name}_0'!r} to {f'{name}_{size - 1}'!r}"


def _simplified(name: str) -> str:
    """Converters replace the spaces and punctuation in a column's name."""
    return re.sub(r"[\W_]", "", name).casefold()


def _columns_of(header: _Row, specs: Mapping[str, Spec]) -> dict[str, list[int]]:
    """For each input that a row names, its column. One that is several wide has `name_0`, `name_1`, ..."""
    places: dict[str, list[int]] = {}
    for index, title in enumerate(header.cells):
        if title and not looks_like_a_number(title):
            places.setdefault(title if title in specs else _simplified(title), []).append(index)
    found = {}
    for name, spec in specs.items():
        size, simple = _row_size(spec), _simplified(name)
        if size == 1 or (size is None and spec.dtype == TEXT):
            matches = [places.get(name) or places.get(simple, []) * (simple not in specs)]
        else:
            numbered = (places.get(f"{simple}{index}", []) for index in itertools.count())
            matches = list(itertools.takewhile(bool, numbered))
            if len(matches) != size:
                continue
        if matches and all(matches) and not spec.containers:
            if repeated := [indices for indices in matches if len(indices) > 1]:
                first, second = (index + 1 for index in repeated[0][:2])
                raise InvalidInput(
                    f"columns {first} and {second} of line {header.line} both name {name!r}. Rename one"
                )
            found[name] = [index for (index,) in matches]
    return found


def _require_rectangle(header: _Row | None, rows: Sequence[_Row]) -> None:
    """A row of another length has lost or gained a separator, and its values may be in the wrong columns."""
    if not rows:
        raise InvalidInput("it has no rows below its header")
    first = header or rows[0]
    least = max(index for index, cell in enumerate(first.cells) if cell) + 1
    most = least if header else len(first.cells)
    for row in rows:
        if len(row.cells) < least or any(row.cells[most:]):
            raise InvalidInput(
                f"line {row.line} has {len(row.cells)} cell(s) ({listed(row.cells, 6)}), but line "
                f"{first.line} has {most}. Delete a line that is not data, put a cell that holds the "
                "separator in quotes, and leave a missing cell empty"
            )
        if header and row.cells == header.cells:
            raise InvalidInput(f"line {row.line} repeats the header. Delete it")


def _cells(rows: Sequence[_Row], indices: Sequence[int]) -> Cells:
    texts = [cells[i] if i < len(cells) else "" for _, cells in rows for i in indices]
    return Cells(texts, [row.line for row in rows], indices)


def _shape(spec: Spec, rows: int, columns: int) -> tuple[int, ...] | None:
    """Rows go along the first axis or, failing that, the last but one. One row can be a whole vector."""
    if spec.shape is None:
        return rows, columns
    declared = [size if isinstance(size, int) else None for size in spec.shape]
    for shape in (
        (rows, *(size or 1 for size in declared[1:]))[: len(declared)] if _row_size(spec) == columns else (),
        (1,) * (len(declared) - 2) + (rows, columns),
        (columns,),
    ):
        fits = len(shape) == len(declared) and all(
            a in (b, None) for a, b in zip(declared, shape, strict=True)
        )
        if fits and math.prod(shape) == rows * columns:
            return shape
    return None


def _tensor(cells: Cells, spec: Spec, mark: str) -> np.ndarray:
    rows = len(cells.lines)
    if (shape := _shape(spec, rows, len(cells.columns))) is None:
        raise InvalidInput(f"its {rows:,} row(s) do not fit an input that is {spec}")
    return as_values(cells, np.dtype(np.float32) if spec.dtype is None else spec.dtype, mark).reshape(shape)
