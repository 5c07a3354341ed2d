"""SparseAttention: grouped causal attention over a cache of fixed size, where blocks of keys are hidden."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import MICROSOFT, Array, Context, op
from onnx2jax.core.padded import written
from onnx2jax.core.values import Single, is_empty
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.kernels.attention import Band, Scoring
from onnx2jax.ops.microsoft.attention import PACKS_SEQUENCES, rotated_at
from onnx2jax.ops.microsoft.group_query import grouped_heads
from onnx2jax.ops.nn.attention import Heads, merge_heads


def _listed_keys(row_starts: Array, columns: Array, positions: Array, keys: int, block_size: int) -> Array:
    """Which keys each layout lists for the queries at `positions`, as `[batch, layouts, queries, keys]`.

    A layout is a matrix of blocks in CSR form. It can be huge, so only the queries' rows are expanded.
    """
    blocks = row_starts.shape[1] - 1

    def of_one_query(starts: Array, own_columns: Array, row: Array) -> Array:
        entries = starts[row] + jnp.arange(blocks)
        listed = jnp.take(own_columns, entries, mode="clip")
        is_listed = (
            jnp.zeros(blocks, bool)
            .at[listed]
            .max(entries < starts[row + 1], mode="drop", wrap_negative_indices=False)
        )
        return jnp.take(is_listed, jnp.arange(keys) // block_size, mode="clip")

    of_queries = jax.vmap(of_one_query, (None, None, 0))
    of_layouts = jax.vmap(of_queries, (0, 0, None))
    return jax.vmap(of_layouts, (None, None, 0))(row_starts, columns, positions // block_size)


def _updated(ctx: Context, past: Array, new: Array, first: Array) -> Array:
    """The cache with the new rows from `first` on. Its other rows stay as they are."""
    if past.shape[:2] != new.shape[:2] or past.shape[3] != new.shape[3]:
        wanted = f"[{new.shape[0]}, {new.shape[1]}, positions, {new.shape[3]}]"
        raise InvalidInput(f"the cache must be {wanted}, not {list(past.shape)}")
    if ctx.uses_buffer:
        return written(past, new, first, 2)
    if is_empty(past):  # as in a cell whose first step fills it
        return new
    source = (jnp.arange(past.shape[2]) - first)[:, None, :, None]
    is_new = (source >= 0) & (source < ctx.true_size("query", new.shape[2]))
    return jnp.where(is_new, jnp.take_along_axis(new, source, 2, mode="clip"), past)


@op(
    "SparseAttention",
    domain=MICROSOFT,
    axes=PACKS_SEQUENCES,
    untrained=("cos_cache", "sin_cache"),
    ranks={"query": 3, "past_key": 4, "past_value": 4, "block_row_indices": 2, "block_col_indices": 2},
    integers=(
        "block_row_indices",
        "block_col_indices",
        "total_sequence_length",
        "key_total_sequence_lengths",
    ),
    positive=("kv_num_heads", "num_heads", "sparse_block_size"),
)
def sparse_attention(
    ctx: Context,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array,
    past_value: Array,
    block_row_indices: Array,
    block_col_indices: Array,
    total_sequence_length: Single,
    key_total_sequence_lengths: Array,
    cos_cache: Array | None = None,
    sin_cache: Array | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> list[Array]:
    q, k, v = grouped_heads(query, key, value, num_heads, kv_num_heads)
    (batch, _, queries, _), (layouts, row_count) = q.shape, block_row_indices.shape
    if (
        not block_col_indices.size
        or len(block_col_indices) != layouts
        or num_heads % layouts
        or row_count < 2
    ):
        raise InvalidInput(
            f"the block indices must have a row for each layout, and {num_heads} heads must share them evenly"
        )
    if k.shape[::2] != (batch, queries) or v.shape != k.shape or key_total_sequence_lengths.size != batch:
        raise InvalidInput("each query needs a key and a value, and each sequence a length")
    if not q.size:
        return [merge_heads(q), past_key, past_value]

    # For each sequence, as [batch, 1]: its length after this step, and the position of its first query.
    total, steps = key_total_sequence_lengths.reshape(-1, 1), ctx.true_size("query", queries)
    first = jnp.maximum(total - steps, 0)
    positions = jnp.where(jnp.arange(queries) < steps, first + jnp.arange(queries), 0)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise InvalidModel("do_rotary needs cos_cache and sin_cache")
        q, k = (rotated_at(ctx, x, positions, cos_cache, sin_cache, rotary_interleaved) for x in (q, k))
    present = [_updated(ctx, past_key, k, first), _updated(ctx, past_value, v, first)]

    slots, longest = present[0].shape[2], total_sequence_length.reshape(())
    is_used = (jnp.arange(slots) < total)[:, None, :, None]
    k, v = (x if ctx.uses_buffer else jnp.where(is_used, x, 0) for x in present)  # the rest may be NaN
    is_listed = _listed_keys(block_row_indices, block_col_indices, positions, slots, sparse_block_size)
    # As in ONNX Runtime the penalty is finite, so a query with no block attends to all earlier keys alike.
    bias = jnp.where(jnp.tile(is_listed, (1, num_heads // layouts, 1, 1)), 0, np.finfo(np.float32).min)
    scoring = Scoring(scale or None, bias=bias, band=Band(first, right=0), lengths=total)
    y = merge_heads(Heads(ctx, q, k, v, scoring).output())

    # Lengths that the cache or the layouts cannot hold must not look like an answer.
    room = jnp.minimum(ctx.true_size("key", slots), (row_count - 1) * sparse_block_size)
    fits = (total > 0) & (total <= longest) & (first + steps <= room)
    if ctx.checks_values:
        message = "key_total_sequence_lengths does not fit the cache, the layouts and total_sequence_length"
        ctx.require(fits | (jnp.arange(batch)[:, None] >= ctx.true_size("batch", batch)), message)
    return [jnp.where(fits[..., None], y, np.nan), *present]
