"""Files as users bring them: ordinary ones load, and broken ones get an error that names the cause."""

import gzip
import io
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnx2jax
from tests.support import assert_close, graph, normal

X, W = normal(2, 4), normal(4, 4)
Y = np.maximum(X @ W, 0)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def good():
    return graph("t = MatMul(x, w) y = Relu(t)", x="float[B,4]", w=W)


@pytest.mark.parametrize("form", ["str", "path", "bytes", "view", "file", "buffer", "proto"])
def test_every_kind_of_source(form, tmp_path):
    path = tmp_path / "modèle 模型.ONNX"
    path.write_bytes(content := good().SerializeToString())
    with path.open("rb") as file:
        sources = {
            "str": str(path),
            "path": path,
            "bytes": content,
            "view": memoryview(content),
            "file": file,
        }
        sources |= {"buffer": io.BytesIO(content), "proto": good()}
        assert_close(onnx2jax.compile(sources[form])(X), Y)


def test_the_callers_proto_is_left_alone():
    proto = good()
    onnx2jax.compile(proto)
    assert proto == good()


def checkpoint():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return file.getvalue()


BROKEN = [
    ("empty", b""),
    ("git lfs pull", LFS),
    ("LFS", b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n")),
    ("HTML", b"\n\n<!DOCTYPE html>\n<html lang='en'>"),
    ("server's error", b"Entry not found"),
    ("PyTorch", checkpoint()),
    ("pickle", pickle.dumps({"weight": 1}, 2)),
    ("gzip", gzip.compress(good().SerializeToString())),
    (r"\.ort", b"\x14\0\0\0ORTM" + bytes(40)),
    ("safetensors", (20).to_bytes(8, "little") + b'{"__metadata__":{}} '),
    ("zeros", bytes(4096)),
    ("is text", b"ir_version: 10\ngraph {\n}"),
    ("tensor, not a model", onnx.numpy_helper.from_array(X, "x").SerializeToString()),
    ("an ONNX tensor", onnx.numpy_helper.from_array(np.float32(1)).SerializeToString()),
    ("sequence", onnx.numpy_helper.from_list([X], "s").SerializeToString()),
    ("picture", b"\x89PNG\r\n\x1a\n"),
    ("sound", b"RIFF\0\0\0\0WAVE"),
    ("is text.*inputs after it", b'{"ab":  {"x": [1, 2]}}'),
    ("is text.*größe", "\ufeffgröße;b\r\n1,5;2\r\n".encode()),
]


@pytest.mark.parametrize(("says", "content"), BROKEN, ids=[says for says, _ in BROKEN])
def test_what_is_not_a_model_is_named(says, content, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(onnx2jax.InvalidModel, match=f"m.onnx' .*{says}"):
        onnx2jax.compile(tmp_path / "m.onnx")


def test_a_file_cut_off_anywhere_is_called_truncated():
    content = good().SerializeToString()
    for length in range(1, len(content)):
        with pytest.raises(onnx2jax.InvalidModel, match="truncated"):
            onnx2jax.compile(content[:length])


def test_a_huge_file_is_diagnosed_without_being_read(tmp_path):
    with (tmp_path / "m").open("wb") as file:
        file.write(b"GGUF")
        file.truncate(2**37)
    with pytest.raises(onnx2jax.InvalidModel, match="GGUF"):
        onnx2jax.compile(tmp_path / "m")


def test_what_is_not_a_file(tmp_path):
    (tmp_path / "inside.onnx").touch()
    with pytest.raises(onnx2jax.InvalidModel, match=r"folder.*inside\.onnx"):
        onnx2jax.compile(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        onnx2jax.compile(tmp_path / "absent")
    with (tmp_path / "inside.onnx").open() as file, pytest.raises(onnx2jax.InvalidInput, match="'rb'"):
        onnx2jax.compile(file)
    with pytest.raises(onnx2jax.InvalidInput, match="not GraphProto"):
        onnx2jax.compile(good().graph)
    with pytest.raises(onnx2jax.InvalidModel, match="empty"):
        onnx2jax.compile(onnx.ModelProto())


def test_threads_share_one_model_from_its_first_call():
    staged = "m = MatMul(x, w) p = Greater(m, zero) i = NonZero(p) y = Cast<to=1>(i)"
    model = onnx2jax.compile(graph(staged, x="float[B,4]", w=W, zero=np.float32(0)))
    inputs = [normal(1 + seed % 2, 4, seed=seed % 4) for seed in range(32)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(model, inputs), strict=True):
            assert_close(y, np.argwhere(x @ W > 0).T.astype(np.float32))
