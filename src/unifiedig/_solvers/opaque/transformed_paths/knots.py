"""Samples curves until polylines approximate them, and then drops the samples that are not needed.

A chord reaches each value of a column at another time than the curve does. This delay decides which feature crosses a
threshold first, whatever the column's units, so it is what the tolerance bounds.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import EPS32, TIME_STEPS, Array
from unifiedig._numba.kernels import inline, kernel
from unifiedig._solvers.opaque.transformed_paths.trajectories import Chords, Trajectories

#: Where an interval is split. None is a simple fraction, at which integer features cross thresholds simultaneously.
SPLIT_FRACTIONS = np.array([0, 0.2617, 0.4931, 0.7549, 1])
#: The start and end times of the halves of a path. Between them lies the time step in which discrete features switch.
PATH_HALVES = np.array([[0, 0.5 - 0.5 / TIME_STEPS], [0.5 + 0.5 / TIME_STEPS, 1]])
_MAX_DEPTH = 6
#: The longest duration of an interval at `_MAX_DEPTH`. A change within it is a jump.
JUMP_DURATION = 0.5 * np.diff(SPLIT_FRACTIONS).max() ** _MAX_DEPTH * 1.001
#: An interval may have this multiple of a chord's delay, since its parts have a sixteenth of its own.
_PARENT_DELAY_FACTOR = 4
#: A part with this fraction of its interval's change may contain a jump or a pole.
_JUMP_FRACTION = 0.45
#: A change is ignored below this fraction of the column's range on the path, and below its rounding error.
_RANGE_RTOL = 2e-3
_ROUNDING_RTOL = 4 * EPS32
#: A change within `JUMP_DURATION` is a discontinuity if it exceeds this fraction of the column's range on the path.
DISCONTINUITY_RTOL = 0.02
#: A column has a pole where its distance from its start is this many times that at the end and elsewhere.
_POLE_FACTOR = 100
#: A pole within this time of an endpoint is one that the step itself replaces by a number or a missing value.
_POLE_MARGIN = 0.01


class Knots(NamedTuple):
    """Points of curves, sorted by path and then by time."""

    path: Array  # (knots,)
    time: Array  # (knots,)
    points: Array  # (knots, columns)
    #: (paths, columns) The difference between each column's maximum and minimum.
    ranges: Array

    def build_chords(self, max_delay: float) -> Chords:
        """Return the fewest chords between knots that lag behind the curves by at most `max_delay`."""
        indices = np.flatnonzero(_simplify_polylines(*self, max_delay))
        is_same_path = self.path[indices[1:]] == self.path[indices[:-1]]
        first = indices[:-1][is_same_path]
        last = indices[1:][is_same_path]
        is_jump = self.time[last] - self.time[first] <= JUMP_DURATION
        return Chords(
            self.path[first], self.time[first], self.time[last], self.points[first], self.points[last], is_jump
        )

    def find_discontinuities(self) -> tuple[Array, Array]:
        """Return the first knot of each jump except at the midpoint, and the mask (jumps, columns) of what jumps."""
        start = self.time[:-1]
        end = self.time[1:]
        first = np.flatnonzero((start < end) & (end - start <= JUMP_DURATION) & ((start < 0.5) == (end < 0.5)))
        before = self.points[first]
        after = self.points[first + 1]
        min_change = DISCONTINUITY_RTOL * self.ranges[self.path[first]] + _ROUNDING_RTOL * np.abs(before)
        return first, (np.abs(after - before) > min_change) | (np.isnan(before) != np.isnan(after))


class _Intervals(NamedTuple):
    """Intervals that are sampled at `SPLIT_FRACTIONS`."""

    path: Array  # (intervals,)
    times: Array  # (intervals, splits)
    points: Array  # (intervals, splits, columns)


#: The paths, times and points of some knots, in any order.
type _Samples = tuple[Array, Array, Array]


def sample_knots(trajectories: Trajectories, max_delay: float) -> tuple[Knots, Array]:
    """Sample every curve. Also return the paths and columns (2, poles) that have a pole."""
    path_count, column_count = trajectories.start.shape
    path = np.arange(path_count).repeat(2)
    times = split_times(*np.tile(PATH_HALVES, (path_count, 1)).T)
    initial = np.empty((path_count, 2 * len(SPLIT_FRACTIONS), column_count))
    initial[:, 0] = trajectories.start
    initial[:, -1] = trajectories.end
    inner_times = times.reshape(path_count, -1)[:, 1:-1]
    inner = trajectories.evaluate(np.arange(path_count).repeat(inner_times.shape[1]), inner_times)
    initial[:, 1:-1] = inner.reshape(path_count, -1, column_count)
    ranges = np.nan_to_num(np.fmax.reduce(initial, axis=1) - np.fmin.reduce(initial, axis=1))

    samples = [(path.repeat(len(SPLIT_FRACTIONS)), times.ravel(), initial.reshape(-1, column_count))]
    halves = _Intervals(path, times, initial.reshape(*times.shape, column_count))
    finest = _resolve_intervals(trajectories, halves, ranges, max_delay, samples)
    return Knots(*_sort_samples(samples), ranges), _find_poles(initial, finest)


def insert_knots(trajectories: Trajectories, knots: Knots, path: Array, time: Array, max_delay: float) -> Knots:
    """Add knots at `time` on each `path`, and sample the intervals on both sides of them as `sample_knots` does."""
    points = trajectories.evaluate(path, time)
    ranges = knots.ranges.copy()
    np.fmax.at(ranges, path, np.abs(points - trajectories.start[path]))
    samples = [(knots.path, knots.time, knots.points), (path, time, points)]
    merged = Knots(*_sort_samples(samples), ranges)

    inserted = np.searchsorted(compute_sort_keys(merged.path, merged.time), compute_sort_keys(path, time))
    first = np.union1d(inserted - 1, inserted)
    first = first[merged.time[first + 1] - merged.time[first] > JUMP_DURATION]
    if len(first):
        endpoints = merged.time[first], merged.time[first + 1], merged.points[first], merged.points[first + 1]
        intervals = _split_chords(
            trajectories, Chords(merged.path[first], *endpoints, np.zeros(len(first), bool)), samples
        )
        _resolve_intervals(trajectories, intervals, ranges, max_delay, samples)
    return Knots(*_sort_samples(samples), ranges)


def compute_sort_keys(path: Array, time: Array) -> Array:
    """Return numbers that ascend with `path` and then with `time`, which lies in [0, 1]."""
    return 2 * path + time


def split_times(start: Array, end: Array) -> Array:
    """Return the times (intervals, splits) at `SPLIT_FRACTIONS` of each interval, with both endpoints exact."""
    return np.column_stack([start[:, None] + np.outer(end - start, SPLIT_FRACTIONS[:-1]), end])


def _sort_samples(samples: list[_Samples]) -> _Samples:
    path, time, points = map(np.concatenate, zip(*samples, strict=True))
    order = np.argsort(compute_sort_keys(path, time), kind="stable")
    return path[order], time[order], points[order]


def _split_chords(trajectories: Trajectories, chords: Chords, samples: list[_Samples]) -> _Intervals:
    """Evaluate the curves inside `chords`, and append the new points to `samples`."""
    times = split_times(chords.start_time, chords.end_time)
    path = chords.path.repeat(len(SPLIT_FRACTIONS) - 2)
    inner = trajectories.evaluate(path, times[:, 1:-1].ravel())
    samples.append((path, times[:, 1:-1].ravel(), inner))
    points = [chords.start[:, None], inner.reshape(len(times), -1, inner.shape[1]), chords.end[:, None]]
    return _Intervals(chords.path, times, np.concatenate(points, axis=1))


def _resolve_intervals(
    trajectories: Trajectories, intervals: _Intervals, ranges: Array, max_delay: float, samples: list[_Samples]
) -> _Intervals:
    """Split the curved or discontinuous parts of `intervals` recursively. Return the intervals at `_MAX_DEPTH`."""
    for _ in range(_MAX_DEPTH - 1):
        path, times, points = intervals
        is_open = _find_unresolved_parts(*intervals, ranges, max_delay) & (np.diff(times) > JUMP_DURATION)
        index, part = np.nonzero(is_open)
        if not len(index):
            return _Intervals(path[:0], times[:0], points[:0])
        endpoints = times[index, part], times[index, part + 1], points[index, part], points[index, part + 1]
        intervals = _split_chords(trajectories, Chords(path[index], *endpoints, np.zeros(len(index), bool)), samples)
    return intervals


def _find_poles(initial: Array, finest: _Intervals) -> Array:
    """Search the `finest` intervals for poles. `initial` (paths, samples, columns) holds each path's first samples."""
    path, times, points = finest
    peak = np.fmax.reduce(np.abs(points - initial[path, :1]), axis=1)
    is_inner = np.abs(times[:, :1] - 0.5) < 0.5 - _POLE_MARGIN
    index, column = np.nonzero(is_inner & (peak > _POLE_FACTOR * np.abs(initial[path, -1] - initial[path, 0])))
    samples = initial[path[index], :, column]
    # The two samples at the midpoint may both lie next to the pole.
    typical = np.sort(np.abs(samples - samples[:, :1]), axis=1)[:, -3]
    is_pole = (typical > 0) & (peak[index, column] > _POLE_FACTOR * typical)
    return np.array([path[index], column])[:, is_pole]


@inline
def _measure_distance(first: float, second: float) -> float:
    """Return the absolute difference, which is infinite between NaN and a number."""
    if np.isnan(first) or np.isnan(second):
        return 0.0 if np.isnan(first) and np.isnan(second) else np.inf
    return abs(first - second)


@inline
def _compute_min_change(first: float, second: float, value_range: float) -> float:
    size = max(abs(first), abs(second))
    return 0.0 if np.isnan(first + second) else max(_RANGE_RTOL * min(value_range, size), _ROUNDING_RTOL * size)


@inline
def _compute_delay(start: float, point: float, end: float, fraction: float, min_change: float) -> float:
    """Return the delay with which a chord reaches `point`, at `fraction` of the curve, relative to its duration."""
    if np.isnan(start + point + end):
        return 0.0 if np.isnan(start) and np.isnan(point) and np.isnan(end) else np.inf
    deviation = abs(point - start - fraction * (end - start))
    return deviation / (abs(point - start) + abs(end - point)) if deviation > min_change else 0.0


@kernel()
def _find_unresolved_parts(path: Array, times: Array, points: Array, ranges: Array, max_delay: float) -> Array:
    """Return the mask (intervals, parts) of the parts to split again. `points` is (intervals, splits, columns)."""
    n_parts = len(SPLIT_FRACTIONS) - 1
    is_open = np.zeros((len(path), n_parts), np.bool_)
    for i in range(len(path)):
        length = times[i, n_parts] - times[i, 0]
        for k in range(points.shape[2]):
            start = points[i, 0, k]
            end = points[i, n_parts, k]
            min_change = _compute_min_change(start, end, ranges[path[i], k])
            delay = 0.0
            for split in range(1, n_parts):
                delay = max(delay, _compute_delay(start, points[i, split, k], end, SPLIT_FRACTIONS[split], min_change))
            if delay == 0:
                continue

            total = 0.0
            for part in range(n_parts):
                total += _measure_distance(points[i, part, k], points[i, part + 1, k])
            for part in range(n_parts):
                change = _measure_distance(points[i, part, k], points[i, part + 1, k])
                if change > min_change and (
                    delay * length > _PARENT_DELAY_FACTOR * max_delay or change >= _JUMP_FRACTION * total
                ):
                    is_open[i, part] = True
    return is_open


@kernel()
def _simplify_polylines(path: Array, time: Array, points: Array, ranges: Array, max_delay: float) -> Array:
    """Return the mask of the endpoints of paths and jumps, and of the knots that Douglas-Peucker keeps between them."""
    kept = np.zeros(len(path), np.bool_)
    kept[0] = kept[-1] = True
    for i in range(len(path) - 1):
        is_border = path[i] != path[i + 1]
        if not is_border and time[i + 1] - time[i] <= JUMP_DURATION:
            for k in range(points.shape[1]):
                start = points[i, k]
                end = points[i + 1, k]
                min_change = max(
                    _compute_min_change(start, end, ranges[path[i], k]), _RANGE_RTOL / 2 * ranges[path[i], k]
                )
                is_border |= _measure_distance(start, end) > min_change
        if is_border:
            kept[i] = kept[i + 1] = True

    first = 0
    while first < len(path) - 1:
        last = first + 1
        while not kept[last]:
            last += 1
        worst = _find_worst_knot(time, points, ranges[path[first]], first, last, max_delay)
        if worst < 0:
            first = last
        else:
            kept[worst] = True
    return kept


@inline
def _find_worst_knot(time: Array, points: Array, ranges: Array, first: int, last: int, max_delay: float) -> int:
    """Return the knot between `first` and `last` with the largest delay above `max_delay`, or -1."""
    length = time[last] - time[first]
    worst = -1
    for k in range(points.shape[1] if last > first + 1 else 0):
        start = points[first, k]
        end = points[last, k]
        for i in range(first + 1, last):
            min_change = _compute_min_change(points[i, k], points[i, k], ranges[k])
            delay = length * _compute_delay(start, points[i, k], end, (time[i] - time[first]) / length, min_change)
            if delay > max_delay:
                max_delay = delay
                worst = i
    return worst
