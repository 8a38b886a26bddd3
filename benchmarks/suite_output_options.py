"""Scales, paired rows, standard errors, offsets and labels."""

import numpy as np
import pandas as pd
import shap
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPRegressor
from xgboost import XGBClassifier, XGBRegressor

import unifiedig as uig
from benchmarks.data import make_class_labels, make_synthetic_data
from benchmarks.harness import ResultRow, measure, measure_tree_shap, measure_uig

PAIRED_ROWS = 10_000
#: The loop of explainers runs on this many rows, and its time is scaled up.
LOOPED_ROWS = 50
X, Y = make_synthetic_data(2200)
BACKGROUND = X[:100]
ROWS = X[100:200]


def fit_model(model, y):
    return model.fit(X[200:], y[200:])


def measure_shap_probability(model):
    masker = shap.maskers.Independent(BACKGROUND, max_samples=len(BACKGROUND))
    explainer = shap.TreeExplainer(
        model, masker, model_output="probability", feature_perturbation="interventional", enable_experimental=True
    )
    return measure(lambda: explainer.shap_values(ROWS, check_additivity=False)).seconds


def benchmark_probabilities():
    for n_classes in (2, 10):
        for model in (XGBClassifier(n_jobs=1), LGBMClassifier(n_jobs=1, verbose=-1)):
            fit_model(model, make_class_labels(Y, n_classes))
            seconds = measure_uig(model, BACKGROUND, ROWS, output_scale="probability").seconds
            margin = measure_uig(model, BACKGROUND, ROWS).seconds
            # SHAP has no probabilities for a booster of several classes.
            others = {"SHAP": measure_shap_probability(model)} if n_classes == 2 else {}
            case = f"Probability, {type(model).__name__}, {n_classes} classes; 100 × 100"
            yield ResultRow(case, seconds, others, f"{seconds / margin:.1f}× its margin")
    forest = fit_model(RandomForestClassifier(min_samples_leaf=5, random_state=0), make_class_labels(Y, 2))
    seconds = measure_uig(forest, BACKGROUND, ROWS, output_scale="probability").seconds
    others = {"SHAP": measure_tree_shap(forest, BACKGROUND, ROWS).seconds}
    yield ResultRow("Probability, RandomForestClassifier; 100 × 100", seconds, others)


def iter_regressors():
    yield fit_model(Ridge(), Y)
    yield fit_model(LGBMRegressor(n_jobs=1, verbose=-1), Y)
    yield fit_model(XGBRegressor(n_jobs=1), Y)
    yield fit_model(MLPRegressor(hidden_layer_sizes=(32, 32), tol=0.1, random_state=0), Y)


def benchmark_paired_case(case, model, previous_rows, current_rows):
    """Time paired rows including explainer construction, since a paired background is rarely reused."""

    def explain_each_pair():
        return [
            uig.Explainer(model, previous_rows[k : k + 1], n_jobs=1)(current_rows[k : k + 1])
            for k in range(LOOPED_ROWS)
        ]

    seconds = measure(lambda: uig.Explainer(model, previous_rows, paired=True, n_jobs=1)(current_rows)).seconds
    shared = measure(lambda: uig.Explainer(model, previous_rows[:1], n_jobs=1)(current_rows)).seconds
    others = {"a loop of explainers": measure(explain_each_pair).seconds * PAIRED_ROWS / LOOPED_ROWS}
    return ResultRow(f"Paired, {case}; 10,000 rows", seconds, others, f"{seconds / shared:.1f}× one shared baseline")


def benchmark_paired_rows():
    current_rows, previous_rows = (make_synthetic_data(PAIRED_ROWS, seed=seed)[0] for seed in (1, 2))
    for model in iter_regressors():
        yield benchmark_paired_case(type(model).__name__, model, previous_rows, current_rows)
    row_labels = [f"customer {k}" for k in range(PAIRED_ROWS)]
    shuffled = pd.DataFrame(previous_rows, row_labels).sample(frac=1, random_state=0)
    yield benchmark_paired_case(
        "Ridge, by shuffled text labels", fit_model(Ridge(), Y), shuffled, pd.DataFrame(current_rows, row_labels)
    )


def benchmark_standard_errors():
    cases = [(model, "auto") for model in iter_regressors()]
    cases += [
        (fit_model(model, make_class_labels(Y, 2)), "probability")
        for model in (LogisticRegression(), XGBClassifier(n_jobs=1))
    ]
    for model, scale in cases:
        seconds = measure_uig(model, BACKGROUND, ROWS, output_scale=scale, standard_error=True).seconds
        plain = measure_uig(model, BACKGROUND, ROWS, output_scale=scale).seconds
        yield ResultRow(
            f"Standard errors, {type(model).__name__}; 100 × 100", seconds, note=f"{seconds / plain:.2f}× without"
        )


def benchmark_offsets():
    model = fit_model(XGBRegressor(objective="count:poisson", n_jobs=1), np.exp(Y / 6).round())
    explainer = uig.Explainer(model, BACKGROUND, n_jobs=1)
    seconds = measure(lambda: explainer(ROWS, offset=ROWS[:, 0])).seconds
    plain = measure(lambda: explainer(ROWS)).seconds
    yield ResultRow("Offset, Poisson XGBRegressor; 100 × 100", seconds, note=f"{seconds / plain:.2f}× without")


def benchmark_labels():
    y = X[:, :8] * X[:, 8:16] + Y[:, None] / 4 > 0
    model = fit_model(MultiOutputClassifier(LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1)), y)
    seconds = measure_uig(model, BACKGROUND, ROWS, output_scale="probability").seconds
    member_seconds = sum(
        measure_uig(member, BACKGROUND, ROWS, output_scale="probability").seconds for member in model.estimators_
    )
    others = {"SHAP on each": sum(map(measure_shap_probability, model.estimators_))}
    yield ResultRow(
        "Probability, 8 labels of LightGBM; 100 × 100",
        seconds,
        others,
        f"{seconds / member_seconds:.1f}× explaining each member",
    )


def run_suite():
    for part in (
        benchmark_probabilities,
        benchmark_paired_rows,
        benchmark_standard_errors,
        benchmark_offsets,
        benchmark_labels,
    ):
        yield from part()
