"""Builds the native CPU kernels, once for each instruction set. The rest is in pyproject.toml."""

import platform
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("onnx2jax/kernels/native/src")
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw"]
INSTRUCTION_SETS = {
    "x86_64": {"avx2": AVX2, "avx512": AVX512},
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}


def libraries() -> list[Extension]:
    """They are optional: with no compiler the install succeeds, and runs the portable kernels."""
    if (found := find_spec("jaxlib")) is None:
        return []
    (jaxlib,) = found.submodule_search_locations
    return [
        Extension(
            f"onnx2jax.kernels.native.lib{name}",
            [str(SOURCES / "handlers.cc")],
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=[*FLAGS, *flags, "-isystem", str(Path(jaxlib, "include"))],
            language="c++",
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.get(platform.machine(), {}).items()
    ]


# The libraries are opened with ctypes, so one wheel serves every Python.
setup(ext_modules=libraries(), options={"bdist_wheel": {"py_limited_api": "cp311"}})
