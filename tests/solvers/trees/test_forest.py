import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.oracle import compute_step_oracle

CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
SEEDS = st.integers(0, 10**6)


def make_random_case(seed, n_rows=3, n_baselines=3):
    """Return a random forest, rows, baselines and weights. Three of the four columns are discrete, so ties are
    common.
    """
    rng = np.random.default_rng(seed)
    X = np.c_[rng.integers(0, rng.integers(2, 6), (150, 3)), rng.normal(size=150)]
    X[:, rng.integers(4)] *= rng.choice([1, 0.25, -3])
    model = RandomForestRegressor(3, max_depth=int(rng.integers(1, 9)), random_state=seed).fit(X, rng.normal(size=150))
    return model, X[:n_rows], X[-n_baselines:], rng.random(n_baselines)


@pytest.mark.parametrize(
    ("y", "expected"),
    [([0, 0, 0, 1], [0.5, 0.5]), ([0, 2, 1, 3], [1, 2]), ([0, 1, 1, 1], [0.5, 0.5]), ([0, 1, 2, 0], [0.5, -0.5])],
)
def test_tied_features_get_shapley_values(y, expected):
    for seed in range(4):
        tree = DecisionTreeRegressor(max_features=1, random_state=seed).fit(CORNERS, y)
        np.testing.assert_allclose(uig.Explainer(tree, 0)([1, 1]).values, [expected])


def test_conjunction_jump_is_attributed_to_later_crossing():
    tree = DecisionTreeRegressor().fit(CORNERS, [0, 0, 0, 1])
    np.testing.assert_array_equal(uig.Explainer(tree, 0)([[1, 0.9], [0.9, 1]]).values, [[0, 1], [1, 0]])


def test_declared_category_switches_at_the_midpoint():
    tree = DecisionTreeRegressor().fit(CORNERS, [0, 0, 0, 1])
    explainer = uig.Explainer(tree, 0, categorical_features=[0])
    np.testing.assert_array_equal(explainer([[9, 2], [9, 1], [9, 0.6]]).values, [[1, 0], [0.5, 0.5], [0, 1]])


@given(SEEDS)
def test_values_match_the_oracle(seed):
    model, X, background, weights = make_random_case(seed, 2, 2)
    values = uig.Explainer(model, background, baseline_weights=weights)(X).values
    np.testing.assert_allclose(values, compute_step_oracle(model.predict, X, background, weights), atol=1e-12)


@given(SEEDS, st.integers(1, 70), st.integers(1, 70))
def test_values_are_complete_and_linear_in_the_background(seed, n_rows, n_baselines):
    model, X, background, weights = make_random_case(seed, n_rows, n_baselines)
    result = uig.Explainer(model, background, baseline_weights=weights)(X)
    np.testing.assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(X), atol=1e-12)
    per_baseline = [uig.Explainer(model, baseline)(X).values for baseline in background]
    np.testing.assert_allclose(result.values, np.average(per_baseline, axis=0, weights=weights), atol=1e-12)


@given(SEEDS)
def test_reversing_a_path_negates_its_values(seed):
    model, (x, *_), (baseline, *_), _ = make_random_case(seed)
    np.testing.assert_allclose(
        uig.Explainer(model, x)(baseline).values, -uig.Explainer(model, baseline)(x).values, atol=1e-12
    )


@given(SEEDS)
def test_symmetry_and_null_player_axioms(seed):
    rng = np.random.default_rng(seed)
    targets = rng.normal(size=(4, 4, 3))
    grid = np.array(list(np.ndindex(4, 4, 3, 1)))
    tree = DecisionTreeRegressor(random_state=seed).fit(grid, (targets + targets.swapaxes(0, 1)).ravel())
    X, background = (rng.integers(0, 4, (8, 3))[:, [0, 0, 1, 2]] for _ in range(2))
    values = uig.Explainer(tree, background)(X).values
    np.testing.assert_allclose(values[:, 0], values[:, 1], atol=1e-12)
    assert not values[:, 3].any()


def test_rows_at_and_near_thresholds_match_predict():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1)).round(1)
    model = RandomForestRegressor(10, random_state=0).fit(X, rng.normal(size=300))
    thresholds = np.unique([t for tree in model for t in tree.tree_.threshold])
    float32_thresholds = thresholds.astype(np.float32)
    rows = np.concatenate([np.nextafter(c, c + side) for c in (thresholds, float32_thresholds) for side in (-1, 0, 1)])[
        :, None
    ]
    expected = model.predict(rows) - model.predict(rows[::37]).mean()
    np.testing.assert_allclose(uig.Explainer(model, rows[::37])(rows).values[:, 0], expected, atol=1e-12)


@pytest.mark.parametrize(("shift", "scale"), [(1.7e9, 2**14), (0, 2.0**-12)])
def test_values_are_invariant_to_feature_shift_and_scale(shift, scale):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 9, (200, 3)).astype(float), rng.normal(size=200)
    values = [
        uig.Explainer(GradientBoostingRegressor(n_estimators=9, random_state=0).fit(Z, y), Z[:20])(Z[20:40]).values
        for Z in (X, X * [scale, 1, 1] + [shift, 0, 0])
    ]
    np.testing.assert_allclose(*values, atol=1e-12)
