"""Large ties under a link, on additive boosters whose Shapley values follow from enumerating the raw scores."""

import numpy as np
from lightgbm import LGBMClassifier
from scipy.special import comb, expit

import unifiedig as uig
from tests.cases.trees import build_lightgbm

FEATURE_COUNT = 17
ROW_COUNT = 10


def generate_large_ties(seed, baseline_count):
    """Return an explanation and its expected values. Each path flips about 14 of the binary features."""
    rng = np.random.default_rng(seed)
    X = rng.integers(2, size=(1000, FEATURE_COUNT)).astype(float)
    y = (X - 0.5) @ rng.choice([-1, 1], FEATURE_COUNT) + rng.normal(size=len(X)) > 0
    model = build_lightgbm(LGBMClassifier, n_estimators=60, num_leaves=2, learning_rate=1.0).fit(X, y)
    background = np.abs(X[0] - (rng.random((baseline_count, FEATURE_COUNT)) < 0.08))
    rows = np.abs(X[0] - (rng.random((ROW_COUNT, FEATURE_COUNT)) < 0.92))

    intercept = model.predict(np.zeros((1, FEATURE_COUNT)), raw_score=True)[0]
    slopes = model.predict(np.eye(FEATURE_COUNT), raw_score=True) - intercept
    expected = [
        np.mean(
            [enumerate_shapley_values(intercept + start @ slopes, (row - start) * slopes) for start in background], 0
        )
        for row in rows
    ]
    return uig.Explainer(model, background, output_scale="probability")(rows), np.array(expected)


def enumerate_shapley_values(start_score, steps):
    """Return the Shapley values of the game ``expit(start_score + sum of the members' steps)``."""
    players = np.flatnonzero(steps)
    scores = np.array([start_score])
    sizes = np.zeros(1, int)
    for step in steps[players]:
        scores = np.r_[scores, scores + step]
        sizes = np.r_[sizes, sizes + 1]
    probabilities = expit(scores)
    weights = 1 / (len(players) * comb(len(players) - 1, np.arange(len(players))))

    values = np.zeros(len(steps))
    for bit, player in enumerate(players):
        without, including = probabilities.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
        values[player] = (weights[sizes.reshape(-1, 2, 1 << bit)[:, 0]] * (including - without)).sum()
    return values


GENERATORS = {"permutation sampling of large ties": generate_large_ties}
