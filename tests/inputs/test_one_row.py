"""A row gets the same values as a dict, as a one-row frame and in a batch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import unifiedig as uig
from unifiedig._inputs.category_codes import FittedCategoryEncoder
from unifiedig._inputs.frames import to_table

catboost = pytest.importorskip("catboost")
lightgbm = pytest.importorskip("lightgbm")
xgboost = pytest.importorskip("xgboost")

ROW_COUNT = 400
REQUEST_COUNT = 12


def make_training_data(*, has_missing_categories=True):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "income": rng.normal(size=ROW_COUNT),
            "town": pd.Categorical(rng.choice(list("abcde"), ROW_COUNT), list("cadbe")),
            "age": rng.integers(18, 80, ROW_COUNT),
            "is_owner": rng.random(ROW_COUNT) < 0.5,
            "job": pd.Categorical(rng.choice(["fixed", "freelance", "none"], ROW_COUNT)),
        }
    )
    score = frame.income + frame.town.isin(["a", "e"]) * 2 + frame.age / 40 + frame.is_owner - frame.job.cat.codes
    frame.loc[::5, "income"] = np.nan
    if has_missing_categories:
        frame.loc[::4, "town"] = np.nan
    return frame, score + rng.normal(size=ROW_COUNT) > score.median()


def fit_classifier(library):
    frame, y = make_training_data(has_missing_categories=library != "catboost")
    if library == "lightgbm":
        model = lightgbm.LGBMClassifier(n_estimators=10, min_data_per_group=5, n_jobs=1, verbose=-1)
    elif library == "xgboost":
        model = xgboost.XGBClassifier(n_estimators=10, enable_categorical=True, n_jobs=1)
    elif library == "catboost":
        model = catboost.CatBoostClassifier(
            10, cat_features=["town", "job"], verbose=0, allow_writing_files=False, thread_count=1
        )
    else:
        steps = make_column_transformer(
            (SimpleImputer(), ["income", "age", "is_owner"]), (OneHotEncoder(handle_unknown="ignore"), ["town", "job"])
        )
        model = make_pipeline(steps, LogisticRegression(max_iter=500))
    return model.fit(frame, y), frame


def to_records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


@pytest.mark.filterwarnings("ignore:With n_baselines")
@pytest.mark.parametrize("options", [{}, {"output_scale": "probability"}, {"n_baselines": 8}], ids=str)
@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost", "pipeline"])
def test_requests_match_batch_from_several_threads(library, options):
    model, frame = fit_classifier(library)
    rows = frame[-REQUEST_COUNT:].copy()
    if library != "xgboost":
        rows["job"] = rows.job.cat.rename_categories({"fixed": "unseen"})
    explainer = uig.Explainer(model, frame[:40], **options)
    expected = explainer(rows)
    frames = [rows[index : index + 1] for index in range(REQUEST_COUNT)]
    records = to_records(rows)
    requests = [*records, *frames, *(row.astype({"town": "str", "job": "str"}) for row in frames)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(explainer, requests))

    values = np.concatenate([result.values for result in results])
    assert_allclose(values, np.tile(expected.values, (3, 1)), atol=1e-12)
    assert [result.to_dict()["data"][0] for result in results] == expected.to_dict()["data"] * 3
    outputs = np.concatenate([result.base_values for result in results]) + values.sum(axis=1)
    probabilities = outputs if "output_scale" in options else 1 / (1 + np.exp(-outputs))
    assert_allclose(probabilities, np.tile(model.predict_proba(rows)[:, 1], 3), atol=1e-5)
    reordered = explainer(dict(reversed(records[0].items())))
    assert_allclose(reordered.values[:, ::-1], expected.values[:1], atol=1e-12)


@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize(("column", "value"), [("job", {"title": "cook"}), ("income", 10**400)], ids=["dict", "huge"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_invalid_json_value_error_names_column(library, column, value, row_count):
    model, frame = fit_classifier(library)
    record = to_records(frame)[1] | {column: value}
    with pytest.raises(ValueError, match=f"Column '{column}' of X"):
        uig.Explainer(model, frame[:20])(record if row_count == 1 else [record] * row_count)


def test_xgboost_rejects_unseen_category_after_valid_requests():
    model, frame = fit_classifier("xgboost")
    explainer = uig.Explainer(model, frame[:20])
    record = to_records(frame)[1]
    explainer(record)
    with pytest.raises(ValueError, match=r"Column 'job' of X .* 'unseen'"):
        explainer(record | {"job": "unseen"})


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_wrong_code_is_detected_for_category_absent_from_earlier_requests(library, monkeypatch):
    model, frame = fit_classifier(library)
    encode_column = FittedCategoryEncoder.__call__

    def encode_with_wrong_code(self, column, column_index):
        wrong_code = frame.town.cat.categories.get_loc("b")
        return np.where(np.asarray(column, object) == "a", wrong_code, encode_column(self, column, column_index))

    monkeypatch.setattr(FittedCategoryEncoder, "__call__", encode_with_wrong_code)
    other_rows = frame[frame.town != "a"]
    explainer = uig.Explainer(model, other_rows[:20])
    explainer(other_rows[-1:])
    with pytest.raises(RuntimeError, match="differs from the model's own prediction"):
        explainer(frame[frame.town == "a"][:4])


def test_later_requests_reach_library_as_arrays(monkeypatch):
    model, frame = fit_classifier("lightgbm")
    explainer = uig.Explainer(model, frame[:20])
    first, *records = to_records(frame[:REQUEST_COUNT])
    explainer(first)
    predict = lightgbm.Booster.predict
    input_types = []

    def record_input_type(booster, rows, **settings):
        input_types.append(type(rows))
        return predict(booster, rows, **settings)

    monkeypatch.setattr(lightgbm.Booster, "predict", record_input_type)
    for record in records:
        explainer(record)
    assert input_types == [np.ndarray] * len(records)


@pytest.mark.parametrize("value", [1, 2**63, 2**70, 1.5, np.nan, True, "a", "", None, np.float32(1), pd.NA], ids=repr)
def test_dict_converts_like_list_of_one_dict(value):
    record = {"count": 3, "value": value, "town": "a", "size": 0.5}
    assert_frame_equal(to_table(record, "X"), to_table([record], "X"))
