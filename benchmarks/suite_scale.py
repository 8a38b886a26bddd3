"""Start-up, cores, memory and growth."""

import os
import pickle
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.ensemble import GradientBoostingRegressor
from xgboost import XGBRegressor

import unifiedig as uig
from benchmarks.data import make_synthetic_data
from benchmarks.harness import ResultRow, measure_uig

FIRST_CALL = """
import pickle, sys, time
model, X = pickle.load(sys.stdin.buffer)
start = time.perf_counter()
import unifiedig as uig
uig.Explainer(model, X)(X)
print(time.perf_counter() - start)
"""


def measure_first_call(python, model, X):
    job = pickle.dumps((model, X))
    return min(float(subprocess.check_output([python, "-c", FIRST_CALL], input=job)) for _ in range(3))


def measure_jobs(jobs, clock):
    """Return the minimum time of each (explainer, X), interleaved so that system load affects all equally."""
    times = np.empty((7, len(jobs)))
    for repetition, k in np.ndindex(times.shape):
        explainer, X = jobs[k]
        start = clock()
        explainer(X)
        times[repetition, k] = clock() - start
    return times.min(axis=0)


def benchmark_long_job(model, background, X):
    explainer = uig.Explainer(model, background, n_jobs=2)
    tracemalloc.start()
    start = time.perf_counter()
    result = explainer(X)
    seconds = time.perf_counter() - start
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    result_bytes = sum(
        part.nbytes for part in (result.values, result.data, result.base_values, result.completeness_error)
    )
    return ResultRow(
        f"GradientBoosting, {len(X):,} × {len(background)}, two cores",
        seconds,
        note=f"{(peak - result_bytes) / 1e6:.0f} MB beyond the result",
    )


def run_suite():
    X, y = make_synthetic_data(1_000_000)
    train = X[:2000], y[:2000]
    shallow = GradientBoostingRegressor(random_state=0).fit(*train)
    boosted = XGBRegressor(n_jobs=1).fit(*train)
    interpreters = sys.executable, os.environ["PEER_PYTHON"]
    startup_seconds = [measure_first_call(python, shallow, X[:10]) for python in interpreters]
    yield ResultRow(
        "Import and first call", startup_seconds[0], {"PyPI": startup_seconds[1]}, "wall time, compiled code cached"
    )

    frame = pd.DataFrame(X[:2000]).add_prefix("x")
    for model in (XGBRegressor(n_jobs=1), LGBMRegressor(n_jobs=1, verbose=-1)):
        yield ResultRow(
            f"{type(model).__name__}, one row of a frame × 100",
            measure_uig(model.fit(frame, y[:2000]), frame[:100], frame[-1:]).seconds,
        )

    jobs = [(uig.Explainer(boosted, X[:100], n_jobs=job_count), X[:3000]) for job_count in (1, 2)]
    serial_seconds, parallel_seconds = measure_jobs(jobs, time.perf_counter)
    yield ResultRow("XGBoost, 3,000 × 100 on two cores", parallel_seconds, {"one core": serial_seconds}, "wall time")

    many_trees = XGBRegressor(n_jobs=1, n_estimators=1000, learning_rate=0.03).fit(*train)
    sizes = [(boosted, 300, 100), (boosted, 3000, 100), (boosted, 300, 1000), (many_trees, 300, 100)]
    jobs = [
        (uig.Explainer(model, X[:baseline_count], n_jobs=1), X[-row_count:])
        for model, row_count, baseline_count in sizes
    ]
    base_seconds, *scaled_seconds = measure_jobs(jobs, time.process_time)
    for description, seconds in zip(["rows", "baselines", "trees"], scaled_seconds, strict=True):
        yield ResultRow(
            f"XGBoost, 300 × 100 with ten times the {description}",
            seconds,
            note=f"{seconds / base_seconds:.1f}× the time",
        )
    for n_rows in (100_000, 1_000_000):
        yield benchmark_long_job(shallow, X[:100], X[:n_rows])
