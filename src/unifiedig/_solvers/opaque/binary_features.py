"""Tests whether an opaque function splits a binary feature at a single threshold; see
`unifiedig._inputs.binary_features`."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from unifiedig._inputs.binary_features import is_binary
from unifiedig._ir import Array, iter_chunks
from unifiedig._ir.memory import compute_batch_size

type Predict = Callable[[Array], Array]

#: Values at which a binary feature is probed. Tree libraries put its threshold at 0.5 or next to an endpoint.
_PROBE_VALUES = np.array([0, 1e-6, 0.2713, 0.2714, 0.499, 0.501, 1 - 1e-6, 1])
#: Indices of the intervals between those values: next to an endpoint; without a threshold; too short for any jump.
_ENDPOINT_INTERVALS = [0, 6]
_INTERIOR_INTERVALS = [1, 2, 3, 5]
_SHORT_INTERVAL = 2
#: A feature with a slope switches if it also jumps next to an endpoint by this fraction of its interior change.
_MIN_JUMP_FRACTION = 0.05
_PROBED_BASELINE_COUNT = 8
#: In fewer baselines a count may be 0 or 1 by chance, so the function is also probed at `_COUNT_VALUES`.
_CONCLUSIVE_BASELINE_COUNT = 16
_COUNT_VALUES = np.array([1.0, 16.0])


def measure_changes(
    predict: Predict, start: Array, end: Array, context: Array, is_probed: Array, times: Array = _PROBE_VALUES
) -> Array:
    """Return the L1 change of the outputs between consecutive `times` as one entry moves from `start` to `end`.

    `context`, (points, columns), holds the other entries; `start`, `end` and the mask `is_probed` broadcast to it.
    The result has shape (points, columns, intervals) and is zero where `is_probed` is False.
    """
    start, end, is_probed = np.broadcast_arrays(start, end, is_probed, context)[:3]
    column_count = context.shape[1]
    changes = np.zeros((*context.shape, len(times) - 1))
    all_rows, all_columns = np.nonzero(is_probed)
    for batch in iter_chunks(len(all_rows), compute_batch_size(len(times) * column_count)):
        rows, columns = all_rows[batch], all_columns[batch]
        points = np.tile(context[rows], (len(times), 1, 1))
        values = np.outer(1 - times, start[rows, columns]) + np.outer(times, end[rows, columns])
        points[:, np.arange(len(rows)), columns] = values
        with np.errstate(all="ignore"):
            outputs = predict(points.reshape(-1, column_count)).reshape(len(times), len(rows), -1)
            changes[rows, columns] = np.abs(np.diff(outputs, axis=0)).sum(axis=2).T
    return changes


def has_single_threshold(changes: Array, noise: Array | float = 0.0) -> Array:
    """Return whether each feature switches, from `measure_changes` summed over some contexts.

    Changes up to `noise` are rounding. A function that is undefined between 0 and 1 can only switch.
    """
    interior = changes[..., _INTERIOR_INTERVALS].sum(axis=-1)
    has_slope = changes[..., _SHORT_INTERVAL] > noise
    has_jump = changes[..., _ENDPOINT_INTERVALS].sum(axis=-1) > _MIN_JUMP_FRACTION * interior
    return (interior <= noise) | ~np.isfinite(interior) | (has_slope & has_jump)


class BinaryFeatureProbe:
    """Applies the rule to the columns of a black box that are binary in every baseline."""

    def __init__(self, predict: Predict, baselines: Array, is_categorical: Array) -> None:
        self._is_candidate = (is_binary(baselines) | np.isnan(baselines)).all(axis=0) & ~is_categorical
        self._predict = predict
        self._may_be_count = len(baselines) < _CONCLUSIVE_BASELINE_COUNT
        self._baselines = baselines[:: -(-len(baselines) // _PROBED_BASELINE_COUNT)]

    def find_switches(self, predict: Predict, rows: Array) -> Array:
        """Return (rows, columns) bool: the entries of `rows` that switch at the midpoint of their paths."""
        is_probed = self._is_candidate & is_binary(rows)
        if not is_probed.any():
            return is_probed
        changes, count_changes = self._measure(predict, rows, is_probed)
        baseline_changes, baseline_count_changes = self._baseline_changes
        changes += baseline_changes
        is_count = (count_changes + baseline_count_changes > 0) & (changes[..., _INTERIOR_INTERVALS].sum(axis=-1) == 0)
        return is_probed & has_single_threshold(changes) & ~is_count

    @cached_property
    def _baseline_changes(self) -> tuple[Array, Array]:
        changes, count_changes = self._measure(self._predict, self._baselines, self._is_candidate)
        return changes.sum(axis=0), count_changes.sum(axis=0)

    def _measure(self, predict: Predict, points: Array, is_probed: Array) -> tuple[Array, Array]:
        """Return the changes between 0 and 1, (points, columns, intervals), and beyond 1, (points, columns)."""
        zero, one = np.zeros(1), np.ones(1)
        count_changes = np.zeros(points.shape)
        if self._may_be_count:
            with suppress(Exception):  # A model that rejects such a value treats the column as binary.
                count_changes = measure_changes(predict, zero, one, points, is_probed, _COUNT_VALUES)[..., 0]
        return measure_changes(predict, zero, one, points, is_probed), np.nan_to_num(count_changes)
