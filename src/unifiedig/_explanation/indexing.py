"""Resolves the key of ``explanation[key]`` to row indices."""

from typing import Any

import numpy as np
import pandas as pd

from unifiedig._explanation.record import ExplanationRecord
from unifiedig._inputs.alignment import align_rows
from unifiedig._ir import Array, format_names


def resolve_row_key(record: ExplanationRecord, key: Any) -> Array:
    """Return the indices of the rows that `key` selects, shape (selected rows,)."""
    if isinstance(key, tuple | str | pd.DataFrame):
        raise IndexError(
            f"An Explanation is indexed by row only, but got a {type(key).__name__}; select columns from values or "
            "to_frame()."
        )
    if isinstance(key, pd.Series):
        key = _resolve_series(record, key)
    elif isinstance(key, pd.Index) and not pd.api.types.is_bool_dtype(key):
        return _find_labels(record.row_labels, key)
    return np.atleast_1d(pd.RangeIndex(record.row_count)[key])


def _resolve_series(record: ExplanationRecord, key: pd.Series) -> Array:
    """Convert a boolean Series to a mask in the order of the rows, or an integer Series to row indices."""
    labels = record.row_labels
    if pd.api.types.infer_dtype(key) != "boolean":
        if not labels.equals(pd.RangeIndex(record.row_count)):
            raise ValueError(
                f"The row selection is a Series of dtype {key.dtype}, which could hold labels or positions; expected "
                "booleans. Pass pandas.Index(series) to select by label, or series.to_numpy() to select by position."
            )
        return key.to_numpy()
    if record.index is None and not key.index.equals(labels):
        raise ValueError(
            "The mask has index labels, but X had none to match them with. Pass mask.to_numpy() to match by position."
        )
    return align_rows(key, labels, "The mask", "the explanation").to_numpy(bool, na_value=False)


def _find_labels(labels: pd.Index, key: pd.Index) -> Array:
    """Return the indices of all rows with the labels in `key`, as `DataFrame.loc` selects them."""
    if isinstance(key, pd.MultiIndex) and key.names != labels.names and set(key.names) == set(labels.names):
        key = key.reorder_levels(labels.names)
    indices = labels.get_indexer_for(key)
    if (indices < 0).any():
        raise ValueError(
            f"The explanation has no rows with the index labels "
            f"{format_names(key.difference(labels, sort=False).tolist())}. "
            "Pass labels of X, or a list to select by position."
        )
    return indices
