import itertools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.ml.nodes import check_node, fewer_examples
from tests.support import assert_close, ints


@fewer_examples
@given(
    st.integers(0, 2**16).map(np.random.default_rng),
    st.sampled_from([(0,), (7,), (2, 9), (3, 1)]),
    st.sampled_from([(1, 1), (1, 2), (2, 2), (1, 3), (2, 3)]),
    st.integers(0, 2),
    st.sampled_from(["TF", "IDF", "TFIDF"]),
    st.booleans(),
)
def test_counts_of_n_grams(rng, shape, lengths, skips, mode, text):
    pools = [rng.permutation(list(itertools.product(range(3), repeat=n)))[: n * n + 1] for n in (1, 2, 3)]
    pool, count = np.concatenate([ngrams.ravel() for ngrams in pools]), sum(map(len, pools))
    x = rng.integers(4, size=shape)
    check_node(
        "TfIdfVectorizer",
        x.astype(str).astype(object) if text else x,
        domain="",
        mode=mode,
        min_gram_length=lengths[0],
        max_gram_length=lengths[1],
        max_skip_count=skips,
        ngram_counts=[0, pools[0].size, pools[0].size + pools[1].size],
        ngram_indexes=rng.permutation(count).tolist(),
        weights=rng.random(count).tolist(),
        **({"pool_strings": pool.astype(str).tolist()} if text else {"pool_int64s": pool.tolist()}),
    )


def test_integer_tokens_trace():
    x = ints([1, 2, 1, 2], [2, 2, 1, 5])
    pool = {"pool_int64s": [2, 1, 2], "ngram_counts": [0, 1], "ngram_indexes": [0, 1]}
    options = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    model = check_node("TfIdfVectorizer", x, domain="", **pool, **options)
    assert_close(jax.jit(model)(x), np.array([[2, 2], [2, 0]], np.float32))
