"""Whole models beside ONNX Runtime. Both sides take NumPy arrays in and give NumPy arrays out."""

from statistics import geometric_mean

import jax

import onnx2jax
from benchmarks import models
from benchmarks.measure import ratio, require_agreement, session
from benchmarks.models import normal, tokens
from examples.hub_models import resnet50

MINILM = {
    "MiniLM, 1 x 128": (models.minilm, tokens(1, 128)),
    "MiniLM, 16 x 128": (models.minilm, tokens(16, 128)),
}
WORKLOADS = {
    "ResNet-50, batch 1": (resnet50, {"pixel_values": normal(1, 3, 224, 224)}),
    "ResNet-50, batch 8": (resnet50, {"pixel_values": normal(8, 3, 224, 224)}),
    **MINILM,
    "Whisper tiny encoder": (models.whisper_encoder, {"mel": normal(1, 80, 3000) / 2}),
    "PP-OCR detector": (models.ocr_detector, {"x": normal(1, 3, 320, 320) / 2}),
    "Piper vocoder": (models.piper_vocoder, {models.LATENT: normal(1, 192, 64)}),
    "DeepFilterNet3 encoder": (models.deepfilternet_encoder, models.deepfilternet_features(100)),
    "wav2vec 2.0 features": (models.wav2vec2_features, {"audio": normal(1, 1, 16000)}),
    "TCN": (models.tcn, {"x": normal(1, 1, 2048)}),
}


def compare(name, path, feeds, precision, tolerance):
    model, peer = onnx2jax.compile(path, precision=precision), session(path)
    require_agreement(name, model.run(feeds).values(), peer.run(None, feeds), tolerance)
    return ratio(name, lambda: jax.device_get(model.run(feeds)), lambda: peer.run(None, feeds))


def float32():
    """our time, ONNX Runtime's, and the ratio"""
    ratios = {
        name: compare(name, path(), feeds, "float32", 1e-3) for name, (path, feeds) in WORKLOADS.items()
    }
    mean, worst = geometric_mean(ratios.values()), max(ratios.values())
    print(f"  geometric mean {mean:.2f}x (aim 0.95), worst {worst:.2f}x (aim 1.25)")
    return ratios


def bfloat16():
    """our time with bfloat16 products, ONNX Runtime's in float32, and the ratio"""
    ratios = [compare(name, path(), feeds, "bfloat16", 0.05) for name, (path, feeds) in MINILM.items()]
    print(f"  geometric mean {geometric_mean(ratios):.2f}x (aim 0.8)")


@jax.jit
@jax.grad
def slopes(model, feeds):
    return (next(iter(model.run(feeds).values())) ** 2).mean()


def compare_gradient(name):
    path, feeds = WORKLOADS[name]
    model, peer = onnx2jax.compile(path()), session(path())
    ratio(name, lambda: jax.block_until_ready(slopes(model, feeds)), lambda: peer.run(None, feeds))


def gradients():
    """our time for the gradient to every weight, ONNX Runtime's for a forward pass alone, and the ratio"""
    for name in ("ResNet-50, batch 8", "MiniLM, 16 x 128", "Whisper tiny encoder", "wav2vec 2.0 features"):
        compare_gradient(name)
