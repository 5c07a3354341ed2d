"""Peak resident memory for a model of 1 GB with external data. It reads /proc, so it needs Linux."""

import re
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx

import onnx2jax
from benchmarks.measure import in_fresh_process
from benchmarks.models import from_text, normal

LAYERS, WIDTH = 16, 4096
WEIGHTS = LAYERS * WIDTH * WIDTH * 4
STATUS = Path("/proc/self/status")


def write_model(folder, offset):
    nodes = [f"m{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(m{i})" for i in range(LAYERS)]
    model = from_text(f"(float[N, {WIDTH}] h0) => (float[N, {WIDTH}] h{LAYERS})", nodes, {})
    content = (normal(WIDTH, WIDTH) / 64).tobytes()
    with Path(folder, "weights").open("wb") as file:
        file.write(bytes(offset))
        for i in range(LAYERS):
            tensor = model.graph.initializer.add(
                name=f"w{i}", dims=[WIDTH, WIDTH], data_type=onnx.TensorProto.FLOAT
            )
            tensor.data_location = tensor.EXTERNAL
            for key, value in {"location": "weights", "offset": file.tell(), "length": len(content)}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(content)
    Path(folder, "model.onnx").write_bytes(model.SerializeToString())
    return str(Path(folder, "model.onnx"))


def high_water_mark():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", STATUS.read_text())[1])


def growth(path):
    (jnp.ones(8) + 1).block_until_ready()
    idle = high_water_mark()
    np.asarray(onnx2jax.compile(path)(normal(1, WIDTH)))
    return high_water_mark() - idle


def peak():
    """peak memory to load and run a 1 GB model, over an idle JAX process, as a multiple of its weights"""
    if not STATUS.exists():
        print("  not measured: this system has no /proc")
        return
    for name, offset in (("aligned", 0), ("not aligned", 4)):
        with tempfile.TemporaryDirectory() as folder:
            multiple = in_fresh_process(growth, write_model(folder, offset)) / WEIGHTS
        print(f"  {name:30} {multiple:.2f}x (aim 2.2)", flush=True)
