"""Single layers of many shapes beside ONNX Runtime, to find the cliffs that a whole model's mean hides."""

import math
import time
from statistics import geometric_mean

import jax
import numpy as np

import onnx2jax
from benchmarks.measure import require_agreement, session
from benchmarks.models import from_text, normal

CLIFF = 3  # times ONNX Runtime's time
GRADIENT_CLIFF = 6  # times the slower side's forward time; the two gradients take at least twice that


def conv(shape, features, kernel, stride=1, dilation=1, group=1, op="Conv"):
    """With the padding that keeps the size at a stride of 1."""
    rank = len(shape) - 2
    kernel = [kernel] * rank if isinstance(kernel, int) else kernel
    pads = [max((size - 1) * dilation + 1 - stride + 1, 0) // 2 for size in kernel] * 2
    attributes = f"strides={[stride] * rank}, dilations={[dilation] * rank}, pads={pads}, group={group}"
    channels = (features, shape[1] // group) if op == "Conv" else (shape[1], features // group)
    w = normal(*channels, *kernel) / math.sqrt(math.prod(kernel) * shape[1] / group)
    return shape, [f"y = {op}<{attributes}>(x, w)"], {"w": w}


def depthwise(shape, kernel, **options):
    return conv(shape, shape[1], kernel, group=shape[1], **options)


def transposed(shape, features, kernel, stride, group=1):
    return conv(shape, features, kernel, stride, group=group, op="ConvTranspose")


def dense(rows, inner, columns):
    return (rows, inner), ["y = MatMul(x, w)"], {"w": normal(inner, columns) / math.sqrt(inner)}


def attention(*shape):
    nodes = [
        "k = Transpose<perm=[0,1,3,2]>(x) q = Mul(x, w)",
        "s = MatMul(q, k) p = Softmax<axis=-1>(s) y = MatMul(p, x)",
    ]
    return shape, nodes, {"w": normal(shape[-1]) / shape[-1]}


LAYERS = {
    "stem 7x7 /2": (conv, (1, 3, 224, 224), 64, 7, 2),
    "stem 3x3 /2": (conv, (1, 3, 224, 224), 16, 3, 2),
    "patches 16x16 /16": (conv, (1, 3, 224, 224), 192, 16, 16),
    "1x1": (conv, (1, 64, 56, 56), 256, 1),
    "1x1 /2": (conv, (1, 256, 28, 28), 512, 1, 2),
    "3x3, 16 channels": (conv, (1, 16, 112, 112), 16, 3),
    "3x3, 64 channels": (conv, (1, 64, 56, 56), 64, 3),
    "3x3, 256 channels": (conv, (1, 256, 14, 14), 256, 3),
    "3x3, 512 channels": (conv, (1, 512, 7, 7), 512, 3),
    "3x3, large map": (conv, (1, 64, 400, 160), 64, 3),
    "3x3 /2": (conv, (1, 128, 56, 56), 128, 3, 2),
    "3x3 dilated": (conv, (1, 64, 32, 32), 64, 3, 1, 4),
    "3x3 from 1 channel": (conv, (1, 1, 128, 128), 32, 3),
    "3x3 to 1 feature": (conv, (1, 32, 128, 128), 1, 3),
    "5x5 to 3 features": (conv, (1, 32, 96, 96), 3, 5),
    "3x3x3": (conv, (1, 16, 8, 28, 28), 32, 3),
    "2 groups": (conv, (1, 64, 28, 28), 64, 3, 1, 1, 2),
    "32 groups": (conv, (1, 128, 28, 28), 128, 3, 1, 1, 32),
    "8 groups /2": (conv, (1, 128, 28, 28), 128, 3, 2, 1, 8),
    "4 groups 1x1": (conv, (1, 256, 28, 28), 256, 1, 1, 1, 4),
    "depthwise 3x3": (depthwise, (1, 96, 56, 56), 3),
    "depthwise 3x3 /2": (conv, (1, 96, 56, 56), 96, 3, 2, 1, 96),
    "depthwise 7x7": (depthwise, (1, 96, 28, 28), 7),
    "depthwise 13x13": (depthwise, (1, 64, 28, 28), 13),
    "depthwise, 2 features each": (conv, (1, 32, 56, 56), 64, 3, 1, 1, 32),
    "1-D 3": (conv, (1, 128, 1024), 128, 3),
    "1-D 7 dilated": (conv, (1, 32, 8192), 32, 7, 1, 3),
    "1-D 3 /2": (conv, (1, 256, 800), 256, 3, 2),
    "1-D 10 /5 from 1 channel": (conv, (1, 1, 16000), 256, 10, 5),
    "1-D 400 /160 from 1 channel": (conv, (1, 1, 32000), 402, 400, 160),
    "1-D 101, 1 channel": (conv, (1, 1, 16000), 1, 101),
    "1-D 7 to 1 feature": (conv, (1, 32, 16384), 1, 7),
    "1-D 128, 16 groups": (conv, (1, 256, 100), 256, 128, 1, 1, 16),
    "1-D 41 /4, 16 groups": (conv, (1, 64, 2048), 256, 41, 4, 1, 16),
    "1-D depthwise 31": (depthwise, (1, 256, 500), 31),
    "1-D depthwise 255": (depthwise, (1, 64, 500), 255),
    "transposed 2x2 /2": (transposed, (1, 64, 56, 56), 32, 2, 2),
    "transposed 4x4 /2": (transposed, (1, 128, 16, 16), 64, 4, 2),
    "transposed to 1 feature": (transposed, (1, 32, 80, 80), 1, 2, 2),
    "transposed depthwise": (transposed, (1, 64, 32, 32), 64, 4, 2, 64),
    "transposed 1-D 16 /8": (transposed, (1, 128, 256), 64, 16, 8),
    "transposed 1-D 512 /128": (transposed, (1, 514, 100), 1, 512, 128),
    "dense, 1 row": (dense, 1, 768, 3072),
    "dense, 8 rows": (dense, 8, 768, 3072),
    "dense, 128 rows": (dense, 128, 384, 1536),
    "attention, 128 keys": (attention, 4, 12, 128, 32),
    "attention, 1500 keys": (attention, 1, 6, 1500, 64),
}


def least_time(function, seconds=0.05):
    times = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def compare(name):
    """Our forward time over ONNX Runtime's, and that of the gradients to input and weights over ours."""
    layer, *arguments = LAYERS[name]
    shape, nodes, weights = layer(*arguments)
    unknown = ",".join("?" * len(shape))
    proto = from_text(f"(float{list(shape)} x) => (float[{unknown}] y)", nodes, weights)
    model, peer, x = onnx2jax.compile(proto), session(proto), normal(*shape)
    y, on_device = model(x), jax.device_put(x)
    pull_back = jax.jit(lambda model, x, slope: jax.vjp(lambda model, x: model(x), model, x)[1](slope))
    ours = least_time(lambda: model(on_device))
    gradient = least_time(lambda: pull_back(model, on_device, y))
    # The peer goes last, as its threads keep spinning after a run.
    require_agreement(name, [np.asarray(y)], peer.run(None, {"x": x}), 1e-4)
    theirs = least_time(lambda: peer.run(None, {"x": x}))
    is_cliff = ours > CLIFF * theirs or gradient > GRADIENT_CLIFF * max(ours, theirs)
    print(
        f"  {name:30} {ours:7.2f} ms {theirs:7.2f} ms {ours / theirs:6.2f}x "
        f"{gradient:7.2f} ms {gradient / ours:6.2f}x{'  cliff' * is_cliff}",
        flush=True,
    )
    return ours / theirs, gradient / ours


def sweep(names=LAYERS):
    """our time, ONNX Runtime's and the ratio; then the gradients' time, and that over our forward time"""
    for title, ratios in zip(("forward", "gradients"), zip(*map(compare, names), strict=True), strict=True):
        print(f"  {title}: geometric mean {geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")
