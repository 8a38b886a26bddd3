"""Shapley values of a smooth model with too many features to enumerate."""

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

import unifiedig as uig
from tests.calibration.trees import enumerate_shapley_values

FEATURE_COUNT = 14
ROW_COUNT = 10


def generate_smooth_shapley_values(seed, baseline_count):
    """Return an explanation of a logistic regression's probability, and its expected values."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, FEATURE_COUNT))
    model = LogisticRegression().fit(X, X @ rng.normal(size=FEATURE_COUNT) + 3 * rng.normal(size=len(X)) > 0)
    background, rows = X[:baseline_count], X[-ROW_COUNT:]
    starts = list(zip(background, logit(model.predict_proba(background)[:, 1]), strict=True))
    expected = [
        np.mean([enumerate_shapley_values(score, (row - start) * model.coef_[0]) for start, score in starts], axis=0)
        for row in rows
    ]
    explainer = uig.Explainer(model, background, output_scale="probability", categorical_features="all")
    return explainer(rows), np.array(expected)


GENERATORS = {"sampled Shapley values of a smooth model": generate_smooth_shapley_values}
