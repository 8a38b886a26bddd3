"""Staggered grids, which let each path be coarse when only the error of a row's average counts.

Each path's nodes are shifted by a different amount. The paths' errors are then independent, even where their kinks
coincide, so the average of m paths has 1 / sqrt(m) of their error.
"""

from typing import NamedTuple, Self

import numpy as np

from unifiedig._ir import TINY, Array, Paths

#: The paths' values partly cancel too. The norm of their average is assumed to be this fraction of theirs.
_AVERAGE_NORM_FRACTION = 0.5
#: A row's paths share the kinks next to the row, so a small part of their error never cancels.
_MAX_TOLERANCE_FACTOR = 10.0
#: Its multiples modulo 1 form a low-discrepancy sequence.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
#: Sizes of the initial grid, and the relative tolerances from which the next smaller one is used.
_INITIAL_NODE_COUNTS = 17, 9, 5
_COARSE_GRID_RTOLS = 0.07, 0.15


class StaggeredGrids(NamedTuple):
    """The grid of each path."""

    #: (paths,) The multiple of the row's tolerance that each path's error may reach.
    tolerance_factor: Array
    #: (paths,) The node at s on the uniform grid moves to ``s + grid_shift * s * (1 - s)``.
    grid_shift: Array
    initial_node_count: int

    def take(self, indices: Array) -> Self:
        return self._replace(tolerance_factor=self.tolerance_factor[indices], grid_shift=self.grid_shift[indices])

    def shift_times(self, path: Array, times: Array) -> Array:
        """Map `times` (nodes, paths) on the uniform grid to times on the paths."""
        return times + self.grid_shift[path] * times * (1 - times)

    def compute_derivative(self, path: Array, times: Array) -> Array:
        """Return the derivative of `shift_times`."""
        return 1 + self.grid_shift[path] * (1 - 2 * times)


def compute_tolerance_factor(paths: Paths) -> Array:
    """Return `StaggeredGrids.tolerance_factor`. It depends on each path's weight alone, not on its block."""
    weights = np.ones(paths.path_count) if paths.per_path else paths.expand_baselines(paths.weights)
    return np.clip(_AVERAGE_NORM_FRACTION / np.sqrt(weights + TINY), 1, _MAX_TOLERANCE_FACTOR)


def stagger_grids(paths: Paths, rtol: float) -> StaggeredGrids:
    """Choose the grids on which each row's average meets `rtol`."""
    factor = compute_tolerance_factor(paths)
    baseline_index = paths.baseline_offset + np.arange(paths.path_count) % paths.baselines_per_row
    grid_shift = np.where(factor > 1, _GOLDEN_RATIO * baseline_index % 1 - 0.5, 0)
    # Paired rows have their own weights, which must not affect the other rows.
    is_coarse = factor.min() > 1 and not paths.paired
    coarseness = np.searchsorted(_COARSE_GRID_RTOLS, rtol * factor.min()) if is_coarse else 0
    return StaggeredGrids(factor, grid_shift, _INITIAL_NODE_COUNTS[coarseness])
