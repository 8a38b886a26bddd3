"""Brute force for models behind any steps. It calls only the whole model's prediction."""

import numpy as np
import pandas as pd

from tests.oracle import find_jump_spans, sum_shapley_values

#: The path time by which one feature leads the others.
LEAD_TIME = 1e-7


def _build_path_predictor(predict, baseline, row, categorical):
    """Return the prediction as a function of each feature's path time (points, features), and the moving features."""
    endpoints = pd.concat([pd.DataFrame(baseline), pd.DataFrame(row)], ignore_index=True)

    def predict_at_times(times):
        columns = {}
        for (name, column), time in zip(endpoints.items(), times.T, strict=True):
            if name in categorical or column.dtype.kind not in "iuf" or column.isna().any():
                columns[name] = column.take((time >= 0.5).astype(int)).reset_index(drop=True)
            else:
                start, end = column.to_numpy(float)
                columns[name] = np.where(time == 1, end, start + time * (end - start))
        points = pd.DataFrame(columns)
        return np.asarray(predict(points if isinstance(row, pd.DataFrame) else points.to_numpy()), float)

    return predict_at_times, [j for j in range(endpoints.shape[1]) if endpoints.iloc[:, j].nunique(dropna=False) > 1]


def _average_over_paths(attribute_path, X, background):
    pairs = [
        [attribute_path(background[b : b + 1], X[i : i + 1]) for b in range(len(background))] for i in range(len(X))
    ]
    return np.mean(pairs, axis=1)


def compute_jump_oracle(predict, X, background, categorical=(), grid=2001):
    """For trees. A feature's fraction of a jump is the sensitivity of the jump's time to a lead of that feature.

    Where the fractions do not sum to one, as at a tie, the jump is divided by Shapley values.
    """
    feature_count = X.shape[1]

    def attribute_path(baseline, row):
        predict_at_times, moving = _build_path_predictor(predict, baseline, row, categorical)
        spans = find_jump_spans(lambda time: predict_at_times(time[:, None].repeat(feature_count, axis=1)), grid)
        before, after = predict_at_times(spans.T.reshape(-1, 1).repeat(feature_count, axis=1)).reshape(2, -1)
        is_isolated = (before != after) & (np.abs(spans - 0.5).min(axis=1) > 1e-5)

        leads = np.tile(np.eye(feature_count + 1, feature_count) * LEAD_TIME, (is_isolated.sum(), 1))
        low, high = (spans[is_isolated] + [-100 * LEAD_TIME, 100 * LEAD_TIME]).repeat(feature_count + 1, axis=0).T
        for _ in range(20 if is_isolated.any() else 0):
            middle = (low + high) / 2
            is_before = predict_at_times(middle[:, None] + leads) == before[is_isolated].repeat(feature_count + 1)
            low = np.where(is_before, middle, low)
            high = np.where(is_before, high, middle)
        times = low.reshape(-1, feature_count + 1)
        fractions = (times[:, -1:] - times[:, :-1]) / LEAD_TIME
        sums_to_one = np.abs(fractions.sum(axis=1) - 1) < 0.01
        values = (after - before)[is_isolated][sums_to_one] @ fractions[sums_to_one]

        is_isolated[is_isolated] = sums_to_one
        return values + sum_shapley_values(predict_at_times, spans[~is_isolated], moving, feature_count, None)

    return _average_over_paths(attribute_path, X, background)


def compute_coordinate_oracle(predict, X, background, categorical=(), steps=1501):
    """For smooth models, with jumps of one feature each: small steps, one feature at a time and in both orders."""
    feature_count = X.shape[1]

    def attribute_path(baseline, row):
        predict_at_times, _ = _build_path_predictor(predict, baseline, row, categorical)
        values = 0
        for order in (np.arange(feature_count), np.arange(feature_count)[::-1]):
            moves = np.tile(np.eye(feature_count)[order], (steps, 1))
            values += (
                np.diff(predict_at_times(np.r_[np.zeros((1, feature_count)), moves.cumsum(axis=0)] / steps)) @ moves / 2
            )
        return values

    return _average_over_paths(attribute_path, X, background)
