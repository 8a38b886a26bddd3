"""``fallback="tree_numeric"``, against the oracle and against the exact solver."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import (
    AdaBoostRegressor,
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import unifiedig as uig
from tests.cases.trees import check_values, make_categorical_frame, make_classes, make_table

X, Y = make_table()
NUMERIC = {"fallback": "tree_numeric"}


class Opaque:
    """A third party's model, which shows only some attributes of the one inside."""

    def __init__(self, model, *names):
        for name in names or ["predict"]:
            setattr(self, name, getattr(model, name))


class Rule:
    def __init__(self, rule):
        self.predict = lambda rows: rule(*rows.T).astype(float)


def assert_solvers_agree(model, names, rows, *call, explainer=uig.Explainer, **options):
    options["baseline_weights"] = [1, 2, 0, 5]
    exact = explainer(model, rows[5:9], **options)(rows[:5], *call)
    scanned = explainer(Opaque(model, *names), rows[5:9], **NUMERIC, **options)(rows[:5], *call)
    assert scanned.method.startswith("numerical")
    assert (scanned.output_scale, scanned.output_names) == (exact.output_scale, exact.output_names)
    assert_allclose(scanned.base_values, exact.base_values)
    assert_allclose(scanned.values, exact.values, atol=1e-7)


@pytest.mark.parametrize("kind", ["continuous", "mixed", "integer"])
def test_ada_boost_regressor_matches_the_oracle(kind):
    rows, y = make_table(kind)
    check_values(AdaBoostRegressor(n_estimators=8, random_state=0).fit(rows, y), rows, **NUMERIC)


@pytest.mark.parametrize("kind", ["continuous", "mixed", "integer", "missing"])
def test_wrapped_forest_matches_exact_solver(kind):
    rows, y = make_table(kind)
    assert_solvers_agree(RandomForestRegressor(5, max_depth=5, random_state=0).fit(rows, y), [], rows)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_scores_probabilities_and_log_loss_match_exact_solver(n_classes):
    y = np.array(["c", "a", "b"])[make_classes(Y, n_classes)]
    boosted = GradientBoostingClassifier(n_estimators=4, random_state=0).fit(X, y)
    forest = RandomForestClassifier(4, max_depth=4, random_state=0).fit(X, y)
    for model, method in (boosted, "decision_function"), (forest, "predict_proba"):
        names = [method, "classes_"]
        assert_solvers_agree(model, names, X, probability_floor=0.01)
        assert_solvers_agree(model, names, X, "predicted", probability_floor=0.01)
        assert_solvers_agree(
            model, names, X, y[:5], explainer=uig.LossExplainer, loss="log_loss", probability_floor=0.01
        )


@pytest.mark.parametrize("option", ["paired", "standard_error"])
def test_paired_rows_and_standard_errors_use_per_path_values(option):
    model = RandomForestRegressor(4, max_depth=4, random_state=0).fit(X, Y)
    expected = np.array([uig.Explainer(model, baseline)(X[:4]).values for baseline in X[4:8]])
    result = uig.Explainer(Opaque(model), X[4:8], **NUMERIC, **{option: True})(X[:4])
    if option == "paired":
        assert_allclose(result.values, expected[range(4), range(4)], atol=1e-7)
    else:
        assert_allclose(result.standard_error, expected.std(axis=0, ddof=1) / 2, atol=1e-7)


def test_squared_error_and_declared_categories():
    model = RandomForestRegressor(4, max_depth=4, random_state=0).fit(X, Y)
    assert_solvers_agree(model, [], X, Y[:5], explainer=uig.LossExplainer)
    assert_solvers_agree(model, [], X, categorical_features=[2])


def test_fallback_after_pipeline_steps():
    model = make_pipeline(StandardScaler(), AdaBoostRegressor(n_estimators=5, random_state=0))
    check_values(model.fit(X, Y), X, **NUMERIC)
    frame, price = make_categorical_frame()
    model = make_pipeline(OneHotEncoder(), AdaBoostRegressor(n_estimators=5, random_state=0))
    check_values(model.fit(frame[["town", "kind"]], price), frame[["town", "kind"]], **NUMERIC)


def explain_rule(rule, row, **options):
    return uig.Explainer(Rule(rule), np.zeros(len(row)), **NUMERIC, **options)(row).values[0]


def test_ties_are_split_even_when_they_cancel():
    assert_allclose(explain_rule(lambda a, b: (a > 0.5) & (b > 0.5), [1, 1]), [0.5, 0.5])
    assert_allclose(explain_rule(lambda a, b: 1 * (a > 0.5) - (b > 0.5), [1, 1]), [1, -1])


def test_many_tied_features_get_shapley_values():
    assert_allclose(explain_rule(lambda *x: np.arange(30) @ (np.array(x) > 0.5), np.ones(30)), np.arange(30), atol=1e-9)


def test_refinement_separates_close_jumps_even_if_they_cancel():
    def predict_close_jumps(a, b):
        return (a > 0.30) & (b > 0.31)

    assert_allclose(explain_rule(predict_close_jumps, [1, 1], tree_grid_size=8, tree_max_refine=0), [0.5, 0.5])
    assert_allclose(explain_rule(predict_close_jumps, [1, 1], tree_grid_size=8), [0, 1])

    def predict_canceling_jumps(a, b):
        return 1 * (a > 0.30) - (b > 0.31)

    assert_allclose(explain_rule(predict_canceling_jumps, [1, 1], tree_grid_size=8), [1, -1])
    assert_allclose(explain_rule(lambda a, b: (a > 0.3) & (b < 0.30005), [1, 1]), [1, -1])
    assert_allclose(explain_rule(lambda a, b: (a > 0.30005) & (b < 0.3), [1, 1]), [0, 0])


def test_exact_solver_takes_precedence():
    model = RandomForestRegressor(2, max_depth=3).fit(X, Y)
    assert uig.Explainer(model, X[:2], **NUMERIC)(X[2]).method == "exact tree crossings"


def test_memory_does_not_grow_with_the_paths():
    explainer = uig.Explainer(Rule(lambda a, b, c, d: (c > 0) * (d > 0)), X[:60], **NUMERIC)
    explainer(X[0])
    tracemalloc.start()
    explainer(X[:100])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6  # All the points at once take 200 MB.


def test_native_categories_raise():
    frame, price = make_categorical_frame()
    model = HistGradientBoostingRegressor(max_iter=2).fit(frame, price)
    with pytest.raises(ValueError, match="native categorical"):
        uig.Explainer(Opaque(model, "predict", "is_categorical_"), frame[:3], **NUMERIC)
    with pytest.raises(ValueError, match="'town' of background contains categories"):
        uig.Explainer(Opaque(DummyRegressor().fit(frame, price)), frame[:3], **NUMERIC)


def test_models_without_threshold_jumps_raise():
    with pytest.raises(ValueError, match="finite_difference"):
        uig.Explainer(Opaque(Ridge().fit(X, Y)), X[:2], **NUMERIC)(X[2])
    with pytest.raises(TypeError, match="KNeighborsRegressor"):
        uig.Explainer(KNeighborsRegressor().fit(X, Y), X[:2], **NUMERIC)


def test_model_on_frames_gets_frames():
    frame = pd.DataFrame(X, columns=list("abcd"))

    class ByName:
        def predict(self, rows):
            return (rows["c"] > 0) * 2.0 + (rows["d"] > 0)

    check_values(ByName(), frame, **NUMERIC)


def test_oblique_boundary_raises():
    for oblique in (lambda a, b, c, d: np.floor(3 * (c + d))), (lambda a, b, c, d: c**2 - d > 0.3):
        with pytest.raises(ValueError, match="mix several features"):
            uig.Explainer(Rule(oblique), X[:9], **NUMERIC)(X[9:18])
