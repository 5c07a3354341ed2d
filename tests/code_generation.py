"""Most tests compile a tiny program to run it once, so optimising its machine code is wasted time."""

import contextlib
from unittest import mock

import jax
from jax._src import compiler

_usual_options = compiler.get_compile_options


def _quick_options(*args, **kwargs):
    """XLA's own rewrites still run."""
    options = _usual_options(*args, **kwargs)
    options.executable_build_options.debug_options.xla_backend_optimization_level = 0
    options.executable_build_options.debug_options.xla_llvm_disable_expensive_passes = True
    if jax.__version_info__ < (0, 11):
        options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
    return options


def quickly():
    return mock.patch.object(compiler, "get_compile_options", _quick_options)


def in_full(wanted=True):
    """As a user's program is compiled."""
    if not wanted:
        return contextlib.nullcontext()
    return mock.patch.object(compiler, "get_compile_options", _usual_options)
