"""The curves that opaque steps make of straight paths, and the chords that approximate them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unifiedig._inputs.steps.opaque import OpaqueTable
from unifiedig._inputs.steps.row_paths import RowPaths
from unifiedig._ir import Array, Paths, iter_chunks, to_dense
from unifiedig._ir.interpolation import SWITCH_TIME, interpolate_points
from unifiedig._ir.memory import MAX_CALL_ROWS, compute_batch_size


class Chords(NamedTuple):
    """Straight segments between two points of a curve."""

    path: Array  # (chords,)
    start_time: Array  # (chords,)
    end_time: Array
    start: Array  # (chords, columns)
    end: Array
    #: (chords,) The chord has the minimum length and contains a discontinuity. Its columns change simultaneously.
    is_jump: Array

    def select(self, index: Array | slice) -> "Chords":
        return Chords(*(field[index] for field in self))

    @staticmethod
    def concatenate(parts: Sequence["Chords"]) -> "Chords":
        return Chords(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def duration(self) -> Array:
        return self.end_time - self.start_time

    @property
    def contains_midpoint(self) -> Array:
        return (self.start_time < SWITCH_TIME) & (self.end_time > SWITCH_TIME)


class Trajectories:
    """The model's input columns as functions of time, on each of a block's paths."""

    def __init__(self, table: OpaqueTable, paths: Paths) -> None:
        self.table = table
        start, end = table.find_endpoints(paths)
        #: The same paths in the user's features.
        self.lines = RowPaths(table.rows, start, end, table.is_discrete[start] | table.is_discrete[end])
        #: (paths, features) A code of `missing_values` is at an endpoint, so the feature switches for any model.
        self.is_coded = table.is_coded[start] | table.is_coded[end]
        self.row_ids = paths.expand_rows(paths.row_ids)
        self.weights = paths.expand_baselines(paths.weights)
        #: (paths, columns)
        self.start = paths.expand_baselines(to_dense(paths.baselines))
        self.end = paths.expand_rows(to_dense(paths.rows))
        #: The number of points in one call of the steps.
        self.batch_size = min(compute_batch_size(max(self.start.shape[1], paths.n_features)), MAX_CALL_ROWS)
        self._overridden = np.empty(0, int)

    def override_discrete_columns(self, sole_feature: Array, is_smooth: Array, is_split_once: Array) -> None:
        """Make the encodings of discrete features move as they do behind parsed steps, in all later evaluations.

        A smooth model sees the encoding of a category move linearly. Trees see a binary feature switch at the midpoint.

        Parameters
        ----------
        sole_feature : (columns,)
            The only feature that each column depends on, or -1.
        is_smooth, is_split_once : (columns,) of bool
            Whether a smooth function reads the column, and whether trees split it at a single threshold.
        """
        has_sole_feature = sole_feature >= 0
        is_linear = (self.lines.switches & ~self.is_coded)[:, sole_feature] & is_smooth & has_sole_feature
        is_switching = self.lines.is_binary[:, sole_feature] & is_split_once & has_sole_feature
        columns = np.flatnonzero((is_linear | is_switching).any(axis=0))
        self._overridden = columns
        self._sole_feature = sole_feature[columns]
        self._is_overridden = (is_linear | is_switching)[:, columns]
        self._is_switching = np.ascontiguousarray(is_switching[:, columns])
        self._endpoints = self.start.take(columns, axis=1), self.end.take(columns, axis=1)

    def evaluate(self, path: Array, times: Array) -> Array:
        """Return the columns (points, columns) at `times`, which is (points,) or (points, features)."""
        times = times.reshape(len(path), -1)
        batches = iter_chunks(len(path), self.batch_size)
        results = [self.table.encode(self.lines.build_rows(path[batch], times[batch])) for batch in batches]
        return self.apply_overrides(path, times, results[0] if len(results) == 1 else np.concatenate(results))

    def apply_overrides(self, path: Array, times: Array, points: Array) -> Array:
        """Apply `override_discrete_columns` to `points` in place, and return them."""
        if not len(self._overridden):
            return points
        times = times if times.shape[1] == 1 else times[:, self._sole_feature]
        overrides = interpolate_points(*self._endpoints, path, times, self._is_switching)
        points[:, self._overridden] = np.where(self._is_overridden[path], overrides, points[:, self._overridden])
        return points
