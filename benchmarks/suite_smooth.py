"""Smooth scikit-learn models."""

import warnings

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVR

import unifiedig as uig
from benchmarks.data import make_class_labels, make_synthetic_data
from benchmarks.harness import ResultRow, measure_pypi, measure_uig

DIFFERENCES = {"fallback": "finite_difference"}


def compute_errors(reference, uig_result, peer_result):
    """Format the relative L1 errors of both results, on the rows of `reference`."""
    uig_error, peer_error = (
        np.abs(timing.result[: len(reference)] - reference).sum() / np.abs(reference).sum()
        for timing in (uig_result, peer_result)
    )
    return (
        f"exact; PyPI's error {peer_error:.0e}"
        if uig_error < 1e-15
        else f"error {uig_error:.0e}, PyPI's {peer_error:.0e}"
    )


def compute_reference_values(model, background, X, n_steps, **options):
    """Return exact values if an exact solver applies, and otherwise quadrature with `n_steps` nodes."""
    explanation = uig.Explainer(model, background, **options)(X)
    if explanation.method.startswith("exact"):
        return explanation.values
    return uig.Explainer(model, background, n_steps=n_steps, **options)(X).values


def compare_methods(case, model, background, X, **options):
    uig_result, peer_result = (
        measure_uig(model, background, X, **options),
        measure_pypi(model, background, X, **options),
    )
    reference = compute_reference_values(model, background, X[:10], 128, **options)
    return ResultRow(
        case, uig_result.seconds, {"PyPI": peer_result.seconds}, compute_errors(reference, uig_result, peer_result)
    )


def run_suite():
    X, y = make_synthetic_data(3000)

    def fit_model(model, target=y, n_rows=1000):
        with warnings.catch_warnings(action="ignore"):
            return model.fit(X[-n_rows:], target[-n_rows:])

    def make_mlp(layers, activation="relu", n_classes=0):
        kind, target = (MLPClassifier, make_class_labels(y, n_classes)) if n_classes else (MLPRegressor, y)
        return fit_model(kind(hidden_layer_sizes=layers, activation=activation, max_iter=100, random_state=0), target)

    regressors = {
        "MLP (100)": make_mlp(100),
        "ReLU MLP (64, 64)": make_mlp((64, 64)),
        "tanh MLP (64, 64, 64)": make_mlp((64, 64, 64), "tanh"),
    }
    for name, model in regressors.items():
        yield compare_methods(f"{name}; 100 × 50", model, X[:50], X[50:150])
        yield compare_methods(f"{name}; 1 × 1", model, X[:1], X[1:2])
        yield compare_methods(f"{name}; 2,000 × 1", model, X[:1], X[1:2001])
    yield compare_methods("MLP (100), 10 classes; 100 × 50", make_mlp(100, n_classes=10), X[:50], X[50:150])
    yield compare_methods(
        "ReLU MLP (64, 64), 10 classes; 100 × 50", make_mlp((64, 64), n_classes=10), X[:50], X[50:150]
    )
    yield compare_methods("tanh MLP (64, 64), 10 classes; 100 × 50", make_mlp((64, 64), "tanh", 10), X[:50], X[50:150])
    machine = fit_model(SVR(), n_rows=200)
    yield compare_methods("RBF SVR; 20 × 50", machine, X[:50], X[50:70], **DIFFERENCES)
    yield compare_methods("RBF SVR; 1 × 1", machine, X[:1], X[1:2], **DIFFERENCES)
    process = fit_model(GaussianProcessRegressor(Matern(5.0, nu=2.5), alpha=0.1, optimizer=None), n_rows=100)
    yield compare_methods("Matérn process by finite differences; 20 × 20", process, X[:20], X[50:70], **DIFFERENCES)
    yield compare_methods("Matérn process by finite differences; 1 × 1", process, X[:1], X[1:2], **DIFFERENCES)
