import numpy as np
import pytest

import onnx2jax
from tests.files.test_reading import LFS, W, X, Y, good
from tests.support import assert_close, graph, ints


def make_external(tensor, location, **fields):
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))


def saved(folder, location="weights", content=None, **fields):
    folder.mkdir(parents=True, exist_ok=True)
    model = good()
    make_external(model.graph.initializer[0], location, **fields)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    if content is not None:
        (folder / "weights").write_bytes(content)
    return folder / "model.onnx"


@pytest.mark.parametrize("offset", [0, 3, 64])
def test_weights_at_any_offset(offset, tmp_path):
    path = saved(tmp_path, content=bytes(offset) + W.tobytes(), offset=offset, length=W.nbytes)
    assert_close(onnx2jax.compile(path)(X), Y)


def test_weights_in_a_subfolder_named_on_windows_beside_an_open_file(tmp_path):
    saved(tmp_path / "data", content=W.tobytes())
    with saved(tmp_path, "data\\weights").open("rb") as file:
        assert_close(onnx2jax.compile(file)(X), Y)


@pytest.mark.parametrize("shared_store", [False, True])
def test_a_hub_cache(shared_store, tmp_path):
    repository = tmp_path / "models--owner--name"
    saved(repository / "blobs", "model.data", W.tobytes())
    if shared_store:
        (tmp_path / "blobs" / "ab").mkdir(parents=True)
        (repository / "blobs" / "weights").rename(tmp_path / "blobs" / "ab" / "abc")
        (repository / "blobs" / "weights").symlink_to("../../blobs/ab/abc")
    (snapshot := repository / "snapshots" / "revision" / "onnx").mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to("../../../blobs/model.onnx")
    (snapshot / "model.data").symlink_to("../../../blobs/weights")
    assert_close(onnx2jax.compile(snapshot / "m.onnx")(X), Y)


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder", "backslash"])
def test_a_model_never_reads_outside_its_folder(way, tmp_path):
    (tmp_path / "other").write_bytes(W.tobytes())
    locations = {"parent": "a/../../other", "absolute": tmp_path / "other", "backslash": "..\\other"}
    path = saved(tmp_path / "m", (locations | {"link": "link", "linked folder": "up/other"})[way])
    (path.parent / "link").symlink_to("../other")
    (path.parent / "up").symlink_to("..")
    with pytest.raises(onnx2jax.InvalidModel, match="outside"):
        onnx2jax.compile(path)


@pytest.mark.parametrize(
    ("content", "fields", "says"),
    [
        (None, {}, "'weights' is missing"),
        (b"", {}, "truncated"),
        (bytes(63), {}, "truncated"),
        (LFS, {}, "LFS"),
        (b"<html>" + bytes(99), {}, "HTML"),
        (bytes(64), {"offset": -1}, "record"),
        (bytes(64), {"length": 32}, "needs 64 bytes"),
    ],
)
def test_broken_weights(content, fields, says, tmp_path):
    with pytest.raises(onnx2jax.InvalidModel, match=says):
        onnx2jax.compile(saved(tmp_path, content=content, **fields))


def test_bytes_cannot_find_their_weights(tmp_path):
    with pytest.raises(onnx2jax.InvalidModel, match="Pass the model's path"):
        onnx2jax.compile(saved(tmp_path, content=W.tobytes()).read_bytes())


def test_a_model_over_2_gb_runs_from_its_mapped_file(tmp_path):
    rows = 2**27 + 2**20
    model = graph("y = Gather(table, i)", i="int64[2]", table=W)
    model.graph.initializer[0].dims[0] = rows
    make_external(model.graph.initializer[0], "weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "weights").open("wb") as file:  # sparse: only the last row is on disk
        file.seek((rows - 1) * W[0].nbytes)
        file.write(W[0].tobytes())
    y = onnx2jax.compile(tmp_path / "model.onnx")(ints(5, rows - 1))
    assert_close(y, np.stack([0 * W[0], W[0]]))
