"""The midpoint rule for a ReLU network whose framework can give each unit its mean slope over a node's cell.

A kink then leaves an error only where it shares a cell with a kink in another layer. So the error falls almost with
the square of the node count, where that of plain gradients falls only in proportion.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from unifiedig._ir import TINY, Array, Paths
from unifiedig._solvers.quadrature.segments import ROUNDING_EPS, Integral, Segments, Tolerance, divide_or_zero
from unifiedig._solvers.quadrature.staggered import compute_tolerance_factor
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

#: The cell counts in turn. The first serves only to estimate the error of the second.
_CELL_COUNTS = 3, 11, 33
#: The error falls with this power of the cell count.
_CONVERGENCE_ORDER = 1.6
#: That order does not hold yet where two cell counts differ much. The fraction of their difference that remains as
#: error is then this multiple of the relative difference, up to that of first-order convergence.
_PREASYMPTOTIC_FACTOR = 2.5
#: If the estimated error falls by less than this factor in one round, the slopes were not averaged as intended.
_MIN_ERROR_REDUCTION = 4
#: The sum of the paths' errors may reach this multiple of their tolerances if the row's average meets its own.
_PATH_TOLERANCE_FACTOR = 2


@runtime_checkable
class SlopeAveragingDevice(Protocol):
    """A device that can average slopes."""

    def average_slopes(self, n_nodes: int, n_paths: int) -> AbstractContextManager[Any]:
        """Surround a pass whose points are the first node of each path, then the next, all evenly spaced."""


def can_average_slopes(segments: Segments) -> bool:
    return isinstance(segments.device, SlopeAveragingDevice) and segments.batch_size >= _CELL_COUNTS[-1]


def integrate_cells(
    segments: Segments, tolerance: Tolerance, paths: Paths, fallback: Callable[[Array], Integral]
) -> Integral:
    """Integrate one segment for each of `paths`. `fallback` gets the indices of those whose row does not converge."""
    rule = _CellRule(segments, tolerance, paths)
    error = refine(rule, np.arange(paths.path_count), paths.path_count)
    relative_error = divide_or_zero(error, rule.size)
    if len(unconverged := np.flatnonzero(~rule.is_converged)):
        rule.jacobian[unconverged], relative_error[unconverged] = fallback(unconverged)
    return Integral(rule.jacobian, relative_error)


class _CellRule(RefinementRule[Array, Array]):
    """Refines all of a row's paths together, since they share a part of their error. Norms over the inputs are L2."""

    max_depth = len(_CELL_COUNTS) - 2

    def __init__(self, segments: Segments, tolerance: Tolerance, paths: Paths) -> None:
        assert isinstance(segments.device, SlopeAveragingDevice)
        self._segments = replace(segments, forward_context=segments.device.average_slopes)
        self._tolerance = tolerance
        self._paths = paths
        self._tolerance_factor = compute_tolerance_factor(paths)[:, None]
        start_outputs, end_outputs = segments.evaluate_endpoints()
        self._change = end_outputs - start_outputs
        self._noise = ROUNDING_EPS * tolerance.eps * np.maximum(np.abs(start_outputs), np.abs(end_outputs))
        self.jacobian = self._apply_midpoint_rule(np.arange(paths.path_count), _CELL_COUNTS[0])
        #: The estimated error of each entry of `jacobian`.
        self._deviation = np.empty_like(self.jacobian)
        #: (paths,) each
        self.size = np.zeros(paths.path_count)
        self.is_converged = np.zeros(paths.path_count, bool)
        self._previous_ratio = np.full(paths.path_count, np.inf)

    def estimate(self, items: Array, depth: int) -> Assessment[Array]:
        previous_count, count = _CELL_COUNTS[depth : depth + 2]
        jacobian = self._apply_midpoint_rule(items, count)
        difference = jacobian - self.jacobian[items]
        step = self._segments.step[items, None]
        difference_size, size = (_compute_l2_norm(array * step).sum(axis=1) for array in (difference, jacobian))
        remaining_fraction = np.clip(
            _PREASYMPTOTIC_FACTOR * divide_or_zero(difference_size, size),
            (previous_count / count) ** _CONVERGENCE_ORDER,
            previous_count / count,
        )
        self._deviation[items] = difference * remaining_fraction[:, None, None].astype(difference.dtype)
        self.jacobian[items] = jacobian
        error, self.size, ratio = self._estimate_errors()
        self.is_converged |= ratio <= np.minimum(1, self._previous_ratio / _MIN_ERROR_REDUCTION)
        self._previous_ratio = ratio
        can_converge = ratio[items] < _MIN_ERROR_REDUCTION
        return Assessment(items, items, error[items], ~self.is_converged[items], can_converge)

    def subdivide(self, trial: Array, is_open: Array) -> Array:
        return trial[is_open]

    def _apply_midpoint_rule(self, path: Array, count: int) -> Array:
        midpoints = (np.arange(count)[:, None] + 0.5) / count
        return self._segments.compute_weighted_sums(path, midpoints, np.full((1, count), 1 / count))[0][0]

    def _estimate_errors(self) -> tuple[Array, Array, Array]:
        """Return each path's error, the norm of its values, and the ratio of its row's error to the tolerance."""
        tolerance = self._tolerance
        reduce = self._paths.reduce
        step = self._segments.step[:, None]
        values = self.jacobian * step
        deviation = self._deviation * step
        # The residual also shows a kink that was not averaged, or a peak that both cell counts missed.
        residual = self._change - np.einsum("pkd->pk", values)
        residual -= residual.clip(-self._noise, self._noise)
        error = np.maximum(_compute_l2_norm(deviation), np.abs(residual))
        independent_error = np.sqrt(reduce(error**2, power=2))
        row_error = np.maximum(independent_error, _compute_l2_norm(reduce(deviation)))
        # The paths' errors are later added in squares, so they are scaled to give the row's.
        error *= self._expand_to_paths(row_error / (independent_error + TINY))

        size = _compute_l2_norm(values)
        row_size = _compute_l2_norm(reduce(values))
        noise = reduce(self._noise) + TINY
        max_residual = tolerance.residual_rtol * (reduce(np.abs(self._change)) + tolerance.norm_weight * row_size)
        max_residual += tolerance.residual_atol * reduce(np.ones_like(size)) + noise
        max_path_errors = _PATH_TOLERANCE_FACTOR * tolerance.rtol * reduce(size).sum(axis=1) + TINY
        ratios = [
            _compute_l2_norm(row_error / (tolerance.rtol * row_size + noise)) / np.sqrt(size.shape[1]),
            reduce(error / self._tolerance_factor).sum(axis=1) / max_path_errors,
            (np.abs(reduce(residual)) / max_residual).max(axis=1),
        ]
        return error.sum(axis=1), size.sum(axis=1), self._expand_to_paths(np.max(ratios, axis=0))

    def _expand_to_paths(self, reduced: Array) -> Array:
        return reduced if self._paths.per_path else self._paths.expand_rows(reduced)


def _compute_l2_norm(values: Array) -> Array:
    return np.sqrt(np.einsum("...d,...d->...", values, values, dtype=float))
