"""Samples text from distilgpt2 for a batch of prompts, in one program that is compiled once.

python examples/generate_text.py "The lighthouse keeper opened the door and" "My favourite recipe is"
"""

import sys
from functools import partial

import hub_models
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnx2jax

PROMPTS = ["The lighthouse keeper opened the door and", "My favourite recipe is"]
TOP_K = 40


@partial(jax.jit, static_argnames="count")
def decode(cell, ids, mask, key, temperature, stop, count):
    """`count` tokens for each row, where only `stop` follows `stop`. It ends once every row has stopped."""

    def sample(logits, at):
        best, words = jax.lax.top_k(logits[:, -1], TOP_K)
        noise = temperature * jax.random.gumbel(jax.random.fold_in(key, at), best.shape)
        return words[jnp.arange(len(words)), (best + noise).argmax(1)]

    def goes_on(loop):
        at, tokens, _ = loop
        return (at < count) & (tokens[:, at - 1] != stop).any()

    def step(loop):
        at, tokens, state = loop
        last = tokens[:, at - 1]
        state, logits = cell.step(state, last[:, None])
        return at + 1, tokens.at[:, at].set(jnp.where(last == stop, stop, sample(logits, at))), state

    state, logits = cell.step(cell.init(), {"input_ids": ids, "attention_mask": mask})
    tokens = jnp.full((len(ids), count), stop).at[:, 0].set(sample(logits, 0))
    return jax.lax.while_loop(goes_on, step, (1, tokens, state))[1]


def generator(rows: int, width: int = 32, count: int = 32, stop: str = "<|endoftext|>"):
    """A function from `rows` prompts of up to `width` tokens to what follows them. It compiles once."""
    tokenizer = Tokenizer.from_file(hf_hub_download(hub_models.GPT2, "tokenizer.json")).compile()
    model, (end,) = onnx2jax.compile(hub_models.distilgpt2()), tokenizer.encode(stop).ids
    cell = onnx2jax.stateful(model, dims={"batch": rows}, max_context=width + count)

    def generate(prompts: list[str], temperature: float = 0.8, seed: int = 0) -> list[str]:
        ids, mask = np.zeros((2, rows, width), np.int32)
        for row, prompt in zip(range(rows), prompts, strict=True):
            own = list(tokenizer.encode(prompt).ids)[-width:]
            ids[row, -len(own) :], mask[row, -len(own) :] = own, 1  # padded on the left
        tokens = decode(cell, ids, mask, jax.random.key(seed), float(temperature), end, count)
        return [tokenizer.decode([token for token in row if token != end]) for row in tokens.tolist()]

    return generate


if __name__ == "__main__":
    prompts = sys.argv[1:] or PROMPTS
    for prompt, rest in zip(prompts, generator(len(prompts))(prompts), strict=True):
        print(prompt + rest, end="\n\n")
