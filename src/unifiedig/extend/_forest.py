"""The description of a sum of decision trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unifiedig._ir import (
    Array,
    Function,
)
from unifiedig._solvers.trees import forest
from unifiedig.extend._description import Description
from unifiedig.extend._validation import parse_bias, require, to_float_array, to_output_columns


@dataclass(frozen=True)
class Tree:
    """One entry for each node, the root first.

    Parameters
    ----------
    left, right : array of int
        The children's positions; negative at a leaf.
    feature, threshold : array
        A row goes left if ``x[feature] <= threshold``.
    value : array of shape (n_nodes,) or (n_nodes, n_outputs)
        Read at the leaves.
    missing_left : array of bool, optional
        Where NaN goes. Without it, NaN is rejected.
    """

    left: Any
    right: Any
    feature: Any
    threshold: Any
    value: Any
    missing_left: Any = None


@dataclass(frozen=True)
class Forest(Description):
    """The sum of `trees` plus `bias`. If `strict`, a row goes left when ``x[feature] < threshold``."""

    trees: Sequence[Tree]
    bias: Any = 0.0
    strict: bool = False

    def _supports_missing_values(self) -> bool:
        return all(getattr(tree, "missing_left", None) is not None for tree in self.trees)

    def _build_function(self, column_count: int) -> Function:
        require(len(self.trees) > 0, "trees is empty")
        trees = [_validate_tree(tree, column_count) for tree in self.trees]
        output_counts = sorted({tree.value.shape[1] for tree in trees})
        require(len(output_counts) == 1, f"all trees must have the same number of outputs, but have {output_counts}")

        def concatenate_field(name: str) -> Array:
            return np.concatenate([getattr(tree, name) for tree in trees])

        threshold = concatenate_field("threshold")
        value = concatenate_field("value")
        if self.float32:
            effective_threshold = forest.compute_float32_threshold(threshold, strict=self.strict)
        else:
            effective_threshold = np.nextafter(threshold, -np.inf) if self.strict else threshold
        return forest.join_trees(
            [len(tree.left) for tree in trees],
            concatenate_field("left"),
            concatenate_field("right"),
            n_inputs=column_count,
            bias=parse_bias(self.bias, value.shape[1]),
            output=np.zeros(len(trees), int),
            column=concatenate_field("feature"),
            effective_threshold=effective_threshold,
            threshold=threshold,
            missing_left=concatenate_field("missing_left"),
            value=value,
        )


def _validate_tree(tree: Tree, n_features: int) -> Tree:
    """Return a validated copy in the kernel's dtypes. Unused entries are zeroed, since the kernel checks no index."""
    require(isinstance(tree, Tree), f"trees must hold instances of Tree, but holds a {type(tree).__name__}")
    value = to_output_columns(tree.value, "value")
    node_count = len(value)

    def get_node_array(name: str) -> Array:
        array = to_float_array(getattr(tree, name), name)
        require(
            array.shape == (node_count,),
            f"a tree's {name} has shape {array.shape}; expected one entry for each node, {node_count} as in value",
        )
        return array

    is_leaf = get_node_array("left") < 0

    def parse_indices(name: str, stop: int, problem: str) -> Array:
        array = np.where(is_leaf, 0, get_node_array(name))
        require((array == np.trunc(array)).all(), f"{name} must hold integers")
        require(((array >= 0) & (array < stop)).all(), problem)
        return array.astype(int)

    not_a_tree_message = "a tree's children must be distinct nodes other than the root, which comes first"
    left = parse_indices("left", node_count, not_a_tree_message)
    right = parse_indices("right", node_count, not_a_tree_message)
    children = np.concatenate([left[~is_leaf], right[~is_leaf]])
    require(children.all() and len(np.unique(children)) == len(children), not_a_tree_message)

    threshold = np.where(is_leaf, 0, get_node_array("threshold"))
    require(not np.isnan(threshold).any(), "a split's threshold is NaN")
    require(np.isfinite(value[is_leaf]).all(), "a leaf's value is not finite")
    return Tree(
        left=np.where(is_leaf, -1, left),
        right=right,
        feature=parse_indices(
            "feature", n_features, f"a tree splits on a feature outside n_features; expected indices below {n_features}"
        ),
        threshold=threshold,
        value=np.where(is_leaf[:, None], value, 0),
        missing_left=np.zeros(node_count, bool) if tree.missing_left is None else get_node_array("missing_left") != 0,
    )
