"""Seeded models for the calibration of numerical interactions, against the exact solvers of the same models."""

import numpy as np
from sklearn.ensemble import GradientBoostingRegressor

import unifiedig as uig

FEATURE_COUNT = 4


def generate_black_box(seed, baseline_count):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(300, FEATURE_COUNT))
    target = data @ rng.normal(size=FEATURE_COUNT) + 2 * data[:, 0] * data[:, 1]
    model = GradientBoostingRegressor(n_estimators=10, random_state=seed).fit(data, target)
    background = data[:baseline_count]
    rows = data[-20:] if baseline_count == 1 else data[-2:]
    result = uig.Explainer(model.predict, background, fallback="black_box").compute_interactions(rows)
    return result, uig.Explainer(model, background).compute_interactions(rows).values


GENERATORS = {"black box interactions": generate_black_box}
