from pathlib import Path

import numpy as np
import pytest

from tests.support import graph

ADD = graph("f = Cast<to=1>(n) y = Add(x, f)", x="float[2]", n="int64[2]")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("inputs", ["both.json", "x.json n=both.json"])
def test_a_file_holds_one_value_or_one_for_each_input(cli, encoding, inputs):
    Path("both.json").write_text('{"n": [1, 2.0],\r\n "x": [0.5, 3]}', encoding)
    Path("x.json").write_text("[5e-1, 3]", encoding)
    cli(f"run m.onnx {inputs} -o y.npy", ADD)
    assert np.load("y.npy").tolist() == [1.5, 5]


@pytest.mark.parametrize(("key", "words"), [("string", '["3", "7"]'), ("int64", "[3, 7]")])
def test_an_object_is_a_map_where_the_model_takes_one(cli, key, words):
    model = graph(f"y = ai.onnx.ml.DictVectorizer<{key}_vocabulary={words}>(x)", x=f"map({key}, float)")
    Path("x.json").write_text('{"7": 1.5}')
    cli("run m.onnx x.json -o y.npy", model)
    assert np.load("y.npy").tolist() == [[0, 1.5]]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ('{"x": [1, null], "n": [1, 2]}', "x[1] is null"),
        ('{"x": [1, "2"], "n": [1, 2]}', 'x[1] is "2"'),
        ('{"x": [1, 2], "n": [1.5, 2]}', "n[0] is 1.5"),
        ('{"x": [1, [2]], "n": [1, 2]}', "differ in length"),
        ('{"x": [1, 2], "x": [3, 4]}', "'x' twice"),
        ('{"x": [1, 2],\n "n": [1 2]}', "line 2"),
        ('{"y": [1, 2]}', "no input 'y'"),
    ],
)
def test_mistakes(cli, content, says):
    Path("x.json").write_text(content)
    assert says in cli("run m.onnx x.json", ADD, code=2).stderr


@pytest.mark.parametrize("depth", [65, 900, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"x":', "}")])
def test_deep_nesting_is_refused(cli, depth, opening, closing):
    Path("x.json").write_text(deep := opening * depth + "1" + closing * depth)
    for given in ("x.json", f"x={deep}"):
        assert "nested more than 64 deep" in cli(f"run m.onnx {given}", ADD, code=2).stderr
