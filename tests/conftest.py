import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

import onnx2jax.ops  # noqa: F401 (registers the built-in operators)
from onnx2jax.core.registry import OPERATORS
from tests import code_generation

jax.config.update("jax_num_cpu_devices", 2)
# The commands would fill the user's cache, both in this process and in those that it starts.
jax.config.update("jax_enable_compilation_cache", False)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    optimised = item.config.getoption("optimised") or item.get_closest_marker("optimised")
    with code_generation.in_full() if optimised else code_generation.quickly():
        return (yield)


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


@pytest.fixture
def portable(monkeypatch):
    """For a test of the jax.numpy forms, which a native kernel would stand in for."""
    monkeypatch.setenv("ONNX2JAX_KERNELS", "portable")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty hub, and an empty cache for what is downloaded from it."""
    from tests import fake_hub

    with fake_hub.serving(monkeypatch, tmp_path / "hub") as served:
        yield served
