"""Staggered coarse grids on many paths, compared with the exact solver for ReLU networks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.solvers.quadrature.test_quadrature import (
    CountingFunction,
    build_network,
    compute_l1_error,
    compute_reported_error,
)
from unifiedig._engine.blocks import BlockExecutor
from unifiedig._engine.planner import plan_solver
from unifiedig._engine.verification import WARNING_THRESHOLD
from unifiedig._ir import Options, Paths
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import RELU, Elementwise, ScalarFunction
from unifiedig._solvers.quadrature.solver import build_quadrature_solver

ROWS, BASELINES = np.split(np.random.default_rng(2).normal(size=(106, 8)), [6])
NETWORK = build_network(RELU, 8, 24, 24, 1)


def create_paths(rows, baselines, weights=None, **fields):
    weights = np.ones(len(baselines)) if weights is None else weights
    return Paths(rows, baselines, weights / weights.sum(), np.arange(len(rows)), **fields)


def integrate_numerically(function, paths, **options):
    return build_quadrature_solver(function, Options(**options)).attribute(paths)


def integrate_exactly(function, paths):
    solver = plan_solver(function, Options())
    assert solver.method.startswith("exact")
    return solver.attribute(paths).values


def compute_errors(estimate, expected):
    """Return the actual and the reported relative error."""
    return compute_l1_error(estimate.values, expected), np.sqrt(estimate.variance).sum() / np.abs(expected).sum()


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([12, 100]),
    outputs=st.sampled_from([1, 3]),
    is_uniform=st.booleans(),
)
def test_average_meets_tolerance_and_error_estimate_is_calibrated(seed, count, outputs, is_uniform):
    function = build_network(RELU, 8, 24, 24, outputs, seed=seed)
    paths = create_paths(ROWS, BASELINES[:count], None if is_uniform else np.linspace(1, 3, count))
    estimate = integrate_numerically(function, paths)
    error, reported = compute_errors(estimate, integrate_exactly(function, paths))
    assert error < 5e-3
    assert error / 2 < reported < 2 * error
    assert compute_reported_error(estimate).max() < 0.03


def test_averaging_over_baselines_needs_fewer_nodes_per_path():
    batched = CountingFunction(NETWORK)
    per_path = CountingFunction(NETWORK)
    integrate_numerically(batched, create_paths(ROWS, BASELINES))
    integrate_numerically(per_path, create_paths(ROWS, BASELINES, per_path=True))
    assert batched.point_count < per_path.point_count / 2


@pytest.mark.parametrize("block", [1, 7, 4096])
@pytest.mark.parametrize("baselines", [BASELINES, BASELINES[:1].repeat(100, axis=0)], ids=["spread", "repeated"])
def test_errors_cancel_across_blocks_and_between_equal_paths(block, baselines):
    paths = create_paths(ROWS[:2], baselines)
    solver = replace(build_quadrature_solver(NETWORK, Options()), max_block_paths=block)
    with BlockExecutor(1) as executor:
        values = np.concatenate([estimate.values for _, estimate in executor.submit_paths(solver, paths, 1)])
    assert compute_l1_error(values, integrate_exactly(NETWORK, paths)) < 8e-3


def test_row_does_not_depend_on_the_others():
    batched = integrate_numerically(NETWORK, create_paths(ROWS, BASELINES)).values
    unbatched = [integrate_numerically(NETWORK, create_paths(row[None], BASELINES)).values[0] for row in ROWS]
    np.testing.assert_allclose(unbatched, batched, atol=1e-12)


def test_paired_row_tolerances_depend_only_on_row_weights():
    weights = np.r_[np.full(20, 0.05), 0.81, np.full(19, 0.01)]
    paths = Paths(ROWS[:2], BASELINES[:40], weights, np.arange(2), paired=True)
    batched = integrate_numerically(NETWORK, paths).values
    unbatched = [integrate_numerically(NETWORK, paths.select_block(slice(row, row + 1))).values[0] for row in range(2)]
    np.testing.assert_allclose(unbatched, batched, atol=1e-12)
    assert compute_l1_error(batched, integrate_exactly(NETWORK, paths)) < 5e-3


def test_narrow_step_on_every_path_is_found():
    ramp = Affine([[1e5, 1e5, 0], [0, 0, 1]], [1, 0, 9])
    function = chain(ramp, Elementwise(RELU, 3), Affine([[5], [-5], [1]]))
    baselines = -np.random.default_rng(0).uniform(0.5, 2, (30, 2))
    values = integrate_numerically(function, create_paths(np.ones((1, 2)), baselines)).values
    np.testing.assert_allclose(values[0, 0], [5, 1 - baselines[:, 1].mean()], rtol=0.01)


def test_nonconvergence_is_reported():
    ripple = Elementwise(ScalarFunction("sin", np.sin, lambda x, y: np.cos(x), has_kinks=True), 8)
    function = chain(Affine(1e5 * np.eye(8)), ripple, Affine(np.ones((8, 1))))
    assert (
        compute_reported_error(integrate_numerically(function, create_paths(ROWS[:1], BASELINES[:10])))[0]
        > WARNING_THRESHOLD
    )


@pytest.mark.parametrize("rtol", [1e-3, 1e-5])
def test_tighter_tolerance_is_followed(rtol):
    paths = create_paths(ROWS[:2], BASELINES)
    assert (
        compute_l1_error(
            integrate_numerically(NETWORK, paths, completeness_rtol=rtol).values, integrate_exactly(NETWORK, paths)
        )
        < 2 * rtol
    )
