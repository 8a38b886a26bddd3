"""The predicted class and log loss of scikit-learn's classifiers match their prediction methods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import BernoulliNB, GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import unifiedig as uig
from tests.links import check_class, check_loss, make_noisy_classes
from tests.oracle import center_scores, compute_smooth_oracle
from unifiedig._adapters.sklearn import linear

BAGGED = BaggingClassifier(LogisticRegression(), 3, max_features=2, random_state=0)
MODELS = {
    "logistic": LogisticRegression(),
    "logistic cv": LogisticRegressionCV(Cs=2, cv=2),
    "sgd": SGDClassifier(loss="log_loss", alpha=0.1, random_state=0),
    "huber": SGDClassifier(loss="modified_huber", alpha=0.1, random_state=0),
    "lda": LinearDiscriminantAnalysis(),
    "qda": QuadraticDiscriminantAnalysis(),
    "gaussian": GaussianNB(),
    "bernoulli": BernoulliNB(),
    "mlp": MLPClassifier(5, max_iter=20, random_state=0),
    "forest": RandomForestClassifier(4, max_depth=5, random_state=0),
    "boosting": GradientBoostingClassifier(n_estimators=4),
    "histogram": HistGradientBoostingClassifier(max_iter=4),
    "ada": AdaBoostClassifier(n_estimators=4),
    "one-vs-rest": OneVsRestClassifier(LogisticRegression()),
    "tied trees": OneVsRestClassifier(DecisionTreeClassifier(min_samples_leaf=2, random_state=0)),
    "vote of bagged scores": VotingClassifier([("bag", BAGGED), ("lda", LinearDiscriminantAnalysis())], voting="soft"),
    "stack": StackingClassifier(
        [("nb", GaussianNB())], SGDClassifier(loss="log_loss", alpha=0.1, random_state=0), cv=2
    ),
    "calibrated bagged scores": CalibratedClassifierCV(BAGGED, cv=2),
}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_predicted_class_and_loss_match_model(name, n_classes):
    X, y = make_noisy_classes(n_classes)
    model = clone(MODELS[name]).fit(X, y)
    # The probabilities are undefined on rows for which every tree predicts zero.
    rows = np.flatnonzero(sum(member.predict_proba(X)[:, 1] for member in model.estimators_)) if "tie" in name else ...
    check_class(model, X[rows])
    check_loss(model, X[rows], y[rows])


def test_zero_score_predicts_same_class_as_model():
    X = np.array([[0.0], [0.0], [1.0], [1.0]])
    y = np.array([0, 1, 0, 1])
    for model in GradientBoostingClassifier(n_estimators=1), HistGradientBoostingClassifier(), LogisticRegression():
        assert not model.fit(X, y).decision_function(X).any()
        check_class(model, X)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_bagging_loss_uses_mean_probability(n_classes):
    X, y = make_noisy_classes(n_classes)
    model = clone(BAGGED).fit(X, y)
    values = uig.LossExplainer(model, X[3:5], loss="log_loss")(X[:3], [1, 1, 1]).values
    expected = compute_smooth_oracle(lambda rows: -np.log(model.predict_proba(rows)[:, 1]), X[:3], X[3:5])
    assert_allclose(values, expected, atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: make_pipeline(StandardScaler(), model)])
def test_verification_detects_wrong_link(wrap, monkeypatch):
    X, y = make_noisy_classes(3)
    model = wrap(clone(MODELS["sgd"])).fit(X, y)
    monkeypatch.setitem(linear.ADAPTERS, "SGDClassifier", linear.ADAPTERS["Ridge"])
    with pytest.raises(RuntimeError, match="differs from its own predict_proba"):
        uig.LossExplainer(model, X[:1], loss="log_loss")(X, y)


# Temperature scaling requires scikit-learn 1.8.
CALIBRATION_METHODS = [
    name for name in ("sigmoid", "isotonic", "temperature") if name in CalibratedClassifierCV.__doc__
]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", [method for method in CALIBRATION_METHODS if method != "isotonic"])
@pytest.mark.parametrize("inner", [LinearSVC(), LogisticRegression(), GaussianNB()], ids=str)
def test_calibrated_classifier_matches_oracle(inner, method, n_classes):
    X, y = make_noisy_classes(n_classes)
    model = CalibratedClassifierCV(inner, method=method, cv=2).fit(X, y)

    def compute_scores(rows):
        log_probabilities = np.log(model.predict_proba(rows))
        return log_probabilities[:, 1] - log_probabilities[:, 0] if n_classes == 2 else center_scores(log_probabilities)

    expected = compute_smooth_oracle(compute_scores, X[:3], X[3:5])
    assert_allclose(uig.Explainer(model, X[3:5])(X[:3]).values, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", CALIBRATION_METHODS)
@pytest.mark.parametrize("inner", [LogisticRegression(), MODELS["forest"]], ids=["logistic", "forest"])
def test_calibration_handles_saturated_probabilities(inner, method, dtype):
    X, y = make_noisy_classes(2)
    X = X.astype(dtype)
    model = CalibratedClassifierCV(make_pipeline(StandardScaler(), inner), method=method, cv=2).fit(X, y)
    extreme_rows = X[:20] * dtype(1000)
    result = uig.Explainer(model, X[:2], probability_floor=1e-3)(extreme_rows)
    log_probabilities = np.log(np.maximum(model.predict_proba(extreme_rows), 1e-3))
    expected = log_probabilities[:, 1] - log_probabilities[:, 0]
    assert_allclose(result.base_values + result.values.sum(axis=1), expected, atol=0.05)
