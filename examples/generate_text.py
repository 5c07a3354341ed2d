"""Greedy text generation with distilgpt2: the whole decode loop is one compiled program.

The file's cache grows by a token a step, and each new shape would compile again. So the cache has
a fixed size here, and the attention mask hides the part that is still empty.

python examples/generate_text.py "The lighthouse keeper opened the door and"
"""

import sys

import hub_models
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnx2jax

PROMPT = "The lighthouse keeper opened the door and"
EMPTY = np.zeros((1, 12, 0, 64), np.float32)


def cache_names(model) -> list[str]:
    return [name for name in model.inputs if name.startswith("past")]


def generate(model, prompt, count):
    """`count` tokens that follow `prompt` [1, length]."""
    length, names = prompt.shape[1], cache_names(model)

    def forward(ids, mask, positions, cache):
        logits, *grown = model(ids, mask.astype(int), positions, **dict(zip(names, cache, strict=True)))
        return logits[:, -1:].argmax(-1), grown

    def step(carry, position):
        token, cache = carry
        slots = jnp.arange(length + count + 1)  # the last is the new token's own
        mask = (slots < position) | (slots == length + count)
        following, grown = forward(token, mask[None], position[None, None], cache)
        cache = [old.at[:, :, position].set(new[:, :, -1]) for old, new in zip(cache, grown, strict=True)]
        return (following, cache), token[0, 0]

    token, cache = forward(prompt, np.ones_like(prompt), np.arange(length)[None], [EMPTY] * len(names))
    cache = [jnp.pad(part, [(0, 0), (0, 0), (0, count), (0, 0)]) for part in cache]
    # With no jit around it, the scan takes the packed weights as arguments: 330 MB stay out of its text.
    return jax.lax.scan(step, (token, cache), length + jnp.arange(count))[1]


def generate_with_onnx_runtime(path, names, prompt, count) -> list[int]:
    session, tokens = onnxruntime.InferenceSession(path), list(prompt)
    cache = [EMPTY] * len(names)
    for _ in range(count):
        positions = range(cache[0].shape[2], len(tokens))
        feeds = {
            "input_ids": [tokens[positions.start :]],
            "attention_mask": [[1] * len(tokens)],
            "position_ids": [list(positions)],
        }
        logits, *cache = session.run(None, feeds | dict(zip(names, cache, strict=True)))
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def main(text: str = PROMPT, count: int = 32) -> str:
    tokenizer = Tokenizer.from_file(hf_hub_download(hub_models.GPT2, "tokenizer.json")).compile()
    path, prompt = hub_models.distilgpt2(), list(tokenizer.encode(text).ids)
    model = onnx2jax.compile(path)

    tokens = generate(model, np.array([prompt]), count).tolist()
    print(text := text + tokenizer.decode(tokens))

    np.testing.assert_equal(tokens, generate_with_onnx_runtime(path, cache_names(model), prompt, count))
    print("ONNX Runtime picks the same tokens.")
    return text


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or PROMPT)
