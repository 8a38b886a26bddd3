"""Reads the trees of a CatBoost model and the derived columns that they split on."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from unifiedig._adapters.catboost.categories import compute_statistic_bins, find_table_entries
from unifiedig._adapters.catboost.flatbuffers import CtrBase, SerializedModel
from unifiedig._inputs.category_codes import take_dense_columns
from unifiedig._ir import Array, Matrix, StepFunction, UnsupportedModelError
from unifiedig._solvers.trees.forest import Forest, compute_float32_threshold
from unifiedig._solvers.trees.oblivious.hashes import Combination
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees


class _Split(NamedTuple):
    column: int
    threshold: float
    missing_left: bool = True
    is_hash: bool = False


class SplitTable:
    """Represents each split as a test of one derived column, or as a statistic of a combination of tests.

    A derived column is a numeric feature, a category hash, a one-hot indicator or the bin of a single-feature
    CTR.
    """

    def __init__(self, serialized: SerializedModel) -> None:
        self._serialized = serialized
        self.source: list[int] = []
        self.tests: list[_Split] = []
        self.combinations: list[Combination] = []
        #: The index of each test, keyed by its feature and its border or category.
        self._test_indices: dict[tuple[Any, ...], int] = {}
        self._one_hot: list[tuple[int, int]] = []
        self._statistics: list[tuple[int, Array, Array]] = []
        self._add_feature_splits()
        # CatBoost indexes splits in this order: numeric borders, one-hot categories, CTR borders.
        feature_splits = [(test, 0, 0) for test in range(len(self.tests))]
        #: (splits, 3): signal, statistic and rank, as `ObliviousTrees` takes them.
        self.levels = np.array(feature_splits + self._add_statistics(), int).reshape(-1, 3)
        if not self.tests:
            self._add_test(self._add_column(0), np.inf)

    def _add_column(self, column_index: int) -> int:
        self.source.append(column_index)
        return len(self.source) - 1

    def _add_test(self, *fields: Any) -> int:
        self.tests.append(_Split(*fields))
        return len(self.tests) - 1

    def _add_feature_splits(self) -> None:
        for feature, column_index, borders, missing_left in self._serialized.numeric:
            column = self._add_column(column_index) if len(borders) else -1
            for border in borders.tolist():
                self._test_indices["border", feature, border] = self._add_test(column, border, missing_left)
        for feature, categories in self._serialized.one_hot.items():
            for category in categories:
                column = self._add_column(self._serialized.categorical[feature])
                self._one_hot.append((column, category))
                self._test_indices["category", feature, category] = self._add_test(column, 0.5)

    def _add_statistics(self) -> list[tuple[int, int, int]]:
        statistics = self._serialized.statistics
        indices_by_base = defaultdict(list)
        for index, statistic in enumerate(statistics):
            indices_by_base[statistic.base].append(index)
        levels = {}
        combined = dict[int, tuple[int, int]]()
        for base, indices in indices_by_base.items():
            table = self._serialized.tables[base]
            bins = np.column_stack([compute_statistic_bins(statistics[index], table) for index in indices])
            if len(base.categories) > 1 or base.borders or base.one_hot_splits:
                combined |= {index: (len(self.combinations), k) for k, index in enumerate(indices)}
                self.combinations.append(Combination(self._add_combination_tests(base), table.keys, bins))
                continue
            self._statistics.append((len(self.source), table.keys, bins))
            for index in indices:
                column = self._add_column(self._serialized.categorical[base.categories[0]])
                levels[index] = [(self._add_test(column, k + 0.5), 0, 0) for k in range(len(statistics[index].borders))]
        for index, (combination, k) in combined.items():
            levels[index] = [(len(self.tests) + combination, k, rank) for rank in range(len(statistics[index].borders))]
        return [level for index in range(len(statistics)) for level in levels[index]]

    def _add_combination_tests(self, base: CtrBase) -> list[int]:
        """Return the indices of a combination's tests in hashing order, adding hash tests as needed."""
        for feature in base.categories:
            if ("hash", feature) not in self._test_indices:
                column = self._add_column(self._serialized.categorical[feature])
                self._test_indices["hash", feature] = self._add_test(column, np.inf, True, True)
        keys: list[tuple[Any, ...]] = [("hash", feature) for feature in base.categories]
        keys += [("border", *split) for split in base.borders] + [("category", *split) for split in base.one_hot_splits]
        return [self._test_indices[key] for key in keys]

    def compute_columns(self, matrix: Matrix) -> Array:
        """Compute the derived columns from `matrix` (rows, features) of numeric values and category hashes."""
        values = take_dense_columns(matrix, np.array(self.source))
        if self._one_hot:
            columns, categories = np.array(self._one_hot).T
            values[:, columns] = values[:, columns] == categories
        for first, keys, bins in self._statistics:
            values[:, first : first + bins.shape[1]] = bins[find_table_entries(keys, values[:, first])]
        return values

    def get_test_fields(self, tests: Array | slice) -> dict[str, Any]:
        """Return the `StepFunction` constructor arguments that describe the selected `tests`."""
        column, threshold, missing_left, _ = (np.array(field)[tests] for field in zip(*self.tests, strict=True))
        return {
            "n_inputs": len(self.source),
            "column": column,
            "effective_threshold": compute_float32_threshold(threshold),
            "threshold": threshold,
            "missing_left": missing_left,
        }


def read_trees(serialized: SerializedModel, splits: SplitTable, scale: float, bias: Any) -> StepFunction:
    value = scale * serialized.value
    bias = np.zeros(value.shape[1]) + bias
    if not len(serialized.child_offsets):
        return ObliviousTrees(
            **splits.get_test_fields(slice(None)),
            bias=bias,
            is_hash=np.array([test.is_hash for test in splits.tests]),
            combinations=splits.combinations,
            depths=serialized.sizes,
            levels=splits.levels[serialized.splits],
            value=value,
        )
    if splits.combinations:
        raise UnsupportedModelError(
            "Combined category statistics are supported only in symmetric trees; set max_ctr_complexity=1."
        )
    # A node may hold both a split and one of its leaves, so each node's leaf gets a second node of its own.
    node_count = len(serialized.child_offsets)
    is_split = serialized.child_offsets.any(axis=1)
    left, right = np.where(
        is_split,
        np.arange(node_count)
        + np.where(serialized.child_offsets.T > 0, serialized.child_offsets.T.astype(int), node_count),
        -1,
    )
    tests = np.zeros(2 * node_count, int)
    tests[:node_count][is_split] = splits.levels[serialized.splits[is_split], 0]
    return Forest(
        **splits.get_test_fields(tests),
        bias=bias,
        roots=serialized.sizes.cumsum() - serialized.sizes,
        output=np.zeros(len(serialized.sizes), int),
        left=np.r_[left, np.full(node_count, -1)],
        right=np.r_[right, np.full(node_count, -1)],
        value=np.tile(value.take(serialized.leaves, axis=0, mode="clip"), (2, 1)),
    )
