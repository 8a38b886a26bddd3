"""The black-box fallback on libraries that have no exact solver."""

import catboost
import lightgbm
import numpy as np
import onnx.parser
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from flaml import AutoML
from numpy.testing import assert_allclose
from sklearn.linear_model import PoissonRegressor
from sksurv.ensemble import GradientBoostingSurvivalAnalysis
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import unifiedig as uig
from tests.oracle import compute_relative_error, compute_smooth_oracle, compute_step_oracle

BLACK_BOX = {"fallback": "black_box"}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(800, 4))
Y = X @ [1, -2, 0.5, 0] + 2 * X[:, 0] * X[:, 1]
BACKGROUND, ROWS = X[:50], X[100:106]


def integrate_coordinate_paths(predict, rows, background, steps=1500):
    """Each feature's changes on a fine grid, averaged over moving it first and moving it last."""
    width = rows.shape[1]
    values = np.zeros(rows.shape)
    for row, row_values in zip(rows, values, strict=True):
        line = background + np.linspace(0, 1, steps + 1)[:, None, None] * (row - background)
        for j in range(width):
            is_selected = np.arange(width) == j
            corners = (
                line[1:],
                np.where(is_selected, line[1:], line[:-1]),
                np.where(is_selected, line[:-1], line[1:]),
                line[:-1],
            )
            end, first, last, start = (predict(points.reshape(-1, width)).sum() for points in corners)
            row_values[j] = (first - start + end - last) / 2 / len(background)
    return values


NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
network (float[N, 4] X) => (float[N] Y)
<float[4, 2] first = {1, -1, 0.5, 2, -2, 0.5, 0, 1}, float[2] second = {3, -2}>
{
    sums = MatMul(X, first)
    units = Tanh(sums)
    Y = MatMul(units, second)
}
"""


def test_onnx_session_gets_float32():
    single = BACKGROUND.astype(np.float32)
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(NETWORK).SerializeToString())
    with pytest.raises(TypeError, match=r"Pass a function that calls it.*black_box"):
        uig.Explainer(session, single)
    result = uig.Explainer(lambda x: session.run(None, {"X": x})[0], single, **BLACK_BOX)(ROWS)
    first = np.array([[1, -1], [0.5, 2], [-2, 0.5], [0, 1]])
    assert (
        compute_relative_error(
            result.values, compute_smooth_oracle(lambda x: np.tanh(x @ first) @ [3, -2], ROWS, BACKGROUND)
        )
        < 0.03
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_flaml_on_a_frame_with_text(task):
    frame = pd.DataFrame({"a": X[:, 0], "town": np.where(X[:, 2] > 0, "Ely", "Rye"), "b": X[:, 1]})
    model = AutoML()
    target = Y if task == "regression" else (Y > 0).astype(int)
    model.fit(frame, target, task=task, estimator_list=["lgbm"], max_iter=3, n_jobs=1, verbose=0, seed=0)

    def compute_output(t):
        return model.predict(t) if task == "regression" else np.log(model.predict_proba(t)) @ [-1, 1]

    result = uig.Explainer(model, frame[:2], **BLACK_BOX)(frame[100:103])
    assert (
        compute_relative_error(result.values, compute_step_oracle(compute_output, frame[100:103], frame[:2], grid=201))
        < 0.03
    )


def test_lightgbm_linear_trees_work_with_suggested_fallback():
    model = lightgbm.LGBMRegressor(n_estimators=10, num_leaves=8, linear_tree=True, n_jobs=1, verbose=-1).fit(X, Y)
    with pytest.raises(TypeError, match="fallback='black_box'"):
        uig.Explainer(model, BACKGROUND)
    result = uig.Explainer(model, X[:3], **BLACK_BOX)(ROWS)
    assert compute_relative_error(result.values, integrate_coordinate_paths(model.booster_.predict, ROWS, X[:3])) < 0.03


def test_survival_models_are_explained_on_their_risk_scores():
    outcome = Surv.from_arrays(np.arange(200) % 4 > 0, np.exp(-Y[:200] / 3))
    cox = CoxPHSurvivalAnalysis().fit(X[:200], outcome)
    assert_allclose(
        uig.Explainer(cox, BACKGROUND, **BLACK_BOX)(ROWS).values, (ROWS - BACKGROUND.mean(axis=0)) * cox.coef_
    )
    boosted = GradientBoostingSurvivalAnalysis(n_estimators=10, random_state=0).fit(X[:200], outcome)
    assert (
        compute_relative_error(
            uig.Explainer(boosted, X[:3], **BLACK_BOX)(ROWS).values, compute_step_oracle(boosted.predict, ROWS, X[:3])
        )
        < 0.03
    )


def test_product_of_booster_and_glm():
    severity = lightgbm.LGBMRegressor(n_estimators=20, n_jobs=1, verbose=-1).fit(X, Y + 10).booster_
    frequency = PoissonRegressor().fit(X, np.exp(X[:, 0] / 2 + X[:, 3] / 3))

    def predict_premium(x):
        return severity.predict(x) * frequency.predict(x)

    result = uig.Explainer(predict_premium, X[:5], **BLACK_BOX)(ROWS[:3])
    assert (
        compute_relative_error(result.values, integrate_coordinate_paths(predict_premium, ROWS[:3], X[:5], 500)) < 0.03
    )


COLUMNS = {
    "x": [0.0, 2.0],
    "nullable": [1.0, None],
    "n": [1, 4],
    "town": ["Ely", None],
    "day": pd.to_datetime(["2024-01-05", "2024-09-01"]).date.tolist(),
}


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table], ids=["polars", "arrow"])
def test_function_gets_frames_of_the_users_library(library):
    table = library(COLUMNS)

    def predict(rows):
        assert type(rows) is type(table)
        terms = pl.col.x**2 + pl.col.nullable.fill_null(3) + pl.col.n + pl.col.town.is_null() + pl.col.day.dt.month()
        return pl.DataFrame(rows).select(terms).to_series()

    assert_allclose(uig.Explainer(predict, table[:1], **BLACK_BOX)(table[1:]).values, [[4, 2, 3, 1, 8]])


CATBOOST = {"iterations": 5, "depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


def test_catboost_regressor_with_text_features():
    frame = pd.DataFrame({"x": X[:200, 0], "note": np.where(X[:200, 1] > 0, "good fast item", "bad slow thing")})
    model = catboost.CatBoostRegressor(text_features=["note"], **CATBOOST).fit(frame, Y[:200])
    result = uig.Explainer(model, frame[5:7], **BLACK_BOX)(frame[:2])
    assert (
        compute_relative_error(result.values, compute_step_oracle(model.predict, frame[:2], frame[5:7], grid=101))
        < 0.03
    )


def test_catboost_embedding_column_switches_at_the_midpoint():
    frame = pd.DataFrame({"a": X[:200, 0], "vector": list(X[:200, 1:])})
    model = catboost.CatBoostClassifier(embedding_features=["vector"], **CATBOOST).fit(frame, (Y[:200] > 0).astype(int))
    midpoint = frame[:2].assign(a=frame.a[:2].mean())
    scores = model.predict(pd.concat([frame[:2], midpoint]), prediction_type="RawFormulaVal")
    switch = scores[3] - scores[2]
    assert switch != 0
    assert_allclose(
        uig.Explainer(model, frame[:1], **BLACK_BOX)(frame[1:2]).values, [[scores[1] - scores[0] - switch, switch]]
    )


CLASSIFIER = """
<ir_version: 8, opset_import: ["" : 17]>
classifier (float[N, 2] X) => (int64[N] label, float[N, 2] probabilities)
{
    label = ArgMax <axis = 1, keepdims = 0> (X)
    probabilities = Softmax(X)
}
"""


def test_onnx_classifier_is_explained_on_its_probabilities():
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(CLASSIFIER).SerializeToString())
    background, row = np.zeros((1, 2), np.float32), np.array([[2, 1]], np.float32)
    with pytest.raises(TypeError, match="class labels"):
        uig.Explainer(lambda x: session.run(None, {"X": x})[0], background, **BLACK_BOX)
    explainer = uig.Explainer(
        lambda x: session.run(["probabilities"], {"X": x})[0], background, output_kind="classification", **BLACK_BOX
    )
    assert_allclose(explainer(row).values, [[-2, 1]], atol=1e-3)
