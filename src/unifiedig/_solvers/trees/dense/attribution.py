"""Run the dense kernel on the paths between rows and shared baselines."""

import numpy as np

from unifiedig._ir import Array, Paths
from unifiedig._numba.kernels import kernel
from unifiedig._solvers.trees.dense.clustering import cluster_endpoints
from unifiedig._solvers.trees.dense.crossings import EndpointPairs, fill_crossings, pair_endpoints
from unifiedig._solvers.trees.dense.intervals import fill_intervals, orient_trees
from unifiedig._solvers.trees.dense.packing import TreeGroup, fits_tree_groups
from unifiedig._solvers.trees.dense.totals import Totals, allocate_totals, flush_accumulators, reduce_totals
from unifiedig._solvers.trees.dense.visits import add_simple_visits, add_tied_visits, list_visited_vectors
from unifiedig._solvers.trees.dense.workspace import Workspace, allocate_workspace
from unifiedig._solvers.trees.nodes import PackedForest

#: In the time that `traversal` takes for a split that a path visits, this kernel takes this many splits or thresholds.
_RELATIVE_SPEED = 5
#: If more of the splits are on categorical or binary columns, most visits are tied, and `traversal` is faster.
_MAX_SWITCHING_FRACTION = 0.7
#: With fewer visits to splits, clustering the endpoints takes more time than it saves.
_MIN_CLUSTERED_VISITS = 1e7


def is_dense_kernel_faster(forest: PackedForest) -> bool:
    """Return whether the dense kernel accepts `forest`, and is expected to be faster than that of `traversal`."""
    split_count = forest.split_counts.sum()
    max_work = _RELATIVE_SPEED * forest.cost
    if split_count > max_work or not fits_tree_groups(forest):
        return False
    is_split = forest.nodes["left"] >= 0
    columns = forest.nodes["column"][is_split]
    switches = (forest.categorical | forest.has_single_split)[columns]
    # Adding the column to the bits of a threshold gives a key that rarely collides.
    keys = np.sort((forest.nodes["threshold"][is_split].view(np.int64) + columns)[~switches])
    threshold_count = np.count_nonzero(np.diff(keys)) * split_count / len(columns)
    return bool(split_count + threshold_count <= max_work and switches.mean() <= _MAX_SWITCHING_FRACTION)


def attribute_groups(forest: PackedForest, groups: list[TreeGroup], paths: Paths, output_count: int) -> Array:
    """Return the attributions of `paths`, which are not paired, with shape (rows or paths, output_count, columns)."""
    if paths.per_path or paths.path_count * forest.cost < _MIN_CLUSTERED_VISITS:
        return _attribute_in_order(forest, groups, paths, output_count)
    # Either endpoint may be the varying one.
    column_weights = np.sum([group.column_weights for group in groups], axis=0)
    row_order = cluster_endpoints(paths.rows, column_weights)
    clustered = paths.select_block(row_order, cluster_endpoints(paths.baselines, column_weights))
    return _attribute_in_order(forest, groups, clustered, output_count)[np.argsort(row_order)]


def _attribute_in_order(forest: PackedForest, groups: list[TreeGroup], paths: Paths, output_count: int) -> Array:
    switch_codes = paths.compute_switch_codes(forest.categorical, forest.has_single_split)
    values = np.zeros((output_count, paths.rows.shape[1], len(paths.result_ids)))
    for group in groups:
        pairs = pair_endpoints(group.tests, paths, switch_codes)
        totals = allocate_totals(len(group.leaf_values), len(group.accumulator_columns) + 1, pairs, paths.per_path)
        _attribute_blocks(group, allocate_workspace(group), pairs, totals)
        for output, sums in enumerate(reduce_totals(totals, pairs)):
            values[group.accumulator_outputs + output, group.accumulator_columns] += sums[1:]
    return np.ascontiguousarray(values.transpose(2, 0, 1))


@kernel(_nrt=False)
def _attribute_blocks(group: TreeGroup, workspace: Workspace, pairs: EndpointPairs, totals: Totals) -> None:
    """Add the attributions of the paths of `pairs` to `totals`."""
    for index in range(pairs.fixed.size):
        orient_trees(group, workspace, pairs, index)
        for block in range(len(pairs.varying.left_lanes)):
            fill_crossings(group.tests, pairs, index, block, workspace.crossings)
            for segment in range(len(group.segments) - 1):
                first_tree = group.segments[segment]
                last_tree = group.segments[segment + 1]
                first_leaf = group.roots[first_tree] + first_tree
                leaf_count = group.roots[last_tree] + last_tree - first_leaf
                fill_intervals(group, workspace, first_tree, last_tree)
                vector_count = list_visited_vectors(workspace, first_tree, last_tree, leaf_count)
                for output in range(len(group.leaf_values)):
                    accumulators = totals.accumulators[output]
                    tied_count = add_simple_visits(group, workspace, first_leaf, vector_count, output, accumulators)
                    add_tied_visits(group, workspace, first_leaf, tied_count, output, accumulators)
            flush_accumulators(totals, pairs, index, block)
