from threading import get_ident

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    RandomForestRegressor,
    StackingRegressor,
    VotingRegressor,
)
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern, RationalQuadratic
from sklearn.isotonic import IsotonicRegression
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsOneClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.adapters.sklearn.test_smooth import (
    BACKGROUND,
    DATA,
    SIGNAL,
    TARGETS,
    WEIGHTS,
    X,
    build_output_function,
    format_case_id,
)
from tests.oracle import compute_smooth_oracle


class Formula(RegressorMixin, BaseEstimator):
    """A third-party regressor that records the row count of its calls."""

    def __init__(self, formula):
        self.formula = formula

    def fit(self, X, y=None):
        self.n_features_in_, self.sizes = X.shape[1], []
        return self

    def predict(self, X):
        self.sizes.append(len(X))
        return self.formula(np.asarray(X))


def explain(model, background=BACKGROUND, rows=X, **options):
    return uig.Explainer(model, background, fallback="finite_difference", **options)(rows)


def predict_sinusoid(x):
    return np.sin(x[:, 0] * x[:, 1]) + np.exp(x[:, 2] / 2) * x[:, 3]


def create_gaussian_process(kernel=None):
    return GaussianProcessRegressor(kernel or Matern(2.0, nu=2.5), alpha=0.01, optimizer=None)


def create_opaque_model():
    return FunctionTransformer(lambda x: x * np.cos(x[:, :1]))


def assert_close(values, expected, rtol=1e-6):
    assert values.shape == expected.shape
    assert np.abs(values - expected).sum() <= rtol * np.abs(expected).sum()


@pytest.mark.parametrize("n_steps", [None, 64])
@pytest.mark.parametrize(
    ("model", "target"),
    [
        (create_gaussian_process(), "real"),
        (create_gaussian_process(RationalQuadratic()), "vector"),
        (make_pipeline(StandardScaler(), create_gaussian_process()), "real"),
        (VotingRegressor([("a", create_gaussian_process()), ("b", SVR())]), "real"),
        (StackingRegressor([("a", Ridge()), ("b", SVR())], create_gaussian_process(), cv=2), "real"),
        (TransformedTargetRegressor(create_gaussian_process(), func=np.log, inverse_func=np.exp), "positive"),
    ],
    ids=lambda value: format_case_id(value)[:30],
)
def test_each_feature_gets_its_integral(model, target, n_steps):
    model.fit(DATA, TARGETS[target])
    values = explain(model, baseline_weights=WEIGHTS, n_steps=n_steps).values
    assert_close(values, compute_smooth_oracle(build_output_function(model), X, BACKGROUND, WEIGHTS))


@pytest.mark.parametrize(
    ("scale", "shift", "height", "intercept", "rtol"),
    [
        ([1e3, 1e-9, 1e9, 1], [1.7e9, 0, 0, 1e5], 1, 0, 1e-6),
        ([1, 1, 1, 1], [1.7e9, 0, 0, 0], 1, 0, 1e-4),
        (1, 0, 1e-8, 0, 1e-6),
        (1, 0, 1, 1e5, 1e-6),
        (1, 0, 1, 3e10, 1e-3),
    ],
)
def test_steps_follow_the_scale_of_features_and_output(scale, shift, height, intercept, rtol):
    model = Formula(lambda x: intercept + height * predict_sinusoid((x - shift) / scale)).fit(DATA)
    values = explain(model, BACKGROUND * scale + shift, X * scale + shift).values
    assert_close(values / height, compute_smooth_oracle(predict_sinusoid, X, BACKGROUND), rtol)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_model_is_accurate_without_warnings(dtype):
    model = Formula(lambda x: predict_sinusoid(x.astype(np.float32)).astype(dtype)).fit(DATA)
    assert_close(explain(model).values, compute_smooth_oracle(predict_sinusoid, X, BACKGROUND), 1e-3)


def test_no_step_leaves_the_range_of_the_data():
    model = Formula(lambda x: (x**1.5).sum(axis=1)).fit(DATA)
    assert_close(explain(model, 0, [4.0, 0.0, 1.0, 9.0]).values, np.array([[8.0, 0, 1, 27]]), 1e-5)


def test_step_size_and_batch_size_are_applied():
    model = Formula(predict_sinusoid).fit(DATA)
    assert_close(
        explain(model, finite_difference_batch_size=2, n_steps=16).values,
        explain(Formula(predict_sinusoid).fit(DATA)).values,
    )
    assert max(model.sizes) == 2
    with pytest.warns(RuntimeWarning, match="completeness"):
        explain(model, finite_difference_step=0.3, n_steps=16)


def test_non_estimator_uses_background_columns():
    class Plain:
        def predict(self, frame):
            return frame["a"] * frame["b"] ** 2

    values = explain(Plain(), pd.DataFrame({"a": [0.0], "b": [0.0]}), pd.DataFrame({"b": [3.0], "a": [1.0]})).values
    np.testing.assert_allclose(values, [[6, 3]], rtol=1e-6)


def test_nonsmooth_kernel_is_accurate_without_warnings():
    model = KernelRidge(kernel="laplacian").fit(DATA, SIGNAL)
    assert_close(explain(model).values, compute_smooth_oracle(model.predict, X, BACKGROUND, panels=64), 5e-3)


def test_callable_kernel():
    model = SVC(kernel=lambda a, b: (1 + a @ b.T / 4) ** 2).fit(DATA, TARGETS["binary"])
    assert_close(explain(model).values, compute_smooth_oracle(model.decision_function, X, BACKGROUND))


def test_model_of_one_feature_gets_the_whole_change():
    model = IsotonicRegression(out_of_bounds="clip").fit(DATA[:, 3], SIGNAL)
    values = explain(model, DATA[:9, 3:], X[:, 3:]).values
    assert_close(values[:, 0], model.predict(X[:, 3]) - model.predict(DATA[:9, 3]).mean(), 1e-12)


def test_loss_is_supported():
    explainer = uig.LossExplainer(Formula(predict_sinusoid).fit(DATA), BACKGROUND, fallback="finite_difference")
    assert_close(
        explainer(X, [2, 2, 2]).values, compute_smooth_oracle(lambda x: (predict_sinusoid(x) - 2) ** 2, X, BACKGROUND)
    )


@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        SVR(),
        RandomForestRegressor(3, random_state=0),
        GridSearchCV(DecisionTreeRegressor(random_state=0), {"max_depth": [2]}, cv=2),
        VotingRegressor([("a", DecisionTreeRegressor(random_state=0)), ("b", Ridge())]),
    ],
    ids=format_case_id,
)
def test_specialized_solver_takes_precedence(model):
    explanation = explain(model.fit(DATA, SIGNAL))
    assert explanation.method.startswith("exact")
    np.testing.assert_array_equal(explanation.values, uig.Explainer(model, BACKGROUND)(X).values)


def test_tree_that_votes_with_a_smooth_model_keeps_its_jumps():
    model = VotingRegressor([("a", DecisionTreeRegressor(max_depth=3)), ("b", create_gaussian_process())]).fit(
        DATA, SIGNAL
    )
    tree, smooth = model.estimators_
    expected = uig.Explainer(tree, BACKGROUND)(X).values + compute_smooth_oracle(smooth.predict, X, BACKGROUND)
    assert_close(explain(model).values, expected / 2)


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (AdaBoostRegressor(n_estimators=3), "real", "tree_numeric"),
        (AdaBoostClassifier(LogisticRegression(), n_estimators=3), "binary", "votes"),
        (KNeighborsRegressor(), "real", "piecewise constant"),
        (VotingRegressor([("a", KNeighborsRegressor()), ("b", KernelRidge())]), "real", "KNeighborsRegressor"),
        (GaussianProcessClassifier(optimizer=None), "binary", "only probabilities"),
        (SVC(), "classes", "pairs of classes"),
        (make_pipeline(create_opaque_model(), SVC()), "classes", "pairs of classes"),
        (OneVsOneClassifier(LogisticRegression()), "classes", "pairs of classes"),
        (KMeans(2), "real", "no smooth numeric output"),
    ],
    ids=lambda value: format_case_id(value)[:30],
)
def test_discontinuous_model_raises(model, target, message):
    with pytest.raises(TypeError, match=message):
        explain(model.fit(DATA, TARGETS[target]))


def test_unfitted_model_raises():
    with pytest.raises(ValueError, match="unfitted"):
        explain(KNeighborsRegressor())


def test_method_is_reported_and_model_is_called_from_one_thread():
    threads = set()
    model = Formula(lambda x: threads.add(get_ident()) or predict_sinusoid(x)).fit(DATA)
    assert explain(model, DATA, DATA, n_jobs=2).method == "finite differences, adaptive quadrature"
    assert threads == {get_ident()}
