"""Streams beside tract's pulse, which runs on the CPU."""

import tempfile
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np
import onnx
import tract

import onnx2jax
from benchmarks import models
from benchmarks.measure import ratio, require_agreement, session
from benchmarks.models import normal

STEPS = 64
# The model, its inputs for all steps, and their time axis.
STREAMS = {
    "TCN": (models.tcn, {"x": normal(1, 1, 16 * STEPS)}, 2),
    "LSTM": (models.lstm, {"x": normal(1, STEPS, 40)}, 1),
    "DeepFilterNet3 encoder": (models.deepfilternet_encoder, models.deepfilternet_features(STEPS), 2),
    "Piper vocoder": (models.piper_vocoder, {models.LATENT: normal(1, 192, STEPS)}, 2),
}


def pulsed_by_tract(path, chunk, axis, size):
    model = tract.onnx().load(path)
    for index, x in enumerate(chunk.values()):
        model.set_input_fact(
            index, ",".join([*map(str, x.shape[:axis]), "S", *map(str, x.shape[axis + 1 :]), "f32"])
        )
    for index in range(model.output_count()):
        model.set_output_fact(index, None)
    typed = model.into_model()
    typed.transform(tract.Pulse(size, symbol="S"))
    return typed.into_runnable().spawn_state()


def saved_step(stream, chunks, size):
    """A function that takes the chunks through the saved step in ONNX Runtime, as a plain client does."""
    with tempfile.TemporaryDirectory() as folder:
        stream.save(path := Path(folder) / "step.onnx")
        step, declared = session(path), onnx.load(path).graph.input
    types = {x.name: x.type.tensor_type for x in declared if x.name.startswith("state.")}
    zeros = [
        np.zeros([n.dim_value for n in x.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(x.elem_type))
        for x in types.values()
    ]
    wanted, valid = [*(f"next_{name}" for name in types), *stream.outputs], np.array(size)

    def run():
        results, rows = zeros, []
        for chunk in chunks:
            results = step.run(wanted, dict(zip(types, results, strict=False), valid=valid, **chunk))
            rows.append(results[len(types) :])
        return rows

    return run


def compare(name, path, feeds, axis):
    stacked = {key: np.stack(np.split(x, STEPS, axis)) for key, x in feeds.items()}
    chunks = [{key: x[step] for key, x in stacked.items()} for step in range(STEPS)]
    size = next(iter(chunks[0].values())).shape[axis]
    stream = onnx2jax.pulsify(onnx2jax.compile(path), axis=dict.fromkeys(feeds, axis), size=size)
    require_agreement(name, jax.tree.leaves(stream.scan(feeds)), session(path).run(None, feeds), 1e-3)
    live, start, theirs = stream.open(), stream.init(), pulsed_by_tract(path, chunks[0], axis, size)
    scan = jax.jit(lambda stream, state, chunks: jax.lax.scan(stream.step, state, chunks)[1])

    saved = saved_step(stream, chunks, size)
    for y, ours in zip(
        jax.tree.leaves(scan(stream, start, stacked)), zip(*saved(), strict=True), strict=True
    ):
        require_agreement(f"{name}, saved", [np.stack(ours)], [np.asarray(y)], 1e-3)

    def peer():
        return [[y.to_numpy() for y in theirs.run(list(chunk.values()))] for chunk in chunks]

    return (
        ratio(f"{name}, pushed", lambda: [jax.device_get(live.push(chunk)) for chunk in chunks], peer),
        ratio(f"{name}, scan", lambda: jax.device_get(scan(stream, start, stacked)), peer),
        ratio(f"{name}, saved", saved, peer),
    )


def against_tract():
    """our time for 64 steps, tract's, and the ratio"""
    ratios = {name: compare(name, path(), feeds, axis) for name, (path, feeds, axis) in STREAMS.items()}
    pushed, scanned, saved = map(geometric_mean, zip(*ratios.values(), strict=True))
    print(f"  geometric mean: pushed {pushed:.2f}x (aim 0.9), in lax.scan {scanned:.2f}x (aim 0.25)")
    print(f"  saved step in ONNX Runtime: {saved:.2f}x (aim 1.5)")
    ways = ("pushed", "in lax.scan")
    return {f"{name}, {way}": own[index] for index, way in enumerate(ways) for name, own in ratios.items()}
