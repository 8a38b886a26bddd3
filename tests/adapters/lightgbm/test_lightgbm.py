"""LightGBM's objectives, boosting modes and input formats."""

from functools import partial

import lightgbm
import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRanker
from numpy.testing import assert_allclose
from scipy.special import expit, logit

import unifiedig as uig
from tests.cases.trees import (
    build_lightgbm,
    build_score_function,
    check_log_loss,
    check_values,
    make_categorical_frame,
    make_classes,
    make_table,
)

X, Y = make_table()
FRAME, PRICE = make_categorical_frame()
FOREST = {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}


def build_raw_score_function(model):
    return build_score_function(partial(model.predict, raw_score=True))


@pytest.mark.parametrize(
    "settings",
    [
        FOREST,
        {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0},
        {"data_sample_strategy": "goss", "extra_trees": True},
        {"objective": "l1"},
        {"objective": "quantile"},
        {"objective": lambda y, p: (p - y, np.ones_like(y))},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_regressors(settings):
    check_values(build_lightgbm(**settings).fit(X, Y), X)


@pytest.mark.parametrize(
    ("settings", "link"),
    [
        ({"objective": "poisson"}, np.exp),
        ({"objective": "gamma"}, np.exp),
        ({"objective": "tweedie"}, np.exp),
        ({"objective": "poisson"} | FOREST, lambda z: np.exp(z / 6)),
        ({"objective": "cross_entropy"}, expit),
        ({"objective": "cross_entropy_lambda"}, lambda z: np.logaddexp(0, z)),
        ({"reg_sqrt": True}, lambda z: z * np.abs(z)),
    ],
)
def test_links_sum_to_predict(settings, link):
    model = build_lightgbm(**settings).fit(X, Y / Y.max())
    explanation = check_values(model, X, build_raw_score_function(model), link=link, atol=1e-8)
    assert_allclose(explanation.base_values + explanation.values.sum(axis=1), model.predict(X[:3]))


CLASSIFIERS = [({}, 2), ({"sigmoid": 2.0}, 2), ({}, 3), ({"objective": "multiclassova", "sigmoid": 0.5}, 3)]


@pytest.mark.parametrize(("settings", "n_classes"), CLASSIFIERS)
def test_classifiers_are_explained_on_their_raw_scores(settings, n_classes):
    model = build_lightgbm(LGBMClassifier, **settings).fit(X, make_classes(Y, n_classes))
    check_values(model, X, build_raw_score_function(model))


@pytest.mark.parametrize(("settings", "n_classes"), [*CLASSIFIERS, (FOREST, 3)])
def test_log_loss_matches_predict_proba(settings, n_classes):
    y = make_classes(Y, n_classes)
    model = build_lightgbm(LGBMClassifier, **settings).fit(X, y)
    explanation = uig.LossExplainer(model, X[9:14], loss="log_loss")(X[:9], y[:9])
    p = model.predict_proba(X[:9])
    assert_allclose(explanation.base_values + explanation.values.sum(axis=1), -np.log(p[range(9), y[:9]]))
    check_log_loss(model, X, y)


def test_random_forest_margin_matches_predict_proba():
    model = build_lightgbm(LGBMClassifier, **FOREST).fit(X, make_classes(Y, 2))
    check_values(model, X, lambda rows: logit(model.predict_proba(rows)[:, 1]))


def test_early_stopping_uses_the_best_round():
    train = lightgbm.Dataset(X[:200], Y[:200])
    booster = lightgbm.train(
        {"learning_rate": 0.9, "verbose": -1, "num_threads": 1, "min_data_in_leaf": 3},
        train,
        valid_sets=[train.create_valid(X[200:], Y[200:])],
        callbacks=[lightgbm.early_stopping(3, verbose=False)],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.num_trees()
    check_values(booster, X)


def test_zero_as_missing():
    integer_rows, y = make_table("integer")
    model = build_lightgbm(zero_as_missing=True).fit(integer_rows, y)
    # The oracle must not sample an interior zero, which LightGBM would treat as missing.
    check_values(
        model,
        integer_rows,
        lambda rows: model.predict(np.where(np.abs(rows) < 1e-30, 1e-30, rows)),
        oracle_on=lambda rows: np.where(rows == 0, np.nan, rows),
    )


def test_ranker():
    check_values(build_lightgbm(LGBMRanker).fit(X, make_classes(Y, 4), group=[20] * 20), X)


def test_booster_loaded_from_file(tmp_path):
    fitted = build_lightgbm(LGBMClassifier).fit(FRAME, make_classes(PRICE, 3))
    fitted.booster_.save_model(tmp_path / "model.txt")
    check_values(lightgbm.Booster(model_file=tmp_path / "model.txt"), FRAME, build_raw_score_function(fitted))


def test_ordered_categories_switch_at_the_midpoint():
    frame = FRAME.assign(town=FRAME.town.cat.as_ordered())
    check_values(build_lightgbm().fit(frame, PRICE), frame)


def test_category_codes_in_an_array():
    array = np.c_[FRAME["size"], FRAME.town.cat.codes, FRAME.garden, FRAME.kind.cat.codes]
    model = build_lightgbm().fit(array, PRICE, categorical_feature=[1, 3])
    array[:3, 1] = [-0.5, 40, -1]
    check_values(model, array, categorical=[1, 3])


def test_linear_tree_error_names_parameter():
    with pytest.raises(TypeError, match="linear_tree"):
        uig.Explainer(build_lightgbm(linear_tree=True).fit(X, Y), X[:3])
