"""A decoder with a cache: one program through `stateful`, beside ONNX Runtime's loop in Python."""

import jax
import numpy as np

import onnx2jax
from benchmarks.measure import ratio, require_agreement, session
from examples.hub_models import distilgpt2

TOKENS = 64
FIRST = np.array([[464]])


def greedy_tokens():
    """our time for 64 tokens of distilgpt2, ONNX Runtime's, and the ratio (aim 0.9)"""
    path = distilgpt2()
    peer, cell = session(path), onnx2jax.stateful(onnx2jax.compile(path), max_context=256)

    @jax.jit
    def ours(cell, token):
        def step(carry, _):
            state, logits = cell.step(carry[0], {"input_ids": carry[1]})
            return (state, logits.argmax(-1)), logits.argmax(-1)

        return jax.lax.scan(step, (cell.init(), token), length=TOKENS)[1]

    def theirs():
        cache = {
            x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
            for x in peer.get_inputs()
            if x.name.startswith("past")
        }
        tokens = [FIRST]
        for at in range(TOKENS):
            known = {
                "input_ids": tokens[-1],
                "attention_mask": np.ones((1, at + 1), int),
                "position_ids": [[at]],
            }
            logits, *grown = peer.run(None, {x.name: (known | cache)[x.name] for x in peer.get_inputs()})
            cache = dict(zip(cache, grown, strict=True))
            tokens.append(logits.argmax(-1))
        return np.stack(tokens[1:])

    require_agreement("distilgpt2", [np.asarray(ours(cell, FIRST))], [theirs()], 0)
    name = f"distilgpt2, {TOKENS} tokens"
    return {name: ratio(name, lambda: np.asarray(ours(cell, FIRST)), theirs)}
