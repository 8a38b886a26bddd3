"""Time and memory grow with the number of classes, not with its square."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier

import unifiedig as uig
from tests.oracle import center_scores, compute_smooth_oracle

pytestmark = pytest.mark.filterwarnings("ignore:The number of unique classes")


def fit_model(model, n_classes):
    X = np.random.default_rng(0).normal(size=(3 * n_classes, 3))
    return model.fit(X, np.arange(len(X)) % n_classes), X[:3], X[3:5]


def make_linear():
    return LogisticRegression(max_iter=2)


def make_network(*widths, activation="relu"):
    return MLPClassifier(widths, activation, max_iter=1, random_state=0)


def make_voting():
    return VotingClassifier([("line", make_linear()), ("net", make_network(4, activation="tanh"))], voting="soft")


def compute_log_probabilities(model):
    return getattr(model, "predict_joint_log_proba", lambda x: np.log(model.predict_proba(x)))


@pytest.mark.parametrize(
    "model", [make_linear(), make_network(6), make_network(6, 6, activation="tanh"), GaussianNB(), make_voting()]
)
def test_per_class_values_with_several_hundred_classes(model):
    model, X, background = fit_model(model, 300)
    scores = compute_log_probabilities(model)
    truth = compute_smooth_oracle(lambda x: center_scores(scores(x)), X, background, panels=40)
    tolerance = 3e-3 * np.abs(truth).mean()
    explainer, targets = uig.Explainer(model, background), [299, 7, 299]
    np.testing.assert_allclose(explainer(X).values, truth, rtol=3e-3, atol=10 * tolerance)
    np.testing.assert_allclose(explainer(X, target=targets).values, truth[range(3), :, targets], 3e-3, 10 * tolerance)

    losses = compute_smooth_oracle(lambda x: -log_softmax(scores(x), axis=1)[:, 7], X, background, panels=40)
    explanation = uig.LossExplainer(model, background, loss="log_loss")(X, [7] * 3)
    np.testing.assert_allclose(explanation.values, losses, rtol=3e-3, atol=10 * tolerance)


def test_many_class_forest_is_centered():
    model, X, background = fit_model(RandomForestClassifier(2, max_depth=1, random_state=0), 300)
    explainer = uig.Explainer(model, background[:1], probability_floor=1e-4)
    explanation = explainer(X)
    scores = center_scores(np.log(np.maximum(model.predict_proba(np.r_[background[:1], X]), 1e-4)))
    np.testing.assert_allclose(explanation.values.sum(axis=1), scores[1:] - scores[0], atol=1e-9)
    np.testing.assert_allclose(explainer(X, target=7).values, explanation.values[..., 7], atol=1e-9)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (make_linear(), None),
        (make_linear(), "predicted"),
        (make_network(6, 6), None),
        (make_network(6, 6), 7),
        (make_voting(), "predicted"),
    ],
)
def test_memory_is_not_quadratic_in_class_count(model, target):
    n_classes = 1500
    model, X, background = fit_model(model, n_classes)
    uig.Explainer(model, background)(X, target=target)  # Kernels are loaded.
    tracemalloc.start()
    uig.Explainer(model, background)(X, target=target)
    uig.LossExplainer(model, background, loss="log_loss")(X, [0, 1, 2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n_classes**2 / 2
