"""Adaptive quadrature of smooth functions: Gauss-Kronrod-Patterson rules of 15 and 31 nodes, then bisection."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from unifiedig._ir import TINY, Array, iter_chunks
from unifiedig._ir.device import HOST
from unifiedig._solvers.quadrature.segments import ROUNDING_EPS, Integral, Segments, Tolerance, divide_or_zero
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

#: The rule of level k has 2**(k + 1) - 1 nodes. A narrow peak could hide between the nodes of a lower level.
_FIRST_LEVEL = 3
_LAST_LEVEL = 4
_NODE_COUNT = 2 ** (_LAST_LEVEL + 1) - 1
#: Gauss-Legendre nodes that integrate exactly the polynomials that define the rules.
_AUXILIARY_NODE_COUNT = 64
#: Successive differences between levels show convergence if their ratio is below this.
_CONVERGENCE_RATIO = 0.2
#: Without that evidence, the last level is still accepted if its error is this fraction of the tolerance.
_NEGLIGIBLE_FRACTION = 1e-3
#: However narrow an interval is, it may use this fraction of its segment's tolerance, since few are that narrow.
_MIN_TOLERANCE_FRACTION = 1 / 32
#: In an interval narrower than this, the outputs' rounding error counts as the gradient's.
_NARROW_WIDTH = 0.1
#: A difference between levels is more than noise above this multiple of `eps`.
_SIGNIFICANT_EPS = 16
#: Distance of the outermost node from the end of a unit interval. Bisection stops once rounding merges the two.
_OUTERMOST_NODE = 0.003
_MIN_WIDTH = 2.0**-60


@cache
def compute_patterson_rules() -> tuple[Array, Array]:
    """Return 31 nodes in (0, 1), ordered by level, and the weights (5, 31) of each level's rule."""
    auxiliary, auxiliary_weights = legendre.leggauss(_AUXILIARY_NODE_COUNT)
    nodes = np.zeros(1)
    weights = np.zeros((_LAST_LEVEL + 1, _NODE_COUNT))
    for rule in weights:
        n = len(nodes)
        rule[:n] = np.linalg.solve(legendre.legvander(nodes, n - 1).T, np.eye(n)[0])
        if n < len(rule):
            # The new nodes are the roots of the polynomial that is orthogonal to all lower degrees, with the old
            # nodes' polynomial as the weight function.
            basis = legendre.legvander(auxiliary, n + 1)
            products = basis[:, :-1].T * (auxiliary_weights * np.prod(auxiliary[:, None] - nodes, axis=1)) @ basis
            coefficients = np.r_[np.linalg.solve(products[:, :-1], -products[:, -1]), 1]
            nodes = np.r_[nodes, legendre.legroots(coefficients).real]
    return (nodes + 1) / 2, weights


def integrate_patterson(segments: Segments, tolerance: Tolerance, scale: Array) -> Integral:
    """Integrate each segment to `tolerance`. `scale` (segments, inputs) weights the inputs in L1 norms."""
    count = len(segments.row)
    start_outputs, end_outputs = segments.evaluate_endpoints()
    rule = _PattersonRule(segments, tolerance, scale, np.abs(end_outputs - start_outputs))
    error = refine(rule, _Intervals(np.arange(count), np.zeros(count), start_outputs, end_outputs), count)
    return Integral(rule.jacobian, divide_or_zero(error, _contract_inputs(abs(rule.jacobian), scale).sum(axis=1)))


class _Intervals(NamedTuple):
    """Subintervals of equal width, ordered by segment."""

    segment: Array
    start: Array
    start_outputs: Array  # (intervals, outputs)
    end_outputs: Array

    @property
    def magnitude(self) -> Array:
        return np.abs(self.start_outputs) + np.abs(self.end_outputs)

    def take(self, indices: Array | slice) -> "_Intervals":
        return _Intervals(*(field[indices] for field in self))


class _Trial(NamedTuple):
    intervals: _Intervals
    width: float
    middle_outputs: Array  # (intervals, outputs)


def _contract_inputs(gradients: Array, vectors: Array) -> Array:
    """Multiply gradients (..., intervals, outputs, inputs) by one vector (inputs,) for each interval."""
    return np.asarray(np.einsum("...nkd,nd->...nk", gradients, vectors), float)


class _PattersonRule(RefinementRule[_Intervals, _Trial]):
    """`estimate` adds finished intervals to `jacobian` chunk by chunk, so that memory does not grow with depth."""

    has_independent_errors = True

    def __init__(self, segments: Segments, tolerance: Tolerance, scale: Array, change: Array) -> None:
        self._segments = segments
        self._tolerance = tolerance
        self._scale = scale
        #: (segments, outputs) The absolute change in output, the L1 norm of the finished intervals' values, and the
        #: larger of the two at the start of the current round.
        self._change = change
        self._size = np.zeros_like(change)
        self._known_size = change
        self.jacobian = np.zeros((*change.shape, scale.shape[1]), segments.device.dtype)
        self._node_counts = np.zeros(len(change), int)

    def estimate(self, items: _Intervals, depth: int) -> Assessment[_Trial]:
        width = 0.5**depth
        count = len(self._change)
        # Fixed for the whole round, so that an interval's result does not depend on its chunk.
        self._known_size = np.maximum(self._size, self._change)
        self._node_counts += _NODE_COUNT * np.bincount(items.segment, minlength=count)
        results = [self._integrate_chunk(items.take(chunk), width) for chunk in iter_chunks(len(items.segment), count)]
        middle_outputs, error, is_open = map(np.concatenate, zip(*results, strict=True))
        return Assessment(_Trial(items, width, middle_outputs), items.segment, error, is_open)

    def subdivide(self, trial: _Trial, is_open: Array) -> _Intervals:
        intervals = trial.intervals.take(is_open)
        middle_outputs = trial.middle_outputs[is_open]
        left = intervals._replace(end_outputs=middle_outputs)
        right = intervals._replace(start=intervals.start + trial.width / 2, start_outputs=middle_outputs)
        halves = _Intervals(*map(np.concatenate, zip(left, right, strict=True)))
        return halves.take(halves.segment.argsort(kind="stable"))

    def _integrate_chunk(self, intervals: _Intervals, width: float) -> tuple[Array, Array, Array]:
        """Raise the level until it converges. Return each interval's middle outputs, error, and whether it is open."""
        nodes, weights = compute_patterson_rules()
        error = np.zeros(len(intervals.segment))
        is_open = np.ones(len(error), bool)
        for level in range(_FIRST_LEVEL, _LAST_LEVEL + 1):
            new = slice(0 if level == _FIRST_LEVEL else 2**level - 1, 2 ** (level + 1) - 1)
            times = width * nodes[new, None] + (intervals.start if width < 1 else 0)
            new_sums, outputs = self._segments.compute_weighted_sums(
                intervals.segment, times, width * weights[level - 2 :, new]
            )
            if level == _FIRST_LEVEL:
                sums = new_sums
                middle_outputs = outputs[0]
            else:
                sums = sums[1:] + new_sums
            error[is_open], is_finished = self._add_finished(intervals, sums, width, level)
            is_open[is_open] = ~is_finished
            if is_finished.all():
                break
            intervals = intervals.take(~is_finished)
            sums = sums[:, np.flatnonzero(~is_finished)]
        return middle_outputs, error, is_open

    def _add_finished(self, intervals: _Intervals, sums: Array, width: float, level: int) -> tuple[Array, Array]:
        """Add the finished intervals to the result. Return the errors (intervals,) and the mask of those intervals.

        `sums[2]` holds the integrals at `level`, and `sums[:2]` those at the two levels below.
        """
        segment = intervals.segment
        scale = self._scale.take(segment, 0)
        size = _contract_inputs(abs(sums[2]), scale)
        error, is_converged = self._estimate_error(intervals, sums, scale, size, width, level)
        residual, max_residual = self._compute_residual(intervals, sums[2], scale, size, width)

        is_finished = (is_converged & ~(residual > max_residual)).all(axis=1)
        # Values that are not finite end here, and verification reports them.
        is_finished |= ~np.isfinite(size + residual).all(axis=1)
        if level == _LAST_LEVEL:
            is_finished |= self._node_counts[segment] >= self._tolerance.node_limit
            is_finished |= (width * _OUTERMOST_NODE < self._tolerance.eps * intervals.start) | (width < _MIN_WIDTH)

        finished = np.flatnonzero(is_finished)
        HOST.add_at(self.jacobian, segment[finished], sums[2].take(finished, 0))
        HOST.add_at(self._size, segment[finished], size[finished])
        # The residual shows errors that all levels share, such as the truncation error of finite differences.
        return np.maximum(error, residual).sum(axis=1), is_finished

    def _estimate_error(
        self, intervals: _Intervals, sums: Array, scale: Array, size: Array, width: float, level: int
    ) -> tuple[Array, Array]:
        """Return the values' estimated L1 error (intervals, outputs), and where it meets the tolerance."""
        eps = self._tolerance.eps
        earlier, latest = _contract_inputs(abs(sums[1:3] - sums[:2]), scale)
        # A saturated unit's gradient is mostly rounding error, which bisection does not reduce.
        rounding = eps * (ROUNDING_EPS * size + width * intervals.magnitude * (width < _NARROW_WIDTH))
        latest = np.maximum(latest - rounding, 0)
        ratio = np.minimum(latest / np.maximum(earlier, TINY), 1)
        # Once the whole segment has failed to converge, the differences are extrapolated more cautiously.
        error = latest * (ratio if width == 1 else np.sqrt(ratio))

        fraction = max(width, _MIN_TOLERANCE_FRACTION)
        max_error = self._tolerance.rtol * (size + fraction * self._known_size[intervals.segment])
        is_converged = error <= max_error
        if width == 1:
            # Differences that do not fall, however small, may be the tail of a spike.
            is_falling = (ratio < _CONVERGENCE_RATIO) & (earlier > _SIGNIFICANT_EPS * eps * size)
            is_converged &= is_falling | ((level == _LAST_LEVEL) & (error <= _NEGLIGIBLE_FRACTION * max_error))
        return error, is_converged

    def _compute_residual(
        self, intervals: _Intervals, integrals: Array, scale: Array, size: Array, width: float
    ) -> tuple[Array, Array]:
        """Return the completeness residual beyond rounding (intervals, outputs), and its tolerance."""
        tolerance = self._tolerance
        step = self._segments.step.take(intervals.segment, 0)
        known_size = self._known_size[intervals.segment]
        residual = np.abs(intervals.end_outputs - intervals.start_outputs - _contract_inputs(integrals, step))
        rounding = ROUNDING_EPS * tolerance.eps * (intervals.magnitude + size + known_size)

        fraction = max(width, _MIN_TOLERANCE_FRACTION)
        norm = np.sqrt(_contract_inputs(integrals**2, scale**2)) + fraction * known_size / np.sqrt(step.shape[1])
        reference = fraction * self._change[intervals.segment] + tolerance.norm_weight * norm
        max_residual = tolerance.residual_rtol * reference + fraction * tolerance.residual_atol
        return np.maximum(residual - rounding, 0), max_residual
