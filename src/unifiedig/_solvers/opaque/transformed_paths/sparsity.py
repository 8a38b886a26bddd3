"""Finds the features that each column depends on, by moving one feature at a time across intervals between knots."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy import sparse

from unifiedig._ir import EPS32, EPS64, Array, Paths, iter_chunks
from unifiedig._solvers.opaque.transformed_paths.knots import JUMP_DURATION, Knots, compute_sort_keys
from unifiedig._solvers.opaque.transformed_paths.trajectories import Trajectories

#: Intervals that are probed at random, in addition to three for each row and each baseline.
_RANDOM_INTERVALS = 32
_PROBES_PER_COLUMN = 8
#: How far in time a feature moves from a jump, and the limit on that if the steps fail so far from the path.
_LONG_STEP = 1 / 16
_SHORT_STEP = 1 / 1024
#: Tolerance, in multiples of a column's precision, for one row evaluated in different batches.
_BATCH_TOLERANCE_EPS = 16
#: The precision assumed for float64 columns, since sums that cancel lose digits.
_FLOAT64_PRECISION = 64 * EPS64
_PRECISION_SAMPLE_SIZE = 1024
#: The endpoints keep the user's dtypes, so they may deviate from a curve by this fraction of the column's magnitude.
_ENDPOINT_RTOL = 1e-3


class JacobianSparsity:
    """Which columns depend on which features. `pattern` is (features, columns) of bool."""

    def __init__(self, pattern: sparse.csc_array) -> None:
        self._pattern = pattern
        feature_counts = np.diff(pattern.indptr)
        #: (columns,) The only feature that each column depends on, or -1.
        self.sole_feature = np.where(feature_counts == 1, np.r_[pattern.indices, 0][pattern.indptr[:-1]], -1)
        #: The columns that depend on several features.
        self.mixed = np.flatnonzero(feature_counts > 1)
        #: (features, mixed columns)
        self.mixed_pattern = pattern[:, self.mixed].toarray()

    def list_features(self, column: int) -> list[int]:
        return sorted(self._pattern[:, [column]].indices.tolist())

    def color_features(self, columns: Array) -> Array:
        """Return colors (features,) that differ within each of `columns`; -1 for features that no mixed one reads."""
        pattern = self.mixed_pattern[:, np.isin(self.mixed, columns)]
        colors = np.full(len(pattern), -1)
        is_used = np.zeros_like(pattern)
        for feature in np.flatnonzero(pattern.any(axis=1)):
            colors[feature] = is_used[: colors.max() + 2, pattern[feature]].any(axis=1).argmin()
            is_used[colors[feature], pattern[feature]] = True
        return colors

    @cached_property
    def color_groups(self) -> Array:
        """(groups, features) Features that one finite difference can move together, since they share no column."""
        colors = self.color_features(self.mixed)
        return colors == np.arange(colors.max() + 1)[:, None]


def detect_sparsity(trajectories: Trajectories, knots: Knots, paths: Paths) -> JacobianSparsity:
    """Probe intervals until the features found account for every change. An interval's index is its first knot."""
    is_active = trajectories.lines.moves | trajectories.lines.switches
    intervals = np.flatnonzero(knots.path[1:] == knots.path[:-1])
    path = knots.path[intervals]
    precision = _estimate_precision(knots.points)
    has_changed = _detect_changes(knots.points[:-1], knots.points[1:], precision)[intervals]
    outer = np.flatnonzero((knots.time[intervals] == 0) | (knots.time[intervals + 1] == 1))
    before, after = (knots.points[intervals[outer] + side] for side in (0, 1))
    has_changed[outer] &= ~(np.abs(after - before) < _ENDPOINT_RTOL * np.fmax.reduce(np.abs(before), axis=0))
    jumps = np.flatnonzero(np.diff(knots.time)[intervals] <= JUMP_DURATION)
    pattern = sparse.csc_array((is_active.shape[1], has_changed.shape[1]), dtype=bool)

    def add_entries(feature: Array, column: Array) -> sparse.csc_array:
        return pattern + sparse.csc_array((np.ones(len(feature), bool), (feature, column)), pattern.shape)

    probed = np.union1d(_sample_intervals(path, knots.time[intervals], paths), _select_probes(has_changed, jumps))
    while len(probed):
        for entries in _probe_intervals(trajectories, knots, intervals[probed], precision):
            pattern = add_entries(*entries)
        # A column that changes while none of its features does depends on another. If no single feature reproduced the
        # change, it is assigned to all that are active there.
        index, column = np.nonzero(has_changed[probed] & ~(is_active[path[probed]] @ pattern))
        entry, feature = np.nonzero(is_active[path[probed[index]]])
        pattern = add_entries(feature, column[entry])
        is_unexplained = has_changed & (~(is_active @ pattern) & is_active.any(axis=1, keepdims=True))[path]
        probed = _select_probes(is_unexplained, np.flatnonzero(is_unexplained.any(axis=1)))

    # The probed jumps of a rule may all have had the same cause, so every jump is tested against the features found.
    jumps, is_unexplained = knots.find_discontinuities()
    entry_count = -1
    while is_unexplained.any() and pattern.nnz > entry_count:
        entry_count = pattern.nnz
        is_remaining = is_unexplained.any(axis=1)
        jumps = jumps[is_remaining]
        is_unexplained = _find_unexplained_jumps(trajectories, knots, jumps, is_unexplained[is_remaining], pattern)
        probed = _select_probes(is_unexplained, np.arange(len(jumps)))
        for entries in _probe_intervals(trajectories, knots, jumps[probed], precision):
            pattern = add_entries(*entries)
    return JacobianSparsity(pattern)


def _find_unexplained_jumps(
    trajectories: Trajectories, knots: Knots, jumps: Array, is_jumping: Array, pattern: sparse.csc_array
) -> Array:
    """Return the entries of `is_jumping` (jumps, columns) that do not jump when only their known features move."""
    times = np.where(is_jumping @ pattern.T, knots.time[jumps + 1, None], knots.time[jumps, None])
    before = knots.points[jumps]
    after = knots.points[jumps + 1]
    with suppress(ValueError):
        reached = trajectories.evaluate(knots.path[jumps], times)
        has_stayed = (np.abs(reached - before) < np.abs(reached - after)) | (np.isnan(reached) != np.isnan(after))
        return is_jumping & has_stayed
    return np.zeros_like(is_jumping)


def _estimate_precision(points: Array) -> Array:
    """Return the relative precision of each column."""
    sample = points[:: max(1, len(points) // _PRECISION_SAMPLE_SIZE)]
    with np.errstate(over="ignore"):
        is_float32 = ((sample.astype(np.float32) == sample) | np.isnan(sample)).all(axis=0)
    return np.where(is_float32 & (sample != np.rint(sample)).any(axis=0), EPS32, _FLOAT64_PRECISION)


def _detect_changes(before: Array, after: Array, precision: Array) -> Array:
    tolerance = _BATCH_TOLERANCE_EPS * precision * np.abs(before)
    return (np.abs(before - after) > tolerance) | (np.isnan(before) != np.isnan(after))


def _sample_intervals(path: Array, start_time: Array, paths: Paths) -> Array:
    """Return the first, middle and last interval of one path of each row and each baseline, and some at random."""
    index = np.arange(max(paths.n_rows, paths.baselines_per_row))
    diagonal = index % paths.n_rows * paths.baselines_per_row + index % paths.baselines_per_row
    keys = compute_sort_keys(diagonal[:, None], np.array([0, 0.5, 1]))
    after = np.searchsorted(compute_sort_keys(path, start_time), keys, side="right")
    others = np.random.default_rng(0).choice(len(path), min(len(path), _RANDOM_INTERVALS), replace=False)
    return np.r_[after.ravel() - 1, others]


def _select_probes(has_changed: Array, candidates: Array) -> Array:
    """Return, for each column, the first few `candidates` among the intervals in which it changes."""
    has_changed = has_changed[candidates]
    return candidates[(has_changed & (has_changed.cumsum(axis=0, dtype=np.int32) <= _PROBES_PER_COLUMN)).any(axis=1)]


def _probe_intervals(
    trajectories: Trajectories, knots: Knots, intervals: Array, precision: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield features, and the columns that change when one of them crosses one of `intervals` alone.

    From a jump each feature also moves `_LONG_STEP` in both directions, which reveals a weak dependence.
    """
    path = knots.path[intervals]
    start = knots.time[intervals]
    end = knots.time[intervals + 1]
    jumps = np.flatnonzero(end - start <= JUMP_DURATION)
    path = np.r_[path, np.tile(path[jumps], 3)]
    ahead = np.minimum(end[jumps] + _LONG_STEP, 1)
    behind = np.maximum(start[jumps] - _LONG_STEP, 0)
    start = np.r_[start, start[jumps], start[jumps], end[jumps]]
    end = np.r_[end, ahead, behind, behind]
    lines = trajectories.lines
    is_active = lines.moves[path] | (lines.switches[path] & ((start < 0.5) != (end < 0.5))[:, None])
    interval, feature = np.nonzero(is_active)

    for batch in iter_chunks(len(interval), max(1, trajectories.batch_size // 2)):
        distinct, inverse = np.unique(interval[batch], return_inverse=True)
        points = np.r_[distinct, interval[batch]]
        times = start[points, None].repeat(is_active.shape[1], axis=1)
        moved = np.arange(len(distinct), len(points)), feature[batch]
        step = (end - start)[interval[batch]]
        try:
            times[moved] += step
            results = trajectories.evaluate(path[points], times)
        except ValueError:
            times[moved] += step.clip(-_SHORT_STEP, _SHORT_STEP) - step
            results = trajectories.evaluate(path[points], times)
        probe, column = np.nonzero(_detect_changes(results[inverse], results[len(distinct) :], precision))
        yield feature[batch][probe], column
