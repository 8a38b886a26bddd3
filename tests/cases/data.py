"""Small tables and models for the tests that need only the core dependencies."""

import numpy as np
import pandas as pd

NAMES = ["age", "rows", "weights", "is_new"]


def make_table(n=200, seed=0):
    """A frame with a continuous, a rounded, an integer and a 0/1 column, and a target with an interaction."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=n), rng.normal(size=n).round(1), rng.integers(0, 5, n), rng.integers(0, 2, n)]
    y = X @ [1, -2, 0.5, 1] + X[:, 2] * X[:, 3] + np.sin(2 * X[:, 0]) + rng.normal(size=n) / 4
    return pd.DataFrame(X, columns=NAMES), y


def make_labels(y, names):
    return np.asarray(names)[np.digitize(y, np.quantile(y, np.arange(1, len(names)) / len(names)))]
