"""Verification at the baselines, the warning threshold, and claims of exactness."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor

import unifiedig as uig
from unifiedig import extend
from unifiedig._engine.scales import Scale
from unifiedig._engine.verification import CompletenessCheck
from unifiedig._ir import Batch, Estimate, Options, Outputs, Paths, Solver
from unifiedig._ir.functions.affine import Affine, Identity

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROWS, BACKGROUND = np.random.default_rng(0).normal(size=(2, 12, 3))
SLOPES = np.array([0.5, -1.0, 0.25])
BASELINE_MISMATCH = "differs from the model's own prediction .* a baseline of row"


class Declared:
    """A model whose adapter returns `description`."""

    def __init__(self, description):
        self.description = description


extend.register(Declared, lambda model: model.description)


def make_model(add_error, link="identity"):
    """Return a model that is declared linear under `link`, but predicts `add_error(rows)` more than that."""

    def predict(rows):
        return (np.exp(rows @ SLOPES) if link == "log" else rows @ SLOPES) + add_error(rows)

    return Declared(extend.Affine(SLOPES, predict=predict, n_features=3, link=link))


def test_equal_errors_at_both_endpoints_do_not_cancel():
    with pytest.raises(RuntimeError, match=BASELINE_MISMATCH):
        uig.Explainer(make_model(lambda rows: 1.0), BACKGROUND)(ROWS)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("index", [0, 11])
def test_baseline_error_below_quadrature_tolerance_is_found(index, paired):
    model = make_model(lambda rows: 1e-6 * (rows == BACKGROUND[index]).all(axis=1), link="log")
    with pytest.raises(RuntimeError, match=BASELINE_MISMATCH):
        uig.Explainer(model, BACKGROUND, n_steps=20, paired=paired)(ROWS)


def test_sum_with_approximate_term_is_not_called_exact():
    network = MLPRegressor(hidden_layer_sizes=(4, 4), activation="tanh", max_iter=2, random_state=0)
    model = VotingRegressor([("linear", Ridge()), ("network", network)]).fit(ROWS, ROWS @ SLOPES)
    explanation = uig.Explainer(model, BACKGROUND)(ROWS)
    assert "quadrature" in explanation.method
    assert "exact" not in explanation.method
    assert explanation.integration_error.all()


def check_estimate(relative_error, *, gradient_scale=1.0, diagnose=None, **options):
    """Verify the attributions of a linear function, for which a solver claims `relative_error` (rows,)."""
    function = Affine(SLOPES[:, None])
    paths = Paths(ROWS, BACKGROUND[:1], np.ones(1), np.arange(len(ROWS)))
    batch = Batch(function, paths, lambda: function(ROWS), function(BACKGROUND[:1])[None], diagnose=diagnose)
    values = gradient_scale * (paths.compute_displacements() * SLOPES)[:, None]
    estimate = Estimate(values, variance=(relative_error * np.abs(values).sum(axis=(1, 2))) ** 2)
    solver = Solver("test", lambda paths: estimate, None, rtol=0.01, hint="Use more nodes.")
    check = CompletenessCheck(len(ROWS), 1, Outputs("regression", 1), replace(Options(), **options))
    check.check_estimate(
        batch, Scale("prediction", Identity(1), ["y"]), solver, batch.predict(), slice(0, len(ROWS)), estimate
    )
    check.report_failures()
    return check.integration_error


def test_small_estimated_error_is_reported_without_warning():
    assert_allclose(check_estimate(0.01), 0.01, rtol=0.02)


def test_large_estimated_error_warns_or_raises():
    errors = np.where(np.arange(len(ROWS)) == 7, 0.11, 0.09)
    message = r"1 of 12 rows \(7\): the values' estimated relative error .* Use more nodes"
    with pytest.warns(RuntimeWarning, match=message):
        check_estimate(errors)
    with pytest.raises(RuntimeError, match=message):
        check_estimate(errors, on_incomplete="raise")
    assert (check_estimate(errors, completeness_rtol=0.2) > 0.08).all()


def test_zero_gradients_report_full_error_and_diagnosed_cause():
    with pytest.warns(RuntimeWarning, match=r"\. No gradient reaches 12 rows\.$"):
        errors = check_estimate(0, gradient_scale=0, diagnose=lambda rows: f"No gradient reaches {len(rows)} rows.")
    assert_allclose(errors, 1)
