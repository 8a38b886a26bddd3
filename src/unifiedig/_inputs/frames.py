"""Converts user input to a private table in the model's column order."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._inputs.columns import NUMERIC_KINDS, iterate_columns, list_dtypes
from unifiedig._inputs.records import convert_json_record, convert_records
from unifiedig._ir import Array, Table
from unifiedig._ir.errors import format_names
from unifiedig._ir.model import MissingMarker


def to_table(data: Any, argument: str, *, documents: bool = False) -> Table:
    """Return a 2-D copy of `data` with NumPy or category dtypes, and NaN or None for missing values.

    1-D input is one row, or one column of texts if `documents` is True. `argument` names `data` in error messages.
    """
    if not documents:
        if (record := convert_json_record(data)) is not None:
            return record
        data = convert_records(data, argument)
    elif isinstance(data, pd.Series):
        data = data.to_frame(0)
    if sparse.issparse(data):
        table = sparse.csr_array(data.reshape(1, -1) if data.ndim == 1 else data, copy=True)
        table.sum_duplicates()
    elif isinstance(data, pd.DataFrame):
        table = _normalize_frame(data)
    elif isinstance(data, np.ndarray | list):
        table = _normalize_array(data, argument, documents)
    elif isinstance(frame := nw.from_native(data, pass_through=True), nw.DataFrame):
        table = _normalize_frame(_from_narwhals(frame))
    elif isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{argument} is a lazy frame; collect it first, or use unifiedig.dask.explain.")
    else:
        table = _normalize_array(data, argument, documents)
    if 0 in table.shape:
        raise ValueError(f"{argument} is empty, with shape {table.shape}; pass at least one row.")
    return table


def _from_narwhals(frame: nw.DataFrame[Any]) -> pd.DataFrame:
    def convert_series(series: nw.Series[Any]) -> Any:
        if series.dtype == nw.Enum:
            return pd.Categorical(series.cast(nw.String).to_numpy(), series.cat.get_categories().to_list())
        if series.dtype != nw.Categorical:
            return series.to_numpy()
        # The codes of a polars Categorical depend on what else the process has seen, so it counts as text.
        return series.cast(nw.String).to_numpy() if series.implementation.is_polars() else series.to_pandas().array

    columns = {name: convert_series(frame[name]) for name in frame.columns}
    # With an inferred string dtype, pandas would replace None by NaN.
    return pd.DataFrame(
        {
            name: pd.Series(column, dtype=object if column.dtype == object else None, copy=False)
            for name, column in columns.items()
        }
    )


def _normalize_frame(frame: pd.DataFrame) -> pd.DataFrame:
    table = frame.copy()
    for j, dtype in enumerate(list_dtypes(frame)):
        is_numpy_numeric = isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS
        if not (is_numpy_numeric or isinstance(dtype, pd.CategoricalDtype) or dtype.kind in "cmM"):
            table.isetitem(j, _normalize_column(table.iloc[:, j]))
    return table


def _normalize_column(column: pd.Series) -> Any:
    dtype = column.dtype
    if isinstance(dtype, pd.SparseDtype):
        return column.to_numpy()
    if dtype.kind not in NUMERIC_KINDS:
        return pd.Series(
            _normalize_missing_values(column.to_numpy(object, copy=True)), index=column.index, dtype=object, copy=False
        )
    if dtype.kind == "f" or not column.hasnans:
        return column.to_numpy(dtype.numpy_dtype, **({"na_value": np.nan} if dtype.kind == "f" else {}))
    return column.to_numpy(float, na_value=np.nan)


def _normalize_missing_values(values: Array) -> Array:
    """Replace missing markers with NaN in place, except None, which a model may treat as a category."""
    is_missing = pd.isna(values)
    values[is_missing] = [None if value is None else np.nan for value in values[is_missing]]
    return values


def replace_missing_markers(table: Table, marker: MissingMarker) -> Table:
    """Return `table` with the missing values of its object columns replaced by the model's `marker`."""
    if not isinstance(table, pd.DataFrame):
        needs_replacement = table.dtype == object and marker != "both"
        return np.where(pd.isna(table), None if marker == "none" else np.nan, table) if needs_replacement else table
    result = table
    for j, column in enumerate(iterate_columns(table)):
        # A null in a polars categorical column reaches scikit-learn as None.
        converts_categorical = isinstance(column, pd.Categorical) and marker != "nan"
        if (converts_categorical or column.dtype == np.dtype(object)) and pd.isna(column).any():
            values = replace_missing_markers(np.asarray(column, object), "none" if converts_categorical else marker)
            result = table.copy(deep=False) if result is table else result
            result.isetitem(j, pd.Series(values, table.index, object))
    return result


def _normalize_array(data: Any, argument: str, documents: bool) -> Array:
    if isinstance(data, np.ma.MaskedArray):
        data = data.astype(np.result_type(data.dtype, np.float32) if data.dtype.kind in NUMERIC_KINDS else object)
        data = data.filled(np.nan)
    try:
        array = np.array(data, dtype=object if documents else None)
    except ValueError as error:
        raise ValueError(f"{argument} has rows of different lengths; give every row the same columns.") from error
    if array.dtype.kind in "OUS":
        array = _normalize_missing_values(
            np.array(data, dtype=object)
        )  # NumPy turns numbers beside strings into strings.
    if documents and array.ndim < 2:
        return array.reshape(-1, 1)
    if array.ndim not in (1, 2):
        received = type(data).__name__ if array.ndim == 0 else f"shape {array.shape}"
        raise ValueError(f"{argument} must be one row or a table of rows, but got {received}.")
    return np.atleast_2d(array)


def get_column_names(table: Table) -> tuple[str, ...] | None:
    return tuple(map(str, table.columns.tolist())) if isinstance(table, pd.DataFrame) else None


class ColumnMatch(NamedTuple):
    #: The table's own column names; None unless it is a frame.
    names: tuple[str, ...] | None
    #: The index in the table of each expected column; None if they are in the same order.
    order: Array | None


class ColumnMatcher:
    """Applies `match_columns` to tables, once for consecutive frames that share their column index."""

    def __init__(self, expected: Sequence[str] | None, owner: str, normalize_name: Callable[[str], str]) -> None:
        """If `expected` is None, a frame's names only have to be distinct."""
        self._expected = expected
        self._owner = owner
        self._normalize_name = normalize_name
        self._latest: tuple[pd.Index, ColumnMatch] | None = None

    def match_table(self, table: Table, argument: str) -> ColumnMatch:
        latest = self._latest
        if latest is not None and isinstance(table, pd.DataFrame) and table.columns.is_(latest[0]):
            return latest[1]
        names = get_column_names(table)
        if names is None:
            return ColumnMatch(None, None)
        order = match_columns(names, self._expected or names, argument, self._owner, self._normalize_name)
        match = ColumnMatch(names, None if (order == np.arange(len(order))).all() else order)
        self._latest = table.columns, match
        return match


def match_columns(
    names: Sequence[str], expected: Sequence[str], argument: str, owner: str, normalize_name: Callable[[str], str] = str
) -> Array:
    """Return the index in `names` of each `expected` name, compared after `normalize_name`.

    Raise `ValueError` for missing, extra or duplicate names. The message calls the two tables `argument` and `owner`.
    """
    if tuple(names) == tuple(expected) and len(set(map(normalize_name, names))) == len(names):
        return np.arange(len(names))
    index_by_name = {normalize_name(name): j for j, name in enumerate(names)}
    keys = [normalize_name(name) for name in expected]
    if len(index_by_name) == len(names) == len(keys) and index_by_name.keys() == set(keys):
        return np.array([index_by_name[key] for key in keys])
    counts = Counter(map(normalize_name, names))
    expected_keys = set(keys)
    mismatches = {
        "missing": [name for name, key in zip(expected, keys, strict=True) if key not in index_by_name],
        "extra": [name for name in names if normalize_name(name) not in expected_keys],
        "duplicate": [name for name, count in counts.items() if count > 1],
    }
    details = "; ".join(f"{kind}: {format_names(columns)}" for kind, columns in mismatches.items() if columns)
    raise ValueError(
        f"The columns of {argument} do not match {owner} ({details}). "
        "Add, drop or rename them, or pass an array to match by position."
    )
