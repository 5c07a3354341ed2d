"""TfIdfVectorizer: counts n-grams by walking a trie, in the program for integers and on the host for text."""

import itertools
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import limits
from onnx2jax.core import Array, Context, Namespace, op
from onnx2jax.core.labels import by_row
from onnx2jax.core.values import AsIs, is_symbolic, is_text, traced
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.ml import tables
from onnx2jax.ops.ml.encoders import Keys, index_keys
from onnx2jax.ops.ml.tables import Floats, Ints, Strings, choice, from_attributes, one_of

_NOWHERE, _ROOT = 0, 1


@tables.table
class Trie:
    """The children of state s are the states from `starts[s]` to `starts[s + 1]`, in order of `tokens`.

    `columns` has the output column of each state, which is `width` where no n-gram ends.
    """

    vocabulary: Keys
    starts: Array
    tokens: Array
    columns: Array
    weights: Array
    width: int = tables.fixed()
    depth: int = tables.fixed()
    most_children: int = tables.fixed()


def _trie(
    *,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Strings = (),
    weights: Floats = (),
) -> Trie:
    vocabulary, pool = np.unique(
        one_of(pool_int64s=pool_int64s, pool_strings=pool_strings), return_inverse=True
    )
    ngrams: list[tuple[int, ...]] = []
    for length, (start, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1):
        if not 0 <= start <= end or (end - start) % length:
            raise InvalidModel("ngram_counts does not divide the pool into whole n-grams")
        ngrams += map(tuple, pool[start:end].reshape(-1, length).tolist())
    if not 0 < len(ngrams) <= len(ngram_indexes) or min(ngram_indexes) < 0:
        raise InvalidModel(f"ngram_indexes must give a column to each of its {len(ngrams)} n-grams")
    width = max(ngram_indexes) + 1
    limits.enforce(width, limits.FOLDED_ELEMENTS, "the columns of a TfIdfVectorizer")
    if weights and len(weights) < len(ngrams):
        raise InvalidModel(f"it has {len(weights)} weights for {len(ngrams)} n-grams")
    prefixes = {ngram[:length] for ngram in ngrams for length in range(1, len(ngram) + 1)}
    paths = sorted(prefixes, key=lambda path: (len(path), path))
    states = {path: state for state, path in enumerate([(), *paths], _ROOT)}
    parents = [-1, -1, *(states[path[:-1]] for path in paths)]
    starts = np.searchsorted(parents, np.arange(len(parents) + 1)).astype(np.int32)
    columns = np.full(len(parents), width, np.int32)
    ends = [states[ngram] for ngram in ngrams]
    columns[ends] = ngram_indexes[: len(ends)]
    tokens = np.array([-1, -1, *(path[-1] for path in paths), -1], np.int32)
    scale = np.ones(len(parents), np.float32)
    scale[ends] = weights[: len(ends)] or 1
    most_children = int(np.diff(starts).max())
    return Trie(index_keys(vocabulary), starts, tokens, columns, scale, width, len(paths[-1]), most_children)


def _child(xp: Namespace, trie: Trie, state: Array, token: Array) -> Array:
    low, end = trie.starts[state], trie.starts[state + 1]
    for power in reversed(range(trie.most_children.bit_length())):
        probe = xp.minimum(low + 2**power, end)
        low = xp.where(trie.tokens[probe - 1] < token, probe, low)
    return xp.where((low < end) & (trie.tokens[low] == token), low, _NOWHERE)


def _states(xp: Namespace, trie: Trie, tokens: Array, lengths: range, max_skip: int) -> Array:
    """For each row, the state of every n-gram in it."""
    count = tokens.shape[1]
    longest = min(lengths.stop - 1, trie.depth)
    firsts = _child(xp, trie, xp.full_like(tokens, _ROOT), tokens)
    found = [firsts if 1 in lengths else firsts[:, :0]]
    for stride in range(1, (max_skip if is_symbolic(count) else min(max_skip, count)) + 2):
        states, following = firsts, tokens
        for length in range(2, longest + 1):
            following = xp.pad(following, [(0, 0), (0, stride)], constant_values=-1)[:, stride:]
            states = _child(xp, trie, states, following)
            found += [states] if length in lengths else []
    return xp.concatenate(found, 1)


@op("TfIdfVectorizer", axes=by_row)
def tf_idf_vectorizer(
    ctx: Context,
    x: AsIs[Array],
    trie: Annotated[Trie, from_attributes(_trie)],
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
) -> Array:
    counted_once, weighted = choice("mode", mode, {"TF": (0, 0), "IDF": (1, 1), "TFIDF": (0, 1)})
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise InvalidModel("it needs 1 <= min_gram_length <= max_gram_length, and max_skip_count >= 0")
    if x.ndim > 2:
        raise InvalidInput(f"the input must be [C] or [N, C], not {list(x.shape)}")
    xp: Namespace = np if is_text(x) else jnp
    trie = jax.tree.map(np.asarray if xp is np else traced, trie)
    tokens = xp.atleast_2d(trie.vocabulary.find(x))
    states = _states(xp, trie, tokens, range(min_gram_length, max_gram_length + 1), max_skip_count)
    counts = xp.zeros((tokens.shape[0], trie.width + 1), ctx.settings.float_type)
    index = (xp.arange(tokens.shape[0])[:, None], trie.columns[states])
    amounts = trie.weights[states] if weighted else 1
    if xp is not np:
        counts = counts.at[index].set(amounts) if counted_once else counts.at[index].add(amounts)
    elif counted_once:
        counts[index] = amounts
    else:
        np.add.at(counts, index, amounts)
    return counts[:, :-1] if x.ndim == 2 else counts[0, :-1]
