"""Seeded pipelines with a custom transformer, and their Integrated Gradients in closed form.

Each model is linear or constant between known hyperplanes. The reference evaluates the pipeline's own `predict`
between consecutive crossings, and splits each jump among the features in proportion to ``normal * (row - baseline)``.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

FEATURE_NAMES = ["a", "b", "c", "d"]
AXES = np.eye(len(FEATURE_NAMES))
LOW = 1.0
HIGH = 5.0
TRAINING_ROW_COUNT = 600

#: A normal and an offset: the points with ``normal @ x == offset``.
type Hyperplane = tuple[np.ndarray, float]


class Transform(NamedTuple):
    function: Callable[[pd.DataFrame], pd.DataFrame]
    #: Where the output is discontinuous.
    discontinuities: list[Hyperplane]
    #: Maps the name of a continuous output column and a threshold on it to a hyperplane.
    get_level_set: Callable[[str, float], Hyperplane]


def get_axis_plane(name, threshold):
    return AXES[FEATURE_NAMES.index(name)], threshold


def make_conjunction(rng, names):
    thresholds = rng.uniform(2.2, 3.8, len(names))
    signs = rng.choice([-1, 1], len(names))
    return Transform(
        lambda X: X.assign(rule=((X[names].to_numpy() - thresholds) * signs > 0).all(axis=1)),
        list(map(get_axis_plane, names, thresholds)),
        get_axis_plane,
    )


def make_band(rng):
    low, threshold = rng.uniform(2.2, 3.8, 2)
    high = low + 0.2
    return Transform(
        lambda X: X.assign(rule=X.a.between(low, high) & (X.b < threshold)),
        list(map(get_axis_plane, "aab", [low, high, threshold])),
        get_axis_plane,
    )


def make_comparison(rng):
    threshold = rng.uniform(2.2, 3.8)
    return Transform(
        lambda X: X.assign(rule=(X.a > X.b) & (X.c < threshold)),
        [(AXES[0] - AXES[1], 0.0), get_axis_plane("c", threshold)],
        get_axis_plane,
    )


def make_tangent(rng):
    scale = rng.uniform(3.5, 4.5)
    return Transform(
        lambda X: X.assign(a=np.tan(X.a / scale), c=np.tan(X.c / scale)),
        [],
        lambda name, level: get_axis_plane(name, scale * np.arctan(level) if name in "ac" else level),
    )


def make_ratio(rng):
    return Transform(
        lambda X: X.assign(ratio=X.a.div(X.b)),
        [],
        lambda name, level: (AXES[0] - level * AXES[1], 0.0) if name == "ratio" else get_axis_plane(name, level),
    )


#: For each kind of pipeline: the factory of its transform, and whether trees follow it instead of a linear model.
KINDS = {
    "two-column rule, linear": (lambda rng: make_conjunction(rng, ["a", "b"]), False),
    "three-column rule, linear": (lambda rng: make_conjunction(rng, ["a", "b", "d"]), False),
    "narrow band, linear": (make_band, False),
    "comparison, linear": (make_comparison, False),
    "two-column rule, trees": (lambda rng: make_conjunction(rng, ["a", "b"]), True),
    "tangent, trees": (make_tangent, True),
    "ratio, trees": (make_ratio, True),
}


class OpaquePipeline(NamedTuple):
    model: Pipeline
    hyperplanes: list[Hyperplane]
    #: The gradient between the hyperplanes.
    slopes: np.ndarray

    def compute_expected(self, X, background):
        """Return the attributions (rows, features) of `X`, averaged over `background`."""
        normals, offsets = map(np.array, zip(*self.hyperplanes, strict=True))
        starts = np.tile(background.to_numpy(), (len(X), 1))
        deltas = X.to_numpy().repeat(len(background), axis=0) - starts
        rates = deltas @ normals.T
        times = ((offsets - starts @ normals.T) / rates).clip(0, 1)
        order = times.argsort(axis=1)
        edges = np.pad(np.take_along_axis(times, order, axis=1), [(0, 0), (1, 1)], constant_values=(0, 1))
        points = starts[:, None] + (edges[:, 1:] + edges[:, :-1])[..., None] / 2 * deltas[:, None]
        outputs = self.model.predict(pd.DataFrame(points.reshape(-1, len(AXES)), columns=FEATURE_NAMES))
        jumps = np.diff(outputs.reshape(points.shape[:2]) - points @ self.slopes, axis=1)
        gradients = np.einsum("pk,pkf->pf", jumps / np.take_along_axis(rates, order, axis=1), normals[order])
        return ((gradients + self.slopes) * deltas).reshape(len(X), len(background), -1).mean(axis=1)


def sample_rows(rng, row_count):
    return pd.DataFrame(rng.uniform(LOW, HIGH, (row_count, len(AXES))), columns=FEATURE_NAMES)


def fit_opaque_pipeline(kind, rng):
    """Fit a pipeline of one of the `KINDS`. Draw its rows and baselines with `sample_rows`."""
    make_transform, has_trees = KINDS[kind]
    transform = make_transform(rng)
    X = sample_rows(rng, TRAINING_ROW_COUNT)
    columns = transform.function(X)
    y = X @ rng.normal(0, 0.2, len(AXES)) + 3 * columns.get("rule", 0) + columns.get("ratio", 0)
    if not has_trees:
        model = make_pipeline(FunctionTransformer(transform.function), LinearRegression()).fit(X, y)
        return OpaquePipeline(model, transform.discontinuities, model[-1].coef_[: len(AXES)])

    trees = GradientBoostingRegressor(n_estimators=4, learning_rate=0.5, random_state=0)
    model = make_pipeline(FunctionTransformer(transform.function), trees).fit(X, y + (X.a - 3) * (X.c - 3))
    splits = {
        (columns.columns[feature], threshold)
        for estimator in trees.estimators_[:, 0]
        for feature, threshold in zip(estimator.tree_.feature, estimator.tree_.threshold, strict=True)
        if feature >= 0
    }
    level_sets = [transform.get_level_set(name, threshold) for name, threshold in sorted(splits) if name != "rule"]
    return OpaquePipeline(model, transform.discontinuities + level_sets, np.zeros(len(AXES)))
