"""Tree models on numeric arrays."""

from functools import partial

import shap
import shapiq
from catboost import CatBoost, CatBoostRegressor, Pool
from lightgbm import LGBMModel, LGBMRegressor
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor, RandomForestRegressor
from xgboost import DMatrix, XGBModel, XGBRegressor

import unifiedig as uig
from benchmarks.data import load_doctor_visits, make_synthetic_data
from benchmarks.harness import ResultRow, build_shap_explainer, measure_interleaved, measure_pypi

MODELS = {
    "GradientBoosting, depth 3": lambda: GradientBoostingRegressor(random_state=0),
    "XGBoost": lambda: XGBRegressor(n_jobs=1),
    "LightGBM": lambda: LGBMRegressor(n_jobs=1, verbose=-1),
    "RandomForest, 20 full trees": lambda: RandomForestRegressor(20, random_state=0),
    "HistGradientBoosting": lambda: HistGradientBoostingRegressor(random_state=0),
    "CatBoost": lambda: CatBoostRegressor(iterations=300, verbose=0, allow_writing_files=False, thread_count=1),
}
UNSUPPORTED_BY_PYPI = "HistGradientBoosting", "CatBoost"
#: Enough to spread the tables that a library prepares for its own contributions.
MANY_ROWS = 1000


def build_explainer(model, background):
    return uig.Explainer(model, background, n_jobs=1)


def get_built_in_shap(model):
    """Return path-dependent TreeSHAP, which takes no background: the library's implementation, or else SHAP's."""
    if isinstance(model, XGBModel):
        return lambda X: model.get_booster().predict(DMatrix(X, nthread=1, enable_categorical=True), pred_contribs=True)
    if isinstance(model, LGBMModel):
        return partial(model.predict, pred_contrib=True)
    if isinstance(model, CatBoost):
        categorical = model.get_cat_feature_indices()
        return lambda X: model.get_feature_importance(
            Pool(X, cat_features=categorical), type="ShapValues", thread_count=1
        )
    return partial(shap.TreeExplainer(model, enable_experimental=True).shap_values, check_additivity=False)


def compare_with_built_in(case, model, X):
    peers = {"built-in": get_built_in_shap(model), "SHAP at 100 baselines": build_shap_explainer(model, X[-100:])}
    calls = {baseline_count: build_explainer(model, X[-baseline_count:]) for baseline_count in (100, 16)}
    seconds = measure_interleaved(calls | peers, X[:MANY_ROWS])
    for baseline_count in calls:
        peer_seconds = {name: seconds[name] for name in peers}
        yield ResultRow(f"{case}; {MANY_ROWS:,} × {baseline_count}", seconds[baseline_count], peer_seconds)


def compare_with_peers(case, model, background, X, with_pypi):
    """Compare with the methods that also use a background."""
    shapiq_explainer = shapiq.TreeExplainer(
        model, mode="interventional", reference_dataset=background, backend="shapiq"
    )
    calls = {
        "ours": build_explainer(model, background),
        "SHAP": build_shap_explainer(model, background),
        "shapiq": shapiq_explainer.explain_X,
    }
    others = measure_interleaved(calls, X)
    if with_pypi:
        others["PyPI"] = measure_pypi(model, background, X).seconds
    return ResultRow(f"{case}; {len(X):,} × {len(background)}", others.pop("ours"), others)


def run_suite():
    data = {
        "continuous": make_synthetic_data(2200),
        "12 of 20 features 0/1": make_synthetic_data(2200, n_binary=12),
        "all 0/1": make_synthetic_data(2200, n_binary=20),
        "doctor visits": load_doctor_visits(),
    }
    for label, (X, y) in data.items():
        for name, make_model in MODELS.items():
            if name == "HistGradientBoosting" and label != "continuous":
                continue
            model = make_model().fit(X[200:], y[200:])
            case = f"{name}; {label}"
            yield compare_with_peers(case, model, X[:100], X[100:200], name not in UNSUPPORTED_BY_PYPI)
            if label == "continuous":
                yield compare_with_peers(case, model, X[:1], X[200:], name not in UNSUPPORTED_BY_PYPI)
                yield from compare_with_built_in(case, model, X)
