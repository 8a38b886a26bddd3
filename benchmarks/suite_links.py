"""Trees under a link or a loss."""

import numpy as np
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, RandomForestRegressor
from xgboost import XGBClassifier, XGBRegressor

import unifiedig as uig
from benchmarks.data import (
    BOOSTERS,
    TABLES,
    Table,
    fit_booster,
    load_doctor_visits,
    make_class_labels,
    make_synthetic_data,
)
from benchmarks.harness import ResultRow, measure, measure_interleaved, measure_pypi, measure_uig

POISSON = {
    "XGBoost": lambda: XGBRegressor(objective="count:poisson", n_jobs=1),
    "LightGBM": lambda: LGBMRegressor(objective="poisson", n_jobs=1, verbose=-1),
    "HistGradientBoosting": lambda: HistGradientBoostingRegressor(loss="poisson", random_state=0),
    "CatBoost": lambda: CatBoostRegressor(
        loss_function="Poisson", iterations=300, verbose=0, allow_writing_files=False, thread_count=1
    ),
}
BASELINE_COUNT = 100
ROW_COUNT = 128


def compare_with_identity_link(case, seconds, identity_seconds):
    return ResultRow(case, seconds, note=f"{seconds / identity_seconds:.1f}× the same trees without it")


def benchmark_loss(case, model, background, X, y, name):
    explainer = uig.LossExplainer(model, background, loss=name, n_jobs=1)
    return compare_with_identity_link(
        case, measure(lambda: explainer(X, y)).seconds, measure_uig(model, background, X).seconds
    )


def benchmark_probability(case, model, X):
    explainers = {
        scale: uig.Explainer(model, X[:BASELINE_COUNT], output_scale=scale, n_jobs=1)
        for scale in ("probability", "margin")
    }
    seconds = measure_interleaved(explainers, X[BASELINE_COUNT : BASELINE_COUNT + ROW_COUNT], budget=0.4)
    return compare_with_identity_link(
        f"{case}; {ROW_COUNT} × {BASELINE_COUNT}", seconds["probability"], seconds["margin"]
    )


def benchmark_real_tables():
    """Time default classifiers. A numeric target is split at its median."""
    for name, load_table in TABLES.items():
        X, y = load_table()
        table = Table(X, y if y.dtype == bool else y > np.median(y))
        for library in BOOSTERS:
            yield benchmark_probability(f"{library}, probability; {name}", *fit_booster(library, table))


def benchmark_synthetic_probabilities():
    for binary_count, class_count in (0, 2), (12, 2), (0, 10), (12, 10):
        X, y = make_synthetic_data(2200, n_binary=binary_count)
        model = LGBMClassifier(n_jobs=1, verbose=-1).fit(X, make_class_labels(y, class_count))
        case = f"LightGBM, {class_count} classes; {binary_count} binary features of {X.shape[1]}"
        yield benchmark_probability(case, model, X)


def run_suite():
    yield from benchmark_real_tables()
    yield from benchmark_synthetic_probabilities()
    X, y = make_synthetic_data(2200)
    background, rows = X[:100], X[100:200]
    for n_classes in (2, 3):
        forest = RandomForestClassifier(random_state=0).fit(X[200:], make_class_labels(y, n_classes)[200:])
        peer = measure_pypi(forest, background[:20], rows[:5], fallback="tree_numeric", probability_floor=1e-3)
        timing = measure_uig(forest, background[:20], rows[:5], probability_floor=1e-3)
        yield ResultRow(f"RandomForestClassifier, {n_classes} classes; 5 × 20", timing.seconds, {"PyPI": peer.seconds})
    labels = make_class_labels(y, 2)[200:]
    forest = RandomForestClassifier(random_state=0).fit(X[200:], labels)
    regressor = RandomForestRegressor(max_features="sqrt", random_state=0).fit(X[200:], labels)
    seconds = measure_uig(forest, background, rows, output_scale="probability").seconds
    ratio = seconds / measure_uig(regressor, background, rows).seconds
    yield ResultRow("RandomForestClassifier, probability", seconds, note=f"{ratio:.1f}× a regressor on its labels")
    for label, (data, counts) in {
        "continuous": (X, np.exp(y / 6).round()),
        "doctor visits": load_doctor_visits(),
    }.items():
        for name, make_model in POISSON.items():
            case = (make_model().fit(data[200:], counts[200:]), data[:100], data[100:200])
            yield compare_with_identity_link(
                f"{name}, Poisson; {label}",
                measure_uig(*case).seconds,
                measure_uig(*case, output_scale="margin").seconds,
            )
    regressor = LGBMRegressor(n_jobs=1, verbose=-1).fit(X[200:], y[200:])
    yield benchmark_loss("LightGBM, squared error", regressor, background, rows, y[100:200], "squared_error")
    for n_classes in (2, 5, 10):
        labels = make_class_labels(y, n_classes)
        model = XGBClassifier(n_jobs=1).fit(X[200:], labels[200:])
        yield benchmark_loss(
            f"XGBoost, log loss, {n_classes} classes", model, background, rows, labels[100:200], "log_loss"
        )
