import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.support import assert_close, attributes, check, declared, graph, normal, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
PLAIN = ["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"]
WITH_ALPHA, WITH_BOTH = ["Elu", "LeakyRelu", "ThresholdedRelu"], ["HardSigmoid", "Affine", "ScaledTanh"]


def weights(kind, directions, hidden, features=2):
    rows = GATES[kind] * hidden
    return {"w": normal(directions, rows, features) / 2, "r": normal(directions, rows, hidden, seed=1) / 2}


@st.composite
def layers(draw):
    kind, direction = (
        draw(st.sampled_from(list(GATES))),
        draw(st.sampled_from(["forward", "reverse", "bidirectional"])),
    )
    count, frames, batch, hidden = (
        1 + (direction == "bidirectional"),
        *(draw(st.integers(1, n)) for n in (4, 3, 3)),
    )
    settings = {"hidden_size": hidden, "direction": direction, "clip": draw(st.sampled_from([None, 0.4]))}
    if flag := {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(kind):
        settings[flag] = draw(st.integers(0, 1))
    if draw(st.booleans()):
        names = [
            draw(st.sampled_from(PLAIN + WITH_ALPHA + WITH_BOTH)) for _ in range(count * FUNCTIONS[kind])
        ]
        # ONNX Runtime's RNN takes one alpha and beta for each function; its GRU and LSTM, only those used.
        alphas = [0.3 + i / 10 for i, name in enumerate(names) if kind == "RNN" or name not in PLAIN]
        betas = [0.6 - i / 10 for i, name in enumerate(names) if kind == "RNN" or name in WITH_BOTH]
        settings |= {
            "activations": names,
            "activation_alpha": alphas or None,
            "activation_beta": betas or None,
        }
    optional = {
        "b": normal(count, 2 * GATES[kind] * hidden),
        "lengths": np.array([draw(st.integers(0, frames)) for _ in range(batch)], np.int32),
        "h": normal(count, batch, hidden),
    }
    if kind == "LSTM":
        optional |= {"c": normal(count, batch, hidden, seed=1), "p": normal(count, 3 * hidden)}
    feeds = {"x": normal(frames, batch, 2)} | {name: x for name, x in optional.items() if draw(st.booleans())}
    outputs = "y, last, cell" if kind == "LSTM" else "y, last"
    inputs = ", ".join(name if name in feeds else '""' for name in optional)
    return (
        f"{outputs} = {kind}{attributes(**settings)}(x, w, r, {inputs})",
        feeds,
        outputs,
        weights(kind, count, hidden),
    )


@given(layers())
def test_every_attribute_and_optional_input(layer):
    body, feeds, outputs, tensors = layer
    check(body, feeds, outputs, rtol=1e-3, atol=1e-4, **tensors)


@pytest.mark.parametrize("kind", GATES)
def test_batch_first_is_the_transposed_layer(kind):
    x, h = normal(4, 3, 2), normal(2, 3, 5)

    def model(layout, x, h):
        body = (
            f'y, last = {kind}<hidden_size=5, direction="bidirectional", layout={layout}>(x, w, r, "", "", h)'
        )
        return graph(body, "y, last", x=declared(x), h=declared(h), **weights(kind, 2, 5))

    y, last = reference(model(0, x, h), {"x": x, "h": h})
    swapped = x.swapaxes(0, 1), h.swapaxes(0, 1)
    assert_close(
        list(onnx2jax.compile(model(1, *swapped))(*swapped)), [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"direction": "up"}, "no direction"),
        ({"activations": ["Tanh"]}, "activations"),
        ({"hidden_size": 7}, "hidden_size"),
    ],
)
def test_attributes_that_do_not_fit_are_named(settings, message):
    model = graph(f"y = GRU{attributes(**settings)}(x, w, r)", x="float[3,1,2]", **weights("GRU", 1, 2))
    with pytest.raises(onnx2jax.Error, match=message):
        onnx2jax.compile(model)(normal(3, 1, 2))
