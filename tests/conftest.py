import gc

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax._src import compiler

import onnx2jax.ops  # noqa: F401 (registers the built-in operators)
from onnx2jax.core.registry import OPERATORS

jax.config.update("jax_num_cpu_devices", 2)
gc.set_threshold(50_000, 20, 100)  # tracing makes many short-lived objects

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
# pytest --hypothesis-profile=thorough
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=400)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile every test as a user's program is")


@pytest.fixture(autouse=True, scope="module")
def _quick_code_generation(request):
    """Most tests compile a tiny program to run it once, and spend most of their time on its machine code.

    XLA's own rewrites still run. A module that is about the machine code too has the mark `optimised`.
    """
    usual = compiler.get_compile_options

    def quick(*args, **kwargs):
        options = usual(*args, **kwargs)
        options.executable_build_options.debug_options.xla_backend_optimization_level = 0
        options.executable_build_options.debug_options.xla_llvm_disable_expensive_passes = True
        if jax.__version_info__ < (0, 11):
            options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
        return options

    with pytest.MonkeyPatch.context() as patch:
        if not (request.config.getoption("optimised") or request.node.get_closest_marker("optimised")):
            patch.setattr(compiler, "get_compile_options", quick)
        yield


@pytest.fixture(autouse=True)
def _forget_custom_operators():
    built_in = set(OPERATORS)
    yield
    for key in OPERATORS.keys() - built_in:
        del OPERATORS[key]


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
