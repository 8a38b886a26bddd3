"""Rules on several columns that hold only on a short interval of a path, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import unifiedig as uig
from tests.cases.opaque_pipelines import KINDS, fit_opaque_pipeline, sample_rows
from tests.cases.raw_tables import assert_near

TRAINING = pd.DataFrame(np.random.default_rng(0).uniform(0, 100, (300, 2)), columns=["age", "income"])
ZERO_BASELINE = pd.DataFrame({"age": [0.0], "income": [0.0]})


def fit_rule(rule):
    """Return a pipeline that predicts ``3 * rule(X)``."""
    model = make_pipeline(FunctionTransformer(lambda X: X.assign(rule=rule(X))), LinearRegression())
    return model.fit(TRAINING, 3 * rule(TRAINING))


@pytest.mark.parametrize("duration", [1e-2, 1e-3, 1e-5])
def test_rule_that_holds_briefly_is_attributed_to_both_features(duration):
    row = pd.DataFrame({"age": [40 / 0.7], "income": [60 / (0.7 + duration)]})
    explanation = uig.Explainer(fit_rule(lambda X: (X.age > 40) & (X.income < 60)), ZERO_BASELINE)(row)
    assert_allclose(explanation.values, [[3, -3]], atol=1e-6)
    assert explanation.integration_error[0] > 0
    assert "exact" not in explanation.method


@pytest.mark.parametrize("scale", [2, 3], ids=["midpoint", "first third"])
def test_simultaneous_crossings_get_shapley_values(scale):
    row = pd.DataFrame({"age": [40.0 * scale], "income": [60.0 * scale]})
    values = uig.Explainer(fit_rule(lambda X: (X.age > 40) & (X.income < 60)), ZERO_BASELINE)(row).values
    assert_allclose(values, [[1.5, -1.5]], atol=1e-6)


def test_path_along_the_boundary_of_a_rule_has_no_jump():
    values = uig.Explainer(fit_rule(lambda X: X.age > X.income), ZERO_BASELINE)(ZERO_BASELINE + 70).values
    assert_allclose(values, 0, atol=1e-9)


def test_path_nearly_parallel_to_a_boundary_splits_its_jump_by_rates():
    baseline = pd.DataFrame({"age": [0.0], "income": [0.3]})
    row = pd.DataFrame({"age": [80.0], "income": [79.3]})
    values = uig.Explainer(fit_rule(lambda X: X.age > X.income), baseline)(row).values
    assert_allclose(values, [[3 * 80, -3 * 79]], rtol=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_match_the_closed_form_in_a_batch_and_alone(kind):
    rng = np.random.default_rng(7)
    pipeline = fit_opaque_pipeline(kind, rng)
    X = sample_rows(rng, 20)
    background = sample_rows(rng, 10)
    explainer = uig.Explainer(pipeline.model, background)
    expected = pipeline.compute_expected(X, background)
    assert_near(explainer(X).values, expected, 0.01)
    assert_near(explainer(X[-1:]).values, expected[-1:], 0.01)
