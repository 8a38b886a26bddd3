"""scikit-learn MLPs with two hidden layers on real tables: 100 rows and 50 baselines."""

import warnings

import numpy as np
import pandas as pd
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks.data import TABLES
from benchmarks.suite_smooth import compare_methods

TRAINING_ROW_COUNT = 3000


def benchmark_table(name, activation):
    """Fit on standardized numbers and one-hot categories."""
    X, y = TABLES[name]()
    numbers = X.select_dtypes("number")
    standardized = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    points = np.hstack([standardized, pd.get_dummies(X.select_dtypes("category"), dtype=float)])
    model_type = MLPClassifier if y.dtype == bool else MLPRegressor
    model = model_type(hidden_layer_sizes=(64, 64), activation=activation, max_iter=20, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        model.fit(points[-TRAINING_ROW_COUNT:], y[-TRAINING_ROW_COUNT:])
    return compare_methods(
        f"{activation} (64, 64), {name}, {points.shape[1]} columns", model, points[:50], points[50:150]
    )


def run_suite():
    for name in TABLES:
        yield benchmark_table(name, "relu")
    for name in "credit", "wages":
        yield benchmark_table(name, "tanh")
