"""The type of object that holds a table's rows: a frame of some library, a series, an array or a sparse matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import iterate_columns
from unifiedig._ir import Array, Column, to_dense


@dataclass(frozen=True)
class Container:
    """Builds tables of one type from columns."""

    #: Column labels of a frame, or the name of a series. None for an array or a sparse matrix.
    labels: Any = None
    #: 1 for a series or a sequence of documents.
    ndim: int = 2
    has_object_dtype: bool = False
    sparse_type: type | None = None
    #: An empty frame with the library and dtypes to convert to, if that library is not pandas.
    foreign_frame: nw.DataFrame[Any] | None = None

    @classmethod
    def from_table(cls, table: Any, original: Any, names: Sequence[str] | None) -> Self:
        """Describe `original`, the user's object, of which `table` is the validated copy. `names` label an array."""
        if isinstance(table, pd.Series):
            return cls([table.name], ndim=1)
        if isinstance(table, pd.DataFrame):
            frame = nw.from_native(original, eager_only=True, pass_through=True)
            is_foreign = isinstance(frame, nw.DataFrame) and not isinstance(original, pd.DataFrame)
            return cls(table.columns, foreign_frame=frame.head(0) if is_foreign else None)
        if sparse.issparse(table):
            return cls(names, sparse_type=type(original.tocsr()))
        array = np.asarray(table)
        return cls(names, min(array.ndim, 2), array.dtype == object)

    def wrap_matrix(self, matrix: Array) -> Any:
        """Return `matrix`, (rows, columns) of one dtype, in this container."""
        if self.foreign_frame is not None or self.ndim == 1:
            return self.wrap_columns(list(matrix.T))
        if self.labels is not None:
            return pd.DataFrame(matrix, copy=False).set_axis(self.labels, axis=1)
        if self.sparse_type is not None:
            return self.sparse_type(matrix)
        return matrix.astype(object) if self.has_object_dtype else matrix

    def wrap_columns(self, columns: list[Any]) -> Any:
        """Return `columns`, NumPy or pandas arrays of equal length, in this container."""
        if self.labels is None:
            matrix = np.stack(columns, axis=1, dtype=object if self.has_object_dtype else None)
            return matrix[:, 0] if self.ndim == 1 else self.wrap_matrix(matrix)
        series = [pd.Series(column, dtype=column.dtype, copy=False) for column in columns]
        if self.ndim == 1:
            return series[0].rename(self.labels[0])
        frame = pd.concat(series, axis=1, ignore_index=True).set_axis(self.labels, axis=1)
        return frame if self.foreign_frame is None else _convert_frame(frame, self.foreign_frame)

    def copy_rows(self, original: Any, rows: slice, column_order: Array | None) -> Any:
        """Return a copy of `rows` of the user's object with its own dtypes; None if it is another type of container."""
        columns = slice(None) if column_order is None else column_order
        if self.foreign_frame is not None:
            if type(original) is not type(self.foreign_frame.to_native()):
                return None
            frame = nw.from_native(original, eager_only=True)[rows]
            return (frame if column_order is None else frame[:, column_order.tolist()]).to_native()
        if isinstance(original, pd.DataFrame):
            return None if self.labels is None else original.iloc[rows, columns].set_axis(self.labels, axis=1).copy()
        if sparse.issparse(original):
            is_same = self.sparse_type is not None and self.labels is None and original.ndim == 2
            return original.tocsr()[rows].copy() if is_same else None
        if type(original) is np.ndarray and original.dtype.kind in "biuf" and self.sparse_type is None:
            return self.wrap_matrix(np.atleast_2d(original)[rows].copy())
        return None


def split_columns(table: Any) -> list[Column]:
    """Return the columns of any container as NumPy or pandas arrays."""
    if isinstance(table, pd.Series):
        table = table.to_frame()
    elif not isinstance(table, pd.DataFrame):
        array = np.asarray(to_dense(table))
        table = array.reshape(len(array), -1)
    return list(iterate_columns(table))


def _convert_frame(frame: pd.DataFrame, template: nw.DataFrame[Any]) -> Any:
    """Return `frame` in the library of `template`, with its dtypes for the non-numeric columns."""
    backend = template.implementation

    def convert_column(name: str) -> nw.Series[Any]:
        column = frame[name]
        dtype = template.schema[name]
        if dtype.is_numeric() and column.dtype.kind in "iuf":
            series = nw.new_series(name, column.to_numpy(), backend=backend)
            return series.fill_nan(None) if column.hasnans else series
        values = column.astype(object).where(column.notna(), None).tolist()
        is_categorical = dtype in (nw.Categorical, nw.Enum)
        return nw.new_series(name, values, nw.String() if is_categorical else dtype, backend=backend).cast(dtype)

    return nw.from_dict({name: convert_column(name) for name in frame.columns}, backend=backend).to_native()
