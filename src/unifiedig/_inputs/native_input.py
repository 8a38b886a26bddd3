"""Prepares rows for a library with minimal conversion, so that the completeness check tests our encoding."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import (
    NUMERIC_KINDS,
    is_numeric,
    iterate_columns,
    to_float_array,
    to_float_column,
    to_float_matrix,
)
from unifiedig._ir import Column, Table

#: Maps a categorical column and its index to a column that the library accepts: the same object if possible.
type CategoryConverter = Callable[[Any, int], Any]


def to_native_input(table: Table, categories: Mapping[int, CategoryConverter] | None = None) -> Table:
    """Return `table`, converting only the columns that the library would reject.

    Libraries take a millisecond or more to parse a frame, so unambiguous numeric data is passed as an array.
    """
    if sparse.issparse(table):
        return sparse.csr_matrix(table, dtype=float)
    if categories:
        return _convert_columns(table, categories)
    return to_float_array(table) if is_numeric(table) else to_float_matrix(table, missing=True)


def _convert_columns(table: Table, categories: Mapping[int, CategoryConverter]) -> pd.DataFrame:
    frame = table.copy(deep=False) if isinstance(table, pd.DataFrame) else pd.DataFrame(table, dtype=table.dtype)
    for j, column in enumerate(list(iterate_columns(frame))):
        converted = categories.get(j, ensure_numeric)(column, j)
        if converted is not column:
            frame.isetitem(j, pd.Series(converted, frame.index, converted.dtype))
    return frame


def ensure_numeric(column: Column, column_index: int) -> Any:
    return column if column.dtype.kind in NUMERIC_KINDS else to_float_column(column, column_index)
