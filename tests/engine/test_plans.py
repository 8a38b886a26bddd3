"""What the calls of one explainer share does not change their results or their checks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import GradientBoostingClassifier

import unifiedig as uig
from unifiedig import extend
from unifiedig._engine import plans

X = np.random.default_rng(0).normal(size=(60, 3))
CLASSES = np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5])
MODEL = GradientBoostingClassifier(n_estimators=3, random_state=0).fit(X, CLASSES)


def test_solver_is_planned_once_for_calls_without_target(monkeypatch):
    functions = []
    plan_solver = plans.plan_solver

    def record_function(function, options):
        functions.append(function)
        return plan_solver(function, options)

    monkeypatch.setattr(plans, "plan_solver", record_function)
    explainer = uig.Explainer(MODEL, X[:10])
    for row in X[-3:]:
        explainer(row)
    assert len(functions) == 1


@pytest.mark.parametrize("options", [{}, {"output_scale": "probability"}, {"standard_error": True}], ids=str)
def test_result_does_not_depend_on_earlier_calls(options):
    explainer = uig.Explainer(MODEL, X[:10], **options)
    calls = [(X[-1:], None), (X[-4:], 2), (X[-9:], None), (X[-2:], "predicted"), (X[-2:].astype(np.float32), None)]
    for rows, target in calls:
        expected = uig.Explainer(MODEL, X[:10], **options)(rows, target)
        actual = explainer(rows, target)
        assert_array_equal(actual.values, expected.values)
        assert_array_equal(actual.base_values, expected.base_values)
        assert actual.output_names == expected.output_names
        actual.output_names.clear()


def test_paired_baselines_differ_between_calls():
    explainer = uig.Explainer(MODEL, pd.DataFrame(X[:2]), paired=True, output_scale="probability")
    for label in 0, 1:
        explanation = explainer(pd.DataFrame(X[-1:], index=[label]))
        assert_allclose(explanation.base_values, MODEL.predict_proba(X[label : label + 1]))


class ShiftedModel:
    """A linear model whose adapter adds 1e-3 to the intercept, which the completeness residual cannot show."""

    def predict(self, rows):
        return rows.sum(axis=1)


extend.register(ShiftedModel, lambda model: extend.Affine(np.ones(3), 1e-3, predict=model.predict, n_features=3))


def test_baseline_difference_is_compared_with_tolerance_of_each_call():
    explainer = uig.Explainer(ShiftedModel(), X[:10])
    explainer(np.full(3, 1e12))  # The difference is within rounding at this magnitude.
    with pytest.raises(RuntimeError, match="a baseline of row 0"):
        explainer(X[-1])
