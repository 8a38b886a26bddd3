"""The dense kernel and the pattern kernel, on random forests that reach all of their cases."""

from dataclasses import replace

import numpy as np
import pytest
import shap
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestRegressor

import unifiedig as uig
from tests.oracle import compute_step_oracle
from unifiedig._ir import Paths
from unifiedig._solvers.trees import layout
from unifiedig._solvers.trees.dense.attribution import attribute_groups
from unifiedig._solvers.trees.dense.packed_time import FEATURE_BIT_COUNT
from unifiedig._solvers.trees.dense.patterns import attribute_patterns, can_merge_patterns
from unifiedig._solvers.trees.forest import join_trees

SEEDS = st.integers(0, 10**6)
VALUE_COUNT = 4


def make_forest(rng, column_count, tree_count, split_count, *, is_chain=False, leaf_output_count=1):
    """Return random trees over small integers, with a categorical first column. Each adds to one of two outputs."""
    node_count = 2 * split_count + 1
    left = np.full((tree_count, node_count), -1)
    for children in left:
        leaves = [0]
        for child in range(1, node_count, 2):
            children[leaves.pop(-1 - rng.integers(min(2, len(leaves)) if is_chain else len(leaves)))] = child
            leaves += [child, child + 1]
    left = left.ravel()
    column = rng.integers(column_count, size=len(left))
    threshold = rng.integers(2 * VALUE_COUNT - 2, size=len(left)) / 2
    categorical_splits = np.flatnonzero((left >= 0) & (column == 0))
    return join_trees(
        [node_count] * tree_count,
        left,
        left + 1,
        n_inputs=column_count,
        bias=np.zeros(leaf_output_count + 1),
        output=rng.integers(2, size=tree_count),
        column=column,
        effective_threshold=threshold,
        threshold=threshold,
        missing_left=rng.random(len(left)) < 0.5,
        value=rng.normal(size=(len(left), leaf_output_count)),
        categories={node: np.flatnonzero(rng.random(VALUE_COUNT) < 0.5) for node in categorical_splits},
    )


def make_paths(rng, column_count, row_count, baseline_count):
    points = rng.integers(VALUE_COUNT, size=(row_count + baseline_count, column_count)).astype(float)
    points[:, -1] += rng.random(len(points))
    points[rng.random(points.shape) < 0.1] = np.nan
    return Paths(points[:row_count], points[row_count:], rng.random(baseline_count), np.arange(row_count))


def attribute_densely(forest, paths):
    return attribute_groups(forest._packed, forest._tree_groups, paths, forest.n_outputs)


def assert_kernels_agree(forest, paths):
    expected = layout.attribute_forest(forest._packed, paths, forest.n_outputs)
    assert_allclose(attribute_densely(forest, paths), expected, atol=1e-11)


@given(SEEDS, st.sampled_from([(1, 2), (2, 1)]))
def test_values_match_the_oracle_from_either_fixed_endpoint(seed, shape):
    rng = np.random.default_rng(seed)
    forest = make_forest(rng, 4, 3, 8)
    paths = make_paths(rng, 4, *shape)
    expected = compute_step_oracle(forest, paths.rows, paths.baselines, paths.weights, categorical=[0])
    actual = attribute_densely(forest.group_columns(np.arange(4), np.arange(4) == 0), paths) / paths.weights.sum()
    assert_allclose(actual.swapaxes(1, 2), expected, atol=1e-12)


@given(SEEDS, st.integers(1, 70), st.integers(1, 70), st.integers(1, 3), st.booleans())
def test_values_match_the_traversal_kernel(seed, row_count, baseline_count, leaf_output_count, per_path):
    rng = np.random.default_rng(seed)
    forest = make_forest(rng, 6, 9, rng.integers(1, 80), leaf_output_count=leaf_output_count)
    assert_kernels_agree(forest, replace(make_paths(rng, 6, row_count, baseline_count), per_path=per_path))


@pytest.mark.parametrize("shape", [(300, 8), (8, 300)])
@pytest.mark.parametrize("is_instantaneous", [False, True])
def test_features_without_a_bit_are_found_from_the_ancestors(shape, is_instantaneous):
    rng = np.random.default_rng(0)
    forest = make_forest(rng, 20, 30, 40, is_chain=True)
    assert forest._tree_groups[0].splits["position"].max() > FEATURE_BIT_COUNT + 3
    assert_kernels_agree(forest, replace(make_paths(rng, 20, *shape), is_instantaneous=is_instantaneous))


def test_group_with_too_many_accumulators_is_divided():
    rng = np.random.default_rng(0)
    forest = make_forest(rng, 3000, 400, 10)
    assert len(forest._tree_groups) > 1
    assert_kernels_agree(forest, make_paths(rng, 3000, 5, 3))


def test_columns_of_one_feature_are_one_player():
    rng = np.random.default_rng(0)
    source = np.array([0, 1, 1, 1, 2, 3])
    forest = make_forest(rng, 6, 10, 20).group_columns(source, source < 3)
    paths = replace(make_paths(rng, 6, 40, 5), source=source, n_features=4)
    expected = layout.attribute_forest(forest._packed, paths, forest.n_outputs)
    assert_allclose(paths.sum_by_source(attribute_densely(forest, paths)), paths.sum_by_source(expected), atol=1e-12)


def test_clustered_endpoints_keep_their_rows_and_weights(monkeypatch):
    monkeypatch.setattr("unifiedig._solvers.trees.dense.attribution._MIN_CLUSTERED_VISITS", 0)
    rng = np.random.default_rng(0)
    forest = make_forest(rng, 14, 9, 20)
    for shape in (1, 100), (100, 1), (77, 41):
        assert_kernels_agree(forest, make_paths(rng, 14, *shape))


def test_kernel_is_chosen_for_small_trees_only():
    X = np.random.default_rng(0).normal(size=(2000, 4))
    y = X.prod(axis=1)
    models = LGBMRegressor(n_estimators=10, verbose=-1), RandomForestRegressor(1, random_state=0)
    forests = [uig.Explainer(model.fit(X, y), X[:1])._binding.bound_model.function for model in models]
    assert [forest.uses_dense_kernel for forest in forests] == [True, False]


@given(SEEDS, st.integers(1, 70), st.integers(1, 70), st.integers(1, 3))
def test_merged_patterns_match_the_traversal_kernel(seed, row_count, baseline_count, leaf_output_count):
    rng = np.random.default_rng(seed)
    forest = make_forest(rng, 12, 5, rng.integers(1, 80), is_chain=seed % 2, leaf_output_count=leaf_output_count)
    forest = forest.group_columns(np.arange(12), np.ones(12, bool))
    paths = make_paths(rng, 12, row_count, baseline_count)
    actual = attribute_patterns(forest._packed, forest._tree_groups, paths, forest.n_outputs)
    assert_allclose(actual, layout.attribute_forest(forest._packed, paths, forest.n_outputs), atol=1e-11)


def test_merged_patterns_match_interventional_tree_shap():
    X = np.random.default_rng(0).normal(size=(500, 5))
    model = LGBMRegressor(n_estimators=10, verbose=-1).fit(X, X.prod(axis=1))
    expected = shap.TreeExplainer(model, X[:100]).shap_values(X[100:200])
    assert_allclose(uig.Explainer(model, X[:100], categorical_features="all")(X[100:200]).values, expected, atol=1e-6)


def test_patterns_are_not_merged_where_a_binary_column_is_interpolated():
    X = np.random.default_rng(0).integers(2, size=(200, 4)).astype(float)
    model = RandomForestRegressor(3, random_state=0).fit(X, X.prod(axis=1))
    forest = uig.Explainer(model, X[:1])._binding.bound_model.function
    paths = Paths(X, X, np.ones(200), np.arange(200), rows_binary=X >= 0, baselines_binary=X >= 0)
    assert forest.uses_pattern_kernel
    assert can_merge_patterns(forest._packed, paths)

    rows = np.r_[[[1, 1, 1, 0.6]], X]
    expected = compute_step_oracle(model.predict, rows[:1], X[:2], binary_features=range(4))
    values = uig.Explainer(model, np.tile(X[:2], (50, 1)))(rows).values
    assert_allclose(values[:1], expected, atol=1e-12)
