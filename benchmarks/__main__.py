"""Times onnx2jax beside ONNX Runtime and tract, on JAX's default device. Run it on a quiet machine."""

import argparse

import cpuinfo
import jax
import onnxruntime

from benchmarks import calls, decoding, layers, memory, picture, startup, streams, traffic, whole
from benchmarks.measure import cores
from onnx2jax.kernels.native.library import kernels_in_use

SECTIONS = {
    "float32": whole.float32,
    "bfloat16": whole.bfloat16,
    "gradients": whole.gradients,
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
PICTURED = {
    "float32": "Whole models, beside ONNX Runtime",
    "decoding": "Text generation, beside ONNX Runtime",
    "streams": "Streams, beside tract",
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
parser.add_argument(
    "--picture", metavar="FILE", help=f"also run {', '.join(PICTURED)}, and draw their ratios"
)
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(sorted(unknown))}")
chosen = dict.fromkeys([*(PICTURED if options.picture else ()), *options.sections] or SECTIONS)

brand = cpuinfo.get_cpu_info().get("brand_raw", "a processor")
processor = f"{cores()} cores of {brand}, {kernels_in_use()} kernels"
device = processor if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
setting = f"{device}, jax {jax.__version__}, ONNX Runtime {onnxruntime.__version__}"
print(setting)
ratios = {}
for name in chosen:
    print(f"\n{name}: {SECTIONS[name].__doc__}", flush=True)
    ratios[name] = SECTIONS[name]()
if options.picture:
    picture.draw(options.picture, {title: ratios[name] for name, title in PICTURED.items()}, setting)
