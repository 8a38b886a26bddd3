"""Detection of boosters that are mutated after their explainer was built."""

import lightgbm
import pytest
import shap
import xgboost
from catboost import CatBoostRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import unifiedig as uig
from tests.cases.data import make_table

X, Y = make_table()


def train_native_xgboost():
    return xgboost.train({"nthread": 1}, xgboost.DMatrix(X, Y), 5)


def train_native_lightgbm():
    return lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, Y), 5, keep_training_booster=True)


def fit_xgboost_pipeline():
    return make_pipeline(StandardScaler(), xgboost.XGBRegressor(n_estimators=5, n_jobs=1)).fit(X, Y)


def fit_lightgbm_wrapper():
    return lightgbm.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1).fit(X, Y)


def fit_catboost():
    return CatBoostRegressor(iterations=5, verbose=0, thread_count=1, allow_writing_files=False).fit(X, Y)


def _edit_leaf(model):
    leaves = model.get_leaf_values()
    leaves[-1] += 1e-9
    model.set_leaf_values(leaves)


MUTATIONS = {
    "xgboost trained further": (train_native_xgboost, lambda m: m.update(xgboost.DMatrix(X, Y), 5)),
    "xgboost in a pipeline": (
        fit_xgboost_pipeline,
        lambda m: m[1].get_booster().update(xgboost.DMatrix(X.values, Y), 5),
    ),
    "xgboost's best round": (fit_xgboost_pipeline, lambda m: m[1].get_booster().set_attr(best_iteration="2")),
    "xgboost's missing value": (fit_xgboost_pipeline, lambda m: m.set_params(xgbregressor__missing=0.0)),
    "lightgbm trained further": (train_native_lightgbm, lambda m: m.update()),
    "lightgbm rolled back": (train_native_lightgbm, lambda m: m.rollback_one_iter()),
    "lightgbm's best round": (train_native_lightgbm, lambda m: setattr(m, "best_iteration", 2)),
    "lightgbm's leaf": (fit_lightgbm_wrapper, lambda m: m.booster_.set_leaf_output(4, 1, 0.5)),
    "catboost shrunk": (fit_catboost, lambda m: m.shrink(3)),
    "catboost rescaled": (fit_catboost, lambda m: m.set_scale_and_bias(2.0, [0.0])),
    "catboost's leaf": (fit_catboost, _edit_leaf),
}


@pytest.mark.parametrize(("make_model", "mutate"), MUTATIONS.values(), ids=MUTATIONS)
def test_mutated_booster_requires_new_explainer(make_model, mutate):
    model = make_model()
    explainer = uig.Explainer(model, X[:20])
    explainer(X[:1])
    mutate(model)
    with pytest.raises(RuntimeError, match="changed after this explainer was built"):
        explainer(X[:1])
    baselines = xgboost.DMatrix(X[:20]) if isinstance(model, xgboost.Booster) else X[:20]
    assert_allclose(uig.Explainer(model, X[:20])(X[:1]).base_values, model.predict(baselines).mean(), atol=1e-5)


@pytest.mark.parametrize("make_model", [fit_xgboost_pipeline, fit_lightgbm_wrapper, fit_catboost])
def test_read_only_use_is_not_reported_as_mutation(make_model):
    model = make_model()
    explainer = uig.Explainer(model, X[:20])
    before = explainer(X[:3]).values
    booster = model[-1] if hasattr(model, "steps") else model
    assert booster.feature_importances_.sum() > 0
    assert model.score(X, Y) > 0
    assert shap.TreeExplainer(booster).shap_values(X[:3].to_numpy()).shape == (3, 4)
    assert_array_equal(explainer(X[:3]).values, before)
