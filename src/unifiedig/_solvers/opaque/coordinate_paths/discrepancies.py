"""Estimates a row's error from the discrepancies of its intervals."""

import numpy as np

from unifiedig._ir import TINY, Array, iter_chunks
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, sum_groups
from unifiedig._solvers.opaque.coordinate_paths.intervals import Intervals
from unifiedig._solvers.opaque.coordinate_paths.partition import Partition
from unifiedig._solvers.opaque.coordinate_paths.smoothness import Smoothness
from unifiedig._solvers.opaque.coordinate_paths.ties import is_tie

#: Correlated intervals use this many orders of the features, each shared by several paths.
_SHARED_ORDER_COUNT = 4
#: An interval's error is correlated between paths if it is longer than this multiple of the spread of their crossing
#: times: first for a function with jumps, then for a continuous one, whose error is of higher order.
_CORRELATION_LENGTH = 0.9
_CONTINUOUS_CORRELATION_LENGTH = 3.0
#: Paths run along a ridge between features with a higher correlation, where the errors at jumps have the same sign
#: whatever that of their discrepancies. The error is then at least this fraction of the sum of their magnitudes.
_RIDGE_CORRELATION = 0.85
_RIDGE_ERROR_FRACTION = 0.5
#: Features are compared in chunks of this many.
_CORRELATION_CHUNK_SIZE = 64


class DiscrepancyModel:
    """Decides which errors of a block's intervals are correlated, and adds them accordingly."""

    def __init__(self, block: PathBlock) -> None:
        self._block = block
        self._time_spread = _compute_time_spread(block)
        #: (rows, features)
        self.is_on_ridge = measure_correlations(block) > _RIDGE_CORRELATION

    def share_orders(self, intervals: Intervals) -> Intervals:
        """Give correlated intervals one of a few orders, so that their discrepancies can be added with their signs."""
        is_correlated = self._is_correlated(intervals, _CORRELATION_LENGTH)
        return intervals._replace(seed=np.where(is_correlated, intervals.seed % _SHARED_ORDER_COUNT, intervals.seed))

    def _is_correlated(self, intervals: Intervals, length_factor: Array | float) -> Array:
        """Return whether two thresholds in an interval are likely to be met in the same order on the other paths."""
        spread = self._time_spread[intervals.path // self._block.baseline_count] * (1 - intervals.start)
        return (intervals.end - intervals.start > length_factor * spread) & ~is_tie(intervals)

    def estimate_errors(self, partition: Partition, smoothness: Array) -> tuple[Array, Array]:
        """Return each row's estimated L1 error, and each interval's contribution to it.

        Discrepancies add in squares, or with their signs if that gives more: along one path, which can run close to
        a kink throughout, and over the correlated intervals of all paths.
        """
        block = self._block
        intervals = partition.intervals
        row = intervals.path // block.baseline_count
        weights = block.weights.ravel()[intervals.path]
        discrepancy = (
            partition.crossings.discrepancy.reshape(len(row), block.feature_count * block.output_count)
            * weights[:, None]
        )
        is_continuous = smoothness[row] == Smoothness.CONTINUOUS
        length_factor = np.where(is_continuous, _CONTINUOUS_CORRELATION_LENGTH, _CORRELATION_LENGTH)
        is_correlated = self._is_correlated(intervals, length_factor)

        # A row has one group for each shared order, followed by one for each path.
        groups_per_row = _SHARED_ORDER_COUNT + block.baseline_count
        group_in_row = np.where(
            is_correlated, intervals.seed, _SHARED_ORDER_COUNT + intervals.path % block.baseline_count
        )
        group = row * groups_per_row + group_in_row
        sums = sum_groups(discrepancy, group, block.row_count * groups_per_row)
        shared, by_path = np.split(sums.reshape(block.row_count, groups_per_row, -1), [_SHARED_ORDER_COUNT], axis=1)
        # The variances of the blocks of one background are added, but their correlated errors add linearly.
        correlated = np.abs(shared).sum(axis=1) / np.sqrt(block.background_fraction)[:, None]
        coherent_variance = correlated**2 + (by_path**2).sum(axis=1)
        independent_variance = sum_groups(discrepancy**2, row, block.row_count)
        deviation = np.sqrt(np.maximum(coherent_variance, independent_variance))

        partner = np.where(is_correlated[:, None], correlated[row], np.abs(sums[group]))
        partner = np.where((coherent_variance > independent_variance)[row], partner, 0)
        magnitude = np.abs(discrepancy)
        contributions = magnitude * np.maximum(partner, magnitude) / (deviation[row] + TINY)

        is_on_ridge = self.is_on_ridge.repeat(block.output_count, axis=1)[row]
        is_on_ridge &= ~(is_continuous | is_tie(intervals))[:, None]
        ridge_errors = is_on_ridge * magnitude * _RIDGE_ERROR_FRACTION / np.sqrt(block.background_fraction)[row, None]
        ridge_error = sum_groups(ridge_errors, row, block.row_count)
        contributions = np.where((ridge_error > deviation)[row], ridge_errors, contributions).sum(axis=1)
        deviation = np.maximum(deviation, ridge_error)

        extra_squares = (weights * partition.extra_error) ** 2
        extra_error = np.sqrt(np.bincount(row, extra_squares, block.row_count))
        error = np.hypot(deviation.sum(axis=1), extra_error)
        return error, (contributions * deviation.sum(axis=1)[row] + extra_squares) / (error[row] + TINY)


def measure_correlations(block: PathBlock) -> Array:
    """Return (rows, features): the largest absolute correlation of a feature's displacements with another's."""
    result = np.zeros((block.row_count, block.feature_count))
    if block.baseline_count == 1:
        return result
    displacements = np.where(block.is_interpolated, block.end - block.start, 0).reshape(*block.weights.shape, -1)
    weights = (block.weights / block.background_fraction[:, None])[..., None]
    centered = (displacements - (weights * displacements).sum(axis=1, keepdims=True)) * np.sqrt(weights)
    normalized = centered / (np.linalg.norm(centered, axis=1, keepdims=True) + TINY)
    features = np.arange(block.feature_count)
    for chunk in iter_chunks(block.feature_count, _CORRELATION_CHUNK_SIZE):
        correlations = np.abs(normalized[..., chunk].mT @ normalized)
        result[:, chunk] = (correlations * (features[chunk, None] != features)).max(axis=2)
    return result


def _compute_time_spread(block: PathBlock) -> Array:
    """Return (rows,): how much the time from a threshold to the row varies between baselines, relative to its size.

    That time is inversely proportional to the feature's distance from baseline to row. One baseline gives zero.
    """
    distances = np.where(block.is_interpolated, block.end - block.start, 0).reshape(*block.weights.shape, -1)
    weights = (block.weights / block.background_fraction[:, None])[..., None]
    mean_square = (weights * distances**2).sum(axis=1)
    variance = np.maximum(mean_square - (weights * distances).sum(axis=1) ** 2, 0)
    spread = np.sqrt(variance / (mean_square + TINY))
    return spread.sum(axis=1) / np.maximum((mean_square > 0).sum(axis=1), 1)
