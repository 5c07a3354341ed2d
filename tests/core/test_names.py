"""An unknown name gets the nearest ones."""

import numpy as np
import onnx.parser
import pytest

import onnx2jax
from tests.support import normal

MODEL = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 21]>
g (float[2] pixels, bool flag) => (float[2] y) <float[2] kernel = {0.3, 0.7}> {
    [first] hidden_states = Mul(pixels, kernel)
    [choice] y = If(flag) <
        then_branch = a () => (float[2] inner) { inner = Relu(hidden_states) },
        else_branch = b () => (float[2] other) { other = Neg(hidden_states) }
    >
}""")


@pytest.mark.parametrize("option", ["inputs", "outputs"])
@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("hiden_state", "Nearest to 'hiden_state': 'hidden_states'"),
        ("HID", "Nearest to 'HID': 'hidden_states'"),
        ("first", "'first' is a node, whose outputs are 'hidden_states'"),
        ("inner", r"'inner' is inside a subgraph of node 'choice' \(If\), whose outputs are 'y'"),
        (3, "A name is a string, not int"),
    ],
)
def test_a_cut_at_no_tensor_says_what_may_be_meant(option, name, hint):
    with pytest.raises(onnx2jax.InvalidInput, match=f"{option}= names .* no such tensor. {hint}"):
        onnx2jax.compile(MODEL, **{option: [name]})


def test_bounds_inputs_and_params_get_the_nearest_name():
    with pytest.raises(onnx2jax.InvalidInput, match="Did you mean 'choice'"):
        onnx2jax.compile(MODEL, bounds={"choise": 3})
    model = onnx2jax.compile(MODEL)
    with pytest.raises(onnx2jax.InvalidInput, match="Did you mean 'pixels'"):
        model(pixel=normal(2), flag=np.True_)
    with pytest.raises(onnx2jax.InvalidInput, match="Did you mean 'kernel'"):
        model.with_params({"kernal": normal(2)})
