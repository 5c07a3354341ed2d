"""Fine-tunes all-MiniLM-L6-v2 with optax, saves it, and gets the same answers from ONNX Runtime.

The task is to tell what is over from what is still to come. A sentence goes to the label whose
description lies nearest, so the saved file is the whole classifier. The sentences are model-written
and model-labelled.

python examples/fine_tune.py tuned.onnx
"""

import sys

import jax
import numpy as np
import onnxruntime
import optax
from sentence_search import MODEL, pool, tokenize

import onnx2jax

LABELS = ["Done.", "To do."]
TRAINING = [
    ("We painted the fence.", "We will paint the fence."),
    ("The parcel arrived on Monday.", "The parcel is due on Monday."),
    ("She passed her exam.", "She has yet to sit her exam."),
    ("I paid the rent.", "I still have to pay the rent."),
    ("They fixed the roof.", "They plan to fix the roof."),
    ("He has booked the flights.", "He is going to book the flights."),
    ("The report was sent.", "The report must be sent."),
    ("Anna fed the cat.", "Anna should feed the cat."),
]
HELD_OUT = [
    ("The mechanic changed the tyres.", "The mechanic will change the tyres."),
    ("I called my sister.", "I need to call my sister."),
    ("We have signed the lease.", "We intend to sign the lease."),
    ("The invoice was approved.", "The invoice awaits approval."),
    ("Tom washed the dishes.", "Tom ought to wash the dishes."),
    ("The team released the update.", "The team will release the update."),
    ("She renewed her passport.", "She must renew her passport."),
    ("They planted the tomatoes.", "They are about to plant tomatoes."),
]


def batch(pairs):
    """The labels' descriptions and the sentences as one input, and the sentences' labels."""
    return tokenize([*LABELS, *(sentence for pair in pairs for sentence in pair)]), np.tile(
        [0, 1], len(pairs)
    )


def logits(states, tokens):
    vectors = pool(states, tokens["attention_mask"])
    return 20 * vectors[len(LABELS) :] @ vectors[: len(LABELS)].T


def main(path: str = "tuned.onnx", steps: int = 10) -> tuple[float, float]:
    model = onnx2jax.compile(MODEL, params="learnt")
    training, (held_out, answers) = batch(TRAINING), batch(HELD_OUT)
    trained = {name: w for name, w in model.params.items() if not name.startswith("embeddings.")}
    optimiser = optax.adamw(5e-5)

    def loss(trained, model, tokens, labels):
        states = model.apply(model.params | trained, **tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits(states, tokens), labels).mean()

    @jax.jit
    def step(trained, state, model, tokens, labels):
        value, gradient = jax.value_and_grad(loss)(trained, model, tokens, labels)
        updates, state = optimiser.update(gradient, state, trained)
        return optax.apply_updates(trained, updates), state, value

    def accuracy(states):
        return float(np.mean(logits(states, held_out).argmax(1) == answers))

    before, state = accuracy(model(**held_out)), optimiser.init(trained)
    for index in range(steps):
        trained, state, value = step(trained, state, model, *training)
        print(f"step {index + 1}: loss {value:.3f}")
    model = model.with_params(model.params | trained)
    ours = model(**held_out)
    print(f"held-out accuracy: {before:.0%} before, {accuracy(ours):.0%} after")

    model.save(path)
    (theirs,) = onnxruntime.InferenceSession(path).run(None, held_out)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    print(f"ONNX Runtime on {path}: {accuracy(theirs):.0%}")
    return before, accuracy(theirs)


if __name__ == "__main__":
    main(*sys.argv[1:2])
