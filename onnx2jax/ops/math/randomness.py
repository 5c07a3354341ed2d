"""Random operators. They follow the standard's distributions, but not ONNX Runtime's stream of draws."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Call, Context, Namespace, forwards, op
from onnx2jax.core.dtypes import available, is_float
from onnx2jax.core.labels import DRAWS, Axes, across, working_across
from onnx2jax.core.values import PreferStatic, Shaped, is_static, traced
from onnx2jax.errors import InvalidInput, InvalidModel

_Function = Callable[..., Array]
_Seed = float | None
_Type = np.dtype | int


def _float_types(dtype: _Type) -> tuple[np.dtype, np.dtype]:
    """The type to give, and the one to draw in: half types have too few values between 0 and 1."""
    given = available(jnp, dtype)
    if not is_float(given):
        raise InvalidModel(f"dtype must be a floating-point type, not {given}")
    return given, jnp.promote_types(given, np.float32)


def _distribution(name: str, standard: _Function, scaled: _Function) -> _Function:
    """Registers the operator that has a `shape`, and returns the one that takes it from a tensor."""

    @op(name, random=True, grows=lambda shape, **_: shape, axes=DRAWS)
    @forwards(to=scaled)
    def draw(
        ctx: Context, *, shape: Sequence[int], dtype: _Type = 1, seed: _Seed = None, **law: float
    ) -> Array:
        given, drawn = _float_types(dtype)
        return scaled(standard(ctx.key(seed), tuple(shape), drawn), **law).astype(given)

    @op(f"{name}Like", random=True, axes=DRAWS)
    @forwards(to=scaled)
    def draw_like(
        ctx: Context, like: Shaped[Array], *, dtype: int | None = None, seed: _Seed = None, **law: float
    ) -> Array:
        return draw(ctx, shape=like.shape, dtype=dtype or like.dtype, seed=seed, **law)

    return draw_like


def _normal(draws: Array, *, mean: float = 0.0, scale: float = 1.0) -> Array:
    return mean + scale * draws


def _uniform(draws: Array, *, high: float = 1.0, low: float = 0.0) -> Array:
    return low + (high - low) * draws


random_normal_like = _distribution("RandomNormal", jax.random.normal, _normal)
random_uniform_like = _distribution("RandomUniform", jax.random.uniform, _uniform)


@op("Bernoulli", since=15, random=True, axes=DRAWS)
def bernoulli(ctx: Context, p: Array, *, dtype: int | None = None, seed: _Seed = None) -> Array:
    drawn = jax.random.bernoulli(ctx.key(seed), p.astype(_float_types(p.dtype)[1]))
    return drawn.astype(available(jnp, dtype or p.dtype))


@op(
    "Multinomial",
    random=True,
    grows=lambda logits, sample_size=1, **_: (*logits.shape, sample_size),
    axes=DRAWS,
)
def multinomial(
    ctx: Context, logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: _Seed = None
) -> Array:
    if logits.ndim != 2:
        raise InvalidInput("the input must have the shape [batch, classes]")
    rows = logits[:, None].astype(_float_types(logits.dtype)[1])
    drawn = jax.random.categorical(ctx.key(seed), rows, shape=(logits.shape[0], sample_size))
    return drawn.astype(available(jnp, dtype))


def _may_train(training_mode: Array | None) -> bool:
    return training_mode is not None and (not is_static(training_mode) or bool(training_mode.any()))


def _dropout_axes(call: Call) -> Axes | None:
    return None if _may_train(call.get("training_mode")) else working_across(call, [])


@op("Dropout", since=12, random=True, axes=_dropout_axes)
def dropout(
    ctx: Context,
    x: Array,
    ratio: Array | None = None,
    training_mode: PreferStatic[Array] | None = None,
    *,
    seed: int | None = None,
) -> list[Array]:
    if training_mode is None or not _may_train(training_mode):
        return dropout_at_inference(jnp, x)
    drawn = _float_types(x.dtype)[1]
    rate = jnp.where(traced(training_mode), 0.5 if ratio is None else ratio, 0).reshape(()).astype(drawn)
    kept = jax.random.uniform(ctx.key(seed), x.shape, drawn) >= rate
    return [jnp.where(kept, x.astype(drawn) / (1 - rate), 0).astype(x.dtype), kept]


@op("Dropout", since=10, axes=across())
def dropout_at_inference(xp: Namespace, x: Array, *, ratio: float = 0.5) -> list[Array]:
    """Before opset 12 a model cannot ask for training, so `ratio` has no effect."""
    return [x, xp.ones(x.shape, bool)]


@op("Dropout", axes=across())
def dropout_with_float_mask(xp: Namespace, x: Array, *, ratio: float = 0.5) -> list[Array]:
    return [x, xp.ones_like(x)]
