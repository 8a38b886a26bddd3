"""Reads the trees of a serialized XGBoost model."""

from typing import Any

import numpy as np

from unifiedig._ir import Array
from unifiedig._solvers.trees.forest import Forest, compute_float32_threshold, join_trees

#: XGBoost isolates missing values with a split just above twice the column's maximum, which is 1 for a binary feature.
_BINARY_MISSING_THRESHOLD = float(np.float32(2 + 1e-5))
_EMPTY_TREE = {
    "left_children": [-1], "right_children": [-1], "split_indices": [0], "split_conditions": [0.0],
    "default_left": [0], "categories_nodes": [], "tree_param": {"size_leaf_vector": "1"},
}  # fmt: skip


def get_booster_record(learner: dict[str, Any]) -> dict[str, Any]:
    """Return the record of the trees or weights. XGBoost converts older files to this layout when it loads them."""
    return learner["gradient_booster"]["model"]


def read_forest(learner: dict[str, Any], n_features: int, round_count: int, bias: Array) -> Forest:
    """Read the first `round_count` boosting rounds, or all of them if it is 0. `bias` has shape (outputs,)."""
    model = get_booster_record(learner)
    trees = model["trees"][: model["iteration_indptr"][round_count or -1]] or [_EMPTY_TREE]
    sizes = [len(tree["left_children"]) for tree in trees]

    def concatenate_field(field: str, dtype: type) -> Array:
        return np.concatenate([tree[field] for tree in trees]).astype(dtype)

    left = concatenate_field("left_children", int)
    right = concatenate_field("right_children", int)
    missing_left = concatenate_field("default_left", bool)
    # At a leaf this field holds its value.
    threshold = concatenate_field("split_conditions", float)
    if int(trees[0]["tree_param"]["size_leaf_vector"]) > 1:
        value = np.concatenate([_read_vector_leaves(tree) for tree in trees]).astype(float)
    else:
        value = np.where(left < 0, threshold, 0)[:, None]
    if len(dropout := model.get("weight_drop", ())):
        value *= np.array(dropout[: len(trees)], np.float32).repeat(sizes)[:, None]

    # XGBoost sends the listed categories right.
    categories = {node: codes for node, codes in _read_category_sets(trees, sizes).items() if left[node] >= 0}
    mirrored = list(categories)
    left[mirrored], right[mirrored], missing_left[mirrored] = right[mirrored], left[mirrored], ~missing_left[mirrored]
    return join_trees(
        sizes,
        left,
        right,
        n_inputs=n_features,
        bias=bias,
        output=np.array([*model["tree_info"], 0][: len(trees)], int),
        column=concatenate_field("split_indices", int),
        effective_threshold=compute_float32_threshold(threshold, strict=True),
        threshold=threshold,
        missing_left=missing_left,
        value=value,
        categories=categories,
        is_missing_only=threshold == _BINARY_MISSING_THRESHOLD,
    )


def _read_vector_leaves(tree: dict[str, Any]) -> Array:
    output_count = int(tree["tree_param"]["size_leaf_vector"])
    leaf = np.where(np.array(tree["left_children"]) < 0, tree["right_children"], 0)
    return np.array(tree["leaf_weights"], np.float32).reshape(-1, output_count)[leaf]


def _read_category_sets(trees: list[dict[str, Any]], sizes: list[int]) -> dict[int, Array]:
    sets = {}
    for tree, root in zip(trees, (np.cumsum(sizes) - sizes).tolist(), strict=True):
        if len(tree["categories_nodes"]):
            codes = np.array(tree["categories"], np.int32)
            spans = np.column_stack([tree[f"categories_{field}"] for field in ("nodes", "segments", "sizes")]).tolist()
            sets.update({root + node: codes[start : start + size] for node, start, size in spans})
    return sets
