"""Decision trees as flat tables, walked for all rows and trees at once."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.core import Array, flow
from onnx2jax.core.values import is_symbolic
from onnx2jax.errors import InvalidInput, InvalidModel
from onnx2jax.ops.ml import tables
from onnx2jax.ops.ml.tables import as_rows

# Whether a branch is true for a feature below its threshold, at it, above it, and NaN.
# In the order of their codes in TreeEnsemble.
MODES = {
    "BRANCH_LEQ": (1, 1, 0, 0),
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0),
    "BRANCH_EQ": (0, 1, 0, 0),
    "BRANCH_NEQ": (1, 0, 1, 1),
}
BELOW, AT, ABOVE, MISSING = range(4)

_MASK_BITS = 63
_VOTES_AT_ONCE = 2**18  # rows go through in blocks, so that memory does not grow with batch x trees


@dataclass(frozen=True)
class Nodes:
    """`children[node, outcome]` is the next node, whatever the mode. A leaf is its own child."""

    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray


@tables.table
class Forest:
    """A leaf adds `weights[leaves[node]]` to `targets[leaves[node]]`; `target_count` marks a gap."""

    roots: Array
    features: Array
    thresholds: Array
    children: Array
    leaves: Array
    targets: Array
    weights: Array
    depth: int = tables.fixed()
    feature_count: int = tables.fixed()
    target_count: int = tables.fixed()
    always_votes: bool = tables.fixed()
    """Every target gets a vote, whatever the row."""


def children_by_outcome(
    modes: np.ndarray,
    thresholds: np.ndarray,
    missing_is_true: np.ndarray,
    true: np.ndarray,
    false: np.ndarray,
) -> np.ndarray:
    """`modes` are positions in `MODES`."""
    holds = np.array(list(MODES.values()), bool)[modes]
    holds = np.where(np.isnan(thresholds)[:, None], holds[:, [MISSING]], holds)
    holds[:, MISSING] |= missing_is_true
    return np.where(holds, true[:, None], false[:, None])


def plant(
    nodes: Nodes, roots: np.ndarray, votes: tuple[np.ndarray, np.ndarray, np.ndarray], target_count: int
) -> Forest:
    """`votes` has the node, the target and the weight of each."""
    voters, targets, weights = votes
    if target_count < 1 or not np.all((targets >= 0) & (targets < target_count)):
        raise InvalidModel(f"a leaf votes for a target or class outside the {target_count} that it declares")
    if not np.all((nodes.features >= 0) & (nodes.features < 2**31)):
        raise InvalidModel("a feature index is out of range")
    order = np.argsort(voters, kind="stable")
    voting, first, row = np.unique(voters[order], return_index=True, return_inverse=True)
    slot = np.arange(len(order)) - first[row]
    shape = (len(voting) + 1, slot.max(initial=0) + 1)  # the last row is for leaves with no vote
    target_table, weight_table = np.full(shape, target_count, np.int32), np.zeros(shape, weights.dtype)
    target_table[row, slot], weight_table[row, slot] = targets[order], weights[order]
    leaves = np.full(len(nodes.features), len(voting), np.int32)
    leaves[voting] = np.arange(len(voting))
    levels = _levels(nodes.children, roots)
    return Forest(
        roots.astype(np.int32),
        nodes.features.astype(np.int32),
        nodes.thresholds,
        nodes.children.astype(np.int32),
        leaves,
        target_table,
        weight_table,
        len(levels) - 1,
        int(nodes.features.max(initial=0)) + 1,
        target_count,
        _always_votes(nodes.children, levels, voters, targets, target_count),
    )


def _levels(children: np.ndarray, roots: np.ndarray) -> list[np.ndarray]:
    """The nodes at each depth."""
    levels = [roots]
    for _ in range(len(children) + 1):
        below = children[levels[-1]]
        level = np.unique(below[(below != levels[-1][:, None]).any(1)])
        if not level.size:
            return levels
        levels.append(level)
    raise InvalidModel("a tree has a cycle")


def _always_votes(
    children: np.ndarray, levels: list[np.ndarray], voters: np.ndarray, targets: np.ndarray, target_count: int
) -> bool:
    if target_count > _MASK_BITS:
        return False
    sure = np.zeros(len(children), np.int64)  # a bit for each target that all leaves below a node vote for
    np.bitwise_or.at(sure, voters, 1 << targets.astype(np.int64))
    for level in reversed(levels):
        sure[level] = np.bitwise_and.reduce(sure[children[level]], 1)
    return bool(np.bitwise_or.reduce(sure[levels[0]]) == 2**target_count - 1)


@partial(jax.jit, static_argnames="combine")
def evaluate(forest: Forest, x: Array, combine: str = "add") -> tuple[Array, Array]:
    """Each row's score for each target, and whether any leaf voted for it. Without a vote it is 0."""
    x = jax.lax.stop_gradient(as_rows(x))
    if x.shape[1] < forest.feature_count:
        raise InvalidInput(f"the trees read {forest.feature_count} features, but the input has {x.shape[1]}")
    x = x.astype(jnp.result_type(x, forest.thresholds))
    block = max(_VOTES_AT_ONCE // max(forest.roots.size * forest.weights.shape[1], 1), 1)
    one_row = partial(_evaluate_row, forest, combine)
    if is_symbolic(x.shape[0]) or x.shape[0] <= block:
        return jax.vmap(one_row)(x)
    return jax.lax.map(one_row, x, batch_size=block)


def _evaluate_row(forest: Forest, combine: str, row: Array) -> tuple[Array, Array]:
    def descend(_: Array, nodes: Array) -> Array:
        value, threshold = _at(row, _at(forest.features, nodes)), _at(forest.thresholds, nodes)
        outcome = (value >= threshold).astype(np.int32) + (value > threshold)
        return _at(forest.children.ravel(), 4 * nodes + jnp.where(jnp.isnan(value), MISSING, outcome))

    leaves = _at(forest.leaves, flow.fori_loop(0, forest.depth, descend, forest.roots))
    targets, weights = _at(forest.targets, leaves), _at(forest.weights, leaves)
    weights = weights.astype(jnp.result_type(weights, row, np.float32))
    start = jnp.full(forest.target_count, {"add": 0, "min": np.inf, "max": -np.inf}[combine], weights.dtype)
    # On the CPU a scatter adds tree by tree, as ONNX Runtime does, so that tied votes fall the same way.
    scores = getattr(start.at[targets], combine)(weights, mode="drop")
    if forest.always_votes:
        return scores, jnp.ones(forest.target_count, bool)
    voted = jnp.zeros(forest.target_count, bool).at[targets].set(True, mode="drop")
    return (scores if combine == "add" else jnp.where(voted, scores, 0)), voted


def _at(table: Array, index: Array) -> Array:
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
