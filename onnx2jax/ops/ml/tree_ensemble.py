"""TreeEnsemble, which lists its branches and its leaves apart."""

from typing import Annotated

import numpy as np

from onnx2jax.core import ML, Array, op
from onnx2jax.core.labels import by_row
from onnx2jax.errors import InvalidModel
from onnx2jax.ops.ml.forest import AT, BELOW, MISSING, MODES, Forest, Nodes, children_by_outcome, plant
from onnx2jax.ops.ml.scores import TRANSFORMS, transformed
from onnx2jax.ops.ml.tables import Ints, choice, from_attributes, require_same_length
from onnx2jax.ops.ml.trees import AGGREGATES, aggregated

_EQUAL, _MEMBER = list(MODES).index("BRANCH_EQ"), len(MODES)


def _forest(
    *,
    tree_roots: Ints,
    nodes_featureids: Ints,
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: np.ndarray,
    n_targets: int,
    nodes_missing_value_tracks_true: Ints = (),
    membership_values: np.ndarray | None = None,
    nodes_hitrates: np.ndarray | None = None,  # a hint for speed
) -> Forest:
    modes, splits, weights = nodes_modes.ravel(), nodes_splits.ravel(), leaf_weights.ravel()
    missing = np.array(nodes_missing_value_tracks_true or np.zeros(len(modes))) == 1
    require_same_length(
        nodes_featureids=nodes_featureids,
        nodes_modes=modes,
        nodes_splits=splits,
        nodes_truenodeids=nodes_truenodeids,
        nodes_trueleafs=nodes_trueleafs,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_falseleafs=nodes_falseleafs,
        nodes_missing_value_tracks_true=missing,
    )
    require_same_length(leaf_targetids=leaf_targetids, leaf_weights=weights)
    if not np.all((modes >= 0) & (modes <= _MEMBER)):
        raise InvalidModel(f"nodes_modes must lie between 0 and {_MEMBER}")

    def positions(ids: Ints, leaf_flags: Ints) -> np.ndarray:
        index, is_leaf = np.array(ids, np.int64), np.array(leaf_flags, bool)
        if not np.all((index >= 0) & (index < np.where(is_leaf, len(weights), len(modes)))):
            raise InvalidModel("a branch or root names a node or leaf that does not exist")
        return index + is_leaf * len(modes)

    true = positions(nodes_truenodeids, nodes_trueleafs)
    false = positions(nodes_falsenodeids, nodes_falseleafs)
    is_set = modes == _MEMBER
    splits = np.where(is_set, 0, splits)
    branches = children_by_outcome(np.where(is_set, _EQUAL, modes), splits, missing, true, false)
    leaves = len(modes) + np.arange(len(weights))
    nodes = Nodes(
        np.pad(nodes_featureids, (0, len(leaves))),
        np.pad(splits, (0, len(leaves))),
        np.concatenate([branches, np.repeat(leaves[:, None], 4, 1)]),
    )
    if is_set.any():
        nodes = _with_searches(nodes, np.flatnonzero(is_set), membership_values)
    roots = positions(tree_roots, [0] * len(tree_roots))
    return plant(nodes, roots, (leaves, np.array(leaf_targetids, np.int64), weights), n_targets)


def _with_searches(nodes: Nodes, tests: np.ndarray, membership_values: np.ndarray | None) -> Nodes:
    """Turns each test for membership of a set into a binary search of it."""
    values = np.zeros(0) if membership_values is None else membership_values.ravel()
    sets = [np.unique(part[~np.isnan(part)]) for part in np.split(values, np.flatnonzero(np.isnan(values)))]
    if len(sets) < len(tests):
        raise InvalidModel(f"membership_values has too few sets for its {len(tests)} nodes that test one")
    features, thresholds, children = nodes.features.tolist(), list(nodes.thresholds), nodes.children.tolist()

    def search(test: int, members: np.ndarray) -> int:
        outcomes, middle = nodes.children[test], len(members) // 2
        if not len(members):
            return outcomes[BELOW]
        below, above = search(test, members[:middle]), search(test, members[middle + 1 :])
        features.append(features[test])
        thresholds.append(members[middle])
        children.append([below, outcomes[AT], above, outcomes[MISSING]])
        return len(children) - 1

    for test, members in zip(tests, sets, strict=False):
        children[test][:MISSING] = [search(test, members)] * MISSING
    return Nodes(np.array(features), np.array(thresholds, nodes.thresholds.dtype), np.array(children))


@op("TreeEnsemble", domain=ML, since=5, axes=by_row, steps=True)
def tree_ensemble(
    x: Array,
    forest: Annotated[Forest, from_attributes(_forest)],
    *,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Array:
    aggregate = choice("aggregate_function", aggregate_function, dict(enumerate(AGGREGATES)))
    transform = choice("post_transform", post_transform, dict(enumerate(TRANSFORMS)))
    return transformed(aggregated(forest, x, aggregate), transform).astype(x.dtype)
