"""The ways to call a model. Each takes a case, and raises `WrongAnswer` or says how much it judged."""

import contextlib
import enum
import traceback
import warnings
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

import onnx2jax
from tests.graphs import resizing
from tests.graphs.oracle import HEADROOM, disagreement, expect, typical_size
from tests.graphs.slopes import slopes


class WrongAnswer(Exception):
    pass


class Outcome(enum.Enum):
    RIGHT = "right"
    ILL_CONDITIONED = "ill-conditioned"
    REFUSED = "refused"
    WRONG = "wrong"
    CRASHED = "crashed"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""

    @property
    def failed(self):
        return self.outcome in (Outcome.WRONG, Outcome.CRASHED)


def _compare(outputs, expected):
    """The share of the items that could be judged, averaged over the outputs."""
    for name, want in expected.items():
        got = outputs[name]
        if isinstance(got, onnx2jax.Padded):
            if np.count_nonzero(got.array) != np.count_nonzero(got.trim()):
                raise WrongAnswer(f"{name} is not zero past its true size")
            got = got.trim()
        if reason := disagreement(got, want):
            raise WrongAnswer(f"{name} {reason}")
    return np.mean([want.judged.mean() if want.judged.size else 1 for want in expected.values()])


def _compare_calls(case, call):
    """The second call shows whether anything of the first was kept."""
    return np.mean([_compare(call(feed), expect(case, feed)) for feed in case.feeds])


def plain(case):
    return _compare_calls(case, onnx2jax.compile(case.model()).run)


def cuda_lowerings(case):
    return _compare_calls(case, onnx2jax.compile(case.model(), platform="cuda").run)


def jit(case):
    return _compare_calls(case, jax.jit(onnx2jax.compile(case.model()).run))


def bounded(case):
    return _compare_calls(case, onnx2jax.compile(case.model(), bounds=case.bounds).run)


def bounded_jit(case):
    return _compare_calls(case, jax.jit(onnx2jax.compile(case.model(), bounds=case.bounds).run))


def vmap(case):
    model = onnx2jax.compile(case.model(), bounds=case.bounds)
    stacked = {name: np.stack([feed[name] for feed in case.feeds]) for name in case.inputs}
    outputs = jax.vmap(model.run, axis_size=len(case.feeds))(stacked)
    items = [
        jax.tree.map(lambda y, item=item: np.asarray(y)[item], outputs) for item in range(len(case.feeds))
    ]
    return np.mean([_compare(item, expect(case, feed)) for item, feed in zip(items, case.feeds, strict=True)])


def _with_other_params(case, model):
    """Each weight keeps its sign, so variances and scales stay positive."""
    data = np.random.RandomState(0)
    params = {
        name: (case.stored[name] * data.uniform(0.5, 1.5, x.shape)).astype(x.dtype)
        for name, x in sorted(model.params.items())
    }
    return replace(case, stored=case.stored | params), model.with_params(params)


def other_params(case):
    model = onnx2jax.compile(case.model())
    model.run(case.feeds[0])  # packs the original weights, which must not be used again
    changed_case, changed_model = _with_other_params(case, model)
    return _compare_calls(changed_case, changed_model.run)


def traced_params(case):
    changed_case, model = _with_other_params(case, onnx2jax.compile(case.model(), bounds=case.bounds))
    run = jax.jit(lambda model, feed: model.run(feed))
    return _compare_calls(changed_case, lambda feed: run(model, feed))


def grad(case):
    return _compare_gradients(case, onnx2jax.compile(case.model()))


def bounded_grad(case):
    return _compare_gradients(case, onnx2jax.compile(case.model(), bounds=case.bounds), jax.jit)


def buckets(case):
    """Each length is padded, also one that the graph is tied to: it must then reject the same sizes."""
    case, lengths = resizing.with_named_sizes(case), resizing.lengths(case)
    ladders = {resizing.name_of(size): [size + resizing.SPARE_ROOM] for size in lengths}
    bucketed, exact = (onnx2jax.compile(case.model(), buckets=option) for option in (ladders, False))
    grown = {size: size + 1 + size % 2 for size in resizing.free_lengths(case)}
    feeds = [case.feeds[0], resizing.resized(case.feeds[1], grown)]
    feeds += [resizing.resized(case.feeds[0], {size: size + 1}) for size in lengths if size not in grown][:1]
    return np.mean([_compare_with_exact(case, feed, bucketed, exact) for feed in feeds])


def _compare_with_exact(case, feed, bucketed, exact):
    try:
        wanted = exact.run(feed)
    except onnx2jax.Error as refusal:
        with contextlib.suppress(type(refusal)):
            bucketed.run(feed)
            raise WrongAnswer(f"a bucket hides this: {refusal}") from None
        return 1
    outputs = bucketed.run(feed)
    for name, y in wanted.items():
        if (type(outputs[name]), outputs[name].dtype) != (type(y), y.dtype):
            raise WrongAnswer(f"{name} is not of the exact program's type")
    if not resizing.runs(case, feed):
        return 1
    # Each of the two may be off by the oracle's noise.
    expected = {
        name: replace(own, value=np.asarray(wanted[name], own.value.dtype), noise=2 * own.noise)
        for name, own in expect(case, feed).items()
        if own.has_sure_shape
    }
    return _compare(outputs, expected) if expected else 0


def _with_padded_inputs(case):
    named = resizing.with_named_sizes(case)
    return resizing.WithPaddedInputs(onnx2jax.compile(named.model()), resizing.free_lengths(named))


def padded_jit(case):
    return _compare_calls(case, jax.jit(_with_padded_inputs(case).run))


def padded_grad(case):
    return _compare_gradients(case, _with_padded_inputs(case), jax.jit)


def _compare_gradients(case, model, transform=lambda function: function):
    """The gradient of a random sum of the outputs, along a random direction for each input and param.

    The sum leaves out the items whose slope the oracle is unsure of.
    """
    feed, data = case.feeds[0], np.random.RandomState(0)
    floats = {name: x for name, x in feed.items() if case.tensors[name].is_float}
    leaves = floats | {name: case.stored[name] for name in sorted(model.params)}
    directions = {name: x * data.standard_normal(x.shape) for name, x in leaves.items()}
    expected = expect(case, feed)
    expected_slopes = slopes(case, feed, directions, expected)
    factors = {}
    for name in (name for name in case.outputs if case.tensors[name].is_float):
        judged = np.all(
            [expected[name].judged, *(along[name].judged for along in expected_slopes.values())], 0
        )
        factors[name] = judged * data.standard_normal(judged.shape) / typical_size(expected[name].value)

    def loss(leaves, others):
        inputs = others | {name: leaves[name] for name in floats}
        outputs = model.with_params({name: leaves[name] for name in model.params}).run(inputs)
        return sum((_weighted_sum(outputs[name], factors[name]) for name in factors), 0.0), outputs

    others = {name: x for name, x in feed.items() if name not in floats}
    gradients, outputs = transform(jax.grad(loss, has_aux=True))(leaves, others)
    _compare(outputs, expected)
    is_finite = all(np.isfinite(want.value).all() for want in expected.values())
    for name in leaves if is_finite else ():
        _compare_slope(name, np.asarray(gradients[name]), directions[name], expected_slopes[name], factors)
    return np.mean([np.mean(factor != 0) for factor in factors.values() if factor.size] or [0]) * is_finite


def _weighted_sum(y, factor):
    y = y.array if isinstance(y, onnx2jax.Padded) else y
    if not factor.any() or np.any(np.less(y.shape, factor.shape)):  # comparing the values tells of that
        return 0.0
    return jnp.sum(y[tuple(map(slice, factor.shape))] * factor.astype(np.float32))


def _compare_slope(name, gradient, direction, expected_slopes, factors):
    if not np.isfinite(gradient).all():
        raise WrongAnswer(f"the gradient to {name} is not finite")
    want, variance = 0.0, 0.0
    for output, slope in expected_slopes.items():
        want += np.sum(factors[output] * slope.value)
        # The factors are independent and of either sign, so the errors add in squares.
        variance += np.sum((factors[output] * np.where(slope.judged, slope.error, 0)) ** 2)
    terms = gradient.astype(np.float64) * direction
    allowed = HEADROOM * (np.sqrt(variance) + np.finfo(gradient.dtype).eps * np.abs(terms).sum())
    if abs(terms.sum() - want) > allowed:
        raise WrongAnswer(f"the slope along {name} is {terms.sum():.6g}, not {want:.6g} within {allowed:.1e}")


_PLAIN_CALLS = (plain, cuda_lowerings, other_params, bounded, buckets)
_TRANSFORMED = (jit, vmap, grad, traced_params, bounded_jit, bounded_grad, padded_jit, padded_grad)
TRIALS = {trial.__name__: trial for trial in (*_PLAIN_CALLS, *_TRANSFORMED)}


def applies(trial, case):
    """A trial of bounds needs some, one of padding a free length, and finite differences need float32."""
    has_half = any(x.dtype == np.float16 for x in case.tensors.values())
    if trial in (grad, bounded_grad, padded_grad) and has_half:
        return False
    if trial in (buckets, padded_jit, padded_grad):
        return bool(resizing.free_lengths(resizing.with_named_sizes(case)))
    return bool(case.bounds) or trial not in (bounded, bounded_jit, bounded_grad)


def attempt(trial, case):
    """Only a transformation may refuse: for 64 bits, or where a size depends on values."""
    refusals = (onnx2jax.PrecisionWarning, *[onnx2jax.NotStatic] * bool(case.bounds))
    refusals = refusals if trial in _TRANSFORMED else ()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            judged_share = trial(case)
    except refusals as refusal:
        return Verdict(Outcome.REFUSED, str(refusal))
    except WrongAnswer as error:
        return Verdict(Outcome.WRONG, str(error))
    except Exception as error:
        return Verdict(Outcome.CRASHED, "".join(traceback.format_exception(error, limit=-2, chain=False)))
    return Verdict(Outcome.RIGHT if judged_share >= 0.5 else Outcome.ILL_CONDITIONED)
