"""Graphs from ONNX's text syntax, and ONNX Runtime as the oracle."""

import os
import zlib

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest

import onnx2jax

ort.set_default_logger_severity(4)

INT64_MAX, INT64_MIN = 2**63 - 1, -(2**63)


def normal(*shape, seed=0):
    """Fixed values, different for each shape and seed."""
    rng = np.random.default_rng(zlib.crc32(repr((shape, seed)).encode()))
    return rng.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def graph(body, outputs="y", *, opset=21, functions="", **values):
    """A model. A string in `values` declares an input ("float[1,T]"); an array is an initializer.

    `outputs` lists names, with or without types: "y, int64[?] i".
    """
    inputs = ", ".join(f"{value} {name}" for name, value in values.items() if isinstance(value, str))
    domains = {
        "ai.onnx.ml": 5,
        "com.microsoft": 1,
        "ai.onnx.preview": 1,
        "ai.onnx.preview.training": 1,
        "local": 1,
    }
    imports = "".join(
        f', "{domain}": {version}' for domain, version in domains.items() if f"{domain}." in body
    )
    head = f'<ir_version: 11, opset_import: ["": {opset}{imports}]>'
    model = onnx.parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    for name, value in values.items():
        if not isinstance(value, str):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def declared(array):
    """The text type of an input that `array` fits."""
    array = np.asarray(array)
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    return f"{kind}[{','.join(map(str, array.shape))}]" if array.ndim else kind


def attributes(**values):
    """`<name=value, ...>` for a node, leaving out the None."""
    spelled = [f"{name}={value!r}".replace("'", '"') for name, value in values.items() if value is not None]
    return f"<{', '.join(spelled)}>" if spelled else ""


def session(model):
    """ONNX Runtime, with its graph optimisations off."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def reference(model, feeds):
    return session(model).run(None, feeds)


def assert_close(got, want, *, rtol=1e-4, atol=1e-5):
    """Shapes, kinds of type and values agree, for an array or a list of them."""
    if isinstance(want, list):
        assert len(got) == len(want)
        for a, b in zip(got, want, strict=True):
            assert_close(a, b, rtol=rtol, atol=atol)
        return
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype.kind) == (want.shape, want.dtype.kind)
    if want.dtype.itemsize < 8:
        assert got.dtype == want.dtype
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol, atol)
    else:
        np.testing.assert_array_equal(got, want)


def assert_matches(model, feeds, *, rtol=1e-4, atol=1e-5, **options):
    """Compiles the model with `options`, holds it against ONNX Runtime, and returns it."""
    compiled = onnx2jax.compile(model, **options)
    assert_close(list(compiled.run(feeds).values()), reference(model, feeds), rtol=rtol, atol=atol)
    return compiled


def check(body, feeds, outputs="y", *, opset=21, rtol=1e-4, atol=1e-5, options=None, **initializers):
    """`assert_matches` on a graph whose inputs are declared from `feeds`."""
    feeds = {name: np.asarray(x) for name, x in feeds.items()}
    model = graph(
        body, outputs, opset=opset, **{name: declared(x) for name, x in feeds.items()}, **initializers
    )
    return assert_matches(model, feeds, rtol=rtol, atol=atol, **(options or {}))


def downloaded(repository, filename):
    """A file from Hugging Face. With no network the test is skipped, except in CI."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, filename)
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {repository}: {type(error).__name__}")
