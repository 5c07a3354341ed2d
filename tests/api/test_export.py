import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import onnx2jax
from examples import hub_models
from tests.networks import NETWORKS
from tests.support import assert_close, downloaded, graph, ints, normal, reference

WITHOUT_THE_PACKAGE = """
import pathlib, sys
sys.modules["onnx2jax"] = sys.modules["onnx"] = None
import jax, numpy
exported = jax.export.deserialize(pathlib.Path("program").read_bytes())
numpy.save("y.npy", exported.call({"x": numpy.load("x.npy")})["y"])
"""


def abstract(shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), dtype)


def minilm():
    path = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    sizes = jax.export.symbolic_shape("b, n", constraints=["n <= 512"])
    names = ["input_ids", "attention_mask", "token_type_ids"]
    return path, dict.fromkeys(names, jax.ShapeDtypeStruct(sizes, np.int32))


def resnet50():
    downloaded(hub_models.RESNET, "model.safetensors")
    return hub_models.resnet50(), {"pixel_values": abstract("b, 3, 224, 224")}


def export(model, inputs, **options):
    """With the weights as arguments."""
    function = jax.jit(lambda params, inputs: model.with_params(params).run(inputs))
    return jax.export.export(function, **options)(model.params, inputs)


@pytest.mark.parametrize(
    ("name", "shape", "part"),
    [
        ("conv", "b, 2, 6, 6", np.s_[:1]),
        ("attention", "b, n", np.s_[:3, :2]),
        ("recurrent", "b, n, 3", np.s_[:1, :2]),
    ],
)
def test_one_export_serves_every_size(name, shape, part):
    build, x = NETWORKS[name]
    exported = jax.export.export(jax.jit(onnx2jax.compile(build())))(abstract(shape, jax.typeof(x).dtype))
    exported = jax.export.deserialize(exported.serialize())
    for sample in (x, x[part]):
        assert_close([exported.call(sample)], reference(build(), {"x": sample}))


def test_a_symbolic_size_can_be_a_value():
    body = "s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) f = Cast<to=1>(r) y = Add(x, f)"
    model = onnx2jax.compile(graph(body, x="float[n]", zero=ints(0)[0], one=ints(1)[0]))
    assert_close(
        jax.export.export(jax.jit(model))(abstract("n")).call(normal(3)), normal(3) + np.float32([0, 1, 2])
    )


def test_an_export_runs_without_this_package(tmp_path):
    build, x = NETWORKS["conv"]
    exported = jax.export.export(jax.jit(onnx2jax.compile(build()).run))({"x": abstract("b, 2, 6, 6")})
    (tmp_path / "program").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", x)

    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    assert_close([np.load(tmp_path / "y.npy")], reference(build(), {"x": x}))


def test_minilm_exports_with_symbolic_batch_and_length():
    path, inputs = minilm()
    model, ids = onnx2jax.compile(path), np.random.default_rng(0).integers(1000, 30000, (3, 5))
    feeds = dict(zip(inputs, (ids, np.tri(3, 5, 2, int), 0 * ids), strict=True))
    exported = jax.export.deserialize(export(model, inputs).serialize())
    assert_close(list(exported.call(model.params, feeds).values()), reference(path, feeds), atol=1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("source", "convolutions"), [(minilm, 0), (resnet50, 53)])
def test_real_models_lower_for_accelerators_with_nothing_of_the_cpus(platform, source, convolutions):
    path, inputs = source()
    exported = export(onnx2jax.compile(path, platform=platform), inputs, platforms=[platform])
    text = exported.mlir_module()

    assert exported.platforms == (platform,)
    assert set(re.findall(r"custom_call @([\w.]+)", text)) <= {"shape_assertion", "mhlo.erf"}
    assert text.count("stablehlo.convolution") == convolutions


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_xlas_depthwise_convolution_which_the_cpu_also_runs(platform):
    build, x = NETWORKS["conv"]
    model = onnx2jax.compile(build(), platform=platform)
    assert "feature_group_count = 4" in export(model, {"x": x}, platforms=[platform]).mlir_module()
    assert_close([model(x)], reference(build(), {"x": x}))
