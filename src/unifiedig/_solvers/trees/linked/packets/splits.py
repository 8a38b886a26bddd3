"""The distinct splits of a model, grouped by column."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._ir.arrays import find_distinct_keys

#: A column's *tests* are `first_test` to `last_test`: its thresholds in ascending order, and last one that stands for
#: all its categorical splits. Its *conditions* are ``x <= threshold`` at the index of each test, and "x is missing" at
#: `missing_condition`. Then follow ``x == code`` for each of `category_count` codes, and "x is another number".
_COLUMN_DTYPE = np.dtype(
    [(name, "i8") for name in ("index", "feature", "first_test", "last_test", "missing_condition", "category_count")]
)


class SplitTable(NamedTuple):
    columns: Array  # records of `_COLUMN_DTYPE` for the columns that have a split, sorted by feature
    effective_threshold: Array  # (tests,)
    threshold: Array  # (tests,)
    feature: Array  # (tests,) int32: the first column of the feature
    condition_count: int


def build_split_table(
    column: Array, effective_threshold: Array, threshold: Array, category_count: Array, source: Array
) -> tuple[SplitTable, Array, Array]:
    """Return the table, each split's test, and each split's record in `SplitTable.columns`.

    The first four parameters have shape (splits,). `category_count` is one more than the largest code of a categorical
    split, and zero for a numeric split. `source` (columns,) is each column's feature.
    """
    _, first_column, source_index = np.unique(source, return_index=True, return_inverse=True)
    feature = first_column[source_index]
    used = np.unique(column)
    used = used[np.argsort(feature[used], kind="stable")]
    position = np.zeros(len(source), int)
    position[used] = np.arange(len(used))
    split_position = position[column]

    # The test for a column's categorical splits sorts last. One is appended for every column.
    is_categorical = np.r_[category_count > 0, np.ones(len(used), bool)]
    thresholds = np.pad([threshold, effective_threshold], ((0, 0), (0, len(used))))
    keys = np.vstack([np.where(is_categorical, 0, thresholds), is_categorical, np.r_[split_position, position[used]]])
    first_indices, test = find_distinct_keys(keys)
    test_threshold, test_effective_threshold, _, test_position = np.ascontiguousarray(keys[:, first_indices])

    columns = np.zeros(len(used), _COLUMN_DTYPE)
    columns["index"] = used
    columns["feature"] = feature[used]
    columns["last_test"] = test[len(column) :]
    columns["first_test"][1:] = columns["last_test"][:-1] + 1
    np.maximum.at(columns["category_count"], split_position, category_count)
    condition_bounds = len(test_position) + np.r_[0, (columns["category_count"] + 2).cumsum()]
    columns["missing_condition"] = condition_bounds[:-1]
    test_feature = columns["feature"][test_position.astype(int)].astype(np.int32)
    table = SplitTable(columns, test_effective_threshold, test_threshold, test_feature, int(condition_bounds[-1]))
    return table, test[: len(column)], columns[split_position]
