import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import logsumexp
from sklearn.base import is_classifier
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor, Ridge, TweedieRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM

import unifiedig as uig
from tests.oracle import center_scores, compute_smooth_oracle

DATA = np.random.default_rng(0).normal(size=(80, 4))
SIGNAL = DATA[:, 0] * DATA[:, 1] + np.sin(DATA[:, 2]) + DATA[:, 3]
TARGETS = {
    "real": SIGNAL,
    "vector": np.c_[SIGNAL, DATA[:, 0] ** 2],
    "positive": np.exp(SIGNAL / 2),
    "binary": np.where(SIGNAL > 0, "yes", "no"),
    "classes": np.digitize(SIGNAL, [-0.6, 0.6]) + 1,
}
X = DATA[:3]
BACKGROUND = DATA[2:5]
WEIGHTS = [1, 2, 5]


def build_mlp(layers, activation="relu", model_class=MLPRegressor, **options):
    return model_class(
        hidden_layer_sizes=layers,
        activation=activation,
        learning_rate_init=0.02,
        max_iter=30,
        random_state=0,
        **options,
    )


DIVIDED_DIFFERENCES = "exact divided"
PIECEWISE_LINEAR = "exact piecewise"
GAUSSIAN = "exact Gaussian"
QUADRATURE = "adaptive"
MODELS = [
    (build_mlp(9, "relu"), "real", DIVIDED_DIFFERENCES),
    (build_mlp(9, "tanh"), "vector", DIVIDED_DIFFERENCES),
    (build_mlp(9, "logistic", MLPClassifier), "binary", DIVIDED_DIFFERENCES),
    (build_mlp(9, "relu", MLPClassifier), "classes", DIVIDED_DIFFERENCES),
    (build_mlp((5, 6), "identity"), "vector", "exact linear"),
    (build_mlp((9, 7)), "real", PIECEWISE_LINEAR),
    (build_mlp((9, 1, 7)), "real", PIECEWISE_LINEAR),
    (build_mlp((9, 12, 5, 7)), "vector", PIECEWISE_LINEAR),
    (build_mlp((9, 7), "relu", MLPClassifier), "binary", PIECEWISE_LINEAR),
    (build_mlp((9, 7, 8), "relu", MLPClassifier), "classes", PIECEWISE_LINEAR),
    (build_mlp(9, loss="poisson"), "positive", PIECEWISE_LINEAR),
    (build_mlp((9, 7), loss="poisson"), "positive", PIECEWISE_LINEAR),
    (build_mlp(9, "tanh", loss="poisson"), "positive", QUADRATURE),
    (build_mlp((9, 7), "tanh"), "vector", QUADRATURE),
    (build_mlp((9, 7), "logistic", MLPClassifier), "classes", QUADRATURE),
    (PoissonRegressor(alpha=0.01), "positive", DIVIDED_DIFFERENCES),
    (GammaRegressor(alpha=0.01), "positive", DIVIDED_DIFFERENCES),
    (TweedieRegressor(power=1.5, alpha=0.01), "positive", DIVIDED_DIFFERENCES),
    (TweedieRegressor(power=0, alpha=0.01), "real", "exact linear"),
    (SVR(), "real", GAUSSIAN),
    (SVR(gamma=5.0), "real", GAUSSIAN),
    (SVR(gamma=1e-4, C=1e3), "real", GAUSSIAN),
    (NuSVR(), "real", GAUSSIAN),
    (SVC(), "binary", GAUSSIAN),
    (NuSVC(gamma="auto"), "binary", GAUSSIAN),
    (OneClassSVM(), "real", GAUSSIAN),
    (KernelRidge(kernel="rbf"), "vector", GAUSSIAN),
    (make_pipeline(StandardScaler(), SVR()), "real", GAUSSIAN),
    (
        GaussianProcessRegressor(2 * RBF([1, 2, 3, 4]) + WhiteKernel(), optimizer=None, normalize_y=True),
        "real",
        GAUSSIAN,
    ),
    (SVR(kernel="linear"), "real", "exact linear"),
    (KernelRidge(), "vector", "exact linear"),
    (SVC(kernel="poly", coef0=1), "binary", DIVIDED_DIFFERENCES),
    (SVR(kernel="poly", degree=2), "real", DIVIDED_DIFFERENCES),
    (SVR(kernel="sigmoid"), "real", DIVIDED_DIFFERENCES),
    (KernelRidge(kernel="polynomial"), "real", DIVIDED_DIFFERENCES),
    (QuadraticDiscriminantAnalysis(), "binary", DIVIDED_DIFFERENCES),
    (QuadraticDiscriminantAnalysis(), "classes", DIVIDED_DIFFERENCES),
]


def format_case_id(value):
    return "".join(repr(value).split())[:90] if hasattr(value, "fit") else value


def predict_logits(model, x):
    """Return one logit for each class."""
    scores = model.decision_function(x) if hasattr(model, "decision_function") else model.predict_log_proba(x)
    return np.c_[0 * scores, scores] if scores.ndim == 1 else scores


def build_output_function(model):
    if not is_classifier(model):
        return getattr(model, "decision_function", model.predict)
    if len(model.classes_) > 2:
        return lambda x: center_scores(predict_logits(model, x))
    return lambda x: predict_logits(model, x) @ [-1, 1]


def assert_matches_oracle(values, output, model, rows=X, background=BACKGROUND, weights=WEIGHTS):
    """Compare with the oracle, with more panels and a looser tolerance for ReLUs, where it converges slowly."""
    has_kinks = getattr(model, "activation", None) == "relu"
    expected = compute_smooth_oracle(output, rows, background, weights, panels=200 if has_kinks else 8)
    assert values.shape == expected.shape
    assert np.abs(values - expected).sum() <= (5e-4 if has_kinks else 1e-6) * np.abs(expected).sum()


@pytest.mark.parametrize(("model", "target", "method"), MODELS, ids=format_case_id)
def test_values_match_oracle_with_expected_solver(model, target, method):
    model.fit(DATA, TARGETS[target])
    explanation = uig.Explainer(model, BACKGROUND, baseline_weights=WEIGHTS)(X)
    assert explanation.method.startswith(method)
    assert explanation.max_abs_completeness_error < (1e-6 if method == QUADRATURE else 1e-10)
    assert_matches_oracle(explanation.values, build_output_function(model), model)


@pytest.mark.parametrize(
    ("model", "target", "method"),
    [
        (Ridge(), "real", DIVIDED_DIFFERENCES),
        (PoissonRegressor(alpha=0.01), "positive", DIVIDED_DIFFERENCES),
        (LogisticRegression(), "binary", DIVIDED_DIFFERENCES),
        (LogisticRegression(), "classes", QUADRATURE),
        (build_mlp(9), "real", PIECEWISE_LINEAR),
        (build_mlp((9, 7)), "real", PIECEWISE_LINEAR),
        (build_mlp((9, 7), "relu", MLPClassifier), "binary", PIECEWISE_LINEAR),
        (build_mlp(9, "tanh", MLPClassifier), "classes", QUADRATURE),
        (KernelRidge(kernel="rbf"), "vector", QUADRATURE),
    ],
    ids=format_case_id,
)
def test_loss_values_match_oracle_with_expected_solver(model, target, method):
    y = TARGETS[target]
    model.fit(DATA, y)
    loss_name = "log_loss" if is_classifier(model) else "squared_error"
    explanation = uig.LossExplainer(model, BACKGROUND, baseline_weights=WEIGHTS, loss=loss_name)(X, y[:3])
    assert explanation.method.startswith(method)
    for k in range(len(X)):

        def compute_loss(x, label=y[k]):
            if loss_name == "squared_error":
                return ((model.predict(x) - label) ** 2).reshape(len(x), -1).sum(axis=1)
            return (
                logsumexp(predict_logits(model, x), axis=1)
                - predict_logits(model, x)[:, list(model.classes_).index(label)]
            )

        assert_matches_oracle(explanation.values[[k]], compute_loss, model, X[[k]])


@pytest.mark.parametrize(("layers", "activation"), [(9, "tanh"), ((9, 7), "relu"), ((9, 7), "tanh")])
def test_target_selects_one_centered_class(layers, activation):
    model = build_mlp(layers, activation, MLPClassifier).fit(DATA, TARGETS["classes"])
    explainer = uig.Explainer(model, BACKGROUND)
    all_classes = explainer(X)
    selected = explainer(X, target="predicted")
    assert selected.method == all_classes.method
    np.testing.assert_allclose(selected.values, all_classes.values[range(3), :, model.predict(X) - 1], atol=1e-5)


def test_wide_deep_relu_network_uses_quadrature():
    model = build_mlp((256,) * 4).set_params(max_iter=1, learning_rate_init=1e-3).fit(DATA, SIGNAL)
    explanation = uig.Explainer(model, BACKGROUND[:1])(X[:1])
    assert explanation.method.startswith(QUADRATURE)
    expected = compute_smooth_oracle(model.predict, X[:1], BACKGROUND[:1], panels=40)
    assert np.abs(explanation.values - expected).sum() < 0.01 * np.abs(expected).sum()


def test_n_steps_overrides_closed_form():
    model = SVR().fit(DATA, SIGNAL)
    explanation = uig.Explainer(model, BACKGROUND, baseline_weights=WEIGHTS, n_steps=24)(X)
    assert "24 nodes" in explanation.method
    assert_matches_oracle(explanation.values, model.predict, model)


def test_saturated_probabilities_preserve_logits():
    model = build_mlp((9, 7), "relu", MLPClassifier).fit(DATA, TARGETS["classes"])
    assert model.predict_proba(1e4 * X).min() == 0
    assert uig.Explainer(model, 0)(1e4 * X).max_abs_completeness_error < 1e-7


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(0, 1000))
def test_piecewise_linear_solver_handles_coincident_kinks(layers, seed):
    """Small integer weights without biases give duplicate units, dead units and kinks at the endpoints."""
    rng = np.random.default_rng(seed)
    model = build_mlp(layers).set_params(max_iter=1).fit(DATA, SIGNAL)
    model.coefs_ = [rng.integers(-2, 3, w.shape).astype(float) for w in model.coefs_]
    model.intercepts_ = [rng.integers(-1, 2, b.shape) * float(seed % 2) for b in model.intercepts_]
    rows, background = rng.integers(-2, 3, (2, 4, 4)).astype(float)
    background[0] = 0
    assert uig.Explainer(model, background)(rows).max_abs_completeness_error < 1e-10


@pytest.mark.parametrize(
    "model", [build_mlp(9, "tanh"), build_mlp((9, 7)), SVR(), PoissonRegressor()], ids=format_case_id
)
@pytest.mark.parametrize("length", [0, 1e-12, 1e-7, 1e-5, 1e-3])
def test_short_paths_match_gradient(model, length):
    model.fit(DATA, TARGETS["positive"])
    row = X[0] + length * X[1]
    gradient = [(model.predict([X[0] + h]) - model.predict([X[0] - h]))[0] / 2e-6 for h in 1e-6 * np.eye(4)]
    values = uig.Explainer(model, X[0])(row).values[0]
    np.testing.assert_allclose(values, gradient * (row - X[0]), rtol=0, atol=length * (1e-5 + 10 * length))


@pytest.mark.parametrize(
    "inner", [build_mlp(9, "tanh"), build_mlp((9, 7)), build_mlp((9, 7), "tanh"), SVR(tol=1e-9)], ids=format_case_id
)
def test_values_are_invariant_to_feature_scale_and_shift(inner):
    def compute_values(scale, shift):
        model = make_pipeline(StandardScaler(), inner).fit(DATA * scale + shift, SIGNAL)
        return uig.Explainer(model, BACKGROUND * scale + shift)(X * scale + shift).values

    np.testing.assert_allclose(compute_values([1e3, 1e-9, 1, 1], [1.7e9, 0, 0, 0]), compute_values(1, 0), atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [build_mlp(9), build_mlp((9, 7)), build_mlp((9, 7), "tanh"), SVR(), KernelRidge(kernel="rbf")],
    ids=format_case_id,
)
def test_sparse_float32_and_reordered_columns_give_same_values(model):
    data = np.where(DATA > 0, DATA, 0).astype(np.float32)
    model.fit(sparse.csr_matrix(data), SIGNAL)
    explainer = pickle.loads(pickle.dumps(uig.Explainer(model, data[3:9].astype(float))))
    expected = explainer(data[:3].astype(float)).values
    values = uig.Explainer(model, sparse.csr_matrix(data[3:9]))(sparse.csr_matrix(data[:3])).values
    np.testing.assert_allclose(values.toarray(), expected, atol=1e-6)
    frame = pd.DataFrame(data, columns=list("abcd"))
    actual = uig.Explainer(model, frame[3:9])(frame.iloc[:3, ::-1]).values[:, ::-1]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_training_after_explainer_construction_raises():
    model = build_mlp(9).fit(DATA, SIGNAL)
    explainer = uig.Explainer(model, BACKGROUND)
    model.partial_fit(DATA, SIGNAL)
    with pytest.raises(RuntimeError, match="new explainer"):
        explainer(X)


@pytest.mark.parametrize(
    ("model", "data", "y", "message"),
    [
        (SVC(), DATA, TARGETS["classes"], "OneVsRestClassifier"),
        (SVR(kernel="precomputed"), DATA @ DATA.T, SIGNAL, "precomputed"),
        (KernelRidge(kernel="laplacian"), DATA, SIGNAL, "finite_difference"),
    ],
)
def test_unsupported_model_is_rejected_with_hint(model, data, y, message):
    with pytest.raises(TypeError, match=message):
        uig.Explainer(model.fit(data, y), data[:2])
