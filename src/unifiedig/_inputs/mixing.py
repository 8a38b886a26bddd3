"""Builds tables in which each value comes from either a row or a baseline, without changing dtypes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import NUMERIC_KINDS, iterate_columns
from unifiedig._ir import Array, Matrix, Table
from unifiedig._ir.deletion import DeletionPoints

type TableMixer = Callable[[DeletionPoints], Table]


def create_table_mixer(rows: Table, baselines: Table, features: Array | None, *, keeps_zeros: bool) -> TableMixer:
    """Return a function from points to their table.

    Parameters
    ----------
    rows, baselines
        Tables in the model's column order, which `DeletionPoints.rows` and `DeletionPoints.baselines` index.
    features : ndarray of shape (columns,) or None
        The index in X of each column; None if the orders are equal.
    keeps_zeros : bool
        Whether a dense table that is mixed with a sparse one stores its zeros, since absent values may be missing.
    """
    if sparse.issparse(rows) or sparse.issparse(baselines):
        return partial(_mix_sparse, _to_sparse(rows, keeps_zeros), _to_sparse(baselines, keeps_zeros), features)
    frame = next((table for table in (rows, baselines) if isinstance(table, pd.DataFrame)), None)
    if frame is None:
        return partial(_mix_arrays, rows, _cast_if_lossless(baselines, rows.dtype), features)
    columns = list(map(_stack_columns, _split_columns(rows), _split_columns(baselines)))
    return partial(_mix_columns, columns, len(rows), frame.columns, features)


def _mix_arrays(rows: Array, baselines: Array, features: Array | None, points: DeletionPoints) -> Array:
    return np.where(points.build_mask(features), baselines[points.baselines], rows[points.rows])


def _mix_columns(
    columns: list[pd.Series], row_count: int, labels: pd.Index, features: Array | None, points: DeletionPoints
) -> pd.DataFrame:
    """Each of `columns` holds the values of the `row_count` rows, followed by those of the baselines."""
    indices = np.where(points.build_mask(features).T, row_count + points.baselines, points.rows)
    index = pd.RangeIndex(len(points.rows))
    mixed = {j: column.take(indices[j]).set_axis(index) for j, column in enumerate(columns)}
    return pd.DataFrame(mixed, copy=False).set_axis(labels, axis=1)


def _mix_sparse(rows: Matrix, baselines: Matrix, features: Array | None, points: DeletionPoints) -> Matrix:
    """Select stored entries, so that time does not depend on the column count and explicit zeros are kept."""
    parts = []
    for table, takes_deleted in (rows[points.rows], False), (baselines[points.baselines], True):
        entries = table.tocoo()
        is_deleted = points.is_deleted(entries.row, entries.col if features is None else features[entries.col])
        is_taken = is_deleted == takes_deleted
        parts.append((entries.data[is_taken], entries.row[is_taken], entries.col[is_taken]))
    values, row_indices, column_indices = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((values, (row_indices, column_indices)), shape=(len(points.rows), rows.shape[1]))


def _to_sparse(table: Table, keeps_zeros: bool) -> Matrix:
    if sparse.issparse(table):
        return sparse.csr_array(table)
    values = np.asarray(table)
    matrix = sparse.csr_array(np.ones(values.shape) if keeps_zeros else values)
    if keeps_zeros:
        matrix.data = values.ravel()
    return matrix


def _split_columns(table: Table) -> list[pd.Series]:
    columns = [pd.Series(column, dtype=column.dtype) for column in iterate_columns(table)]
    if isinstance(table, pd.DataFrame):
        return columns
    # An object array holds both text and numbers.
    inferred = [column.infer_objects() for column in columns]
    return [new if new.dtype.kind in NUMERIC_KINDS else old for old, new in zip(columns, inferred, strict=True)]


def _stack_columns(rows: pd.Series, baselines: pd.Series) -> pd.Series:
    """Concatenate two columns, in the dtype of `rows` if that can represent `baselines`."""
    dtype = rows.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        values = pd.Index(baselines.dropna().astype(object)).infer_objects()
        added = values[~values.isin(dtype.categories)].unique()
        rows = rows.cat.add_categories(added)
        baselines = baselines.astype(object).astype(rows.dtype)
    elif (
        isinstance(baselines.dtype, np.dtype) and baselines.dtype.kind in NUMERIC_KINDS and dtype.kind in NUMERIC_KINDS
    ):
        cast = _cast_if_lossless(baselines.to_numpy(), dtype)
        return pd.Series(np.concatenate([rows.to_numpy(), cast]))
    return pd.concat([rows, baselines], ignore_index=True)


def _cast_if_lossless(values: Array, dtype: Any) -> Array:
    if values.dtype.kind not in NUMERIC_KINDS or dtype.kind not in NUMERIC_KINDS:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype, copy=False)
    return cast if np.array_equal(cast, values, equal_nan=True) else values
