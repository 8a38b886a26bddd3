"""Every family at every size.

No kernel was tuned on these data or models. A cell holds our time and the best peer's time over it.
"""

import warnings

import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model, neural_network, svm
from sklearn.datasets import make_friedman1
from xgboost import XGBClassifier, XGBRegressor

from benchmarks.data import make_class_labels
from benchmarks.harness import ResultRow, build_shap_explainer, measure, run_in_peer_environment

#: Rows, baselines and the variant of the model.
COLUMNS = {
    "1 × 1": (1, 1, "plain"),
    "100 × 100": (100, 100, "plain"),
    "frames": (100, 100, "frames"),
    "10,000 × 10": (10_000, 10, "plain"),
    "10 × 2,000": (10, 2000, "plain"),
    "1,000 features": (50, 50, "wide"),
    "10 classes": (50, 50, "classes"),
    "build + 10 × 100": (10, 100, "plain"),
}
#: A peer's cost is linear in the rows, so past about this many seconds it is timed on fewer and scaled up.
TIMEOUT_SECONDS = 0.5
_QUIET = {"verbose": 0, "allow_writing_files": False, "thread_count": 1, "border_count": 64}
_NET = {"max_iter": 30, "random_state": 1}
#: A regressor, a classifier or None, their parameters, and the options that the PyPI package needs.
FAMILIES = {
    "Linear": (linear_model.Ridge, linear_model.LogisticRegression, {}, {}),
    "GradientBoosting": (
        ensemble.GradientBoostingRegressor,
        ensemble.GradientBoostingClassifier,
        {"n_estimators": 60, "max_depth": 4, "max_features": 12},
        {},
    ),
    "HistGradientBoosting": (
        ensemble.HistGradientBoostingRegressor,
        ensemble.HistGradientBoostingClassifier,
        {"max_iter": 60, "max_bins": 64},
        None,
    ),
    "XGBoost": (XGBRegressor, XGBClassifier, {"n_estimators": 60, "max_depth": 5, "max_bin": 64, "n_jobs": 1}, {}),
    "LightGBM": (LGBMRegressor, LGBMClassifier, {"n_estimators": 60, "max_bin": 64, "n_jobs": 1, "verbose": -1}, {}),
    "CatBoost": (CatBoostRegressor, CatBoostClassifier, {"iterations": 100, **_QUIET}, None),
    "ExtraTrees": (ensemble.ExtraTreesRegressor, None, {"n_estimators": 30, "max_features": 12}, {}),
    "MLP (80)": (neural_network.MLPRegressor, neural_network.MLPClassifier, {"hidden_layer_sizes": [80], **_NET}, {}),
    "ReLU MLP (48, 24)": (
        neural_network.MLPRegressor,
        neural_network.MLPClassifier,
        {"hidden_layer_sizes": [48, 24], **_NET},
        {},
    ),
    "RBF SVR": (svm.SVR, None, {"epsilon": 1.5}, {"fallback": "finite_difference"}),
}


def iter_cases(regressor, classifier, parameters):
    fitted = {}
    for column, (n_rows, n_baselines, variant) in COLUMNS.items():
        if variant == "classes" and classifier is None:
            continue
        X, y = make_friedman1(*((1000, 1000) if variant == "wide" else (12_000, 12)), noise=1, random_state=7)
        X = pd.DataFrame(X).add_prefix("x") if variant == "frames" else X
        if variant not in fitted:
            kind, target = (
                (classifier, make_class_labels(y, 10)) if variant == "classes" else (regressor, (y - y.mean()) / 2)
            )
            with warnings.catch_warnings(action="ignore"):
                fitted[variant] = kind(**parameters).fit(X[:1000], target[:1000])
        yield column, fitted[variant], X[:n_baselines], X[-n_rows:]


def measure_seconds(build, column, X):
    """Time the function of X that `build` returns."""
    call = (lambda rows: build()(rows)) if column.startswith("build") else build()
    if len(X) > 10 or (len(X) > 1 and not column.startswith("build")):
        first = measure(lambda: call(X[:1]), 0).seconds
        few = min(len(X), max(1, int(TIMEOUT_SECONDS / first)))
        if few < len(X) and (part := measure(lambda: call(X[:few]), 0).seconds) > TIMEOUT_SECONDS / 4:
            return part * len(X) / few
    return measure(lambda: call(X), 0.2).seconds


def time_pypi(jobs, options):
    import unifiedig as uig

    def measure_job(column, model, background, X):
        return measure_seconds(lambda: uig.Explainer(model, background, **options), column, X)

    # Its finite differences take minutes for one row of the widest case.
    return [None if options and job[3].shape[1] > 100 else measure_job(*job) for job in jobs]


def run_suite():
    import unifiedig as uig

    for family, (regressor, classifier, parameters, options) in FAMILIES.items():
        jobs = list(iter_cases(regressor, classifier, parameters))
        pypi_times = [None] * len(jobs) if options is None else run_in_peer_environment(time_pypi, jobs, options)
        for (column, model, background, X), pypi_seconds in zip(jobs, pypi_times, strict=True):
            others = {"PyPI": pypi_seconds} if pypi_seconds else {}
            # SHAP has no exact explainer for the smooth models, and fails on these two with several classes.
            fails = column == "10 classes" and family in ("GradientBoosting", "CatBoost")
            if not (fails or family.startswith(("MLP", "ReLU", "RBF"))):
                others["SHAP"] = measure_seconds(lambda m=model, b=background: build_shap_explainer(m, b), column, X)

            def build(model=model, background=background):
                return uig.Explainer(model, background, n_jobs=1)

            explain = (lambda rows: build()(rows)) if column.startswith("build") else build()
            yield ResultRow(family, measure(lambda e=explain, x=X: e(x), 0.2).seconds, others, column=column)
