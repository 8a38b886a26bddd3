"""Adaptive subdivision of the intervals in which features interact."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import TINY, Array
from unifiedig._ir.memory import STATE_ELEMENTS, compute_batch_size
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, sum_groups
from unifiedig._solvers.opaque.coordinate_paths.discrepancies import DiscrepancyModel
from unifiedig._solvers.opaque.coordinate_paths.intervals import (
    Intervals,
    compute_orders,
    cross_intervals,
    select_entries,
)
from unifiedig._solvers.opaque.coordinate_paths.outcome import Method, Outcome
from unifiedig._solvers.opaque.coordinate_paths.partition import Partition, find_active_neighborhoods, split_intervals
from unifiedig._solvers.opaque.coordinate_paths.probes import REGION_PROBE_COUNT, measure_excursions
from unifiedig._solvers.opaque.coordinate_paths.smoothness import (
    ProbedMoves,
    Smoothness,
    classify_rows,
    select_probed_moves,
)
from unifiedig._solvers.opaque.coordinate_paths.ties import find_tie_candidates, is_tie, solve_ties
from unifiedig._solvers.opaque.coordinate_paths.tolerance import (
    SPARSE_FRACTION,
    compute_impacts,
    compute_min_error,
    compute_tolerance,
    find_sensitive_paths,
)
from unifiedig._solvers.refinement import Assessment, RefinementRule, refine

#: Evaluations for a row's first intervals, and the range of their number for a row and for a path.
_INITIAL_EVALUATIONS = 2400
_MIN_INITIAL_ROW_INTERVALS = 64
_MIN_INITIAL_PATH_INTERVALS = 2
_MAX_INITIAL_PATH_INTERVALS = 128
#: Refinement adds at most this many intervals to a row, or for each of its paths if that is more.
MAX_ROW_INTERVALS = 4096
_MAX_PATH_INTERVALS = 32
#: The first intervals have equal lengths in ``(1 - time) ** (1 / _GRADING)``: errors near the row do not average out.
_GRADING = 1.3
_PARTS_PER_SPLIT = 3
#: On a path with this many first intervals, likely ties are isolated and solved at once.
_FINE_PATH_INTERVALS = 16
#: The intervals of a sensitive path. In a sparse row, and on a ridge, which both orders of a long interval pass
#: around, they grow in proportion to the impact until that saturates.
_SENSITIVE_PATH_INTERVALS = 48
_SATURATING_IMPACT = 0.1
_SEARCHED_PATH_INTERVALS = 160
#: The range of the fraction of a row's error whose intervals are subdivided in one round.
_MARKED_FRACTIONS = (0.3, 0.8)
#: Contributions within this factor of each other are marked together, so that rounding does not decide.
_MARKING_MARGIN = 0.999
#: A row's ties are solved once their error exceeds this fraction of the tolerance.
_TIE_ERROR_FRACTION = 0.6


def integrate_by_subdivision(block: PathBlock, n_steps: int | None) -> Outcome:
    """Integrate the rows without oblique jumps. `n_steps` fixes the evaluations for each feature and path."""
    rule = _SubdivisionRule(block, n_steps)
    partition = rule.start_partition()
    is_oblique = rule.smoothness == Smoothness.OBLIQUE
    error = np.zeros(block.row_count)
    if not is_oblique.all():
        error = refine(
            rule, partition.select(~is_oblique[partition.intervals.path // block.baseline_count]), block.row_count
        )
    return Outcome(rule.values, error, np.where(is_oblique, Method.NORMALS, Method.NONE))


class _Trial(NamedTuple):
    partition: Partition
    rows: Array  # (open rows,) indices in the block
    is_marked: Array  # (intervals,) to be subdivided, or solved if it is a tie


class _SubdivisionRule(RefinementRule[Partition, _Trial]):
    """Refines each row, subdividing the intervals that contribute most to its error."""

    def __init__(self, block: PathBlock, n_steps: int | None) -> None:
        self._block = block
        self._n_steps = n_steps
        self.max_depth = None if n_steps is None else 0
        self._tie_candidates = find_tie_candidates(block)
        self._discrepancy_model = DiscrepancyModel(block)
        self.smoothness = np.full(block.row_count, Smoothness.AXIS_ALIGNED)
        self._largest_jump = np.zeros(block.row_count)
        #: (paths,) Also True until it is known. Only these paths are probed for regions.
        self._is_sensitive = np.ones(len(block.start), bool)
        #: (rows,) The number of intervals before refinement.
        self._initial_counts = np.zeros(block.row_count, int)
        #: (paths, features, outputs)
        self.values = np.zeros((*block.start.shape, block.output_count))

    def start_partition(self) -> Partition:
        """Evaluate the first intervals of every path and set `smoothness`."""
        block = self._block
        path = np.arange(len(block.start))
        counts = self._count_initial_intervals()
        is_fine = counts >= _FINE_PATH_INTERVALS
        is_isolated = (self._tie_candidates.sum(axis=2) > 1) & is_fine[:, None]
        is_isolated[:, 1] |= block.switches.any(axis=1)
        whole = Intervals(path, np.zeros(len(path)), np.ones(len(path)), path)
        partition = self._evaluate_intervals(split_intervals(block, whole, counts, is_isolated, _GRADING))
        self.smoothness, self._largest_jump = classify_rows(block, _select_largest_moves(block, partition))
        # Half of `extra_error` is the height of a narrow region.
        np.maximum.at(self._largest_jump, partition.intervals.path // block.baseline_count, partition.extra_error / 2)
        if self._n_steps is None:
            partition = self._refine_sensitive_paths(partition)
        self._initial_counts = np.bincount(partition.intervals.path // block.baseline_count)
        self._solve_ties(partition, is_tie(partition.intervals) & is_fine[partition.intervals.path])
        return partition

    def _refine_sensitive_paths(self, partition: Partition) -> Partition:
        """Subdivide the paths on which a single missed pair of jumps would matter."""
        block = self._block
        intervals = partition.intervals
        values = sum_groups(partition.crossings.values, intervals.path, len(block.start))
        impacts = compute_impacts(block, self._largest_jump, compute_tolerance(block, values))
        is_sparse = _find_sparse_rows(block, partition)
        self._is_sensitive = find_sensitive_paths(impacts, is_sparse).ravel()
        self._is_sensitive &= (self.smoothness != Smoothness.OBLIQUE).repeat(block.baseline_count)
        self._is_sensitive &= block.is_interpolated.sum(axis=1) > 1

        search_counts = _SEARCHED_PATH_INTERVALS * np.minimum(impacts / _SATURATING_IMPACT, 1)
        needs_search = is_sparse | self._discrepancy_model.is_on_ridge.any(axis=1)
        path_counts = np.where(needs_search[:, None], search_counts, _SENSITIVE_PATH_INTERVALS).ravel()
        path_counts *= self._is_sensitive
        counts = np.rint((intervals.end - intervals.start) * path_counts[intervals.path]).astype(int)
        partition = self._replace_by_parts(partition, counts > 1, counts[counts > 1])

        # Jumps cluster, as where a vote is close, so the intervals around each isolated change are shortened again.
        path = partition.intervals.path
        is_split = find_active_neighborhoods(partition) & ~is_tie(partition.intervals)
        is_searched = self._is_sensitive & (np.bincount(path, is_split) < SPARSE_FRACTION * np.bincount(path))
        is_split &= is_searched[path]
        return self._replace_by_parts(partition, is_split, np.full(is_split.sum(), _PARTS_PER_SPLIT))

    def _replace_by_parts(self, partition: Partition, is_split: Array, counts: Array) -> Partition:
        """Return `partition` with each interval in the mask `is_split` replaced by its `counts` parts."""
        if not is_split.any():
            return partition
        parents = select_entries(partition.intervals, is_split)
        children = split_intervals(self._block, parents, counts, self._tie_candidates.sum(axis=2)[parents.path] > 1)
        return partition.select(~is_split).concatenate(self._evaluate_intervals(children))

    def estimate(self, items: Partition, depth: int) -> Assessment[_Trial]:
        block = self._block
        path = items.intervals.path
        row = path // block.baseline_count
        rows = np.unique(row)
        by_path = sum_groups(items.crossings.values, path, len(block.start))
        is_current = np.isin(np.arange(len(by_path)) // block.baseline_count, rows)
        self.values[is_current] = by_path[is_current]

        error, contributions = self._discrepancy_model.estimate_errors(items, self.smoothness)
        tolerance = compute_tolerance(block, self.values)
        is_marked = self._mark_intervals(items, contributions, error, tolerance)
        limit = np.maximum(MAX_ROW_INTERVALS * block.background_fraction, _MAX_PATH_INTERVALS * block.baseline_count)
        limit = np.minimum(limit, compute_batch_size(2 * self.values[0].size, STATE_ELEMENTS)) + self._initial_counts
        can_refine = (np.bincount(row, is_marked) > 0)[rows] & (np.bincount(row)[rows] < limit[rows])
        reported = np.maximum(error, compute_min_error(block, self._largest_jump, tolerance))[rows]
        return Assessment(_Trial(items, rows, is_marked), rows, reported, (error / tolerance)[rows], can_refine)

    def subdivide(self, trial: _Trial, is_open: Array) -> Partition:
        is_kept = np.isin(trial.partition.intervals.path // self._block.baseline_count, trial.rows[is_open])
        partition = trial.partition.select(is_kept)
        is_marked = trial.is_marked[is_kept]
        self._solve_ties(partition, is_marked & is_tie(partition.intervals))
        is_split = is_marked & ~is_tie(partition.intervals)
        return self._replace_by_parts(partition, is_split, np.full(is_split.sum(), _PARTS_PER_SPLIT))

    def _count_initial_intervals(self) -> Array:
        """Return (paths,). A row's intervals are divided between its paths by their weights."""
        block = self._block
        if self._n_steps is not None:
            return np.full(len(block.start), -(-self._n_steps // 2))
        cost = 2 * block.is_interpolated.sum(axis=1) + REGION_PROBE_COUNT
        counts = np.rint(np.maximum(_INITIAL_EVALUATIONS / cost, _MIN_INITIAL_ROW_INTERVALS) * block.weights.ravel())
        return counts.clip(_MIN_INITIAL_PATH_INTERVALS, _MAX_INITIAL_PATH_INTERVALS).astype(int)

    def _evaluate_intervals(self, intervals: Intervals) -> Partition:
        intervals = self._discrepancy_model.share_orders(intervals)
        crossings = cross_intervals(self._block, intervals)
        extra_error = np.zeros(len(intervals.path))
        is_probed = ~is_tie(intervals) & (self._block.is_interpolated.sum(axis=1)[intervals.path] > 1)
        is_probed &= self._is_sensitive[intervals.path]
        probed = select_entries(intervals, is_probed), select_entries(crossings, is_probed)
        # One feature may enter the region and another leave it, so both can be off by the excursion.
        extra_error[is_probed] = 2 * measure_excursions(self._block, *probed)
        return Partition(intervals, crossings, extra_error, np.zeros(len(extra_error), bool))

    def _solve_ties(self, partition: Partition, is_selected: Array) -> None:
        """Replace the values of the selected ties by their Shapley values, in place."""
        if not is_selected.any():
            return
        ties = partition.select(is_selected)
        values, errors = solve_ties(self._block, ties.intervals, ties.crossings, self._tie_candidates)
        partition.crossings.values[is_selected] = values
        partition.crossings.discrepancy[is_selected] = 0
        partition.extra_error[is_selected] = errors
        partition.is_solved[is_selected] = True

    def _mark_intervals(self, partition: Partition, contributions: Array, error: Array, tolerance: Array) -> Array:
        """Return the mask of the intervals with the largest `contributions`, as many as should meet `tolerance`."""
        row = partition.intervals.path // self._block.baseline_count
        is_open_tie = is_tie(partition.intervals) & ~partition.is_solved
        # Solving only the ties that show a discrepancy would bias the rest, so a row's ties are solved together.
        tie_variance = np.bincount(row, contributions * is_open_tie, len(error)) * error
        solves_ties = tie_variance > (_TIE_ERROR_FRACTION * tolerance) ** 2

        scores = np.where(is_tie(partition.intervals), 0, contributions)
        fractions = scores / (np.bincount(row, scores)[row] + TINY)
        order = np.lexsort((-fractions, row))
        preceding = np.cumsum(fractions[order]) - fractions[order]
        preceding -= preceding[np.searchsorted(row[order], row[order])]
        excess = 1 - (tolerance / np.maximum(error, tolerance)) ** 2
        marked_fraction = np.clip(excess * _PARTS_PER_SPLIT / (_PARTS_PER_SPLIT - 1), *_MARKED_FRACTIONS)
        largest = order[preceding < marked_fraction[row[order]]]
        cutoff = np.full(len(error), np.inf)
        np.minimum.at(cutoff, row[largest], fractions[largest])
        return ((fractions > 0) & (fractions >= _MARKING_MARGIN * cutoff[row])) | (is_open_tie & solves_ties[row])


def _find_sparse_rows(block: PathBlock, partition: Partition) -> Array:
    """Return (rows,): whether most of the row's single-feature moves leave the output unchanged."""
    row = partition.intervals.path // block.baseline_count
    is_interpolated = block.is_interpolated[partition.intervals.path] & ~is_tie(partition.intervals)[:, None]
    has_changed = partition.crossings.values.any(axis=2) & is_interpolated
    changed_count, move_count = (np.bincount(row, mask.sum(axis=1)) for mask in (has_changed, is_interpolated))
    return changed_count < SPARSE_FRACTION * move_count


def _select_largest_moves(block: PathBlock, partition: Partition) -> ProbedMoves:
    intervals = partition.intervals
    values, discrepancy, _ = partition.crossings
    interval, feature = np.nonzero(block.is_interpolated[intervals.path])
    forward = np.abs(values + discrepancy).sum(axis=2)[interval, feature]
    reverse = np.abs(values - discrepancy).sum(axis=2)[interval, feature]
    index = select_probed_moves(block, intervals.path[interval], feature, np.maximum(forward, reverse))

    path, start, end, seed = select_entries(intervals, interval[index])
    ranks = compute_orders(seed, block.feature_count).argsort(axis=1)
    is_earlier = ranks < np.take_along_axis(ranks, feature[index, None], axis=1)
    has_advanced = is_earlier != (reverse > forward)[index, None]
    return ProbedMoves(
        path, feature[index], np.stack([start, end]), np.where(has_advanced, end[:, None], start[:, None])
    )
