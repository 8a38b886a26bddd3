"""The integration rule: cross an interval of a path one feature at a time, in some order and in its reverse.

Each change of the output is attributed to the feature that moved, so the values of every interval sum to its change.
The mean over both orders is the estimate. Half their difference, the *discrepancy*, is zero unless features interact
within the interval, and it equals the error if two of them cross a threshold there.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, iter_chunks
from unifiedig._ir.interpolation import SWITCH_TIME
from unifiedig._numba.kernels import kernel
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, draw_uniform
from unifiedig._solvers.opaque.coordinate_paths.moves import ALL_FEATURES, Moves, evaluate_moves


class Intervals(NamedTuple):
    """Intervals of time on the paths of a block. Each field has shape (intervals,)."""

    path: Array
    start: Array
    end: Array
    #: Selects the order of the features.
    seed: Array


class Crossings(NamedTuple):
    values: Array  # (intervals, features, outputs)
    discrepancy: Array  # (intervals, features, outputs)
    start_outputs: Array  # (intervals, outputs)


def select_entries[Record: tuple](record: Record, index: Array | slice) -> Record:
    """Index the first axis of every field of a named tuple of arrays."""
    return type(record)(*(field[index] for field in record))


def concatenate_entries[Record: tuple](*records: Record) -> Record:
    return type(records[0])(*map(np.concatenate, zip(*records, strict=True)))


def compute_orders(seeds: Array, feature_count: int) -> Array:
    """Return the permutation of the features that each seed selects, (seeds, features)."""
    distinct, inverse = np.unique(seeds, return_inverse=True)
    return np.argsort(draw_uniform(distinct[:, None], np.arange(feature_count)), axis=1)[inverse]


def find_moving_features(block: PathBlock, intervals: Intervals) -> Array:
    """Return (intervals, features) bool."""
    contains_switch = (intervals.start < SWITCH_TIME) & (intervals.end >= SWITCH_TIME)
    return block.is_interpolated[intervals.path] | (block.switches[intervals.path] & contains_switch[:, None])


def cross_intervals(block: PathBlock, intervals: Intervals) -> Crossings:
    """Apply the rule, at a cost of two evaluations for each interval and moving feature."""
    shape = len(intervals.path), block.feature_count, block.output_count
    result = Crossings(np.zeros(shape), np.zeros(shape), np.empty((shape[0], shape[2])))
    is_moving = find_moving_features(block, intervals)
    point_counts = np.maximum(2 * is_moving.sum(axis=1), 1)
    for batch in iter_chunks(shape[0], max(1, block.call_size // point_counts.max(initial=1))):
        part = select_entries(intervals, batch)
        orders = compute_orders(part.seed, block.feature_count)
        moves = Moves(*_list_moves(part, orders, is_moving[batch], point_counts[batch].sum()))
        outputs = evaluate_moves(block, moves)
        _accumulate_changes(outputs, moves.feature, point_counts[batch], select_entries(result, batch))
    return result


@kernel()
def _list_moves(intervals: Intervals, orders: Array, is_moving: Array, move_count: int) -> tuple[Array, Array, Array]:
    """Return the fields of `Moves`. Moving back in the same order retraces the reverse order."""
    paths = np.empty(move_count, np.int64)
    features = np.empty(move_count, np.int64)
    times = np.empty(move_count)
    index = 0
    for interval in range(len(orders)):
        first = index
        features[index] = ALL_FEATURES
        times[index] = intervals.start[interval]
        index += 1
        for feature in orders[interval]:
            if is_moving[interval, feature]:
                features[index] = feature
                times[index] = intervals.end[interval]
                index += 1
        # The last move back would return to the start, which has been evaluated.
        for forward in range(first + 1, index - 1):
            features[index] = features[forward]
            times[index] = intervals.start[interval]
            index += 1
        paths[first:index] = intervals.path[interval]
    return paths, features, times


@kernel(_nrt=False)
def _accumulate_changes(outputs: Array, features: Array, point_counts: Array, result: Crossings) -> None:
    first = 0
    for interval, point_count in enumerate(point_counts):
        feature_count = point_count // 2
        for output in range(outputs.shape[1]):
            result.start_outputs[interval, output] = outputs[first, output]
            for rank in range(feature_count):
                advanced = first + rank + 1
                returned = advanced + feature_count if rank < feature_count - 1 else first
                forward = outputs[advanced, output] - outputs[advanced - 1, output]
                reverse = outputs[advanced + feature_count - 1, output] - outputs[returned, output]
                result.values[interval, features[advanced], output] = (forward + reverse) / 2
                result.discrepancy[interval, features[advanced], output] = (forward - reverse) / 2
        first += point_count
