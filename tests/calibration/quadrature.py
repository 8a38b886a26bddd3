"""Quadrature of scikit-learn models, against dense differences of their own predictions."""

from functools import partial

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer

import unifiedig as uig

FEATURE_COUNT = 4
#: For each number of baselines.
ROW_COUNTS = {1: 150, 20: 20}


def integrate_differences(predict, starts, ends, cell_count=128):
    """Return each path's attributions from central differences that span a cell, (paths, features).

    Paths whose values do not add up to their change within 0.3% get finer cells, which also resolves jumps.
    """
    changes = ends - starts
    midpoints = starts[:, None] + (np.arange(cell_count)[:, None] + 0.5) / cell_count * changes[:, None]
    values = np.empty_like(changes)
    for feature, unit in enumerate(np.eye(starts.shape[1])):
        offset = (changes * unit)[:, None] / (2 * cell_count)
        above, below = (predict((midpoints + sign * offset).reshape(-1, len(unit))) for sign in (1, -1))
        values[:, feature] = (above - below).reshape(len(starts), -1).sum(axis=1)
    residual = np.abs(predict(ends) - predict(starts) - values.sum(axis=1))
    is_coarse = residual > 0.003 * np.abs(values).sum(axis=1) + 1e-12
    if is_coarse.any() and cell_count < 4096:
        values[is_coarse] = integrate_differences(predict, starts[is_coarse], ends[is_coarse], 6 * cell_count)
    return values


def explain_with_oracle(model, predict, seed, baseline_count, method, **options):
    """Return the explanation of random rows, whose `method` must contain `method`, and the expected values."""
    rng = np.random.default_rng([seed, baseline_count])
    rows = rng.normal(size=(ROW_COUNTS[baseline_count], FEATURE_COUNT))
    background = rng.normal(size=(baseline_count, FEATURE_COUNT))
    explanation = uig.Explainer(model, background, check_completeness=False, **options)(rows)
    assert method in explanation.method
    by_path = integrate_differences(predict, np.tile(background, (len(rows), 1)), rows.repeat(baseline_count, axis=0))
    return explanation, by_path.reshape(len(rows), baseline_count, -1).mean(axis=1)


def make_training_data(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(200, FEATURE_COUNT))
    return features, features[:, 0] * features[:, 1] + features @ rng.normal(size=FEATURE_COUNT)


def randomize_weights(network, seed, gain):
    """Give a fitted MLP normal weights. A `gain` above 1 makes it steeper than trained networks usually are."""
    rng = np.random.default_rng(seed)
    network.coefs_ = [gain * rng.normal(size=matrix.shape) / len(matrix) ** 0.5 for matrix in network.coefs_]
    network.intercepts_ = [rng.normal(size=bias.shape) / 2 for bias in network.intercepts_]
    return network


def make_network(seed, activation, gain=3.0):
    network = MLPRegressor(hidden_layer_sizes=(8, 8), activation=activation, max_iter=1)
    return randomize_weights(network.fit(*make_training_data(seed)), seed, gain)


class Opaque(RegressorMixin, BaseEstimator):
    """Hides a fitted `network` behind `predict`, whose result is rounded to `dtype`."""

    def __init__(self, network, dtype):
        self.network = network
        self.dtype = dtype

    def fit(self, features, target):
        self.n_features_in_ = features.shape[1]
        return self

    def predict(self, features):
        return self.network.predict(features).astype(self.dtype)


def generate_smooth(seed, baseline_count):
    network = make_network(seed, "tanh")
    return explain_with_oracle(network, network.predict, seed, baseline_count, "adaptive quadrature")


def generate_fixed_steps(activation, node_counts, seed, baseline_count):
    network = make_network(seed, activation)
    n_steps = node_counts[seed % len(node_counts)]
    return explain_with_oracle(network, network.predict, seed, baseline_count, "Gauss-Legendre", n_steps=n_steps)


def generate_finite_differences(seed, baseline_count):
    activation, dtype, step = [("tanh", np.float32, 1e-5), ("relu", float, 1e-5), ("tanh", float, 0.1)][seed % 3]
    network = make_network(seed, activation)
    model = Opaque(network, dtype).fit(*make_training_data(seed))
    options = {"fallback": "finite_difference", "finite_difference_step": step}
    if step > 1e-5:
        # No number of nodes removes this step's truncation error, so the default tolerance would use them all.
        options["completeness_rtol"] = 0.2
    return explain_with_oracle(model, network.predict, seed, baseline_count, "finite differences", **options)


def generate_chords(seed, baseline_count):
    network = MLPRegressor(hidden_layer_sizes=(8,), activation="tanh", max_iter=1)
    model = make_pipeline(QuantileTransformer(n_quantiles=30), network).fit(*make_training_data(seed))
    randomize_weights(network, seed, gain=6.0)
    return explain_with_oracle(model, model.predict, seed, baseline_count, "chords")


def generate_smooth_members(seed, baseline_count):
    features, target = make_training_data(seed)
    forest = RandomForestClassifier(3, max_depth=3, random_state=seed)
    activation = ["tanh", "relu", None][seed % 3]
    smooth = MLPClassifier(hidden_layer_sizes=(8, 8), activation=activation, max_iter=1) if activation else None
    model = VotingClassifier([("forest", forest), ("smooth", smooth or LogisticRegression())], voting="soft")
    model.fit(features, target > 0)
    if activation:
        randomize_weights(model.estimators_[1], seed, gain=3.0)

    def predict_margin(points):
        probabilities = model.predict_proba(points).clip(min=1e-3)
        return np.log(probabilities[:, 1] / probabilities[:, 0])

    return explain_with_oracle(model, predict_margin, seed, baseline_count, "quadrature", probability_floor=1e-3)


GENERATORS = {
    "smooth quadrature": generate_smooth,
    "few fixed steps": partial(generate_fixed_steps, "tanh", (1, 3, 5)),
    "fixed steps, smooth": partial(generate_fixed_steps, "tanh", (6, 9, 16)),
    "fixed steps, kinked": partial(generate_fixed_steps, "relu", (4, 10, 25)),
    "finite differences": generate_finite_differences,
    "chords": generate_chords,
    "smooth members under a link": generate_smooth_members,
}
