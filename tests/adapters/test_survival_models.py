"""Survival models are explained on what their `predict` returns."""

import numpy as np
import pytest
import xgboost
from catboost import CatBoostRegressor
from numpy.testing import assert_allclose
from sksurv.ensemble import ComponentwiseGradientBoostingSurvivalAnalysis
from sksurv.linear_model import CoxnetSurvivalAnalysis, IPCRidge
from sksurv.svm import FastSurvivalSVM
from sksurv.util import Surv

import unifiedig as uig
from tests.oracle import compute_relative_error, compute_smooth_oracle, compute_step_oracle

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 3))
OUTCOME = Surv.from_arrays(np.arange(80) % 4 > 0, RNG.exponential(np.exp(X @ [0.8, -0.5, 0.2])))
ROWS = X[3:6]
BACKGROUND = X[:3]
MODELS = [
    CoxnetSurvivalAnalysis(),
    IPCRidge(),
    FastSurvivalSVM(random_state=0),
    ComponentwiseGradientBoostingSurvivalAnalysis(n_estimators=20),
]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_black_box_explains_the_prediction_of_scikit_survival(model):
    model.fit(X, OUTCOME)
    result = uig.Explainer(model, BACKGROUND, fallback="black_box")(ROWS)
    assert compute_relative_error(result.values, compute_smooth_oracle(model.predict, ROWS, BACKGROUND)) < 0.03
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(ROWS))


def test_xgboost_accelerated_failure_time():
    upper_bounds = np.where(OUTCOME["event"], OUTCOME["time"], np.inf)
    data = xgboost.DMatrix(X, label_lower_bound=OUTCOME["time"], label_upper_bound=upper_bounds)
    booster = xgboost.train({"objective": "survival:aft", "max_depth": 2, "nthread": 1}, data, 3)
    expected = compute_step_oracle(booster.inplace_predict, ROWS, BACKGROUND)
    assert_allclose(uig.Explainer(booster, BACKGROUND)(ROWS).values, expected, atol=1e-5)


CATBOOST_LABELS = {
    "Cox": np.where(OUTCOME["event"], OUTCOME["time"], -OUTCOME["time"]),
    "SurvivalAft": np.column_stack([OUTCOME["time"], np.where(OUTCOME["event"], OUTCOME["time"], -1)]),
}


@pytest.mark.parametrize("loss", CATBOOST_LABELS)
def test_catboost_survival_losses(loss):
    model = CatBoostRegressor(3, depth=2, loss_function=loss, verbose=0, thread_count=1, allow_writing_files=False)
    model.fit(X, CATBOOST_LABELS[loss])
    expected = compute_step_oracle(model.predict, ROWS, BACKGROUND)
    assert_allclose(uig.Explainer(model, BACKGROUND)(ROWS).values, expected, atol=1e-8)
