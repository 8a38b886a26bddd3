"""Integrates rows with oblique jumps, which any coordinate path would give whole to one feature."""

import numpy as np

from unifiedig._ir import TINY, Array
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, sum_groups
from unifiedig._solvers.opaque.coordinate_paths.intervals import (
    Intervals,
    concatenate_entries,
    cross_intervals,
    select_entries,
)
from unifiedig._solvers.opaque.coordinate_paths.oblique.jumps import Spans, locate_jumps, scan_grid
from unifiedig._solvers.opaque.coordinate_paths.oblique.normals import Shares, measure_shares
from unifiedig._solvers.opaque.coordinate_paths.oblique.slopes import MAX_NODE_PAIRS, integrate_slopes
from unifiedig._solvers.opaque.coordinate_paths.outcome import Method, Outcome
from unifiedig._solvers.opaque.coordinate_paths.staggered import run_pass
from unifiedig._solvers.opaque.coordinate_paths.ties import find_tie_candidates, solve_ties
from unifiedig._solvers.opaque.coordinate_paths.tolerance import compute_min_error, compute_tolerance

#: The cells of the grid: for a row, for each of a fixed `n_steps`, and their minimum for a path.
_ROW_CELLS = 1 << 15
_CELLS_PER_STEP = 4
_MIN_PATH_CELLS = 128
#: The maximum number of shares that are measured for a row, each in about `_EVALUATIONS_PER_SHARE` evaluations.
_MAX_ROW_SHARES = 100_000
_EVALUATIONS_PER_SHARE = 10
#: This many jumps of a row are always measured, since passes can agree by chance on fewer.
_MIN_JUMP_LIMIT = 32
#: Shares with a larger error are replaced by Shapley values, whose error is taken to be the whole jump.
_MAX_SHARE_ERROR = 0.5
#: A path has slopes if its jumps leave more than this fraction of its total variation.
_MIN_SLOPE_FRACTION = 1e-3
_CELLS_PER_NODE_PAIR = 16
_MIN_NODE_PAIRS = 8
#: The number of passes for a row with too many jumps, and the steps of each.
_PASS_COUNT = 4
_PASS_STEPS = 1 << 16
#: The error of their mean is this multiple of the standard deviation of a single pass. The boundaries that a path
#: only grazes have large shares, which no pass resolves and averaging does not recover.
_DEVIATION_FACTOR = 2


def integrate_by_normals(block: PathBlock, n_steps: int | None) -> Outcome:
    """Integrate the rows whose jumps can be located in the evaluations that `n_steps` or the default allows."""
    cell_counts, max_jump_counts = _plan_evaluations(block, n_steps)
    cells, switches = scan_grid(block, cell_counts)
    jumps, is_exhausted = locate_jumps(block, cells, max_jump_counts)
    is_kept = ~is_exhausted.repeat(block.baseline_count)
    cells, switches = (select_entries(spans, is_kept[spans.path]) for spans in (cells, switches))
    shares = measure_shares(block, jumps)
    values, variance = _attribute_jumps(block, jumps, shares, switches)

    path_count = len(block.start)
    cell_variation, jump_variation = (sum_groups(spans.sizes, spans.path, path_count) for spans in (cells, jumps))
    has_slopes = np.abs(cell_variation - jump_variation) > _MIN_SLOPE_FRACTION * cell_variation
    pair_counts = (cell_counts // _CELLS_PER_NODE_PAIR).clip(_MIN_NODE_PAIRS, MAX_NODE_PAIRS)
    slope_values, slope_errors = integrate_slopes(block, pair_counts * has_slopes)
    values += slope_values
    variance += slope_errors**2 + _distribute_residuals(block, values, concatenate_entries(cells, switches)) ** 2

    error = np.sqrt((block.weights**2 * variance.reshape(block.weights.shape)).sum(axis=1))
    largest_jump = np.zeros(block.row_count)
    amplifications = np.where(shares.errors > _MAX_SHARE_ERROR, 1, np.abs(shares.values).sum(axis=1))
    np.maximum.at(largest_jump, jumps.path // block.baseline_count, amplifications * jumps.sizes)
    error = np.maximum(error, compute_min_error(block, largest_jump, compute_tolerance(block, values)))
    return Outcome(values, error, np.where(is_exhausted, Method.OBLIQUE_PASSES, Method.NONE))


def _plan_evaluations(block: PathBlock, n_steps: int | None) -> tuple[Array, Array]:
    """Return the number of cells for each path, and the maximum number of jumps for each row."""
    if n_steps is None:
        cell_counts = _ROW_CELLS * block.weights.ravel()
        shares_per_jump = np.maximum(block.interpolated_counts / block.baseline_count, 1)
        jump_counts = _MAX_ROW_SHARES * block.background_fraction / shares_per_jump
    else:
        cell_counts = np.full(len(block.start), _CELLS_PER_STEP * n_steps)
        jump_counts = np.full(block.row_count, block.baseline_count * n_steps / _EVALUATIONS_PER_SHARE)
    return np.maximum(cell_counts, _MIN_PATH_CELLS).astype(int), np.maximum(jump_counts, _MIN_JUMP_LIMIT)


def _distribute_residuals(block: PathBlock, values: Array, spans: Spans) -> Array:
    """Make `values` sum to the changes over `spans`, in place. Return the L1 size of each path's correction."""
    residuals = sum_groups(spans.changes, spans.path, len(values)) - values.sum(axis=1)
    magnitudes = np.abs(values) + TINY * block.is_interpolated[..., None]
    values += residuals[:, None] * (magnitudes / np.maximum(magnitudes.sum(axis=1, keepdims=True), TINY))
    return np.abs(residuals).sum(axis=1)


def _attribute_jumps(block: PathBlock, jumps: Spans, shares: Shares, switches: Spans) -> tuple[Array, Array]:
    """Return the values (paths, features, outputs) and their variances (paths,)."""
    path_count = len(block.start)
    is_tie = shares.errors > _MAX_SHARE_ERROR
    variance = sum_groups((np.where(is_tie, 1, shares.errors) * jumps.sizes) ** 2, jumps.path, path_count)
    measured_shares = np.where(is_tie[:, None], 0, shares.values)
    values = np.stack(
        [sum_groups(measured_shares * change[:, None], jumps.path, path_count) for change in jumps.changes.T], axis=2
    )

    path, start, end, *_ = concatenate_entries(switches, select_entries(jumps, is_tie))
    ties = Intervals(path, start, end, block.baseline_ids[path])
    tie_values, tie_errors = solve_ties(block, ties, cross_intervals(block, ties), find_tie_candidates(block))
    return values + sum_groups(tie_values, path, path_count), variance + sum_groups(tie_errors**2, path, path_count)


def integrate_by_oblique_passes(block: PathBlock, n_steps: int | None) -> Outcome:
    """Average passes, in which a feature gets a jump with a probability that is about its share."""
    step_counts = _PASS_STEPS * block.background_fraction
    if n_steps is not None:
        step_counts = block.interpolated_counts * n_steps / _PASS_COUNT
    passes = np.array([run_pass(block, step_counts, None, seed).values for seed in range(_PASS_COUNT)])
    variance = passes.var(axis=0, ddof=1).reshape(*block.weights.shape, -1)
    error = _DEVIATION_FACTOR * np.sqrt(np.einsum("rb,rbj->rj", block.weights**2, variance)).sum(axis=1)
    return Outcome(passes.mean(axis=0), error, np.full(block.row_count, Method.NONE))
