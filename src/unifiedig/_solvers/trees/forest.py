"""Decision trees of any library, as one set of arrays with one rule for splits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from unifiedig._ir import Array, Jumps, Matrix, Paths, StepFunction, Ties
from unifiedig._ir.coalitions import Coalitions
from unifiedig._solvers.trees import coalition_values, interactions, layout, single_splits
from unifiedig._solvers.trees.dense.attribution import attribute_groups, is_dense_kernel_faster
from unifiedig._solvers.trees.dense.crossings import can_fill_blocks
from unifiedig._solvers.trees.dense.packing import TreeGroup, pack_tree_groups
from unifiedig._solvers.trees.dense.patterns import attribute_patterns, can_merge_patterns, fits_pattern_kernel
from unifiedig._solvers.trees.jump_buffer import JumpBuffer


def compute_float32_threshold(threshold: Array, *, strict: bool = False) -> Array:
    """Return the effective threshold of a library that rounds x to float32 and tests ``x <= threshold``.

    With `strict`, its test is ``x < threshold``.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        max_left_value = threshold.astype(np.float32)
        too_high = max_left_value >= threshold if strict else max_left_value > threshold
        max_left_value = np.where(too_high, np.nextafter(max_left_value, np.float32(-np.inf)), max_left_value)
        midpoint = (max_left_value.astype(float) + np.nextafter(max_left_value, np.float32(np.inf))) / 2
        return np.where(midpoint.astype(np.float32) == max_left_value, midpoint, np.nextafter(midpoint, -np.inf))


@dataclass(frozen=True, eq=False)
class Forest(StepFunction):
    """A sum of trees plus a bias. The node arrays concatenate all the trees; unreachable nodes are allowed.

    At a numeric split, x goes left when ``x <= effective_threshold``. At a categorical split, x is a non-negative code
    and goes left when its bit is set; a code beyond the set goes right. At both, NaN follows `missing_left`.
    """

    n_inputs: int
    bias: Array  # (n_outputs,)
    roots: Array  # (trees,)
    output: Array  # (trees,) the first of the outputs that a tree's leaves add to
    left: Array  # (nodes,) negative at a leaf
    right: Array  # (nodes,)
    column: Array  # (nodes,)
    #: (nodes,) Selects a point's child. It accounts for the library's comparison operator and rounding.
    effective_threshold: Array
    #: (nodes,) Determines the crossing time. `effective_threshold` differs by enough to break true ties.
    threshold: Array
    missing_left: Array  # (nodes,)
    value: Array  # (nodes, leaf outputs), read at leaves
    #: Maps a node index to the codes that go left. Such a node's `effective_threshold` and `threshold` are unused.
    categories: dict[int, Array] = field(default_factory=dict)
    #: (nodes,) Splits at a finite threshold that are known to separate only missing from non-missing values.
    is_missing_only: Array | None = None
    #: Set by `group_columns`.
    source: Array | None = None
    categorical: Array | None = None

    @property
    def n_outputs(self) -> int:  # type: ignore[override]
        return len(self.bias)

    @cached_property
    def _packed(self) -> layout.PackedForest:
        return layout.pack_forest(self)

    @cached_property
    def uses_dense_kernel(self) -> bool:
        """Whether paths from shared baselines run in the dense kernel, and not in that of `traversal`."""
        return is_dense_kernel_faster(self._packed)

    @cached_property
    def uses_pattern_kernel(self) -> bool:
        """Whether large blocks of paths on which every feature switches at the midpoint run in the pattern kernel."""
        return fits_pattern_kernel(self._packed)

    @cached_property
    def _tree_groups(self) -> list[TreeGroup]:
        return pack_tree_groups(self._packed)

    @cached_property
    def _jump_buffer(self) -> JumpBuffer:
        return JumpBuffer(self.cost)

    @property
    def cost(self) -> float:  # type: ignore[override]
        return self._packed.cost

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return layout.predict_forest(self._packed, x, self.n_outputs) + self.bias

    def attribute(self, paths: Paths) -> Array:
        if self.uses_pattern_kernel and can_merge_patterns(self._packed, paths):
            return attribute_patterns(self._packed, self._tree_groups, paths, self.n_outputs)
        if not can_fill_blocks(paths) or paths.is_instantaneous or not self.uses_dense_kernel:
            return layout.attribute_forest(self._packed, paths, self.n_outputs)
        return attribute_groups(self._packed, self._tree_groups, paths, self.n_outputs)

    def compute_interactions(self, paths: Paths, features: Array) -> Array:
        """Return what each column loses when each of `features` is held: (rows, outputs, len(features), columns)."""
        return interactions.compute_forest_interactions(self._packed, paths, features, self.n_outputs)

    def compute_jumps(self, paths: Paths) -> Jumps:
        return self._jump_buffer.collect_jumps(
            partial(layout.list_jumps, self._packed, paths), paths.path_count, self.value.shape[1]
        )

    def compute_coalition_values(self, paths: Paths, jumps: Jumps, ties: Ties, coalitions: Coalitions) -> Array:
        return coalition_values.compute_coalition_values(self._packed, paths, jumps, ties, coalitions, self.n_outputs)

    def find_single_split_columns(self) -> Array:
        is_numeric_split = self.left >= 0
        is_numeric_split[list(self.categories)] = False
        if self.is_missing_only is not None:
            is_numeric_split &= ~self.is_missing_only
        return single_splits.find_single_split_columns(
            self.column[is_numeric_split], self.threshold[is_numeric_split], self.n_inputs
        )

    def group_columns(self, source: Array, categorical: Array) -> Self:
        return replace(self, source=source, categorical=categorical)

    def bound_rounding_error(self, x: Matrix, noise: Matrix, eps: float, row: Array | None = None) -> Array:
        magnitudes = layout.predict_forest(self._packed._replace(value=np.abs(self._packed.value)), x, self.n_outputs)
        return eps * np.sqrt(len(self.roots) + 1) * (magnitudes + np.abs(self.bias))

    def drop_unused_columns(self) -> tuple[Self, Array]:
        """Return this forest restricted to the columns that it splits on, and the indices of those columns."""
        is_split = (self.left >= 0) & (self.column >= 0) & (self.column < self.n_inputs)
        used = np.flatnonzero(np.bincount(self.column[is_split], minlength=self.n_inputs))
        used = used if len(used) else np.zeros(1, int)
        new_index = np.zeros(self.n_inputs, np.int32)
        new_index[used] = np.arange(len(used))
        return replace(self, n_inputs=len(used), column=new_index[np.where(is_split, self.column, 0)]), used


def join_trees(sizes: Sequence[int] | Array, left: Array, right: Array, **fields: Any) -> Forest:
    """Build a forest from concatenated trees with `sizes` (trees,) nodes each.

    Each tree starts with its root, and `left` and `right` (nodes,) are relative to that root. `fields` are the
    remaining fields of `Forest`.
    """
    roots = np.cumsum(sizes, dtype=np.int64) - sizes
    offset = np.repeat(roots, sizes)
    return Forest(roots=roots, left=np.where(left < 0, -1, left + offset), right=right + offset, **fields)
