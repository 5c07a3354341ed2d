"""Random codes, and graphs of one node."""

import zlib

import jax.numpy as jnp
import numpy as np
from hypothesis import settings

from tests.support import assert_matches, attributes, declared, graph

FEWER = settings(max_examples=settings().max_examples // 2)  # each example is a compilation

u8, i8, f32 = np.uint8, np.int8, np.float32


def codes(dtype, *shape, seed=0, bits=None):
    """Over the whole range of the type, or of its `bits` lowest bits."""
    rng = np.random.default_rng(zlib.crc32(repr((shape, seed)).encode()))
    limits = jnp.iinfo(dtype)
    shift = limits.bits - (bits or limits.bits)
    return np.asarray(rng.integers(limits.min >> shift, (limits.max >> shift) + 1, shape)).astype(dtype)


def scales(*shape, seed=0):
    return (0.01 + codes(u8, *shape, seed=seed) / 5000).astype(f32)


def node(kind, inputs, outputs="y", *, fed=(0,), opset=21, **attrs):
    """A model of one node and its feeds. The inputs at `fed` are the graph's; None leaves one out."""
    values = {f"i{index}": np.asarray(x) for index, x in enumerate(inputs) if x is not None}
    feeds = {name: x for name, x in values.items() if int(name[1:]) in fed}
    names = ", ".join(f"i{index}" if x is not None else '""' for index, x in enumerate(inputs))
    wanted = ", ".join(name for name in outputs.split(", ") if name != '""')
    results = ", ".join(name.split()[-1] for name in outputs.split(", "))
    body = f"{results} = {kind}{attributes(**attrs)}({names})"
    return graph(body, wanted, opset=opset, **values | {k: declared(x) for k, x in feeds.items()}), feeds


def check_node(kind, inputs, outputs="y", *, tolerance=1e-5, **options):
    return assert_matches(*node(kind, inputs, outputs, **options), atol=tolerance)
