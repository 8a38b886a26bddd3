import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss
from sklearn.tree import DecisionTreeClassifier

import unifiedig as uig
from tests.cases.data import make_labels, make_table
from tests.oracle import center_scores, compute_smooth_oracle, compute_step_oracle

FRAME, Y = make_table()
X = FRAME.to_numpy()
ROWS, BACKGROUND, WEIGHTS = X[:4], X[4:7], [1, 2, 3]


def test_linked_jumps_are_attributed_in_path_order():
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    model = HistGradientBoostingRegressor(loss="poisson", min_samples_leaf=1, learning_rate=0.5)
    model.fit(corners, [1, 3, 2, 6])
    np.testing.assert_allclose(uig.Explainer(model, 0)([[1, 0.9], [0.9, 1]]).values, [[1, 4], [3, 2]], atol=1e-3)
    np.testing.assert_allclose(uig.Explainer(model, 0)([1, 1]).values, [[2, 3]], atol=1e-3)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("floor", [1e-3, 0.15])
def test_probability_forest_matches_the_oracle(n_classes, floor):
    model = RandomForestClassifier(8, random_state=0).fit(X, make_labels(Y, range(n_classes)))

    def apply_link(p):
        scores = np.log(np.maximum(p, floor))
        return scores[:, 1] - scores[:, 0] if n_classes == 2 else center_scores(scores)

    result = uig.Explainer(model, BACKGROUND, baseline_weights=WEIGHTS, probability_floor=floor)(ROWS)
    expected = compute_step_oracle(model.predict_proba, ROWS, BACKGROUND, WEIGHTS, link=apply_link, grid=50_001)
    np.testing.assert_allclose(result.values, expected, atol=1e-5)


def test_zero_probability_inside_path_raises():
    tree = DecisionTreeClassifier().fit([[0], [0], [1], [2], [2]], [0, 1, 0, 0, 1])
    assert uig.Explainer(tree, 0)([0.2]).values == 0
    with pytest.raises(ValueError, match="probability_floor=1e-3"):
        uig.Explainer(tree, 0)([2])


def evaluate_per_row(compute_expected, y):
    return np.concatenate([compute_expected(ROWS[i : i + 1], label) for i, label in enumerate(y)])


def build_log_loss(k):
    def compute_loss(scores):
        scores = np.c_[0 * scores, scores] if scores.ndim == 1 else scores
        return logsumexp(scores, axis=1) - scores[:, k]

    return compute_loss


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (Ridge(), Y),
        (Ridge(), np.c_[Y, Y**2 / 9]),
        (PoissonRegressor(), np.exp(Y / 4)),
        (GradientBoostingRegressor(n_estimators=15), Y),
        (RandomForestRegressor(3, max_depth=5, random_state=0), np.c_[Y, Y**2 / 9]),
    ],
)
def test_squared_error_matches_the_oracle(model, y):
    model.fit(X, y)

    def compute_expected(row, label):
        def compute_loss(prediction):
            return ((prediction - label) ** 2).reshape(len(prediction), -1).sum(axis=1)

        if hasattr(model, "coef_"):
            return compute_smooth_oracle(lambda x: compute_loss(model.predict(x)), row, BACKGROUND, WEIGHTS)
        return compute_step_oracle(model.predict, row, BACKGROUND, WEIGHTS, link=compute_loss)

    result = uig.LossExplainer(model, BACKGROUND, baseline_weights=WEIGHTS)(ROWS, y[:4])
    np.testing.assert_allclose(result.values, evaluate_per_row(compute_expected, y[:4]), atol=1e-6)
    assert result.output_scale == "loss"
    loss_reduction = uig.LossExplainer(model, BACKGROUND, baseline_weights=WEIGHTS, direction="loss_reduction")(
        ROWS, y[:4]
    )
    np.testing.assert_array_equal(loss_reduction.values, -result.values)


@pytest.mark.parametrize("names", [["no", "yes"], [3, 1, 2]])
@pytest.mark.parametrize("model", [LogisticRegression(), GradientBoostingClassifier(n_estimators=8)], ids=repr)
def test_log_loss_matches_the_oracle_and_scikit_learn(model, names):
    y = make_labels(Y, names)
    model.fit(X, y)

    def compute_expected(row, label):
        loss = build_log_loss(list(model.classes_).index(label))
        if hasattr(model, "coef_"):
            return compute_smooth_oracle(lambda x: loss(model.decision_function(x)), row, BACKGROUND, WEIGHTS)
        return compute_step_oracle(model.decision_function, row, BACKGROUND, WEIGHTS, link=loss)

    result = uig.LossExplainer(model, BACKGROUND, baseline_weights=WEIGHTS, loss="log_loss")(ROWS, y[:4])
    np.testing.assert_allclose(result.values, evaluate_per_row(compute_expected, y[:4]), atol=1e-6)
    total = (result.base_values + result.values.sum(axis=1)).mean()
    assert total == pytest.approx(log_loss(y[:4], model.predict_proba(ROWS), labels=model.classes_))


def test_loss_rejects_incompatible_model_or_labels():
    regressor, classifier = Ridge().fit(X, Y), LogisticRegression().fit(X, make_labels(Y, ["no", "yes"]))
    with pytest.raises(ValueError, match="use loss='squared_error'"):
        uig.LossExplainer(regressor, X, loss="log_loss")
    with pytest.raises(ValueError, match="use loss='log_loss'"):
        uig.LossExplainer(classifier, X)
    with pytest.raises(ValueError, match="y holds 1"):
        uig.LossExplainer(classifier, X, loss="log_loss")(ROWS[0], 1)
    with pytest.raises(ValueError, match="y has shape"):
        uig.LossExplainer(regressor, X)(ROWS, Y)
    with pytest.raises(ValueError, match="y must hold finite"):
        uig.LossExplainer(regressor, X)(ROWS[0], np.nan)
