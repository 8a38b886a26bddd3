"""Finds the intervals between two knots in which a column changes and then changes back.

The rule ``(age > 40) & (income < 60)`` holds from the time at which age crosses 40 until income crosses 60. That
interval can be arbitrarily short, yet it adds the rule's whole effect to one feature and subtracts it from the other.
No grid on the path finds it reliably, but a point next to the path does: with age at the end of a subinterval and
income at its start, the rule holds. The mixed second difference over those corners vanishes for a column of one
feature and is of second order for a smooth column. Subintervals in which it is large are split until a sample falls
between the two crossings, or until they are one time step long and the crossings are a tie.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from unifiedig._ir import EPS32, TIME_STEPS, Array, iter_chunks
from unifiedig._ir.memory import compute_batch_size
from unifiedig._solvers.opaque.transformed_paths.knots import (
    DISCONTINUITY_RTOL,
    JUMP_DURATION,
    PATH_HALVES,
    Knots,
    compute_sort_keys,
    split_times,
)
from unifiedig._solvers.opaque.transformed_paths.trajectories import Trajectories

#: Subintervals in each half of a path. A band of one feature that is narrower than one of them can be missed.
_SUBINTERVALS_PER_HALF = 32
#: Limit on the subintervals of one path that are split in one round. It binds on paths along a rule's boundary.
_MAX_OPEN_PER_PATH = 16
#: Features are split into two sets in every way if that needs at most this many bipartitions, and otherwise randomly.
_MAX_BIPARTITIONS = 7
#: A second difference up to this multiple of a subinterval's change belongs to a change that the knots already show.
_VISIBLE_FACTOR = 1.5
#: A sample is off its chord if it deviates by more than this fraction of the chord's change.
_DEVIATION_FRACTION = 0.5
#: About how many arrays of a batch of points are alive at once.
_ARRAYS_PER_POINT = 4
_ROUNDING_RTOL = 16 * EPS32
#: Replaces NaN and infinity, so that differences detect them.
_NONFINITE_VALUE = 1e30


class HiddenTies(NamedTuple):
    """Time steps in which one feature switches a column on and another switches it off."""

    path: Array  # (ties,)
    start_time: Array
    end_time: Array
    is_affected: Array  # (ties, columns) of bool


class _Subintervals(NamedTuple):
    path: Array  # (subintervals,)
    start_time: Array
    end_time: Array
    start: Array  # (subintervals, searched columns)
    end: Array

    def select(self, index: Array | slice) -> "_Subintervals":
        return _Subintervals(*(field[index] for field in self))

    @staticmethod
    def concatenate(parts: Sequence["_Subintervals"]) -> "_Subintervals":
        return _Subintervals(*map(np.concatenate, zip(*parts, strict=True)))


class HiddenIntervalSearch:
    """Searches some columns of the curves that `knots` sample.

    Parameters
    ----------
    columns : (searched columns,)
    colors : (features,)
        Features that can interact in those columns have different colors.
    """

    def __init__(self, trajectories: Trajectories, knots: Knots, columns: Array, colors: Array) -> None:
        self._trajectories = trajectories
        point_size = max(knots.points.shape[1], len(colors))
        self._batch_size = min(trajectories.batch_size, compute_batch_size(_ARRAYS_PER_POINT * point_size))
        self._knots = knots
        self._keys = compute_sort_keys(knots.path, knots.time)
        self._columns = columns
        self._bipartitions = _build_bipartitions(colors)
        #: (paths, searched columns) How far each column varies on and next to the path.
        self._scales = knots.ranges[:, columns]
        self._deviations: list[tuple[Array, Array]] = []

    def search_paths(self, paths: Array) -> tuple[Array, Array, HiddenTies]:
        """Return the paths and times of samples that lie off the knots' polylines, and the ties."""
        # The first half includes the time step of the midpoint, where the discrete features keep their start values.
        edges = np.array([0, PATH_HALVES[1, 0], 1])
        grid = np.linspace(edges[:-1], edges[1:], _SUBINTERVALS_PER_HALF + 1).T
        parts = []
        for chunk in iter_chunks(len(paths), max(1, self._batch_size // grid.size)):
            times = np.tile(grid, (len(paths[chunk]), 1))
            parts.append(self._select_open(self._sample_subintervals(paths[chunk].repeat(len(grid)), times)))

        subintervals = _Subintervals.concatenate(parts)
        while (subintervals.end_time - subintervals.start_time).max(initial=0) > 1 / TIME_STEPS:
            times = split_times(subintervals.start_time, subintervals.end_time)
            subintervals = self._select_open(self._sample_subintervals(subintervals.path, times))
        path, time = map(np.concatenate, zip(*self._deviations, strict=True))
        unique = np.unique(compute_sort_keys(path, time), return_index=True)[1]
        return path[unique], time[unique], self._select_ties(subintervals)

    def _evaluate_columns(self, path: Array, times: Array, is_second_half: Array) -> Array:
        """Return the searched columns at `times` (points, 1 or features), with the discrete features of one half."""
        times = np.where(self._trajectories.lines.moves[path], times, is_second_half[:, None])
        batches = iter_chunks(len(path), self._batch_size)
        results = [self._trajectories.evaluate(path[batch], times[batch])[:, self._columns] for batch in batches]
        return _replace_nonfinite(np.concatenate(results))

    def _sample_subintervals(self, path: Array, times: Array) -> _Subintervals:
        """Return the subintervals between consecutive `times` (intervals, samples) on each `path`."""
        sample_count = times.shape[1]
        is_second_half = (times[:, 0] >= PATH_HALVES[1, 0]).repeat(sample_count)
        values = self._evaluate_columns(path.repeat(sample_count), times.reshape(-1, 1), is_second_half)
        self._record_deviations(path.repeat(sample_count), times.ravel(), values)
        values = values.reshape(*times.shape, -1)
        start, end = (part.reshape(-1, values.shape[2]) for part in (values[:, :-1], values[:, 1:]))
        return _Subintervals(path.repeat(sample_count - 1), times[:, :-1].ravel(), times[:, 1:].ravel(), start, end)

    def _record_deviations(self, path: Array, time: Array, values: Array) -> None:
        """Record the samples that lie off the chord between the two knots around them."""
        knots = self._knots
        after = np.searchsorted(self._keys, compute_sort_keys(path, time)).clip(min=1)
        duration = knots.time[after] - knots.time[after - 1]
        inner = np.flatnonzero((duration > JUMP_DURATION) & (time < knots.time[after]))
        after = after[inner]
        start, end = (_replace_nonfinite(knots.points[index[:, None], self._columns]) for index in (after - 1, after))
        fraction = (time[inner] - knots.time[after - 1]) / duration[inner]
        deviation = np.abs(values[inner] - start - fraction[:, None] * (end - start))
        tolerance = _DEVIATION_FRACTION * np.abs(end - start) + self._compute_min_change(path[inner], start)
        deviating = inner[(deviation > tolerance).any(axis=1)]
        self._deviations.append((path[deviating], time[deviating]))

    def _compute_min_change(self, path: Array, values: Array) -> Array:
        return DISCONTINUITY_RTOL * self._scales[path] + _ROUNDING_RTOL * np.abs(values)

    def _measure_interactions(self, subintervals: _Subintervals) -> Array:
        """Return the second differences (subintervals, searched columns) that no visible change accounts for."""
        masks = np.concatenate([self._bipartitions, ~self._bipartitions])
        interactions = np.zeros_like(subintervals.start)
        for chunk in iter_chunks(len(interactions), max(1, self._batch_size // len(masks))):
            path, start_time, end_time, start, end = subintervals.select(chunk)
            times = np.where(masks[:, None], end_time[:, None], start_time[:, None]).reshape(-1, masks.shape[1])
            is_second_half = np.tile(start_time >= PATH_HALVES[1, 0], len(masks))
            # The corners lie off the path, where the steps need not be defined.
            with suppress(ValueError):
                corners = self._evaluate_columns(np.tile(path, len(masks)), times, is_second_half)
                first, second = corners.reshape(2, -1, *start.shape)
                interactions[chunk] = np.abs((first - start) + (second - end)).max(axis=0)
        change = np.abs(subintervals.end - subintervals.start)
        tolerance = _VISIBLE_FACTOR * change + self._compute_min_change(subintervals.path, subintervals.start)
        return np.where(interactions > tolerance, interactions, 0)

    def _select_open(self, subintervals: _Subintervals) -> _Subintervals:
        """Return the subintervals with the largest interactions, at most `_MAX_OPEN_PER_PATH` for each path."""
        if not len(self._bipartitions):
            return subintervals.select(slice(0))
        interactions = self._measure_interactions(subintervals)
        index = np.flatnonzero(interactions.any(axis=1))
        path = subintervals.path[index]
        interactions = interactions[index]
        # A smooth column that is constant on the path has no range, so its first interaction sets its scale.
        np.maximum.at(self._scales, path, np.where(interactions < _NONFINITE_VALUE / 2, interactions, 0))
        scores = (interactions / np.maximum(self._scales[path], interactions + EPS32)).max(axis=1)
        order = np.lexsort([-scores, path])
        rank = np.arange(len(order)) - np.searchsorted(path[order], path[order])
        return subintervals.select(index[order[rank < _MAX_OPEN_PER_PATH]])

    def _select_ties(self, subintervals: _Subintervals) -> HiddenTies:
        """Keep the open time steps that neither lie along a rule's boundary nor next to a jump of the same column."""
        subintervals = subintervals.select(np.bincount(subintervals.path)[subintervals.path] < _MAX_OPEN_PER_PATH)
        path, start_time, end_time, start, _ = subintervals
        is_affected = np.zeros((len(path), self._knots.points.shape[1]), bool)
        if len(path):
            is_interacting = self._measure_interactions(subintervals) > 0
            for time in (start_time - JUMP_DURATION, end_time + JUMP_DURATION):
                neighbor = self._evaluate_columns(path, time.clip(0, 1)[:, None], start_time >= PATH_HALVES[1, 0])
                is_interacting &= np.abs(neighbor - start) <= self._compute_min_change(path, start)
            is_affected[:, self._columns] = is_interacting
        is_tie = is_affected.any(axis=1)
        return HiddenTies(path[is_tie], start_time[is_tie], end_time[is_tie], is_affected[is_tie])


def _build_bipartitions(colors: Array) -> Array:
    """Return masks (bipartitions, features) such that any two `colors` are separated by at least one."""
    color_count = int(colors.max()) + 1
    if 2 ** (color_count - 1) - 1 <= _MAX_BIPARTITIONS:
        return (np.arange(1, 2 ** (color_count - 1))[:, None] >> colors & 1).astype(bool)
    bit_count = max(_MAX_BIPARTITIONS, (color_count - 1).bit_length())
    codes = np.random.default_rng(0).permutation(2**bit_count)[colors]
    return (codes >> np.arange(bit_count)[:, None] & 1).astype(bool)


def _replace_nonfinite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, _NONFINITE_VALUE)
