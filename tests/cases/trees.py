"""Small datasets, small tree models, and the oracle comparison that the tests of all tree adapters share."""

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from xgboost import XGBRegressor

import unifiedig as uig
from tests.oracle import center_scores, compute_step_oracle

ROWS = slice(0, 3)
BASELINES = slice(3, 5)
WEIGHTS = [1.0, 3.0]
TOWNS = ["Ash", "Bay", "Cove", "Dale", "Elm", "Fen"]


def build_xgboost(kind=XGBRegressor, **settings):
    return kind(**{"n_estimators": 6, "max_depth": 4, "n_jobs": 1, "random_state": 0} | settings)


def build_lightgbm(kind=LGBMRegressor, **settings):
    defaults = {
        "n_estimators": 6,
        "num_leaves": 10,
        "min_child_samples": 5,
        "min_data_per_group": 5,
        "learning_rate": 0.3,
    }
    return kind(**defaults | {"n_jobs": 1, "verbose": -1, "random_state": 0} | settings)


def build_catboost(kind=CatBoostRegressor, **settings):
    defaults = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return kind(**{"iterations": 8, "depth": 4} | defaults | settings)


def make_table(kind="mixed", n=400):
    """Return four columns and a positive target.

    `kind` is "continuous", "mixed" (two binary columns), "integer" (all integers, which causes ties) or "missing"
    (missing values at either or both endpoints of a path).
    """
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 4))
    if kind != "continuous":
        X[:, 0], X[:, 1] = X[:, 0] > 0, X[:, 1] > 0
        X[:5, :2] = [[1, 1], [0, 1], [1, 0], [0, 0], [1, 0]]
    if kind == "integer":
        X[:, 2:] = np.round(X[:, 2:] * 1.5)
    y = X[:, 0] * X[:, 1] * 2 + X[:, 0] - X[:, 1] * X[:, 2] + np.sin(2 * X[:, 3]) + rng.normal(size=n) / 5
    if kind == "missing":
        X[0::3, 2], X[1::7, 3], X[4::9, 0] = np.nan, np.nan, np.nan
        y += np.isnan(X[:, 2])
    return X, y - y.min() + 0.5


def make_categorical_frame(n=600):
    """Return a frame with two categorical and two numeric columns, and a target in which they interact."""
    rng = np.random.default_rng(0)
    town, kind = rng.integers(6, size=n), rng.integers(2, size=n)
    town[:5], kind[:5] = [0, 3, 5, 1, 4], [1, 0, 1, 0, 1]
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=n),
            "town": pd.Categorical.from_codes(town, TOWNS),
            "garden": rng.integers(2, size=n).astype(float),
            "kind": pd.Categorical.from_codes(kind, ["flat", "house"]),
        }
    )
    y = np.array([2, -1, 1, -2, 0, 3])[town] * (1 + kind) + frame["size"] * (town % 2) * 3 + frame.garden * (1 + kind)
    return frame, y.to_numpy() + rng.normal(size=n) / 5


def make_classes(y, n_classes):
    return pd.qcut(y, n_classes, labels=False)


def build_score_function(predict):
    """Wrap `predict` to return a classifier's scores on the explained scale."""

    def compute_scores(X):
        scores = np.asarray(predict(X), float)
        return scores if scores.ndim == 1 else center_scores(scores)

    return compute_scores


def build_log_odds_link(floor=0.0):
    def compute_log_odds(p):
        logs = np.log(np.maximum(p, floor))
        return logs[:, 1] - logs[:, 0] if p.shape[1] == 2 else center_scores(logs)

    return compute_log_odds


def find_binary_columns(model, X):
    """Return the columns that are split at only one threshold. For a booster, these hold only 0, 1 and NaN."""
    frame = pd.DataFrame(X.toarray() if hasattr(X, "toarray") else X)
    if type(model).__name__.startswith("ExtraTree"):
        trees = [tree.tree_ for tree in getattr(model, "estimators_", [model])]
        thresholds = [{t for tree in trees for t in tree.threshold[tree.feature == j]} for j in range(frame.shape[1])]
        return [j for j, column_thresholds in enumerate(thresholds) if len(column_thresholds - {np.inf}) == 1]
    return [j for j in range(frame.shape[1]) if frame.iloc[:, j].dropna().isin([0, 1]).all()]


def check_values(
    model,
    X,
    predict=None,
    *,
    background=None,
    atol=2e-5,
    link=None,
    categorical=(),
    oracle_on=None,
    **options,
):
    """Compare each attribution with the oracle. Without `background`, X supplies both the rows and the baselines."""
    binary_columns = find_binary_columns(model, X if oracle_on is None else oracle_on(X))
    X, background = (X[ROWS], X[BASELINES]) if background is None else (X, background)
    explanation = uig.Explainer(model, background, baseline_weights=WEIGHTS, **options)(X)
    endpoints = (X, background) if oracle_on is None else (oracle_on(X), oracle_on(background))
    expected = compute_step_oracle(
        predict or model.predict,
        *endpoints,
        WEIGHTS,
        link=link,
        categorical=categorical,
        binary_features=binary_columns,
        grid=8001,
    )
    values = explanation.values
    assert np.abs(expected).max() > 100 * atol
    assert_allclose(values.toarray() if hasattr(values, "toarray") else values, expected, atol=atol)
    return explanation


def check_log_loss(model, X, y):
    """Compare each attribution of the log loss of `predict_proba` with the oracle."""
    explanation = uig.LossExplainer(model, X[BASELINES], loss="log_loss")(X[ROWS], y[ROWS])
    for row, label, values in zip(X[ROWS], y[ROWS], explanation.values, strict=True):

        def compute_loss(p, label=label):
            return -np.log(p[:, label])

        expected = compute_step_oracle(
            model.predict_proba,
            [row],
            X[BASELINES],
            link=compute_loss,
            binary_features=find_binary_columns(model, X),
            grid=8001,
        )
        assert_allclose(values, expected[0], atol=2e-5)
