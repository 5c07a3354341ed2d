import json
from pathlib import Path

import numpy as np
import pytest

from onnx2jax.cli.oracle import Oracle
from onnx2jax.files import local_path
from tests.files.test_external import make_external
from tests.support import assert_close, graph, normal

ADDRESS = "hf://owner/name/onnx/model.onnx"
X, W = normal(1, 2, 4), normal(2, 2, 1)


@pytest.fixture(params=["own blobs", "shared blobs"])
def published(request, hub, tmp_path):
    """The client may keep a large file in a folder that all repositories share."""
    model = graph("c = Conv(x, w) y = Neg(c)", "float[1,2,T] y", x="float[1,2,T]", w=W)
    make_external(model.graph.initializer[0], "w")
    hub.publish("owner/name", {"onnx/model.onnx": model.SerializeToString(), "onnx/w": W.tobytes()})
    path = local_path(Path(ADDRESS))
    if request.param == "shared blobs":
        (shared := tmp_path / "hub" / "blobs" / "ab").mkdir(parents=True)
        blob = path.with_name("w").resolve()
        blob.symlink_to(blob.rename(shared / "abc"))
    return path


@pytest.mark.parametrize(
    "line",
    [
        "inspect {}",
        "run {} x.npy",
        "verify {} x.npy",
        "bench {} x.npy --runs 1",
        "stream {} x.npy --axis T -o y.npy",
        "stream {} --axis T --save x.npy.onnx",
    ],
)
def test_every_command_takes_an_address(cli, published, line):
    np.save("x.npy", X)
    assert "error" not in json.loads(cli(f"{line.format(ADDRESS)} --json").stdout)


def test_onnx_runtime_reads_the_caches_linked_weights(published, tmp_path):
    want = np.einsum("oi,bit->bot", W[..., 0], X)
    for options in ({}, {"exposed": ["c"]}, {"profile_in": tmp_path}):
        assert_close(Oracle(published, optimise=False, **options).run({"x": X}, ["y"])["y"], -want)
