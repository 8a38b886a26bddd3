"""One request, with its `to_dict()`, against the library's own call on a one-row frame.

Every request is a different row, and the figures are medians of CPU time. The last rows time a new process.
"""

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from catboost import Pool
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import DMatrix

import unifiedig as uig
from benchmarks.data import BOOSTERS, TABLES, fit_booster
from benchmarks.harness import ResultRow

BASELINE_COUNT = 100
#: The size of the background from which `n_baselines` selects.
BACKGROUND_ROW_COUNT = 2000
REQUEST_COUNT = 1000
#: For CatBoost and pipelines, whose requests and peers take several times as long.
SLOW_REQUEST_COUNT = 250
WARM_UP_COUNT = 25
#: The calls take turns in runs of this many requests, so that system load affects all of them equally.
RUN_LENGTH = 25
#: Prints the CPU time of creating or loading an explainer, and of its first request.
STARTUP_SCRIPT = """
import sys, time
import lightgbm, pandas, unifiedig as uig

model = lightgbm.Booster(model_file="model.txt")
rows = pandas.read_parquet("rows.parquet")
start = time.process_time()
if sys.argv[1] == "load":
    explainer = uig.load_explainer("explainer.uig", model)
else:
    explainer = uig.Explainer(model, rows[:-1], output_scale=sys.argv[1])
ready = time.process_time()
explainer(rows[-1:]).to_dict()
print(ready - start, time.process_time() - ready)
"""


def create_contributions_call(library: str, model: Any) -> Callable[[pd.DataFrame], Any]:
    """Return the library's own call for the contributions of a frame."""
    if library == "LightGBM":
        return lambda row: model.predict(row, pred_contrib=True)
    if library == "XGBoost":
        booster = model.get_booster()
        return lambda row: booster.predict(DMatrix(row, enable_categorical=True), pred_contribs=True)
    indices = model.get_cat_feature_indices()
    return lambda row: model.get_feature_importance(Pool(row, cat_features=indices), "ShapValues", thread_count=1)


def fit_pipeline(frame: pd.DataFrame, y: np.ndarray, classifier: Any) -> Any:
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), frame.select_dtypes("number").columns.tolist()),
        (OneHotEncoder(handle_unknown="ignore"), frame.select_dtypes("category").columns.tolist()),
    )
    return make_pipeline(steps, classifier).fit(frame, y)


def create_requests(frame: pd.DataFrame, request_count: int) -> dict[str, list[Any]]:
    """Return the same rows as dicts, with None for a missing value as in JSON, and as one-row frames."""
    rows = frame[-(WARM_UP_COUNT + request_count) :]
    return {
        "dict": rows.astype(object).where(rows.notna(), None).to_dict("records"),
        "frame": [rows[index : index + 1] for index in range(len(rows))],
    }


def measure_requests(calls: dict[str, tuple[Callable[[Any], Any], list[Any]]]) -> dict[str, np.ndarray]:
    """Return the CPU time of each call on each of its requests, after the warm-up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    with warnings.catch_warnings(action="ignore"):
        for run_start in range(0, max(len(requests) for _, requests in calls.values()), RUN_LENGTH):
            for name, (call, requests) in calls.items():
                for request in requests[run_start : run_start + RUN_LENGTH]:
                    start = time.process_time()
                    call(request)
                    times[name].append(time.process_time() - start)
    return {name: np.array(samples[WARM_UP_COUNT:]) for name, samples in times.items()}


def compare_requests(
    label: str, model: Any, frame: pd.DataFrame, peer_name: str, peer: Callable[[Any], Any], request_count: int
) -> Iterator[ResultRow]:
    requests = create_requests(frame, request_count)
    margin = uig.Explainer(model, frame[:BASELINE_COUNT])
    probability = uig.Explainer(model, frame[:BASELINE_COUNT], output_scale="probability")
    selected = uig.Explainer(model, frame[:BACKGROUND_ROW_COUNT], n_baselines=BASELINE_COUNT)
    calls = {
        "margin; dict": (create_handler(margin), requests["dict"]),
        "margin; frame": (create_handler(margin), requests["frame"]),
        "probability; dict": (create_handler(probability), requests["dict"]),
        "probability; frame": (create_handler(probability), requests["frame"]),
        f"margin, n_baselines={BASELINE_COUNT}; dict": (create_handler(selected), requests["dict"]),
    }
    times = measure_requests({**calls, peer_name: (peer, requests["frame"])})
    for name in calls:
        median, p99 = np.quantile(times[name], [0.5, 0.99])
        others = {peer_name: float(np.median(times[peer_name]))}
        yield ResultRow(f"{label}; {name}", median, others, f"p99 is {p99 / median:.1f}× the median")


def create_handler(explainer: uig.Explainer) -> Callable[[Any], Any]:
    return lambda request: explainer(request).to_dict()


def measure_startup(model: LGBMClassifier, frame: pd.DataFrame) -> Iterator[ResultRow]:
    """Time the first call with an empty kernel cache, and `load_explainer` with an empty and a filled one."""
    with TemporaryDirectory() as directory:
        model.booster_.save_model(Path(directory, "model.txt"))
        frame[: BASELINE_COUNT + 1].to_parquet(Path(directory, "rows.parquet"))
        uig.Explainer(model, frame[:BASELINE_COUNT], output_scale="probability").save(Path(directory, "explainer.uig"))

        def run_process(mode: str) -> list[float]:
            environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(directory, mode))}
            command = [sys.executable, "-c", STARTUP_SCRIPT, mode]
            return list(map(float, subprocess.check_output(command, cwd=directory, env=environment).split()))

        for output_scale in "margin", "probability":
            yield ResultRow(f"LightGBM; first call, empty cache; {output_scale}", sum(run_process(output_scale)))
        for cache_state in "empty", "filled":
            load_seconds, request_seconds = run_process("load")
            note = f"the first request then takes {request_seconds * 1e3:.0f} ms"
            yield ResultRow(f"LightGBM; load_explainer, {cache_state} cache; probability", load_seconds, note=note)


def run_suite() -> Iterator[ResultRow]:
    for table_name in "flights", "credit":
        table = TABLES[table_name]()
        for library in BOOSTERS:
            model, frame = fit_booster(library, table)
            contributions = create_contributions_call(library, model)
            count = SLOW_REQUEST_COUNT if library == "CatBoost" else REQUEST_COUNT
            yield from compare_requests(f"{library}; {table_name}", model, frame, "contributions", contributions, count)
        for classifier in LogisticRegression(max_iter=1000), LGBMClassifier(n_jobs=1, verbose=-1):
            pipeline = fit_pipeline(*table, classifier)
            label = f"Pipeline, {type(classifier).__name__}; {table_name}"
            yield from compare_requests(label, pipeline, table.X, "predict", pipeline.predict, SLOW_REQUEST_COUNT)
    yield from measure_startup(*fit_booster("LightGBM", TABLES["flights"]()))
