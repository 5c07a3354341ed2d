import json

import numpy as np
import onnx
import pytest

from onnx2jax.cli import oracle
from onnx2jax.cli.verify import compare
from tests.support import graph, ints, normal


def test_generated_inputs_fit_a_decoder(cli):
    body = """e = Gather(table, input_ids) p = Gather(places, position_ids) n = Add(e, p)
        k = Concat<axis=1>(past, n) f = Cast<to=1>(attention_mask)
        u = Unsqueeze(f, last) y = Div(k, u)"""
    inputs = {
        "input_ids": "int64[batch,seq]",
        "position_ids": "int64[batch,seq]",
        "past": "float[batch,past,2]",
    }
    weights = {"table": normal(5, 2), "places": normal(4, 2), "last": ints(-1)}
    model = graph(body, attention_mask="int64[batch,total]", **inputs, **weights)
    data = json.loads(cli("verify m.onnx --dim seq=4 --json", model).stdout)
    assert data["ok"] and data["inputs"]["attention_mask"] == {"type": "int64[1,68]", "generated": True}


def test_given_inputs_set_the_sizes_of_the_others(cli):
    np.save("a.npy", normal(3, 5))
    model = graph("t = Add(a, b) y = Gather<axis=1>(t, c)", a="float[B,N]", b="float[B,N]", c="int64[K]")
    assert "b  float32[3,5]  generated" in cli("verify m.onnx a.npy c=[0,4]", model).stdout


def test_a_failure_on_generated_inputs_says_how_to_choose_them(cli):
    model = graph("y = MatMul(x, w)", x="float[?,?]", w=normal(5, 2))
    assert "--shape" in cli("verify m.onnx", model, code=2).stderr
    cli("verify m.onnx --shape x=3,5")


def test_an_old_file_that_onnx_runtime_refuses_is_checked_as_rewritten(cli):
    body = "a = Add<broadcast=1, axis=0>(x, b) y = MatMul(a, w)"
    model = graph(body, opset=6, x="float[4,32]", b=normal(4), w=normal(32, 32))
    onnx.save(model, "m.onnx", save_as_external_data=True)

    assert "does not check that rewriting" in cli("verify m.onnx").stdout
    assert oracle.REWRITTEN in " ".join(cli("bench m.onnx --runs 1 --profile").stdout.split())
    data = json.loads(cli("verify m.onnx --precision bfloat16 --tolerance 1e-5 --json", code=1).stdout)
    assert data["onnxruntime_ran_rewritten"] and data["first_difference"]["node"] == "y"


def test_an_old_file_that_onnx_runtime_takes_is_checked_as_it_is(cli):
    model = graph("y = Reshape<shape=[-1]>(x)", opset=4, x="float[2,3]")
    assert not json.loads(cli("verify m.onnx --json", model).stdout)["onnxruntime_ran_rewritten"]


def test_a_mismatch_names_the_first_node_that_differs(cli):
    onnx.save(
        graph("t = Relu(x) m = MatMul(t, w) y = Neg(m)", x="float[4,32]", w=normal(32, 32)),
        "m.onnx",
        save_as_external_data=True,
    )
    line = "verify m.onnx --precision bfloat16 --tolerance"
    node = json.loads(cli(f"{line} 1e-5 --json", code=1).stdout)["first_difference"]
    assert (node["node"], node["operator"], node["random"]) == ("m", "MatMul", False)
    cli(f"{line} 0.05")


def test_a_random_node_is_called_random(cli):
    function = """<domain: "local", opset_import: ["": 21]>
        noisy (a) => (b) { r = RandomUniformLike(a) b = Add(a, r) }"""
    model = graph("t = Relu(x) n = local.noisy(t) y = Neg(n)", functions=function, x="float[8]")
    assert "'n' (noisy)" in (text := cli("verify m.onnx", model, code=1).stdout)
    assert "is random" in text


@pytest.mark.parametrize(
    ("got", "want", "ok"),
    [
        ([100.0, 0.05], [100.0, 0.0], True),
        ([100.0, 0.2], [100.0, 0.0], False),
        ([np.nan, 1.0], [np.nan, 1.0], True),
        ([np.nan, 1.0], [1.0, 1.0], False),
        ([np.inf, 2.0], [np.inf, 1.0], False),
        ([10**6], [10**6 + 1], False),
        ([[1.0]], [1.0], False),
    ],
)
def test_what_counts_as_a_match(got, want, ok):
    assert compare(np.array(got), np.array(want), 1e-3)["ok"] == ok


def test_without_onnx_runtime_the_error_names_the_extra(cli, monkeypatch):
    monkeypatch.setattr(oracle, "is_installed", lambda: False)
    assert "onnx2jax[verify]" in cli("verify m.onnx", graph("y = Neg(x)", x="float[2]"), code=2).stderr
