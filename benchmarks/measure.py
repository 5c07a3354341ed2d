"""Interleaved timing, and the peer's session."""

import json
import os
import statistics
import subprocess
import sys
import time

import jax
import numpy as np
import onnx
import onnxruntime


def cores():
    """Those that this process may use, where the system tells."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def session(model):
    """ONNX Runtime with all its optimisations, on the GPU if JAX is there and this build can be."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = cores()
    providers = ["CPUExecutionProvider"]
    if jax.default_backend() == "gpu" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": 0}))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=providers)


def require_agreement(name, got, want, tolerance):
    for a, b in zip(got, want, strict=True):
        if (error := np.abs(a - b).max() / max(np.abs(b).max(), 1e-3)) > tolerance:
            sys.exit(f"{name} is off by {error:.1e} of its peak")


def ratio(name, ours, peer, rounds=5, seconds=0.3):
    """Our median time over the peer's. The sides take turns, so that drift hits both alike."""
    samples = {ours: [], peer: []}
    for _ in range(rounds):
        for side, times in samples.items():
            time.sleep(0.2)  # the other side's threads are still spinning
            side()
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                side()
                times.append(time.perf_counter() - start)
    mine, theirs = (statistics.median(times) * 1e3 for times in samples.values())
    print(f"  {name:30} {mine:9.2f} ms {theirs:9.2f} ms {mine / theirs:6.2f}x", flush=True)
    return mine / theirs


def in_fresh_process(function, *arguments):
    """The result of a module-level function, in an interpreter that has compiled nothing yet."""
    code = (
        f"import json, {function.__module__} as m; print(json.dumps(m.{function.__name__}(*{arguments!r})))"
    )
    result = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(result.stdout.splitlines()[-1])
