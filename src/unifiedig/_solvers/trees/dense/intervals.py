"""Find the interval of time that each path of a block spends in each leaf.

A path visits the *early* child of a split before its crossing time, and the *late* child after it. The early child
inherits the split's start and the late child its end, so each split computes only one new start and one new end. Each
is stored with the one leaf that inherits it.
"""

import numpy as np

from unifiedig._numba.kernels import inline
from unifiedig._numba.simd import BLOCK_LANES, LANES, load, maximum, minimum, store
from unifiedig._solvers.trees.dense.crossings import EndpointPairs, is_left_early
from unifiedig._solvers.trees.dense.packed_time import LOW_BITS, OPEN_END, OPEN_START
from unifiedig._solvers.trees.dense.packing import TreeGroup
from unifiedig._solvers.trees.dense.workspace import Workspace


@inline
def orient_trees(group: TreeGroup, workspace: Workspace, pairs: EndpointPairs, index: int) -> None:
    """Fill the buffers of `workspace` that depend only on the fixed endpoint `index`."""
    offsets = workspace.interval_offsets
    for reverse_index in range(len(group.splits)):
        node = np.uint32(len(group.splits) - 1 - reverse_index)
        split = group.splits[node]
        swap = (split.left ^ split.right) * is_left_early(pairs, index, split.test)
        early = np.uint32(split.right ^ swap)
        late = np.uint32(split.left ^ swap)
        step = workspace.steps[node]
        step.start = offsets[node, 0] = offsets[early, 0]
        step.early_end = offsets[early, 1]
        step.late_start = offsets[late, 0]
        step.end = offsets[node, 1] = offsets[late, 1]

    # Subtracting a constant from a tree changes no attribution, and lets the kernel skip the most visited leaf.
    for segment in range(len(group.segments) - 1):
        first_tree = group.segments[segment]
        for tree in range(first_tree, group.segments[segment + 1]):
            workspace.fixed_leaves[tree] = offsets[group.roots[tree], np.int64(pairs.is_row_fixed)] // BLOCK_LANES
            fixed_leaf = group.roots[first_tree] + first_tree + workspace.fixed_leaves[tree]
            for output in range(len(group.leaf_values)):
                fixed_value = group.leaf_values[output, fixed_leaf]
                for leaf in range(group.roots[tree] + tree, group.roots[tree + 1] + tree + 1):
                    workspace.leaf_values[output, leaf] = group.leaf_values[output, leaf] - fixed_value


@inline
def fill_intervals(group: TreeGroup, workspace: Workspace, first_tree: int, last_tree: int) -> None:
    """Fill `workspace.starts` and `workspace.ends` for the leaves of the segment `first_tree:last_tree`."""
    starts = workspace.starts
    ends = workspace.ends
    for tree in range(first_tree, last_tree):
        root = workspace.steps[group.roots[tree]]
        for lane in range(0, BLOCK_LANES, LANES):
            store(starts, root.start + lane, OPEN_START)
            store(ends, root.end + lane, OPEN_END)

    for node in range(np.uint64(group.roots[first_tree]), np.uint64(group.roots[last_tree])):
        # Copy the fields, which would otherwise be reloaded after every store.
        step = workspace.steps[node]
        time_offset = step.time
        start_offset = step.start
        end_offset = step.end
        late_start_offset = step.late_start
        early_end_offset = step.early_end
        start_mask = step.start_mask
        end_mask = step.end_mask
        for lane in range(0, BLOCK_LANES, LANES):
            lower = load(workspace.crossings.times, time_offset + lane)
            upper = lower | LOW_BITS
            start = load(starts, start_offset + lane)
            end = load(ends, end_offset + lane)
            # The later start wins, and of two starts with the same time index, the union of their features.
            store(starts, late_start_offset + lane, minimum(maximum(start, lower) | start_mask, maximum(start, upper)))
            store(ends, early_end_offset + lane, maximum(minimum(end, upper) & end_mask, minimum(end, lower)))
