"""Results on standard output; progress, notes and errors on standard error."""

import contextlib
import json
import re
import shutil
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TextIO

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from onnx2jax.errors import Error, InvalidInput, plain

FAILED, USAGE = 1, 2
_LONGEST_MESSAGE = 2000  # characters; only a name or value that it quotes makes one longer


@dataclass(frozen=True)
class Report:
    """What a command found: `data` for programs, and `lines` for people."""

    data: Mapping[str, object]
    lines: Sequence[str]
    ok: bool = True


def deliver(work: Callable[[], Report], as_json: bool) -> None:
    """Prints the report, or one message, and sets the exit code."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            report = work()
    except (Error, OSError, MemoryError) as error:
        message = str(error) or "out of memory"
        note(f"error: {message}")
        if as_json:
            typer.echo(json.dumps({"error": message, "type": type(error).__name__}))
        raise typer.Exit(USAGE if isinstance(error, InvalidInput | FileNotFoundError) else FAILED) from None
    text = (
        json.dumps(report.data, indent=2)
        if as_json
        else "\n".join(_fitted(plain(line), sys.stdout) for line in report.lines)
    )
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    raise typer.Exit(0 if report.ok else FAILED)


def note(message: str) -> None:
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:200]} [...] {message[-300:]}"
    print(_fitted(plain(message), sys.stderr), file=sys.stderr)


def width_of(stream: TextIO) -> int | None:
    """The columns of a terminal. A file or pipe has no width, and gets whole lines."""
    return shutil.get_terminal_size().columns if stream.isatty() else None


def _fitted(line: str, stream: TextIO) -> str:
    """Broken between words. A row of a table goes on under its last column, if that leaves room."""
    width = width_of(stream)
    if width is None or len(line) <= width:
        return line
    last_column = max((gap.end() for gap in re.finditer("  +", line)), default=0)
    indent = " " * (last_column if last_column <= width // 2 else 6)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def table(rows: Sequence[Sequence[object]], *, figures_from: int | None = None) -> list[str]:
    """Indented lines with their columns aligned, to the right from the column `figures_from` on.

    A name in the first column that would make them too wide for the terminal gets a line of its own.
    """
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if cells and (room := width_of(sys.stdout)):
        most = max(room - sum(widths[1:]) - 2 * len(widths), room // 4)
        widths[0] = max((cell_len(row[0]) for row in cells if cell_len(row[0]) <= most), default=2)

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if figures_from is not None and column >= figures_from else cell + gap

    lines = []
    for first, *rest in cells:
        if cell_len(first) > widths[0]:
            lines.append(f"  {first}")
            first = ""
        lines.append(("  " + "  ".join(padded(*cell) for cell in enumerate([first, *rest]))).rstrip())
    return lines


@contextlib.contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar while the block runs, if a person is watching. It yields the function that advances it."""
    columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    if not console.is_terminal:  # even a disabled bar prints an empty line in older versions of rich
        yield lambda amount: None
        return
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


def span(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"
