"""Evaluated intervals that cover some paths, and the splitting of intervals."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, draw_uniform, enumerate_repeats
from unifiedig._solvers.opaque.coordinate_paths.intervals import (
    Crossings,
    Intervals,
    concatenate_entries,
    select_entries,
)
from unifiedig._solvers.opaque.coordinate_paths.ties import TIE_RADIUS, TIE_TIMES

#: Breakpoints are moved by up to this fraction of a part, so that none falls on a simple fraction and splits a tie.
_JITTER = 0.2


class Partition(NamedTuple):
    """Evaluated intervals that cover the paths of some rows."""

    intervals: Intervals
    crossings: Crossings
    #: (intervals,) Estimated L1 error that the discrepancy does not show.
    extra_error: Array
    #: (intervals,) True for a tie whose values are its Shapley values.
    is_solved: Array

    def select(self, index: Array) -> "Partition":
        intervals, crossings = select_entries(self.intervals, index), select_entries(self.crossings, index)
        return Partition(intervals, crossings, self.extra_error[index], self.is_solved[index])

    def concatenate(self, other: "Partition") -> "Partition":
        return Partition(
            concatenate_entries(self.intervals, other.intervals),
            concatenate_entries(self.crossings, other.crossings),
            np.concatenate([self.extra_error, other.extra_error]),
            np.concatenate([self.is_solved, other.is_solved]),
        )


def split_intervals(
    block: PathBlock, parents: Intervals, counts: Array, is_isolated: Array, grading: float = 1.0
) -> Intervals:
    """Split each of `parents` into `counts` parts, and isolate the `TIE_TIMES` in `is_isolated`, (parents, 3).

    The parts have equal lengths in ``(1 - fraction) ** (1 / grading)``.
    """
    # Subdivision gains nothing where no feature moves continuously.
    counts = np.where(block.is_interpolated[parents.path].any(axis=1), counts, 1)
    tie_edges = TIE_TIMES[:, None] + [-TIE_RADIUS, TIE_RADIUS]
    is_edge = is_isolated[..., None] & (tie_edges > parents.start[:, None, None])
    is_edge &= tie_edges < parents.end[:, None, None]
    edge_owner, edge_time, edge_side = np.nonzero(is_edge)
    counts = np.maximum(counts - is_edge[:, 1].all(axis=1), 1)

    owner, rank = enumerate_repeats(counts)
    jitter = 2 * draw_uniform(block.baseline_ids[parents.path[owner]], rank, counts[owner]) - 1
    fraction = 1 - (1 - (rank + _JITTER * jitter * (rank > 0)) / counts[owner]) ** grading
    start = parents.start[owner] + fraction * (parents.end - parents.start)[owner]
    is_near_tie = is_isolated[owner] & (np.abs(start[:, None] - TIE_TIMES) <= TIE_RADIUS)
    is_kept = (rank == 0) | ~is_near_tie.any(axis=1)

    owner = np.concatenate([owner[is_kept], edge_owner])
    start = np.concatenate([start[is_kept], tie_edges[edge_time, edge_side]])
    order = np.lexsort((start, owner))
    owner, start = owner[order], start[order]
    is_last = np.diff(owner, append=-1) != 0
    end = np.where(is_last, parents.end[owner], np.roll(start, -1))
    return Intervals(parents.path[owner], start, end, block.baseline_ids[parents.path[owner]])


def find_active_neighborhoods(partition: Partition) -> Array:
    """Return the mask of the intervals in which any evaluation changed the output, and of those next to them."""
    values, discrepancy, _ = partition.crossings
    order = np.lexsort((partition.intervals.start, partition.intervals.path))
    is_active = (values.any(axis=(1, 2)) | discrepancy.any(axis=(1, 2)) | (partition.extra_error > 0))[order]
    is_same_path = np.diff(partition.intervals.path[order]) == 0
    result = np.empty_like(is_active)
    result[order] = is_active | np.r_[False, is_active[:-1] & is_same_path] | np.r_[is_active[1:] & is_same_path, False]
    return result
