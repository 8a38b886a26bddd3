"""Other libraries' transformers, against brute force."""

import category_encoders
import numpy as np
import pandas as pd
import pytest
import skrub
from feature_engine.creation import RelativeFeatures
from feature_engine.encoding import MeanEncoder, RareLabelEncoder
from feature_engine.imputation import CategoricalImputer, MeanMedianImputer
from feature_engine.outliers import Winsorizer
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sksurv.datasets import load_whas500
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.preprocessing import OneHotEncoder

import unifiedig as uig
from tests.cases.curves import compute_jump_oracle
from tests.cases.raw_tables import TEXT_COLUMNS, assert_near, explain_sample, make_houses
from tests.oracle import compute_step_oracle

# These libraries call deprecated functions of pandas and scikit-learn.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

RAW, PRICE = make_houses()
SMALL_SAMPLE = slice(0, 2), slice(6, 7)


def build_boosted_trees(kind=LGBMRegressor):
    return kind(n_estimators=6, num_leaves=8, n_jobs=1, verbose=-1)


def assert_matches_oracle(model, X, oracle=compute_step_oracle, **options):
    rows, background = (X[part] for part in SMALL_SAMPLE)
    expected = oracle(model.predict, rows, background, grid=501, **options)
    assert_near(uig.Explainer(model, background)(rows).values, expected, 0.01)


@pytest.mark.parametrize("kind", ["TargetEncoder", "BinaryEncoder"])
def test_category_encoders_on_text_and_integers(kind):
    encoder = getattr(category_encoders, kind)(cols=[*TEXT_COLUMNS, "rooms"])
    assert_matches_oracle(make_pipeline(encoder, build_boosted_trees()).fit(RAW, PRICE), RAW, categorical=["rooms"])


def test_feature_engine_steps_match_oracle():
    steps = CategoricalImputer(), MeanMedianImputer(), RareLabelEncoder(n_categories=2), MeanEncoder()
    numbers = Winsorizer(fold=1, variables=["size"]), RelativeFeatures(["age"], ["size"], ["div"])
    assert_matches_oracle(
        make_pipeline(*steps, *numbers, build_boosted_trees()).fit(RAW, pd.Series(PRICE)), RAW, compute_jump_oracle
    )


def test_skrub_pipeline_matches_oracle():
    X = RAW.assign(day=pd.date_range("2020-01-01", periods=len(RAW), freq="41D"))
    model = skrub.tabular_pipeline(HistGradientBoostingRegressor(max_iter=6, max_depth=4))
    assert_matches_oracle(model.fit(X, PRICE + X.day.dt.month / 3), X)


def test_scikit_survival_with_finite_difference_fallback():
    X, y = load_whas500()
    model = make_pipeline(OneHotEncoder(), CoxPHSurvivalAnalysis()).fit(X, y)
    one_feature_changed = pd.concat([X[:1].assign(**{name: X[name].array[[1]]}) for name in X])
    values = uig.Explainer(model, X[:1], fallback="finite_difference")(X[1:2]).values
    assert_allclose(values[0], model.predict(one_feature_changed) - model.predict(X[:1]), atol=1e-7)


def test_keras_lookup_layers():
    import keras
    import tensorflow  # noqa: F401  # The lookup layers need it, whatever the back end.

    towns = keras.layers.StringLookup(vocabulary=["Ash", "Bay", "Cove"], output_mode="one_hot")
    rooms = keras.layers.IntegerLookup(vocabulary=[1, 2, 3, 4, 5], output_mode="one_hot")

    def encode_frame(X):
        looked_up = towns(X.town.to_numpy(str)), rooms(X.rooms.to_numpy())
        return np.column_stack([*map(keras.ops.convert_to_numpy, looked_up), X["size"]])

    X = RAW[["town", "rooms", "size"]].fillna("none")
    model = make_pipeline(FunctionTransformer(encode_frame), Ridge()).fit(X, PRICE)
    terms = encode_frame(X[:8]) * model[1].coef_
    expected = np.add.reduceat(terms[:4] - terms[5:].mean(0), [0, 4, 10], 1)
    assert_allclose(explain_sample(model, X).values, expected, atol=1e-9)


def test_ratio_under_a_link_a_loss_and_an_offset():
    X = RAW[["size", "age", "rooms"]]
    y = np.digitize(PRICE, [5, 7])
    ratio = FunctionTransformer(lambda X: X.assign(ratio=X.rooms / X.age))
    model = make_pipeline(ratio, build_boosted_trees(LGBMClassifier)).fit(X, y)
    rows, background = (X[part] for part in SMALL_SAMPLE)
    expected = compute_jump_oracle(lambda X: model.predict_proba(X)[:, 2], rows, background, grid=501)
    assert_near(uig.Explainer(model, background, output_scale="probability")(rows, 2).values, expected, 0.01)

    expected = compute_jump_oracle(lambda X: -np.log(model.predict_proba(X)[:, 1]), rows, background, grid=501)
    assert_near(uig.LossExplainer(model, background, loss="log_loss")(rows, [1, 1]).values, expected, 0.01)

    counts = make_pipeline(ratio, build_boosted_trees().set_params(objective="poisson")).fit(X, PRICE)
    explainer = uig.Explainer(counts, background)
    assert_allclose(explainer(rows, offset=np.log([2, 3])).values, explainer(rows).values * [[2], [3]], atol=1e-6)
