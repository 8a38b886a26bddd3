"""Frames and settings that a booster's saved metadata leaves ambiguous."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from xgboost import XGBClassifier, XGBRegressor

import unifiedig as uig

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"rooms": RNG.integers(0, 4, 200), "zone": pd.Categorical(RNG.choice([5, 7, 9], 200)), "size": RNG.normal(size=200)}
)
Y = FRAME["rooms"] % 2 + 3 * (FRAME["zone"] == 7) * FRAME["size"]
NUMBERS = FRAME.to_numpy(float)


def lightgbm():
    return LGBMRegressor(n_estimators=10, min_child_samples=3, min_data_per_group=3, verbose=-1)


def assert_single_rows_match_frame(model, frame):
    explainer = uig.Explainer(model, frame[:10])
    for row in range(10, 16):
        result = explainer(frame.iloc[row])
        assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(frame[row : row + 1]))
        assert_allclose(result.values, explainer(frame[row : row + 1]).values, atol=1e-12)


def test_lightgbm_single_row_keeps_ordered_numeric_categories():
    frame = FRAME.assign(zone=FRAME["zone"].cat.as_ordered())
    assert_single_rows_match_frame(lightgbm().fit(frame, Y), frame)


def test_lightgbm_distinguishes_declared_from_category_dtype_columns():
    model = lightgbm().fit(FRAME, Y, categorical_feature=["rooms"])
    assert_single_rows_match_frame(model, FRAME)
    with pytest.raises(ValueError, match="Give the category dtype"):
        uig.Explainer(model, FRAME.iloc[0])
    with pytest.raises(ValueError, match=r"'rooms'.*only one of X and background"):
        uig.Explainer(model, FRAME)(FRAME.astype({"rooms": "category", "zone": int}))


@pytest.mark.parametrize("model", [lightgbm(), XGBRegressor(n_estimators=5, enable_categorical=True)])
def test_array_of_categories_instead_of_codes_raises(model):
    with pytest.raises(ValueError, match=r"'zone' of background contains the category 5.*pass a frame"):
        uig.Explainer(model.fit(FRAME, Y), NUMBERS)


def test_xgboost_matches_multiindex_columns():
    frame = pd.DataFrame(NUMBERS, columns=pd.MultiIndex.from_tuples([("a", "min"), ("a", "max"), ("b", 1)]))
    explainer = uig.Explainer(XGBRegressor(n_estimators=5).fit(frame, Y), frame[:10])
    assert_allclose(explainer(frame.iloc[:, ::-1]).values[:, ::-1], explainer(NUMBERS).values)


def test_xgboost_detects_changed_missing_value():
    model = XGBRegressor(n_estimators=5).fit(NUMBERS, Y)
    explainer = uig.Explainer(model, NUMBERS[:10])
    model.set_params(missing=7)
    with pytest.raises(RuntimeError, match="a new explainer"):
        explainer(NUMBERS)


def test_predicted_class_uses_tuned_threshold():
    tuned = CatBoostClassifier(20, verbose=0, allow_writing_files=False).fit(NUMBERS, Y > 0.5)
    tuned.set_probability_threshold(0.8)
    for model in (tuned, XGBClassifier(n_estimators=1, objective="binary:logitraw").fit(NUMBERS, Y > 0.5)):
        result = uig.Explainer(model, NUMBERS[:5])(NUMBERS, target="predicted")
        assert result.output_names == list(map(str, model.predict(NUMBERS)))
