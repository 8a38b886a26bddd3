"""Column access and conversion for validated tables, shared with the adapters."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._ir import Array, ColumnError, Encoding, Matrix, Points, Table, to_dense

NUMERIC_KINDS = "biuf"
#: float32 represents every integer up to this magnitude exactly.
_MAX_EXACT_FLOAT32_INTEGER = 1 << 24
#: Up to this many columns, iterating over them is faster than `DataFrame.take`.
_MAX_ITERATED_COLUMNS = 32


def take_rows(table: Table, rows: Any) -> Table:
    return table.iloc[rows] if isinstance(table, pd.DataFrame) else table[rows]


def take_columns(table: Table, columns: Any) -> Table:
    return table.iloc[:, columns] if isinstance(table, pd.DataFrame) else table[:, columns]


def take_column_values(table: Table, columns: Array) -> Array:
    """Return `columns` of `table` as a dense array."""
    if not isinstance(table, pd.DataFrame):
        return to_dense(table[:, columns])
    if len(columns) and table.shape[1] <= _MAX_ITERATED_COLUMNS:
        arrays = list(iterate_columns(table))
        selected = [arrays[j] for j in columns]
        if all(isinstance(array, np.ndarray) for array in selected):
            return np.array(selected).T
    return table.take(columns, axis=1).to_numpy()


def is_numeric(table: Table) -> bool:
    """Return whether every column has a boolean, integer or float dtype."""
    return all(dtype.kind in NUMERIC_KINDS for dtype in get_dtypes(table))


def get_dtypes(table: Table) -> set[Any]:
    return set(list_dtypes(table)) if isinstance(table, pd.DataFrame) else {table.dtype}


def list_dtypes(frame: pd.DataFrame) -> list[Any]:
    """Return the dtype of each column."""
    # `DataFrame.dtypes` wraps the same array in a Series, which takes ten times as long.
    get_manager_dtypes = getattr(getattr(frame, "_mgr", None), "get_dtypes", None)
    dtypes: list[Any] = (get_manager_dtypes() if get_manager_dtypes else frame.dtypes).tolist()
    return dtypes


def iterate_columns(table: Table) -> Iterable[Any]:
    if not isinstance(table, pd.DataFrame):
        return table.T
    # Making a Series of each column takes longer than explaining a row.
    iter_arrays = getattr(table, "_iter_column_arrays", None)
    return iter_arrays() if iter_arrays else (column.array for _, column in table.items())


def has_large_integers(table: Table) -> bool:
    """Return whether `table` has integers that float32 would round. Libraries cast those at different stages."""
    if not any(dtype.kind in "iu" for dtype in get_dtypes(table)):
        return False
    if isinstance(table, pd.DataFrame):
        columns = [np.asarray(column) for column in iterate_columns(table) if column.dtype.kind in "iu"]
        table = np.concatenate(columns)
    return bool(table.max() > _MAX_EXACT_FLOAT32_INTEGER or table.min() < -_MAX_EXACT_FLOAT32_INTEGER)


def to_float_array(table: Table) -> Table:
    """Return a numeric `table` as a float array, or unchanged if it has integers that float32 would round."""
    if has_large_integers(table):
        return table
    float_dtype = np.float32 if np.result_type(*get_dtypes(table)) == np.float32 else float
    return table.to_numpy(float_dtype) if isinstance(table, pd.DataFrame) else table.astype(float_dtype, copy=False)


def to_float_column(values: Any, column_index: int) -> Array:
    """Return `values` as float64 with NaN for missing values. Errors report `column_index`."""
    values = np.asarray(values)
    if values.dtype.kind in NUMERIC_KINDS:
        return values.astype(float)
    objects = values if values.dtype == object else pd.Series(values).to_numpy(object)
    values = np.where(pd.isna(values), np.nan, objects)
    if any(not issubclass(kind, Number | np.bool_) or issubclass(kind, complex) for kind in set(map(type, values))):
        invalid_value = next(v for v in values if not isinstance(v, Number | np.bool_) or isinstance(v, complex))
        raise ColumnError(
            column_index, f"holds {invalid_value!r} where the model needs a real number; convert or encode it."
        )
    try:
        return values.astype(float)
    except OverflowError:
        raise ColumnError(column_index, "contains a number beyond the range of float64; replace it.") from None


def to_float_matrix(table: Table, *, missing: bool = False) -> Matrix:
    """Return `table` as float64, preserving sparsity. NaN raises `ColumnError` unless `missing` is True."""
    if sparse.issparse(table):
        matrix = sparse.csr_array(table, dtype=float)
    elif is_numeric(table):
        matrix = table.to_numpy(float) if isinstance(table, pd.DataFrame) else table.astype(float, copy=False)
    else:
        matrix = np.column_stack([to_float_column(column, j) for j, column in enumerate(iterate_columns(table))])
    if isinstance(matrix, np.ndarray) and np.isfinite(matrix).all():
        return matrix
    reject_entries(matrix, np.isinf, "holds an infinite value, which cannot be interpolated; replace it.")
    if not missing:
        reject_entries(
            matrix, np.isnan, "holds a missing value (NaN), which this model cannot take; impute or drop it."
        )
    return matrix


def reject_entries(matrix: Matrix, is_invalid: Callable[[Array], Array], problem: str) -> None:
    """Raise `ColumnError` with the message `problem` for a column in which `is_invalid` is true."""
    invalid_mask = is_invalid(matrix.data if sparse.issparse(matrix) else matrix)
    if invalid_mask.any():
        column = matrix.indices[invalid_mask.argmax()] if sparse.issparse(matrix) else invalid_mask.any(axis=0).argmax()
        raise ColumnError(int(column), problem)


def build_identity_encoding(n_features: int, *, missing: bool = False, keeps_sparse: bool = True) -> Encoding:
    """Build the encoding of a model that takes numeric columns unchanged."""

    def apply(table: Table) -> Points:
        values = to_float_matrix(table, missing=missing)
        return Points(values if keeps_sparse else to_dense(values))

    return Encoding(apply, np.arange(n_features), np.zeros(n_features, bool))


def apply_column_names(table: Table, names: Sequence[str] | None) -> Table:
    """Return `table` as a frame with the fitted column `names`; unchanged if it is sparse or `names` is None."""
    if names is None or sparse.issparse(table):
        return table
    if isinstance(table, pd.DataFrame):
        return table.set_axis(list(names), axis=1)
    return pd.DataFrame(table, columns=list(names), copy=False).infer_objects()
