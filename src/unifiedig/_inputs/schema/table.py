"""The column types and the container of a table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from unifiedig._inputs.schema.column_types import CategoricalColumn, NumericColumn
from unifiedig._inputs.schema.container import Container, split_columns
from unifiedig._ir import Array, Column

_NUMERIC_INFERRED_TYPES = ("integer", "floating", "mixed-integer-float")


@dataclass(frozen=True)
class TableSchema:
    """Encodes rows as a float64 matrix, and decodes such a matrix to rows that user code can be called on."""

    columns: tuple[NumericColumn | CategoricalColumn, ...]
    container: Container

    @classmethod
    def from_table(
        cls, table: Any, categorical: Collection[int] = (), *, original: Any = None, names: Sequence[str] | None = None
    ) -> Self:
        """Infer a schema that can encode `table`.

        Parameters
        ----------
        table : DataFrame, Series, array of one or two axes, list or sparse matrix
        categorical : collection of int
            Indices of numeric columns to treat as categorical. Non-numeric and boolean columns always are.
        original : optional
            The user's object, if `table` is a validated copy of it. Decoded rows have its library and dtypes.
        names : sequence of str, optional
            Column labels with which an array is decoded as a DataFrame.
        """
        original = table if original is None else original
        columns = split_columns(table)
        dtypes = [column.dtype for column in columns]
        if isinstance(original, pd.DataFrame) and original is not table:
            dtypes = [getattr(dtype, "subtype", dtype) for dtype in original.dtypes[table.columns]]
        column_types = tuple(
            _infer_column_type(column, dtype, index in categorical)
            for index, (column, dtype) in enumerate(zip(columns, dtypes, strict=True))
        )
        return cls(column_types, Container.from_table(table, original, names)).extend(table)

    @cached_property
    def is_categorical(self) -> Array:
        """(columns,) bool."""
        return np.array([isinstance(column, CategoricalColumn) for column in self.columns], bool)

    @cached_property
    def is_integer(self) -> Array:
        """(columns,) True for the numeric columns with an integer dtype."""
        return np.array([column.dtype.kind in "iu" for column in self.columns], bool) & ~self.is_categorical

    def extend(self, table: Any) -> Self:
        """Return a schema that can also encode the categories of `table`. Existing codes are unchanged."""
        if not self.is_categorical.any():
            return self
        pairs = zip(self.columns, split_columns(table), strict=True)
        return replace(self, columns=tuple(column_type.extend(column) for column_type, column in pairs))

    def round_columns(self, is_rounded: Array) -> Self:
        """Return a schema that decodes the numeric columns in the mask `is_rounded` as integers, and no others."""
        columns = list(self.columns)
        for index in np.flatnonzero(~self.is_categorical):
            dtype = columns[index].dtype
            if is_rounded[index] and not self.is_integer[index]:
                dtype = np.dtype(np.int64)
            columns[index] = NumericColumn(dtype, bool(is_rounded[index]))
        return replace(self, columns=tuple(columns))

    def encode(self, table: Any) -> Array:
        """Return (rows, columns) float64: numbers, NaN where they are missing, and category codes."""
        pairs = enumerate(zip(self.columns, split_columns(table), strict=True))
        return np.column_stack([column_type.encode(column, index) for index, (column_type, column) in pairs])

    def can_represent(self, points: Array) -> Array:
        """Return (rows, columns) bool: False where a rounded column holds a fraction or a missing value."""
        pairs = zip(self.columns, points.T, strict=True)
        return np.column_stack([column_type.can_represent(values) for column_type, values in pairs])

    def decode(self, points: Array) -> Any:
        """Return the rows for `points`, (rows, columns). They share no memory with it, so user code may modify them."""
        if self._uniform_float_dtype is not None:
            return self.container.wrap_matrix(points.astype(self._uniform_float_dtype))
        pairs = zip(self.columns, points.T.copy(), strict=True)
        return self.container.wrap_columns([column_type.decode(values) for column_type, values in pairs])

    @cached_property
    def _uniform_float_dtype(self) -> Any:
        """The NumPy float dtype to which all columns are decoded, or None."""
        if not all(isinstance(column, NumericColumn) for column in self.columns):
            return None
        dtype, *others = {column.decode(np.empty(0)).dtype for column in set(self.columns)}
        return dtype if not others and isinstance(dtype, np.dtype) and dtype.kind == "f" else None


def _infer_column_type(column: Column, dtype: Any, is_categorical: bool) -> NumericColumn | CategoricalColumn:
    """A column with only missing values shows no type and switches on every path, so it is categorical."""
    inferred = pd.api.types.infer_dtype(column)
    if is_categorical or inferred not in _NUMERIC_INFERRED_TYPES or pd.isna(column).all():
        return CategoricalColumn(dtype)
    is_integer_object = dtype == np.dtype(object) and inferred == "integer" and not pd.isna(column).any()
    return NumericColumn(np.dtype(np.int64) if is_integer_object else dtype)
