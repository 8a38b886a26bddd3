"""A default XGBoost on a GPU, by the wall clock. The peer is its own contributions on the same device."""

import numpy as np
import xgboost

import unifiedig as uig
from benchmarks.data import make_synthetic_data
from benchmarks.gpu_harness import DEVICE, IS_GPU, measure_on_device
from benchmarks.harness import ResultRow

TRAINING_ROW_COUNT = 100_000 if IS_GPU else 1000
#: (rows, baselines)
SIZES = [(10_000, 100), (100_000, 100), (10_000, 10_000)] if IS_GPU else [(100, 10)]
#: This many rows are also explained on the CPU.
CHECKED_ROW_COUNT = 10


def benchmark_size(booster, X, background):
    explanation = measure_on_device(lambda: uig.Explainer(booster, background, device=DEVICE)(X).values)
    contributions = measure_on_device(lambda: booster.predict(xgboost.DMatrix(X), pred_contribs=True))
    expected = uig.Explainer(booster, background)(X[:CHECKED_ROW_COUNT]).values
    difference = np.abs(explanation.result[:CHECKED_ROW_COUNT] - expected).max()
    return ResultRow(
        f"{len(X):,} × {len(background):,}, with construction",
        explanation.seconds,
        {"built-in": contributions.seconds},
        f"differs from the CPU by {difference:.0e}",
    )


def run_suite():
    X, y = make_synthetic_data(TRAINING_ROW_COUNT)
    booster = xgboost.XGBRegressor(device=DEVICE).fit(X, y).get_booster()
    for row_count, baseline_count in SIZES:
        yield benchmark_size(booster, X[:row_count], X[-baseline_count:])
