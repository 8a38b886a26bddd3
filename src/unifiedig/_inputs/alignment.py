"""Aligns pandas objects with a set of rows by index label."""

from typing import Any

import numpy as np
import pandas as pd

from unifiedig._ir import Array, format_names


def find_row_indices(labels: pd.Index, expected: pd.Index, argument: str, owner: str) -> Array:
    """Return the index in `labels` of each label of `expected`.

    Parameters
    ----------
    labels : pandas.Index
        The row labels of the argument. It may have labels that `expected` lacks.
    expected : pandas.Index of shape (row_count,)
        The row labels to match.
    argument, owner : str
        The names that error messages use for the objects that have `labels` and `expected`.

    Returns
    -------
    ndarray of shape (row_count,)

    Raises
    ------
    ValueError
        If an expected label is missing, or if `labels` has duplicates and differs from `expected`.
    """
    labels = reorder_levels(labels, expected)
    if labels.equals(expected):
        return np.arange(len(expected))

    hint = f"Give it the same index as {owner}, or pass an array to match by position."
    if labels.nlevels != expected.nlevels:
        raise ValueError(
            f"{argument} has {labels.nlevels} index levels; expected {expected.nlevels}, as in {owner}. {hint}"
        )
    if not labels.is_unique:
        duplicates = labels[labels.duplicated()].unique().tolist()
        raise ValueError(
            f"{argument} has the duplicate index labels {format_names(duplicates)}, so it cannot be matched by "
            "label to "
            f"the different index of {owner}. {hint}"
        )
    indices = labels.get_indexer(expected)
    if (indices < 0).any():
        missing = expected[indices < 0].unique().tolist()
        raise ValueError(f"{argument} is missing the index labels {format_names(missing)} of {owner}. {hint}")
    return indices


def align_rows(value: Any, expected: pd.Index | None, argument: str, owner: str) -> Any:
    """Return the rows of a Series or DataFrame in the order of `expected`; see `find_row_indices`.

    Any other `value` is returned unchanged, as is every value if `expected` is None because the rows have no labels.
    """
    if expected is None or not isinstance(value, pd.Series | pd.DataFrame):
        return value
    return value.take(find_row_indices(value.index, expected, argument, owner)).set_axis(expected)


def reorder_levels(labels: pd.Index, expected: pd.Index) -> pd.Index:
    """Put the named levels of a MultiIndex in the order that `expected` has."""
    names = set(labels.names)
    has_unique_names = len(names) == labels.nlevels == expected.nlevels and None not in names
    if isinstance(labels, pd.MultiIndex) and has_unique_names and names == set(expected.names):
        return labels.reorder_levels(expected.names)
    return labels
