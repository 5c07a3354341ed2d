"""Native softmax attention, which holds only a small block of scores at a time."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import Array, Context
from onnx2jax.kernels.attention import Scoring, ZeroRows, attend, visible_keys
from onnx2jax.kernels.cpu.attention import in_pieces
from onnx2jax.kernels.native.primitive import Form, Jvp, Shape, are_plain
from onnx2jax.kernels.variants import NATIVE

_FEWEST_QUERIES = 4  # each takes a lane of a vector
_LARGEST_HEAD = 1024


_Attended = tuple[Array, Array, Array, Array | None, Array | None]
"""The queries, keys and values of `attend`, a bias and a mask, all of rank 4."""


@dataclass(frozen=True)
class FusedAttention(Form[_Attended]):
    scale: float
    zero_rows: ZeroRows

    def by_row(self, operands: _Attended) -> tuple[int, ...]:
        return 0, 1, 2, 3, 4

    def result(self, operands: _Attended) -> tuple[Shape, DTypeLike]:
        query, _, value, *_ = operands
        return (*query.shape[:3], value.shape[3]), np.float32

    def portable(self, operands: _Attended) -> Array:
        return attend(self.ctx, *operands[:3], self._scoring(operands))

    def derivative(self, operands: _Attended, along: Jvp[_Attended]) -> tuple[Array, Array]:
        def with_native_products(own: _Attended) -> Array:
            return in_pieces(Context(self.settings), *own[:3], self._scoring(own))

        return self(operands), along(with_native_products)[1]

    def _scoring(self, operands: _Attended) -> Scoring:
        return Scoring(self.scale, bias=operands[3], mask=operands[4], zero_rows=self.zero_rows)

    def native(self, operands: _Attended) -> Array:
        query, key, value, *per_score = operands
        batch, heads, queries, size = self.result(operands)[0]
        # Projections leave the heads inside the positions, so XLA cancels these transpositions.
        tensors = query.swapaxes(1, 2), key.transpose(0, 3, 1, 2), value.swapaxes(1, 2)
        bias, mask = (
            None if x is None else jnp.broadcast_to(x, (*x.shape[:3], key.shape[3])).astype(np.float32)
            for x in per_score
        )
        settings = {"scale": self.scale, "zero_rows": list(ZeroRows).index(self.zero_rows)}
        y = self.call("attention", (batch, queries, heads, size), *tensors, bias, mask, **settings)
        return y.swapaxes(1, 2)


def _at_rank_4(x: Array) -> Array:
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _is_plain_softmax(query: Array, key: Array, value: Array, scoring: Scoring) -> bool:
    per_score = [x for x in (scoring.bias, scoring.mask) if x is not None]
    if scoring.softcap > 0 or scoring.sink is not None or scoring.softmax_type == np.float64:
        return False
    if not (2 <= query.ndim == key.ndim == value.ndim <= 4 and are_plain(query, key, value, per_score)):
        return False
    if query.ndim < 4 and (scoring.band or scoring.lengths is not None):
        return False
    (batch, heads, queries, size), (_, shared, keys, features) = (
        (1,) * (4 - x.ndim) + x.shape for x in (query, value)
    )
    fit = (1,) * (4 - key.ndim) + key.shape == (batch, shared, size, keys) and heads % shared == 0
    scores = (*query.shape[:-1], keys)
    broadcast = all(
        x.ndim <= query.ndim and all(n in (1, m) for n, m in zip(x.shape[::-1], scores[::-1], strict=False))
        for x in per_score
    )
    by_batch = scoring.lengths, scoring.band.offset if scoring.band else None
    fit &= all(x is None or np.size(x) in (1, batch) for x in by_batch)
    are_float32 = query.dtype == key.dtype == value.dtype == np.float32
    is_in_range = queries >= _FEWEST_QUERIES and max(size, features) <= _LARGEST_HEAD
    return fit and broadcast and are_float32 and is_in_range and key.shape[:-2] == value.shape[:-2]


@attend.variant(NATIVE, when=_is_plain_softmax)
def _attend(ctx: Context, query: Array, key: Array, value: Array, scoring: Scoring) -> Array:
    scale = query.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    mask = visible_keys(scoring, query.shape[-2], key.shape[-1])
    bias, mask = (None if x is None else _at_rank_4(x) for x in (scoring.bias, mask))
    operands = _at_rank_4(query), _at_rank_4(key), _at_rank_4(value), bias, mask
    y = FusedAttention(ctx.settings, float(scale), scoring.zero_rows)(operands)
    return y.reshape(*query.shape[:-1], value.shape[-1])
