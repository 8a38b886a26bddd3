"""XGBoost's objectives, boosters and input formats."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from xgboost import XGBClassifier, XGBRanker, XGBRegressor, XGBRFClassifier, XGBRFRegressor

import unifiedig as uig
from tests.cases.trees import (
    build_score_function,
    build_xgboost,
    check_values,
    make_categorical_frame,
    make_classes,
    make_table,
)
from tests.oracle import compute_smooth_oracle

X, Y = make_table()
FRAME, PRICE = make_categorical_frame()


def build_margin_function(model):
    return build_score_function(partial(model.predict, output_margin=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"booster": "dart", "rate_drop": 0.4},
        {"tree_method": "exact", "gamma": 5},
        {"tree_method": "approx", "grow_policy": "lossguide", "max_leaves": 9},
        {"num_parallel_tree": 3, "subsample": 0.6},
        {"objective": "reg:absoluteerror"},
        {"objective": "reg:pseudohubererror", "base_score": 3},
        {"objective": "reg:squaredlogerror"},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        {"objective": lambda y, p: (p - y, np.ones_like(y))},
        {"kind": XGBRFRegressor},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_regressors(settings):
    check_values(build_xgboost(**settings).fit(X, Y), X)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_multiple_targets_and_classes(strategy):
    check_values(build_xgboost(multi_strategy=strategy).fit(X, np.c_[Y, X[:, 2] * Y]), X)
    model = build_xgboost(XGBClassifier, multi_strategy=strategy).fit(X, make_classes(Y, 3))
    check_values(model, X, build_margin_function(model))


@pytest.mark.parametrize(
    ("settings", "n_classes"),
    [
        ({}, 2),
        ({"objective": "binary:logitraw"}, 2),
        ({"objective": "binary:hinge"}, 2),
        ({"objective": "multi:softmax"}, 3),
        ({"booster": "dart", "rate_drop": 0.4}, 3),
        ({"kind": XGBRFClassifier}, 3),
    ],
)
def test_classifiers_are_explained_on_their_margin(settings, n_classes):
    model = build_xgboost(**{"kind": XGBClassifier} | settings).fit(X, make_classes(Y, n_classes))
    check_values(model, X, build_margin_function(model))


@pytest.mark.parametrize("objective", ["count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "reg:logistic"])
def test_links_sum_to_predict(objective):
    model = build_xgboost(objective=objective).fit(X, Y / Y.max())
    explanation = check_values(
        model, X, build_margin_function(model), link=expit if objective == "reg:logistic" else np.exp
    )
    assert_allclose(explanation.base_values + explanation.values.sum(axis=1), model.predict(X[:3]), rtol=1e-5)


def test_early_stopping_truncates_wrapper_but_not_booster():
    model = build_xgboost(n_estimators=60, learning_rate=0.9, early_stopping_rounds=3)
    model.fit(X[:200], Y[:200], eval_set=[(X[200:], Y[200:])], verbose=False)
    booster = model.get_booster()
    assert model.best_iteration + 1 < booster.num_boosted_rounds()
    check_values(model, X)
    check_values(booster, X, booster.inplace_predict)


@pytest.mark.parametrize("missing", [-999, 0])
def test_custom_missing_value(missing):
    with_missing, y = make_table("missing")
    filled = np.nan_to_num(with_missing, nan=missing)
    check_values(
        build_xgboost(missing=missing).fit(filled, y),
        filled,
        oracle_on=lambda rows: np.where(rows == missing, np.nan, rows),
    )


def test_absent_sparse_entries_are_missing():
    model = build_xgboost().fit(sparse.csr_matrix(X), Y)
    explanation = check_values(
        model, sparse.csr_array(X), oracle_on=lambda rows: np.where(rows.toarray(), rows.toarray(), np.nan)
    )
    assert_allclose(
        explanation.base_values + explanation.values.sum(axis=1), model.predict(sparse.csr_matrix(X[:3])), 1e-5
    )


def test_linear_booster():
    model = XGBRegressor(booster="gblinear", n_estimators=10, n_jobs=1).fit(X, Y)
    expected = compute_smooth_oracle(lambda rows: rows @ model.coef_, X[:3], X[3:5])
    assert_allclose(uig.Explainer(model, X[3:5])(X[:3]).values, expected, atol=1e-5)


def test_multiclass_linear_booster():
    model = XGBClassifier(booster="gblinear", n_estimators=10, n_jobs=1).fit(X, np.digitize(X[:, 2], [-1.5, 0]))
    weights = build_margin_function(model)(np.eye(4)) - build_margin_function(model)(np.zeros((1, 4)))
    result = uig.Explainer(model, X[3:5])(X[:3])
    assert_allclose(result.values, compute_smooth_oracle(lambda rows: rows @ weights, X[:3], X[3:5]), atol=1e-5)
    assert_allclose(result.base_values + result.values.sum(axis=1), build_margin_function(model)(X[:3]), atol=1e-5)


def test_crossing_quantiles_are_sorted_as_in_predict():
    model = build_xgboost(
        objective="reg:quantileerror", quantile_alpha=np.array([0.45, 0.5, 0.55]), n_estimators=12
    ).fit(X, Y)
    crossed = (np.diff(model.predict(X, output_margin=True)) < 0).any(axis=1)
    assert crossed.sum() >= 5
    check_values(model, X[crossed])


def test_expectiles_and_quantiles_sum_to_predict():
    alphas = [0.3, [0.1, 0.5, 0.9]]
    settings = [{"objective": "reg:expectileerror", "expectile_alpha": alpha} for alpha in alphas]
    for setting in [*settings, {"objective": "reg:quantileerror", "quantile_alpha": np.array([0.1, 0.9])}]:
        check_values(build_xgboost(**setting).fit(X, Y), X)


def test_ranker():
    check_values(build_xgboost(XGBRanker).fit(X, make_classes(Y, 4), qid=np.arange(len(X)) // 20), X)


@pytest.mark.parametrize("position", [0, 2, 4])
def test_ranker_qid_column_gets_zero(position):
    features = pd.DataFrame(X, columns=list("abcd"))
    frame = features.copy()
    frame.insert(position, "qid", np.arange(len(X)) // 20)
    model = build_xgboost(XGBRanker).fit(frame, make_classes(Y, 4))
    result = uig.Explainer(model, frame[43:45], baseline_weights=[1, 3])(frame[:3])
    expected = check_values(model, features[:3], background=features[43:45]).values
    values = pd.DataFrame(result.values, columns=result.feature_names)
    assert_allclose(values[list("abcd")], expected)
    assert not values["qid"].any()
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(frame[:3]), atol=1e-5)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_models_loaded_from_a_file(tmp_path, suffix):
    fitted, path = (
        build_xgboost(XGBClassifier, enable_categorical=True).fit(FRAME, make_classes(PRICE, 3)),
        tmp_path / f"m.{suffix}",
    )
    fitted.save_model(path)
    wrapper = XGBClassifier()
    wrapper.load_model(path)
    for model in wrapper, xgboost.Booster(model_file=path):
        check_values(model, FRAME, build_margin_function(fitted))


def test_category_codes_in_an_array():
    array = np.c_[FRAME["size"], FRAME.town.cat.codes, FRAME.garden, FRAME.kind.cat.codes]
    model = build_xgboost(enable_categorical=True, feature_types=["q", "c", "q", "c"]).fit(array, PRICE)
    array[:2, 1] = [-0.5, 40]
    check_values(model, array, categorical=[1, 3])


def test_non_ascii_categories():
    frame = FRAME.assign(town=FRAME.town.cat.rename_categories({"Bay": "Båstad", "Elm": "Évry"}))
    check_values(build_xgboost(enable_categorical=True).fit(frame, PRICE), frame)


def test_non_ascii_category_subset():
    frame = FRAME.assign(town=FRAME.town.cat.rename_categories({"Ash": "Åre"}))
    explainer = uig.Explainer(build_xgboost(enable_categorical=True).fit(frame, PRICE), frame[3:9])
    single_row = frame[:2].assign(town=frame.town[:2].cat.remove_unused_categories())
    assert_allclose(explainer(single_row).values, explainer(frame[:2]).values)


def test_unsigned_categories_keep_their_values():
    kind = np.uint16
    categories = np.iinfo(kind).max - np.arange(6, dtype=kind)[::-1] * kind(40)
    frame = FRAME.assign(town=FRAME.town.cat.rename_categories(categories))
    model = build_xgboost(enable_categorical=True).fit(frame, PRICE)
    expected = check_values(model, frame).values
    as_integers = frame.astype({"town": int})
    assert_allclose(uig.Explainer(model, frame[3:5], baseline_weights=[1, 3])(as_integers[:3]).values, expected)


def test_unseen_category_is_rejected():
    explainer = uig.Explainer(build_xgboost(enable_categorical=True).fit(FRAME, PRICE), FRAME[:5])
    with pytest.raises(ValueError, match="'town' of X contains the category 'Zell'"):
        explainer(FRAME[:2].assign(town="Zell"))


def test_continued_training_is_detected():
    data = xgboost.DMatrix(X, Y)
    booster = xgboost.train({"nthread": 1}, data, 3)
    explainer = uig.Explainer(booster, X[:5])
    booster.update(data, 3)
    with pytest.raises(RuntimeError, match="new explainer"):
        explainer(X[5:9])
