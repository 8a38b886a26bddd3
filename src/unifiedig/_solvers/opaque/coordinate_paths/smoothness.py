"""Searches the moves that change the output most for jumps, and tests whether their boundaries are oblique."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, draw_uniform

#: The number of a row's moves that are searched for a jump.
_PROBED_MOVE_COUNT = 12
#: A search keeps one of `_SEARCH_PARTS` parts of a move, `_SEARCH_DEPTH` times.
_SEARCH_PARTS = 8
_SEARCH_DEPTH = 6
#: The remaining part contains a jump if it holds this fraction of the move's change.
_MIN_JUMP_FRACTION = 0.02
#: The shift of the other features, as a fraction of the move. It far exceeds the part that remains of the move.
_SHIFT_FRACTION = 0.002


class Smoothness(IntEnum):
    CONTINUOUS = 0
    #: The function jumps at thresholds of single features, as trees do.
    AXIS_ALIGNED = 1
    #: It jumps at boundaries that mix features, as nearest neighbors do. No subdivision separates their shares.
    OBLIQUE = 2


class ProbedMoves(NamedTuple):
    path: Array  # (moves,)
    feature: Array  # (moves,)
    #: (2, moves) The times between which `feature` moves.
    bracket: Array
    #: (moves, features) The times of the other features.
    context: Array


def select_probed_moves(block: PathBlock, path: Array, feature: Array, size: Array) -> Array:
    """Return the indices of the moves to search: each feature's largest one, then each feature's next, and so on.

    `path`, `feature` and `size`, the L1 change of the outputs, describe the candidates and have shape (moves,).
    """
    size = size * block.weights.ravel()[path]
    row = path // block.baseline_count
    descending = np.flatnonzero(size)[np.argsort(-size[size != 0], kind="stable")]
    feature_rank = _rank_in_groups((row * block.feature_count + feature)[descending])
    by_priority = descending[np.argsort(feature_rank, kind="stable")]
    return by_priority[_rank_in_groups(row[by_priority]) < _PROBED_MOVE_COUNT]


def classify_rows(block: PathBlock, moves: ProbedMoves) -> tuple[Array, Array]:
    """Return each row's `Smoothness` and the L1 size of its largest jump."""
    smoothness = np.full(block.row_count, Smoothness.CONTINUOUS)
    largest_jump = np.zeros(block.row_count)
    if not len(moves.path):
        return smoothness, largest_jump

    # The other features first shift away from the endpoints, at which trees often split integers.
    lengths = (moves.bracket[1] - moves.bracket[0])[:, None]
    shift = _SHIFT_FRACTION * lengths * (1 + draw_uniform(np.arange(block.feature_count)))
    shift = np.where(moves.context > 0.5, -shift, shift) * block.is_interpolated[moves.path]
    bracket, jump = _locate_jumps(block, moves._replace(context=moves.context + 2 * shift))
    if not jump.any():
        return smoothness, largest_jump

    # A threshold of one feature stays in place when the others shift either way. An oblique boundary does not.
    changes = [_compute_changes(block, moves._replace(context=moves.context + k * shift), bracket)[0] for k in (1, 3)]
    kinds = np.where(np.maximum(*changes) < _MIN_JUMP_FRACTION * jump, Smoothness.OBLIQUE, Smoothness.AXIS_ALIGNED)
    row = moves.path // block.baseline_count
    np.maximum.at(largest_jump, row, jump)
    np.maximum.at(smoothness, row, np.where(jump > 0, kinds, Smoothness.CONTINUOUS))
    return smoothness, largest_jump


def _locate_jumps(block: PathBlock, moves: ProbedMoves) -> tuple[Array, Array]:
    """Return a bracket (2, moves) of each move's largest jump, and the size of that jump; zero if there is none."""
    each = np.arange(len(moves.path))
    bracket = moves.bracket
    for depth in range(_SEARCH_DEPTH):
        times = np.linspace(bracket[0], bracket[1], _SEARCH_PARTS + 1)
        changes = _compute_changes(block, moves, times)
        if depth == 0:
            min_jump = _MIN_JUMP_FRACTION * changes.sum(axis=0)
        largest = changes.argmax(axis=0)
        bracket = np.stack([times[largest, each], times[largest + 1, each]])
        jump = np.where(changes[largest, each] > min_jump, changes[largest, each], 0)
        if not jump.any():
            break
    return bracket, jump


def _compute_changes(block: PathBlock, moves: ProbedMoves, moved_times: Array) -> Array:
    """Return the L1 changes (times - 1, moves) between consecutive `moved_times`, (times, moves)."""
    is_moved = np.arange(block.feature_count) == moves.feature[:, None]
    times = np.where(is_moved[:, None], moved_times.T[..., None], moves.context[:, None])
    outputs = block.evaluate(moves.path.repeat(len(moved_times)), times.reshape(-1, block.feature_count))
    return np.abs(np.diff(outputs.reshape(*times.shape[:2], -1), axis=1)).sum(axis=2).T


def _rank_in_groups(group: Array) -> Array:
    """Return the number of earlier entries of `group` that equal each entry."""
    order = np.argsort(group, kind="stable")
    rank = np.empty(len(group), int)
    rank[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return rank
