"""Quadrature along a path on which all gates go from 0 to 1, for networks whose every node is expensive.

An attention weight is a sigmoid in the log gate, so the derivatives are sums of bumps of about unit width, at log gates
that depend on the model and the text. The adaptive rule integrates a cubic spline through the nodes, so that it can add
them one at a time where they are needed. Each node also gives the output, and with it an exact check of each interval.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from unifiedig._ir import Array
from unifiedig._solvers.quadrature.gauss_legendre import compute_gauss_rules
from unifiedig._solvers.quadrature.segments import ROUNDING_EPS, Integral, Tolerance, divide_or_zero
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

#: The adaptive rule starts with this many equally spaced times, of which the last is 1.
FIRST_NODE_COUNT = 6
#: A time t stands for the log gate ``_LOG_GATE_SCALE * (1 - t ** -_TAIL_EXPONENT)``. The first nodes cover -7 to 0, and
#: halving the smallest time soon reaches the bumps of one-hot attention, at -50 and below.
_LOG_GATE_SCALE = 10.0
_TAIL_EXPONENT = 0.3
#: An interval is not bisected if it ends below this log gate, or is narrower than this, as it becomes around a jump.
_MIN_LOG_GATE = -2000.0
_MIN_LOG_GATE_WIDTH = 1e-3
#: The weights of an interval's error indicators. tests/test_calibration.py checks them.
_NULL_RULE_WEIGHT = 0.02
_RESIDUAL_WEIGHT = 0.5
_FIRST_RESIDUAL_WEIGHT = 1.5
_TAIL_WEIGHT = 0.7
#: The slowest exponential decay that is assumed of the derivatives below the first node.
_MIN_DECAY_RATE = 0.02
#: Under soft attention, the derivatives at small gates are proportional to the gate: a decay rate of 1. A lower rate,
#: and still more a node at a low log gate, indicates sharp attention, whose bumps can hide between nodes. Each limits
#: the tolerance.
_MIN_SOFT_DECAY_RATE = 0.7
_SLOW_DECAY_RTOL = 0.05
_MIN_SOFT_LOG_GATE = -12.0
_LOW_LOG_GATE_RTOL = 0.025
#: A path's residual is a lower bound on its error, and may be at most this fraction of the L1 norm of its units.
_MAX_RESIDUAL_FRACTION = 0.03
#: One round bisects the least accurate intervals, up to this fraction of the path's error.
_MAX_REFINED_FRACTION = 0.6
#: Where the tolerance applies to sums of gates, the single gates' values may be this many times less accurate.
_SINGLE_GATE_FACTOR = 1.35
#: A fixed number of nodes are those of Gauss and Legendre in ``gate ** (1 / _FIXED_RULE_POWER)``.
_FIXED_RULE_POWER = 2.5


class GatePaths(NamedTuple):
    """The paths of one block."""

    #: From path indices (n,) and log gates (n,) to the outputs, (n, outputs), and their derivatives in each log gate,
    #: (n, outputs, gates).
    evaluate: Callable[[Array, Array], tuple[Array, Array]]
    #: (2, paths, outputs) The outputs at gates of 0 and of 1.
    endpoint_outputs: Array
    #: (paths, outputs) The sum of their rounding errors, which may exceed them where an output is a difference.
    endpoint_rounding: Array
    #: (paths, gates) The tolerance applies to the sums over gates with equal, non-negative indices.
    unit_indices: Array


def integrate_gates_fixed(paths: GatePaths, node_count: int) -> Integral:
    """Integrate each path with `node_count` nodes."""
    times, rules = compute_gauss_rules(node_count)
    path_count = len(paths.unit_indices)
    log_gates = _FIXED_RULE_POWER * np.log(times[:, 0])
    weights = rules * _FIXED_RULE_POWER / times[:, 0]
    sums = np.zeros((len(rules), *paths.endpoint_outputs.shape[1:], paths.unit_indices.shape[1]))
    for nodes in np.array_split(np.arange(len(times)), max(1, len(times) // FIRST_NODE_COUNT)):
        _, derivatives = paths.evaluate(np.tile(np.arange(path_count), len(nodes)), log_gates[nodes].repeat(path_count))
        sums += np.tensordot(weights[:, nodes], derivatives.reshape(len(nodes), *sums.shape[1:]), 1)
    size, *indicators = np.abs(sums).sum(axis=(2, 3))
    return Integral(sums[0], divide_or_zero(np.linalg.norm(indicators, axis=0), size))


def integrate_gates(paths: GatePaths, tolerance: Tolerance) -> Integral:
    """Integrate each path to `tolerance`. A path's nodes do not depend on the other paths."""
    path_count = len(paths.unit_indices)
    rule = _SplineRule(paths, tolerance)
    error = refine(rule, np.arange(path_count), path_count)
    values = np.array([path.values for path in rule.splines])
    return Integral(values, divide_or_zero(error, np.abs(values).sum(axis=(1, 2))))


def _to_log_gates(times: Array) -> Array:
    return _LOG_GATE_SCALE * (1 - times**-_TAIL_EXPONENT)


def _compute_log_gate_slopes(times: Array) -> Array:
    """Return the derivative of `_to_log_gates`."""
    return _LOG_GATE_SCALE * _TAIL_EXPONENT * times ** -(_TAIL_EXPONENT + 1)


class _PathSpline:
    """The nodes of one path in ascending order, and its integral. Interval k ends at node k; the first starts at 0."""

    def __init__(self, paths: GatePaths, path_index: int, tolerance: Tolerance) -> None:
        self._start, self._end = paths.endpoint_outputs[:, path_index]
        self._endpoint_rounding = paths.endpoint_rounding[path_index]
        self._unit_indices = paths.unit_indices[path_index]
        self._tolerance = tolerance
        self.times = np.zeros(0)
        self._outputs = np.zeros((0, len(self._start)))
        self._derivatives = np.zeros((0, len(self._start), len(self._unit_indices)))
        #: The nodes to evaluate next; empty once the path is finished.
        self.new_times = np.arange(1, FIRST_NODE_COUNT + 1) / FIRST_NODE_COUNT
        #: (outputs, gates)
        self.values = np.zeros(self._derivatives.shape[1:])
        #: The estimated L1 error of `values`.
        self.error = 0.0

    def add_nodes(self, outputs: Array, derivatives: Array) -> None:
        """Take the results at `new_times`, and update `values`, `error` and `new_times`."""
        times = np.concatenate([self.times, self.new_times])
        order = np.argsort(times)
        self.times = times[order]
        self._outputs = np.concatenate([self._outputs, outputs])[order]
        self._derivatives = np.concatenate([self._derivatives, derivatives])[order]
        if not np.isfinite(derivatives).all():  # The engine reports the row.
            self.values = np.full_like(self.values, np.nan)
            self.new_times = np.zeros(0)
            return

        # The derivatives decay exponentially in the log gate, so the rates and their slopes are zero at time 0.
        zeros = np.zeros_like(self.values)
        rates = self._derivatives * _compute_log_gate_slopes(self.times)[:, None, None]
        spline = CubicSpline(np.r_[0, self.times], [zeros, *rates], bc_type=((1, zeros), "natural"))
        integrals = spline.antiderivative()(self.times)
        self.values = integrals[-1]

        # The signed difference between the output's change and the values' sum, (intervals, outputs).
        residuals = np.diff(self._outputs - self._start - integrals.sum(axis=2), axis=0, prepend=0)
        self._select_new_times(np.diff(spline.c[0], axis=0), residuals)

    def _select_new_times(self, cubic_jumps: Array, residuals: Array) -> None:
        """Estimate `error`, and bisect the intervals that keep the path from meeting a tolerance."""
        tolerance = self._tolerance
        size = np.abs(self.values).sum(axis=1)
        noise = ROUNDING_EPS * (self._endpoint_rounding + tolerance.eps * size)
        residual_sizes = (np.abs(residuals) - noise).clip(min=0)
        gate_errors = self._estimate_errors(cubic_jumps, residual_sizes, self._derivatives)
        unit_errors = self._estimate_errors(
            self._sum_units(cubic_jumps), residual_sizes, self._sum_units(self._derivatives)
        )
        self.error = gate_errors.sum()

        # Each criterion pairs the intervals' errors with the amount by which their total exceeds its tolerance.
        log_gates = _to_log_gates(self.times)
        can_bisect = (log_gates > _MIN_LOG_GATE) & (np.diff(log_gates, prepend=-np.inf) > _MIN_LOG_GATE_WIDTH)
        rtol = min(tolerance.rtol, self._select_max_rtol())
        unit_size = np.abs(self._sum_units(self.values)).sum(axis=1)
        limits = rtol * np.array([unit_size.sum(), _SINGLE_GATE_FACTOR * size.sum()])
        criteria = [
            (errors, errors[can_bisect].sum() - limit - noise.sum())
            for errors, limit in zip((unit_errors, gate_errors), limits, strict=True)
        ]
        reference = np.abs(self._end - self._start) + tolerance.norm_weight * np.linalg.norm(self.values, axis=1)
        relative_limits = np.minimum(tolerance.residual_rtol * reference, _MAX_RESIDUAL_FRACTION * unit_size)
        residual_limits = tolerance.residual_atol + relative_limits + noise
        residual_excess = np.abs(residuals[can_bisect].sum(axis=0)) - residual_limits
        criteria += zip(np.abs(residuals).T, residual_excess, strict=True)

        is_selected = np.zeros(len(self.times), bool)
        for errors, excess in criteria:
            if excess > 0 and len(self.times) < tolerance.node_limit:
                is_selected[_select_largest(errors * can_bisect, excess)] = True
        midpoints = self.times - np.diff(self.times, prepend=0) / 2
        self.new_times = midpoints[is_selected]

    def _estimate_errors(self, cubic_jumps: Array, residual_sizes: Array, derivatives: Array) -> Array:
        """Return each interval's L1 error.

        Parameters
        ----------
        cubic_jumps : (intervals - 1, outputs, columns)
            The jumps in the spline's cubic coefficient. They are null rules, which vanish for any single cubic.
        residual_sizes : (intervals, outputs)
        derivatives : (intervals, outputs, columns)
            Those in the log gates, at the nodes.
        """
        jump_sizes = np.pad(np.abs(cubic_jumps).sum(axis=(1, 2)), 1, "edge")
        null_rules = (jump_sizes[:-1] + jump_sizes[1:]) / 2 * np.diff(self.times, prepend=0) ** 4
        residual_weights = np.where(np.arange(len(self.times)) == 0, _FIRST_RESIDUAL_WEIGHT, _RESIDUAL_WEIGHT)
        errors = _NULL_RULE_WEIGHT * null_rules + residual_weights * residual_sizes.sum(axis=1)

        # The first interval is extrapolated, and its residual may show nothing: two gated keys that compete for a
        # query have constant derivatives that cancel. So its size, if the decay between two nodes continues, counts.
        decay_rate = np.clip(self._compute_decay_rate(derivatives), _MIN_DECAY_RATE, 1)
        errors[0] += _TAIL_WEIGHT * np.abs(derivatives[0]).sum() / decay_rate
        return errors

    def _select_max_rtol(self) -> float:
        if _to_log_gates(self.times[:1]).item() < _MIN_SOFT_LOG_GATE:
            return _LOW_LOG_GATE_RTOL
        return _SLOW_DECAY_RTOL if self._compute_decay_rate(self._derivatives) < _MIN_SOFT_DECAY_RATE else np.inf

    def _compute_decay_rate(self, derivatives: Array) -> float:
        """Return the exponential rate, in the log gate, at which `derivatives` decay from node 1 to node 0."""
        first, second = np.abs(derivatives[:2]).sum(axis=(1, 2)) + np.finfo(float).tiny
        return (np.log(second) - np.log(first)) / np.diff(_to_log_gates(self.times[:2])).item()

    def _sum_units(self, values: Array) -> Array:
        """Sum the last axis of `values` over the gates of each unit."""
        units = self._unit_indices
        sums = np.zeros((units.max() + 2, *values.shape[:-1]))  # The last entry collects the negative indices.
        np.add.at(sums, units, np.moveaxis(values, -1, 0))
        return np.moveaxis(sums, 0, -1)


def _select_largest(errors: Array, excess: float) -> Array:
    """Return the indices of the largest `errors` that add up to `excess`, or to `_MAX_REFINED_FRACTION` of all."""
    descending = np.argsort(-errors, kind="stable")
    totals = np.cumsum(errors[descending])
    return descending[: 1 + np.searchsorted(totals, min(excess, _MAX_REFINED_FRACTION * totals[-1]))]


class _SplineRule(RefinementRule[Array, Array]):
    """The items are path indices. In each round, the new nodes of all open paths share passes."""

    def __init__(self, paths: GatePaths, tolerance: Tolerance) -> None:
        self._evaluate = paths.evaluate
        self.splines = [_PathSpline(paths, index, tolerance) for index in range(len(paths.unit_indices))]

    def estimate(self, items: Array, depth: int) -> Assessment[Array]:
        splines = [self.splines[path] for path in items]
        node_counts = [len(spline.new_times) for spline in splines]
        log_gates = _to_log_gates(np.concatenate([spline.new_times for spline in splines]))
        outputs, derivatives = (
            np.split(part, np.cumsum(node_counts)[:-1]) for part in self._evaluate(items.repeat(node_counts), log_gates)
        )
        for spline, *results in zip(splines, outputs, derivatives, strict=True):
            spline.add_nodes(*results)
        errors = np.array([spline.error for spline in splines])
        return Assessment(items, items, errors, np.array([len(spline.new_times) > 0 for spline in splines]))

    def subdivide(self, trial: Array, is_open: Array) -> Array:
        return trial[is_open]
