"""The completeness check's allowance for rounding error."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.svm import SVR

import unifiedig as uig
from unifiedig import extend

X = np.random.default_rng(0).normal(size=(200, 3))
SLOPES = np.array([1.0, -2.0, 0.5])
Y = X @ SLOPES


class LinearModel:
    """A linear model that computes in `dtype`. Its adapter multiplies the true slopes by `slope_factor`."""

    def __init__(self, intercept, dtype=np.float32, slope_factor=1.0):
        self.intercept, self.dtype, self.slope_factor = intercept, dtype, slope_factor

    def predict(self, rows):
        return (rows @ SLOPES + self.intercept).astype(self.dtype)


extend.register(
    LinearModel,
    lambda model: extend.Affine(
        model.slope_factor * SLOPES,
        model.intercept,
        predict=model.predict,
        n_features=3,
        float32=model.dtype == np.float32,
    ),
)


def test_translation_error_is_reported_despite_large_intercept():
    with pytest.warns(RuntimeWarning, match="completeness"):
        uig.Explainer(LinearModel(1e6, slope_factor=1.2), X[:20])(X[20:40])


@pytest.mark.parametrize(
    "model",
    [LinearModel(1e7), LinearModel(1e15, np.float64), LinearModel(1e10)],
    ids=["float32", "float64", "all lost"],
)
def test_large_rounding_warning_suggests_sufficient_tolerance(model):
    with pytest.warns(RuntimeWarning, match="own rounding is more than 1%") as caught:
        uig.Explainer(model, X[:20])(X)
    with pytest.raises(RuntimeError, match="own rounding"):
        uig.Explainer(model, X[:20], on_incomplete="raise")(X)

    atol = float(re.search(r"completeness_atol=(\S+)\.$", str(caught[0].message))[1])
    assert_allclose(uig.Explainer(model, X[:20], completeness_atol=atol)(X).values, (X - X[:20].mean(0)) * SLOPES)


def test_float64_or_centered_target_avoids_warning():
    with pytest.warns(RuntimeWarning, match="float64, or fit it on a centered target"):
        uig.Explainer(LinearModel(1e7), X[:20])(X)
    for corrected in (LinearModel(1e7, np.float64), LinearModel(0)):
        assert_allclose(uig.Explainer(corrected, X[:20])(X).values, (X - X[:20].mean(0)) * SLOPES)


@pytest.mark.filterwarnings("error")
@given(st.floats(0, 8), st.floats(0.9, 1.1), st.integers(0, 199))
def test_row_that_passes_is_within_a_hundredth_of_its_change(digits, slope_factor, row):
    model = LinearModel(10**digits, slope_factor=slope_factor)
    try:
        result = uig.Explainer(model, X[:20], on_incomplete="raise")(X[row])
    except RuntimeError:
        return
    baselines = model.predict(X[:20]).astype(float)
    change = abs(model.predict(X[row]) - baselines.mean()) + np.abs(baselines - baselines.mean()).mean()
    assert result.max_abs_completeness_error <= 0.01 * change


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "model",
    [Ridge(), SVR(), MLPRegressor(max_iter=20, random_state=0), GradientBoostingRegressor(n_estimators=5)],
    ids=lambda model: type(model).__name__,
)
def test_row_equal_to_baseline_does_not_warn(model, dtype):
    rows = X.astype(dtype)
    model.fit(rows, (Y + 100).astype(dtype))
    for baseline in range(5):
        assert_array_equal(uig.Explainer(model, rows[[baseline] * 3])(rows[:17]).values[baseline], 0)


def test_constant_model_does_not_warn():
    assert_array_equal(uig.Explainer(DummyRegressor().fit(X, Y + 0.1), X[:7])(X).values, 0)


def test_canceling_values_do_not_warn():
    baseline = np.array([0.1, 0.7, 0.3])
    row = baseline + np.array([2, 1, 0])
    assert_allclose(uig.Explainer(LinearModel(100), baseline)(row).values, [[2, -2, 0]])


@pytest.mark.parametrize(("height", "intercept"), [(1, 1e5), (1, 3e10), (1e-8, 0)])
def test_large_float64_outputs_do_not_warn(height, intercept):
    stamps = X * [3600, 1e-9, 1] + [1.7e9, 0, 0]
    model = LinearRegression().fit(X, Y)
    model.coef_ = height * SLOPES / [3600, 1e-9, 1]
    model.intercept_ = intercept - 1.7e9 * model.coef_[0]
    expected = height * (X - X[:20].mean(0)) * SLOPES
    assert_allclose(uig.Explainer(model, stamps[:20])(stamps).values, expected, atol=1e-8 * height)


def test_tolerance_below_the_rounding_is_met_by_loosening_it():
    with pytest.warns(RuntimeWarning, match="loosen completeness_atol or completeness_rtol"):
        uig.Explainer(LinearModel(100), X[:20], completeness_atol=0)(X)
    for loose in ({"completeness_atol": 1e-4}, {"completeness_atol": 0, "completeness_rtol": 1e-4}):
        assert uig.Explainer(LinearModel(100), X[:20], **loose)(X).max_abs_completeness_error < 1e-4
