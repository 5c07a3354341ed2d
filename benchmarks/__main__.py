"""Times onnx2jax beside ONNX Runtime and tract, on JAX's default device. Run it on a quiet machine."""

import argparse
import os
import platform

import jax
import onnxruntime

from benchmarks import calls, decoding, layers, memory, startup, streams, traffic, whole

SECTIONS = {
    "float32": whole.float32,
    "bfloat16": whole.bfloat16,
    "layers": layers.sweep,
    "calls": calls.overhead,
    "decoding": decoding.greedy_tokens,
    "traffic": traffic.varying_sizes,
    "streams": streams.against_tract,
    "startup": startup.first_result,
    "restart": startup.with_warm_cache,
    "scaling": startup.scaling,
    "memory": memory.peak,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
chosen = parser.parse_args().sections or list(SECTIONS)
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(sorted(unknown))}")

print(
    f"jax {jax.__version__} on {jax.devices()[0].device_kind}, ONNX Runtime {onnxruntime.__version__}, "
    f"{platform.machine()} with {os.cpu_count()} cores"
)
for name in chosen:
    print(f"\n{name}: {SECTIONS[name].__doc__}", flush=True)
    SECTIONS[name]()
