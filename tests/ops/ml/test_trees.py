import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.ops.ml.nodes import TRANSFORMS, check_node, fewer_examples, labels, one_node
from tests.support import assert_close

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
seeds = st.integers(0, 2**16).map(np.random.default_rng)


def rows(rng, count=24, dtype=np.float32):
    """Few distinct values, so that many fall exactly on a threshold."""
    values = [-2, -1, 0, 1, 2] + ([np.nan, np.inf, 0.5] if np.dtype(dtype).kind == "f" else [])
    return rng.choice(values, (count, 3)).astype(dtype)


def forest(rng, prefix, targets, *, trees=3, depth=3, low=-1.0):
    """Attributes of random trees; `targets()` gives what one leaf votes for."""
    nodes, votes = [], []

    def grow(tree, node, level, ids):
        if level == depth or (level and rng.random() < 0.3):
            nodes.append((tree, node, 0, "LEAF", 0.0, 0, 0, 0))
            votes.extend((tree, node, int(target), rng.uniform(low, 1) / trees) for target in targets())
            return
        test = int(rng.integers(3)), str(rng.choice(MODES)), float(rng.integers(-1, 2))
        children = next(ids), next(ids)
        nodes.append((tree, node, *test, *children, int(rng.integers(2))))
        for child in children:
            grow(tree, child, level + 1, ids)

    for tree in range(trees):
        grow(tree, 0, 0, itertools.count(1))
    fields = ["treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{field}" for field in (*fields, "missing_value_tracks_true")]
    names += [f"{prefix}_{field}" for field in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))


def some_of(rng, count):
    return lambda: rng.permutation(count)[: rng.integers(1, count + 1)]


@fewer_examples
@given(
    seeds,
    st.integers(1, 3),
    st.sampled_from(["SUM", "AVERAGE", "MIN", "MAX"]),
    st.sampled_from(TRANSFORMS),
    st.booleans(),
)
def test_regressor(rng, targets, aggregate, transform, has_base):
    check_node(
        "TreeEnsembleRegressor",
        rows(rng),
        n_targets=targets,
        aggregate_function=aggregate,
        post_transform=transform,
        base_values=rng.normal(size=targets).tolist() if has_base else None,
        **forest(rng, "target", some_of(rng, targets)),
    )


@fewer_examples
@given(seeds, st.sampled_from(TRANSFORMS), st.booleans(), st.booleans())
def test_classifier_of_many_classes(rng, transform, has_base, text):
    check_node(
        "TreeEnsembleClassifier",
        rows(rng),
        2,
        post_transform=transform,
        base_values=rng.normal(size=4).tolist() if has_base else None,
        **labels(4, text, "classlabels_int64s"),
        **forest(rng, "class", lambda: [rng.integers(4)]),
    )


@pytest.mark.parametrize(
    ("voted", "bases", "low", "transform"),
    [
        ([0], 0, 0.0, "NONE"),
        ([0], 1, -1.0, "LOGISTIC"),
        ([0], 1, 0.0, "LOGISTIC"),
        ([0], 2, -1.0, "NONE"),
        ([1], 1, 0.0, "SOFTMAX"),
        ([0, 1], 0, -1.0, "NONE"),
        ([0, 1], 2, -1.0, "LOGISTIC"),
    ],
    ids=str,
)
def test_binary_classifier_in_every_convention(voted, bases, low, transform):
    rng = np.random.default_rng(bases)
    check_node(
        "TreeEnsembleClassifier",
        rows(rng),
        2,
        post_transform=transform,
        base_values=[0.1, -0.2][:bases] or None,
        classlabels_int64s=[7, 4],
        **forest(rng, "class", lambda: voted, low=low),
    )


def test_probit():
    rng = np.random.default_rng(0)
    trees = forest(rng, "target", lambda: [0], low=0.0, trees=1)
    check_node("TreeEnsembleRegressor", rows(rng), n_targets=1, post_transform="PROBIT", **trees)


@pytest.mark.parametrize("aggregate", ["SUM", "MIN"])
@pytest.mark.parametrize("voted", [[0, 1], [1]])
def test_forests_in_which_every_leaf_votes_for_the_same_targets(aggregate, voted):
    rng = np.random.default_rng(0)
    trees = forest(rng, "target", lambda: voted)
    check_node("TreeEnsembleRegressor", rows(rng), n_targets=2, aggregate_function=aggregate, **trees)


def test_tied_votes_fall_as_in_onnx_runtime():
    rng = np.random.default_rng(0)
    trees = forest(rng, "class", lambda: [0], trees=60, depth=1)
    trees["class_weights"] = [side / 60 for _ in range(60) for side in rng.permutation(2)]
    check_node("TreeEnsembleClassifier", rows(rng, 300), 2, classlabels_int64s=[0, 1], **trees)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_other_input_types(dtype):
    rng = np.random.default_rng(1)
    trees = forest(rng, "class", some_of(rng, 3))
    check_node("TreeEnsembleClassifier", rows(rng, dtype=dtype), 2, classlabels_int64s=[1, 2, 2**40], **trees)


def test_double_thresholds_keep_their_bits():
    trees = forest(np.random.default_rng(0), "target", lambda: [0], trees=1, depth=1)
    trees |= {"nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"], "nodes_values": None}
    x = np.array([[1.0] * 3, [1 + 2e-12] * 3])
    thresholds = np.array([1 + 1e-12, 0, 0])
    y = check_node("TreeEnsembleRegressor", x, n_targets=1, nodes_values_as_tensor=thresholds, **trees)(x)
    assert y[0] != y[1]


@pytest.mark.parametrize("count", [0, 3000])
def test_batches_of_no_rows_and_of_several_blocks(count):
    rng = np.random.default_rng(2)
    trees = forest(rng, "target", lambda: [0, 1], trees=100, depth=2)
    check_node("TreeEnsembleRegressor", rows(rng, count), n_targets=2, **trees)


def regressor(trees=3, **changes):
    rng = np.random.default_rng(3)
    x, attributes = rows(rng), forest(rng, "target", lambda: [0], trees=trees)
    attributes |= {name: change(attributes[name]) for name, change in changes.items()}
    return onnx2jax.compile(one_node("TreeEnsembleRegressor", {"x": x}, n_targets=1, **attributes)), x


def test_the_program_does_not_grow_with_the_trees():
    programs = [jax.make_jaxpr(model)(x) for model, x in (regressor(3), regressor(200))]
    assert len({str(program).count("\n") // 20 for program in programs}) == 1
    assert not regressor()[0].params


def test_trees_run_under_transformations():
    model, x = regressor()
    assert_close(jax.jit(jax.vmap(model))(x[:, None])[:, 0], model(x))
    assert not jax.grad(lambda x: model(x).sum())(x).any()
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    assert_close(jax.export.export(jax.jit(model))(spec).call(x), model(x))


def test_text_labels_can_be_left_out_to_trace_the_scores():
    rng = np.random.default_rng(4)
    x, trees = rows(rng), forest(rng, "class", some_of(rng, 3))
    proto = one_node("TreeEnsembleClassifier", {"x": x}, 2, **labels(3, text=True), **trees)
    with pytest.raises(onnx2jax.NotStatic, match="outputs="):
        jax.jit(onnx2jax.compile(proto))(x)
    assert_close(jax.jit(onnx2jax.compile(proto, outputs="y1"))(x), onnx2jax.compile(proto)(x)[1])


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"nodes_truenodeids": lambda ids: [0] * len(ids)}, "cycle"),
        ({"nodes_truenodeids": lambda ids: [99, *ids[1:]]}, "no node 99"),
        ({"nodes_values": lambda values: values[1:]}, "one length"),
        ({"nodes_featureids": lambda ids: [5, *ids[1:]]}, "6 features"),
        ({"target_ids": lambda ids: [1, *ids[1:]]}, "outside"),
        ({"nodes_modes": lambda modes: ["BRANCH", *modes[1:]]}, "nodes_modes"),
    ],
)
def test_broken_trees_are_refused(changes, says):
    with pytest.raises(onnx2jax.Error, match=says):
        model, x = regressor(**changes)
        model(x)


@fewer_examples
@given(seeds, st.integers(1, 2), st.integers(0, 3), st.integers(0, 3))
def test_tree_ensemble_with_sets(rng, targets, aggregate, transform):
    """Two trees, each a root over two branches over four leaves."""
    modes = rng.choice([0, 1, 2, 3, 4, 5, 6, 6, 6], 6).astype(np.uint8)
    sets = [[*rng.permutation(5)[: rng.integers(1, 5)] - 2, np.nan] for mode in modes if mode == 6]
    check_node(
        "TreeEnsemble",
        np.floor(rows(rng)),  # ONNX Runtime counts 0.5 as a member of some sets that hold 0
        version=5,
        n_targets=targets,
        aggregate_function=aggregate,
        post_transform=transform,
        tree_roots=[0, 3],
        nodes_modes=modes,
        nodes_featureids=rng.integers(3, size=6).tolist(),
        nodes_splits=rng.integers(-1, 2, 6).astype(np.float32),
        nodes_missing_value_tracks_true=rng.integers(2, size=6).tolist(),
        nodes_truenodeids=[1, 0, 2, 4, 4, 6],
        nodes_falsenodeids=[2, 1, 3, 5, 5, 7],
        nodes_trueleafs=[0, 1, 1] * 2,
        nodes_falseleafs=[0, 1, 1] * 2,
        membership_values=np.concatenate(sets).astype(np.float32) if sets else None,
        leaf_targetids=rng.integers(targets, size=8).tolist(),
        leaf_weights=rng.normal(size=8).astype(np.float32),
    )
