"""Ranks sentences against a query with all-MiniLM-L6-v2, downloaded from Hugging Face.

python examples/sentence_search.py "How do plants get their energy?"
"""

import sys

import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import onnx2jax

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = f"hf://{REPOSITORY}/onnx/model.onnx"
QUERY = "How do plants get their energy?"
SENTENCES = [
    "The central bank raised interest rates by half a point.",
    "Leaves turn sunlight, water and carbon dioxide into sugar.",
    "Knead the dough for ten minutes, then let it rise.",
    "The power station burns coal to make electricity.",
    "Octopuses have three hearts and blue blood.",
    "The goalkeeper saved two penalties in the final.",
    "A compiler translates source code into machine instructions.",
]


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    """The model's inputs, as long as the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encoded = tokenizer.encode_batch(sentences, padding=Padding())
    return {
        "input_ids": np.array([sentence.ids for sentence in encoded]),
        "attention_mask": np.array([sentence.attention_mask for sentence in encoded]),
        "token_type_ids": np.array([sentence.type_ids for sentence in encoded]),
    }


def pool(states, mask):
    """One unit vector a sentence: the mean over its tokens, padding aside."""
    total = jnp.sum(states * mask[..., None], axis=1)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def main(query: str = QUERY) -> list[str]:
    model = onnx2jax.compile(MODEL)
    tokens = tokenize([query, *SENTENCES])
    vectors = pool(model(**tokens), tokens["attention_mask"])
    ranking = sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES, strict=True), reverse=True)

    print(query)
    for score, sentence in ranking:
        print(f"{score:6.2f}  {sentence}")
    return [sentence for _, sentence in ranking]


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or QUERY)
