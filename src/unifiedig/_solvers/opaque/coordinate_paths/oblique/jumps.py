"""Locates the jumps on straight paths by a grid and bisection."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._ir.interpolation import SWITCH_TIME
from unifiedig._solvers.opaque.coordinate_paths.block import PathBlock, enumerate_repeats
from unifiedig._solvers.opaque.coordinate_paths.intervals import concatenate_entries, select_entries
from unifiedig._solvers.opaque.coordinate_paths.ties import TIE_RADIUS

#: Jumps are located to this fraction of the path.
TIME_RESOLUTION = 1e-9
#: Spans are split at this fraction, which is far from simple ones, so that no jumps of equal size pass for a slope.
_SPLIT_FRACTION = 0.4377
#: Smaller changes than this fraction of a path's total variation are not located.
_MIN_JUMP_FRACTION = 1e-4


class Spans(NamedTuple):
    """Intervals of time, with the outputs (spans, outputs) at their endpoints."""

    path: Array
    start: Array
    end: Array
    before: Array
    after: Array

    @property
    def changes(self) -> Array:
        return self.after - self.before

    @property
    def sizes(self) -> Array:
        """The L1 norms of `changes`."""
        return np.abs(self.changes).sum(axis=1)


def scan_grid(block: PathBlock, cell_counts: Array) -> tuple[Spans, Spans]:
    """Cover each path with about `cell_counts`, (paths,), spans. Return those without a switch and those with one."""
    path, rank = enumerate_repeats(cell_counts + 2)
    times = ((rank - _SPLIT_FRACTION) / cell_counts[path]).clip(0, 1)
    has_switch = block.switches.any(axis=1)
    is_kept = ~has_switch[path] | (np.abs(times - SWITCH_TIME) > TIE_RADIUS)
    path = np.concatenate([path[is_kept], np.flatnonzero(has_switch).repeat(2)])
    times = np.concatenate([times[is_kept], np.tile(SWITCH_TIME + np.array([-1, 1]) * TIE_RADIUS, has_switch.sum())])
    order = np.lexsort((times, path))
    path, times = path[order], times[order]

    outputs = block.evaluate(path, times)
    cells = select_entries(Spans(path[:-1], times[:-1], times[1:], outputs[:-1], outputs[1:]), path[:-1] == path[1:])
    is_switch = has_switch[cells.path] & (cells.start < SWITCH_TIME) & (cells.end > SWITCH_TIME)
    return select_entries(cells, ~is_switch), select_entries(cells, is_switch)


def locate_jumps(block: PathBlock, cells: Spans, max_counts: Array) -> tuple[Spans, Array]:
    """Return the sorted jumps in `cells`, and the mask of the rows that are left out for exceeding `max_counts`."""
    min_jumps = _MIN_JUMP_FRACTION * np.bincount(cells.path, cells.sizes, len(block.start))
    spans = select_entries(cells, cells.sizes > min_jumps[cells.path])
    jumps = select_entries(spans, slice(0))
    is_exhausted = np.zeros(block.row_count, bool)
    while len(spans.path):
        middle = spans.start + _SPLIT_FRACTION * (spans.end - spans.start)
        outputs = block.evaluate(spans.path, middle)
        deviations = np.abs(outputs - spans.before - _SPLIT_FRACTION * spans.changes).sum(axis=1)
        is_nonlinear = deviations > _SPLIT_FRACTION * min_jumps[spans.path]
        counted_paths = np.concatenate([jumps.path, spans.path[is_nonlinear]])
        is_exhausted |= np.bincount(counted_paths // block.baseline_count, minlength=block.row_count) > max_counts

        is_split = is_nonlinear & ~is_exhausted[spans.path // block.baseline_count]
        parts = spans._replace(end=middle, after=outputs), spans._replace(start=middle, before=outputs)
        spans = concatenate_entries(
            *(select_entries(part, is_split & (part.sizes > min_jumps[part.path])) for part in parts)
        )
        is_located = spans.end - spans.start < TIME_RESOLUTION
        jumps = concatenate_entries(jumps, select_entries(spans, is_located))
        spans = select_entries(spans, ~is_located)
    jumps = select_entries(jumps, ~is_exhausted[jumps.path // block.baseline_count])
    return select_entries(jumps, np.lexsort((jumps.start, jumps.path))), is_exhausted
