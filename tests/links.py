"""Checks of a classifier's explanations against its `predict` and `predict_proba`."""

import numpy as np
from numpy.testing import assert_allclose
from sklearn.datasets import make_classification

import unifiedig as uig
from tests.oracle import compute_smooth_oracle, compute_step_oracle

FLOOR = 1e-3


def make_noisy_classes(n_classes):
    """Return data with many rows near a class boundary, where a wrong link predicts another class."""
    return make_classification(300, 4, n_informative=3, n_redundant=0, n_classes=n_classes, flip_y=0.3, random_state=0)


def check_class(model, X):
    result = uig.Explainer(model, X[:1], probability_floor=FLOOR)(X, target="predicted")
    assert result.output_names == list(map(str, model.predict(X).ravel()))


def compute_log_loss(probabilities, labels, floor):
    """The floor is followed by renormalization. One-vs-all probabilities, which do not sum to one, are not rescaled."""
    floored = np.fmax(probabilities, floor)
    sums = probabilities.sum(axis=1)
    # OneVsRestClassifier normalizes, but returns zeros where every member predicts zero.
    is_one_vs_all = not np.allclose(sums[sums > 0], 1)
    return -np.log(floored[np.arange(len(floored)), labels] / (1 if is_one_vs_all else floored.sum(axis=1)))


def check_loss(model, X, y):
    """Check the log loss on rows whose probabilities all exceed the floor, if there are any."""
    probabilities = np.asarray(model.predict_proba(X), float)
    is_above_floor = (probabilities > FLOOR).all(axis=1)
    rows = np.flatnonzero(is_above_floor)[:8] if is_above_floor.any() else np.arange(8)
    result = uig.LossExplainer(model, X[-2:], loss="log_loss", probability_floor=FLOOR)(X[rows], y[rows])
    expected = compute_log_loss(probabilities[rows], y[rows], FLOOR)
    assert_allclose(result.base_values + result.values.sum(axis=1) + result.completeness_error, expected, atol=1e-5)

    # The oracles follow either jumps or smooth slopes, and a model that bins its input has neither.
    is_smooth = result.method in ("exact divided differences", "adaptive quadrature") and not hasattr(model, "binarize")
    if not is_smooth and result.method != "exact tree crossings through a link":
        return

    def compute_oracle_values(floor):
        def compute_loss(points):
            return compute_log_loss(np.asarray(model.predict_proba(points), float), y[rows[0]], floor)

        return (compute_smooth_oracle if is_smooth else compute_step_oracle)(compute_loss, X[rows[:1]], X[-2:])[0]

    # The floor applies only to the models whose probabilities can reach zero.
    assert any(np.allclose(result.values[0], compute_oracle_values(floor), atol=1e-3) for floor in (FLOOR, 1e-300))
