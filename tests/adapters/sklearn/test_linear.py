import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor, Ridge, TweedieRegressor
from sklearn.svm import SVC, SVR, LinearSVC, LinearSVR

import unifiedig as uig
from tests.cases.data import make_labels, make_table
from tests.oracle import center_scores, compute_smooth_oracle

FRAME, Y = make_table()
X = FRAME.to_numpy()
WEIGHTS = [3, 1, 0, 2]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def list_linear_models():
    """Instantiate every class in `sklearn.linear_model`, so that a new one without an adapter fails the test."""
    exports = [getattr(linear_model, name) for name in linear_model.__all__]
    models = [
        model_class()
        for model_class in exports
        if isinstance(model_class, type) and model_class.__name__ != "SGDOneClassSVM"
    ]
    return [*models, LinearSVC(), LinearSVR(), LinearDiscriminantAnalysis(), PLSRegression(), SVR(kernel="linear")]


def assert_matches_oracle(model, predict):
    result = uig.Explainer(model, X[:4], baseline_weights=WEIGHTS)(X[4:7])
    expected = compute_smooth_oracle(predict, X[4:7], X[:4], WEIGHTS, panels=2)
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    np.testing.assert_allclose(result.base_values + result.values.sum(axis=1), predict(X[4:7]), atol=1e-10)
    assert result.method.startswith("exact")
    return result


@pytest.mark.parametrize("model", list_linear_models(), ids=lambda model: type(model).__name__)
def test_every_linear_model_matches_the_oracle(model):
    if is_classifier(model):
        binary = assert_matches_oracle(model.fit(X, make_labels(Y, ["no", "yes"])), model.decision_function)
        assert (binary.output_scale, binary.output_names) == ("margin", ["yes"])
        model.fit(X, make_labels(Y, ["a", "b", "c"]))
        multiclass = assert_matches_oracle(model, lambda x: center_scores(model.decision_function(x)))
        assert (multiclass.output_scale, multiclass.output_names) == ("centered_score", ["a", "b", "c"])
    else:
        y = np.exp(Y / 8)
        model.fit(X, np.c_[y, Y] if type(model).__name__.startswith("MultiTask") else y)
        assert assert_matches_oracle(model, model.predict).output_scale == "prediction"


@pytest.mark.parametrize(
    "model", [PoissonRegressor(alpha=0), GammaRegressor(alpha=0), TweedieRegressor(power=1.5, alpha=0)], ids=repr
)
def test_log_link_values_sum_to_prediction(model):
    assert_matches_oracle(model.fit(X, np.exp(Y / 4)), model.predict)


def test_values_equal_coefficient_times_mean_displacement():
    model = Ridge().fit(X, np.c_[Y, X[:, 0]])
    result = uig.Explainer(model, X[:50])(X[:50])
    np.testing.assert_allclose(result.values, (X[:50] - X[:50].mean(axis=0))[..., None] * model.coef_.T, atol=1e-12)


def test_binary_linear_svc_is_exact_and_multiclass_is_rejected():
    model = SVC(kernel="linear").fit(X, Y > 2)
    assert_matches_oracle(model, model.decision_function)
    with pytest.raises(TypeError, match=r"(?i)pair"):
        uig.Explainer(model.fit(X, make_labels(Y, [0, 1, 2])), X)


@pytest.mark.parametrize(
    ("feature_offset", "target_offset", "target_scale"), [(1.7e9, 0, 1), (0, 1e5, 1), (0, 3e10, 1), (0, 0, 1e-8)]
)
def test_large_offsets_and_tiny_outputs_keep_precision(feature_offset, target_offset, target_scale):
    shifted = X + np.array([feature_offset, 0, 0, 0])
    model = Ridge().fit(shifted, target_offset + target_scale * Y)
    result = uig.Explainer(model, shifted[:1])(shifted[1:9])
    np.testing.assert_allclose(result.values, (shifted[1:9] - shifted[0]) * model.coef_, rtol=1e-12)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_sparse_input_matches_dense_input(n_classes):
    rows = sparse.random_array((60, 30), density=0.1, format="csr", rng=np.random.default_rng(0))
    model = LogisticRegression().fit(rows, np.arange(60) % n_classes)
    result = uig.Explainer(model, rows[:5])(rows[5:])
    expected = uig.Explainer(model, rows[:5].toarray())(rows[5:].toarray())
    assert sparse.issparse(result.values)
    np.testing.assert_allclose(result.values.toarray(), expected.values, atol=1e-14)
    np.testing.assert_allclose(result[[3, 1]].values.toarray(), expected.values[[3, 1]], atol=1e-14)
    np.testing.assert_allclose(result.contrast(1, 0).values.toarray(), expected.contrast(1, 0).values, atol=1e-14)
    assert result.to_frame().filter(like="attribution").to_numpy().sum() == pytest.approx(expected.values.sum())


def test_constant_model_has_zero_attributions_alone_and_in_voting():
    frame = FRAME.assign(town="Bath")
    result = uig.Explainer(DummyRegressor().fit(frame, Y), frame[:5])(frame[5:9])
    np.testing.assert_array_equal(result.values, np.zeros(frame[5:9].shape))
    np.testing.assert_allclose(result.base_values, Y.mean())
    vote = VotingRegressor([("mean", DummyRegressor()), ("ridge", Ridge())]).fit(X, Y)
    assert_matches_oracle(vote, vote.predict)


def test_per_row_target_selects_class_base_value():
    y = np.arange(len(X)) % 3
    explainer = uig.Explainer(LogisticRegression().fit(X, y), X)
    all_classes = explainer(X[1:9])
    selected = explainer(X[1:9], target=y[1:9])
    np.testing.assert_allclose(selected.base_values, all_classes.base_values[range(8), y[1:9]], atol=1e-12)
