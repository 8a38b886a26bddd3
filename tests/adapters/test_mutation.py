"""Detection of models that are mutated after their explainer was built."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder, PowerTransformer, StandardScaler
from sklearn.random_projection import SparseRandomProjection
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.cases.data import make_table

X, Y = make_table()
PROJECTION = SparseRandomProjection(3, density=0.9, random_state=0)
ROWS = X[X.is_new == 0][:3]


def make_scaled_ridge():
    return make_pipeline(StandardScaler(), Ridge())


def make_column_pipeline():
    columns = make_column_transformer((OneHotEncoder(), ["is_new"]), remainder=PowerTransformer())
    return make_pipeline(columns, Ridge())


def make_voting_regressor():
    return VotingRegressor([("a", Ridge()), ("b", DecisionTreeRegressor(max_depth=3))])


def perturb(array):
    """Perturb `array` in place by an amount too small to change a prediction detectably."""
    array.flat[-1] = np.nextafter(array.flat[-1], np.inf)


MUTATIONS = {
    "last step replaced": (make_scaled_ridge(), lambda m: m.set_params(ridge=Ridge().fit(m[0].transform(X), -Y))),
    "step inserted": (
        make_scaled_ridge(),
        lambda m: m.steps.insert(0, ("twice", FunctionTransformer(lambda x: 2 * x))),
    ),
    "step switched off": (make_scaled_ridge(), lambda m: m.set_params(standardscaler="passthrough")),
    "parameter of a step": (make_scaled_ridge(), lambda m: m.set_params(standardscaler__with_mean=False)),
    "function of a step": (make_pipeline(FunctionTransformer(np.tanh), SVR()), lambda m: m[0].set_params(func=np.sin)),
    "member of a union": (
        make_pipeline(make_union(MinMaxScaler()), SVR()),
        lambda m: perturb(m[0]["minmaxscaler"].min_),
    ),
    "step in a branch": (make_column_pipeline(), lambda m: m[0].named_transformers_["remainder"].fit(X.iloc[:99, :3])),
    "private part of a step": (
        make_column_pipeline(),
        lambda m: perturb(m[0].named_transformers_["remainder"]._scaler.mean_),
    ),
    "coefficient that the rows do not use": (Ridge(), lambda m: m.coef_.put(3, 0)),
    "intercept": (Ridge(), lambda m: setattr(m, "intercept_", 0.0)),
    "trained further": (SGDRegressor(), lambda m: m.partial_fit(X[:1], Y[:1])),
    "layer": (MLPRegressor(max_iter=3), lambda m: perturb(m.coefs_[1])),
    "kernel": (SVR(), lambda m: m.set_params(kernel="linear")),
    "leaf": (DecisionTreeRegressor(), lambda m: perturb(m.tree_.value)),
    "threshold in a forest": (RandomForestRegressor(30), lambda m: perturb(m.estimators_[-1].tree_.threshold[:1])),
    "tree dropped": (RandomForestRegressor(5), lambda m: m.estimators_.pop()),
    "tree refitted": (RandomForestRegressor(5), lambda m: m.estimators_[3].fit(X.to_numpy(), Y)),
    "forest grown": (RandomForestRegressor(5, warm_start=True), lambda m: m.set_params(n_estimators=6).fit(X, Y)),
    "stage replaced": (GradientBoostingRegressor(), lambda m: m.estimators_.put(99, copy.copy(m.estimators_[99, 0]))),
    "learning rate": (GradientBoostingRegressor(), lambda m: m.set_params(learning_rate=0.2)),
    "histogram leaf": (
        HistGradientBoostingRegressor(max_iter=5),
        lambda m: perturb(m._predictors[4][0].nodes["value"]),
    ),
    "weights of a vote": (make_voting_regressor(), lambda m: m.set_params(weights=[1, 3])),
    "member of a vote": (make_voting_regressor(), lambda m: perturb(m.estimators_[0].coef_)),
    "best of a search": (GridSearchCV(make_scaled_ridge(), {}, cv=2), lambda m: perturb(m.best_estimator_[0].scale_)),
    "frozen": (FrozenEstimator(make_scaled_ridge().fit(X, Y)), lambda m: m.estimator.fit(X, -Y)),
    "sparse matrix": (make_pipeline(PROJECTION, SVR()), lambda m: perturb(m[0].components_.data)),
    "target": (TransformedTargetRegressor(transformer=MinMaxScaler()), lambda m: perturb(m.transformer_.min_)),
}


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize(("model", "mutate"), MUTATIONS.values(), ids=MUTATIONS)
def test_mutated_model_requires_new_explainer(model, mutate):
    explainer = uig.Explainer(model.fit(X, Y), X[:20], check_completeness=False)
    explainer(ROWS)
    mutate(model)
    with pytest.raises(RuntimeError, match=r"changed after this explainer was built\. Build a new explainer"):
        explainer(ROWS)
    assert_allclose(uig.Explainer(model, X[:20])(ROWS).base_values, model.predict(X[:20]).mean())


def test_calibrator_mutation_is_detected():
    model = CalibratedClassifierCV(LogisticRegression(), cv=2).fit(X, Y > 0)
    explainer = uig.Explainer(model, X[:20])
    model.calibrated_classifiers_[1].calibrators[0].b_ += 1e-12
    with pytest.raises(RuntimeError, match="changed after"):
        explainer(ROWS)


def test_leaf_edit_that_changes_no_prediction_is_detected_at_a_fixed_call_number():
    model = RandomForestRegressor(20, random_state=0).fit(X, Y)
    explainer = uig.Explainer(model, X[:2])
    for _ in range(4):
        explainer(ROWS)
    perturb(model.estimators_[-1].tree_.value)
    for _ in range(3):
        explainer(ROWS)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="DecisionTreeRegressor was refitted or changed"):
            explainer(ROWS)


def test_leaf_edit_that_changes_a_prediction_is_detected_between_deep_checks():
    model = RandomForestRegressor(20, random_state=0).fit(X, Y)
    explainer = uig.Explainer(model, X[:2])
    for _ in range(4):
        explainer(ROWS)
    tree = model.estimators_[-1]
    tree.tree_.value[tree.apply(ROWS.to_numpy())] += 1
    with pytest.raises(RuntimeError, match="changed after the explainer was built"):
        explainer(ROWS)


THRESHOLD_MUTATIONS = {
    "fixed": (FixedThresholdClassifier(LogisticRegression()), lambda m: m.set_params(threshold=0.99)),
    "positive label": (
        FixedThresholdClassifier(LogisticRegression(), threshold=0.9),
        lambda m: m.set_params(pos_label=0),
    ),
    "tuned": (TunedThresholdClassifierCV(LogisticRegression(), cv=2), lambda m: setattr(m, "best_threshold_", 0.99)),
    "in a pipeline": (
        make_pipeline(StandardScaler(), FixedThresholdClassifier(RandomForestClassifier(20))),
        lambda m: m[-1].set_params(threshold=0.99),
    ),
}


@pytest.mark.parametrize(("model", "mutate"), THRESHOLD_MUTATIONS.values(), ids=THRESHOLD_MUTATIONS)
def test_changed_decision_threshold_is_detected_at_the_next_call(model, mutate):
    explainer = uig.Explainer(model.fit(X, (Y > 0).astype(int)), X[:3], output_scale="probability")
    for _ in range(2):
        explainer(ROWS, target="predicted")
    mutate(model)
    with pytest.raises(RuntimeError, match="Build a new explainer"):
        explainer(ROWS, target="predicted")
    result = uig.Explainer(model, X[:3], output_scale="probability")(X[:20], target="predicted")
    assert list(result.output_names) == list(map(str, model.predict(X[:20])))


def test_irrelevant_changes_are_not_reported():
    template = make_column_pipeline().fit(X, Y)
    model = VotingRegressor([("a", GridSearchCV(template, {}, cv=2)), ("b", RandomForestRegressor(3))]).fit(X, Y)
    explainer = uig.Explainer(model, X[:20])
    before = explainer(ROWS).values

    template.set_params(ridge__alpha=9).fit(X, -Y)
    model.set_params(n_jobs=2, verbose=True).score(X, Y)
    assert model.estimators_[1].feature_importances_.sum() > 0
    assert model._repr_html_()
    assert pickle.loads(pickle.dumps(model)).get_params()
    assert_array_equal(explainer(ROWS).values, before)


def test_function_with_mutated_state_is_rejected():
    state = {"slope": 1.0}
    explainer = uig.Explainer(lambda t: t.age + state["slope"] * t.is_new, X[:20], fallback="finite_difference")
    state["slope"] = 1.01
    with pytest.raises(RuntimeError, match="build a new explainer"):
        explainer(ROWS)
