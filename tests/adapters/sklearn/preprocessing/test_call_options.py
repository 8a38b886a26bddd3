"""Paired baselines, standard errors and offsets behind each kind of step."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, PowerTransformer, QuantileTransformer
from sklearn.svm import SVR

import unifiedig as uig
from tests.cases.raw_tables import assert_near, build_booster, make_numeric_houses
from tests.oracle import center_scores, compute_smooth_oracle

NUMERIC, PRICE = make_numeric_houses()
MODELS = {
    "projection before trees": make_pipeline(PCA(2), build_booster()),
    "projection before a link": make_pipeline(PCA(2), HistGradientBoostingRegressor(loss="poisson", max_iter=4)),
    "monotone before trees": make_pipeline(PowerTransformer(), build_booster()),
}
OPAQUE_MODELS = {
    "products before trees": make_pipeline(PolynomialFeatures(), build_booster()),
    "quantiles before a smooth model": make_pipeline(QuantileTransformer(n_quantiles=20), SVR()),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_pairs_and_standard_errors_follow_from_single_baselines(model):
    model.fit(NUMERIC, PRICE)
    X = NUMERIC[:3]
    background = NUMERIC[5:11]
    by_baseline = np.array([uig.Explainer(model, baseline)(X).values for baseline in background])

    paired = uig.Explainer(model, background.reshape(3, 2, -1), paired=True)(X)
    assert_allclose(paired.values, [by_baseline[2 * i : 2 * i + 2, i].mean(axis=0) for i in range(3)], atol=1e-7)

    sampled = uig.Explainer(model, background, standard_error=True)(X)
    assert_allclose(sampled.values, by_baseline.mean(axis=0), atol=1e-7)
    assert_allclose(sampled.standard_error, by_baseline.std(axis=0, ddof=1) / 6**0.5, atol=1e-7)


@pytest.mark.parametrize("model", OPAQUE_MODELS.values(), ids=OPAQUE_MODELS)
def test_opaque_steps_support_pairs_standard_errors_baseline_selection_and_pickling(model):
    model.fit(NUMERIC, PRICE)
    X = NUMERIC[:3]
    background = NUMERIC[5:11]
    by_baseline = np.array([uig.Explainer(model, baseline)(X).values for baseline in background])

    paired = uig.Explainer(model, background.reshape(3, 2, -1), paired=True)(X)
    assert_near(paired.values, np.array([by_baseline[2 * i : 2 * i + 2, i].mean(axis=0) for i in range(3)]), 0.01)

    sampled = pickle.loads(pickle.dumps(uig.Explainer(model, background, standard_error=True)))(X)
    assert_near(sampled.values, by_baseline.mean(axis=0), 0.01)
    assert_near(sampled.standard_error, by_baseline.std(axis=0, ddof=1) / 6**0.5, 0.01)
    assert sampled.integration_error.all()

    selecting_explainer = uig.Explainer(model, NUMERIC[5:35], n_baselines=10)
    assert_near(selecting_explainer(X).values, uig.Explainer(model, selecting_explainer.background)(X).values, 0.01)


def test_per_row_targets_behind_opaque_step():
    classes = np.arange(len(NUMERIC)) % 20
    opaque_step = FunctionTransformer(lambda x: np.tan(x / x.sum(axis=1, keepdims=True)))
    model = make_pipeline(opaque_step, LogisticRegression()).fit(NUMERIC, classes)
    targets = [7, 2, 7, 11]
    expected = compute_smooth_oracle(lambda x: center_scores(model.decision_function(x)), NUMERIC[:4], NUMERIC[5:8])
    assert_near(uig.Explainer(model, NUMERIC[5:8])(NUMERIC[:4], targets).values, expected[range(4), :, targets], 0.01)
