"""Layers as PyTorch's two exporters write them."""

import re

import numpy as np

from tests.support import declared, graph, ints, normal

NUMBERS = {"root2": 2**0.5, "half": 0.5, "one": 1, "two": 2, "three": 3, "cubic": 0.044715, "eps": 1e-5}
NUMBERS |= {"slope": (2 / np.pi) ** 0.5, "zero": 0, "zeros": [0], "third": 1 / 3}
STORED = {name: np.float32(x) for name, x in NUMBERS.items()}
STORED |= {"gain": normal(4), "shift": normal(4, seed=1), "last": ints(-1), "first": ints(0)}
MASK = np.where(np.tri(5, 5, -1), 0, -np.inf).astype(np.float32)  # the first query sees no key
FEEDS = {name: normal(2, 3, 5, 4, seed=name) for name in "xkv"} | {"mask": MASK, "bias": normal(2, 1, 1, 5)}

_SCORES = "t = Transpose<perm=[0,1,3,2]>(k) p = MatMul(x, t)"
_MASKED = "b = Add(p, mask) w = Softmax(b) n = IsNaN(w)"
ATTENTION = {
    "eager": f"{_SCORES} s = Div(p, two) b = Add(s, bias) w = Softmax<axis=-1>(b) y = MatMul(w, v)",
    "counted from the front": f"{_SCORES} s = Mul(p, third) w = Softmax<axis=3>(s) y = MatMul(w, v)",
    "cast": f"{_SCORES} b = Add(bias, p) w = Softmax(b) c = Cast<to=1>(w) y = MatMul(c, v)",
    "TorchScript": f"{_SCORES} {_MASKED} u = Where(n, zero, w) y = MatMul(u, v)",
    "dynamo": f"{_SCORES} {_MASKED} u = Where(n, zeros, w) y = MatMul(u, v)",
}
_ERF = "d = Div(x, root2) e = Erf(d) a = Add(e, one)"
_TANH = "p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) u = Mul(s, slope) t = Tanh(u) a = Add(t, one)"
GELU = {
    "TorchScript": f"{_ERF} m = Mul(x, a) y = Mul(m, half)",
    "dynamo": f"{_ERF} m = Mul(half, a) y = Mul(x, m)",
    "tanh": f"{_TANH} m = Mul(x, half) y = Mul(m, a)",
    "tanh by products": _TANH.replace("p = Pow(x, three)", "o = Mul(x, x) p = Mul(x, o)")
    + " m = Mul(x, a) y = Mul(half, m)",
}
_NORMALISED = """m = ReduceMean(x, last) d = Sub(x, m) p = Pow(d, two) var = ReduceMean(p, last)
    a = Add(var, eps) r = Sqrt(a) n = Div(d, r)"""
LAYER_NORM = {
    "with a bias": f"{_NORMALISED} g = Mul(n, gain) y = Add(g, shift)",
    "without": f"{_NORMALISED} y = Mul(gain, n)",
}


def spelled(body, outputs="y", **options):
    """The model, and inputs for it."""
    words = set(re.findall(r"\w+", body))
    feeds = {name: x for name, x in FEEDS.items() if name in words}
    stored = {name: x for name, x in STORED.items() if name in words}
    return graph(
        body, outputs, **{name: declared(x) for name, x in feeds.items()}, **stored, **options
    ), feeds
