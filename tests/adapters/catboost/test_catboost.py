"""CatBoost's losses, tree types and category statistics (CTRs)."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoost, CatBoostClassifier, CatBoostRanker
from numpy.testing import assert_allclose

import unifiedig as uig
from tests.cases.trees import (
    build_catboost,
    build_score_function,
    check_log_loss,
    check_values,
    make_categorical_frame,
    make_classes,
    make_table,
)
from unifiedig._solvers.trees.oblivious import hashes

X, Y = make_table()
FRAME, PRICE = make_categorical_frame()
CATEGORIES = ["town", "kind"]


def build_raw_score_function(model):
    return build_score_function(partial(model.predict, prediction_type="RawFormulaVal"))


@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise", "Lossguide"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_classifiers_are_explained_on_their_raw_scores(n_classes, policy):
    model = build_catboost(CatBoostClassifier, grow_policy=policy).fit(
        X, np.array(["c", "a", "b"])[make_classes(Y, n_classes)]
    )
    assert check_values(model, X, build_raw_score_function(model)).output_names == (
        ["c"] if n_classes == 2 else ["a", "b", "c"]
    )


@pytest.mark.parametrize(("loss", "n_classes"), [("Logloss", 2), ("MultiClass", 3), ("MultiClassOneVsAll", 3)])
def test_log_loss_matches_predict_proba(loss, n_classes):
    y = make_classes(Y, n_classes)
    model = build_catboost(CatBoostClassifier, loss_function=loss).fit(X, y)
    explanation = uig.LossExplainer(model, X[9:14], loss="log_loss")(X[:9], y[:9])
    p = model.predict_proba(X[:9])
    assert_allclose(explanation.base_values + explanation.values.sum(axis=1), -np.log(p[range(9), y[:9]]))
    check_log_loss(model, X, y)


@pytest.mark.parametrize("loss", ["Poisson", "Tweedie:variance_power=1.5"])
def test_links_sum_to_predict(loss):
    model = build_catboost(loss_function=loss, learning_rate=0.1).fit(X, Y)
    explanation = check_values(model, X, build_raw_score_function(model), link=np.exp, atol=1e-7)
    assert_allclose(explanation.base_values + explanation.values.sum(axis=1), model.predict(X[:3]))


def test_multiple_outputs():
    check_values(build_catboost(loss_function="MultiRMSE").fit(X, np.c_[Y, X[:, 2] * Y]), X)
    check_values(build_catboost(loss_function="MultiQuantile:alpha=0.1,0.9").fit(X, Y), X)
    model = build_catboost(loss_function="RMSEWithUncertainty").fit(X, Y)
    sums = partial(model.predict, prediction_type="RawFormulaVal")
    check_values(model, X, sums, link=lambda z: np.c_[z[:, 0], np.exp(2 * z[:, 1])])


def test_nan_modes():
    with_missing, y = make_table("missing")
    check_values(build_catboost(nan_mode="Max").fit(with_missing, y), with_missing)


@pytest.mark.parametrize("use_best_model", [True, False])
def test_early_stopping(use_best_model):
    model = build_catboost(iterations=200, learning_rate=0.9, early_stopping_rounds=3, use_best_model=use_best_model)
    check_values(model.fit(X[:200], Y[:200], eval_set=(X[200:], Y[200:])), X)


def test_ranker_and_rescaled_model():
    check_values(build_catboost(CatBoostRanker).fit(X, Y / Y.max(), group_id=np.arange(len(X)) // 20), X)
    model = build_catboost().fit(X, Y)
    model.set_scale_and_bias(-2.5, [7])
    check_values(model, X)


def read_ctrs(model, directory):
    model.save_model(str(directory / "model.json"), format="json")
    return json.loads((directory / "model.json").read_text())["features_info"].get("ctrs", [])


@pytest.mark.parametrize("n_classes", [None, 2, 3])
def test_default_ctrs_combine_categories_with_numeric_splits(tmp_path, n_classes):
    settings = {"iterations": 210, "depth": None, "cat_features": CATEGORIES}
    if n_classes:
        model = build_catboost(CatBoostClassifier, **settings).fit(FRAME, make_classes(PRICE, n_classes))
    else:
        model = build_catboost(**settings).fit(FRAME, PRICE)
    parts = {element["combination_element"] for ctr in read_ctrs(model, tmp_path) for element in ctr["elements"]}
    assert "float_feature" in parts
    check_values(model, FRAME, build_raw_score_function(model), atol=1e-8)


@pytest.mark.parametrize(
    "settings",
    [
        {"one_hot_max_size": 10},
        {"simple_ctr": ["Buckets:TargetBorderCount=3", "BinarizedTargetMeanValue:TargetBorderCount=3", "Counter"]},
        {"grow_policy": "Lossguide", "iterations": 210, "depth": 3},
    ],
)
def test_nondefault_category_settings(settings):
    check_values(build_catboost(cat_features=CATEGORIES, **settings).fit(FRAME, PRICE), FRAME)


def test_many_categories_tie_at_the_midpoint():
    rng = np.random.default_rng(0)
    codes = rng.integers(5, size=(400, 8))
    codes[:3], codes[3:5] = rng.integers(2, size=(3, 8)), rng.integers(2, 5, size=(2, 8))
    frame = pd.DataFrame(codes, columns=list("abcdefgh"))
    y = ((codes[:, :4] + codes[:, 4:]) % 3).sum(axis=1) + codes.sum(axis=1)
    model = build_catboost(iterations=30, max_ctr_complexity=3, cat_features=list("abcdefgh")).fit(frame, y)
    check_values(model, frame, categorical=list("abcdefgh"), atol=1e-8)


def test_ties_between_categories_under_a_link():
    model = build_catboost(iterations=40, max_ctr_complexity=3, loss_function="Poisson", cat_features=CATEGORIES)
    model.fit(FRAME, np.abs(PRICE))
    check_values(model, FRAME, build_raw_score_function(model), link=np.exp, atol=1e-7)


@pytest.mark.parametrize("file_format", ["cbm", "json"])
def test_model_loaded_from_file(tmp_path, file_format):
    fitted = build_catboost(CatBoostClassifier, cat_features=CATEGORIES).fit(FRAME, make_classes(PRICE, 3))
    fitted.save_model(str(tmp_path / "model"), format=file_format)
    for empty in CatBoost(), CatBoostClassifier():
        check_values(
            empty.load_model(str(tmp_path / "model"), format=file_format), FRAME, build_raw_score_function(fitted)
        )


def test_missing_category_is_rejected():
    explainer = uig.Explainer(build_catboost(cat_features=CATEGORIES).fit(FRAME, PRICE), FRAME[:5])
    with pytest.raises(ValueError, match="'town' of X holds a missing value"):
        explainer(FRAME[:2].assign(town=["Ash", None]))


def test_ctrs_are_separate_per_target():
    model = build_catboost(iterations=30, loss_function="MultiRMSE", cat_features=CATEGORIES, max_ctr_complexity=2)
    check_values(model.fit(FRAME, np.c_[PRICE, PRICE**2]), FRAME)


def test_numbered_columns_are_matched_by_name_as_catboost_does():
    frame, order = pd.DataFrame(X), [3, 1, 0, 2]
    check_values(build_catboost().fit(frame, Y), frame[order])


def test_long_combinations_are_looked_up_lazily(monkeypatch):
    monkeypatch.setattr(hashes, "_MAX_PRECOMPUTED_TESTS", 1)
    check_values(
        build_catboost(iterations=40, depth=9, max_ctr_complexity=4, cat_features=CATEGORIES).fit(FRAME, PRICE),
        FRAME,
        atol=1e-8,
    )
