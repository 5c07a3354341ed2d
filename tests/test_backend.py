"""The standard's suites through `onnx2jax.backend`, with every case that fails listed beside why."""

import dataclasses
import functools
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx.backend.test.runner import Runner

import onnx2jax
from onnx2jax import backend
from tests import code_generation
from tests.support import assert_close, graph, normal

_DRAWS = "compares random draws with NumPy's"
FAILING = {
    "test_attention_4d_causal_fp16_expanded": "expects the rounding of a softmax worked out in float16",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts the overhang of ceil_mode as padding; ONNX Runtime does not, and nor do we"
    ),
    "test_bernoulli": _DRAWS,
    "test_bernoulli_double": _DRAWS,
    "test_bernoulli_double_expanded": _DRAWS,
    "test_bernoulli_expanded": _DRAWS,
    "test_bernoulli_seed": _DRAWS,
    "test_bernoulli_seed_expanded": _DRAWS,
    "test_loop16_seq_none": "the runner cannot compare a sequence that holds a scalar",
    "test_training_dropout": _DRAWS,
    "test_training_dropout_default": _DRAWS,
    "test_training_dropout_default_mask": _DRAWS,
    "test_training_dropout_mask": _DRAWS,
}
# These expect NumPy's rounding error, 2e-7, where the exact answer is 0. Some builds of XLA share it.
EITHER_WAY = {"test_dft_inverse", "test_dft_inverse_opset19"}
SHARDS = 24


@functools.cache
def node_cases():
    """Building them takes seconds, so it waits until a test runs rather than slow every collection."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def stored_cases(kind):
    """Their models stay on disk until a test runs."""
    cases = sorted(load_model_tests(kind=kind), key=lambda case: case.name)
    return [pytest.param(case, id=case.name) for case in cases]


def with_stored_data(case):
    def tensors(folder, role):
        return [onnx.load_tensor(path) for path in sorted(folder.glob(f"{role}_*.pb"))]

    folders = sorted(Path(case.model_dir).glob("test_data_set_*"))
    data_sets = [(tensors(folder, "input"), tensors(folder, "output")) for folder in folders]
    assert data_sets
    return dataclasses.replace(case, model=onnx.load(Path(case.model_dir, "model.onnx")), data_sets=data_sets)


def with_light_model(case):
    """A real network whose weights are all one constant, with the input that onnx's runner makes for it."""
    stem = Path(DATA_DIR, "light", f"light_{case.model_name}")
    model = onnx.load(f"{stem}.onnx")
    initializers = {x.name for x in model.graph.initializer}
    inputs = [Runner.generate_dummy_data(x) for x in model.graph.input if x.name not in initializers]
    outputs = [onnx.load_tensor(f"{stem}_output_{index}.pb") for index in range(len(model.graph.output))]
    return dataclasses.replace(case, model=model, data_sets=[(inputs, outputs)])


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def failure(case):
    """Why a case fails, or None."""
    try:
        prepared = backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            # XLA's quick code generator turns a negative zero into NaN in these types.
            with code_generation.in_full("FNUZ" in case.name):
                got = prepared.run(list(map(as_array, inputs)))
            Runner.assert_similar_outputs(list(map(as_array, outputs)), got, case.rtol, case.atol)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


@pytest.mark.standard
@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases_pass_but_for_those_listed(shard):
    cases = np.array_split(np.array(node_cases(), object), SHARDS)[shard]
    with jax.enable_x64(True):
        failures = {case.name: reason for case in cases if (reason := failure(case))}
    jax.clear_caches()
    failures = {name: reason for name, reason in failures.items() if name not in EITHER_WAY}

    assert {name: reason for name, reason in failures.items() if name not in FAILING} == {}
    assert [case.name for case in cases if case.name in FAILING] == list(failures)


def assert_passes_unless_listed(case):
    with jax.enable_x64(True):
        reason = failure(case)
    jax.clear_caches()
    assert (reason is not None) == (case.name in FAILING), reason or "it passes, but is listed as failing"


@pytest.mark.parametrize("case", stored_cases("simple"))
def test_simple_models_pass_but_for_those_listed(case):
    assert_passes_unless_listed(with_stored_data(case))


@pytest.mark.standard
@pytest.mark.parametrize("case", stored_cases("real"))
def test_light_models_pass_but_for_those_listed(case):
    assert_passes_unless_listed(with_light_model(case))


def test_every_listed_case_exists():
    cases = [*node_cases(), *load_model_tests(kind="simple"), *load_model_tests(kind="real")]
    assert FAILING.keys() | EITHER_WAY <= {case.name for case in cases}


def test_inputs_come_by_position_or_name_and_outputs_are_numpy():
    model, x = graph("y = Neg(x)", x="float[2]"), normal(2)
    for inputs in (x, [x], {"x": x}):
        outputs = backend.run_model(model, inputs)
        assert isinstance(outputs["y"], np.ndarray)
        assert_close(outputs, [-x])


@pytest.mark.parametrize("device", ["CPU:99", "CPU:first", "ABACUS"])
def test_a_missing_device_is_refused(device):
    assert backend.supports_device("CPU") and not backend.supports_device(device)
    with pytest.raises(onnx2jax.InvalidInput, match="no device"):
        backend.prepare(graph("y = Neg(x)", x="float[2]"), device)
