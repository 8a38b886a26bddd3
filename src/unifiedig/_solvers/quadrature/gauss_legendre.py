"""Gauss-Legendre quadrature with a fixed number of nodes, and its error estimate by null rules.

A null rule is a second set of weights on the same nodes that integrates low-degree polynomials to zero (Berntsen and
Espelid, 1991). Those used here give the gradient's two highest Legendre coefficients. They are about as large as the
error where the gradient jumps, and larger where it is smooth.
"""

from functools import lru_cache

import numpy as np
from scipy.special import roots_legendre

from unifiedig._ir import Array, Paths
from unifiedig._solvers.quadrature.segments import Integral, Segments, divide_or_zero

#: With fewer nodes the highest coefficients say little about the error, so a rule of this size is evaluated too.
_MIN_NULL_RULE_NODES = 6
#: Scales the coefficients to the error that a jump in the gradient causes; tests/test_calibration.py checks it.
_NULL_RULE_SCALE = 0.5
#: With fewer nodes than this, both coefficients are more often small by chance, so the scale includes a margin.
_FEW_NODES = 20
_FEW_NODES_SCALE = 0.7


@lru_cache(8)
def compute_gauss_rules(node_count: int) -> tuple[Array, Array]:
    """Return times (nodes, 1) and weights (rules, nodes): first the quadrature rule, then its error indicators."""
    nodes, weights = roots_legendre(node_count)
    times = (nodes[:, None] + 1) / 2
    weights = weights / 2
    if node_count >= _MIN_NULL_RULE_NODES:
        orthonormal = _evaluate_highest_polynomials(nodes, weights)
        scale = _FEW_NODES_SCALE if node_count < _FEW_NODES else _NULL_RULE_SCALE
        return times, np.vstack([weights, scale * weights * orthonormal])

    reference_times, reference_rules = compute_gauss_rules(_MIN_NULL_RULE_NODES)
    rule = np.r_[weights, np.zeros(_MIN_NULL_RULE_NODES)]
    reference, *null_rules = np.pad(reference_rules, [(0, 0), (node_count, 0)])
    return np.vstack([times, reference_times]), np.vstack([rule, rule - reference, *null_rules])


def _evaluate_highest_polynomials(nodes: Array, weights: Array) -> Array:
    """Return the orthonormal Legendre polynomials of degrees n - 2 and n - 1 at the n roots of the next, (2, n).

    `weights` sum to one. The formula for Gauss's weights and the three-term recurrence give both in linear time.
    """
    n = len(nodes)
    signs = (-1.0) ** np.arange(n)[::-1]
    highest = signs * np.sqrt((1 - nodes**2) / weights) / n
    second = (2 * n - 1) / (n - 1) * nodes * highest
    return np.array([np.sqrt(2 * n - 3) * second, np.sqrt(2 * n - 1) * highest])


def integrate_gauss_legendre(segments: Segments, node_count: int, scale: Array, paths: Paths) -> Integral:
    """Integrate each segment with `node_count` nodes. `scale` (segments, inputs) weights the inputs in L1 norms."""
    sums, _ = segments.compute_weighted_sums(np.arange(len(segments.row)), *compute_gauss_rules(node_count))
    size, *indicators = np.einsum("rpkd,pd->rp", np.abs(sums), scale).astype(float)
    relative_error = divide_or_zero(np.linalg.norm(indicators, axis=0), size)
    if paths.baselines_per_row > 1 and not paths.per_path:
        relative_error *= _compute_correlation_factor(sums[1:] * segments.step[:, None], paths)
    return Integral(sums[0], relative_error)


def integrate_without_estimate(segments: Segments, node_count: int) -> Integral:
    """Integrate each segment with exactly `node_count` evaluations. The relative error is NaN."""
    times, rules = compute_gauss_rules(node_count)
    segment_count = len(segments.row)
    sums, _ = segments.compute_weighted_sums(np.arange(segment_count), times[:node_count], rules[:1, :node_count])
    return Integral(sums[0], np.full(segment_count, np.nan))


def _compute_correlation_factor(deviations: Array, paths: Paths) -> Array:
    """Return, for each path, by how much its row's error exceeds that of independent paths; at least 1.

    `deviations` is (indicators, paths, outputs, inputs). All paths use the same nodes, so their errors can coincide.
    """
    by_path = np.moveaxis(deviations, 0, 1).reshape(paths.path_count, -1)
    actual = np.abs(paths.sum_weighted(by_path)).sum(axis=1)
    independent = np.sqrt(paths.sum_weighted(np.abs(by_path).sum(axis=1, dtype=float) ** 2, power=2))
    return paths.expand_rows(np.maximum(divide_or_zero(actual, independent), 1))
