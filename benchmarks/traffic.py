"""Inputs whose sizes vary from call to call, as a service gets them, beside ONNX Runtime."""

import time
from statistics import geometric_mean

import jax
import numpy as np

import onnx2jax
from benchmarks import models
from benchmarks.measure import require_agreement, session
from benchmarks.models import normal, tokens

CALLS = 60
_COMPILATION = "/jax/core/compile/backend_compile_duration"

TRAFFIC = {
    "MiniLM, 8 to 128 tokens": (models.minilm, lambda draw: tokens(1, draw(8, 128))),
    "MiniLM, 1 to 6 of those": (models.minilm, lambda draw: tokens(draw(1, 6), draw(8, 128))),
    "PP-OCR, sides of 256 to 512": (
        models.ocr_detector,
        lambda draw: {"x": normal(1, 3, 32 * draw(8, 16), 32 * draw(8, 16)) / 2},
    ),
    "Piper, 20 to 80 phonemes": (models.piper, lambda draw: models.phonemes(draw(20, 80))),
    "DeepFilterNet3, 0.5 to 4 s": (
        models.deepfilternet_encoder,
        lambda draw: models.deepfilternet_features(draw(50, 400)),
    ),
    "wav2vec 2.0, 0.5 to 2 s": (
        models.wav2vec2_features,
        lambda draw: {"audio": normal(1, 1, draw(8000, 32000))},
    ),
}


def seconds_each(run, requests):
    time.sleep(0.2)  # the other side's threads are still spinning
    seconds = []
    for feeds in requests:
        start = time.perf_counter()
        run(feeds)
        seconds.append(time.perf_counter() - start)
    return np.array(seconds)


def serve(name, path, make_feeds, compilations):
    """Cold is the first requests, compilations included. Warm is as many others, less any that compile."""
    generator = np.random.default_rng(0)
    first, later = (
        [make_feeds(lambda low, high: int(generator.integers(low, high + 1))) for _ in range(CALLS)]
        for _ in range(2)
    )
    model, peer, compiled = onnx2jax.compile(path), session(path), []

    def ours(feeds):
        before = len(compilations)
        jax.device_get(model.run(feeds))
        compiled.append(len(compilations) - before)

    def theirs(feeds):
        peer.run(None, feeds)

    cold = seconds_each(ours, first).sum(), seconds_each(theirs, first).sum()
    mine, other = seconds_each(ours, later), seconds_each(theirs, later)
    is_warm = np.equal(compiled[CALLS:], 0)
    warm = mine[is_warm].sum() / other[is_warm].sum()
    require_agreement(name, model.run(later[0]).values(), peer.run(None, later[0]), 1e-2)
    print(
        f"  {name:30} {sum(compiled[:CALLS]):3} {cold[0]:7.1f} s {cold[0] / cold[1]:6.1f}x {warm:6.2f}x",
        flush=True,
    )
    jax.clear_caches()
    return warm


def varying_sizes():
    """compilations and time for the first 60 calls; over ONNX Runtime's time, those calls and warm ones"""
    compilations = []

    def listen(event, seconds, **_):
        if event == _COMPILATION:
            compilations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    ratios = [serve(name, path(), feeds, compilations) for name, (path, feeds) in TRAFFIC.items()]
    print(f"  warm: geometric mean {geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x (aim 2)")
