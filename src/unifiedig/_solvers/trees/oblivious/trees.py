"""Oblivious trees whose splits may depend on several columns at once, as CatBoost's target statistics do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from unifiedig._ir import Array, Jumps, Matrix, Paths, StepFunction, Ties
from unifiedig._ir.coalitions import Coalitions
from unifiedig._solvers.shapley import compute_shapley_weights
from unifiedig._solvers.trees.dense.crossings import can_fill_blocks
from unifiedig._solvers.trees.endpoints import PathEndpoints, build_path_endpoints
from unifiedig._solvers.trees.jump_buffer import JumpBuffer
from unifiedig._solvers.trees.oblivious import coalition_values, sweep
from unifiedig._solvers.trees.oblivious.dense.attribution import attribute_dense_trees
from unifiedig._solvers.trees.oblivious.dense.packing import DenseTrees, is_dense_kernel_faster, pack_dense_trees
from unifiedig._solvers.trees.oblivious.hashes import Combination, pack_statistics
from unifiedig._solvers.trees.oblivious.packet import MAX_TREE_BITS, PackedTrees
from unifiedig._solvers.trees.single_splits import find_single_split_columns

_TEST_DTYPE = np.dtype(
    [("effective_threshold", "f8"), ("threshold", "f8"), ("column", "i4"), ("missing_left", "?"), ("is_hash", "?")],
    align=True,
)


@dataclass(frozen=True, eq=False)
class ObliviousTrees(StepFunction):
    """A sum of trees plus a bias. The nodes at one level of a tree share a split, one bit of the leaf index.

    A test's result is 0 when ``x <= effective_threshold`` and 1 otherwise, as in `Forest`, or x itself where it
    `is_hash`. A level reads a signal: a test, or a combination, numbered after the tests. Its bit is set when the
    test's result, or one of the combination's statistics, exceeds its rank.
    """

    n_inputs: int
    bias: Array  # (n_outputs,)
    column: Array  # (tests,)
    effective_threshold: Array  # (tests,)
    threshold: Array  # (tests,)
    missing_left: Array  # (tests,)
    is_hash: Array  # (tests,)
    combinations: Sequence[Combination]
    depths: Array  # (trees,)
    levels: Array  # (levels, 3): signal, statistic and rank, each tree's lowest bit first
    value: Array  # (leaves, n_outputs)
    #: Set by `group_columns`.
    source: Array | None = None
    categorical: Array | None = None

    @property
    def n_outputs(self) -> int:  # type: ignore[override]
        return len(self.bias)

    @property
    def cost(self) -> float:  # type: ignore[override]
        return float(len(self.column) + len(self.depths))

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return sweep.predict_rows(self._packed, np.array(x, float, order="C")) + self.bias

    def group_columns(self, source: Array, categorical: Array) -> Self:
        return replace(self, source=source, categorical=categorical)

    def attribute(self, paths: Paths) -> Array:
        if not can_fill_blocks(paths) or not self.uses_dense_kernel:
            return paths.reduce(sweep.attribute_paths(self._packed, self._build_endpoints(paths)))
        switch_codes = paths.compute_switch_codes(self._is_categorical, self._has_single_split)
        return attribute_dense_trees(self._dense_trees, paths, switch_codes)

    def compute_jumps(self, paths: Paths) -> Jumps:
        fill = partial(sweep.list_jumps, self._packed, self._build_endpoints(paths))
        return self._jump_buffer.collect_jumps(fill, paths.path_count, self.n_outputs)

    def compute_coalition_values(self, paths: Paths, jumps: Jumps, ties: Ties, coalitions: Coalitions) -> Array:
        return coalition_values.compute_coalition_values(
            self._packed, self._build_endpoints(paths), jumps.node_index, ties, coalitions
        )

    def bound_rounding_error(self, x: Matrix, noise: Matrix, eps: float, row: Array | None = None) -> Array:
        magnitudes = sweep.predict_rows(self._packed._replace(value=np.abs(self.value)), np.array(x, float, order="C"))
        return eps * np.sqrt(len(self.depths) + 1) * (magnitudes + np.abs(self.bias))

    def find_single_split_columns(self) -> Array:
        return self._has_single_split

    def _build_endpoints(self, paths: Paths) -> PathEndpoints:
        return build_path_endpoints(paths, self._is_categorical, self._has_single_split)

    @cached_property
    def _is_categorical(self) -> Array:
        categorical = np.zeros(self.n_inputs, bool) if self.categorical is None else self.categorical.copy()
        categorical[self.column[self.is_hash]] = True
        return categorical

    @cached_property
    def uses_dense_kernel(self) -> bool:
        """Whether paths from shared baselines run in the dense kernel, and not in that of `sweep`."""
        return is_dense_kernel_faster(self._packed, self._is_categorical | self._has_single_split)

    @cached_property
    def _dense_trees(self) -> DenseTrees:
        return pack_dense_trees(self._packed, self._is_categorical)

    @cached_property
    def _jump_buffer(self) -> JumpBuffer:
        return JumpBuffer(len(self.column))

    @cached_property
    def _has_single_split(self) -> Array:
        return find_single_split_columns(self.column, self.threshold, self.n_inputs)

    @cached_property
    def _packed(self) -> PackedTrees:
        tests = np.zeros(len(self.column), _TEST_DTYPE)
        for name in ("effective_threshold", "threshold", "column", "missing_left", "is_hash"):
            tests[name] = getattr(self, name)
        signal, statistic, rank = self.levels.T
        tree = np.arange(len(self.depths)).repeat(self.depths)
        is_plain_test = signal < len(tests)
        bit = 1 << (np.arange(len(tree)) - _compute_offsets(self.depths)[tree])
        combination = signal[~is_plain_test] - len(tests)
        slots, member_bits = self._add_combination_slots(
            np.c_[tree, signal, bit][is_plain_test], tree[~is_plain_test], combination
        )
        statistics = pack_statistics(self.combinations)
        n_slots, n_lookups = (
            np.bincount(tree_indices, minlength=len(self.depths))
            for tree_indices in (slots[:, 0], tree[~is_plain_test])
        )
        trees = _build_records(
            first_leaf=_compute_offsets(1 << self.depths),
            leaf_bits=(1 << self.depths) - 1,
            first_slot=_compute_offsets(n_slots),
            n_slots=n_slots,
            first_lookup=_compute_offsets(n_lookups),
            n_lookups=n_lookups,
        )
        lookups = _build_records(
            combination=combination,
            statistic=statistic[~is_plain_test],
            rank=rank[~is_plain_test],
            bit=bit[~is_plain_test],
            first_member=_compute_offsets(statistics.combinations["size"][combination]),
        )
        value = np.array(self.value, float, order="C")
        shapley_weights = compute_shapley_weights(MAX_TREE_BITS + 1)
        return PackedTrees(
            tests, trees, self._build_slot_records(*slots.T), lookups, member_bits, statistics, value, shapley_weights
        )

    def _add_combination_slots(self, slots: Array, trees: Array, combinations: Array) -> tuple[Array, Array]:
        """Extend `slots` (rows of tree, test, bit) with the tests that a tree reads only through combinations.

        `trees` and `combinations` have shape (lookups,). Also return the concatenated bits of each lookup's tests.
        """
        bits = {(tree, test): bit for tree, test, bit in slots[np.isin(slots[:, 0], trees)].tolist()}
        n_bits = self.depths.tolist()
        added = []
        member_bits = []
        for tree, combination in zip(trees.tolist(), combinations.tolist(), strict=True):
            for test in self.combinations[combination].tests:
                if (tree, test) not in bits:
                    bits[tree, test] = 1 << n_bits[tree]
                    added.append((tree, test, bits[tree, test]))
                    n_bits[tree] += 1
                member_bits.append(bits[tree, test])
        if max(n_bits, default=0) > MAX_TREE_BITS:
            raise ValueError(
                f"model contains a CatBoost tree that depends on {max(n_bits)} splits and categories; "
                f"expected at most {MAX_TREE_BITS}. Refit with a smaller depth or max_ctr_complexity."
            )
        slots = np.vstack([slots, *added])
        return slots[np.argsort(slots[:, 0], kind="stable")], np.array(member_bits, np.int32)

    def _build_slot_records(self, tree: Array, test: Array, bit: Array) -> Array:
        feature = self.column[test] if self.source is None else self.source[self.column[test]]
        group = np.unique(feature * len(self.depths) + tree, return_inverse=True)[1]
        return _build_records(test=test, bit=bit, feature_mask=np.bincount(group, bit)[group])


def _compute_offsets(sizes: Array) -> Array:
    return sizes.cumsum() - sizes


def _build_records(**fields: Array) -> Array:
    return np.column_stack([*fields.values()]).astype(np.int32).ravel().view([(name, "i4") for name in fields])
