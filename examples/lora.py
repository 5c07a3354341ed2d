"""Trains low-rank adapters on the 4-bit all-MiniLM-L6-v2, whose own weights stay as they are.

The task and its sentences are those of fine_tune.py: model-written and model-labelled.

python examples/lora.py
"""

import hub_models
import jax
import jax.numpy as jnp
import optax
from fine_tune import HELD_OUT, TRAINING, batch, logits

import onnx2jax

WIDTH, RANK = 384, 4


def adapted(model, adapters, tokens):
    """The model's output, with `x @ down @ up` added to each layer that has an adapter."""
    layers = [node for node in model.nodes(op="MatMulNBits") if node.module in adapters]

    def adapter(layer):
        down, up = adapters[layer.module]
        return lambda y, seen: y + seen[layer.inputs[0]] @ down @ up

    patch = {layer.outputs[0]: adapter(layer) for layer in layers}
    return model.tap(tokens, read=[layer.inputs[0] for layer in layers], patch=patch)[0]


def main(steps: int = 20, pattern: str = "*.self.value", output: str | None = None) -> tuple[float, float]:
    """`pattern` chooses the layers to adapt. An inner tensor as `output` leaves out the layers after it."""
    model = onnx2jax.compile(hub_models.minilm_q4(), outputs=output)
    training, (held_out, answers) = batch(TRAINING), batch(HELD_OUT)
    layers = model.nodes(pattern, op="MatMulNBits")
    downs = jax.random.normal(jax.random.key(0), (len(layers), WIDTH, RANK)) / WIDTH**0.5
    adapters = {
        node.module: (down, jnp.zeros((RANK, WIDTH))) for node, down in zip(layers, downs, strict=True)
    }
    optimiser = optax.adam(1e-2)

    def loss(adapters, model, tokens, labels):
        scores = logits(adapted(model, adapters, tokens), tokens)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    @jax.jit
    def step(adapters, state, model, tokens, labels):
        value, gradient = jax.value_and_grad(loss)(adapters, model, tokens, labels)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(adapters, updates), state, value

    @jax.jit
    def accuracy(adapters, model):
        return jnp.mean(logits(adapted(model, adapters, held_out), held_out).argmax(1) == answers)

    before, state = float(accuracy(adapters, model)), optimiser.init(adapters)
    for index in range(steps):
        adapters, state, value = step(adapters, state, model, *training)
        print(f"step {index + 1}: loss {value:.3f}")
    after, count = float(accuracy(adapters, model)), sum(x.size for x in jax.tree.leaves(adapters))
    print(f"held-out accuracy: {before:.0%} before, {after:.0%} after training {count:,} numbers")
    return before, after


if __name__ == "__main__":
    main()
