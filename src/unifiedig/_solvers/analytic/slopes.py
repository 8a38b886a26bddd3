"""Mean derivatives over a segment: divided differences, unless they suffer from cancellation."""

import numpy as np
from numba.extending import register_jitable

from unifiedig._ir import Array, Function, as_differentiable, iter_chunks
from unifiedig._ir.functions.affine import Identity
from unifiedig._ir.functions.combine import chain, get_stages
from unifiedig._ir.functions.probability import LogSoftmax
from unifiedig._ir.memory import CACHE_ELEMENTS, compute_batch_size
from unifiedig._numba.kernels import inline, kernel

#: Below this relative step and difference, a divided difference is less accurate than the mean endpoint derivative.
_CANCELLATION_RTOL = 1e-5
#: Scores whose changes over a subinterval have this range give an error near 1e-13 with these nodes.
_MAX_SUBINTERVAL_RANGE = 1.5
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(7)
#: Segments that need more subintervals are integrated coarsely, and then fail the completeness check.
_MAX_SUBINTERVALS = 1 << 16


@register_jitable
def has_cancellation(step: Array, x: Array, difference: Array, y: Array, length_scale: float) -> Array:
    """Return whether the divided difference ``difference / step`` at the point (x, y) suffers from cancellation.

    It accepts arrays, or scalars in a kernel. `length_scale` is that of the `ScalarFunction`. Both conditions are
    needed: equal values far apart, as on both sides of a loss's minimum, are accurate, and so is a steep short step.
    """
    is_short = np.abs(step) <= _CANCELLATION_RTOL * np.maximum(np.abs(x), length_scale)
    return is_short & (np.abs(difference) <= _CANCELLATION_RTOL * np.abs(y))


def compute_mean_jacobian(link: Function, start: Array, end: Array, row: Array) -> Array:
    """Return the mean Jacobian (segments, n_outputs, n_inputs) of `link` from `start` to `end`, up to rounding."""
    return (_compute_divided_difference if link.n_inputs == 1 else _integrate_softmax_jacobian)(link, start, end, row)


def _integrate_softmax_jacobian(link: Function, start: Array, end: Array, row: Array) -> Array:
    """Integrate the Jacobian of a softmax, followed by linear maps, by Gauss-Legendre quadrature.

    A softmax has no closed-form integral, but is analytic in a strip around any segment. The rule is therefore accurate
    to rounding on subintervals that are short relative to the strip's width, for any scores.
    """
    softmax, *rest = get_stages(link)
    linear = as_differentiable(chain(Identity(softmax.n_outputs), *rest))
    step = end - start
    counts = np.ceil(np.ptp(step, axis=1) / _MAX_SUBINTERVAL_RANGE).astype(int).clip(1, _MAX_SUBINTERVALS)
    slopes = np.empty((len(step), link.n_outputs, link.n_inputs))
    for part in iter_chunks(len(step), compute_batch_size(slopes[0].size, CACHE_ELEMENTS)):
        seeds = np.array(linear.compute_jacobian(start[part], row[part]), order="C")
        _integrate_pullbacks(
            seeds, start[part], step[part], counts[part], isinstance(softmax, LogSoftmax), slopes[part]
        )
    return slopes


@kernel(fastmath={"contract", "reassoc"})
def _integrate_pullbacks(
    seeds: Array, start: Array, step: Array, counts: Array, logarithm: bool, slopes: Array
) -> None:
    """Fill `slopes` with the mean pullback of `seeds` through a softmax, or a log-softmax if `logarithm`.

    `seeds` and `slopes` are (segments, outputs, classes), `start` and `step` are (segments, classes), and `counts`
    holds each segment's number of subintervals.
    """
    n_outputs, class_count = seeds.shape[1:]
    p = np.empty(class_count)
    for i in range(len(seeds)):
        slopes[i] = 0
        for subinterval in range(counts[i]):
            for node in range(len(_NODES)):
                time = (subinterval + (_NODES[node] + 1) / 2) / counts[i]
                weight = _WEIGHTS[node] / (2 * counts[i])
                _evaluate_softmax(start[i], step[i], time, p)
                for output in range(n_outputs):
                    seed_total = 0.0
                    for k in range(class_count):
                        seed_total += seeds[i, output, k] * (1.0 if logarithm else p[k])
                    for k in range(class_count):
                        weighted_seed = seeds[i, output, k] * (1.0 if logarithm else p[k])
                        slopes[i, output, k] += weight * (weighted_seed - seed_total * p[k])


@inline
def _evaluate_softmax(start: Array, step: Array, time: float, p: Array) -> None:
    max_score = -np.inf
    for k in range(len(p)):
        p[k] = start[k] + time * step[k]
        max_score = max(max_score, p[k])
    total = 0.0
    for k in range(len(p)):
        p[k] = np.exp(p[k] - max_score)
        total += p[k]
    for k in range(len(p)):
        p[k] /= total


def _compute_divided_difference(function: Function, start: Array, end: Array, row: Array) -> Array:
    start_value = function(start, row)
    difference = function(end, row) - start_value
    step = end - start
    is_short = has_cancellation(step, start, difference, start_value, 1.0).all(axis=1) | (step[:, 0] == 0)
    slopes = (difference / np.where(is_short[:, None], 1, step))[..., None]
    if is_short.any():
        slopes[is_short] = as_differentiable(function).compute_jacobian((start + step / 2)[is_short], row[is_short])
    return slopes
