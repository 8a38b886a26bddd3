"""Selects, concatenates and compares the rows of any container that custom code takes or returns."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import NUMERIC_KINDS
from unifiedig._ir import Array
from unifiedig._ir.arrays import sample_indices

#: The input or output of custom code, with one entry per row: a frame, series, array, sparse matrix or list.
Rows = Any

#: The maximum number of rows that a check samples from a table.
_SAMPLE_SIZE = 64
#: Tolerances for one row evaluated in different batches, relative to a column's range and to its magnitude.
#: Single precision rounds differently in batches of different sizes.
_RANGE_RTOL = 1e-4
_MAGNITUDE_RTOL = 1e-5


def count_rows(table: Rows) -> int:
    return table.shape[0] if sparse.issparse(table) else len(table)


def sample_rows(table: Rows) -> Rows:
    """Return a copy of at most `_SAMPLE_SIZE` evenly spaced rows."""
    return select_rows(table, sample_indices(count_rows(table), _SAMPLE_SIZE))


def select_rows(table: Rows, indices: Array) -> Rows:
    if isinstance(table, pd.DataFrame | pd.Series):
        return _deduplicate_index(table.iloc[indices])
    if isinstance(table, list):
        return [table[index] for index in indices]
    return table.tocsr()[indices] if sparse.issparse(table) else np.asarray(table)[indices]


def concatenate_rows(top: Rows, bottom: Rows) -> Rows:
    """Return the rows of `top` and then `bottom`, in the container type of `bottom`."""
    if isinstance(bottom, pd.DataFrame | pd.Series):
        return _deduplicate_index(pd.concat(_unify_categories(_convert_to_pandas(bottom, top), bottom)))
    if sparse.issparse(bottom):
        return sparse.vstack([sparse.csr_array(top), bottom], format="csr")
    if isinstance(bottom, list):
        return [*top, *bottom]
    return np.concatenate([top.toarray() if sparse.issparse(top) else np.asarray(top), bottom])


def _unify_categories(top: Rows, bottom: Rows) -> list[Rows]:
    """Give both tables the union of their categories, since `pd.concat` otherwise drops the categorical dtype."""
    if bottom.ndim == 1 or not top.columns.equals(bottom.columns):
        return [top, bottom]
    dtypes = {}
    for name, top_dtype, bottom_dtype in zip(bottom.columns, top.dtypes, bottom.dtypes, strict=True):
        is_categorical = isinstance(top_dtype, pd.CategoricalDtype) and isinstance(bottom_dtype, pd.CategoricalDtype)
        if is_categorical and top_dtype != bottom_dtype:
            categories = top_dtype.categories.union(bottom_dtype.categories, sort=False)
            dtypes[name] = pd.CategoricalDtype(categories, top_dtype.ordered)
    return [top.astype(dtypes), bottom.astype(dtypes)] if dtypes else [top, bottom]


def _convert_to_pandas(template: pd.DataFrame | pd.Series, table: Rows) -> pd.DataFrame | pd.Series:
    if isinstance(table, pd.DataFrame | pd.Series):
        return table
    values = table.toarray() if sparse.issparse(table) else table
    if template.ndim == 1:
        return pd.Series(values, name=template.name)
    return pd.DataFrame(values, columns=template.columns)


def _deduplicate_index(table: pd.DataFrame | pd.Series) -> pd.DataFrame | pd.Series:
    """Reset an integer index with duplicates, since code may align on it. Other labels, such as dates, are kept."""
    has_duplicates = table.index.dtype.kind in "iu" and table.index.has_duplicates
    return table.reset_index(drop=True) if has_duplicates else table


def split_numeric_columns(table: Rows) -> tuple[Array, Array, Array]:
    """Return a dense table's numeric columns as float64, its other columns, and the mask of the numeric ones."""
    if not isinstance(table, pd.DataFrame | pd.Series):
        table = np.asarray(table).reshape(count_rows(table), -1)
        if table.dtype.kind in NUMERIC_KINDS:
            return table.astype(float), np.empty((len(table), 0), object), np.ones(table.shape[1], bool)
    frame = pd.DataFrame(table).infer_objects()
    is_number = np.array([dtype.kind in NUMERIC_KINDS for dtype in frame.dtypes.to_numpy()], bool)
    if is_number.all():
        return frame.to_numpy(float, na_value=np.nan), np.empty((len(frame), 0), object), is_number
    numbers = frame.iloc[:, is_number].to_numpy(float, na_value=np.nan)
    return numbers, frame.iloc[:, ~is_number].to_numpy(object), is_number


def match_rows(subset: Rows, full_table: Rows, indices: Array) -> bool:
    """Return whether `subset` equals the rows `indices` of `full_table`, up to rounding."""
    if np.shape(subset) != (len(indices), *np.shape(full_table)[1:]):
        return False
    if sparse.issparse(subset) or sparse.issparse(full_table):
        subset, full_table = (sparse.csr_array(table, dtype=float) for table in (subset, full_table))
        return not (abs(subset - full_table[indices]) > _RANGE_RTOL * abs(full_table).max()).nnz

    subset_numbers, subset_objects, subset_is_numeric = split_numeric_columns(subset)
    numbers, objects, is_numeric = split_numeric_columns(full_table)
    if not np.array_equal(subset_is_numeric, is_numeric):
        # A text column with only missing values is inferred to be numeric.
        expected = np.asarray(full_table, object).reshape(count_rows(full_table), -1)[indices]
        return _match_objects(np.asarray(subset, object).reshape(expected.shape), expected)
    finite = np.where(np.isfinite(numbers), numbers, 0)
    tolerance = _RANGE_RTOL * np.ptp(finite, axis=0) + _MAGNITUDE_RTOL * np.abs(finite).max(axis=0)
    is_close = np.isclose(subset_numbers, numbers[indices], rtol=0, atol=tolerance, equal_nan=True)
    return bool(is_close.all()) and _match_objects(subset_objects, objects[indices])


def _match_objects(first: Array, second: Array) -> bool:
    is_missing = pd.isna(first)
    return np.array_equal(is_missing, pd.isna(second)) and bool(np.all(first[~is_missing] == second[~is_missing]))
