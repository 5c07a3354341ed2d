"""Results on standard output; progress, notes and errors on standard error."""

import contextlib
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from onnx2jax.errors import Error, InvalidInput, plain

FAILED, USAGE = 1, 2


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
    text = json.dumps(report.data, indent=2) if as_json else "\n".join(map(plain, report.lines))
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    raise typer.Exit(0 if report.ok else FAILED)


def note(message: str) -> None:
    print(plain(message), file=sys.stderr)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Indented lines with their columns aligned."""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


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
