"""JAX's persistent compilation cache, which the commands use. The library leaves JAX's options alone."""

import contextlib
import glob
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import jax

MOST_BYTES = 2**30
_HIT = "/jax/compilation_cache/cache_hits"
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)'"


def use_cache() -> None:
    """A folder that the user chose, and JAX's switch that turns the cache off, both stand."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        if (folder := _own_folder()) is None:
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")  # a full disk
        _drop_unreadable(folder)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:  # by default it skips most models
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _own_folder() -> Path | None:
    """None if it cannot be written."""
    try:
        folder = _user_caches() / "onnx2jax" / "jax"
        folder.mkdir(0o700, parents=True, exist_ok=True)  # programs can hold a model's constants
    except (OSError, RuntimeError):  # the second says that there is no home
        return None
    with contextlib.suppress(OSError):  # another command may be at the same work
        _drop_oldest(folder)
    return folder if os.access(folder, os.W_OK | os.X_OK) else None


def _user_caches() -> Path:
    chosen = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
    if os.path.isabs(chosen):
        return Path(chosen)
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def _drop_oldest(folder: Path) -> None:
    """JAX's own limit needs another package."""
    entries = {path: path.stat() for path in folder.glob("*-cache")}
    kept = 0
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        kept += entries[path].st_size
        if kept > MOST_BYTES:
            path.unlink()


def _drop_unreadable(folder: Path) -> None:
    """JAX never replaces an entry that a full disk or Ctrl-C cut short, and warns of it on every run.

    Its warning names only the program, so all entries of that name go. It then writes the one it needs.
    """
    show = warnings.showwarning

    def drop_or_show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if not (unreadable := re.match(_UNREADABLE, str(message))):
            return show(message, category, filename, lineno, file, line)
        for path in folder.glob(f"{glob.escape(unreadable[1])}-*-cache"):
            with contextlib.suppress(OSError):
                path.unlink()
        return None

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = drop_or_show


@contextlib.contextmanager
def hits() -> Iterator[list[str]]:
    """A list that gains an item for each program that is read from the cache instead of being compiled."""
    found: list[str] = []

    def note(event: str, **_: object) -> None:
        if event == _HIT:
            found.append(event)

    jax.monitoring.register_event_listener(note)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_listener(note)
