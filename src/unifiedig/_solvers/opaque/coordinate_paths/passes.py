"""Runs finer and finer passes, and estimates a row's error from the difference that the last one made.

The error has two parts. *Noise* is independent between paths, and its variance is proportional to the step length.
*Bias* is shared, as when correlated features keep all paths close to the same pairs of thresholds.
"""

import numpy as np

from unifiedig._ir import Array
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock
from unifiedig._solvers.opaque.coordinate_paths.outcome import Method, Outcome
from unifiedig._solvers.opaque.coordinate_paths.smoothness import Smoothness, classify_rows
from unifiedig._solvers.opaque.coordinate_paths.spacing import fit_spacing
from unifiedig._solvers.opaque.coordinate_paths.staggered import MIN_FEATURE_STEPS, Pass, run_pass
from unifiedig._solvers.opaque.coordinate_paths.tolerance import (
    SPARSE_FRACTION,
    compute_impacts,
    compute_min_error,
    compute_tolerance,
    find_sensitive_paths,
)
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

#: The steps of a row's first pass, the *pilot*, over all its paths.
_PILOT_STEPS = 1200
_MAX_DEPTH = 3
#: A pass has `growth` times the steps of the estimate so far. This is its usual value, and its range.
_GROWTH = 2.4
_GROWTH_RANGE = (2, 4)
#: It gets these multiples of the steps that would just meet the tolerance. Its better spacing also reduces the noise.
_NOISE_MARGIN = 0.8
_BIAS_MARGIN = 1.2
#: It is averaged in with a weight of this power of its steps, which leaves little of the earlier bias.
_WEIGHT_EXPONENT = 2.5
#: Once only the noise is too large, a *supplementary* pass adds the missing steps, with a proportional weight.
_SUPPLEMENT_MARGIN = 1.2
_SUPPLEMENT_RANGE = (0.5, 8)
#: The bias is the shared difference divided by this. On a function with jumps, the pilot and the pass after it can
#: have nearly the same bias, so their divisor is smaller.
_BIAS_DIVISOR = 2.5
_PILOT_BIAS_DIVISOR = 1.5
#: Until a further pass confirms their error estimate, it is multiplied by this.
_UNCONFIRMED_ERROR_FACTOR = 2
#: Two passes may agree by chance, so the bias is taken to fall at most with this power of the step length.
_MAX_BIAS_ORDER = 2


def integrate_by_passes(block: PathBlock, n_steps: int | None) -> Outcome:
    """Integrate the rows without oblique jumps or sensitive paths. `n_steps` is divided between two passes."""
    rule = _PassRule(block, n_steps)
    error = np.zeros(block.row_count)
    for is_continuous in True, False:
        rows = np.flatnonzero((rule.next_method == Method.NONE) & (rule.is_continuous == is_continuous))
        if len(rows):
            error += refine(rule, rows, block.row_count)
    return Outcome(rule.values, error, rule.next_method)


class _PassRule(RefinementRule[Array, Array]):
    """Refines rows, given by their indices in the block, that are all continuous or all not. Runs the pilot first."""

    def __init__(self, block: PathBlock, n_steps: int | None) -> None:
        self._block = block
        self.max_depth = _MAX_DEPTH if n_steps is None else 0
        planned = _PILOT_STEPS * block.background_fraction
        if n_steps is not None:
            planned = n_steps * block.interpolated_counts / (1 + _GROWTH)
        #: (rows,) The steps of a single pass with the noise of `values`, and the factor by which the next has more.
        self._step_counts = np.maximum(planned, MIN_FEATURE_STEPS * block.interpolated_counts)
        self._growth = np.full(block.row_count, _GROWTH)
        self._bias = np.zeros(block.row_count)
        self._is_supplementary = np.zeros(block.row_count, bool)
        self._pilot = pilot = run_pass(block, self._step_counts, None, seed=0)
        #: (paths, features, outputs)
        self.values = pilot.values.copy()

        smoothness, self._largest_jump = classify_rows(pilot.halves, pilot.select_largest_moves())
        self.is_continuous = smoothness == Smoothness.CONTINUOUS
        self._is_sparse = pilot.compute_changed_fractions() < SPARSE_FRACTION
        self._largest_pilot_step = pilot.find_largest_sizes()
        self.next_method = np.where(smoothness == Smoothness.OBLIQUE, Method.NORMALS, Method.NONE)
        self._divert_sensitive_rows()

    def estimate(self, items: Array, depth: int) -> Assessment[Array]:
        block = self._block.select_rows(items)
        paths = self._block.get_paths(items)
        growth, is_supplementary = self._growth[items], self._is_supplementary[items]
        difference = self._run_next_pass(items, depth).values - self.values[paths]
        weight = 1 / (1 + growth ** -np.where(is_supplementary, 1, _WEIGHT_EXPONENT))
        self.values[paths] += weight.repeat(block.baseline_count)[:, None, None] * difference
        # Variances are in units of that of the new pass.
        variance = (1 - weight) ** 2 * growth + weight**2
        self._step_counts[items] *= growth / variance

        weighted = difference.reshape(*block.weights.shape, -1) * block.weights[..., None]
        noise = np.linalg.norm(weighted, axis=1).sum(axis=1) * np.sqrt(variance / (1 + growth))
        is_reliable = self.is_continuous[items] | (depth > 0)
        divisor = np.where(is_reliable, _BIAS_DIVISOR, _PILOT_BIAS_DIVISOR)
        # The variances of the blocks of one background are added, but their biases add linearly.
        bias = np.abs(weighted.sum(axis=1)).sum(axis=1) / divisor / np.sqrt(block.background_fraction)
        remaining = np.where(is_supplementary, 1 - weight + weight / growth, growth**-_MAX_BIAS_ORDER)
        bias = self._bias[items] = np.maximum(bias, remaining * self._bias[items])

        tolerance = compute_tolerance(block, self.values[paths])
        self._is_supplementary[items] = is_reliable & (bias <= tolerance)
        self._growth[items] = _plan_growth(noise / tolerance, bias / tolerance, self._is_supplementary[items])
        self._divert_sensitive_rows()
        error = np.maximum(noise, bias) * np.where(is_reliable, 1, _UNCONFIRMED_ERROR_FACTOR)
        reported = np.maximum(error, compute_min_error(block, self._largest_jump[items], tolerance))
        return Assessment(items, items, reported, error / tolerance, self.next_method[items] == Method.NONE)

    def subdivide(self, trial: Array, is_open: Array) -> Array:
        return trial[is_open]

    def _run_next_pass(self, rows: Array, depth: int) -> Pass:
        if depth == 0:
            self._last_pass, self._last_rows = self._pilot, np.arange(self._block.row_count)
        spacing = None
        if not self.is_continuous[rows].all():
            last = self._last_pass.select_rows(np.searchsorted(self._last_rows, rows))
            spacing = fit_spacing(last.halves, last.steps, last.sizes)
        result = run_pass(self._block.select_rows(rows), (self._growth * self._step_counts)[rows], spacing, depth + 1)
        self._last_pass, self._last_rows = result, rows

        # Steps only get shorter, so a larger change than any in the pilot is a jump that the pilot missed.
        sizes = result.find_largest_sizes()
        is_missed = sizes > self._largest_pilot_step[rows]
        self._largest_jump[rows[is_missed]] = np.maximum(self._largest_jump[rows], sizes)[is_missed]
        return result

    def _divert_sensitive_rows(self) -> None:
        """Leave the rows with a sensitive path to subdivision, since two passes can agree on a wrong order."""
        impacts = compute_impacts(self._block, self._largest_jump, compute_tolerance(self._block, self.values))
        is_sensitive = find_sensitive_paths(impacts, self._is_sparse).any(axis=1)
        self.next_method[is_sensitive & (self.next_method == Method.NONE)] = Method.SUBDIVISION


def _plan_growth(noise_ratio: Array, bias_ratio: Array, is_supplementary: Array) -> Array:
    """Return the ratio of the next pass's steps to those so far, from the errors divided by the tolerance."""
    bias_growth = np.maximum(np.minimum(bias_ratio, _GROWTH), _BIAS_MARGIN * bias_ratio ** (1 / _MAX_BIAS_ORDER))
    growth = np.maximum(_NOISE_MARGIN * noise_ratio**2, bias_growth).clip(*_GROWTH_RANGE)
    return np.where(is_supplementary, (_SUPPLEMENT_MARGIN * noise_ratio**2 - 1).clip(*_SUPPLEMENT_RANGE), growth)
