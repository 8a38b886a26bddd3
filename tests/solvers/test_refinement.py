"""The refinement loop, driven by a trapezoid rule, and the definition of a point on a path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from unifiedig._ir.interpolation import interpolate_points
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

EXPONENTS = np.array([1.0, 2.0, 8.0])


class Trapezoid(RefinementRule):
    """Integrates ``t ** exponent`` over [0, 1] for each of `EXPONENTS`."""

    def __init__(self, tolerance):
        self.tolerance = tolerance
        self.total = np.zeros(len(EXPONENTS))
        self.item_counts = []

    def estimate(self, items, depth):
        owner, start = items
        width = 0.5**depth
        left, middle, right = ((start + fraction * width) ** EXPONENTS[owner] for fraction in (0, 0.5, 1))
        values = width * (left + 2 * middle + right) / 4
        error = np.abs(values - width * (left + right) / 2) / 3
        self.item_counts.append(len(owner))
        return Assessment((owner, start, width, values), owner, error, error / (self.tolerance * width))

    def accept(self, trial, is_accepted):
        owner, _, _, values = trial
        np.add.at(self.total, owner[is_accepted], values[is_accepted])

    def subdivide(self, trial, is_open):
        owner, start, width, _ = trial
        return np.tile(owner[is_open], 2), np.r_[start[is_open], start[is_open] + width / 2]


def run_rule(rule):
    estimated = refine(rule, (np.arange(3), np.zeros(3)), 3)
    return estimated, np.abs(rule.total - 1 / (EXPONENTS + 1))


def test_refinement_meets_tolerance_and_returns_error():
    estimated, actual = run_rule(Trapezoid(1e-6))
    assert (actual < 1e-6).all()
    assert_allclose(estimated, actual, rtol=0.01, atol=1e-15)


@pytest.mark.parametrize(("max_depth", "max_open_items", "item_counts"), [(2, None, [3, 4, 8]), (3, 1, [3, 2, 2, 2])])
def test_exhausted_budget_keeps_remaining_error(max_depth, max_open_items, item_counts):
    rule = Trapezoid(1e-12)
    rule.max_depth = max_depth
    rule.max_open_items = max_open_items
    estimated, actual = run_rule(rule)
    assert rule.item_counts == item_counts
    assert_allclose(estimated, actual, rtol=0.1, atol=1e-15)


def test_nan_error_ends_refinement():
    rule = Trapezoid(np.nan)
    run_rule(rule)
    assert rule.item_counts == [3]


def test_points_reproduce_endpoints_and_switch_at_midpoint():
    start = np.array([[1e17, 3.0, np.nan]])
    end = np.array([[0.1, 7.0, 2.0]])
    is_discrete = np.array([[False, True, True]])
    points = interpolate_points(start, end, np.zeros(4, int), np.array([0, 0.25, 0.5, 1]), is_discrete)
    assert_array_equal(points, [start[0], [7.5e16, 3, np.nan], [5e16, 7, 2], end[0]])


def test_each_coordinate_can_have_its_own_time():
    points = interpolate_points(np.zeros((2, 2)), np.array([[1, 1], [4, 8]]), np.array([1]), np.array([[0.25, 0.5]]))
    assert_array_equal(points, [[1, 4]])
