"""The error estimate of a fixed number of nodes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.solvers.quadrature.test_quadrature import BASELINES, ROWS, build_network, compute_reported_error, integrate
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import RELU, Elementwise, ScalarFunction


@pytest.mark.parametrize(("n_steps", "degree"), [(2, 3), (6, 4), (7, 5), (20, 18)])
def test_low_degree_polynomial_has_negligible_estimated_error(n_steps, degree):
    power = ScalarFunction("power", lambda x: x**degree, lambda x, y: degree * x ** (degree - 1))
    function = chain(Elementwise(power, 5), Affine(np.ones((5, 1))))
    estimate = integrate(function, ROWS, BASELINES[:1], n_steps=n_steps)
    assert_allclose(estimate.values[:, 0], ROWS**degree - BASELINES[0] ** degree, rtol=1e-9, atol=1e-9)
    assert compute_reported_error(estimate).max() < 1e-11


def test_repeating_a_baseline_does_not_lower_the_estimate():
    function = build_network(RELU, 5, 16, 16, 1)
    single = integrate(function, ROWS, BASELINES[:1], n_steps=10)
    repeated = integrate(function, ROWS, BASELINES[:1].repeat(25, axis=0), n_steps=10)
    assert compute_reported_error(single).min() > 1e-3
    assert_allclose(repeated.variance, single.variance)
