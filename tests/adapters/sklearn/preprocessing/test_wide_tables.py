"""Wide tables: no step uses memory quadratic in the number of columns."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.cluster import FeatureAgglomeration
from sklearn.compose import TransformedTargetRegressor
from sklearn.cross_decomposition import CCA, PLSSVD, PLSCanonical, PLSRegression
from sklearn.decomposition import FactorAnalysis, FastICA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.neighbors import NeighborhoodComponentsAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler

import unifiedig as uig
from tests.oracle import compute_smooth_oracle

COLUMN_COUNT = 3000
X = np.random.default_rng(0).lognormal(size=(12, COLUMN_COUNT))
Y = np.arange(12) % 3


def explain_within_memory_limit(model, table, **options):
    tracemalloc.start()
    try:
        values = uig.Explainer(model, table[:1], n_jobs=1, **options)(table[1:2]).values
        assert tracemalloc.get_traced_memory()[1] < 8 * COLUMN_COUNT**2 * 0.8
    finally:
        tracemalloc.stop()
    return values[0]


def compute_additive_values(model, table, columns):
    """Return the values of `columns` for a model that is a sum of terms in one column each."""
    start, end = np.asarray(table[:2])
    points = np.where(np.arange(COLUMN_COUNT) == np.r_[-1, columns][:, None], end, start)
    outputs = model.predict(pd.DataFrame(points, columns=table.columns) if hasattr(table, "columns") else points)
    return outputs[1:] - outputs[0]


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (FunctionTransformer(lambda x: x * x), {}),
        (FunctionTransformer(lambda x: x[:, ::2] + x[:, 1::2]), {}),
        (FunctionTransformer(lambda x: np.tan(x / 99)), {}),
        (PolynomialFeatures(1), {}),
        (FeatureAgglomeration(9), {}),
        (FactorAnalysis(2), {}),
        (LinearDiscriminantAnalysis(), {}),
    ],
    ids=lambda value: str(value)[:12],
)
def test_step_on_a_wide_table(step, options):
    model = make_pipeline(step, Ridge()).fit(X, Y)
    values = explain_within_memory_limit(model, X, **options)
    assert_allclose(values[::500], compute_additive_values(model, X, np.arange(0, COLUMN_COUNT, 500)), rtol=1e-4)


def test_loop_over_hundreds_of_columns():
    def take_logarithms(frame):
        frame = frame.copy()
        for name in frame.columns[:300]:
            frame[name] = np.log(frame[name])
        return frame

    frame = pd.DataFrame(X).add_prefix("c")
    model = make_pipeline(FunctionTransformer(take_logarithms), Ridge()).fit(frame, Y)
    values = uig.Explainer(model, frame[:1])(frame[1:2]).values[0]
    assert_allclose(values[[0, 299, 300]], compute_additive_values(model, frame, [0, 299, 300]))


def test_scaler_of_many_targets():
    model = TransformedTargetRegressor(Ridge(), transformer=StandardScaler()).fit(X[:, :2], X)
    expected = (X[1, :2] - X[0, :2]) * model.regressor_.coef_ * model.transformer_.scale_[:, None]
    assert_allclose(explain_within_memory_limit(model, X[:, :2]), expected.T)


NARROW = X.reshape(-1, 4)[:60]
TARGETS = np.c_[NARROW[:, 0] - NARROW[:, 1], NARROW[:, 2] * NARROW[:, 3]]


@pytest.mark.parametrize(
    ("step", "y"),
    [
        *((kind(2), TARGETS) for kind in (CCA, PLSCanonical, PLSRegression, PLSSVD, FactorAnalysis)),
        (PLSRegression(2, scale=False), TARGETS),
        *((FastICA(whiten=whiten, random_state=0), None) for whiten in (False, "arbitrary-variance")),
        *((LinearDiscriminantAnalysis(solver, n_components=1), np.arange(60) % 3) for solver in ("svd", "eigen")),
        (NeighborhoodComponentsAnalysis(2), np.arange(60) % 3),
        (FeatureAgglomeration(None, distance_threshold=25), None),
        (PolynomialFeatures((2, 3)), None),
        (PolynomialFeatures((0, 3), interaction_only=True, include_bias=False), None),
    ],
    ids=lambda value: str(value)[:30] if hasattr(value, "fit") else "",
)
def test_parsed_weights_match_the_transform(step, y):
    step.fit(NARROW, y)
    model = make_pipeline(step, Ridge().fit(step.transform(NARROW), TARGETS[:, 1]))
    expected = compute_smooth_oracle(model.predict, NARROW[:2], NARROW[2:4], panels=1)
    assert_allclose(uig.Explainer(model, NARROW[2:4])(NARROW[:2]).values, expected, atol=1e-6)
