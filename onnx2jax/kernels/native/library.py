"""Finds the build of the native kernels that this processor can run, and registers it with XLA."""

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path

import jax

from onnx2jax.errors import InvalidInput, Unsupported, listed

SWITCH = "ONNX2JAX_KERNELS"
PORTABLE = "portable"
INSTRUCTION_SETS = ("avx512", "avx2", "neon")  # the fastest first

_ENTRIES = (
    "product",
    "convolution",
    "filter_gradient",
    "channelwise",
    "blockwise",
    "span",
    "normalisation",
    "attention",
    "recurrence",
)


@dataclass(frozen=True)
class Library:
    name: str
    multiplies_bfloat16: bool
    multiplies_bytes: bool
    multiplies_int16: bool

    def target(self, entry: str) -> str:
        return f"onnx2jax_{self.name}_{entry}"


def chosen_library() -> Library | None:
    """The one that `ONNX2JAX_KERNELS` names, or else the fastest. None stands for the portable kernels."""
    wanted = os.environ.get(SWITCH, "")
    if not wanted:
        return next(filter(None, map(opened, INSTRUCTION_SETS)), None)
    if wanted == PORTABLE:
        return None
    if wanted not in INSTRUCTION_SETS:
        raise InvalidInput(f"{SWITCH} must be one of {listed([PORTABLE, *INSTRUCTION_SETS])}, not {wanted!r}")
    if (library := opened(wanted)) is None:
        raise Unsupported(
            f"{SWITCH} asks for {wanted}, but only {listed(available())} can run here. The native kernels "
            "need a processor with those instructions, and a C++ compiler when onnx2jax is installed."
        )
    return library


def available() -> list[str]:
    return [*(name for name in INSTRUCTION_SETS if opened(name)), PORTABLE]


def kernels_in_use() -> str:
    library = chosen_library()
    return PORTABLE if library is None else library.name


@functools.cache
def opened(name: str) -> Library | None:
    """None if it was not built, or if this processor or this jaxlib cannot run it."""
    try:
        handle = ctypes.CDLL(str(Path(__file__).with_name(f"lib{name}.abi3.so")))
        abilities = handle.onnx2jax_abilities()
        if not abilities:
            return None
        library = Library(name, *(bool(abilities >> bit & 1) for bit in (1, 2, 3)))
        # A backend that is running refuses a handler at once. One that starts later would fail to start.
        jax.devices("cpu")
        for entry in _ENTRIES:
            handler = jax.ffi.pycapsule(getattr(handle, f"onnx2jax_{entry}"))
            jax.ffi.register_ffi_target(library.target(entry), handler, platform="cpu")
    except (OSError, AttributeError, RuntimeError):
        return None
    return library
