"""The kernel for paths on which every feature switches at the midpoint, which gives interventional Shapley values.

The attributions of a leaf then depend only on each endpoint's *pattern*: the bitmask of the positions above the leaf
whose splits send the endpoint elsewhere. The leaf counts if the two patterns are disjoint, in the game "all of the
baseline's pattern and none of the row's". Endpoints with equal patterns are merged, so the cost grows with the sum of
the rows and the baselines, and not with their product.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, Paths
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import (
    BLOCK_LANES,
    LANES,
    count_bits,
    count_trailing_zeros,
    gather_like,
    load,
    load_block,
    store,
    where,
)
from unifiedig._solvers.trees.crossing_time import is_midpoint_switch
from unifiedig._solvers.trees.dense.crossings import Endpoints, build_endpoints, unpack_lanes
from unifiedig._solvers.trees.dense.packing import TreeGroup, fits_tree_groups
from unifiedig._solvers.trees.nodes import PackedForest, list_split_columns

#: A table has an element for each pattern of this many positions.
_MAX_POSITIONS = 18
#: For each split and endpoint, this kernel takes as long as `traversal` does for a split that a path visits. Its
#: fixed cost is that of this many endpoints.
_OVERHEAD_ENDPOINTS = 128
#: Larger trees, relative to the splits that a path visits, would need more endpoints than a block has.
_MAX_SPLITS_PER_VISIT = 20


class _Patterns(NamedTuple):
    """The patterns of the rows or of the baselines."""

    by_node: Array  # (nodes, padded size) for the current tree, splits first
    # For the current leaf.
    distinct: Array
    indices: Array  # (padded size,) each endpoint's index in `distinct`


class _Workspace(NamedTuple):
    rows: _Patterns
    baselines: _Patterns
    pattern_indices: Array  # (2 ** positions,) -1, except within `_merge_patterns`
    baseline_weights: Array  # the total of each distinct pattern
    #: (2, positions + 1, row patterns) The Shapley weights of a gain and of a loss, by the baseline pattern's size.
    shapley_weights: Array
    fractions: Array  # (positions + 1, row patterns) of the leaf's value for each position; last, the loss


def fits_pattern_kernel(forest: PackedForest) -> bool:
    """Return whether `forest` splits only on categorical and binary columns, in trees that are not too large."""
    return bool(
        (forest.categorical | forest.has_single_split)[list_split_columns(forest)].all()
        and fits_tree_groups(forest)
        and min(forest.depth, len(forest.categorical)) <= _MAX_POSITIONS
        and forest.split_counts.sum() <= _MAX_SPLITS_PER_VISIT * forest.cost
    )


def can_merge_patterns(forest: PackedForest, paths: Paths) -> bool:
    """Return whether `paths` are summed over enough shared baselines, and all switch in every column that is split."""
    cost = (paths.n_rows + paths.baselines_per_row + _OVERHEAD_ENDPOINTS) * forest.split_counts.sum()
    if paths.paired or paths.per_path or cost > paths.path_count * forest.cost:
        return False
    row_codes, baseline_codes = paths.compute_switch_codes(forest.categorical, forest.has_single_split)
    switches = is_midpoint_switch(row_codes.min(axis=0), baseline_codes.min(axis=0))
    return bool(switches[list_split_columns(forest)].all())


def attribute_patterns(forest: PackedForest, groups: list[TreeGroup], paths: Paths, output_count: int) -> Array:
    """Return the attributions (rows, output_count, columns) of `paths`, for which `can_merge_patterns` is true."""
    switch_codes = paths.compute_switch_codes(forest.categorical, forest.has_single_split)
    values = np.zeros((output_count, paths.rows.shape[1], paths.n_rows))
    for group in groups:
        rows = build_endpoints(group.tests, paths.rows, switch_codes[0], np.ones(paths.n_rows))
        baselines = build_endpoints(group.tests, paths.baselines, switch_codes[1], paths.weights)
        totals = np.zeros((len(group.leaf_values), len(group.accumulator_columns) + 1, len(rows.weights)))
        _attribute_leaves(group, _allocate_workspace(group, rows, baselines), rows, baselines, totals)
        for output, sums in enumerate(totals[..., : paths.n_rows]):
            values[group.accumulator_outputs + output, group.accumulator_columns] += sums[1:]
    return np.ascontiguousarray(values.transpose(2, 0, 1))


def _allocate_workspace(group: TreeGroup, rows: Endpoints, baselines: Endpoints) -> _Workspace:
    node_count = 2 * np.diff(group.roots).max() + 1
    position_count = int(group.splits["position"].max()) + 1
    row_patterns, baseline_patterns = (
        _Patterns(np.empty((node_count, size), np.int32), np.zeros(size, np.int32), np.zeros(size, np.uint32))
        for size in (len(rows.weights), len(baselines.weights))
    )
    return _Workspace(
        row_patterns,
        baseline_patterns,
        np.full(1 << position_count, -1, np.int32),
        np.empty(baselines.size),
        np.zeros((2, position_count + 1, len(rows.weights))),
        np.zeros((position_count + 1, len(rows.weights))),
    )


@inline
def _fill_node_patterns(group: TreeGroup, tree: int, endpoints: Endpoints, by_node: Array) -> None:
    root = group.roots[tree]
    leaf_shift = len(group.splits) + tree - (group.roots[tree + 1] - root)
    for offset in range(0, by_node.shape[1], LANES):
        store(by_node, offset, 0)
    for node in range(root, group.roots[tree + 1]):
        split = group.splits[node]
        left = by_node[split.left - root - leaf_shift * (split.left >= len(group.splits))]
        right = by_node[split.right - root - leaf_shift * (split.right >= len(group.splits))]
        bit = np.int32(1 << split.position)
        for block in range(len(endpoints.left_lanes)):
            goes_left = unpack_lanes(np.int64(endpoints.left_lanes[block, split.test]))
            pattern = load_block(by_node[node - root], block * BLOCK_LANES)
            store(left, block * BLOCK_LANES, where(goes_left, pattern, pattern | bit))
            store(right, block * BLOCK_LANES, where(goes_left, pattern | bit, pattern))


@inline
def _merge_patterns(patterns: _Patterns, node: int, endpoint_count: int, pattern_indices: Array) -> int:
    """Fill `patterns.distinct` and `patterns.indices` for `node`, and return the length of the former."""
    count = 0
    by_endpoint = patterns.by_node[node]
    for endpoint in range(endpoint_count):
        pattern = np.uint32(by_endpoint[endpoint])
        if pattern_indices[pattern] < 0:
            pattern_indices[pattern] = count
            patterns.distinct[count] = pattern
            count += 1
        patterns.indices[endpoint] = pattern_indices[pattern]
    for index in range(count):
        pattern_indices[patterns.distinct[index]] = -1
    return count


@inline
def _fill_fractions(
    workspace: _Workspace,
    shapley_weights: Array,
    position_count: int,
    row_pattern_count: int,
    baseline_pattern_count: int,
) -> None:
    """Fill `workspace.fractions` from the distinct patterns of a leaf below `position_count` features."""
    fractions = workspace.fractions
    gain_weights = workspace.shapley_weights[0]
    loss_weights = workspace.shapley_weights[1]
    for index in range(row_pattern_count):
        row_size = np.uint32(count_bits(workspace.rows.distinct[index]))
        for size in range(position_count + 1):
            gain_weights[size, index] = shapley_weights[size, row_size]
            loss_weights[size, index] = shapley_weights[row_size, size]
            fractions[size, index] = 0.0

    losses = fractions[position_count]
    for index in range(baseline_pattern_count):
        pattern = np.int64(workspace.baselines.distinct[index])
        pattern_size = np.uint32(count_bits(pattern))
        for offset in range(0, row_pattern_count, LANES):
            weights = where(
                load(workspace.rows.distinct, offset) & pattern == 0, workspace.baseline_weights[index], 0.0
            )
            store(losses, offset, load(losses, offset) + weights * load(loss_weights[pattern_size], offset))
            gains = weights * load(gain_weights[pattern_size], offset)
            bits = pattern
            while bits:
                destination = fractions[np.uint64(count_trailing_zeros(bits))]
                store(destination, offset, load(destination, offset) + gains)
                bits &= bits - 1

    for position in range(position_count):
        for offset in range(0, row_pattern_count, LANES):
            is_lost = load(workspace.rows.distinct, offset) & 1 << position != 0
            store(
                fractions[position],
                offset,
                where(is_lost, 0.0 - load(losses, offset), load(fractions[position], offset)),
            )


@kernel(_nrt=False)
def _attribute_leaves(
    group: TreeGroup, workspace: _Workspace, rows: Endpoints, baselines: Endpoints, totals: Array
) -> None:
    """Add the weighted attributions to `totals` (leaf outputs, accumulators, padded rows)."""
    for tree in range(len(group.roots) - 1):
        _fill_node_patterns(group, tree, rows, workspace.rows.by_node)
        _fill_node_patterns(group, tree, baselines, workspace.baselines.by_node)
        split_count = group.roots[tree + 1] - group.roots[tree]
        for node in range(split_count, 2 * split_count + 1):
            leaf = group.roots[tree] + tree + node - split_count
            position_count = 0
            while group.leaf_offsets[leaf, position_count]:
                position_count += 1
            row_pattern_count = _merge_patterns(workspace.rows, node, rows.size, workspace.pattern_indices)
            baseline_pattern_count = _merge_patterns(
                workspace.baselines, node, baselines.size, workspace.pattern_indices
            )
            for index in range(baseline_pattern_count):
                workspace.baseline_weights[index] = 0.0
            for baseline in range(baselines.size):
                workspace.baseline_weights[workspace.baselines.indices[baseline]] += baselines.weights[baseline]
            _fill_fractions(workspace, group.shapley_weights, position_count, row_pattern_count, baseline_pattern_count)

            for output in range(len(totals)):
                leaf_value = group.leaf_values[output, leaf]
                for position in range(position_count):
                    destination = totals[output, group.leaf_offsets[leaf, position] // BLOCK_LANES]
                    for offset in range(0, rows.size, LANES):
                        total = load(destination, offset)
                        fractions = gather_like(total, workspace.fractions[position], workspace.rows.indices, offset)
                        store(destination, offset, total + fractions * leaf_value)
