"""Interactions of 256 rows at 16 baselines."""

from functools import partial

from xgboost import DMatrix, XGBClassifier, XGBRegressor

import unifiedig as uig
from benchmarks.data import make_class_labels, make_synthetic_data
from benchmarks.harness import ResultRow, measure, measure_interleaved

BASELINE_COUNT = 16
ROW_COUNT = 256


def predict_interactions(model, rows):
    return model.get_booster().predict(DMatrix(rows, nthread=1), pred_interactions=True)


def run_suite():
    for feature_count in (12, 24):
        X, y = make_synthetic_data(n_features=feature_count)
        background, rows = X[:BASELINE_COUNT], X[-ROW_COUNT:]
        model = XGBRegressor(n_jobs=1).fit(X, y)
        explainer = uig.Explainer(model, background, n_jobs=1)
        calls = {
            "all": lambda rows, explainer=explainer: explainer.compute_interactions(rows).values,
            "selected": partial(explainer.compute_interactions, features=[0, 1]),
            "native": partial(predict_interactions, model),
        }
        seconds = measure_interleaved(calls, rows, budget=1.0)
        case = f"XGBoost, {feature_count} features"
        yield ResultRow(case, seconds["all"], {"pred_interactions": seconds["native"]})
        yield ResultRow(f"{case}, 2 held", seconds["selected"], {"pred_interactions": seconds["native"]})

        classifier = XGBClassifier(n_jobs=1).fit(X, make_class_labels(y, 2))
        explainer = uig.Explainer(classifier, background, output_scale="probability", n_jobs=1)
        timing = measure(partial(explainer.compute_interactions, rows))
        yield ResultRow(f"{case}, probability", timing.seconds, note="XGBoost has no interactions on this scale")
