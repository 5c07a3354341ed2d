"""TreeEnsembleRegressor and TreeEnsembleClassifier, whose nodes are numbered tree by tree."""

from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.core import ML, Array, Context, forwards, op
from onnx2jax.core.labels import by_row
from onnx2jax.core.rounding import divide_exactly
from onnx2jax.core.values import TEXT
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.ml import tables
from onnx2jax.ops.ml.forest import MODES, Forest, Nodes, children_by_outcome, evaluate, plant
from onnx2jax.ops.ml.scores import both_classes, predicted_labels, transformed
from onnx2jax.ops.ml.tables import Floats, Ints, Strings, choice, floats, from_attributes, one_of

# In the order of their codes in TreeEnsemble.
AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_LEAF = -1
_MODE_CODES = {"LEAF": _LEAF} | {name: code for code, name in enumerate(MODES)}


def aggregated(forest: Forest, x: Array, aggregate_function: str) -> Array:
    combine = choice("aggregate_function", aggregate_function, AGGREGATES)
    scores, _ = evaluate(tables.on_device(forest), x, combine)
    return divide_exactly(scores, forest.roots.size) if aggregate_function == "AVERAGE" else scores


def _forest(
    votes: tuple[Ints, Ints, Ints, np.ndarray],
    target_count: int,
    *,
    nodes_treeids: Ints,
    nodes_nodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Strings,
    nodes_truenodeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),  # a hint for speed, like the next
    nodes_hitrates_as_tensor: np.ndarray | None = None,
) -> Forest:
    """`votes` has the tree, the node, the target and the weight of each."""
    thresholds = floats(nodes_values, nodes_values_as_tensor)
    missing = np.array(nodes_missing_value_tracks_true or np.zeros(len(thresholds))) == 1
    tables.require_same_length(
        nodes_treeids=nodes_treeids,
        nodes_nodeids=nodes_nodeids,
        nodes_featureids=nodes_featureids,
        nodes_modes=nodes_modes,
        nodes_truenodeids=nodes_truenodeids,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_values=thresholds,
        nodes_missing_value_tracks_true=missing,
    )
    tables.require_same_length(treeids=votes[0], nodeids=votes[1], ids=votes[2], weights=votes[3])
    trees, ids = np.array(nodes_treeids, np.int64), np.array(nodes_nodeids, np.int64)
    modes = np.array([choice("nodes_modes", mode, _MODE_CODES) for mode in nodes_modes], int)
    is_leaf = modes == _LEAF
    true, false = (
        _positions(trees, ids, trees, np.where(is_leaf, ids, branch))
        for branch in (nodes_truenodeids, nodes_falsenodeids)
    )
    children = children_by_outcome(modes, thresholds, missing, true, false)
    nodes = Nodes(np.where(is_leaf, 0, nodes_featureids), thresholds, children)
    roots = np.sort(np.unique(trees, return_index=True)[1])
    voters = _positions(trees, ids, np.array(votes[0], np.int64), np.array(votes[1], np.int64))
    return plant(nodes, roots, (voters, np.array(votes[2], np.int64), votes[3]), target_count)


def _positions(trees: np.ndarray, ids: np.ndarray, in_trees: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where the node with each wanted pair of tree and id is listed."""
    keys, sought = (trees << 32) + ids, (in_trees << 32) + wanted
    order = np.argsort(keys)
    if not keys.size or (np.diff(keys[order]) == 0).any():
        raise InvalidModel("its trees have no nodes, or two with one id")
    found = order[np.searchsorted(keys, sought, sorter=order).clip(max=len(keys) - 1)]
    if (absent := np.flatnonzero((trees[found] != in_trees) | (ids[found] != wanted))).size:
        raise InvalidModel(f"tree {in_trees[absent[0]]} has no node {wanted[absent[0]]}")
    return found


@forwards(_forest)
def _regressor(
    *,
    n_targets: int,
    target_treeids: Ints = (),
    target_nodeids: Ints = (),
    target_ids: Ints = (),
    target_weights: Floats = (),
    target_weights_as_tensor: np.ndarray | None = None,
    **nodes: Any,
) -> Forest:
    weights = floats(target_weights, target_weights_as_tensor)
    return _forest((target_treeids, target_nodeids, target_ids, weights), n_targets, **nodes)


@op("TreeEnsembleRegressor", domain=ML, axes=by_row, steps=True)
def tree_ensemble_regressor(
    ctx: Context,
    x: Array,
    forest: Annotated[Forest, from_attributes(_regressor)],
    *,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    base_values: Floats = (),
    base_values_as_tensor: np.ndarray | None = None,
) -> Array:
    scores = aggregated(forest, x, aggregate_function)
    base = floats(base_values, base_values_as_tensor)
    if len(base) not in (0, forest.target_count):
        raise InvalidModel(f"it has {len(base)} base values for {forest.target_count} targets")
    return transformed(scores + base if len(base) else scores, post_transform).astype(ctx.settings.float_type)


@tables.table
class Classifier:
    """`one_sided` says that there are two classes, and all votes are for one of them."""

    forest: Forest
    labels: tables.Items
    one_sided: bool = tables.fixed()
    has_negative_weights: bool = tables.fixed()


@forwards(_forest)
def _classifier(
    *,
    class_treeids: Ints = (),
    class_nodeids: Ints = (),
    class_ids: Ints = (),
    class_weights: Floats = (),
    class_weights_as_tensor: np.ndarray | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    **nodes: Any,
) -> Classifier:
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    weights = floats(class_weights, class_weights_as_tensor)
    forest = _forest((class_treeids, class_nodeids, class_ids, weights), len(labels), **nodes)
    one_sided = len(labels) == 2 and len(set(class_ids)) == 1
    if len(labels) == 2 and not one_sided and labels.dtype != TEXT:
        labels = np.arange(2)  # here ONNX Runtime answers with the position, not the label
    return Classifier(forest, tables.as_items(labels), one_sided, bool((weights < 0).any()))


@op("TreeEnsembleClassifier", domain=ML, axes=by_row, steps=True)
def tree_ensemble_classifier(
    ctx: Context,
    x: Array,
    classifier: Annotated[Classifier, from_attributes(_classifier)],
    *,
    post_transform: str = "NONE",
    base_values: Floats = (),
    base_values_as_tensor: np.ndarray | None = None,
) -> list[Array | None]:
    classifier = tables.on_device(classifier)
    scores, voted = evaluate(classifier.forest, x)
    base, classes = floats(base_values, base_values_as_tensor), scores.shape[1]
    if len(base) > max(classes, 2):
        raise InvalidModel(f"it has {len(base)} base values for {classes} classes")
    if classes == 2:
        index, scores = _binary(classifier, scores, voted, base, post_transform)
    else:
        scores += np.pad(base, (0, classes))[:classes]
        eligible = voted | (np.arange(classes) < len(base))
        index = jnp.where(eligible, scores, -np.inf).argmax(1)
        scores = transformed(scores, post_transform)
    return [predicted_labels(ctx, classifier.labels, index), scores.astype(ctx.settings.float_type)]


def _binary(
    classifier: Classifier, scores: Array, voted: Array, base: np.ndarray, post_transform: str
) -> tuple[Array, Array]:
    """Exporters give two classes one score or two, and ONNX Runtime tells them apart row by row."""
    is_probability = classifier.one_sided and not classifier.has_negative_weights
    has_second = voted[:, 1:]
    if len(base) == 2:
        margin = scores[:, :1] + base[1]
        scores = jnp.where(has_second, jnp.concatenate([-margin, margin], 1), scores + base)
        outputs = transformed(jnp.where(voted, scores, 0), post_transform)
    else:
        scores += np.pad(base, (0, 2 - len(base)))
        from_first = both_classes(scores[:, :1], post_transform, is_probability=is_probability)
        outputs = jnp.where(has_second, transformed(jnp.where(voted, scores, 0), post_transform), from_first)
    decisive = jnp.where(voted[:, 1], scores[:, 1], jnp.where(voted[:, 0], scores[:, 0], 0))
    return decisive > (0.5 if is_probability else 0), outputs
