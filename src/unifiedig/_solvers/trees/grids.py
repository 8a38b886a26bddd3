"""Sums of lookup tables over binned columns, as a forest."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, Paths
from unifiedig._solvers.analytic.affine import compute_mean_displacement
from unifiedig._solvers.trees.forest import Forest, join_trees


class LookupTable(NamedTuple):
    columns: Sequence[int]
    #: For each column, ascending. A value on an edge is in the bin above it, and NaN is in the first bin.
    edges: Sequence[Array]
    #: An axis for each column, and last one for the outputs.
    values: Array


class _Nodes(NamedTuple):
    """The node arrays of one tree, with the root at index 0."""

    left: Array
    right: Array
    column: Array
    threshold: Array
    value: Array


def build_lookup_forest(grids: Sequence[LookupTable], n_inputs: int, bias: Array) -> Forest:
    """Build a forest that computes `bias` plus the sum of the lookup tables."""
    trees = [_build_lookup_tree(table) for table in grids]
    nodes = _Nodes(*map(np.concatenate, zip(*trees, strict=True)))
    forest = join_trees(
        [len(tree.left) for tree in trees],
        nodes.left,
        nodes.right,
        n_inputs=n_inputs,
        bias=bias,
        output=np.zeros(len(trees), int),
        column=nodes.column,
        effective_threshold=np.nextafter(nodes.threshold, -np.inf),
        threshold=nodes.threshold,
        missing_left=np.ones(len(nodes.left), bool),
        value=nodes.value,
    )
    return _cast_forest(_LookupForest, forest)


def _cast_forest(forest_type: type[Forest], forest: Forest) -> Forest:
    return forest_type(**{field.name: getattr(forest, field.name) for field in fields(Forest)})


class _LookupForest(Forest):
    """A forest with a fast path: without a link, a single-column tree's attribution is its change between endpoints."""

    @cached_property
    def _joint_and_single_forests(self) -> tuple[Forest | None, Forest | None]:
        """The multi-column trees, and the single-column trees with separate outputs per column. None if empty."""
        is_split = self.left >= 0
        min_column = np.minimum.reduceat(np.where(is_split, self.column, self.n_inputs - 1), self.roots)
        is_single = min_column >= np.maximum.reduceat(np.where(is_split, self.column, 0), self.roots)
        base_forest = _cast_forest(Forest, self)
        joint = replace(base_forest, roots=self.roots[~is_single], output=self.output[~is_single])
        single = replace(
            base_forest,
            roots=self.roots[is_single],
            output=(self.output + min_column * self.n_outputs)[is_single],
            bias=np.zeros(self.n_inputs * self.n_outputs),
        )
        return None if is_single.all() else joint, single if is_single.any() else None

    def attribute(self, paths: Paths) -> Array:
        joint, single = self._joint_and_single_forests
        values = np.zeros((len(paths.result_ids), self.n_outputs, self.n_inputs))
        if single is not None:
            change = compute_mean_displacement(
                replace(paths, rows=single(paths.rows), baselines=single(paths.baselines))
            )
            values += change.reshape(-1, self.n_inputs, self.n_outputs).swapaxes(1, 2)
        return values if joint is None else values + joint.attribute(paths)


def _build_lookup_tree(table: LookupTable) -> _Nodes:
    """Build a balanced search tree over the first column's bins, with the other columns' trees as its leaves."""
    flat = table.values.reshape(len(table.values), -1)
    is_value_change = (flat[1:] != flat[:-1]).any(axis=1)
    edges = table.edges[0][is_value_change]
    bin_values = table.values[np.r_[True, is_value_change]]
    left, right, edge, bin_index = _build_search_tree(len(bin_values))
    is_leaf = left < 0
    threshold = np.r_[edges, 0.0][edge]
    column = np.full(len(left), table.columns[0])
    if len(table.columns) == 1:
        return _Nodes(left, right, column, threshold, bin_values[bin_index] * is_leaf[:, None])

    # The splits precede the leaves, so the subtrees replace the end of the node arrays.
    n_splits = len(edges)
    subtrees = [
        _build_lookup_tree(LookupTable(table.columns[1:], table.edges[1:], bin_values[k])) for k in bin_index[n_splits:]
    ]
    sizes = [len(tree.left) for tree in subtrees]
    node_index = np.r_[np.arange(n_splits), n_splits + np.cumsum(sizes) - sizes]
    split_nodes = slice(n_splits)
    split_values = np.zeros((n_splits, bin_values.shape[-1]))
    parts = [
        _Nodes(
            node_index[left[split_nodes]],
            node_index[right[split_nodes]],
            column[split_nodes],
            threshold[split_nodes],
            split_values,
        )
    ]
    for tree, root in zip(subtrees, node_index[n_splits:], strict=True):
        parts.append(tree._replace(left=np.where(tree.left < 0, -1, tree.left + root), right=tree.right + root))
    return _Nodes(*map(np.concatenate, zip(*parts, strict=True)))


@cache
def _build_search_tree(n_bins: int) -> tuple[Array, Array, Array, Array]:
    """Build a binary search tree in heap layout. Return each node's left child, right child, edge index and first
    bin.
    """
    node = np.arange(2 * n_bins - 1)
    is_split = node < n_bins - 1
    left = np.where(is_split, 2 * node + 1, -1)
    right = np.where(is_split, 2 * node + 2, 0)
    # In left-to-right order, the deepest leaves come first.
    first_bin = (node - (2 ** (n_bins - 1).bit_length() - 1)) % n_bins
    for split in reversed(range(n_bins - 1)):
        first_bin[split] = first_bin[left[split]]
    return left, right, np.where(is_split, first_bin[right] - 1, -1), first_bin
