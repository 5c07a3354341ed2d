"""NonMaxSuppression. Both forms are greedy, and compare only the boxes that are kept with the rest."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, Context, Namespace, flow, op
from onnx2jax.core.dtypes import int64, is_float
from onnx2jax.core.labels import SIZED_BY_VALUES
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.values import AsIs, is_static, traced
from onnx2jax.errors import InvalidInput, InvalidModel


@op("NonMaxSuppression", bounded=True, axes=SIZED_BY_VALUES, steps=True)
def non_max_suppression(
    xp: Namespace,
    ctx: Context,
    boxes: AsIs[Array],
    scores: AsIs[Array],
    max_output_boxes_per_class: AsIs[Array] | None = None,
    iou_threshold: AsIs[Array] | None = None,
    score_threshold: AsIs[Array] | None = None,
    *,
    center_point_box: int = 0,
) -> np.ndarray | PaddedTensor:
    if center_point_box not in (0, 1):
        raise InvalidModel(f"center_point_box must be 0 or 1, not {center_point_box}")
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InvalidInput("boxes must be [batch, count, 4], and scores [batch, classes, count]")
    if not is_float(boxes.dtype) or not is_float(scores.dtype):
        raise InvalidInput("boxes and scores must be floats")
    most = np.array(0) if max_output_boxes_per_class is None else max_output_boxes_per_class
    overlap = np.zeros((), np.float32) if iou_threshold is None else iou_threshold
    given = [boxes, scores, most, overlap, *([] if score_threshold is None else [score_threshold])]
    if any(x.size != 1 for x in given[2:]):
        raise InvalidInput("the limit and the thresholds must be single values")
    each = (
        jax.core.min_dim(int(np.clip(most.item(), 0, 2**31 - 1)), scores.shape[2])
        if is_static(most)
        else scores.shape[2]
    )
    in_all = scores.shape[0] * scores.shape[1] * each
    xp = np if ctx.room(in_all) is None or all(map(is_static, given)) else jnp
    if xp is np:
        given = [ctx.content(x) for x in given]
    if is_static(given[3]) and not 0 <= given[3].item() <= 1:
        raise InvalidInput(f"iou_threshold must lie between 0 and 1, not {given[3].item()}")
    if is_static(given[2]):
        given[2] = np.minimum(given[2], 2**31 - 1)
    boxes, scores, most, overlap, *floor = given if xp is np else jax.lax.stop_gradient(traced(tuple(given)))
    eligible = scores > floor[0].reshape(()) if floor else xp.ones(scores.shape, bool)
    problem = _corners(xp, boxes, center_point_box), scores, eligible, most.reshape(()), overlap.reshape(())
    return _on_host(*problem) if xp is np else _traced(ctx, in_all, *problem)


def _corners(xp: Namespace, boxes: Array, centred: int) -> Array:
    """`[batch, 4, count]`: the two low coordinates, then the two high ones."""
    a, b = xp.split(boxes.swapaxes(1, 2), 2, 1)
    return xp.concatenate([a - b / 2, a + b / 2] if centred else [xp.minimum(a, b), xp.maximum(a, b)], 1)


def _overlaps(xp: Namespace, box: Array, others: Array, threshold: Array) -> Array:
    """Whether the intersection over the union is above the threshold."""
    height, width = (xp.minimum(box[i + 2], others[i + 2]) - xp.maximum(box[i], others[i]) for i in (0, 1))
    own, areas = ((x[2] - x[0]) * (x[3] - x[1]) for x in (box, others))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (own + areas - shared) > threshold)


@np.errstate(all="ignore")
def _on_host(corners: Array, scores: Array, eligible: Array, most: Array, threshold: Array) -> np.ndarray:
    rows = []
    for batch, label in np.argwhere(eligible.any(2)):
        left = np.flatnonzero(eligible[batch, label])
        left = left[np.argsort(-scores[batch, label, left], kind="stable")]
        boxes = corners[batch].take(left, 1)
        for _ in range(min(int(most), left.size)):
            rows.append((batch, label, left[0]))
            apart = ~_overlaps(np, boxes[:, 0], boxes[:, 1:], threshold)
            left, boxes = left[1:][apart], boxes[:, 1:].compress(apart, 1)
            if not left.size:
                break
    return np.array(rows, np.int64).reshape(-1, 3)


def _traced(
    ctx: Context, in_all: int, corners: Array, scores: Array, eligible: Array, most: Array, threshold: Array
) -> PaddedTensor:
    batches, classes, count = scores.shape
    bound = ctx.room(in_all) or 0  # with none, the host runs it
    nothing = jnp.zeros((bound, 3), int64()), jnp.zeros((), int64())
    if in_all == 0:
        return ctx.padded(*nothing, in_all)

    def select_class(index: Array, result: tuple[Array, Array]) -> tuple[Array, Array]:
        batch, label = jnp.divmod(index, classes)
        boxes, ranking, before = corners[batch], scores[batch, label], result[1]

        def goes_on(state: tuple[Array, ...]) -> Array:
            live, _, total = state
            return live.any() & (total - before < most) & (total <= bound)

        def keep_best(state: tuple[jax.Array, ...]) -> tuple[Array, ...]:
            live, rows, total = state
            best = jnp.argmax(jnp.where(live, ranking, -jnp.inf))
            best = jnp.where(live[best], best, jnp.argmax(live))  # every score that is left may be -inf
            live &= ~_overlaps(jnp, boxes[:, best], boxes, threshold) & (jnp.arange(count) != best)
            row = jnp.stack([batch, label, best]).astype(rows.dtype)
            return live, rows.at[total].set(row, mode="drop"), total + 1

        return flow.while_loop(goes_on, keep_best, (eligible[batch, label], *result))[1:]

    rows, total = flow.fori_loop(0, batches * classes, select_class, nothing)
    return ctx.padded(rows, total, in_all)
