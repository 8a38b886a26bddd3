"""Pack a forest and its paths into the arrays that the `traversal` kernel reads, and run the kernel."""

from typing import TYPE_CHECKING

import numpy as np

from unifiedig._ir import Array, Paths, compute_even_chunk_size
from unifiedig._ir.memory import MEMORY_BUDGET_BYTES
from unifiedig._numba.kernels import kernel
from unifiedig._numba.simd import LANES
from unifiedig._solvers.shapley import compute_shapley_weights
from unifiedig._solvers.trees.crossing_time import is_midpoint_switch
from unifiedig._solvers.trees.jump_buffer import KEY_FIELD_COUNT
from unifiedig._solvers.trees.nodes import NODE_DTYPE, PackedForest, is_routed_left
from unifiedig._solvers.trees.traversal import (
    FRAME_DTYPE,
    MAX_TIED_FEATURES,
    ColumnEndpoints,
    JumpSink,
    TraversalWorkspace,
    traverse_forest,
)

if TYPE_CHECKING:
    from unifiedig._solvers.trees.forest import Forest

#: Bounds on the number of paths per batch, which is the mean node count per tree if memory allows.
_MIN_BATCH_PATHS = 1024
_MAX_BATCH_PATHS = 4096
_MAX_WORKSPACE_BYTES = 4 * MEMORY_BUDGET_BYTES
#: Bytes per path and depth: in the path lists, and on the path's stack for each output.
_LIST_BYTES = 20
_PAIR_BYTES = 16
#: The fraction of a split's paths that reach each child, for a column with ties and for one without.
_TIED_CHILD_FRACTION = 0.75
_CHILD_FRACTION = 0.5
#: A path visits about ``mean_depth ** _DEPTH_POWER`` splits per tree.
_DEPTH_POWER = 1.5


def pack_forest(forest: "Forest") -> PackedForest:
    """Convert `forest` to the layout that the kernels read."""
    source = np.arange(forest.n_inputs) if forest.source is None else np.unique(forest.source, return_inverse=True)[1]
    nodes = np.zeros(len(forest.left), NODE_DTYPE)
    for name in ("effective_threshold", "threshold", "left", "right", "missing_left"):
        nodes[name] = getattr(forest, name)
    nodes["column"] = np.where(forest.left < 0, 0, forest.column)
    roots = np.array(forest.roots, np.int64)
    has_single_split = forest.find_single_split_columns()
    split_counts = np.empty(len(roots), np.int64)
    depth, cost = _annotate_nodes(nodes, roots, source.astype(np.int64), has_single_split, split_counts)
    max_tie_size = min(depth, forest.n_inputs) + 1
    if max_tie_size > MAX_TIED_FEATURES:
        raise ValueError(
            f"model contains a tree of depth {depth}; expected at most {MAX_TIED_FEATURES - 1}. "
            "Refit it with a smaller max_depth."
        )
    categorical = np.zeros(forest.n_inputs, bool) if forest.categorical is None else np.array(forest.categorical, bool)
    categorical[nodes["column"][list(forest.categories)]] = True
    value = np.array(forest.value, float, order="C")
    output = np.array(forest.output, np.int64)
    words = _pack_category_sets(nodes, forest.categories)
    shapley_weights = compute_shapley_weights(max_tie_size + 1)
    return PackedForest(
        nodes,
        value,
        roots,
        output,
        split_counts,
        words,
        shapley_weights,
        depth,
        max(cost, 1.0),
        categorical,
        has_single_split,
    )


def _pack_category_sets(nodes: Array, categories: dict[int, Array]) -> Array:
    """Return the concatenated bitsets of `categories`, and set each node's `word` and `n_words` to locate its
    bitset.
    """
    sets = [np.asarray(codes, np.int64) for codes in categories.values()]
    n_words = np.array([codes.max(initial=0) // 32 + 1 for codes in sets], np.int64)
    starts = n_words.cumsum() - n_words
    nodes["word"][list(categories)] = starts
    nodes["n_words"][list(categories)] = n_words
    words = np.zeros(n_words.sum() + 1, np.int32)
    for start, codes in zip(starts, sets, strict=True):
        np.bitwise_or.at(words, start + (codes >> 5), (1 << (codes & 31)).astype(np.int32))
    return words


@kernel()
def _annotate_nodes(
    nodes: Array, roots: Array, source: Array, has_ties: Array, split_counts: Array
) -> tuple[int, float]:
    """Fill `split_counts` (trees,) and the nodes' `feature`, `repeats` and `tree`.

    Return the maximum depth and the estimated splits per path.
    `source` (columns,) is each column's feature. About half of all paths visit both children of a split on a column
    where `has_ties` (columns,) is true, which compounds in a deep tree.
    """
    ancestor_counts = np.zeros(len(source), np.int64)
    max_depth = 0
    cost = 0.0
    stack = np.empty((2 * len(nodes) + 2, 2), np.int64)
    reach_fraction = np.empty(2 * len(nodes) + 2)
    for tree, root in enumerate(roots):
        stack[0, 0] = root
        stack[0, 1] = 0
        reach_fraction[0] = 1.0
        stack_size = 1
        leaf_count = 0
        depth_sum = 0
        visited_splits = 0.0
        while stack_size:
            stack_size -= 1
            index = stack[stack_size, 0]
            depth = stack[stack_size, 1]
            node = nodes[index]
            if depth < 0:
                ancestor_counts[node.feature] -= 1
            elif node.left < 0:
                max_depth = max(max_depth, depth)
                leaf_count = leaf_count + 1
                depth_sum = depth_sum + depth
            else:
                node.feature = source[node.column]
                node.tree = tree
                node.repeats = ancestor_counts[node.feature] > 0
                ancestor_counts[node.feature] += 1
                stack[stack_size, 1] = -1
                stack[stack_size + 1, 0] = node.right
                stack[stack_size + 2, 0] = node.left
                stack[stack_size + 1, 1] = stack[stack_size + 2, 1] = depth + 1
                reach_fraction[stack_size + 1] = reach_fraction[stack_size + 2] = reach_fraction[stack_size] * (
                    _TIED_CHILD_FRACTION if has_ties[node.column] else _CHILD_FRACTION
                )
                visited_splits += reach_fraction[stack_size]
                stack_size += 3
        split_counts[tree] = leaf_count - 1
        cost += min(max((depth_sum / leaf_count) ** _DEPTH_POWER, visited_splits), leaf_count)
    return max_depth, cost


@kernel()
def _sum_leaves(trees: PackedForest, x: Array, sums: Array) -> None:
    for tree in range(len(trees.roots)):
        for i in range(len(x)):
            index = np.int64(trees.roots[tree])
            while trees.nodes[index].left >= 0:
                node = trees.nodes[index]
                index = node.left if is_routed_left(trees, node, x[i, node.column]) else node.right
            for k in range(trees.value.shape[1]):
                sums[i, trees.output[tree] + k] += trees.value[index, k]


def predict_forest(trees: PackedForest, x: Array, n_outputs: int) -> Array:
    """Return the sum of the leaf values for each row of `x`, with shape (rows, n_outputs)."""
    sums = np.zeros((len(x), n_outputs))
    _sum_leaves(trees, np.array(x, float, order="C"), sums)
    return sums


def build_endpoints(trees: PackedForest, paths: Paths, order: Array) -> ColumnEndpoints:
    row_codes, baseline_codes = paths.compute_switch_codes(trees.categorical, trees.has_single_split)
    row, baseline = paths.get_endpoint_indices(order)
    return ColumnEndpoints(
        np.array(paths.rows.T, float, order="C"),
        np.array(paths.baselines.T, float, order="C"),
        np.array(row_codes.T, order="C"),
        np.array(baseline_codes.T, order="C"),
        is_midpoint_switch(row_codes.max(axis=0), baseline_codes.max(axis=0)),
        row.astype(np.uint32),
        baseline.astype(np.uint32),
    )


def allocate_workspace(trees: PackedForest, n_paths: int) -> TraversalWorkspace:
    output_count = trees.value.shape[1]
    frame_count = trees.depth + 1
    max_size = _MAX_WORKSPACE_BYTES // (frame_count * (_LIST_BYTES + _PAIR_BYTES * output_count))
    preferred_size = min(max(len(trees.nodes) // max(1, len(trees.roots)), _MIN_BATCH_PATHS), _MAX_BATCH_PATHS)
    size = compute_even_chunk_size(n_paths, max(1, min(preferred_size, max_size)))
    capacity = frame_count * (size + LANES)
    start, end, fork_path, fork_packed_time = np.empty((4, capacity), np.int32)
    return TraversalWorkspace(
        size,
        np.empty(frame_count, FRAME_DTYPE),
        np.zeros(capacity, np.int32),
        start,
        end,
        fork_path,
        fork_packed_time,
        np.empty(size + LANES, np.int32),
        np.empty(n_paths + LANES, np.int32),
        np.empty(frame_count * size * output_count * 2),
    )


def attribute_forest(trees: PackedForest, paths: Paths, n_outputs: int) -> Array:
    """Return the attributions of `paths`, with shape (rows or paths, n_outputs, columns)."""
    order = np.arange(paths.path_count, dtype=np.uint32)
    if not paths.per_path:
        # Interleave the rows: consecutive paths of one row would stall on updates to the same addresses.
        order = order.reshape(paths.n_rows, -1).T.ravel()
    endpoints = build_endpoints(trees, paths, order)
    entry, weight = (
        (order, np.ones(paths.path_count)) if paths.per_path else (endpoints.row, paths.weights[endpoints.baseline])
    )
    values = np.zeros((n_outputs, paths.rows.shape[1], paths.path_count if paths.per_path else paths.n_rows))
    sink = JumpSink(values, entry, weight, np.empty((KEY_FIELD_COUNT, 0), np.int32), np.empty((1, 0)))
    traverse_forest(trees, endpoints, allocate_workspace(trees, paths.path_count), sink)
    return np.ascontiguousarray(values.transpose(2, 0, 1))


def list_jumps(trees: PackedForest, paths: Paths, keys: Array, amounts: Array) -> int:
    """Fill `keys` and `amounts` as `JumpBuffer.collect_jumps` specifies, and return the jump count."""
    endpoints = build_endpoints(trees, paths, np.arange(paths.path_count, dtype=np.uint32))
    sink = JumpSink(np.empty((0, 0, 0)), np.empty(0, np.uint32), np.empty(0), keys, amounts)
    return traverse_forest(trees, endpoints, allocate_workspace(trees, paths.path_count), sink)
