"""Attributions sum to the library's prediction on the user's table, which the completeness check verifies."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import unifiedig as uig
from tests.cases.trees import TOWNS, build_catboost, build_lightgbm, build_xgboost, check_values, make_categorical_frame
from unifiedig._adapters.catboost import categories
from unifiedig._inputs import category_codes as tree_table

FRAME, PRICE = make_categorical_frame()
NUMBERED = FRAME.assign(town=FRAME.town.cat.rename_categories([10, 20, 30, 40, 50, 60])).drop(columns="kind")
CODES = NUMBERED.assign(town=NUMBERED.town.cat.codes)


def assert_sums_to_predict(model, X):
    result = uig.Explainer(model, X[:5])(X)
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(X), atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, lambda times: pd.DataFrame(times).astype({1: float})])
@pytest.mark.parametrize("make", [build_lightgbm, build_xgboost, build_catboost, HistGradientBoostingRegressor, Ridge])
def test_large_integers_are_rounded_only_where_the_library_rounds_them(make, form):
    times = 1_700_000_000 + np.random.default_rng(0).integers(0, 3600, (300, 2))
    assert_sums_to_predict(make().fit(times.astype(float), np.sin(times[:, 0] / 300)), form(times))


@pytest.mark.parametrize(
    ("model", "fitted_on"),
    [
        (build_xgboost(enable_categorical=True, feature_types=["q"] * 3), NUMBERED),
        (build_xgboost(enable_categorical=True), CODES),
        (build_lightgbm(), CODES.to_numpy()),
    ],
    ids=["xgboost with numeric splits", "xgboost on codes", "lightgbm on an array"],
)
def test_category_column_uses_codes_for_numeric_splits(model, fitted_on):
    check_values(model.fit(fitted_on, PRICE), NUMBERED)


def test_model_without_stored_categories_uses_frame_codes():
    model = build_xgboost(enable_categorical=True).fit(CODES, PRICE)
    assert_sums_to_predict(model, NUMBERED.assign(town=NUMBERED.town.cat.reorder_categories([30, 10, 60, 20, 50, 40])))


def test_polars_categorical_codes_are_not_inferred():
    model = build_xgboost(enable_categorical=True).fit(CODES, PRICE)
    rows = pl.from_pandas(FRAME.drop(columns="kind").astype({"town": str}))
    with pytest.raises(ValueError, match=r"'town' of background holds 'Ash'.*convert or encode"):
        uig.Explainer(model, rows.cast({"town": pl.Categorical}))
    result = uig.Explainer(model, CODES[:5])(rows.cast({"town": pl.Enum(TOWNS)}))
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(CODES), atol=1e-5)


def test_xgboost_accepts_mixed_code_and_category_columns():
    frame = FRAME.assign(town=FRAME.town.cat.codes)
    check_values(
        build_xgboost(enable_categorical=True, feature_types=["q", "c", "q", "c"]).fit(frame, PRICE),
        frame,
        categorical=[1],
    )


@pytest.mark.parametrize("missing_values", [[None], [None, np.nan]])
def test_histogram_booster_treats_none_as_category(missing_values):
    town = FRAME.town.to_numpy(object)
    for missing_value, category in zip(missing_values, ["Ash", "Dale"], strict=False):
        town[town == category] = missing_value
    frame = FRAME.assign(town=pd.Series(town, dtype=object))
    assert_sums_to_predict(
        HistGradientBoostingRegressor(max_iter=5, categorical_features=[1, 3]).fit(frame, PRICE), frame
    )


@pytest.mark.parametrize(
    "model",
    [
        build_xgboost(enable_categorical=True),
        build_lightgbm(),
        build_catboost(cat_features=["town", "kind"]),
        HistGradientBoostingRegressor(max_iter=5),
    ],
    ids=lambda model: type(model).__name__,
)
def test_completeness_check_detects_wrong_category_codes(model, monkeypatch):
    factorize_column = tree_table.factorize_column

    def reverse_categories(column):
        values, inverse = factorize_column(column)
        return values[::-1], inverse

    monkeypatch.setattr(tree_table, "factorize_column", reverse_categories)
    monkeypatch.setattr(categories, "factorize_column", reverse_categories)
    with pytest.raises(RuntimeError, match="differs from the model's own prediction"):
        uig.Explainer(model.fit(FRAME, PRICE), FRAME[:20])(FRAME)


def test_lightgbm_categorical_column_is_not_inferred_from_values():
    frame = NUMBERED.assign(garden=10 + 10 * NUMBERED.garden.astype(int))
    model = build_lightgbm().fit(frame, PRICE, categorical_feature=["garden"])
    with pytest.raises(ValueError, match="Give the category dtype"):
        uig.Explainer(model, frame.astype({"town": int}))
    assert_sums_to_predict(model, frame)
