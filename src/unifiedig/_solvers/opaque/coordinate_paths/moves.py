"""Evaluates sequences of points in which each point differs from the one before in a single feature."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, iter_chunks
from unifiedig._ir.interpolation import interpolate_coordinate
from unifiedig._numba.kernels import kernel
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock

#: The `feature` of a move that sets every feature. Each path's moves begin with one.
ALL_FEATURES = -1


class Moves(NamedTuple):
    """Each move sets `feature` to its value at `time` on `path`. Each field has shape (moves,)."""

    path: Array
    feature: Array
    time: Array


def evaluate_moves(block: PathBlock, moves: Moves) -> Array:
    """Return the outputs after each move, (moves, outputs)."""
    outputs = np.empty((len(moves.path), block.output_count))
    position = np.empty(block.feature_count)
    for call in iter_chunks(len(outputs), block.call_size):
        path, feature, time = (field[call] for field in moves)
        points = _build_points(block.start, block.end, block.is_discrete, path, feature, time, position)
        outputs[call] = block.function(points, block.row_ids[path])
    return outputs


@kernel()
def _build_points(
    start: Array, end: Array, is_discrete: Array, paths: Array, features: Array, times: Array, position: Array
) -> Array:
    """Return the point after each move. `position` carries the last point from one call to the next."""
    points = np.empty((len(paths), len(position)))
    for index, path in enumerate(paths):
        feature = features[index]
        first, last = (0, len(position)) if feature == ALL_FEATURES else (feature, feature + 1)
        for j in range(first, last):
            position[j] = interpolate_coordinate(start[path, j], end[path, j], times[index], is_discrete[path, j])
        for j in range(len(position)):
            points[index, j] = position[j]
    return points
