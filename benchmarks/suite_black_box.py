"""Black boxes beside SHAP's permutation explainer, for each row.

Both call the same function on arrays. The errors are the mean and the largest relative L1 distance of a row from the
exact solver's values.
"""

import lightgbm
import numpy as np
import shap
import xgboost
from sklearn.ensemble import VotingRegressor
from sklearn.neural_network import MLPRegressor

import unifiedig as uig
from benchmarks.data import TABLES, Table, fit_booster, make_synthetic_data
from benchmarks.harness import ResultRow, measure_interleaved

ROW_COUNT = 10
TABLE_BASELINE_COUNT = 100
SYNTHETIC_BASELINE_COUNT = 50
#: A table with more than `MAX_FEATURE_COUNT` columns keeps the `SELECTED_FEATURE_COUNT` most important ones.
MAX_FEATURE_COUNT = 13
SELECTED_FEATURE_COUNT = 12


def compare_methods(case, predict, background, rows, expected, **options):
    explainer = uig.Explainer(predict, background, fallback="black_box", **options)
    permutation = shap.PermutationExplainer(predict, background)
    calls = {
        "together": explainer,
        "one by one": lambda X: [explainer(row[None]) for row in X],
        "SHAP": lambda X: permutation(X, silent=True),
    }
    seconds = {name: total / len(rows) for name, total in measure_interleaved(calls, rows).items()}
    explanation = explainer(rows)
    errors = np.abs(explanation.values - expected).sum(axis=1) / np.abs(expected).sum(axis=1)
    note = (
        f"{seconds['SHAP'] / seconds['one by one']:.1f}× with one row in a call; error {errors.mean():.1%}, "
        f"at most {errors.max():.1%}, estimated {explanation.integration_error.mean():.1%}"
    )
    case = f"{case}, {rows.shape[1]} features; {len(rows)} × {len(background)}"
    return ResultRow(case, seconds["together"], {"SHAP": seconds["SHAP"]}, note)


def benchmark_table(name):
    table = TABLES[name]()
    model, X = fit_booster("LightGBM", table)
    if X.shape[1] > MAX_FEATURE_COUNT:
        selected = np.sort(np.argsort(-model.feature_importances_)[:SELECTED_FEATURE_COUNT])
        model, X = fit_booster("LightGBM", Table(X.iloc[:, selected], table.y))
    background, rows = slice(TABLE_BASELINE_COUNT), slice(-ROW_COUNT, None)
    expected = uig.Explainer(model, X[background])(X[rows]).values

    categorical = X.select_dtypes("category")
    codes = X.assign(**{name: column.cat.codes.where(column.notna()) for name, column in categorical.items()})
    points = codes.to_numpy(float)
    return compare_methods(
        f"LightGBM, {name}",
        lambda X: model.booster_.predict(X, raw_score=True, num_threads=1),
        points[background],
        points[rows],
        expected,
        categorical_features=X.columns.get_indexer(categorical.columns).tolist(),
    )


def benchmark_synthetic(name, model, feature_count):
    X, y = make_synthetic_data(3000, feature_count)
    background, rows, training = np.split(X, [SYNTHETIC_BASELINE_COUNT, SYNTHETIC_BASELINE_COUNT + ROW_COUNT])
    model.fit(training, y[-len(training) :])
    return compare_methods(
        f"{name}, normal", model.predict, background, rows, uig.Explainer(model, background)(rows).values
    )


def run_suite():
    yield from map(benchmark_table, TABLES)
    booster = lightgbm.LGBMRegressor(verbose=-1, n_jobs=1)
    network = MLPRegressor(hidden_layer_sizes=(64, 64), max_iter=40, random_state=0)
    models = {
        "LightGBM": booster,
        "XGBoost": xgboost.XGBRegressor(n_jobs=1),
        "MLP": network,
        "LightGBM plus MLP": VotingRegressor([("booster", booster), ("network", network)]),
    }
    for feature_count in 10, 20:
        for name, model in models.items():
            yield benchmark_synthetic(name, model, feature_count)
