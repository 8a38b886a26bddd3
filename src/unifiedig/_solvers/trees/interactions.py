"""Interactions of a forest, at a cost that does not grow with the number of features.

Holding a feature at the baseline changes a tree's attributions only on the paths that reach the side of a split on that
feature on which the baseline does not lie. For each tree, one pass lists those paths for each feature, and the
ordinary kernel of `traversal` then runs on those lists alone.
"""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir import Array, Paths
from unifiedig._ir.paths import MIDPOINT, TIME_STEPS
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANE_NUMBERS, LANES, Vector, count_lanes, gather, load, store_compressed, where
from unifiedig._solvers.trees.crossing_time import compute_crossing_time, is_midpoint_switch
from unifiedig._solvers.trees.jump_buffer import KEY_FIELD_COUNT
from unifiedig._solvers.trees.layout import allocate_workspace, build_endpoints
from unifiedig._solvers.trees.nodes import PackedForest, compute_left_mask
from unifiedig._solvers.trees.traversal import ColumnEndpoints, JumpSink, TraversalWorkspace, traverse_forest

#: The time index of a split that a path does not cross.
_NEVER_CROSSES = TIME_STEPS + 1


class _CrossedColumns(NamedTuple):
    """For each path, the columns of the splits of one tree at which it reaches the far child."""

    columns: Array  # (paths, columns + 1), of which a path uses the first `counts`
    counts: Array  # (paths,)
    is_listed: Array  # (columns, paths)


class _NodeLists(NamedTuple):
    """The paths of the pending nodes, with the closed interval of time indices that each spends in its node."""

    path: Array
    start: Array
    end: Array
    pending_nodes: Array  # (depth + 1, 3) a stack of node index, list start and list end
    far_paths: Array  # the paths that reach the far child of the current split


class _AffectedPaths(NamedTuple):
    """The paths on which holding a feature can change one tree's values. The last list is the union of the others."""

    paths: Array  # (held features + 1, paths), of which a list uses the first `counts`
    counts: Array  # (held features + 1,)
    #: (columns,) The index of each column's feature among the held features, or -1.
    held_index: Array


class _Block(NamedTuple):
    """The arrays of all paths. `ColumnEndpoints` and `JumpSink` receive the entries of a subset."""

    rows: Array  # (columns, paths) the end of each path
    row: Array  # (paths,)
    baseline: Array  # (paths,)
    weight: Array  # (paths,)
    #: (outputs, columns, paths) One tree's values with no feature held. It is zero between trees.
    tree_values: Array
    result: Array  # (held features, outputs, columns, rows)


def compute_forest_interactions(trees: PackedForest, paths: Paths, features: Array, output_count: int) -> Array:
    """Return the change in each column's value from holding each of `features` at the baseline.

    The result has shape (rows, outputs, len(features), columns), and is positive where value is lost. The entries of a
    held feature's own columns are undefined.
    """
    path_count = paths.path_count
    column_count = paths.rows.shape[1]
    # Baseline-major order keeps consecutive paths from adding to the same element.
    order = np.arange(path_count, dtype=np.uint32).reshape(paths.n_rows, -1).T.ravel()
    endpoints = build_endpoints(trees, paths, order)
    block = _Block(
        endpoints.rows.take(endpoints.row, axis=1),
        endpoints.row,
        endpoints.baseline,
        paths.weights[endpoints.baseline],
        np.zeros((output_count, column_count, path_count)),
        np.zeros((len(features), output_count, column_count, paths.n_rows)),
    )
    subset = endpoints._replace(
        rows=block.rows.copy(),
        row_switch_codes=endpoints.row_switch_codes.take(endpoints.row, axis=1),
        row=np.empty_like(order),
        baseline=np.empty_like(order),
    )
    sink = JumpSink(
        block.tree_values,
        np.empty_like(order),
        np.empty(path_count),
        np.empty((KEY_FIELD_COUNT, 0), np.int32),
        np.empty((1, 0)),
    )
    crossed = _CrossedColumns(
        np.empty((path_count, column_count + 1), np.uint32),
        np.zeros(path_count, np.uint32),
        np.zeros((column_count, path_count), bool),
    )
    list_paths, list_starts, list_ends = np.zeros((3, (trees.depth + 1) * (path_count + LANES)), np.int32)
    pending_nodes = np.empty((trees.depth + 1, 3), np.int64)
    lists = _NodeLists(list_paths, list_starts, list_ends, pending_nodes, np.empty(path_count + LANES, np.int32))
    held_index = np.full(paths.n_sources, -1)
    held_index[features] = np.arange(len(features))
    affected = _AffectedPaths(
        np.empty((len(features) + 1, path_count), np.uint32),
        np.empty(len(features) + 1, np.int64),
        held_index if paths.source is None else held_index[paths.source],
    )
    single_tree = trees._replace(roots=np.empty(1, np.int64), output=np.empty(1, np.int64))
    workspace = allocate_workspace(trees, path_count)
    _accumulate_interactions(trees, single_tree, block, subset, workspace, sink, lists, crossed, affected)
    return block.result.transpose(3, 1, 0, 2)


@inline
def _push_node(pending_nodes: Array, size: int, node_index: int, first: int, last: int) -> int:
    pending_nodes[size, 0] = node_index
    pending_nodes[size, 1] = first
    pending_nodes[size, 2] = last
    return size + 1


@inline
def _find_crossings(
    tree: PackedForest, endpoints: ColumnEndpoints, node: Record, paths: Vector, baselines: Vector
) -> tuple[Vector, Vector]:
    """Return the time index at which each of `paths` crosses `node`, and whether it starts on the left."""
    start_value = gather(endpoints.baselines[node.column], baselines)
    end_value = gather(endpoints.rows[node.column], paths)
    time_index = compute_crossing_time(node.threshold, start_value, end_value)
    starts_left = start_value <= node.effective_threshold
    ends_left = end_value <= node.effective_threshold
    if endpoints.has_midpoint_switch[node.column]:
        starts_left = compute_left_mask(tree.category_words, node, start_value)
        ends_left = compute_left_mask(tree.category_words, node, end_value)
        start_code = gather(endpoints.baseline_switch_codes[node.column], baselines)
        end_code = gather(endpoints.row_switch_codes[node.column], paths)
        time_index = where(is_midpoint_switch(start_code, end_code), MIDPOINT, time_index)
    return where(starts_left ^ ends_left, time_index, _NEVER_CROSSES), starts_left


@inline
def _append_paths(lists: _NodeLists, offset: int, paths: Vector, start: Vector, end: Vector, mask: Vector) -> int:
    store_compressed(lists.path, offset, paths, mask)
    store_compressed(lists.start, offset, start, mask)
    store_compressed(lists.end, offset, end, mask)
    return offset + count_lanes(mask)


@inline
def _list_crossed_columns(
    tree: PackedForest, block: _Block, endpoints: ColumnEndpoints, lists: _NodeLists, crossed: _CrossedColumns
) -> None:
    """Fill `crossed`. Intervals are closed, so a path reaches every node that some order of its ties would."""
    path_count = len(block.row)
    for path in range(path_count):
        lists.path[path] = path
        lists.start[path] = 0
        lists.end[path] = TIME_STEPS
    size = _push_node(lists.pending_nodes, np.int64(0), tree.roots[0], np.int64(0), path_count)
    while size:
        size -= 1
        node = tree.nodes[lists.pending_nodes[size, 0]]
        first = lists.pending_nodes[size, 1]
        last = lists.pending_nodes[size, 2]
        if node.left < 0 or first == last:
            continue

        # The right child's list replaces the node's, and the left child's follows it.
        right_end = first
        left_end = last + LANES
        far_count = 0
        has_left_split = tree.nodes[node.left].left >= 0
        has_right_split = tree.nodes[node.right].left >= 0
        for index in range(first, last, LANES):
            paths = load(lists.path, index)
            start = load(lists.start, index)
            end = load(lists.end, index)
            time, near_is_left = _find_crossings(tree, endpoints, node, paths, gather(block.baseline, paths))
            is_valid = load(LANE_NUMBERS, 0) < last - index
            in_near = is_valid & (time >= start)
            in_far = is_valid & (time <= end)
            near_end = where(time < end, time, end)
            far_start = where(time > start, time, start)
            if has_left_split:
                left_interval = where(near_is_left, start, far_start), where(near_is_left, near_end, end)
                in_left = where(near_is_left, in_near, in_far)
                left_end = _append_paths(lists, left_end, paths, left_interval[0], left_interval[1], in_left)
            if has_right_split:
                right_interval = where(near_is_left, far_start, start), where(near_is_left, end, near_end)
                in_right = where(near_is_left, in_far, in_near)
                right_end = _append_paths(lists, right_end, paths, right_interval[0], right_interval[1], in_right)
            store_compressed(lists.far_paths, far_count, paths, in_far)
            far_count += count_lanes(in_far)

        _record_column(crossed, node.column, lists.far_paths[:far_count])
        size = _push_node(lists.pending_nodes, size, np.int64(node.right), first, right_end)
        size = _push_node(lists.pending_nodes, size, np.int64(node.left), last + LANES, left_end)


@inline
def _record_column(crossed: _CrossedColumns, column: int, paths: Array) -> None:
    """List `column` for each of `paths`. To avoid a branch, a repeated column is written but not counted."""
    is_listed = crossed.is_listed[column]
    for signed_path in paths:
        path = np.uint32(signed_path)
        crossed.columns[path, crossed.counts[path]] = column
        crossed.counts[path] += not is_listed[path]
        is_listed[path] = True


@inline
def _append_once(affected: _AffectedPaths, list_index: int, path: int) -> None:
    """Append `path` to a list unless it is the last entry. Paths arrive in ascending order."""
    count = affected.counts[list_index]
    if count == 0 or affected.paths[list_index, count - 1] != path:
        affected.paths[list_index, count] = path
        affected.counts[list_index] = count + 1


@inline
def _list_affected_paths(crossed: _CrossedColumns, affected: _AffectedPaths) -> None:
    union_index = len(affected.counts) - 1
    for list_index in range(len(affected.counts)):
        affected.counts[list_index] = 0
    for path in range(len(crossed.counts)):
        is_affected = False
        for index in range(crossed.counts[path]):
            held_index = affected.held_index[crossed.columns[path, index]]
            if held_index >= 0:
                _append_once(affected, held_index, path)
                is_affected = True
        if is_affected:
            _append_once(affected, union_index, path)


@inline
def _select_paths(block: _Block, subset: ColumnEndpoints, paths: Array) -> ColumnEndpoints:
    """Return the endpoints of `paths`, in the index arrays of `subset`."""
    for index, path in enumerate(paths):
        subset.row[index] = path
        subset.baseline[index] = block.baseline[path]
    return ColumnEndpoints(
        subset.rows,
        subset.baselines,
        subset.row_switch_codes,
        subset.baseline_switch_codes,
        subset.has_midpoint_switch,
        subset.row[: len(paths)],
        subset.baseline[: len(paths)],
    )


@inline
def _set_held_columns(
    block: _Block, subset: ColumnEndpoints, affected: _AffectedPaths, held_index: int, is_held: bool
) -> None:
    """Move the ends of a feature's affected paths to the baseline's value if `is_held`, and otherwise back."""
    for column in range(len(affected.held_index)):
        if affected.held_index[column] != held_index:
            continue
        for path in affected.paths[held_index, : affected.counts[held_index]]:
            value = subset.baselines[column, block.baseline[path]] if is_held else block.rows[column, path]
            subset.rows[column, path] = value


@inline
def _add_tree_values(tree: PackedForest, block: _Block, crossed: _CrossedColumns, paths: Array, values: Array) -> None:
    """Add the weighted `block.tree_values` of `paths` to `values` (outputs, columns, rows)."""
    for output in range(tree.output[0], tree.output[0] + tree.value.shape[1]):
        source = block.tree_values[output]
        destination = values[output]
        for path in paths:
            for index in range(crossed.counts[path]):
                column = crossed.columns[path, index]
                destination[column, block.row[path]] += block.weight[path] * source[column, path]


@inline
def _clear_tree_state(tree: PackedForest, block: _Block, crossed: _CrossedColumns) -> None:
    for path in range(len(crossed.counts)):
        for index in range(crossed.counts[path]):
            column = crossed.columns[path, index]
            crossed.is_listed[column, path] = False
            for output in range(tree.output[0], tree.output[0] + tree.value.shape[1]):
                block.tree_values[output, column, path] = 0.0
        crossed.counts[path] = 0


@kernel(_nrt=False)
def _accumulate_interactions(
    trees: PackedForest,
    tree: PackedForest,
    block: _Block,
    subset: ColumnEndpoints,
    workspace: TraversalWorkspace,
    sink: JumpSink,
    lists: _NodeLists,
    crossed: _CrossedColumns,
    affected: _AffectedPaths,
) -> None:
    """Fill `block.result`. `tree` is `trees` with a single root, which is overwritten with each root in turn."""
    held_count = len(block.result)
    for tree_index in range(len(trees.roots)):
        tree.roots[0] = trees.roots[tree_index]
        tree.output[0] = trees.output[tree_index]
        _list_crossed_columns(tree, block, subset, lists, crossed)
        _list_affected_paths(crossed, affected)

        paths = affected.paths[held_count, : affected.counts[held_count]]
        for index, path in enumerate(paths):
            sink.entry[index] = path
            sink.weight[index] = 1.0
        traverse_forest(tree, _select_paths(block, subset, paths), workspace, sink)

        for held_index in range(held_count):
            paths = affected.paths[held_index, : affected.counts[held_index]]
            if not len(paths):
                continue
            values = block.result[held_index]
            _add_tree_values(tree, block, crossed, paths, values)
            for index, path in enumerate(paths):
                sink.entry[index] = block.row[path]
                sink.weight[index] = -block.weight[path]
            held_sink = JumpSink(values, sink.entry, sink.weight, sink.keys, sink.amounts)
            _set_held_columns(block, subset, affected, held_index, np.bool_(True))
            traverse_forest(tree, _select_paths(block, subset, paths), workspace, held_sink)
            _set_held_columns(block, subset, affected, held_index, np.bool_(False))
        _clear_tree_state(tree, block, crossed)
