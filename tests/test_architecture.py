"""What the layout of the package promises."""

import ast
import collections
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax.core.labels import Along
from onnx2jax.core.registry import op
from onnx2jax.core.values import Array
from tests.pulse.streaming import assert_streams, streamable
from tests.support import assert_close, graph, normal, reference
from tests.test_package import output_of

PACKAGE = Path(onnx2jax.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def folders_with(pattern):
    return {path.parts[0] for path, text in SOURCES.items() if re.search(pattern, text)}


def test_only_kernels_choose_by_platform():
    assert folders_with(r"settings\.platform") == {"kernels"}


def test_only_the_api_reads_a_models_private_fields():
    assert folders_with(r"(?<!self)\._(program|leaves|weights|packed)\b") == {"api"}


def test_no_two_classes_share_a_name():
    trees = map(ast.parse, SOURCES.values())
    names = collections.Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_core_registers_no_operator_and_importing_changes_no_logger():
    code = """
import importlib, logging, pkgutil, jax, onnx2jax.core
def loggers():
    found = [x for x in logging.root.manager.loggerDict.values() if isinstance(x, logging.Logger)]
    return [(x.name, x.filters[:]) for x in found if x.filters]
before = loggers()
for module in pkgutil.iter_modules(onnx2jax.core.__path__, "onnx2jax.core."):
    importlib.import_module(module.name)
print(len(onnx2jax.core.registry.OPERATORS))
from onnx2jax import *
print(loggers() == before)"""
    assert output_of(code).split() == ["0", "True"]


def test_an_operator_must_say_what_it_does_with_axes():
    with pytest.raises(TypeError, match="axes"):
        op("Silent", domain="local")(lambda x: x)


def test_an_operator_defined_in_one_place_works_everywhere():
    axes_seen = []

    @op("UnitLength", domain="local", axes=Along(), ignores=lambda dtype: np.zeros((), dtype))
    def unit_length(x: Array, *, axis: int = -1) -> Array:
        axes_seen.append(axis)
        return x / jnp.sqrt(jnp.square(x).sum(axis, keepdims=True))

    def both(body, **values):
        """With the new operator, and with the standard one that it equals."""
        return (graph(body.format(name), **values) for name in ("local.UnitLength", "LpNormalization"))

    x, keep = normal(1, 3, 9), np.arange(9) % 2 == 0
    ours, standard = both("c = Conv(x, k) y = {}<axis=1>(c)", x="float[1,3,T]", k=normal(4, 3, 2))
    model, (want,) = onnx2jax.compile(ours, platform="cpu"), reference(standard, {"x": x})
    assert_close(model(x), want)
    assert axes_seen == [2], "the channels stay last"
    assert_close(onnx2jax.pulsify(model, axis="T", size=4).scan(x), want)
    slopes = [jax.grad(lambda x, m=m: m(x)[0, 0].sum())(x) for m in (model, onnx2jax.compile(standard))]
    assert_close(*slopes)

    for axis in (1, 2):
        body = f"kept = Compress<axis=2>(x, keep) y = {{}}<axis={axis}>(kept)"
        ours, standard = both(body, x="float[1,3,9]", keep="bool[9]")
        padded = jax.jit(onnx2jax.compile(ours, bounds={"kept": 9}))(x, keep)
        assert_close([padded.trim()], reference(standard, {"x": x, "keep": keep}))


def codes(*shape, dtype=np.uint8):
    return (np.abs(normal(*shape)) * 40).astype(dtype)


STORED = {
    "w": normal(16, 4),
    "gain": normal(16),
    "q": codes(16, 4),
    "nibbles": codes(4, 1, 8),
    "scales": normal(4),
    "s": np.float32(0.05),
    "z": np.uint8(100),
}
CODES = "a = QuantizeLinear(kept, s, z) "


@pytest.mark.parametrize(
    "body",
    [
        'y = Einsum<equation="ik,kj->ji">(kept, w)',
        'y = Einsum<equation="ki,kj->ij">(kept, kept)',
        "y = com.microsoft.MatMulNBits<K=16, N=4, block_size=16>(kept, nibbles, scales)",
        "y = com.microsoft.SkipLayerNormalization(kept, kept, gain)",
        "y = com.microsoft.DynamicQuantizeMatMul(kept, q, s, z)",
        CODES + "y = MatMulInteger(a, q, z, z)",
        CODES + "y = QLinearMatMul(a, s, z, q, s, z, s, z)",
        CODES + "y = com.microsoft.QGemm(a, s, z, q, s, z)",
        CODES + "d = DequantizeLinear(a, s, z) v = DequantizeLinear(q, s, z) y = MatMul(d, v)",
    ],
)
def test_traits_alone_carry_padding(body):
    proto = graph(f"kept = Compress<axis=0>(x, keep) {body}", x="float[7,16]", keep="bool[7]", **STORED)
    keep = np.arange(7) % 3 > 0
    x = np.where(keep[:, None], normal(7, 16), np.nan)
    y = jax.jit(onnx2jax.compile(proto, bounds={"kept": 6}))(x, keep)
    assert_close(
        [y.trim() if isinstance(y, onnx2jax.Padded) else y],
        reference(proto, {"x": x, "keep": keep}),
        atol=1e-4,
    )


@pytest.mark.parametrize("name", ["FusedMatMul", "TransposeMatMul"])
@pytest.mark.parametrize("attributes", ["alpha=0.5", "transB=1"])
def test_an_alias_streams_as_its_original_does(name, attributes):
    body = f"t = Transpose<perm=[0,2,1]>(x) y = com.microsoft.{name}<{attributes}>(t, square)"
    assert_streams(streamable(body, square=normal(2, 2)), delay=0)
