"""Vectorized links, and calls that need several passes, a larger jump buffer or a deep stack."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax, softmax
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.oracle import compute_step_oracle
from unifiedig._ir.functions.elementwise import SIGMOID, Elementwise
from unifiedig._ir.functions.probability import LogSoftmax, Softmax
from unifiedig._solvers.trees.linked.vectorized_links import vectorize_link


@given(st.integers(1, 20), st.integers(1, 11), st.sampled_from([1e-6, 1, 30, 1e4]))
def test_vectorized_links_match_scipy(row_count, column_count, magnitude):
    x = np.random.default_rng(row_count).normal(size=(row_count, column_count)) * magnitude
    original_x = x.copy()
    assert_allclose(vectorize_link(Elementwise(SIGMOID, column_count))(x), expit(x), rtol=1e-12, atol=1e-300)
    assert_allclose(vectorize_link(Softmax(column_count))(x), softmax(x, axis=1), rtol=1e-12, atol=1e-300)
    assert_allclose(vectorize_link(LogSoftmax(column_count))(x), log_softmax(x, axis=1), rtol=1e-12, atol=1e-15)
    assert (x == original_x).all()


@pytest.mark.parametrize("scale", ["auto", "probability"])
def test_values_are_independent_of_batch_size(scale):
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(4, size=(400, 3)), rng.normal(size=(400, 2))]
    model = GradientBoostingClassifier(n_estimators=15, max_depth=5, random_state=0).fit(X, rng.integers(3, size=400))
    explainer = uig.Explainer(model, X[:61], baseline_weights=rng.random(61), output_scale=scale)
    per_row = [explainer(row).values[0] for row in X[100:190]]
    assert_allclose(explainer(X[100:190]).values, per_row, atol=1e-12)


def test_jump_buffer_grows_after_call_without_jumps():
    X = np.random.default_rng(0).normal(size=(500, 3))
    model = GradientBoostingClassifier(n_estimators=60, random_state=0).fit(X, X.prod(axis=1) > 0)
    options = {"output_scale": "probability", "n_jobs": 1}
    explainer = uig.Explainer(model, X[:1], **options)
    assert not explainer(X[:1]).values.any()
    assert_allclose(explainer(3 * X).values, uig.Explainer(model, X[:1], **options)(3 * X).values, atol=1e-12)


def test_deep_tree_matches_oracle():
    X = np.arange(300.0)[:, None] // [1, 7]
    tree = DecisionTreeRegressor(random_state=0).fit(X, X[:, 0] % 2 + X[:, 0] / 1e5)
    assert tree.get_depth() > 200
    rows = X[[5, 290]] + [0.25, 0]
    background = X[[0, 151]]
    assert_allclose(
        uig.Explainer(tree, background)(rows).values, compute_step_oracle(tree.predict, rows, background), atol=1e-12
    )
