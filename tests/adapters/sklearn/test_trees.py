"""scikit-learn's tree ensembles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    BaggingClassifier,
    BaggingRegressor,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import unifiedig as uig
from tests.cases.trees import (
    build_log_odds_link,
    build_score_function,
    check_values,
    make_categorical_frame,
    make_classes,
    make_table,
)
from tests.oracle import center_scores, compute_smooth_oracle, compute_step_oracle

X, Y = make_table()
SCORE_CLASSIFIERS = {
    "boosting": lambda: GradientBoostingClassifier(n_estimators=5),
    "from zero": lambda: GradientBoostingClassifier(n_estimators=5, init="zero"),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=4),
    "ada": lambda: AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), n_estimators=8, random_state=0),
}
PROBABILITY_CLASSIFIERS = {
    "tree": lambda **options: DecisionTreeClassifier(random_state=0, **options),
    "forest": lambda **options: RandomForestClassifier(5, class_weight="balanced", random_state=0, **options),
    "extra": lambda **options: ExtraTreesClassifier(5, random_state=0, **options),
    "bagging": lambda **options: BaggingClassifier(
        DecisionTreeClassifier(**options), 5, max_features=3, random_state=0
    ),
}


def test_values_are_invariant_to_split_order():
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    trees = [DecisionTreeRegressor(random_state=seed).fit(corners, [0, 0, 0, 1]) for seed in range(6)]
    assert {tree.tree_.feature[0] for tree in trees} == {0, 1}
    for tree in trees:
        assert_allclose(uig.Explainer(tree, 0)([1, 1]).values, [[0.5, 0.5]])
    assert_allclose(uig.Explainer(DecisionTreeRegressor().fit(corners, corners @ [1, 2]), 0)([1, 1]).values, [[1, 2]])


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", SCORE_CLASSIFIERS)
def test_classifiers_are_explained_on_their_scores(name, n_classes):
    model = SCORE_CLASSIFIERS[name]().fit(X, make_classes(Y, n_classes))
    check_values(model, X, build_score_function(model.decision_function))


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [(SCORE_CLASSIFIERS[name](), k) for name in SCORE_CLASSIFIERS for k in (2, 3)]
    + [(GradientBoostingClassifier(n_estimators=5, loss="exponential"), 2)],
)
def test_log_loss_matches_predict_proba(model, n_classes):
    y = make_classes(Y, n_classes)
    explanation = uig.LossExplainer(model.fit(X, y), X[9:14], loss="log_loss")(X[:9], y[:9])
    expected = -np.log(model.predict_proba(X[:9])[np.arange(9), y[:9]])
    assert_allclose(explanation.base_values + explanation.values.sum(axis=1), expected, atol=1e-9)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", PROBABILITY_CLASSIFIERS)
def test_probabilities_are_explained_as_ensemble_log_odds(name, n_classes):
    noisy = make_classes(Y + 3 * np.random.default_rng(0).normal(size=len(Y)), n_classes)
    model = PROBABILITY_CLASSIFIERS[name](min_samples_leaf=30).fit(X, noisy)
    check_values(model, X, model.predict_proba, link=build_log_odds_link(), atol=1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", PROBABILITY_CLASSIFIERS)
def test_zero_probability_requires_probability_floor(name, n_classes):
    model = PROBABILITY_CLASSIFIERS[name]().fit(X, make_classes(Y, n_classes))
    with pytest.raises(ValueError, match="probability_floor"):
        uig.Explainer(model, X[3:50])(X[:50])
    check_values(model, X, model.predict_proba, link=build_log_odds_link(0.01), probability_floor=0.01, atol=1e-6)


def test_bagged_tree_with_missing_classes():
    y = np.where(np.arange(len(Y)) % 100 == 0, 0, 1 + make_classes(Y, 2))
    model = BaggingClassifier(n_estimators=6, max_samples=30, random_state=0).fit(X, y)
    check_values(model, X, model.predict_proba, link=build_log_odds_link(0.1), probability_floor=0.1, atol=1e-6)


def test_multi_output_forest():
    check_values(RandomForestRegressor(3, max_depth=5, random_state=0).fit(X, np.c_[Y, X[:, 2] * Y]), X)


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "quantile"])
def test_boosting_with_other_losses(loss):
    check_values(GradientBoostingRegressor(loss=loss, n_estimators=8, subsample=0.7, random_state=0).fit(X, Y), X)


def test_boosting_with_early_stopping():
    settings = {"learning_rate": 0.9, "n_iter_no_change": 1, "random_state": 0}
    plain = GradientBoostingRegressor(**settings).fit(X, Y)
    histogram = HistGradientBoostingRegressor(early_stopping=True, **settings).fit(X, Y)
    assert max(plain.n_estimators_, histogram.n_iter_) < 50
    check_values(plain, X)
    check_values(histogram, X)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_log_link_values_sum_to_prediction(loss):
    model = HistGradientBoostingRegressor(loss=loss, max_iter=6).fit(X, Y)
    check_values(model, X, lambda rows: np.log(model.predict(rows)), link=np.exp)


def test_histogram_boosting_with_categorical_array_columns():
    frame, price = make_categorical_frame()
    array = np.c_[frame["size"], frame.town.cat.codes * 7, frame.garden, frame.kind.cat.codes]
    model = HistGradientBoostingRegressor(max_iter=6, categorical_features=[1, 3]).fit(array, price)
    array[:2, 1] = [2.5, -1]
    check_values(model, array, categorical=[1, 3])


def test_linear_init_attributions_are_added():
    model = GradientBoostingRegressor(n_estimators=8, init=Ridge()).fit(X, Y)

    def predict_trees(rows):
        return sum(model.learning_rate * tree.predict(rows) for tree in model.estimators_[:, 0])

    expected = compute_step_oracle(predict_trees, X[:3], X[3:5]) + model.init_.coef_ * (X[:3] - X[3:5].mean(axis=0))
    assert_allclose(uig.Explainer(model, X[3:5])(X[:3]).values, expected, atol=1e-9)


def test_tree_init_matches_oracle():
    check_values(GradientBoostingRegressor(n_estimators=8, init=DecisionTreeRegressor(max_depth=2)).fit(X, Y), X)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classifier_init_attributions_are_added(n_classes):
    model = GradientBoostingClassifier(n_estimators=4, init=LogisticRegression()).fit(X, make_classes(Y, n_classes))

    def predict_trees(rows):
        sums = np.array([[tree.predict(rows) for tree in stage] for stage in model.estimators_]).sum(axis=0).T
        return model.learning_rate * (sums[:, 0] if n_classes == 2 else center_scores(sums))

    init_values = compute_smooth_oracle(build_score_function(model.init_.decision_function), X[:3], X[3:5])
    expected = compute_step_oracle(predict_trees, X[:3], X[3:5]) + init_values
    assert_allclose(uig.Explainer(model, X[3:5])(X[:3]).values, expected, atol=1e-5)


def test_bagged_linear_models():
    model = BaggingRegressor(Ridge(), 4, max_features=3, bootstrap_features=True, random_state=0).fit(X, Y)
    expected = compute_smooth_oracle(model.predict, X[:3], X[3:5])
    assert_allclose(uig.Explainer(model, X[3:5])(X[:3]).values, expected, atol=1e-7)


def test_bagged_boosters():
    check_values(
        BaggingRegressor(GradientBoostingRegressor(n_estimators=4), 3, max_features=3, random_state=0).fit(X, Y), X
    )


@pytest.mark.parametrize("settings", [{}, {"max_features": 3, "contamination": 0.1}])
def test_isolation_forest_is_explained_on_its_decision_function(settings):
    model = IsolationForest(n_estimators=5, random_state=0, **settings).fit(X)

    def compute_exponent(rows):
        return np.log(-model.score_samples(rows))

    def apply_link(exponent):
        return -np.exp(exponent) - model.offset_

    check_values(
        model, X, compute_exponent, link=apply_link, categorical=[0, 1], categorical_features=[0, 1], atol=1e-8
    )


def test_unsupported_tree_models_are_rejected():
    with pytest.raises(TypeError, match="tree_numeric"):
        uig.Explainer(AdaBoostRegressor(n_estimators=3).fit(X, Y), X[:3])
    with pytest.raises(TypeError, match="has 3 classes"):
        uig.Explainer(RandomForestClassifier(2).fit(X, np.c_[make_classes(Y, 2), make_classes(Y, 3)]), X[:3])


@pytest.mark.parametrize(("invalid_value", "message"), [(np.nan, "missing"), (1e39, "float32")])
def test_invalid_value_error_names_column(invalid_value, message):
    with pytest.raises(ValueError, match=f"Column 2 of X .*{message}"):
        uig.Explainer(GradientBoostingRegressor(n_estimators=2).fit(X, Y), X[:3])([0, 0, invalid_value, 0])
