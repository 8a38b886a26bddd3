"""The adaptive rule over gates, on sums of sigmoids in the log gate, whose integrals have a closed form."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.special import expit

from unifiedig._solvers.quadrature.gates import FIRST_NODE_COUNT, GatePaths, integrate_gates
from unifiedig._solvers.quadrature.segments import Tolerance

TOLERANCE = Tolerance(rtol=0.04, node_limit=257, eps=1e-16, residual_rtol=0.025)


def integrate_sigmoids(centers, weights, tolerance=TOLERANCE, jump=0.0):
    """Integrate ``weights @ expit(log_gate - centers)``, plus a `jump` at a log gate of -2.

    `centers` has shape (paths, terms) and `weights` (gates, terms). Return the values, the estimated relative errors,
    the expected values and each path's node count.
    """
    centers = np.array(centers, float)
    weights = np.array(weights, float)
    node_counts = np.zeros(len(centers), int)

    def evaluate(path_indices, log_gates):
        np.add.at(node_counts, path_indices, 1)
        terms = expit(log_gates[:, None] - centers[path_indices])
        outputs = terms @ weights.sum(axis=0) + jump * (log_gates > -2)
        return outputs[:, None], (terms * (1 - terms) @ weights.T)[:, None]

    expected = expit(-centers) @ weights.T
    endpoints = np.array([np.zeros(len(centers)), expected.sum(axis=1) + jump])[..., None]
    units = np.tile(np.arange(len(weights)), (len(centers), 1))
    integral = integrate_gates(GatePaths(evaluate, endpoints, tolerance.eps * np.abs(endpoints[1]), units), tolerance)
    return integral.jacobian[:, 0], integral.relative_error, expected, node_counts


def compute_errors(values, expected):
    return np.abs(values - expected).sum(axis=1) / np.abs(expected).sum(axis=1)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([-3, -10, -40]))
def test_estimate_covers_the_error_of_a_monotone_output(seed, min_center):
    rng = np.random.default_rng(seed)
    values, estimates, expected, _ = integrate_sigmoids(rng.uniform(min_center, 1, (3, 4)), rng.random((5, 4)) ** 4)
    assert (estimates <= TOLERANCE.rtol).all()
    assert (compute_errors(values, expected) <= np.maximum(0.05, 3 * estimates)).all()


def test_smooth_path_takes_only_the_first_nodes_beside_a_steep_one():
    values, _, expected, node_counts = integrate_sigmoids([[-1, -2], [-1, -60]], np.eye(2))
    assert node_counts[0] == FIRST_NODE_COUNT < node_counts[1]
    assert compute_errors(values, expected).max() < 0.02
    assert_array_equal(values[:1], integrate_sigmoids([[-1, -2]], np.eye(2))[0])


def test_derivatives_that_cancel_are_followed_to_their_end():
    """Two gates have opposite derivatives that are constant from 0 to -30, so no residual shows them."""
    centers = np.linspace(-30, 0, 31)
    values, _, expected, _ = integrate_sigmoids([centers], [np.ones(31), -np.ones(31)])
    assert compute_errors(values, expected) < 0.03


@pytest.mark.parametrize("rtol", [1e-3, 1e-5])
def test_tight_tolerance_is_met(rtol):
    tolerance = Tolerance(rtol, node_limit=4000, eps=1e-16, residual_rtol=rtol)
    values, _, expected, _ = integrate_sigmoids([[-1, -6, -15]], [[1, -2, 0], [0, 1, 1]], tolerance)
    assert compute_errors(values, expected) < rtol


def test_jump_is_isolated_and_left_out():
    values, estimates, expected, node_counts = integrate_sigmoids([[-1, -4]], np.eye(2), jump=1.0)
    assert compute_errors(values, expected) < 0.02
    assert estimates > 0.2
    assert node_counts < 40
