"""The interface of `_solvers.trees.cuda.runtime` on the CPU: a loop over the grid runs the code of each GPU thread."""

import numpy as np
from numba import njit
from numba.extending import overload

from unifiedig._solvers.trees.cuda.traversal import FRAMES_SHAPE, TERMS_SHAPE, add_atomically, attribute_path

copy_to_device = np.copy


@overload(add_atomically)
def _overload_add_atomically(values, index, amount):
    def add(values, index, amount):
        values[index] += amount

    return add


@njit(boundscheck=True)
def launch_kernel(grid, block, trees, paths, values):
    frames = np.empty(FRAMES_SHAPE, np.int32)
    terms = np.empty(TERMS_SHAPE, np.float64)
    for row in range(min(grid[0] * block[0], len(values))):
        for baseline_offset in range(min(grid[1] * block[1], paths.baselines_per_row)):
            attribute_path(trees, paths, row, baseline_offset, frames, terms, values)
    return values
