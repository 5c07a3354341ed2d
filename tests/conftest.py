import jax
import pytest
from hypothesis import HealthCheck, settings

import onnx2jax.ops  # noqa: F401 (registers the built-in operators)
from onnx2jax.core.registry import OPERATORS

jax.config.update("jax_num_cpu_devices", 2)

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
