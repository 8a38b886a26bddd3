"""The numerical search for discontinuities, both packages at the default grid."""

import numpy as np
from catboost import CatBoostRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier

import unifiedig as uig
from benchmarks.data import make_class_labels, make_synthetic_data
from benchmarks.harness import ResultRow, measure_pypi, measure_uig


class Opaque:
    """Hides a model's type, so that no exact solver is selected."""

    def __init__(self, model):
        for name in ("predict", "predict_proba", "classes_"):
            if hasattr(model, name) and (name == "predict" or hasattr(model, "predict_proba")):
                setattr(self, name, getattr(model, name))


def compare_methods(case, model, background, X, **options):
    options["fallback"] = "tree_numeric"
    exact = uig.Explainer(model, background, **options)(X).values
    timings = measure_uig(Opaque(model), background, X, **options), measure_pypi(model, background, X, **options)
    uig_error, peer_error = (np.abs(timing.result - exact).sum() / np.abs(exact).sum() for timing in timings)
    return ResultRow(
        case, timings[0].seconds, {"PyPI": timings[1].seconds}, f"error {uig_error:.2%}; PyPI {peer_error:.2%}"
    )


def run_suite():
    for label, n_binary in ("continuous", 0), ("12 of 20 features 0/1", 12):
        X, y = make_synthetic_data(2020, n_binary=n_binary)
        endpoints, training = (X[:8], X[8:16]), (X[20:], y[20:])
        yield compare_methods(
            f"HistGradientBoosting; {label}", HistGradientBoostingRegressor().fit(*training), *endpoints
        )
        model = CatBoostRegressor(iterations=300, verbose=0, allow_writing_files=False, thread_count=1)
        yield compare_methods(f"CatBoost; {label}", model.fit(*training), *endpoints)
        model = RandomForestClassifier(random_state=0).fit(X[20:], make_class_labels(y[20:], 2))
        yield compare_methods(f"RandomForestClassifier; {label}", model, *endpoints, probability_floor=1e-3)
