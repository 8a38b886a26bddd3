"""Evaluates a model on paths, and at points where only some features have crossed an interval."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, iter_chunks
from unifiedig._ir.interpolation import interpolate_coordinate
from unifiedig._ir.memory import compute_batch_size
from unifiedig._numba.kernels import kernel
from unifiedig._solvers.shapley import hash_rows


class Spans(NamedTuple):
    """Intervals of time on some lines, with the outputs (spans, outputs) at their ends."""

    line: Array
    start: Array
    end: Array
    before: Array
    after: Array
    #: Outputs that differ by no more than this count as equal.
    noise: Array

    @property
    def has_changed(self) -> Array:
        return ~self.are_equal(self.before, self.after)

    @property
    def contains_midpoint(self) -> Array:
        return (self.start < 0.5) & (self.end >= 0.5)

    def are_equal(self, first: Array, second: Array) -> Array:
        return (np.abs(first - second) <= self.noise).all(axis=-1)

    def select(self, index: Array | slice) -> "Spans":
        return Spans(*(field[index] for field in self))

    def concatenate(self, *others: "Spans") -> "Spans":
        return Spans(*map(np.concatenate, zip(self, *others, strict=True)))


class PathEvaluator:
    """Evaluates paths (lines) from `start_points` to `end_points`, both (lines, columns).

    Columns with the same `source` are one feature. Entries in the mask `switches` change at the midpoint.
    """

    def __init__(
        self,
        predict: Callable[[Array], Array],
        start_points: Array,
        end_points: Array,
        switches: Array,
        source: Array,
        weights: Array,
    ) -> None:
        #: (lines,) The weight of each path in its row.
        self.weights = weights
        self._predict = predict
        self._endpoints = np.stack([start_points, end_points])
        self._switches = np.ascontiguousarray(switches)
        _, self.first_column, self._feature = np.unique(source, return_index=True, return_inverse=True)
        is_moving_column = (start_points != end_points) & ~(np.isnan(start_points) & np.isnan(end_points))
        #: (lines, features)
        self.is_moving = self._reduce_to_features(is_moving_column)
        #: (lines, features): switches and integer differences, which tend to tie at the midpoint.
        self.is_discrete = self._reduce_to_features(
            is_moving_column & (switches | ((end_points - start_points) % 1 == 0))
        )
        self._call_size = compute_batch_size(len(source))

    def _reduce_to_features(self, column_mask: Array) -> Array:
        result = np.zeros((len(column_mask), len(self.first_column)), bool)
        np.logical_or.at(result.T, self._feature, column_mask.T)
        return result

    def compute_seeds(self, line: Array) -> Array:
        """Return a seed for each of the lines `line` that depends only on its endpoints."""
        return hash_rows(self._endpoints[0, line]) + hash_rows(self._endpoints[1, line])

    def evaluate_grid(self, times: Array) -> Array:
        """Return the outputs (lines, times, outputs) at the same `times` on every line."""
        path_count = len(self.is_moving)
        return self.evaluate_points(np.arange(path_count).repeat(len(times)), np.tile(times, path_count)).reshape(
            path_count, len(times), -1
        )

    def evaluate_points(self, line: Array, time: Array) -> Array:
        return self._predict_in_batches(line, time, time, np.empty((len(line), 0), bool))

    def evaluate_coalitions(self, spans: Spans, crossed: Array) -> Array:
        """Return the outputs (probes, spans, outputs) with only the `crossed` features at each span's end.

        `crossed` is a mask of shape (probes, spans, features).
        """
        # Keep a span's probes adjacent: trees are faster on consecutive points that take the same branches.
        probe_count = len(crossed)
        flat = np.ascontiguousarray(crossed.swapaxes(0, 1)).reshape(-1, crossed.shape[2])
        outputs = self._predict_in_batches(
            spans.line.repeat(probe_count), spans.start.repeat(probe_count), spans.end.repeat(probe_count), flat
        )
        return outputs.reshape(len(spans.line), probe_count, spans.before.shape[1]).swapaxes(0, 1)

    def _predict_in_batches(self, *point_arguments: Array) -> Array:
        calls = iter_chunks(len(point_arguments[0]), self._call_size)
        parts = [self._predict(self._build_points(*(field[call] for field in point_arguments))) for call in calls]
        outputs = np.concatenate(parts) if parts else np.empty((0, 1))
        if not np.isfinite(outputs).all():
            raise ValueError("The model's output is not finite on a path from the background to X.")
        return outputs

    def _build_points(self, line: Array, start: Array, end: Array, crossed: Array) -> Array:
        return _build_points(self._endpoints, self._switches, self._feature, line, start, end, crossed)


@kernel()
def _build_points(
    endpoints: Array, switches: Array, feature: Array, line: Array, start: Array, end: Array, crossed: Array
) -> Array:
    points = np.empty((len(line), len(feature)))
    for i in range(len(line)):
        for j in range(len(feature)):
            time = end[i] if crossed.shape[1] and crossed[i, feature[j]] else start[i]
            points[i, j] = interpolate_coordinate(
                endpoints[0, line[i], j], endpoints[1, line[i], j], time, switches[line[i], j]
            )
    return points
