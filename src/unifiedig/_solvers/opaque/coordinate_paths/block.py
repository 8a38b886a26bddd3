"""The paths of one block, with the function to evaluate on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, iter_chunks
from unifiedig._ir.interpolation import interpolate_points
from unifiedig._ir.memory import MAX_CALL_ROWS, compute_batch_size

_HASH_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@dataclass(frozen=True)
class PathBlock:
    """Path ``row * baseline_count + k`` leads from a row's k-th baseline to that row."""

    #: Maps points (n, features) and their rows' positions in X (n,) to outputs (n, output_count).
    function: Callable[[Array, Array], Array]
    output_count: int
    start: Array  # (paths, features)
    end: Array
    #: (paths, features) True where the feature has no values between its endpoints and switches at the midpoint.
    switches: Array
    #: (rows, baseline_count) A row's weights sum to less than one if the block holds a part of the background.
    weights: Array
    row_ids: Array  # (paths,) positions in X
    #: (paths,) Index of the baseline in the whole background. It seeds the path, so no other row affects it.
    baseline_ids: Array

    @property
    def row_count(self) -> int:
        return self.weights.shape[0]

    @property
    def baseline_count(self) -> int:
        return self.weights.shape[1]

    @property
    def feature_count(self) -> int:
        return self.start.shape[1]

    @property
    def call_size(self) -> int:
        return min(compute_batch_size(max(self.feature_count, self.output_count)), MAX_CALL_ROWS)

    @cached_property
    def background_fraction(self) -> Array:
        """(rows,) The weight of this block's baselines in the whole background."""
        return self.weights.sum(axis=1)

    @cached_property
    def is_discrete(self) -> Array:
        """(paths, features) `switches`, and the features that are missing at both endpoints."""
        return self.switches | np.isnan(self.start)

    @cached_property
    def is_interpolated(self) -> Array:
        """(paths, features) True where the feature moves continuously."""
        return ~self.is_discrete & (self.start != self.end)

    @cached_property
    def interpolated_counts(self) -> Array:
        """(rows,) The number of features that move continuously, summed over the row's paths."""
        return self.is_interpolated.reshape(self.row_count, -1).sum(axis=1)

    def get_paths(self, rows: Array) -> Array:
        """Return the indices of the paths to `rows`."""
        return (rows[:, None] * self.baseline_count + np.arange(self.baseline_count)).ravel()

    def select_rows(self, rows: Array) -> Self:
        paths = self.get_paths(rows)
        return replace(
            self,
            start=self.start[paths],
            end=self.end[paths],
            switches=self.switches[paths],
            weights=self.weights[rows],
            row_ids=self.row_ids[paths],
            baseline_ids=self.baseline_ids[paths],
        )

    def evaluate(self, path: Array, times: Array) -> Array:
        """Return (points, outputs) at `times`, which is (points,) or (points, features), on the paths `path`."""
        outputs = np.empty((len(path), self.output_count))
        for batch in iter_chunks(len(path), self.call_size):
            points = interpolate_points(self.start, self.end, path[batch], times[batch], self.is_discrete)
            outputs[batch] = self.function(points, self.row_ids[path[batch]])
        return outputs


def draw_uniform(*keys: Array | int) -> Array:
    """Return pseudorandom numbers in [0, 1) that depend only on the broadcast integer `keys` (SplitMix64)."""
    bits = np.zeros(1, np.uint64)
    for key in keys:
        bits = (bits + np.asarray(key).astype(np.uint64) + np.uint64(1)) * _HASH_MULTIPLIERS[0]
        bits = (bits ^ (bits >> np.uint64(30))) * _HASH_MULTIPLIERS[1]
        bits = (bits ^ (bits >> np.uint64(27))) * _HASH_MULTIPLIERS[2]
        bits ^= bits >> np.uint64(31)
    return (bits >> np.uint64(11)) / 2.0**53


def sum_groups(values: Array, group: Array, group_count: int) -> Array:
    """Sum `values` along the first axis into `group_count` groups."""
    indicator = sparse.csc_array((np.ones(len(group)), group, np.arange(len(group) + 1)), (group_count, len(group)))
    sums = indicator @ values.reshape(len(group), prod(values.shape[1:]))
    return sums.reshape(group_count, *values.shape[1:])


def enumerate_repeats(counts: Array) -> tuple[Array, Array]:
    """Return each index of `counts` repeated that many times, and the rank of each repeat, from zero."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
