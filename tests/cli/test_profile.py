import json

import jax
import jax.numpy as jnp
import pytest

import onnx2jax
from onnx2jax.cli import oracle, timings
from onnx2jax.cli.matching import Groups, Work
from tests.support import graph, normal


def rows_of(cli, model):
    profile = json.loads(cli("bench m.onnx --runs 2 --profile --json", model).stdout)["profile"]
    for side in ("onnx2jax_s", "onnxruntime_s"):
        for listing in ("nodes", "operators"):
            assert sum(row[side] or 0 for row in profile[listing]) == pytest.approx(profile[side] or 0)
    return {row["name"]: row for row in profile["nodes"]}


def test_nodes_that_either_runtime_fuses_share_a_row(cli):
    body = "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) y = Conv(r, v)"
    model = graph(body, x="float[1,16,16,16]", w=normal(16, 16, 3, 3), v=normal(16, 16, 1, 1))
    model.graph.node[0].name = 'the "first"/Conv'
    rows = {tuple(row["nodes"]): row for row in rows_of(cli, model).values()}

    for nodes in [('the "first"/Conv', "r"), ("y",)]:
        assert rows[nodes]["onnx2jax_s"] > 0 and rows[nodes]["onnxruntime_s"] > 0


def test_equal_fused_layers_each_have_their_own_time_and_the_files_operator(cli):
    body = "p = MatMul(x, w) r = Relu(p) q = MatMul(r, v) y = Relu(q)"
    rows = rows_of(cli, graph(body, x="float[64,64]", w=normal(64, 64), v=normal(64, 64, seed=1)))
    for name in "pq":
        assert rows[name]["onnx2jax_s"] > 0 and rows[name]["op"] == "MatMul"


def test_each_stage_and_the_body_of_a_loop_are_followed(cli):
    body = """
        i = NonZero(x)
        f = Cast<to=1>(i)
        y = Sin(f)
        z = Scan<num_scan_inputs=1, body = b (float[64] h, float[64] row) => (next) {
            p = MatMul(h, w)
            next = Add(p, row)
        }>(start, x)
    """
    rows = rows_of(cli, graph(body, "y, z", x="float[64,64]", w=normal(64, 64) / 8, start=normal(64)))
    timed = {name for row in rows.values() if row["onnx2jax_s"] for name in row["nodes"]}
    assert timed >= {"y"} and timed & {"p", "z"}


def test_a_custom_call_belongs_to_its_node(cli, monkeypatch):
    monkeypatch.setattr(oracle, "is_installed", lambda: False)
    onnx2jax.register_op("Factor", domain="local")(
        lambda x: jax.lax.linalg.cholesky(x, symmetrize_input=False)
    )
    onnx2jax.register_op("Eye", domain="local")(lambda x: jnp.eye(64) * jnp.exp(x))
    model = graph("e = local.Eye(x) y = local.Factor(e)", x="float[64,1]")
    rows = rows_of(cli, model)

    assert "" not in rows and rows["y"]["onnx2jax_s"] > 0 and rows["y"]["onnxruntime_s"] is None
    assert "By the costliest operator" in cli("bench m.onnx --runs 1 --profile").stdout


def test_a_residual_sum_in_the_blocked_layout_stays_with_its_convolution():
    body = "a = Conv(x, w) r = Relu(a) b = Conv(r, w) s = Add(b, r) t = Relu(s) y = Conv(t, w)"
    model = onnx2jax.compile(graph(body, x="float[1,1,2,2]", w=normal(1, 1, 1, 1)))
    groups = Groups(model._program.graph)
    groups.match([Work(f"{name}_nchwc", "Conv", (), (f"token {name}",)) for name in "rby"])
    assert ["".join(node.name for node in nodes) for nodes in groups.members().values()] == ["ar", "bst", "y"]


def test_time_side_by_side_is_counted_once():
    spans = [(0, 10, ["loop"], True), (1, 5, ["a"], False), (3, 7, ["b", "c"], False)]
    shares = timings._shared_out([timings._Interval(*span) for span in spans])
    assert shares == {"loop": 4, "a": 3, "b": 1.5, "c": 1.5}
