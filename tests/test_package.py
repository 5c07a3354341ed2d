"""What holds of the package as a whole, mostly in a fresh interpreter."""

import os
import subprocess
import sys

import jax
import numpy as np
import onnx

import onnx2jax
from tests.support import graph, ints, normal


def output_of(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, check=True, capture_output=True, text=True
    ).stdout


def test_importing_starts_no_backend_and_leaves_x64_off():
    # JAX refuses to change the number of devices once a backend has started.
    code = """
from onnx2jax import *
import jax, onnx2jax.backend
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count("cpu"), jax.config.jax_enable_x64)"""

    assert output_of(code).split() == ["3", "False"]


def test_the_interface_is_what_the_manual_names():
    errors = {
        "Error",
        "InvalidModel",
        "InvalidInput",
        "Unsupported",
        "NotStatic",
        "NotStreamable",
        "PrecisionWarning",
        "RecompileWarning",
    }

    assert set(onnx2jax.__all__) == errors | {
        "compile",
        "Model",
        "Outputs",
        "Padded",
        "pulsify",
        "Stream",
        "register_op",
        "stateful",
        "Cell",
    }
    assert all(getattr(onnx2jax, name).__doc__ for name in onnx2jax.__all__)


def test_a_second_start_hits_the_persistent_cache(tmp_path):
    body = """c = Conv<pads=[1,1]>(x, k) q = MatMul(c, wq) v = MatMul(c, wv) s = Add(q, v) m = Greater(s, c)
        i = NonZero(m) y = Cast<to=1>(i) n = Shape<end=1>(x) trips = Mul(n, two)
        z = Loop(trips, "", s) <body = step (int64 t, bool go, float[1,2,4] h)
        => (bool more, float[1,2,4] next) { p = Mul(h, q) next = Add(p, v) more = Identity(go) }>"""
    model = graph(
        body,
        "y, z",
        x="float[1,2,4]",
        k=normal(2, 2, 3),
        wq=normal(4, 4),
        wv=normal(4, 4, seed=1),
        two=ints(2),
    )
    onnx.save(model, tmp_path / "model.onnx")
    code = """
import sys, jax, numpy as np, onnx2jax
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
onnx2jax.compile(sys.argv[1])(np.ones((1, 2, 4), "f4"))
print(events.count("cache_hits"), events.count("cache_misses"))"""
    cache = {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    first, second = (
        output_of(code, tmp_path / "model.onnx", PYTHONHASHSEED=seed, **cache).split() for seed in "12"
    )

    assert first[0] == second[1] == "0"
    assert first[1] == second[0] != "0"


def test_a_profile_shows_the_names_of_nodes():
    model = onnx2jax.compile(graph('["/encoder/squash"] y = Tanh(x)', x="float[2]"))

    assert "encoder/squash" in jax.jit(model).lower(np.ones(2, "f4")).as_text(debug_info=True)
