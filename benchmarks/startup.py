"""The time from a file to its first result, split into our share and XLA's."""

import tempfile
import time
from pathlib import Path
from statistics import median

import jax
import onnx

import onnx2jax
from benchmarks.measure import in_fresh_process, session
from benchmarks.models import from_text, normal, phonemes, piper
from benchmarks.whole import WORKLOADS

# Ours is the rest: reading the file, the passes, packing, tracing and JAX's lowering to StableHLO.
XLA_EVENT = "/jax/core/compile/backend_compile_duration"
RESTARTED = {
    **{name: WORKLOADS[name] for name in ("MiniLM, 1 x 128", "ResNet-50, batch 1")},
    "Piper, 40 phonemes": (piper, phonemes(40)),
}


def shares(path, workload):
    feeds = WORKLOADS[workload][1] if workload else {"h0": normal(1, 8)}
    compile_model, compiling = onnx2jax.compile, []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * (event == XLA_EVENT))
    )
    jax.devices()
    start = time.perf_counter()
    model = compile_model(path)
    jax.block_until_ready(model.run(feeds))
    first = time.perf_counter()
    jax.block_until_ready(model.run(feeds))
    running = time.perf_counter() - first
    return {"ours": first - start - sum(compiling) - running, "xla": sum(compiling), "total": first - start}


def first_result():
    """seconds from file to first result, in a fresh process (aim: ours at most XLA's, about 3 in all)"""
    for name in ("ResNet-50, batch 1", "MiniLM, 1 x 128"):
        runs = [in_fresh_process(shares, str(WORKLOADS[name][0]()), name) for _ in range(3)]
        took = sorted(runs, key=lambda run: run["total"])[1]
        print(
            f"  {name:30} ours {took['ours']:.2f}, XLA {took['xla']:.2f}, in all {took['total']:.2f}",
            flush=True,
        )


def from_cache(path, workload, folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    feeds, compile_model = RESTARTED[workload][1], onnx2jax.compile
    jax.devices()
    start = time.perf_counter()
    jax.block_until_ready(compile_model(path).run(feeds))
    return time.perf_counter() - start


def by_peer(path, workload):
    jax.devices()
    start = time.perf_counter()
    session(path).run(None, RESTARTED[workload][1])
    return time.perf_counter() - start


def with_warm_cache():
    """seconds from file to first result in a fresh process, once JAX's persistent cache has the programs"""
    for name, (path, _) in RESTARTED.items():
        with tempfile.TemporaryDirectory() as folder:
            _, *warm = (in_fresh_process(from_cache, str(path()), name, folder) for _ in range(4))
        peer = [in_fresh_process(by_peer, str(path()), name) for _ in range(3)]
        print(f"  {name:30} ours {median(warm):.2f}, ONNX Runtime {median(peer):.2f}", flush=True)


def chain(layers):
    """Five nodes a layer: a dense layer, and a reshape to a computed shape."""
    nodes = [
        f"m{i} = MatMul(h{i}, w{i}) a{i} = Add(m{i}, b{i}) t{i} = Tanh(a{i}) s{i} = Shape(t{i}) "
        f"h{i + 1} = Reshape(t{i}, s{i})"
        for i in range(layers)
    ]
    weights = {f"{kind}{i}": x for kind, x in (("w", normal(8, 8)), ("b", normal(8))) for i in range(layers)}
    return from_text(f"(float[N, 8] h0) => (float[N, 8] h{layers})", nodes, weights)


def scaling():
    """our share of the time to the first result, as the graph grows"""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for nodes in (1_000, 10_000):
            path = str(Path(folder, "chain.onnx"))
            onnx.save(chain(nodes // 5), path)
            seconds[nodes] = in_fresh_process(shares, path, None)["ours"]
            print(f"  {nodes:6,} nodes {seconds[nodes]:6.2f} s", flush=True)
    print(f"  growth {seconds[10_000] / seconds[1_000]:.1f}x (aim 15)")
