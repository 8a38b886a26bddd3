"""pandas objects passed beside X are matched by label."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression

import unifiedig as uig

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(30, 2)), columns=["a", "b"], index=RNG.permutation(30) + 100)
Y = 2 * X.a - X.b + RNG.normal(size=30)
CLASSES = pd.Series(RNG.integers(3, size=30), X.index)
ROWS = X[:6]
REGRESSOR = LinearRegression().fit(X, Y)


def compute_totals(explanation):
    return explanation.base_values + explanation.values.sum(axis=1)


def test_y_is_matched_by_label():
    explainer = uig.LossExplainer(REGRESSOR, X)
    expected = (REGRESSOR.predict(ROWS) - Y[:6]) ** 2
    assert_allclose(compute_totals(explainer(ROWS, Y.sort_index())), expected)
    assert_allclose(compute_totals(explainer(ROWS.iloc[2], Y)), expected.iloc[2])
    with pytest.raises(ValueError, match=r"y is missing the index labels.*pass an array"):
        explainer(ROWS, Y[:6].reset_index(drop=True))


def test_one_row_takes_the_same_row_of_a_frame_of_targets():
    targets = pd.DataFrame({"p": Y, "q": -Y + X.a})
    model = LinearRegression().fit(X, targets)
    result = uig.LossExplainer(model, X)(X.iloc[3], targets.iloc[3])
    assert_allclose(compute_totals(result), ((model.predict(X) - targets) ** 2).iloc[3].sum())


def test_target_and_versus_are_matched_by_label():
    model = LogisticRegression().fit(X, CLASSES)
    others = (CLASSES + 1) % 3
    result = uig.Explainer(model, X)(ROWS, target=CLASSES.sort_index(), versus=others[::-1])
    slopes = model.coef_[CLASSES[:6]] - model.coef_[others[:6]]
    assert_allclose(result.values, (ROWS - X.mean()) * slopes)


def test_offset_is_matched_by_label():
    results = sm.Poisson(CLASSES, X).fit(disp=0)
    result = uig.Explainer(results, X)(ROWS, offset=Y.sort_index())
    assert_allclose(compute_totals(result), results.predict(ROWS, offset=Y[:6]))


def test_baseline_weights_are_matched_by_label():
    weights = Y.abs()
    result = uig.Explainer(REGRESSOR, X, baseline_weights=weights.sort_index())(ROWS)
    assert_allclose(result.values, (ROWS - np.average(X, axis=0, weights=weights)) * REGRESSOR.coef_)
