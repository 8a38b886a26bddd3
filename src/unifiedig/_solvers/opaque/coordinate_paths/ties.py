"""Ties: intervals so short that the features which change the output in them act simultaneously."""

import numpy as np

from unifiedig._ir import TIME_STEPS, Array
from unifiedig._ir.interpolation import SWITCH_TIME
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock
from unifiedig._solvers.opaque.coordinate_paths.intervals import Crossings, Intervals, find_moving_features
from unifiedig._solvers.shapley import compute_shapley_values, hash_rows

#: Trees split integers on a value or halfway between two, so integer features often tie at these times.
TIE_TIMES = np.array([0.0, SWITCH_TIME, 1.0])
#: Half the length of a tie. It exceeds the rounding of a float32 threshold.
TIE_RADIUS = 1e-5
#: Crossings within one time step are simultaneous, as for parsed trees. Exact ties occur at simple fractions of the
#: path, multiples of 1 / lcm(1..8), so an interval that contains one is allowed the rounding of the thresholds.
_MAX_TIE_LENGTH = 1 / TIME_STEPS
_MAX_ROUNDED_TIE_LENGTH = 2.5 * TIE_RADIUS
_SIMPLE_DENOMINATOR = 840
#: A change below this fraction of an interval's largest is the slope of a smooth term.
_SLOPE_FRACTION = 1e-3


def is_tie(intervals: Intervals) -> Array:
    """Return the mask of the intervals that are too short to subdivide."""
    is_simple = contains_simple_fraction(intervals.start, intervals.end)
    return intervals.end - intervals.start < np.where(is_simple, _MAX_ROUNDED_TIE_LENGTH, _MAX_TIE_LENGTH)


def contains_simple_fraction(start: Array, end: Array) -> Array:
    return np.floor(end * _SIMPLE_DENOMINATOR) >= start * _SIMPLE_DENOMINATOR


def find_tie_candidates(block: PathBlock) -> Array:
    """Return (paths, len(TIE_TIMES), features) bool: the features that are likely to jump at each time."""
    is_whole_start = block.is_interpolated & (block.start % 1 == 0)
    is_whole_end = block.is_interpolated & (block.end % 1 == 0)
    return np.stack([is_whole_start, block.switches | (is_whole_start & is_whole_end), is_whole_end], axis=1)


def solve_ties(block: PathBlock, ties: Intervals, crossings: Crossings, candidates: Array) -> tuple[Array, Array]:
    """Return the Shapley values (ties, features, outputs) and their estimated L1 errors (ties,).

    `crossings` is the result of `cross_intervals` for `ties`, and `candidates` that of `find_tie_candidates`.
    """
    magnitudes = (np.abs(crossings.values) + np.abs(crossings.discrepancy)).sum(axis=2)
    min_jump = _SLOPE_FRACTION * magnitudes.max(axis=1)
    contains_time = (ties.start[:, None] <= TIE_TIMES) & (ties.end[:, None] >= TIE_TIMES)
    is_player = (magnitudes > min_jump[:, None]) | (candidates[ties.path] & contains_time[..., None]).any(axis=1)
    values, errors = _solve_games(block, ties, np.arange(len(min_jump)), is_player)

    # The other features keep their slopes. If a jump remains, one of them acts only in some coalitions.
    values = np.where(is_player[..., None], values, crossings.values)
    residual = (crossings.values - values).sum(axis=1)
    incomplete = np.flatnonzero(np.abs(residual).sum(axis=1) > np.maximum(min_jump, np.finfo(float).tiny))
    values[np.arange(len(values)), magnitudes.argmax(axis=1)] += residual
    is_moving = find_moving_features(block, ties)
    values[incomplete], errors[incomplete] = _solve_games(block, ties, incomplete, is_moving[incomplete])
    return values, errors


def _solve_games(block: PathBlock, ties: Intervals, selected: Array, is_player: Array) -> tuple[Array, Array]:
    path, start, end = ties.path[selected], ties.start[selected], ties.end[selected]

    def evaluate_coalitions(games: Array, members: Array) -> Array:
        times = np.where(members, end[games, None, None], start[games, None, None])
        outputs = block.evaluate(path[games].repeat(members.shape[1]), times.reshape(-1, block.feature_count))
        return outputs.reshape(*members.shape[:2], -1)

    values, variance = compute_shapley_values(
        evaluate_coalitions,
        is_player,
        block.output_count,
        seeds=hash_rows(block.start[path]) + hash_rows(block.end[path]),
        weights=block.weights.ravel()[path],
        batch_size=block.call_size,
    )
    return values, np.sqrt(variance)
