"""Convert a forest to the arrays that the dense kernel reads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._ir.arrays import find_distinct_keys
from unifiedig._numba.simd import BLOCK_LANES, LANES
from unifiedig._solvers.trees.dense.crossings import Tests
from unifiedig._solvers.trees.dense.packed_time import compute_feature_masks
from unifiedig._solvers.trees.nodes import PackedForest

#: The offset of an accumulator's lane has this many bits, so that two of them fit in an int32.
OFFSET_BITS = 16
#: The splits of a group, and the crossing times of its tests, must stay in the L2 cache.
_GROUP_SPLITS = 5000
#: The intervals of a segment's leaves must stay in the L1 cache.
_SEGMENT_LEAVES = 64
#: The typical fraction of a split's paths that visit each child.
_CHILD_FRACTION = 0.6
#: The offsets of a tree's intervals have 16 bits, and the positions above a leaf must fit in an int64.
_MAX_SPLITS = 2000
_MAX_DEPTH = 62

_SPLIT_DTYPE = np.dtype([(name, "u4") for name in ("test", "left", "right", "position")])
#: A split as the kernel's inner loop reads it. The first five fields are offsets, in elements.
STEP_DTYPE = np.dtype(
    [(name, "u2") for name in ("start", "end", "late_start", "early_end")]
    + [("time", "u4"), ("start_mask", "i4"), ("end_mask", "i4")]
)


class TreeGroup(NamedTuple):
    """Consecutive trees, divided into *segments*. Nodes are numbered splits first, by tree and depth, then leaves.

    An *accumulator* sums the attributions of one column to one output. Accumulator 0 belongs to no column.
    """

    tests: Tests
    splits: Array  # records of `_SPLIT_DTYPE`
    steps: Array  # records of `STEP_DTYPE`, with the fields that do not depend on the fixed endpoint
    parents: Array  # (nodes,) negative at a root
    #: (nodes, 2) At a leaf, twice the offset of its interval in its segment's buffers. Not set at a split.
    interval_offsets: Array
    roots: Array  # (trees + 1,) followed by the split count; a tree's first leaf is its root plus its index
    segments: Array  # (segments + 1,) the first tree of each
    max_segment_leaves: int
    leaf_values: Array  # (leaf outputs, leaves)
    leaf_offsets: Array  # (leaves, positions + 1) the offset of the accumulator at each position; the last is 0
    #: (leaves, LANES) Zero, followed by the first columns of `leaf_offsets`: a lookup table that fits in a register.
    offset_tables: Array
    column_weights: Array  # (input columns,) about how many splits on each a path visits
    shapley_weights: Array  # `compute_shapley_weights`
    accumulator_outputs: Array  # (accumulators - 1,) the first output that each adds to
    accumulator_columns: Array  # (accumulators - 1,)


class _Nodes(NamedTuple):
    """The reachable nodes of some trees."""

    source: Array  # the index in `PackedForest.nodes`
    tree: Array
    depth: Array
    parent: Array  # an index into these arrays
    is_right_child: Array
    position: Array  # of a split's feature
    path_columns: Array  # (nodes, positions + 1) a column of each feature above the node, padded with -1


def fits_tree_groups(forest: PackedForest) -> bool:
    """Return whether `forest` has a split, and no tree too large for `pack_tree_groups`."""
    return bool(0 < forest.split_counts.max(initial=0) <= _MAX_SPLITS and forest.depth <= _MAX_DEPTH)


def pack_tree_groups(forest: PackedForest) -> list[TreeGroup]:
    """Pack the trees of `forest` that have a split."""
    trees = np.flatnonzero(forest.split_counts)
    group_count = max(1, round(forest.split_counts.sum() / _GROUP_SPLITS))
    parts = [part for part in np.array_split(trees, group_count) if len(part)]
    return [group for part in parts for group in _iter_groups(forest, part)]


def _iter_groups(forest: PackedForest, trees: Array) -> Iterator[TreeGroup]:
    """Yield the trees with the indices `trees` as one group, or as several if they have too many accumulators."""
    group = _pack_group(forest, trees)
    if (len(group.accumulator_columns) + 1) * BLOCK_LANES <= 1 << OFFSET_BITS:
        yield group
    else:
        for half in np.array_split(trees, 2):
            yield from _iter_groups(forest, half)


def _pack_group(forest: PackedForest, trees: Array) -> TreeGroup:
    nodes = _list_nodes(forest, forest.roots[trees])
    records = forest.nodes[nodes.source]
    roots = np.r_[0, forest.split_counts[trees].cumsum()]
    order = np.lexsort((nodes.tree, records["left"] < 0))
    split_order, leaf_order = np.split(order, roots[-1:])
    new_index = np.argsort(order)
    parents = np.where(nodes.parent < 0, -1, new_index[nodes.parent])

    splits = np.empty(len(split_order), _SPLIT_DTYPE)
    tests, splits["test"] = _find_distinct_tests(records[split_order], forest.category_words)
    splits["position"] = nodes.position[split_order]
    for name, is_child in ("left", (parents >= 0) & ~nodes.is_right_child), ("right", nodes.is_right_child):
        splits[name][parents[is_child]] = new_index[is_child]
    columns, tests["column"] = np.unique(tests["column"], return_inverse=True)
    steps = np.zeros(len(splits), STEP_DTYPE)
    steps["time"] = splits["test"] * BLOCK_LANES
    steps["start_mask"], steps["end_mask"] = compute_feature_masks(nodes.position[split_order])

    first_leaves = roots + np.arange(len(roots))
    segments = _divide_into_segments(first_leaves)
    segment_leaves = np.diff(first_leaves[segments])
    index_in_segment = np.arange(len(leaf_order)) - first_leaves[segments[:-1]].repeat(segment_leaves)
    interval_offsets = np.zeros((len(order), 2), np.uint16)
    interval_offsets[len(splits) :] = index_in_segment[:, None] * BLOCK_LANES

    column_count = len(forest.categorical)
    leaf_columns = nodes.path_columns[leaf_order]
    leaf_outputs = forest.output[trees][nodes.tree[leaf_order], None]
    keys = np.where(leaf_columns < 0, -1, leaf_outputs * column_count + leaf_columns)
    accumulator_keys = np.unique(keys)
    leaf_offsets = (accumulator_keys.searchsorted(keys) * BLOCK_LANES).astype(np.int32)
    return TreeGroup(
        Tests(tests, columns, forest.category_words),
        splits,
        steps,
        parents[order].astype(np.int32),
        interval_offsets,
        roots,
        segments,
        int(segment_leaves.max()),
        np.ascontiguousarray(forest.value[nodes.source[leaf_order]].T),
        leaf_offsets,
        np.pad(leaf_offsets[:, : LANES - 1], [(0, 0), (1, 0)]),
        np.bincount(records["column"][split_order], _CHILD_FRACTION ** nodes.depth[split_order], column_count),
        forest.shapley_weights,
        *np.divmod(accumulator_keys[1:], column_count),
    )


def _list_nodes(forest: PackedForest, roots: Array) -> _Nodes:
    """List the nodes below `roots`, one depth at a time."""
    position_count = max(min(forest.depth, len(forest.categorical)), LANES - 1)
    source = roots
    tree = np.arange(len(roots))
    parent = np.full(len(roots), -1)
    is_right_child = np.zeros(len(roots), bool)
    path_features = path_columns = np.full((len(roots), position_count + 1), -1, np.int32)
    levels: list[_Nodes] = []
    node_count = 0
    while len(source):
        records = forest.nodes[source]
        features = records["feature"].astype(np.int32)
        position = ((path_features == features[:, None]) | (path_features < 0)).argmax(axis=1)
        levels.append(
            _Nodes(source, tree, np.full(len(tree), len(levels)), parent, is_right_child, position, path_columns)
        )

        splits = np.flatnonzero(records["left"] >= 0)
        source = np.concatenate([records["left"][splits], records["right"][splits]])
        is_right_child = np.arange(len(source)) >= len(splits)
        above = np.tile(splits, 2)
        tree = tree[above]
        parent = node_count + above
        node_count += len(records)
        path_features = path_features[above]
        path_columns = path_columns[above]
        path_features[np.arange(len(above)), position[above]] = features[above]
        path_columns[np.arange(len(above)), position[above]] = records["column"][above]
    return _Nodes(*map(np.concatenate, zip(*levels, strict=True)))


def _find_distinct_tests(splits: Array, category_words: Array) -> tuple[Array, Array]:
    """Return the distinct decision rules of the node records `splits`, categorical last, and each split's index."""
    is_categorical = splits["n_words"] > 0
    set_ids: dict[bytes, int] = {}
    rules = splits["effective_threshold"].copy()
    rules[is_categorical] = [
        set_ids.setdefault(category_words[word : word + word_count].tobytes(), len(set_ids))
        for word, word_count in splits[["word", "n_words"]][is_categorical].tolist()
    ]
    thresholds = np.where(is_categorical, 0, splits["threshold"])
    keys = np.stack([splits["missing_left"], thresholds, rules, splits["column"], is_categorical])
    first_indices, test_indices = find_distinct_keys(keys)
    return splits[first_indices], test_indices


def _divide_into_segments(first_leaves: Array) -> Array:
    """Return the first tree of each segment, and the tree count. `first_leaves` has shape (trees + 1,)."""
    segment_ends = first_leaves.searchsorted(first_leaves + _SEGMENT_LEAVES, "right") - 1
    segments = [0]
    while segments[-1] < len(first_leaves) - 1:
        segments.append(max(segment_ends[segments[-1]], segments[-1] + 1))
    return np.array(segments)
