"""Standard errors of the values over random backgrounds of the same size."""

from dataclasses import replace

import numpy as np

from unifiedig._ir import Array, Estimate, Paths, Solver
from unifiedig._numba.kernels import kernel


def add_moments(solver: Solver) -> Solver:
    """Wrap `solver` so that its estimates include `Estimate.moments`."""

    def attribute(paths: Paths) -> Estimate:
        per_path = solver.attribute(replace(paths, per_path=True))
        sums = np.zeros((3, paths.n_rows, *per_path.values.shape[1:]))
        by_path = np.ascontiguousarray(per_path.values).reshape(paths.n_rows, paths.baselines_per_row, -1)
        _accumulate_moments(by_path, paths.weights, sums.reshape(3, paths.n_rows, -1))
        variance = None if per_path.variance is None else paths.sum_weighted(per_path.variance, power=2)
        return Estimate(sums[0], variance=variance, moments=sums[1:])

    return replace(solver, attribute=attribute, stores_path_values=True)


@kernel(_nrt=False)
def _accumulate_moments(values: Array, weights: Array, sums: Array) -> None:
    """Add the sums of w v, w² v and w² v² over baselines to `sums` (3, rows, n). `values` is (rows, baselines, n)."""
    for row in range(values.shape[0]):
        for baseline in range(values.shape[1]):
            weight = weights[baseline]
            for j in range(values.shape[2]):
                term = weight * values[row, baseline, j]
                sums[0, row, j] += term
                sums[1, row, j] += weight * term
                sums[2, row, j] += term * term


def compute_standard_error(estimate: Estimate, weights: Array) -> Array:
    """Return the standard error of the weighted mean over baselines; with equal `weights`, std / sqrt(count)."""
    assert estimate.moments is not None
    first_moment, second_moment = estimate.moments
    mean = estimate.values
    weight_square_sum = weights @ weights
    squared_deviations = second_moment - mean * (2 * first_moment - mean * weight_square_sum)
    return np.sqrt(np.maximum(squared_deviations, 0) / (1 - weight_square_sum))
