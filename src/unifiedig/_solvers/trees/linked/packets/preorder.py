"""A forest's nodes in preorder, with each split as a list of the conditions of a `SplitTable`."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._solvers.trees.forest import Forest
from unifiedig._solvers.trees.linked.packets.splits import SplitTable, build_split_table

LEAF = -1
#: `test` is `LEAF` at a leaf. `frame` is the number of ancestors whose right child is pending, and `subtree_end` is
#: the index after the last descendant.
_NODE_DTYPE = np.dtype([("test", "i4"), ("frame", "u4"), ("subtree_end", "u4")])
#: A point goes left, to the node after `node`, if any of ``conditions[first_condition:last_condition]`` holds. If the
#: split `is_inverted`, which shortens the list of a large set of categories, it goes right instead.
_SPLIT_FIELDS = "node", "right", "test", "first_condition", "last_condition", "is_inverted"
_SPLIT_DTYPE = np.dtype([(name, "u4") for name in _SPLIT_FIELDS])


class PreorderForest(NamedTuple):
    nodes: Array  # records of `_NODE_DTYPE`
    splits: Array  # records of `_SPLIT_DTYPE`
    conditions: Array  # uint32
    value: Array  # (nodes, leaf outputs)
    roots: Array
    output: Array  # (trees,)
    frame_count: int


def build_preorder_forest(forest: Forest) -> tuple[PreorderForest, SplitTable]:
    order, frame, subtree_size, roots = _sort_nodes(forest)
    is_split = forest.left[order] >= 0
    split_nodes = order[is_split]
    categorical_splits = np.flatnonzero(np.isin(split_nodes, list(forest.categories)))
    code_sets = [np.asarray(forest.categories[node], int) for node in split_nodes[categorical_splits].tolist()]
    category_count = np.zeros(len(split_nodes), int)
    category_count[categorical_splits] = [codes.max(initial=0) + 1 for codes in code_sets]
    splits, test, column = build_split_table(
        forest.column[split_nodes],
        forest.effective_threshold[split_nodes],
        forest.threshold[split_nodes],
        category_count,
        np.arange(forest.n_inputs) if forest.source is None else forest.source,
    )

    is_inverted = np.zeros(len(split_nodes), bool)
    for i, code_count in enumerate(column["category_count"][categorical_splits].tolist()):
        if 2 * len(code_sets[i]) > code_count:
            is_inverted[categorical_splits[i]] = True
            code_sets[i] = np.delete(np.arange(code_count + 1), code_sets[i])
    numeric_splits = np.flatnonzero(category_count == 0)
    missing_splits = np.flatnonzero(forest.missing_left[split_nodes] != is_inverted)
    code_splits = categorical_splits.repeat([len(codes) for codes in code_sets])
    missing_condition = column["missing_condition"]
    code_conditions = missing_condition[code_splits] + 1 + np.concatenate([np.empty(0, int), *code_sets])
    conditions = np.r_[test[numeric_splits], missing_condition[missing_splits], code_conditions]
    owners = np.r_[numeric_splits, missing_splits, code_splits]
    bounds = np.r_[0, np.bincount(owners, minlength=len(split_nodes)).cumsum()]

    nodes = np.zeros(len(order), _NODE_DTYPE)
    nodes["test"] = LEAF
    nodes["test"][is_split] = test
    nodes["frame"] = frame
    nodes["subtree_end"] = np.arange(len(order)) + subtree_size
    tree_order = np.argsort(forest.output, kind="stable")  # The sums of one output then stay in the cache.
    split_indices = np.flatnonzero(is_split)
    fields = split_indices, nodes["subtree_end"][split_indices + 1], test, bounds[:-1], bounds[1:], is_inverted
    preorder_forest = PreorderForest(
        nodes,
        np.column_stack(fields).astype(np.uint32).ravel().view(_SPLIT_DTYPE),
        conditions[np.argsort(owners, kind="stable")].astype(np.uint32),
        np.ascontiguousarray(forest.value[order], float),
        roots[tree_order].astype(np.uint32),
        forest.output[tree_order].astype(np.int64),
        int(frame.max()) + 1,
    )
    return preorder_forest, splits


def _sort_nodes(forest: Forest) -> tuple[Array, Array, Array, Array]:
    """Return the reachable nodes in preorder, their frames, their subtree sizes, and the positions of the roots."""
    # Each level lists the left children of the previous one's splits, followed by their right children.
    levels = [np.asarray(forest.roots)]
    is_split = [forest.left[levels[0]] >= 0]
    while is_split[-1].any():
        parents = levels[-1][is_split[-1]]
        levels.append(np.r_[forest.left[parents], forest.right[parents]])
        is_split.append(forest.left[levels[-1]] >= 0)

    sizes = [np.ones(len(level), int) for level in levels]
    for depth in reversed(range(len(levels) - 1)):
        sizes[depth][is_split[depth]] += sizes[depth + 1].reshape(2, -1).sum(axis=0)

    positions = [sizes[0].cumsum() - sizes[0]]
    frames = [np.zeros(len(levels[0]), int)]
    for depth in range(len(levels) - 1):
        left_position = positions[depth][is_split[depth]] + 1
        parent_frame = frames[depth][is_split[depth]]
        positions.append(np.r_[left_position, left_position + sizes[depth + 1][: len(left_position)]])
        frames.append(np.r_[parent_frame + 1, parent_frame])
    order = np.argsort(np.concatenate(positions))
    return np.concatenate(levels)[order], np.concatenate(frames)[order], np.concatenate(sizes)[order], positions[0]
