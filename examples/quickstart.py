"""Builds a small network in ONNX, compiles it, runs it and trains it. Needs no download."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.parser

import onnx2jax

NETWORK = """
<ir_version: 10, opset_import: ["": 21]>
network (float[batch, 2] x) => (float[batch, 1] y) {
    linear = Gemm(x, w1, b1)
    hidden = Tanh(linear)
    y = MatMul(hidden, w2)
}
"""


def network() -> onnx.ModelProto:
    """Stands in for a file that someone exported."""
    proto, rng = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in {"w1": (2, 16), "b1": (16,), "w2": (16, 1)}.items():
        weight = 0.5 * rng.standard_normal(shape, np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return proto


def main() -> None:
    model = onnx2jax.compile(network(), params="learnt")  # or a path: "model.onnx"
    print(model)

    x = jnp.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
    xor = jnp.array([[0.0], [1.0], [1.0], [0.0]])
    print("output:", model(x).ravel())
    print("gradient to the first input:", jax.grad(lambda x: model(x).sum())(x)[0])

    @jax.jit
    def step(model):
        gradient = jax.grad(lambda model: jnp.mean((model(x) - xor) ** 2))(model)
        return jax.tree.map(lambda weight, slope: weight - 0.1 * slope, model, gradient)

    for _ in range(1000):
        model = step(model)
    print("after learning XOR:", [abs(round(float(y), 2)) for y in model(x).ravel()])


if __name__ == "__main__":
    main()
