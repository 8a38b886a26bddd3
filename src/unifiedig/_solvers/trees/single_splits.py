"""Find the columns that a model splits at only one threshold. Binary values in these columns tie."""

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.kernels import kernel

#: Libraries use a threshold of at least this magnitude to separate missing from non-missing values.
_MIN_MISSING_ONLY_THRESHOLD = 1e36


def find_single_split_columns(column: Array, threshold: Array, n_columns: int) -> Array:
    """Return the mask (n_columns,) of columns with exactly one distinct threshold, ignoring missing-only splits.

    `column` and `threshold` have shape (splits,).
    """
    min_threshold = np.full(n_columns, np.inf)
    max_threshold = np.full(n_columns, -np.inf)
    _update_threshold_ranges(
        column.astype(np.int64, copy=False), threshold.astype(float, copy=False), min_threshold, max_threshold
    )
    return min_threshold == max_threshold


@kernel(_nrt=False)
def _update_threshold_ranges(column: Array, threshold: Array, min_threshold: Array, max_threshold: Array) -> None:
    for i in range(len(column)):
        if abs(threshold[i]) < _MIN_MISSING_ONLY_THRESHOLD:
            min_threshold[column[i]] = min(min_threshold[column[i]], threshold[i])
            max_threshold[column[i]] = max(max_threshold[column[i]], threshold[i])
