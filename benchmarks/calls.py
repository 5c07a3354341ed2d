"""What our own Python adds to a call, on a model so small that little else is left."""

import timeit

import jax
import jax.numpy as jnp
import numpy as np

import onnx2jax
from benchmarks.models import from_text, normal


def microseconds(*sides, rounds=20, calls=100):
    """The least time of each. The sides take turns, so that drift hits all alike."""
    times = [[] for _ in sides]
    for _ in range(rounds):
        for side, own in zip(sides, times, strict=True):
            own += timeit.repeat(side, number=1, repeat=calls)
    return [min(own) * 1e6 for own in times]


def compare(name, ours, bare):
    mine, theirs = microseconds(lambda: np.asarray(ours()), lambda: np.asarray(bare()))
    print(f"  {name:30} {mine:7.1f} us {theirs:7.1f} us {mine - theirs:+7.1f}", flush=True)


def overhead():
    """a warm call, the same arithmetic under a bare jax.jit, and the difference (aim: 15 us)"""
    gain = normal(8)
    scaled = from_text("(float[1, T, 8] x) => (float[1, T, 8] y)", ["s = Mul(x, g) y = Tanh(s)"], {"g": gain})
    summed = from_text(
        "(float[1, 8] x, float[1, 8] h) => (float[1, 8] y, float[1, 8] h_out)",
        ["h_out = Add(x, h) s = Mul(h_out, g) y = Tanh(s)"],
        {"g": gain},
    )
    model, x, gain = onnx2jax.compile(scaled), normal(1, 4, 8), jnp.asarray(gain)
    bare, on_device = jax.jit(lambda x, gain: jnp.tanh(x * gain)), jnp.asarray(x)
    compare("model(x), NumPy", lambda: model(x), lambda: bare(x, gain))
    compare("model(x), JAX", lambda: model(on_device), lambda: bare(on_device, gain))
    compare("model.run", lambda: model.run({"x": x})["y"], lambda: bare(x, gain))

    longer = normal(1, 5, 8)
    compare("padded to a bucket and trimmed", lambda: model(longer), lambda: bare(longer, gain))

    live = onnx2jax.pulsify(model, axis="T", size=4).open()
    compare("live.push", lambda: live.push(x), lambda: bare(x, gain))

    cell = onnx2jax.stateful(onnx2jax.compile(summed))
    state, row = cell.init(), normal(1, 8)
    step = jax.jit(lambda h, x, gain: (x + h, jnp.tanh((x + h) * gain)))
    compare("cell.step", lambda: cell.step(state, row)[1], lambda: step(state["h"], row, gain)[1])
