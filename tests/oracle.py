"""Slow references that call only a model's own prediction function."""

from itertools import product
from math import factorial

import numpy as np
import pandas as pd
from scipy.special import roots_legendre

#: Jumps closer than this fraction of the path are tied.
TIE_DURATION = 2e-6
#: The step of a central difference, as a fraction of the path.
_DIFFERENCE_STEP = 1e-5
_NODES_PER_PANEL = 16


def center_scores(scores):
    return scores - scores.mean(axis=1, keepdims=True)


def _average_over_baselines(integrate_path, X, background, weights):
    weights = np.ones(len(background)) if weights is None else np.asarray(weights, float)
    by_path = [[integrate_path(row, baseline) for baseline in range(len(background))] for row in range(len(X))]
    return np.array([np.average(by_baseline, axis=0, weights=weights) for by_baseline in by_path])


def compute_smooth_oracle(predict, X, background, weights=None, panels=8):
    """Integrated Gradients from central differences at Gauss-Legendre nodes: (rows, features[, outputs])."""
    X = np.asarray(X, float)
    background = np.asarray(background, float)
    nodes, node_weights = roots_legendre(_NODES_PER_PANEL)
    times = ((np.arange(panels)[:, None] + (nodes + 1) / 2) / panels).ravel()
    node_weights = np.tile(node_weights, panels) / (2 * panels)

    def integrate_path(row, baseline):
        change = X[row] - background[baseline]
        points = background[baseline] + times[:, None] * change
        steps = _DIFFERENCE_STEP * np.diag(change)
        differences = (predict(points + step) - predict(points - step) for step in steps)
        return [node_weights @ difference / (2 * _DIFFERENCE_STEP) for difference in differences]

    return _average_over_baselines(integrate_path, X, background, weights)


def compute_step_oracle(
    predict, X, background, weights=None, *, categorical=(), binary_features=(), link=None, grid=2001
):
    """Find each path's jumps by bisection and divide them by exact Shapley values: (rows, features[, outputs]).

    `X` and `background` are arrays or frames; `categorical` lists positions or names that switch at the midpoint, as
    missing values and text do, and `binary_features` those that do so between 0 and 1.
    `link` maps `predict`'s outputs to the output explained.
    """
    row_frame = pd.DataFrame(X)
    baseline_frame = pd.DataFrame(background)
    feature_count = row_frame.shape[1]
    is_categorical = [
        j in categorical or name in categorical or row_frame.dtypes.iloc[j].kind not in "biuf"
        for j, name in enumerate(row_frame.columns)
    ]

    def integrate_path(row, baseline):
        endpoints = pd.concat([baseline_frame.iloc[[baseline]], row_frame.iloc[[row]]], ignore_index=True)

        def predict_at(times):
            """`times` is (points, features): the path time of each feature."""
            columns = {}
            for j, (name, column) in enumerate(endpoints.items()):
                t = times[:, j]
                is_binary = (j in binary_features or name in binary_features) and column.isin([0, 1]).all()
                if is_categorical[j] or is_binary or column.isna().any():
                    columns[name] = column.take((t >= 0.5).astype(int)).reset_index(drop=True)
                else:
                    start, end = column.to_numpy(float)
                    columns[name] = np.where(t >= 1, end, start + t * (end - start))
            points = pd.DataFrame(columns)
            return np.asarray(predict(points if isinstance(X, pd.DataFrame) else points.to_numpy()), float)

        spans = find_jump_spans(lambda t: predict_at(t[:, None].repeat(feature_count, axis=1)), grid)
        moving = [j for j in range(feature_count) if endpoints.iloc[:, j].nunique(dropna=False) > 1]
        return sum_shapley_values(predict_at, spans, moving, feature_count, link)

    return _average_over_baselines(integrate_path, X, background, weights)


def find_jump_spans(predict_along, grid):
    """Return short time spans, (spans, 2), that contain all the jumps."""
    times = np.linspace(0, 1, grid)
    outputs = predict_along(times).reshape(grid, -1)
    while True:
        changed = (outputs[1:] != outputs[:-1]).any(axis=1)
        long_intervals = np.flatnonzero(changed & (np.diff(times) > TIE_DURATION / 20))
        if not len(long_intervals):
            break
        extra = (times[long_intervals, None] + np.diff(times)[long_intervals, None] * np.arange(1, 8) / 8).ravel()
        order = np.argsort(np.r_[times, extra], kind="stable")
        times = np.r_[times, extra][order]
        outputs = np.r_[outputs, predict_along(extra).reshape(len(extra), -1)][order]
    # Tied jumps can cancel, and then no change along the path shows them. Ties occur at simple fractions.
    simple_fractions = [k / n for n in range(1, 9) for k in range(n + 1)]
    spans = []
    for time in np.sort(np.r_[times[:-1][changed], simple_fractions]):
        if spans and time - TIE_DURATION / 2 <= spans[-1][1]:
            spans[-1][1] = min(time + TIE_DURATION / 2, 1)
        else:
            spans.append([max(time - TIE_DURATION / 2, 0), min(time + TIE_DURATION / 2, 1)])
    return np.array(spans)


def sum_shapley_values(predict_at, spans, moving, feature_count, link):
    """Sum the exact Shapley values of the `moving` features over the time `spans` (spans, 2)."""
    n = len(moving)
    coalitions = np.array(list(product([0, 1], repeat=n)), int).reshape(2**n, n)
    crossed = np.zeros((2**n, feature_count), int)
    crossed[:, moving] = coalitions
    outputs = predict_at(spans[:, crossed].reshape(-1, feature_count))
    outputs = outputs if link is None else link(outputs)
    outputs = outputs.reshape(len(spans), 2**n, *outputs.shape[1:])
    size = coalitions.sum(axis=1)
    weight = np.array([factorial(s) * factorial(n - s - 1) / factorial(n) for s in range(n)] + [0])
    shapley = np.zeros((feature_count, 2**n))
    shapley[moving] = np.where(coalitions.T, weight[size - 1], -weight[size])
    return np.einsum("jc,sc...->j...", shapley, outputs - outputs[:, :1])


def compute_relative_error(values, expected):
    """Return the relative L1 error of `values`. Arrays may be sparse."""
    return abs(values - expected).sum() / abs(expected).sum()


def assert_close(values, expected, rtol=1e-4):
    """Assert equal shapes, and a relative L1 error over all rows of at most `rtol`."""
    assert values.shape == expected.shape
    assert np.abs(values - expected).sum() <= rtol * np.abs(expected).sum()
