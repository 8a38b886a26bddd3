"""XGBoost's `DMatrix` and CatBoost's `Pool` as X and as background."""

import numpy as np
import pandas as pd
import pytest
from catboost import Pool
from numpy.testing import assert_allclose
from scipy import sparse
from xgboost import DMatrix, QuantileDMatrix

import unifiedig as uig
from tests.cases.trees import build_catboost, build_xgboost, make_categorical_frame, make_table

X, Y = make_table("missing")
X = X.astype(np.float32)
FRAME, PRICE = make_categorical_frame()
TABLES = {"array": X, "frame": pd.DataFrame(X, columns=list("abcd"))}


def check_same_result(model, rows, convert, predict, **options):
    expected = uig.Explainer(model, rows[5:12], **options)(rows[:5])
    result = uig.Explainer(model, convert(rows[5:12]), **options)(convert(rows[:5]))
    assert_allclose(
        result.values, expected.values.toarray() if sparse.issparse(expected.values) else expected.values, atol=1e-6
    )
    assert result.feature_names == expected.feature_names
    assert_allclose(result.base_values + result.values.sum(axis=1), predict(convert(rows[:5])), atol=1e-5)


@pytest.mark.parametrize("n_baselines", [None, 4])
@pytest.mark.parametrize("rows", TABLES.values(), ids=TABLES)
def test_pool_gives_the_values_of_its_table(rows, n_baselines):
    model = build_catboost().fit(rows, Y)
    check_same_result(model, rows, Pool, model.predict, n_baselines=n_baselines)


@pytest.mark.parametrize("rows", [*TABLES.values(), sparse.csr_array(np.nan_to_num(X))], ids=[*TABLES, "sparse"])
def test_dmatrix_gives_the_values_of_its_table(rows):
    booster = build_xgboost().fit(rows, Y).get_booster()
    check_same_result(booster, rows, DMatrix, booster.predict)


@pytest.mark.parametrize("categories", [list("uvwxyz"), [5, 4, 3, 2, 1, 0]], ids=["strings", "integers"])
def test_dmatrix_categories_are_matched_by_value(categories):
    frame = FRAME.assign(town=FRAME.town.cat.rename_categories(categories).mask(FRAME.index % 9 == 1))
    booster = build_xgboost(enable_categorical=True).fit(frame, PRICE).get_booster()

    def convert(rows):
        return DMatrix(rows.assign(town=rows.town.cat.reorder_categories(categories[::-1])), enable_categorical=True)

    check_same_result(booster, frame, convert, booster.predict)


def test_dmatrix_of_category_codes():
    codes = np.c_[FRAME["size"], FRAME.town.cat.codes, FRAME.garden, FRAME.kind.cat.codes]
    types = ["q", "c", "q", "c"]
    booster = build_xgboost(enable_categorical=True, feature_types=types).fit(codes, PRICE).get_booster()
    check_same_result(
        booster, codes, lambda rows: DMatrix(rows, feature_types=types, enable_categorical=True), booster.predict
    )


def test_pool_columns_are_matched_by_name():
    frame = TABLES["frame"]
    model = build_catboost().fit(frame, Y)
    result = uig.Explainer(model, frame[5:9])(Pool(frame[list("dcba")][:5]))
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(frame[:5]))


def make_quantized_pool():
    pool = Pool(X, Y)
    pool.quantize()
    return pool


@pytest.mark.parametrize(
    ("make_data", "error", "message"),
    [
        (lambda: QuantileDMatrix(X), TypeError, "QuantileDMatrix, which stores histogram bins"),
        (lambda: DMatrix(X, base_margin=Y), ValueError, "DMatrix with a base_margin.*offset="),
        (lambda: DMatrix(sparse.eye_array(5000, format="csr")), ValueError, r"sparse DMatrix.*get_data\(\)"),
        (make_quantized_pool, TypeError, "quantized Pool"),
        (lambda: Pool(FRAME, cat_features=["town", "kind"]), TypeError, r"Pool with categorical.*\[1, 3\]"),
        (lambda: Pool(X, baseline=Y), ValueError, "Pool with a baseline.*offset="),
    ],
)
def test_dataset_that_cannot_be_converted_is_rejected(make_data, error, message):
    model = build_xgboost(n_estimators=1).fit(X, Y)
    with pytest.raises(error, match=f"^background is a {message}"):
        uig.Explainer(model, make_data())
    with pytest.raises(error, match=f"^X is a {message}"):
        uig.Explainer(model, X[:2])(make_data())
