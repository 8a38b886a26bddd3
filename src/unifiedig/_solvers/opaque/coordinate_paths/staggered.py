"""One *pass* over the paths of a block, in which the features take turns to advance by a step.

Each feature's steps have a random phase, so it is ahead of the straight path as often as behind it. For the same
number of evaluations, a pass stays closer to the straight path than the two orders of `cross_intervals`. It is on the
straight path at the midpoint, where the features that switch form a tie.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unifiedig._ir import TINY, Array, iter_chunks
from unifiedig._ir.interpolation import SWITCH_TIME, interpolate_points
from unifiedig._ir.memory import compute_batch_size
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, draw_uniform, enumerate_repeats, sum_groups
from unifiedig._solvers.opaque.coordinate_paths.intervals import Intervals, cross_intervals, select_entries
from unifiedig._solvers.opaque.coordinate_paths.moves import ALL_FEATURES, Moves, evaluate_moves
from unifiedig._solvers.opaque.coordinate_paths.smoothness import ProbedMoves, select_probed_moves
from unifiedig._solvers.opaque.coordinate_paths.spacing import Spacing, Steps
from unifiedig._solvers.opaque.coordinate_paths.ties import TIE_RADIUS

#: A moving feature takes a step in each half of a path.
MIN_FEATURE_STEPS = 2
#: A single step cannot take part in the ties at both of its endpoints, so beside features with more steps only a
#: feature with less than this planned number gets just one.
_MAX_SINGLE_STEP_RATE = 0.3
#: The tie of the switches is crossed in one pair of orders for this many steps of each feature on the path.
_STEPS_PER_TIE_PAIR = 16
#: Exceeds the range of the times by which the steps of a path are sorted.
_ORDER_TIME_RANGE = 4
#: Keys of the independent random numbers of a pass.
_SIDE_KEY, _PATH_SIDE_KEY, _ORDER_KEY, _PHASE_KEY = range(4)
#: Separates the seeds of the orders of a tie.
_SEED_STRIDE = 1 << 20


class Pass(NamedTuple):
    values: Array  # (paths, features, outputs)
    #: Path ``2 * k`` and the next one are the halves of path k, without the switches.
    halves: PathBlock
    steps: Steps
    #: (steps,) The L1 change of the outputs.
    sizes: Array

    @property
    def step_rows(self) -> Array:
        return self.steps.path // self.halves.baseline_count

    def select_rows(self, rows: Array) -> "Pass":
        """Return the pass of the ascending `rows`."""
        halves = self.halves.get_paths(rows)
        new_indices = np.full(len(self.halves.start), -1)
        new_indices[halves] = np.arange(len(halves))
        steps = self.steps._replace(path=new_indices[self.steps.path])
        is_kept = steps.path >= 0
        values = self.values[halves[::2] // 2]
        return Pass(values, self.halves.select_rows(rows), select_entries(steps, is_kept), self.sizes[is_kept])

    def compute_changed_fractions(self) -> Array:
        """Return (rows,): the fraction of the steps that changed the outputs."""
        return np.bincount(self.step_rows, self.sizes > 0) / np.bincount(self.step_rows)

    def find_largest_sizes(self) -> Array:
        """Return (rows,)."""
        return np.maximum.reduceat(self.sizes, np.searchsorted(self.step_rows, np.arange(self.halves.row_count)))

    def select_largest_moves(self) -> ProbedMoves:
        """Return the moves to search for jumps, on the paths of `halves`."""
        path, feature, start, end = self.steps
        index = select_probed_moves(self.halves, path, feature, self.sizes)
        first = np.searchsorted(path, path[index])
        move, offset = enumerate_repeats(index - first)
        earlier = first[move] + offset
        context = np.zeros((len(index), self.halves.feature_count))
        np.maximum.at(context, (move, feature[earlier]), end[earlier])
        return ProbedMoves(path[index], feature[index], np.stack([start[index], end[index]]), context)


def run_pass(block: PathBlock, step_counts: Array, spacing: Spacing | None, seed: int) -> Pass:
    """Cross each row's paths in about `step_counts`, (rows,), steps. Each `seed` gives an independent pass."""
    halves, tie = _split_at_midpoint(block, seed)
    is_fitted = spacing is not None
    spacing = spacing or Spacing(halves.is_interpolated * (halves.weights.reshape(-1, 1) + TINY))
    rates = spacing.rates.reshape(block.row_count, -1)
    planned = (rates * (step_counts / rates.sum(axis=1))[:, None]).reshape(halves.start.shape)
    min_counts = 1 + (is_fitted & (planned > _MAX_SINGLE_STEP_RATE))
    counts = np.maximum(np.rint(planned), min_counts).astype(int) * halves.is_interpolated
    steps = _list_steps(halves, counts, spacing, seed)
    values, sizes = _take_steps(halves, steps)

    steps_per_feature = step_counts / block.interpolated_counts
    pair_counts = np.ceil(steps_per_feature / _STEPS_PER_TIE_PAIR).astype(int).repeat(block.baseline_count)
    return Pass(values[0::2] + values[1::2] + _cross_ties(tie, pair_counts, seed), halves, steps, sizes)


def _split_at_midpoint(block: PathBlock, seed: int) -> tuple[PathBlock, PathBlock]:
    """Return the blocks of the halves, in which nothing switches, and of the ties, in which nothing else moves."""
    # A threshold at the midpoint is crossed at a uniformly random position in the order of the tie.
    ids = block.baseline_ids[:, None]
    sides = draw_uniform(_SIDE_KEY, seed, ids, np.arange(block.feature_count)) - draw_uniform(_PATH_SIDE_KEY, seed, ids)
    times = SWITCH_TIME + np.copysign(TIE_RADIUS, sides)
    middle = interpolate_points(block.start, block.end, np.arange(len(times)), times)
    before = np.where(block.is_discrete, block.start, middle)
    after = np.where(block.is_discrete, block.end, middle)
    halves = replace(
        block,
        start=np.stack([block.start, after], axis=1).reshape(-1, block.feature_count),
        end=np.stack([before, block.end], axis=1).reshape(-1, block.feature_count),
        switches=np.zeros((2 * len(times), block.feature_count), bool),
        weights=block.weights.repeat(2, axis=1),
        row_ids=block.row_ids.repeat(2),
        baseline_ids=(2 * ids + [0, 1]).ravel(),
    )
    return halves, replace(block, start=before, end=after)


def _draw_phases(block: PathBlock, seed: int) -> Array:
    """Return phases (paths, features) that space the moving features evenly, in a random order."""
    ids = block.baseline_ids[:, None]
    keys = draw_uniform(_ORDER_KEY, seed, ids, np.arange(block.feature_count)) + ~block.is_interpolated
    ranks = keys.argsort(axis=1).argsort(axis=1)
    return (ranks + draw_uniform(_PHASE_KEY, seed, ids)) / np.maximum(
        block.is_interpolated.sum(axis=1, keepdims=True), 1
    )


def _list_steps(block: PathBlock, step_counts: Array, spacing: Spacing, seed: int) -> Steps:
    """Return `step_counts`, (paths, features), steps on a shifted grid, of which the first and the last are partial."""
    entry, rank = enumerate_repeats(step_counts.ravel())
    count = step_counts.ravel()[entry]
    phase = _draw_phases(block, seed).ravel()[entry]
    is_first, is_last = rank == 0, rank == count - 1
    fractions = np.minimum((rank + phase) / np.maximum(count - 1, 1), 1)
    end = np.where(is_last, 1, spacing.compute_times(block, entry, fractions))
    start = np.where(is_first, 0, np.roll(end, 1))
    # Features that jump at an endpoint are tied, so their order there must not depend on the lengths of their steps.
    order_time = np.select([count == 1, is_first, is_last], [phase, phase - 1, phase + 1], (start + end) / 2)

    path, feature = np.divmod(entry, block.feature_count)
    order = np.argsort(_ORDER_TIME_RANGE * path + order_time, kind="stable")
    # Consecutive steps of one feature are merged.
    is_boundary = np.diff(entry[order], prepend=-1, append=-1) != 0
    first, last = order[is_boundary[:-1]], order[is_boundary[1:]]
    return Steps(path[first], feature[first], start[first], end[last])


def _take_steps(block: PathBlock, steps: Steps) -> tuple[Array, Array]:
    """Return the values (paths, features, outputs) and the L1 change of the outputs in each step, (steps,)."""
    offsets = np.searchsorted(steps.path, np.arange(len(block.start) + 1))
    values = np.zeros((*block.start.shape, block.output_count))
    sizes = np.empty(len(steps.path))
    for batch in iter_chunks(len(values), compute_batch_size(np.diff(offsets).max() * block.output_count)):
        span = slice(offsets[batch.start], offsets[batch.stop])
        path, feature, _, end = select_entries(steps, span)
        first = np.flatnonzero(np.diff(path, prepend=-1))
        moves = Moves(
            np.insert(path, first, path[first]), np.insert(feature, first, ALL_FEATURES), np.insert(end, first, 0)
        )
        changes = np.diff(evaluate_moves(block, moves), axis=0)[moves.feature[1:] != ALL_FEATURES]
        entry = (path - batch.start) * block.feature_count + feature
        values[batch] = sum_groups(changes, entry, block.start[batch].size).reshape(values[batch].shape)
        sizes[span] = np.abs(changes).sum(axis=1)
    return values, sizes


def _cross_ties(tie: PathBlock, pair_counts: Array, seed: int) -> Array:
    """Return (paths, features, outputs): the switches' mean changes over `pair_counts`, (paths,), pairs of orders."""
    switch_counts = tie.switches.sum(axis=1)
    # One pair holds every order of two features.
    pair_counts = np.where(switch_counts > 2, pair_counts, switch_counts > 0)
    path, pair = enumerate_repeats(pair_counts)
    seeds = (tie.baseline_ids[path] * _SEED_STRIDE + pair) * _SEED_STRIDE + seed
    crossings = cross_intervals(tie, Intervals(path, np.zeros(len(path)), np.ones(len(path)), seeds))
    return sum_groups(crossings.values / pair_counts[path, None, None], path, len(pair_counts))
